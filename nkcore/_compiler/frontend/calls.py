"""Gives a called function the arguments, defaults and captured values that Python would.

Numba drops the keywords of an inner function's call, appends all of its defaults, and passes what
it captures through source text. It fills keyword-only parameters from the positional arguments.
"""

import contextlib
import inspect
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType
from typing import Any

from numba.core.errors import TypingError

from nkcore._compiler.frontend import nonlocals
from nkcore._compiler.frontend.definitions import (
    add_before,
    assignments,
    computed_by,
    ir_module,
    made_in,
    only_definition,
    operation,
    read_counts,
    variables_in,
)
from nkcore._compiler.frontend.patching import patched
from nkcore._compiler.frontend.translate import Translator, translator_of, without_star
from nkcore._compiler.reachability import closure

_CONSTANTS = "Const", "Global", "FreeVar"


@contextlib.contextmanager
def as_in_python(core: Any) -> Iterator[None]:
    """`core` is the target's package of that name."""
    interpreter, inliner = core.interpreter.Interpreter, core.inline_closurecall
    interprets, binds = interpreter.interpret, inliner._get_callee_args
    converts = core.untyped_passes.convert_code_obj_to_function

    def interpret(self: Any, bytecode: Any) -> Any:
        code = interprets(self, bytecode)
        if _is_ours(code):
            _check_parameters(code)
            _copy_defaults(code)
        return code

    def bind(call: Any, callee: Any, loc: Any, code: Any) -> Any:
        translator = translator_of(code.func_id.func)
        if translator and operation(callee) == "make_function" and not call.vararg:
            return _arguments(call, callee, code, translator)
        if translator and isinstance(callee, FunctionType):
            _refuse_keywords(callee.__code__, loc)
        return binds(call, callee, loc, code)

    def convert(made: Any, code: Any) -> Any:
        return _passed_on(made, code) if _is_ours(code) else converts(made, code)

    with (
        patched(interpreter, interpret=interpret),
        nonlocals.shared(core),
        patched(inliner, _get_callee_args=bind),
        patched(core.untyped_passes, convert_code_obj_to_function=convert),
    ):
        yield


def _is_ours(code: Any) -> bool:
    return translator_of(code.func_id.func) is not None


def _check_parameters(code: Any) -> None:
    """An inner function may have a `**` parameter that it does not read."""
    source = code.func_id.func.__code__
    if (keywords := inspect.getargs(source).varkw) and read_counts(code)[keywords]:
        _refuse_keywords(source, code.loc)


def _refuse_keywords(source: CodeType, loc: Any) -> None:
    if source.co_flags & inspect.CO_VARKEYWORDS:
        raise TypingError(f"{source.co_name} has a ** parameter", loc)


def _copy_defaults(code: Any) -> None:
    """A variable that is a default may change between the `def` and the call."""
    held = {each.defaults for each in made_in(code)}
    for block, statement in [found for found in assignments(code) if found[1].target in held]:
        items = statement.value.items
        for at, variable in enumerate(items):
            items[at] = add_before(block, statement, variable)
            code._definitions[items[at].name] = [variable]


def _arguments(call: Any, made: Any, code: Any, translator: Translator) -> list[Any]:
    """One for each parameter of an inner function that is being inlined."""
    signature, named = _signature(made.code, _items(made.defaults, code)), dict(call.kws)
    try:
        bound = signature.bind(*call.args, **named)
    except TypeError as error:
        message = f"in this call of {made.code.co_name}: {error}"
        try:
            bound = _without_surplus(signature, call.args, named)
        except TypeError:
            raise TypingError(message, call.loc) from None
        # Every parameter has its argument, and programs that ran with the surplus must still run.
        translator.warn(f"{message}; the surplus is ignored", call.loc)
    bound.apply_defaults()
    return [_packed(each, call) for each in bound.arguments.values()]


def _packed(argument: Any, call: Any) -> Any:
    if type(argument) is dict:  # The function does not read it.
        return ir_module(call).Const(None, call.loc)
    is_rest = type(argument) is tuple
    return ir_module(call).Expr.build_tuple(list(argument), call.loc) if is_rest else argument


def _without_surplus(signature: inspect.Signature, given: Any, named: dict[str, Any]) -> Any:
    plain = [p.name for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
    has_rest = any(p.kind is p.VAR_POSITIONAL for p in signature.parameters.values())
    bound = signature.bind_partial(*(given if has_rest else given[: len(plain)]))
    wanted = {name: named[name] for name in plain if name in named and name not in bound.arguments}
    return signature.bind(*bound.args, **wanted)


def _signature(source: CodeType, defaults: tuple[Any, ...]) -> inspect.Signature:
    cells = tuple(CellType() for _ in source.co_freevars)
    return inspect.signature(without_star(FunctionType(source, {}, None, defaults, cells)))


def _items(held: Any, code: Any) -> tuple[Any, ...]:
    """The variables in a function's tuple of defaults or of cells."""
    return () if held is None else tuple(code.get_definition(held).items)


def _is_used(made: Any, code: Any) -> bool:
    """Other than by being copied, or captured by inner functions that are not used either."""
    statements = [each for block in code.blocks.values() for each in block.body]
    cells = {each.closure for each in made_in(code)}

    def readers(statement: Any) -> list[Any]:
        held = statement.target.name if hands_on(statement) else None
        return [each for each in statements if held in (v.name for v in variables_in(each))]

    def hands_on(statement: Any) -> bool:
        kind = operation(computed_by(statement))
        return kind in ("Var", "make_function") or (
            kind == "build_tuple" and statement.target in cells
        )

    return not all(
        map(hands_on, closure([s for s in statements if computed_by(s) is made], readers))
    )


def _passed_on(made: Any, code: Any) -> FunctionType:
    """An inner function as one that can be compiled by itself."""
    if not _is_used(made, code):
        return FunctionType((lambda: None).__code__, {})
    nonlocals.refuse_lost_writes(made.code)
    function, cells = code.func_id.func, []
    changing = nonlocals.changing_in(made.code, function.__code__)
    for name, variable in zip(made.code.co_freevars, _items(made.closure, code), strict=True):
        node = only_definition(variable, code)
        if name in changing or operation(node) not in _CONSTANTS:
            raise TypingError(
                "a function that is passed on can capture only a literal, a global or an nk.Const "
                f"that is assigned once, and {name} is not one; pass it as an argument",
                made.loc,
            )
        cells.append(CellType(node.value))
    defaults = tuple(code.get_definition(each).value for each in _items(made.defaults, code))
    return without_star(FunctionType(made.code, function.__globals__, None, defaults, tuple(cells)))
