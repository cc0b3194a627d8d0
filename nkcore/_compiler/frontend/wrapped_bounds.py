"""Notes at run time whether a bound of a `range` has wrapped, as `last + 1` or a uint64 can.

Its value alone cannot tell: `range(5, INT64_MAX + 1)` and `range(5, INT64_MIN)` are the same bits.
So variables have flags. A helper that needs them takes a last parameter, which points to one for
each argument and one for the result. Once it is inlined, LLVM drops those that reach no range.
"""

import copy
import functools
import operator
from collections.abc import Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from nkcore._compiler.frontend.definitions import operation
from nkcore._compiler.frontend.patching import add_parameter, patched
from nkcore._compiler.frontend.range_bounds import INT64, Ranges
from nkcore._compiler.frontend.translate import translator_of
from nkcore._compiler.frontend.wrap_flow import Passing, WrapFlow

_CHECKED = {operator.add: "sadd", operator.sub: "ssub", operator.mul: "smul"}
_WITH_FLAGS, _FLAGS = "_with_flags", cgutils.bool_t.as_pointer()


class WrappedBounds:
    """Mixed into a target's `Lower` class. A range that it loads gets `has_wrapped`."""

    builder: Any
    context: Any
    fndesc: Any
    func_ir: Any
    function: Any
    metadata: Any
    module: Any
    typeof: Any
    _cast_var: Any
    _passed: Any = None  # The caller's flags.
    _plain: Any = None  # Builds the function's usual entry, for callers that have no flags.

    @functools.cached_property
    def _all_ranges(self) -> Ranges:
        return Ranges(self.func_ir, self.fndesc.typemap, self.fndesc.calltypes)

    @functools.cached_property
    def _flow(self) -> WrapFlow:
        return WrapFlow(self.func_ir, self.fndesc.typemap, self.fndesc.calltypes, self._all_ranges)

    @functools.cached_property
    def _flags(self) -> dict[str, Any]:
        flagged = self._flow.flagged
        return {name: cgutils.alloca_once(self.builder, cgutils.bool_t) for name in flagged}

    def setup_function(self, fndesc: Any) -> None:
        super().setup_function(fndesc)  # type: ignore[misc]
        self.metadata[Passing.__name__] = self._flow.passing
        if any(self._flow.passing or ()):
            self._plain, renamed = self.builder, copy.copy(fndesc)
            renamed.mangled_name += _WITH_FLAGS
            super().setup_function(renamed)  # type: ignore[misc]

    def extract_function_arguments(self) -> None:
        super().extract_function_arguments()  # type: ignore[misc]
        if (plain := self._plain) is not None:
            self._passed = add_parameter(self.function, _FLAGS, "wrapped")
            unknown = _in_memory(plain, [cgutils.true_bit] * (len(self.fndesc.argtypes) + 1))
            plain.ret(plain.call(self.function, [*plain.function.args, unknown]))

    def loadvar(self, name: str) -> Any:
        value = super().loadvar(name)  # type: ignore[misc]
        is_range = self.typeof(name) == types.range_state64_type
        if is_range and translator_of(self.func_ir.func_id.func):
            value.has_wrapped = self._has_wrapped(name)
        return value

    def lower_inst(self, inst: Any) -> None:
        if self._passed is not None and operation(inst) == "Return":
            result = _flag_at(self.builder, self._passed, len(self.fndesc.argtypes))
            self.builder.store(self._has_wrapped(inst.value.name), result)
        super().lower_inst(inst)  # type: ignore[misc]

    def lower_assign(self, kind: Any, inst: Any) -> Any:
        node, flag = inst.value, self._flags.get(inst.target.name)
        if any(self._flow.passing_of(node) or ()):
            value, has_wrapped = self._call_with_flags(kind, inst)
        else:
            value = super().lower_assign(kind, inst)  # type: ignore[misc]
            has_wrapped = None if flag is None else self._wraps(node, kind, value)
        if flag is not None:
            self.builder.store(has_wrapped, flag)
        return value

    def _call_with_flags(self, kind: Any, inst: Any) -> tuple[Any, Any]:
        """The result, and whether it has wrapped."""
        builder, plain_call = self.builder, self.builder.call
        name = self._flow.helper_in(inst.value).fndesc.mangled_name
        given = list(map(self._any_wrapped, self._flow.operands(inst.value)))
        flags = _in_memory(builder, [*given, cgutils.false_bit])

        def call(function: Any, values: Any, *rest: Any, **keywords: Any) -> Any:
            if getattr(function, "name", None) == name:
                longer = ir.FunctionType(function.ftype.return_type, [*function.ftype.args, _FLAGS])
                function = cgutils.get_or_insert_function(self.module, longer, name + _WITH_FLAGS)
                values = [*values, flags]
            return plain_call(function, values, *rest, **keywords)

        with patched(builder, call=call):
            value = super().lower_assign(kind, inst)  # type: ignore[misc]
        return value, builder.load(_flag_at(builder, flags, len(given)))

    def _wraps(self, node: Any, kind: Any, value: Any) -> Any:
        if operation(node) == "Arg" and self._passed is not None:
            return self.builder.load(_flag_at(self.builder, self._passed, node.index))
        if self._flow.is_opaque(node):
            return cgutils.true_bit
        inherited = self._any_wrapped(self._flow.inputs(node))
        if kind == types.int64 and (growth := self._flow.growth(node)):
            return self.builder.or_(inherited, self._overflows(growth, node, value))
        return inherited

    def _any_wrapped(self, names: Iterable[str]) -> Any:
        return functools.reduce(self.builder.or_, map(self._has_wrapped, names), cgutils.false_bit)

    def _has_wrapped(self, name: str) -> Any:
        if self._flow.is_uint64(name):
            return cgutils.is_neg_int(self.builder, self.loadvar(name))
        return self.builder.load(self._flags[name]) if name in self._flags else cgutils.false_bit

    def _overflows(self, growth: Any, node: Any, result: Any) -> Any:
        builder, kinds = self.builder, (types.Integer, types.Boolean)
        # 2⁶³ is the one end past the type that leaves all of a loop's values inside it.
        is_just_past = builder.icmp_signed("==", result, result.type(INT64.low))
        sides = node.args if operation(node) == "call" else node.list_vars()
        if len(sides) != 2 or not all(isinstance(self.typeof(each.name), kinds) for each in sides):
            return is_just_past
        a, b = (self._cast_var(each, types.int64) for each in sides)
        if checked := _CHECKED.get(growth):
            return builder.extract_value(getattr(builder, f"{checked}_with_overflow")(a, b), 1)
        return builder.and_(is_just_past, builder.not_(cgutils.is_neg_int(builder, a)))


def _in_memory(builder: Any, flags: list[Any]) -> Any:
    first = cgutils.alloca_once(builder, cgutils.bool_t, size=len(flags))
    for at, flag in enumerate(flags):
        builder.store(flag, _flag_at(builder, first, at))
    return first


def _flag_at(builder: Any, first: Any, at: int) -> Any:
    return cgutils.gep_inbounds(builder, first, at)
