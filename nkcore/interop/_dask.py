"""Tells Dask the size of an array, by which it schedules and spills."""

from operator import attrgetter
from typing import Any

from nkcore._handle import Handle


def register_sizes(sizeof: Any) -> None:
    sizeof.register(Handle)(attrgetter("nbytes"))
