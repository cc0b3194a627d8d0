"""A launch as an inspection sees it: instrumented code, a command, and the arrays in that."""

import functools
import math
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from types import FunctionType
from typing import NamedTuple

from nkcore import _compiler
from nkcore._backends import COMMAND_HEAD, GEOMETRY, HEAD, cpu
from nkcore._base import HostArray, Layout
from nkcore._base.interrupts import long_step
from nkcore._compiler.inspected import INSPECTOR, Traits
from nkcore._compiler.options import Options
from nkcore._compiler.signature import ArgType, ArrayType, Signature, TupleType
from nkcore._compiler.sites import ReportSite

Index = tuple[int, ...]
_BEFORE_ADDRESS = 32  # in an array's parameters; its shape and strides follow


class Program:
    """A kernel, instrumented and loaded. It needs no device to be open."""

    def __init__(
        self, function: FunctionType, signature: Signature, options: Options, cache: bool, mode: str
    ) -> None:
        self.source, self.signature, self.mode = function, signature, mode
        self.promotion = options.promotion
        options = replace(options, checked=True, inspect=mode, specialize=False)
        binary = long_step(_compiler.compile_kernel, function, signature, options, "host", cache)
        self.function, self.written = cpu.load(binary), binary.written
        self.sites = [ReportSite(*site) for site in binary.sites]
        self.traits = Traits(*binary.traits)
        self.inspector = cpu.link_once(next(b for b in binary.libraries if b.entry == INSPECTOR))


class ArrayArgument(NamedTuple):
    name: str
    address: int
    layout: Layout
    is_written: bool
    at: int  # where the command holds its address

    @property
    def span(self) -> tuple[int, int]:
        return self.address + self.layout.low, self.address + self.layout.high


@dataclass
class InspectedLaunch:
    """`read(address, out)` fills `out` with the arguments' bytes from that address on."""

    program: Program
    command: bytes
    read: Callable[[int, HostArray], None]

    def __post_init__(self) -> None:
        *sizes, self.dynamic_bytes = GEOMETRY.unpack(HEAD.unpack_from(self.command)[2])
        self.grid, self.block = tuple(sizes[:3]), tuple(sizes[3:])
        self.blocks, self.threads = math.prod(self.grid), math.prod(self.block)
        self.name = self.program.source.__name__

    @functools.cached_property
    def arguments(self) -> list[ArrayArgument]:
        code, found, before = self.program.source.__code__, [], COMMAND_HEAD
        for position, parameter in enumerate(self.program.signature):
            for name, kind in _leaves(code.co_varnames[position], parameter):
                if isinstance(kind, ArrayType):
                    at = struct.calcsize(before + "0q") + _BEFORE_ADDRESS
                    address, *axes = struct.unpack_from(f"Q{2 * kind.ndim}q", self.command, at)
                    layout = Layout(kind.dtype, tuple(axes[: kind.ndim]), tuple(axes[kind.ndim :]))
                    is_written = position in self.program.written
                    found.append(ArrayArgument(name, address, layout, is_written, at))
                before += kind.format
        return found


def _leaves(name: str, kind: ArgType) -> Iterator[tuple[str, ArgType]]:
    if not isinstance(kind, TupleType):
        yield name, kind
        return
    fields = getattr(kind.named, "_fields", None)
    for number, item in enumerate(kind.items):
        yield from _leaves(f"{name}.{fields[number]}" if fields else f"{name}[{number}]", item)


def coordinates(number: int, extents: Sequence[int]) -> Index:
    """Of a block or a thread, with x first."""
    x, y, _ = extents
    return number % x, number // x % y, number // (x * y)
