"""Branches on constants. Numba prunes only `if a` and `if a == b`, and by Python's rules."""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from nkcore._compiler.frontend.constants import Constants, NotConstant, drop_unused
from nkcore._compiler.frontend.definitions import add_before, ir_module, operation
from nkcore._compiler.frontend.numpy_rules import COMPARISONS
from nkcore._compiler.frontend.translate import Translator

_IDENTITIES = operator.is_, operator.is_not


def _tests(code: Any) -> Iterator[tuple[Any, Any]]:
    """The statement `bool(condition)` of each branch, with its block."""
    for block in code.blocks.values():
        if operation(branch := block.terminator) == "Branch":
            for each in block.body:
                is_test = operation(each) == "Assign" and each.target.name == branch.cond.name
                if is_test and operation(each.value) == "call" and len(each.value.args) == 1:
                    yield block, each


def _settle(code: Any, block: Any, test: Any, answer: object) -> None:
    known = ir_module(code).Global("condition", bool(answer), test.loc)
    test.value.args = [variable := add_before(block, test, known)]
    code._definitions[variable.name] = [known]


def _is_inexact(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_is_inexact, value))
    return isinstance(value, (float, complex, np.generic))


def decide(code: Any, translator: Translator) -> None:
    """Settles each condition for which Python surely gives a kernel's answer."""

    def admit(value: Any, node: Any) -> Any:
        is_refused = isinstance(value, int) and not -(1 << 63) <= value < 1 << 63
        if operation(node) == "binop":
            sides = constants.of(node.lhs), constants.of(node.rhs)
            has_identity = any(side is None or isinstance(side, type) for side in sides)
            is_refused |= _is_inexact(sides) or (node.fn in _IDENTITIES and not has_identity)
        if is_refused or (_is_inexact(value) and not isinstance(value, tuple)):
            raise NotConstant
        return value

    constants, replaced = Constants(code, translator, {}, admit), []
    for block, test in list(_tests(code)):
        with contextlib.suppress(NotConstant):
            if type(answer := constants.of(test.value.args[0])) in (bool, int):
                replaced += test.value.args
                _settle(code, block, test, answer)
    drop_unused(code, replaced)


def _only_named(value: Any, node: Any) -> Any:
    if operation(node) not in ("Const", "Global", "FreeVar", "Var"):
        raise NotConstant
    return value


def compare_in_64_bits(code: Any, translator: Translator) -> None:
    """As a kernel does by Numba's rules. Python would round `0.1` to meet a float32."""
    constants = Constants(code, translator, {}, _only_named)
    for block, test in list(_tests(code)):
        node = constants.node_of(test.value.args[0])
        if operation(node) == "binop" and node.fn in COMPARISONS:
            with contextlib.suppress(NotConstant, TypeError, ValueError):
                sides = constants.of(node.lhs), constants.of(node.rhs)
                if any(isinstance(side, np.inexact) for side in sides):
                    _settle(code, block, test, node.fn(*(np.float64(1) * side for side in sides)))
