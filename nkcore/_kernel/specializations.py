"""Code for the arguments that a kernel really gets, beside the general code for their types.

The general code is loaded first. It runs whatever the others do not fit, so no launch ever needs a
compiler that it would not have needed without them.
"""

import contextlib
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from types import FunctionType
from typing import Any

from nkcore import _compiler
from nkcore._backends import Binary, Function
from nkcore._base import LatchError
from nkcore._base.interrupts import long_step
from nkcore._compiler.assumptions import (
    ALIGNMENT,
    BLOCK_BITS,
    INTEGER_BITS,
    SIZE_BITS,
    Assumptions,
    Placement,
    arrays_in,
    count_integers,
    written_arrays,
)
from nkcore._compiler.fingerprint import Reach
from nkcore._compiler.options import Options
from nkcore._compiler.signature import Signature, constants_in
from nkcore._memory.callers import warn_caller
from nkcore._memory.view import View
from nkcore._runtime import loading
from nkcore._runtime.context import Context

LARGE_BITS = 14  # A launch on arrays with fewer elements is over before better code could help.
MOST_EXACT = 32
ONLY_ON_REQUEST = ("host",)  # There a second variant cannot be compiled beside the first.
_MOST_AUTOMATIC = 3
_PATIENCE = 1.0  # seconds, for queued work to end so that new code can be loaded

_read_blocks = struct.Struct("@I").unpack_from


def _places(views: Sequence[View]) -> list[Placement]:
    return [
        Placement(v.layout.size, v.ptr, *v.span(), v.layout.shape, v.layout.strides) for v in views
    ]


def _parameters(view: View) -> bytes:
    layout = view.layout
    numbers = layout.size, layout.dtype.itemsize, view.ptr, *layout.shape, *layout.strides
    return struct.pack(f"@16x{len(numbers)}q", *numbers)


def with_general(assumed: Assumptions | None) -> list[Assumptions | None]:
    """The variants that a first launch compiles."""
    return [None] if assumed is None else [None, assumed]


class Policy:
    """What one kernel's code should assume for one signature."""

    def __init__(
        self, function: FunctionType, signature: Signature, options: Options, arch: str
    ) -> None:
        self.function, self.signature, self.options, self.arch = function, signature, options, arch
        self.kinds = [kind for _, kind in arrays_in(signature)]
        self.least_bits = 0 if options.specialize else LARGE_BITS
        self.is_on = (
            options.optimize and options.jit.opt and not options.checked and any(self.kinds)
        )
        if self.is_on and not options.specialize:
            # Linked code may hold state, and what is opaque may compile differently next time.
            self.is_on = (
                arch not in ONLY_ON_REQUEST and not options.jit.link and not self.reach().opaque
            )

    def reach(self) -> Reach:
        return Reach().of_kernel(self.function, constants_in(self.signature))

    def suits(self, views: Sequence[View]) -> bool:
        sizes = [view.layout.size for view in views]
        return self.is_on and all(sizes) and bool(max(sizes, default=0) >> self.least_bits)

    def first(
        self, views: Sequence[View], integers: Sequence[int], geometry: bytes
    ) -> Assumptions | None:
        """What a first launch with these assumes; `None` if it runs the general code."""
        return self.next(views, integers, geometry) if self.suits(views) else None

    def next(
        self,
        views: Sequence[View],
        integers: Sequence[int],
        geometry: bytes,
        earlier: Sequence[Assumptions] = (),
    ) -> Assumptions:
        """Each assumes only what all launches so far had in common, so there are few."""
        places = _places(views)
        exact = Assumptions.exact(places, _read_blocks(geometry)[0], integers)
        if not earlier:
            return exact if self.options.specialize else exact.likely_to_last(self.kinds)
        common = earlier[-1].shared_with(exact.without_luck(places))
        if self.options.specialize:
            return replace(exact, sizelike=common.sizelike)
        return common if len(earlier) + 1 < _MOST_AUTOMATIC else common.widest()

    def compile(self, use_cache: bool, *wanted: Assumptions | None) -> list[Binary]:
        given = self.function, self.signature, self.options, self.arch
        return _compiler.compile_variants(*given, use_cache, wanted)


class Specializations:
    """`choose` gives the code to run, or `None` if more is wanted.

    It takes the geometry, a block's threads, each array's parameters, span and size, and then
    the integers.
    """

    choose: Callable[..., Function | None]

    def __init__(
        self,
        context: Context,
        policy: Policy,
        use_cache: bool,
        general: tuple[Binary, Function],
        numbers: Iterator[int],
    ) -> None:
        """`numbers` counts the exact variants of the whole kernel."""
        self.policy = policy
        self._context, self._use_cache, self._numbers = context, use_cache, numbers
        self._binary, self._general = general
        self._digest = policy.reach().digest
        self._loaded: dict[Assumptions, tuple[Binary, Function]] = {}
        self._waiting: dict[Assumptions, Binary] = {}
        self._is_closed = False
        self._generate()

    def function_for(
        self, views: Sequence[View], integers: Sequence[int], geometry: bytes, threads: int
    ) -> Function:
        if not self.policy.suits(views):
            return self._general
        places = [part for v in views for part in (_parameters(v), v.span(), v.layout.size)]
        given = geometry, threads, *places, *integers
        if (found := self.choose(*given)) is None:
            self._grow(self.policy.next(views, integers, geometry, list(self._loaded)))
        return found or self.choose(*given) or self._general

    def _grow(self, assumed: Assumptions) -> None:
        if loading.is_barred(self._context):
            return
        is_new = assumed not in self._waiting
        if is_new:
            # The kernel keeps the values that its globals had, whatever the arrays.
            if self.policy.reach().digest != self._digest or not self.may_add_one():
                self._close()
                return
            (self._waiting[assumed],) = long_step(self.policy.compile, self._use_cache, assumed)
        if loading.becomes_idle(self._context, _PATIENCE if is_new else 0):
            self.add(assumed, self._waiting[assumed])

    def may_add_one(self) -> bool:
        if not self.policy.options.specialize:
            return len(self._loaded) < _MOST_AUTOMATIC
        if (number := next(self._numbers)) == MOST_EXACT:
            self._close()
            warn_caller(
                f"kernel {self.policy.function.__name__} has been compiled for {MOST_EXACT} "
                "layouts of its arrays, and runs general code for any more; drop specialize=True "
                "if their sizes keep changing"
            )
        return number < MOST_EXACT

    def add(self, assumed: Assumptions, binary: Binary) -> None:
        if binary.sites != self._binary.sites:
            self._close()  # The general code's sites could not explain its reports.
            return
        with contextlib.suppress(LatchError):  # Another thread has just taken one.
            name = self.policy.function.__name__
            self._loaded.setdefault(assumed, loading.load(self._context, name, lambda: binary))
            self._generate()

    def _close(self) -> None:
        self._is_closed = True
        self._generate()

    def _generate(self) -> None:
        written = written_arrays(self.policy.signature, self._binary.written)
        names: dict[str, Any] = {"general": self._general, "read_blocks": _read_blocks}
        parameters = ", ".join(f"a{i}, span{i}, size{i}" for i in range(len(written)))
        parameters += "".join(f", n{i}" for i in range(count_integers(self.policy.signature)))
        lines, loaded = [f"def choose(geometry, threads, {parameters}):"], [*self._loaded.items()]
        for i, kind in enumerate(self.policy.kinds):
            known = (n for one, _ in loaded for n in (*one.shapes[i], *one.strides[i]))
            if kind.order != "A" and all(n is None for n in known):
                lines.append(f"  at{i} = span{i}[0]")
                continue
            names[f"read{i}"] = struct.Struct(f"@32x{1 + 2 * kind.ndim}q").unpack
            axes = (f"{name}{i}_{a}" for name in ("shape", "strides") for a in range(kind.ndim))
            lines.append(f"  at{i}, {', '.join(axes)} = read{i}(a{i})")
        for n, (assumed, (binary, function)) in enumerate(loaded):
            names[f"f{n}"] = function
            fits = f" and f{n}.fits(geometry)" * binary.is_cooperative
            lines += (
                f"  if {' and '.join(_conditions(assumed, binary.apart, written)) or True}:",
                f"    return f{n} if threads <= {function.max_threads}{fits} else general",
            )
        lines += ["  return general"] * self._is_closed
        exec(compile("\n".join(lines), "<launcher>", "exec"), names)
        self.choose = names.pop("choose")  # With no cycle, a dropped kernel goes at once.


def _conditions(assumed: Assumptions, apart: Sequence[int], written: list[bool]) -> Iterator[str]:
    """For arrays that are not empty, so that no extent is greater than the size."""
    for name, tuples in ("shape", assumed.shapes), ("strides", assumed.strides):
        for i, known in enumerate(tuples):
            yield from (f"{name}{i}_{a} == {n}" for a, n in enumerate(known) if n is not None)
    if aligned := [f"at{i}" for i, is_aligned in enumerate(assumed.aligned) if is_aligned]:
        yield f"not ({' | '.join(aligned)}) & {ALIGNMENT - 1}"
    if assumed.is_short:
        yield f"{' | '.join(f'size{i}' for i in range(len(written)))} < {1 << SIZE_BITS}"
        yield f"read_blocks(geometry)[0] <= {1 << BLOCK_BITS}"
    yield from (f"0 <= n{i} < {1 << INTEGER_BITS}" for i in assumed.sizelike)
    for j in range(len(written)):
        for i in range(j):
            if (i in apart or j in apart) and (written[i] or written[j]):
                yield f"(span{i}[1] <= span{j}[0] or span{j}[1] <= span{i}[0])"
