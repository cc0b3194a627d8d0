"""Reductions, scans, and wide loads and stores, for use inside kernels.

These are only the names, so that importing them needs no Numba. The compiler puts the code of
`kernels/lang.py` in their place.
"""

from collections.abc import Callable as _Callable
from typing import Any as _Any

__all__ = ["block_reduce", "block_scan", "load", "store", "warp_reduce", "warp_scan"]


def warp_reduce(value: _Any, op: _Callable[..., _Any]) -> _Any:
    """Combine the values of a warp's threads, in their order, and give each thread the result.

    Every thread of the warp must call it. It orders no memory.

    Args:
        value: A number, or a tuple of numbers.
        op: `operator.add`, `min`, `max` or any associative device function. It need not commute.
    """
    raise _outside_a_kernel("warp_reduce")


def block_reduce(value: _Any, op: _Callable[..., _Any]) -> _Any:
    """As `warp_reduce`, over a block. Every thread of the block must call it."""
    raise _outside_a_kernel("block_reduce")


def warp_scan(value: _Any, op: _Callable[..., _Any]) -> _Any:
    """As `warp_reduce`, but each thread's result covers the threads up to and including itself."""
    raise _outside_a_kernel("warp_scan")


def block_scan(value: _Any, op: _Callable[..., _Any]) -> _Any:
    """As `warp_scan`, over a block. Every thread of the block must call it."""
    raise _outside_a_kernel("block_scan")


def load(a: _Any, i: int, n: int) -> tuple[_Any, ...]:
    """`(a[i], ..., a[i + n - 1])`, read with the widest instructions that the address allows.

    `a` is a 1-D array or view, at any address and stride, and `n` is a constant.
    """
    raise _outside_a_kernel("load")


def store(a: _Any, i: int, values: _Any) -> None:
    """The reverse of `load`. `values` is a tuple or a local array, and is cast to `a`'s dtype."""
    raise _outside_a_kernel("store")


def _outside_a_kernel(name: str) -> TypeError:
    return TypeError(f"lang.{name} works only in an @nk.kernel, or a device function that it calls")
