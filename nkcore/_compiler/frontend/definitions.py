"""Reads and extends Numba's IR. By name, since Numba and numba-cuda each have their own classes."""

import contextlib
import operator
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any


def ir_module(function: Any) -> Any:
    return sys.modules[type(function).__module__]


def operation(node: Any) -> str:
    return str(node.op) if type(node).__name__ == "Expr" else type(node).__name__


def operator_of(node: Any) -> Any:
    """`add` for both `a + b` and `a += b`. None if the node applies no operator."""
    if operation(node) == "inplace_binop":
        return node.immutable_fn
    return node.fn if operation(node) in ("binop", "unary") else None


def callee_type(node: Any, typemap: Any) -> Any:
    """None if the node is not a call."""
    return typemap[node.func.name] if operation(node) == "call" else None


def assignments(function: Any) -> Iterator[tuple[Any, Any]]:
    """Each with its block."""
    for block in function.blocks.values():
        yield from ((block, each) for each in block.body if operation(each) == "Assign")


def made_in(function: Any) -> list[Any]:
    """The nodes that make its inner functions."""
    return [s.value for _, s in assignments(function) if operation(s.value) == "make_function"]


def definitions(function: Any) -> dict[str, list[Any]]:
    """What is assigned to each variable. Numba's own table goes stale between its passes."""
    found: dict[str, list[Any]] = {}
    for _, statement in assignments(function):
        found.setdefault(statement.target.name, []).append(statement.value)
    return found


def only_definition(variable: Any, function: Any) -> Any:
    """What it is assigned, through any copies. None if that is more than one thing."""
    with contextlib.suppress(KeyError):
        return function.get_definition(variable)


def computed_by(statement: Any) -> Any:
    """The right side of an assignment, or any other statement itself."""
    return statement.value if operation(statement) == "Assign" else statement


def ordered(node: Any) -> tuple[Any, ...]:
    """The lesser and the greater variable of a `<`, `<=`, `>` or `>=`. Empty for another node."""
    if operator_of(node) in (operator.lt, operator.le):
        return node.lhs, node.rhs
    return (node.rhs, node.lhs) if operator_of(node) in (operator.gt, operator.ge) else ()


def variables_in(statement: Any) -> list[Any]:
    """Those that it reads."""
    node = computed_by(statement)
    return [node] if operation(node) == "Var" else getattr(node, "list_vars", list)()


def read_counts(function: Any) -> Counter[str]:
    """How often each variable is read, by name."""
    statements = (each for block in function.blocks.values() for each in block.body)
    return Counter(variable.name for each in statements for variable in variables_in(each))


def add_before(block: Any, statement: Any, value: Any) -> Any:
    """A new variable that holds the value."""
    variable = block.scope.redefine("$nk", statement.loc)
    at = next(at for at, each in enumerate(block.body) if each is statement)
    block.body.insert(at, ir_module(block).Assign(value, variable, statement.loc))
    return variable
