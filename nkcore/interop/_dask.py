"""Tells Dask the size of an array, by which it schedules and spills."""

from operator import attrgetter
from typing import Any

from nkcore._array.base import ArrayBase


def register_sizes(sizeof: Any) -> None:
    sizeof.register(ArrayBase)(attrgetter("nbytes"))
