"""An integer to a constant negative power, which is a float in Python and 0 in Numba.

The float must not spread to integers that were right: `x * 10 ** E if up else x // 10 ** -E` has
such a power on the side that does not run. So the function is typed both ways, and compared.
"""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

from numba import types

from nkcore._compiler.frontend.constants import Constants, NotConstant
from nkcore._compiler.frontend.definitions import (
    add_before,
    assignments,
    callee_type,
    operation,
    operator_of,
    variables_in,
)
from nkcore._compiler.frontend.integers import FRACTION, POWERS
from nkcore._compiler.frontend.translate import Translator, translator_of
from nkcore._compiler.frontend.weak import is_weak, weakened
from nkcore._compiler.frontend.weak_typing import has_weak_numbers, is_overload

_HOLD_NO_INTEGER = types.Float, types.Complex, types.Callable, types.NoneType


class _Power(NamedTuple):
    block: Any
    statement: Any
    base: Any
    exponent: Any


class _Typing(NamedTuple):
    typemap: dict[str, Any]
    is_valid: bool


class _AsFloat:
    """A constraint: the copy of an integer is a float."""

    def __init__(self, copy: Any) -> None:
        self._copy, self.loc = copy, copy.loc

    def __call__(self, inferer: Any) -> None:
        kind = inferer.typevars[self._copy.value.name].type
        if isinstance(kind, types.Integer):
            stays_weak = is_weak(kind) and has_weak_numbers(inferer.func_ir.func_id.func)
            kind = weakened(types.float64) if stays_weak else types.float64
        if kind is not None:
            inferer.add_type(self._copy.target.name, kind, loc=self.loc)


class NegativePowers:
    """Mixed into a target's `TypeInferer`."""

    constraints: Any
    func_ir: Any
    typevars: Any
    _floats: tuple[str, ...] | None = None  # the bases that are converted, once that is decided

    def copy(self, skip_recursion: bool = False) -> Any:
        clone = super().copy(skip_recursion)  # type: ignore[misc]
        clone._floats = self._floats
        return clone

    def build_constraint(self) -> None:
        translator = translator_of(self.func_ir.func_id.func)
        assert translator is not None
        if self._floats is None:
            self._floats = ()
            if not translator.options.jit.is_served:
                self._convert_bases(translator)
        super().build_constraint()  # type: ignore[misc]

    def typeof_assign(self, statement: Any) -> None:
        if statement.target.name in (self._floats or ()):
            self.constraints.append(_AsFloat(statement))
        else:
            super().typeof_assign(statement)  # type: ignore[misc]

    def _convert_bases(self, translator: Translator) -> None:
        code = self.func_ir
        constants = Constants(code, translator, self.typevars, lambda value, _: value)
        if not (powers := list(_negative_powers(code, constants, translator))):
            return
        before = self._typed_with(())
        if before.is_valid:  # Or else some of the types are missing.
            powers = [each for each in powers if _is_of_integers(each, before)]
        bases = {_copy_base(code, each): each for each in powers}
        if not before.is_valid:
            if not (before := self._typed_with(needed := self._fewest_of(tuple(bases)))).is_valid:
                return  # The error has another cause.
            self._floats = needed
        left = tuple(name for name in bases if name not in (self._floats or ()))
        # First together, which is quicker, and lets two of them share a tuple or a variable.
        for group in dict.fromkeys([left, *((name,) for name in left)]):
            if set(group) <= set(self._floats or ()):
                return
            after = self._typed_with(floats := (*(self._floats or ()), *group))
            if after.is_valid and not _spreads(code, before, after):
                before, self._floats = after, floats
            elif len(group) == 1:
                translator.warn(f"where this runs, {FRACTION}", bases[group[0]].statement.loc)

    def _fewest_of(self, floats: tuple[str, ...]) -> tuple[str, ...]:
        """Those that the function does not compile without, as in `(0.5, 2 ** -3)[i]`."""
        for name in floats:
            fewer = tuple(each for each in floats if each != name)
            floats = fewer if self._typed_with(fewer).is_valid else floats
        return floats

    def _typed_with(self, floats: tuple[str, ...]) -> _Typing:
        trial = self.copy()
        trial._floats = floats
        for name, variable in self.typevars.items():
            if variable.locked:  # A copy lacks these, which include the arguments.
                trial.lock_type(name, variable.type, variable.define_loc)
        trial.build_constraint()
        try:
            is_valid = not trial.propagate(raise_errors=False)
        except Exception:  # An overload may refuse a float in any way.
            is_valid = False
        return _Typing({name: each.type for name, each in trial.typevars.items()}, is_valid)


def _negative_powers(code: Any, constants: Constants, translator: Translator) -> Iterator[_Power]:
    functions = [translator.stand_in(each) for each in (pow, operator.pow)]
    for block, statement in assignments(code):
        node, operands = statement.value, tuple[Any, ...]()
        with contextlib.suppress(NotConstant, TypeError):
            if operator_of(node) is operator.pow:
                operands = node.lhs, node.rhs
            elif operation(node) == "call" and any(constants.of(node.func) is f for f in functions):
                operands = node.args
            if len(operands) == 2 and operator.index(constants.of(operands[1])) < 0:
                yield _Power(block, statement, *operands)


def _is_of_integers(power: _Power, typing: _Typing) -> bool:
    base, exponent = (typing.typemap.get(each.name) for each in (power.base, power.exponent))
    return isinstance(base, types.Integer) and getattr(exponent, "signed", False)


def _copy_base(code: Any, power: _Power) -> str:
    node, copy = power.statement.value, add_before(power.block, power.statement, power.base)
    code._definitions[copy.name] = [power.base]
    if operation(node) == "call":
        node.args = [copy, power.exponent]
    else:
        node.lhs = copy
    return str(copy.name)


def _spreads(code: Any, before: _Typing, after: _Typing) -> bool:
    """Whether an integer that is not made from the power may now be held as a float.

    A small constant counts, as it may go on to multiply a large integer. So does whatever another
    function does with the float.
    """
    changed = {name for name, kind in after.typemap.items() if before.typemap.get(name) != kind}

    def is_at_risk(variable: Any) -> bool:
        kind = after.typemap.get(variable.name)
        return variable.name not in changed and not isinstance(kind, _HOLD_NO_INTEGER)

    for _, statement in assignments(code):
        node, read = statement.value, variables_in(statement)
        if not any(each.name in changed for each in read):
            continue
        callee = callee_type(node, after.typemap)
        if operation(node) == "cast" or isinstance(callee, types.Dispatcher) or is_overload(callee):
            return True
        holds = statement.target.name in changed and not _computes(node, callee)
        if holds and any(map(is_at_risk, read)):
            return True
    return False


def _computes(node: Any, callee: Any) -> bool:
    """Rather than hold or choose one of its operands."""
    is_power = getattr(callee, "typing_key", None) in POWERS
    return is_power or operation(node) in ("binop", "inplace_binop", "getitem", "static_getitem")
