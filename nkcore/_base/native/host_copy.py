"""Copies between a C-contiguous array and a host address. Only a small load may overlap.

One core copies at a fraction of the bus's rate, so native threads help with a large copy. They
are done when the call returns.
"""

import functools
import threading
from collections.abc import Callable
from pathlib import Path

from nkcore._base import native
from nkcore._base.dtypes import HostArray
from nkcore._base.native import workers
from nkcore._base.units import KiB, MiB

Copier = Callable[[int, HostArray], object]

LARGE = 384 * KiB  # Below this, the copy is over before a helper has woken.
HUGE_PAGE = 2 * MiB
CACHED = 64 * KiB  # A smaller store goes through the processor's cache.
_MOST_THREADS = 8

_loading = threading.RLock()  # Or racing threads would each start workers.


def _thread_count() -> int:
    return min(_MOST_THREADS, workers.core_count())


@functools.cache
def _symbols() -> dict[str, int]:
    source = Path(__file__).with_name("host_copy.ll")
    return workers.load(
        source,
        _thread_count(),
        shares=1,
        copy_block=64 * KiB,
        looks=200_000,
        LARGE=LARGE,
        CACHED=CACHED,
    )


@functools.cache
def _copier(name: str, is_large: bool) -> Copier:
    with _loading:
        if is_large:
            _start_helpers()
        return native.builtin(_symbols()[name], variadic=True)


@functools.cache
def _start_helpers() -> None:
    for _ in range(_thread_count() - 1):
        workers.start_thread(_symbols()["nk_helper_thread"])  # Fewer only make a copy slower.


def store(address: int, data: HostArray) -> None:
    _copier("nk_store", data.nbytes >= LARGE)(address, data)


def load(address: int, out: HostArray) -> None:
    _copier("nk_load", out.nbytes >= LARGE)(address, out)


def small_store_and_load() -> tuple[Copier, Copier]:
    """For less than `LARGE`, without the cost of choosing."""
    return _copier("nk_store", False), _copier("nk_load", False)
