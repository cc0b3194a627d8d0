"""Gives a kernel's parameters what its signature has decided, before Numba looks at the code."""

import contextlib
from types import FunctionType
from typing import Any

from nkcore._compiler.frontend import branches
from nkcore._compiler.frontend.definitions import (
    add_before,
    assignments,
    definitions,
    ir_module,
    operation,
)
from nkcore._compiler.frontend.patching import patched
from nkcore._compiler.frontend.translate import Translator, translator_of
from nkcore._compiler.signature import ArrayType, ConstType, Signature, has_member

_BOUND = "__nkcore_bound__"


def kernel_for(
    translator: Translator, function: FunctionType, signature: Signature
) -> FunctionType:
    translator.has_member = has_member(signature)
    copy = translator.kernel(function)
    values = {
        position: translator.value(kind.value)
        for position, kind in enumerate(signature)
        if isinstance(kind, ConstType)
    }
    records = {
        i for i, kind in enumerate(signature) if isinstance(kind, ArrayType) and kind.is_record
    }
    copy.__globals__[_BOUND] = {copy.__code__: (values, records)}  # Inner functions see it too.
    return copy


def is_kernel(copy: FunctionType) -> bool:
    return copy.__code__ in copy.__globals__.get(_BOUND, ())


def applied(interpreter: Any) -> contextlib.AbstractContextManager[None]:
    """`interpreter` is the target's class that turns bytecode into Numba's IR."""
    theirs = interpreter.interpret

    def interpret(self: Any, bytecode: Any) -> Any:
        code = theirs(self, bytecode)
        function = code.func_id.func
        if (translator := translator_of(function)) is None:
            return code
        if bound := function.__globals__.get(_BOUND, {}).get(function.__code__):
            _bind(code, translator, *bound)
        if translator.options.promotion != "numpy" and not translator.options.jit.is_served:
            branches.compare_in_64_bits(code, translator)
        return code

    return patched(interpreter, interpret=interpret)


def _bind(code: Any, translator: Translator, values: dict[int, Any], records: set[int]) -> None:
    """A constant becomes a global, so that Numba prunes branches by it."""
    for block, statement in list(assignments(code)):
        given = statement.value
        if operation(given) == "Arg" and given.index in values:
            # Numba says why it cannot type a global only if the function's module has that name.
            name = f"{given.name}, an nk.Const"
            code.func_id.func.__globals__[name] = None
            statement.value = ir_module(code).Global(name, values[given.index], given.loc)
        elif operation(given) == "Arg" and given.index in records:
            statement.value = only_element(block, statement, add_before(block, statement, given))
    if values:
        branches.decide(code, translator)
    code._definitions.clear()
    code._definitions.update(definitions(code))


def only_element(block: Any, statement: Any, array: Any) -> Any:
    """The expression `array[()]`."""
    ir = ir_module(block)
    index = add_before(block, statement, ir.Const((), statement.loc))
    return ir.Expr.getitem(array, index, statement.loc)
