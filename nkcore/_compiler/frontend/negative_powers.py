"""An integer to a constant negative power, which is a float in Python and 0 in Numba.

The float must not spread to integers that were right: `x * 10 ** E if up else x // 10 ** -E` has
such a power on the side that does not run. So the function is typed both ways, and compared.
"""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

from numba import types
from numba.core.errors import NumbaError

from nkcore._compiler.frontend.constants import Constants, NotConstant
from nkcore._compiler.frontend.definitions import (
    add_before,
    assignments,
    callee_type,
    operation,
    operator_of,
    variables_in,
)
from nkcore._compiler.frontend.integers import FRACTION
from nkcore._compiler.frontend.translate import Translator, translator_of
from nkcore._compiler.frontend.weak import is_weak, weakened
from nkcore._compiler.frontend.weak_typing import has_weak_numbers

_ARITHMETIC = "Var", "binop", "inplace_binop", "unary"


class _Power(NamedTuple):
    block: Any
    statement: Any
    base: Any
    exponent: Any


class _Trial(NamedTuple):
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
        code, floats = self.func_ir, tuple[str, ...]()
        constants = Constants(code, translator, self.typevars, lambda value, _: value)
        if not (powers := list(_negative_powers(code, constants, translator))):
            return
        before = self._trial(floats)
        for power in powers:
            base, exponent = (before.typemap.get(v.name) for v in (power.base, power.exponent))
            if not (isinstance(base, types.Integer) and getattr(exponent, "signed", False)):
                continue
            wanted = *floats, _copy_base(code, power)
            after = self._trial(wanted)
            is_meant = _is_written_out(power.exponent, code, constants)
            if after.is_valid and (is_meant or not _spreads(power, code, before, after)):
                before, self._floats = after, (floats := wanted)
            elif before.is_valid:
                translator.warn(f"where this runs, {FRACTION}", power.statement.loc)

    def _trial(self, floats: tuple[str, ...]) -> _Trial:
        trial = self.copy()
        trial._floats = floats
        for name, variable in self.typevars.items():
            if variable.locked:  # A copy lacks these, which include the arguments.
                trial.lock_type(name, variable.type, variable.define_loc)
        trial.build_constraint()
        try:
            is_valid = not trial.propagate(raise_errors=False)
        except NumbaError:  # numba-cuda collects only its own class.
            is_valid = False
        return _Trial({name: each.type for name, each in trial.typevars.items()}, is_valid)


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


def _copy_base(code: Any, power: _Power) -> str:
    node, copy = power.statement.value, add_before(power.block, power.statement, power.base)
    code._definitions[copy.name] = [power.base]
    if operation(node) == "call":
        node.args = [copy, power.exponent]
    else:
        node.lhs = copy
    return str(copy.name)


def _is_written_out(exponent: Any, code: Any, constants: Constants) -> bool:
    """And read nowhere else, so that no condition can depend on its sign."""
    read = [v.name for block in code.blocks.values() for s in block.body for v in variables_in(s)]
    return operation(constants.node_of(exponent)) == "Const" and read.count(exponent.name) == 1


def _spreads(power: _Power, code: Any, before: _Trial, after: _Trial) -> bool:
    """Beyond arithmetic: to a variable that paths share, a tuple, a helper or a returned value."""
    changed = {name for name, kind in before.typemap.items() if after.typemap.get(name) != kind}
    for _, statement in assignments(code):
        node = statement.value
        is_arithmetic = operation(node) in _ARITHMETIC or statement is power.statement
        if statement.target.name in changed and not is_arithmetic:
            return True
        is_helper = isinstance(callee_type(node, after.typemap), types.Dispatcher)
        if is_helper and any(each.name in changed for each in variables_in(statement)):
            return True
    return False
