"""`weakref.finalize` without its Python frame, which Dynamo would trace and Ctrl-C could cut."""

import functools
import weakref
from collections.abc import Callable
from typing import Any


class _Tie(weakref.ref[Any]):
    __slots__ = ("kept",)
    __hash__, __eq__ = object.__hash__, object.__eq__  # A tensor's `==` is no answer.
    kept: object


class OnDrop(functools.partial[object]):
    """Makes its call as it goes."""

    __del__: Callable[..., object] = functools.partial.__call__


_ties: set[_Tie] = set()


def keep_with(owner: object, kept: object) -> None:
    """`kept` lives as long as `owner` does."""
    tie = _Tie(owner, _ties.discard)
    tie.kept = kept
    _ties.add(tie)
