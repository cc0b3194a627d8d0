"""`for ... in range(...)` as a plain counted loop, which visits the same values as Numba's.

Numba divides to count the steps, and reads the counter under a branch. That leaves LLVM a chain of
selects, and hides that an index is not negative.
"""

import functools
import operator
from typing import Any

from numba import types
from numba.core import cgutils

from nkcore._compiler.frontend.definitions import definitions, operation
from nkcore._compiler.frontend.translate import translator_of

_GRID = ("grid", "gridsize", "_grid", "_gridsize")  # as each target names them


class CountedLoops:
    """Mixed into a target's `Lower` class. It leaves alone what is not a translator's copy."""

    builder: Any
    context: Any
    fndesc: Any
    func_ir: Any

    @property
    def _lower(self) -> Any:
        return super()

    def keeps_numbas_iterator(self, name: str) -> bool:
        return False

    @functools.cached_property
    def _ranges(self) -> "Ranges":
        return Ranges(self.func_ir, self.fndesc.typemap)

    def lower_assign(self, kind: Any, inst: Any) -> Any:
        node, step = inst.value, operation(inst.value)
        if step in ("getiter", "iternext"):
            translator = translator_of(self.func_ir.func_id.func)
            name = (inst.target if step == "getiter" else node.value).name
            is_ours = translator and translator.options.optimize
            if is_ours and not self.keeps_numbas_iterator(name):
                arguments = self._ranges.arguments(name)
                if arguments is not None:
                    held = self._lower.typeof(node.value.name), self._lower.loadvar(node.value.name)
                    lower = self._start if step == "getiter" else self._advance
                    return lower(kind, self.context.make_helper(self.builder, *held), arguments)
        return self._lower.lower_assign(kind, inst)

    def _start(self, kind: Any, bounds: Any, arguments: list[Any]) -> Any:
        builder, start, step = self.builder, bounds.start, bounds.step
        zero, span = step.type(0), builder.sub(bounds.stop, start)  # It wraps, as Numba's does.
        loop = self.context.make_helper(builder, kind)
        loop.iter, loop.step = cgutils.alloca_once_value(builder, start), step
        rises = builder.icmp_signed(">", span, zero)
        if len(arguments) < 3:
            loop.stop = builder.select(rises, bounds.stop, start)
            return loop._getvalue()
        with cgutils.if_unlikely(builder, builder.icmp_signed("==", step, zero)):
            message = ("range() arg 3 must not be zero",)
            self._lower.call_conv.return_user_exc(builder, ValueError, message)
        # How far the counter may still move, which is negative when the loop is over. Comparing
        # the counter itself would miss the end where a step overflows.
        falls = cgutils.is_neg_int(builder, step)
        upwards = builder.sub(builder.select(rises, span, zero), step.type(1))
        room = builder.select(falls, builder.not_(span), upwards)
        loop.count = cgutils.alloca_once_value(builder, room)
        loop.stop = builder.select(falls, step, builder.neg(step))  # what each step adds to that
        return loop._getvalue()

    def _advance(self, pair: Any, loop: Any, arguments: list[Any]) -> Any:
        builder, index = self.builder, self.builder.load(loop.iter)
        is_exact = pair.first_type.signed and self._ranges.cannot_wrap(arguments)
        result = self.context.make_helper(builder, pair)
        result.first = index
        if len(arguments) < 3:
            result.second = builder.icmp_signed("<" if is_exact else "!=", index, loop.stop)
        else:
            room = builder.load(loop.count)
            result.second = builder.icmp_signed(">=", room, room.type(0))
            builder.store(builder.add(room, loop.stop, flags=["nsw"]), loop.count)
        # A value past the last may overflow, and nothing reads it.
        builder.store(builder.add(index, loop.step, flags=["nsw"] * is_exact), loop.iter)
        return result._getvalue()


class Ranges:
    """What a function's code shows of its ranges."""

    def __init__(self, code: Any, typemap: Any) -> None:
        self._assigned, self._typemap = definitions(code), typemap
        # An iterator that shares a variable with another must work as that one does.
        self._shared = {
            id(node)
            for name in self._assigned
            if isinstance(typemap.get(name), types.RangeIteratorType)
            and len(sources := self._sources(name)) > 1
            for node in sources
        }

    def arguments(self, iterator: str) -> list[Any] | None:
        """Those of `range`, if the variable is a loop's own iterator over one call of it."""
        node = self._source(iterator)
        if operation(node) != "getiter" or id(node) in self._shared:
            return None
        call = self._source(node.value.name)
        is_range = self._callee(call) is range and not call.vararg
        return list(call.args) if is_range else None

    def cannot_wrap(self, arguments: list[Any]) -> bool:
        """Numba's counter wraps round if the bounds are far apart, and the step leads away."""
        if len(arguments) == 1:
            return True
        start, stop, *step = map(self._is_natural, arguments)
        falls = any(self._literal(each) < 0 for each in arguments[2:])
        bits = [getattr(self._typemap[each.name], "bitwidth", 64) for each in arguments]
        is_widened = max(bits[:2]) < max(bits) == 64
        return is_widened or (stop and (start or all(step))) or (start and falls)

    def _literal(self, variable: Any) -> int:
        return int(getattr(self._typemap[variable.name], "literal_value", 0))

    def _is_natural(self, variable: Any) -> bool:
        kind, node = self._typemap[variable.name], self._source(variable.name)
        if isinstance(kind, types.IntegerLiteral):
            return bool(0 <= kind.literal_value < 1 << 63)
        if operation(node) in ("static_getitem", "exhaust_iter"):
            return self._is_natural(node.value)
        if operation(node) == "binop" and node.fn is operator.mul:
            factors = self._source(node.lhs.name), self._source(node.rhs.name)
            return kind == types.int64 and all(map(self._is_register, factors))
        if operation(node) == "getattr" and isinstance(self._typemap[node.value.name], types.Array):
            return node.attr in ("shape", "size")
        callee = self._callee(node)
        is_ours = str(getattr(callee, "__module__", "")).startswith(("numba.", "nkcore."))
        counts = callee is len or (is_ours and getattr(callee, "__name__", "") in _GRID)
        return counts or self._is_register(node)

    def _is_register(self, node: Any) -> bool:
        is_read = operation(node) == "getattr"
        return is_read and "Dim3" in type(self._typemap[node.value.name]).__name__

    def _callee(self, node: Any) -> Any:
        function = self._typemap[node.func.name] if operation(node) == "call" else None
        return function.typing_key if isinstance(function, types.Function) else None

    def _source(self, name: str) -> Any:
        sources = self._sources(name)
        return sources[0] if len(sources) == 1 else None

    def _sources(self, name: str) -> list[Any]:
        """The expressions that a variable may hold, through any copies."""
        found, names = [], [name]
        for each in names:
            for node in self._assigned.get(each, ()):
                if operation(node) != "Var":
                    found.append(node)
                elif node.name not in names:
                    names.append(node.name)
        return found
