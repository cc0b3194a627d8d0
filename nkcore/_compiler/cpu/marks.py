"""What checked code has only on the CPU device: loops that can be stopped, and for the inspector,
each statement's line and each array's name."""

import dis
import functools
import itertools
import json
import math
from collections.abc import Iterator
from types import CodeType
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.analysis import compute_cfg_from_blocks

from nkcore._compiler import inspected, sites
from nkcore._compiler.frontend.checks import Checks, name_of
from nkcore._compiler.frontend.definitions import assignments, callee_type, definitions, operation
from nkcore._compiler.frontend.range_bounds import Extremes
from nkcore._compiler.inspected import INSPECTOR, Notice
from nkcore._compiler.references import is_library

LINE = "nkcore.line"  # the site of the user's statement that is running
RAN = "nkcore.ran"

_i64 = ir.IntType(64)
_STOPPED = "it was stopped in this loop"
_BRIEF = Extremes(-4096, 4096)
_DOUBLES = types.float64, types.complex128
_BOOKKEEPING = ("Del", "Jump", "Return", "Arg", "Global", "FreeVar", "cast", "null", "undef")
_LEAVING = ("LOAD_CONST", "POP_TOP", "POP_ITER", "NOP", "SWAP", "RETURN_VALUE", "RETURN_CONST")
_FAILURE_AT = inspected.STATE.fields["failure"][1] - inspected.STATE.itemsize  # type: ignore[index]


def _is_users(function: Any) -> bool:
    return not (is_library(function.__module__) or str(function.__module__).startswith("nkcore."))


def _early_returns(code: CodeType) -> set[int | None]:
    """Their lines. A return that Python adds has the position of what comes before it."""
    placed = [(one.opname, at) for one in dis.get_instructions(code) if (at := one.positions)]
    others = {at for name, at in placed if name not in _LEAVING}
    margin = min((at.col_offset for _, at in placed if at.col_offset), default=None)
    returns = {at for name, at in placed if name.startswith("RETURN_")} - others
    return {at.lineno for at in returns if margin is None or at.col_offset != margin}


def _leaves(kind: Any, start: int = 0) -> Iterator[tuple[Any, range]]:
    """The numbers in an element, each with its bytes."""
    if isinstance(kind, types.Record):
        for name in kind.fields:
            yield from _leaves(kind.typeof(name), start + kind.offset(name))
    elif isinstance(kind, types.NestedArray):
        for at in range(start, start + kind.size, kind.size // max(kind.nitems, 1) or 1):
            yield from _leaves(kind.dtype, at)
    else:
        yield kind, range(start, start + getattr(kind, "bitwidth", 8) // 8)


class Marks(Checks):
    blocks: Any
    module: Any
    _ranges: Any
    _statement: Any = None
    _callers_line: Any = None

    @functools.cached_property
    def _mode(self) -> str:
        return "" if self.translator is None else self.translator.options.inspect

    @functools.cached_property
    def _is_users(self) -> bool:
        return _is_users(self.func_ir.func_id.func)

    @functools.cached_property
    def _loop_headers(self) -> list[Any]:
        if self.translator is None or not self.translator.checked or not self._is_users:
            return []
        graph = compute_cfg_from_blocks(self.blocks)
        headers = {header for _, header in graph._find_back_edges()}
        innermost = [one for one in graph.loops().values() if one.body & headers == {one.header}]
        brief = {loop.header for loop in innermost if self._is_brief(self.blocks[loop.header])}
        calls = {
            label for label, block in self.blocks.items() if any(map(self._recurs, block.body))
        }
        return [self.blocks[label] for label in headers - brief | calls]

    def _recurs(self, inst: Any) -> bool:
        node: Any = getattr(inst, "value", None)
        return isinstance(callee_type(node, self.fndesc.typemap), types.RecursiveCall)

    @functools.cached_property
    def _early_exits(self) -> set[int | None]:
        assert self.translator is not None
        code, kernel = self.func_ir.func_id.code, next(iter(self.translator.sites))
        is_kernel = (code.co_filename, code.co_firstlineno) == (kernel.filename, kernel.line)
        return _early_returns(code) if is_kernel else set()

    def _is_brief(self, header: Any) -> bool:
        """A test in each turn would keep such a loop from being unrolled."""
        steps = [
            one.value for one in header.body if operation(getattr(one, "value", 0)) == "iternext"
        ]
        bounds = steps and self._ranges and self._ranges.bounds(steps[0].value.name)
        return bool(bounds and bounds.start.within(_BRIEF) and bounds.stop.within(_BRIEF))

    def lower_block(self, block: Any) -> None:
        self._counted: set[tuple[int, bool]] = set()
        if any(block is header for header in self._loop_headers):
            self.loc = next((s for s in block.body if self._does_work(s)), block.body[-1]).loc
            report = self.builder.inttoptr(self.report_address(), _i64.as_pointer())
            stop = self.builder.gep(report, [_i64(sites.STOP)])
            flag = self.builder.load_atomic(stop, "monotonic", 8)
            with cgutils.if_unlikely(self.builder, cgutils.is_not_null(self.builder, flag)):
                self._set_line(self.site(sites.LINE, ""))
                self._fail((_STOPPED, "", []), sites.STOPPED)
                self._stop(KeyboardInterrupt)
        super().lower_block(block)  # type: ignore[misc]

    def lower_inst(self, inst: Any) -> None:
        self._statement = inst
        if self._mode and not self._is_users:  # A function of the user's may have run meanwhile.
            self._callers_line = self._callers_line or self.builder.load(self._line())
            self.builder.store(self._callers_line, self._line())
        elif self._mode and self._does_work(inst):
            is_double, array = self._is_double(inst), self.subscripted(inst)
            name = "" if array is None else name_of(array)
            self._set_line(self.site(sites.LINE, "", "d" * is_double, name))
            is_new = not {(self.loc.line, is_double), (self.loc.line, True)} & self._counted
            if self._mode == inspected.EXPLAIN and is_new:
                self._counted.add((self.loc.line, is_double))
                ran = ir.FunctionType(ir.VoidType(), [])
                self.builder.call(cgutils.get_or_insert_function(self.module, ran, RAN), [])
        is_return = type(inst).__name__ == "Return"
        if is_return and self._mode == inspected.CHECK and inst.loc.line in self._early_exits:
            self._tell(Notice.RETURN)
        super().lower_inst(inst)

    def _does_work(self, inst: Any) -> bool:
        """Numba's own statements often have the line of another."""
        if type(inst).__name__ != "Assign":
            return type(inst).__name__ not in _BOOKKEEPING
        kind, target = operation(inst.value), inst.target
        if kind == "Var":
            return not target.is_temp and name_of(target) != name_of(inst.value)
        return kind not in _BOOKKEEPING and not (kind == "Const" and target.is_temp)

    def _is_double(self, inst: Any) -> bool:
        node: Any = getattr(inst, "value", None)
        if operation(node) not in ("binop", "inplace_binop", "unary", "call"):
            return False
        signature = self.fndesc.calltypes.get(node)
        if signature is None:
            return False
        if node.op == "call":  # A helper has lines of its own, and a conversion computes nothing.
            callee = self._base.typeof(node.func.name)
            home = getattr(getattr(callee, "dispatcher", None), "py_func", None)
            if isinstance(callee, types.NumberClass) or (home and _is_users(home)):
                return False
        return any(kind in _DOUBLES for kind in (signature.return_type, *signature.args))

    def _line(self) -> Any:
        return self.module.globals.get(LINE) or ir.GlobalVariable(self.module, _i64, LINE)

    def _set_line(self, site: int) -> None:
        if self._mode:
            self.builder.store(_i64(site), self._line())

    def _tell(self, why: Notice, *values: Any) -> None:
        signature = ir.FunctionType(ir.VoidType(), [_i64] * 6)
        inspector = cgutils.get_or_insert_function(self.module, signature, INSPECTOR)
        padding = [_i64(0)] * (4 - len(values))
        self.builder.call(inspector, [self.report_address(), _i64(why.value), *values, *padding])

    def _name_given_to(self, variable: Any) -> str:
        """An assignment of several values passes each through temporaries, or through a tuple."""
        defined = definitions(self.func_ir)

        def origin(node: Any) -> Any:
            kind = operation(node)
            if kind == "Var" and node.name != variable.name and node.is_temp:
                return origin(defined[node.name][0])
            if kind == "static_getitem" and operation(whole := origin(node.value)) == "build_tuple":
                return origin(whole.items[node.index]) if type(node.index) is int else node
            return origin(node.value) if kind == "exhaust_iter" else node

        copies = (each for _, each in assignments(self.func_ir) if not each.target.is_temp)
        found = (each.target for each in copies if origin(each.value) == variable)
        return name_of(next(found, variable) if variable.is_temp else variable)

    def note_array(self, data: Any, extents: list[int], itemsize: int) -> None:
        if not self._mode:
            return
        target, nbytes = self._statement.target, math.prod(extents) * itemsize
        element = getattr(self._base.typeof(target.name), "dtype", None)
        leaves, address = list(_leaves(element)), self.builder.ptrtoint(data, _i64)
        codes = "d" * any(kind in _DOUBLES for kind, _ in leaves)
        text, name = json.dumps([itemsize, extents]), self._name_given_to(target)
        site = self.site(sites.ARRAY, text, codes, name)
        self._tell(Notice.DECLARE, address, _i64(nbytes), _i64(site))
        if self._mode == inspected.CHECK and isinstance(element, types.Record):
            used = {at for _, part in leaves for at in part}
            for is_used, run in itertools.groupby(range(itemsize), used.__contains__):
                if not is_used:
                    first, *rest = run
                    sizes = map(_i64, (1 + len(rest), itemsize, nbytes))
                    self._tell(Notice.PADDING, self.builder.add(address, _i64(first)), *sizes)

    def failure_address(self, site: Any) -> Any:
        if not self._mode:
            return self.report_address()
        self._tell(Notice.FAIL, site, self.builder.load(self._line()))
        at = self.builder.add(self.report_address(), _i64(_FAILURE_AT))
        return self.builder.load(self.builder.inttoptr(at, _i64.as_pointer()))
