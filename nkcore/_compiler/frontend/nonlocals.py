"""Has a function and those inside it share their variables, as Python's cells do.

Numba has no cells. It simplifies an inner function by itself before it inlines it, which loses
assignments to shared variables. So that step leaves them alone, and each is joined to its owner's.
"""

import contextlib
import dis
import functools
from collections import Counter
from collections.abc import Iterator
from types import CodeType
from typing import Any

from numba.core.errors import TypingError
from numba.core.ir import Loc

from nkcore._compiler.frontend.definitions import (
    assignments,
    computed_by,
    ir_module,
    made_in,
    operation,
)
from nkcore._compiler.frontend.patching import patched
from nkcore._compiler.references import code_objects, inner_functions, is_library


@contextlib.contextmanager
def shared(core: Any) -> Iterator[None]:
    """`core` is the target's package of that name."""
    interpreter, inliner = core.interpreter.Interpreter, core.inline_closurecall
    loads, reassigned = interpreter.op_LOAD_DEREF, core.ssa._find_defs_violators
    reads, joins = inliner.get_ir_of_code, inliner._replace_freevars

    def load(self: Any, step: Any, *args: Any, **named: Any) -> None:
        """In `c + f()`, Numba would read `c` after the call, since it sees no assignment."""
        loads(self, step, *args, **named)
        if step.opname == "LOAD_DEREF":  # From Python 3.13 it also loads the cell for a closure.
            source = getattr(self.current_block.body[-1].value, "name", None)
            if source in _written_inside(self.func_id.func.__code__):
                self.assigner = type(self.assigner)()  # It forgets which variables are copies.

    def read(namespace: dict[str, Any], source: CodeType) -> Any:
        only_reads = not (inner_functions(source) or any(_outer_writes(source)))
        if only_reads or is_library(namespace.get("__name__")):
            return _without_nulls(reads(namespace, source))
        cells = {*source.co_cellvars, *source.co_freevars}

        def unshared(*args: Any) -> list[str]:
            return [name for name in reassigned(*args) if name.partition(".")[0] not in cells]

        with (
            patched(inliner.InlineClosureCallPass, run=lambda *_: None),
            patched(core.ssa, _find_defs_violators=unshared),
        ):
            code = _without_nulls(reads(namespace, source))
        _name_outer_variables(core, code, source.co_freevars)
        return code

    def join(blocks: Any, cells: list[Any]) -> None:
        nodes = [computed_by(each) for block in blocks.values() for each in block.body]
        owners = {node.name: cells[node.index] for node in nodes if operation(node) == "FreeVar"}
        core.ir_utils.replace_vars(
            blocks, {k: v for k, v in owners.items() if operation(v) == "Var"}
        )
        joins(blocks, cells)

    with (
        patched(interpreter, op_LOAD_DEREF=load),
        patched(inliner, get_ir_of_code=read, _replace_freevars=join),
    ):
        yield


def _without_nulls(code: Any) -> Any:
    """On a path that does not set a variable, that step assigns a null, which cannot be typed."""
    for block in code.blocks.values():
        block.body = [each for each in block.body if operation(computed_by(each)) != "null"]
    return code


def _name_outer_variables(core: Any, code: Any, names: tuple[str, ...]) -> None:
    """Gives each its plain name, where it is assigned and where it is captured again."""
    ir, first = ir_module(code), code.blocks[min(code.blocks)]
    scope, statements = first.scope, [each for _, each in assignments(code)]
    plain = {name: ir.Var(scope, name, code.loc) for name in names}
    loaded = {s.target.name: s.value.name for s in statements if operation(s.value) == "FreeVar"}
    cells = {each.closure for each in made_in(code)}
    versions = {}
    for statement in statements:
        if statement.target in cells:
            items = statement.value.items
            items[:] = [
                plain[loaded[v.name]] if v.is_temp and v.name in loaded else v for v in items
            ]
        elif statement.target.unversioned_name in plain:
            versions[statement.target.name] = plain[statement.target.unversioned_name]
    core.ir_utils.replace_vars(code.blocks, versions)
    for at, name in enumerate(names):
        scope.var_redefinitions.pop(name, None)
        mention = ir.FreeVar(at, name, None, code.loc)  # From this, `join` finds its owner's.
        first.body.insert(0, ir.Assign(mention, scope.redefine("$nk", code.loc), code.loc))


def refuse_lost_writes(code: CodeType) -> None:
    """For a function that is compiled by itself."""
    for name, line in _outer_writes(code):
        raise TypingError(
            f"this assignment to nonlocal {name} would be lost, since a kernel, a helper or a "
            "function that is passed on cannot change a variable outside it; return the value",
            Loc(code.co_filename, line),
        )


def changing_in(inner: CodeType, code: CodeType) -> set[str]:
    """The variables that `inner` captures from `code`, or from between them, and that change."""
    counts = Counter(step.argval for step in _stores(code))
    counts.update([*code.co_varnames, *_written_inside(code)])  # A cell among those is a parameter.
    own = {name for name in code.co_cellvars if counts[name] > 1}
    for each in inner_functions(code):
        if inner in code_objects(each):
            return (own & set(each.co_freevars) & set(inner.co_freevars)) | changing_in(inner, each)
    return set()


def _stores(code: CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname == "STORE_DEREF"]


@functools.lru_cache(maxsize=1024)  # It is asked at each read of a shared variable.
def _written_inside(code: CodeType) -> frozenset[str]:
    return frozenset(name for each in inner_functions(code) for name, _ in _outer_writes(each))


def _outer_writes(code: CodeType) -> Iterator[tuple[str, int | None]]:
    """The name and line of each assignment, at any depth, to a variable from outside it."""
    if code.co_freevars:
        writes = [(step.argval, step.positions and step.positions.lineno) for step in _stores(code)]
        writes += [each for inner in inner_functions(code) for each in _outer_writes(inner)]
        yield from (each for each in writes if each[0] in code.co_freevars)
