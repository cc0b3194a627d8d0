"""Notes at run time whether a bound of a `range` has wrapped, as `last + 1` or a uint64 can.

Its value alone cannot tell: `range(5, INT64_MAX + 1)` and `range(5, INT64_MIN)` are the same bits.
So variables have flags. A helper that needs them takes a last parameter, which points to those of
its arguments and its result. Once it is inlined, LLVM drops those that reach no range.
On entry, the result's flags say whether it is more than an index; see `index_arithmetic`.
"""

import copy
import functools
import itertools
import operator
from collections.abc import Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from nkcore._compiler.frontend.definitions import operation
from nkcore._compiler.frontend.patching import add_parameter, patched
from nkcore._compiler.frontend.range_bounds import INT64, Ranges
from nkcore._compiler.frontend.ranges import ANYWHERE, FLAG, INSIDE, JUST_PAST
from nkcore._compiler.frontend.translate import translator_of
from nkcore._compiler.frontend.wrap_flow import Part, Passing, WrapFlow, needs_flags

_CHECKED = {operator.add: "sadd", operator.sub: "ssub", operator.mul: "smul"}
_WITH_FLAGS, _FLAGS = "_with_flags", FLAG.as_pointer()


class WrappedBounds:
    """Mixed into a target's `Lower` class. A range that it loads gets a `wrap_flag`."""

    builder: Any
    context: Any
    fndesc: Any
    func_ir: Any
    function: Any
    metadata: Any
    module: Any
    typeof: Any
    _cast_var: Any
    _passed: Any = None  # Where the caller's flags are.
    _result_must_wrap: Any = cgutils.true_bit
    _plain: Any = None  # Builds the function's usual entry, for callers that have no flags.

    @functools.cached_property
    def _all_ranges(self) -> Ranges:
        return Ranges(self.func_ir, self.fndesc.typemap, self.fndesc.calltypes)

    @functools.cached_property
    def _flow(self) -> WrapFlow:
        return WrapFlow(self.func_ir, self.fndesc.typemap, self.fndesc.calltypes, self._all_ranges)

    @functools.cached_property
    def _flags(self) -> dict[str, list[Any]]:
        new = functools.partial(cgutils.alloca_once, self.builder, FLAG)
        counts = {name: _count(self.typeof(name)) for name in self._flow.flagged}
        return {name: [new() for _ in range(count)] for name, count in counts.items()}

    def setup_function(self, fndesc: Any) -> None:
        super().setup_function(fndesc)  # type: ignore[misc]
        self.metadata[Passing.__name__] = self._flow.passing
        if needs_flags(self._flow.passing):
            self._plain, renamed = self.builder, copy.copy(fndesc)
            renamed.mangled_name += _WITH_FLAGS
            super().setup_function(renamed)  # type: ignore[misc]

    def extract_function_arguments(self) -> None:
        super().extract_function_arguments()  # type: ignore[misc]
        if (plain := self._plain) is not None:
            first = add_parameter(self.function, _FLAGS, "wrapped")
            self._passed = _places(self.builder, first, self.fndesc)
            asked = _any(self.builder, list(map(self.builder.load, self._passed[-1])))
            self._result_must_wrap = cgutils.is_not_null(self.builder, asked)
            unknown = _allocate(plain, self.fndesc)
            for place in _places(plain, unknown, self.fndesc):
                _store(plain, [ANYWHERE], place)
            plain.ret(plain.call(self.function, [*plain.function.args, unknown]))

    def loadvar(self, name: str) -> Any:
        value = super().loadvar(name)  # type: ignore[misc]
        is_range = self.typeof(name) == types.range_state64_type
        # Numba's own functions pass ranges on without flags, so theirs stay unknown.
        if is_range and translator_of(self.func_ir.func_id.func):
            (value.wrap_flag,) = self._flags_of([Part(name)])
        return value

    def lower_inst(self, inst: Any) -> None:
        if self._passed is not None and operation(inst) == "Return":
            _store(self.builder, self._flags_of([Part(inst.value.name)]), self._passed[-1])
        super().lower_inst(inst)  # type: ignore[misc]

    def lower_assign(self, kind: Any, inst: Any) -> Any:
        node, place = inst.value, self._flags.get(inst.target.name)
        if needs_flags(self._flow.passing_of(node)):
            value, flags = self._call_with_flags(kind, inst)
        else:
            value = super().lower_assign(kind, inst)  # type: ignore[misc]
            flags = [] if place is None else self._wraps(node, kind, value)
        if place is not None:
            _store(self.builder, flags, place)
        return value

    def _must_wrap(self, name: str) -> Any:
        return cgutils.true_bit

    def _call_with_flags(self, kind: Any, inst: Any) -> tuple[Any, list[Any]]:
        """The result, and its flags."""
        builder, plain_call = self.builder, self.builder.call
        helper = self._flow.helper_in(inst.value).fndesc
        first, name = _allocate(builder, helper), helper.mangled_name
        places = _places(builder, first, helper)
        for parts, place in zip(self._flow.operands(inst.value), places[:-1], strict=True):
            _store(builder, self._flags_of(parts), place)
        _store(builder, [builder.zext(self._must_wrap(inst.target.name), FLAG)], places[-1])

        def call(function: Any, values: Any, *rest: Any, **keywords: Any) -> Any:
            if getattr(function, "name", None) == name:
                longer = ir.FunctionType(function.ftype.return_type, [*function.ftype.args, _FLAGS])
                function = cgutils.get_or_insert_function(self.module, longer, name + _WITH_FLAGS)
                values = [*values, first]
            return plain_call(function, values, *rest, **keywords)

        with patched(builder, call=call):
            value = super().lower_assign(kind, inst)  # type: ignore[misc]
        return value, list(map(builder.load, places[-1]))

    def _wraps(self, node: Any, kind: Any, value: Any) -> list[Any]:
        if operation(node) == "Arg" and self._passed is not None:
            return list(map(self.builder.load, self._passed[node.index]))
        if self._flow.is_opaque(node):
            return [ANYWHERE]
        if picked := self._flow.picked(node):
            return self._flags_of(picked)
        builder, own = self.builder, INSIDE
        inherited = _any(builder, self._flags_of(map(Part, self._flow.inputs(node))))
        if self._flow.is_copy(node):
            return [inherited]
        if kind == types.int64 and (growth := self._flow.growth(node)):
            own = self._overflow(growth, node, value)
        return [builder.select(cgutils.is_null(builder, inherited), own, ANYWHERE)]

    def _flags_of(self, parts: Iterable[Part]) -> list[Any]:
        """One after another."""
        builder, found = self.builder, []
        for name, item in parts:
            if self._flow.is_uint64(name):
                found.append(builder.zext(cgutils.is_neg_int(builder, self.loadvar(name)), FLAG))
                continue
            kind, place = self.typeof(name), self._flags.get(name)
            first = 0 if item is None else sum(map(_count, kind.types[:item]))
            span = range(first, first + _count(kind if item is None else kind.types[item]))
            found += [builder.load(place[at]) if place else INSIDE for at in span]
        return found

    def _overflow(self, growth: Any, node: Any, result: Any) -> Any:
        builder, kinds = self.builder, (types.Integer, types.Boolean)
        # 2⁶³ is the one end past the type that leaves all of a loop's values inside it.
        is_just_past = builder.icmp_signed("==", result, result.type(INT64.low))
        sides = node.args if operation(node) == "call" else node.list_vars()
        if len(sides) != 2 or not all(isinstance(self.typeof(each.name), kinds) for each in sides):
            flag = JUST_PAST if growth in (operator.neg, abs) else ANYWHERE
            return builder.select(is_just_past, flag, INSIDE)
        a, b = (self._cast_var(each, types.int64) for each in sides)
        if growth is operator.lshift:
            is_positive = builder.not_(cgutils.is_neg_int(builder, a))
            return builder.zext(builder.and_(is_just_past, is_positive), FLAG)
        checked, flag = getattr(builder, f"{_CHECKED[growth]}_with_overflow")(a, b), JUST_PAST
        if growth is operator.mul:  # It can go round many times.
            is_sign_flipped = cgutils.is_neg_int(builder, builder.xor(builder.xor(a, b), result))
            flag = builder.select(is_sign_flipped, JUST_PAST, ANYWHERE)
        return builder.select(builder.extract_value(checked, 1), flag, INSIDE)


def _count(kind: Any) -> int:
    """How many flags it has: a tuple has its items'."""
    return sum(map(_count, kind)) if isinstance(kind, types.BaseTuple) else 1


def _any(builder: Any, flags: list[Any]) -> Any:
    return functools.reduce(builder.or_, flags, INSIDE)


def _store(builder: Any, flags: list[Any], place: list[Any]) -> None:
    """Item by item if they match, and else each gets them all."""
    if len(flags) != len(place):
        flags = [_any(builder, flags)] * len(place)
    for flag, pointer in zip(flags, place, strict=True):
        builder.store(flag, pointer)


def _allocate(builder: Any, helper: Any) -> Any:
    count = sum(map(_count, (*helper.argtypes, helper.restype)))
    return cgutils.alloca_once(builder, FLAG, size=count)


def _places(builder: Any, first: Any, helper: Any) -> list[list[Any]]:
    """The pointers to the flags of each argument, and last to those of the result."""
    pointers = (cgutils.gep_inbounds(builder, first, at) for at in itertools.count())
    kinds = *helper.argtypes, helper.restype
    return [list(itertools.islice(pointers, _count(kind))) for kind in kinds]
