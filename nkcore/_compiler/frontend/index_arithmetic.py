"""Signed `+`, `-` and `*` wrap as in NumPy, except on the way to an index.

Numba marks them all `nsw`. LLVM then takes a product of positive numbers for positive, which spares
an index the test of its sign, but spoils the `>>` or `%` of a hash. The more that the optimiser
tells it of signs, the more results would change. So the mark is only for index arithmetic, and for
what cannot overflow.
"""

import contextlib
import functools
import importlib
from collections.abc import Iterator
from typing import Any

from numba import types
from numba.core import cgutils

from nkcore._compiler.frontend.counters import HALF, Counters
from nkcore._compiler.frontend.definitions import operator_of
from nkcore._compiler.frontend.index_flow import ARITHMETIC, IndexFlow, Reached
from nkcore._compiler.frontend.patching import patched
from nkcore._compiler.frontend.range_bounds import INT64
from nkcore._compiler.frontend.translate import translator_of
from nkcore._compiler.frontend.wrapped_bounds import WrappedBounds

_HALF = cgutils.intp_t(HALF)


@contextlib.contextmanager
def wrapping(package: str, is_builtin: bool) -> Iterator[None]:
    """`package` is the target's copy of Numba. The built-in kernels are tuned with `nsw`."""
    with contextlib.ExitStack() as undo:
        for name in () if is_builtin else ("cpython.numbers", "np.math.numbers"):
            numbers = importlib.import_module(f"{package}.{name}")
            undo.enter_context(patched(numbers, _int_arith_flags=lambda _: []))
        yield


class IndexArithmetic(WrappedBounds):
    """Mixed into a target's `Lower` class. It leaves alone what is not a translator's copy."""

    _reached: Reached | None = None
    _counters: Counters
    _tests_counters = False

    def setup_function(self, fndesc: Any) -> None:
        super().setup_function(fndesc)
        translator = translator_of(self.func_ir.func_id.func)
        if translator and translator.options.optimize and not translator.checked:
            flow = IndexFlow(self.func_ir, self.fndesc.typemap, self._all_ranges, self._flow)
            self.metadata[Reached.__name__] = self._reached = flow.reached
            self._counters = Counters(self.func_ir, self.fndesc.typemap, self._all_ranges)
            # The tests pay only in code with assumptions. A `yield` would forget the limits.
            may_assume = translator.target == "cuda" or translator.options.specialize
            self._tests_counters = may_assume and not self.func_ir.is_generator

    @functools.cached_property
    def _has_high_limit(self) -> Any:
        """Points to whether a counter has been compared with one."""
        return cgutils.alloca_once(self.builder, cgutils.bool_t)

    def _must_wrap(self, name: str) -> Any:
        if self._reached is None or name in self._reached.others:
            return cgutils.true_bit
        return self._result_must_wrap if name in self._reached.result else cgutils.false_bit

    def lower_assign(self, kind: Any, inst: Any) -> Any:
        value, opcode = super().lower_assign(kind, inst), ARITHMETIC.get(operator_of(inst.value))
        if self._reached is None:
            return value
        if self._tests_counters:
            self._note_limits(inst.value)
        is_plain = opcode and getattr(value, "opname", None) == opcode and not value.flags
        if kind != types.int64 or not is_plain:
            return value
        must_wrap = self._must_wrap(inst.target.name)
        if self._cannot_overflow(inst) or must_wrap is cgutils.false_bit:
            value.flags.append("nsw")
            return value
        if self._tests_counters and (step := self._counters.step_to_test(inst.value)):
            must_wrap = self.builder.and_(must_wrap, self._may_lack_room(step))
        is_settled = must_wrap is cgutils.true_bit
        return value if is_settled else _wrapped_if(self.builder, must_wrap, value)

    def _note_limits(self, node: Any) -> None:
        builder = self.builder
        for name in self._counters.limits.get(id(node), ()):
            is_high = builder.icmp_signed(">", self._as_int64(name), _HALF)
            ever = self._has_high_limit
            builder.store(builder.or_(builder.load(ever), is_high), ever)

    def _may_lack_room(self, step: str) -> Any:
        is_long = self.builder.icmp_unsigned(">=", self._as_int64(step), _HALF)
        return self.builder.or_(is_long, self.builder.load(self._has_high_limit))

    def _as_int64(self, name: str) -> Any:
        return self.context.cast(self.builder, self.loadvar(name), self.typeof(name), types.int64)

    def _cannot_overflow(self, inst: Any) -> bool:
        """A uint64 operand can, even if the result fits."""
        found = [self._all_ranges.extremes(each.name) for each in inst.list_vars()]
        is_bounded = all(each.within(INT64) and each != INT64 for each in found)
        return is_bounded or self._counters.never_overflows(inst.value)


def _wrapped_if(builder: Any, must_wrap: Any, plain: Any) -> Any:
    """One of two operations does nothing. LLVM would merge the two sides of a simple choice."""
    apply, (a, b) = getattr(builder, plain.opname), plain.operands
    neutral = b.type(int(plain.opname == "mul"))
    partly = apply(a, builder.select(must_wrap, neutral, b), flags=["nsw"])
    return apply(partly, builder.select(must_wrap, b, neutral))
