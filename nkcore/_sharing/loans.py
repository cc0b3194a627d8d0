"""The table, in shared memory, of what one process has lent.

A loan is one word. It starts as a *ticket*, which travels in a handle. Whoever opens the handle
swaps the ticket for its own number, which makes it a *lease*, and marks it returned when done. So a
hand-off needs no answer from the lender, and the lender can tell what a dead process held.
"""

import ctypes
import functools
import struct
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nkcore._base import native

SLOTS = 1 << 18
FREE, RETURNED, FIRST_HOLDER = 0, 1, 2
_TICKET = 1 << 62
_PLACE = struct.Struct("@4Q")
TABLE_BYTES = SLOTS * (8 + _PLACE.size)  # Only the pages that get used take memory.


class Place(NamedTuple):
    """Where an allocation lies."""

    slab_key: int
    offset: int
    nbytes: int
    number: int  # the allocation's, in the process that made it


def make_ticket(serial: int, slot: int) -> int:
    return _TICKET | serial * SLOTS | slot


def is_ticket(value: object) -> bool:
    return type(value) is int and _TICKET <= value < 2 * _TICKET


@functools.cache
def _exchange() -> Callable[[int, int, int], int]:
    address = native.load_source(Path(__file__).with_name("loans.ll"))["nk_exchange"]
    return native.builtin(address, variadic=True)


class Table:
    def __init__(self, ptr: int) -> None:
        self._ptr = ptr
        self._exchange = _exchange()
        self.states = (ctypes.c_uint64 * SLOTS).from_address(ptr)
        self._all = np.ctypeslib.as_array(self.states)
        self._places = (ctypes.c_char * (SLOTS * _PLACE.size)).from_address(ptr + 8 * SLOTS)

    def swap(self, slot: int, expected: int, replacement: int) -> bool:
        return bool(self._exchange(self._ptr + 8 * slot, expected, replacement))

    def cancel(self, ticket: int) -> None:
        """Return a ticket, unless somebody has used it."""
        self._exchange(self._ptr + 8 * (ticket % SLOTS), ticket, RETURNED)

    def is_unused(self, ticket: int) -> bool:
        return bool(self.states[ticket % SLOTS] == ticket)

    def has_tickets(self, end: int) -> bool:
        return bool((self._all[:end] >= _TICKET).any())

    def find(self, state: int, end: int) -> list[int]:
        (slots,) = (self._all[:end] == state).nonzero()
        found: list[int] = slots.tolist()
        return found

    def set_place(self, slot: int, place: tuple[int, int, int, int]) -> None:
        _PLACE.pack_into(self._places, slot * _PLACE.size, *place)

    def place(self, slot: int) -> Place:
        return Place(*_PLACE.unpack_from(self._places, slot * _PLACE.size))
