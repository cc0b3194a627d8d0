"""Checked mode and `print`, for both devices, added to Numba's lowering of each statement."""

import re
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError

from nkcore._compiler import sites
from nkcore._compiler.frontend import definitions, lang
from nkcore._compiler.frontend.translate import Translator, translator_of

_i64 = ir.IntType(64)
_CLAIM = "nkcore_claim_report"
_RAISES = ("StaticRaise", "DynamicRaise")
_CACHE_HINTS = ("ldca", "ldcg", "ldcs", "ldlu", "ldcv", "stcg", "stcs", "stwb", "stwt")
_SUBSCRIPTS = (*_CACHE_HINTS, "getitem", "setitem")
_KEYWORDS = ("ary", "array", "states", "idx", "index", "i")  # arrays first
# Their helpers start with an array and an index. Checking at the call names the user's line.
_INDEXING = ("numba.cuda.random", "nkcore._compiler.cpu.memory")
# An atomic casts its index, which is often a float from `math.floor`.
_ONE_INDEX = (types.Number, types.Boolean, types.IntEnumMember, types.Optional)
_INLINED = re.compile(r"^\w+?_v\d+_")  # Numba puts this before the names of a function it inlines.
_RAISED_INSIDE = "a call or an operation on this line raised an exception"

# A format string, the `struct` codes of its values, and those values as 64-bit words.
Message = tuple[str, str, list[Any]]


class Checks:
    """Mixed into a target's `Lower` class. It leaves alone what is not a translator's copy."""

    builder: Any
    context: Any
    fndesc: Any
    func_ir: Any
    loc: Any
    _collective: str | None = None  # The call of `lang` that threads are being stopped for.

    def report_address(self) -> Any:
        raise NotImplementedError

    def block_and_thread(self) -> list[Any]:
        raise NotImplementedError

    @property
    def _base(self) -> Any:
        return super()

    @property
    def translator(self) -> Translator | None:
        return translator_of(self.func_ir.func_id.func)

    def failure_address(self, site: Any) -> Any:
        return self.report_address()

    def site(self, kind: str, text: str, codes: str = "", array: str = "") -> int:
        assert self.translator is not None
        text = f"lang.{self._collective}()" if self._collective else text
        return self.translator.number(
            sites.ReportSite(kind, self.loc.filename, self.loc.line, text, codes, array)
        )

    def lower_inst(self, inst: Any) -> None:
        translator, kind = self.translator, type(inst).__name__
        if translator is not None and translator.target == "cpu" and kind == "Assign":
            self._meet_before_collective(inst.value)
        if translator is not None and kind == "Print":
            self._print(inst)
        elif translator is not None and kind in _RAISES and inst.exc_class is not None:
            if translator.checked:
                self._fail(self._exception(inst))
            self._stop(inst.exc_class)
        elif translator is not None and translator.checked and kind != "Return":
            if access := self._access(inst):
                self._check_bounds(*access)
            self._check_run(getattr(inst, "value", None))
            blocks = self.builder.function.blocks
            known = len(blocks)
            self._base.lower_inst(inst)
            for block in blocks[known:]:
                if isinstance(block.terminator, ir.Ret):
                    self._fail_before_leaving(block)
        else:
            self._base.lower_inst(inst)

    def _meet_before_collective(self, call: Any) -> None:
        """All calls share the barriers inside, so those could not say where a thread is missing."""
        if type(call).__name__ != "Expr" or call.op != "call":
            return
        self._collective = lang.collective_in(self._base.typeof(call.func.name))
        if self._collective:
            lang.meet(self.context, self.builder, self.translator, self._collective)
            self._collective = None

    def _stop(self, exception: type[BaseException]) -> None:
        self._base.return_exception(exception, None, loc=self.loc)

    def _fail_before_leaving(self, block: Any) -> None:
        """Numba's own code returns early when it raises, or when a function that it calls does."""
        resume, leave = self.builder.block, block.instructions.pop()
        block.terminator = None
        self.builder.position_at_end(block)
        self._fail((_RAISED_INSIDE, "", []))
        self.builder.ret(leave.return_value)
        self.builder.position_at_end(resume)

    def _typed(self, variable: Any) -> tuple[Any, Any]:
        return self._base.typeof(variable.name), self._base.loadvar(variable.name)

    def _items(self, kind: Any, value: Any) -> list[tuple[Any, Any]]:
        if not isinstance(kind, types.BaseTuple):
            return [(kind, value)]
        return [(item, self.builder.extract_value(value, i)) for i, item in enumerate(kind)]

    def subscripted(self, inst: Any) -> Any:
        return (self._subscript(inst) or [None])[0]

    def _access(self, inst: Any) -> tuple[Any, list[tuple[Any, Any]]] | None:
        """The array that a statement subscripts, and the type and value of each subscript."""
        if (found := self._subscript(inst)) is None:
            return None
        array, index, constant = found
        if index is not None:
            return array, self._items(*self._typed(index))
        return (array, [(types.int64, _i64(constant))]) if isinstance(constant, int) else None

    def _subscript(self, inst: Any) -> tuple[Any, Any, Any] | None:
        """The array's variable, and the index as a variable or else as a constant."""
        node = inst.value if type(inst).__name__ == "Assign" else inst
        operation = definitions.operation(node)
        if operation in ("getitem", "SetItem", "static_getitem", "StaticSetItem"):
            array = node.target if node is inst else node.value
            is_static = operation.lower().startswith("static")
            index = node.index_var if is_static else node.index
            constant = node.index
        elif operation == "call" and (node.args or node.kws):
            callee = self._base.typeof(node.func.name)
            name = str(getattr(getattr(callee, "typing_key", None), "__qualname__", ""))
            module = callee.dispatcher.py_func.__module__ if hasattr(callee, "dispatcher") else ""
            if not (name.startswith("atomic.") or name in _SUBSCRIPTS or module in _INDEXING):
                return None
            named = dict(node.kws)
            given = [*node.args, *(named[k] for k in _KEYWORDS if k in named), None, None]
            array, index = given[:2]
            index, constant = (None, 0) if name == "atomic.compare_and_swap" else (index, None)
        else:
            return None
        kind = array and _without_none(self._base.typeof(array.name))
        is_array = isinstance(kind, (types.Array, types.NumpyFlatType))
        return (array, index, constant) if is_array else None

    def _check_run(self, call: Any) -> None:
        """The first and the last element of a `lang.load` or a `lang.store`."""
        if type(call).__name__ != "Expr" or call.op != "call":
            return
        if (access := lang.access_in(call, self._base.typeof(call.func.name))) is None:
            return
        builder, (name, (array, index, items)) = self.builder, access
        signature = self.fndesc.calltypes[call]
        kind, run = (
            signature.args[1],
            signature.return_type if name == "load" else signature.args[2],
        )
        count = _i64(len(run)) if isinstance(run, types.BaseTuple) else self._shape(items)[0]
        given, value = self._typed(index)
        first = self.context.cast(builder, value, given, kind)
        with builder.if_then(cgutils.is_not_null(builder, count)):
            for end in (first, builder.add(first, builder.sub(count, _i64(1)))):
                self._check_bounds(array, [(kind, end)])

    def _shape(self, array: Any) -> list[Any]:
        declared, value = self._typed(array)
        kind = _without_none(declared)
        value = self.context.cast(self.builder, value, declared, kind)
        if isinstance(kind, types.NumpyFlatType):
            length = self.context.get_function(len, types.intp(kind))
            return [length(self.builder, [value])]
        view = self.context.make_array(kind)(self.context, self.builder, value)
        return list(cgutils.unpack_tuple(self.builder, view.shape, kind.ndim))

    def _unwrapped(self, subscript: tuple[Any, Any]) -> tuple[Any, Any]:
        """An array with no axes stands for its one element."""
        kind, value = subscript
        if not isinstance(kind, types.Array) or kind.ndim:
            return subscript
        view = self.context.make_array(kind)(self.context, self.builder, value)
        return kind.dtype, self.context.unpack_value(self.builder, kind.dtype, view.data)

    def _check_bounds(self, array: Any, subscripts: list[tuple[Any, Any]]) -> None:
        builder, shape = self.builder, self._shape(array)
        subscripts = [pair for pair in subscripts if not isinstance(pair[0], types.NoneType)]
        axis, outside, shown, codes, words = 0, cgutils.false_bit, [], "", []
        for kind, value in map(self._unwrapped, subscripts):
            if isinstance(kind, types.EllipsisType):
                shown.append("...")
                axis += len(shape) - len(subscripts)
            elif isinstance(kind, _ONE_INDEX) and axis < len(shape):
                index = wrapped = self.context.cast(builder, value, kind, types.int64)
                if is_signed := getattr(kind, "signed", True):
                    is_negative = builder.icmp_signed("<", index, _i64(0))
                    wrapped = builder.select(is_negative, builder.add(index, shape[axis]), index)
                outside = builder.or_(outside, builder.icmp_unsigned(">=", wrapped, shape[axis]))
                shown.append("{}")
                codes += "q" if is_signed else "Q"
                words.append(index)
            else:
                shown.append(":")
            axis += 1
        if not words:
            return
        name = name_of(array)
        text = (
            f"index {shown[0] if len(shown) == 1 else _tuple(shown)} is out of range for "
            f"{name or 'an array'} of shape {_tuple(['{}'] * len(shape))}"
        )
        with cgutils.if_unlikely(builder, outside):
            self._fail((text, codes + "q" * len(shape), words + shape), sites.BOUNDS, name)
            self._stop(IndexError)

    def _exception(self, inst: Any) -> Message:
        parts: list[Message] = [
            self._show(*self._typed(argument))
            if type(argument).__name__ == "Var"
            else (sites.literal(str(argument)), "", [])
            for argument in inst.exc_args or ()
        ]
        text, codes, words = _join(parts, ", ")
        is_assert = inst.exc_class is AssertionError
        what = "assertion failed" if is_assert else f"raised {inst.exc_class.__name__}"
        if len(words) > sites.OUTPUT - sites.VALUES:
            return what, "", []
        return what + (text and f": {text}"), codes, words

    def _show(self, kind: Any, value: Any) -> Message:
        """In the forms that Numba's `print` has on a GPU."""
        builder = self.builder
        if isinstance(kind, types.StringLiteral):
            return sites.literal(kind.literal_value), "", []
        if isinstance(kind, types.BaseTuple):
            parts = [self._show(*item) for item in self._items(kind, value)]
            text, codes, words = _join(parts, ", ")
            return f"({text}{',' * (len(parts) == 1)})", codes, words
        if isinstance(kind, types.Boolean):
            return "{}", "?", [builder.zext(value, _i64)]
        if isinstance(kind, types.Integer):
            word = self.context.cast(builder, value, kind, types.int64)
            return "{}", "q" if kind.signed else "Q", [word]
        if isinstance(kind, types.Complex):
            real, imaginary = (self._attribute(kind, value, part) for part in ("real", "imag"))
            return "({:f}{:+f}j)", "dd", real[2] + imaginary[2]
        if isinstance(kind, types.Number):
            if kind.bitwidth < 32:
                value, kind = self.context.cast(builder, value, kind, types.float32), types.float32
            double = self.context.cast(builder, value, kind, types.float64)
            return "{:f}", "d", [builder.bitcast(double, _i64)]
        if "Dim3" in type(kind).__name__:
            text, codes, words = _join([self._attribute(kind, value, a) for a in "xyz"], ", ")
            return f"({text})", codes, words
        raise TypingError(f"a kernel can show numbers, tuples and fixed text, not {kind}", self.loc)

    def _attribute(self, kind: Any, value: Any, name: str) -> Message:
        read = self.context.get_getattr(kind, name)
        part = read(self.context, self.builder, kind, value, name)
        return self._show(self.context.typing_context.resolve_getattr(kind, name), part)

    def _print(self, inst: Any) -> None:
        builder = self.builder
        parts: list[Message] = [
            (sites.literal(constant), "", [])
            if isinstance(constant := inst.consts.get(position), str)
            else self._show(*self._typed(argument))
            for position, argument in enumerate(inst.args)
        ]
        if inst.vararg is not None:
            parts += [self._show(*item) for item in self._items(*self._typed(inst.vararg))]
        text, codes, words = _join(parts, " ")
        words = [_i64(self.site(sites.PRINT, text, codes)), *words]
        report = builder.inttoptr(self.report_address(), _i64.as_pointer())
        counter = builder.gep(report, [_i64(sites.PRINTED)])
        start = builder.atomic_rmw("add", counter, _i64(len(words)), "monotonic")
        line = builder.gep(report, [builder.add(start, _i64(sites.OUTPUT))])
        with builder.if_then(builder.icmp_signed("<", start, _i64(sites.OUTPUT_WORDS))):
            builder.store(_i64(sites.CUT_OFF), line)
        last_start = _i64(sites.OUTPUT_WORDS - len(words))
        with builder.if_then(builder.icmp_signed("<=", start, last_start)):
            _store(builder, line, 0, words)

    def _warn(self, text: str) -> None:
        builder, mark = self.builder, _i64(self.site(sites.WARNING, text) + 1)
        report = builder.inttoptr(self.report_address(), _i64.as_pointer())
        builder.store(mark, builder.gep(report, [_i64(sites.WARNED)]))

    def _fail(self, message: Message, kind: str = sites.CHECK, array: str = "") -> None:
        builder, (text, codes, words) = self.builder, message
        number = _i64(self.site(kind, text, codes, array))
        address = self.failure_address(number)
        place = [builder.zext(index, _i64) for index in self.block_and_thread()]
        with builder.if_then(builder.call(_claim(builder.module), [address, number, *place])):
            _store(builder, builder.inttoptr(address, _i64.as_pointer()), sites.VALUES, words)


def name_of(variable: Any) -> str:
    """As the user wrote it, and empty for a temporary."""
    name = _INLINED.sub("", variable.unversioned_name)
    return name if name.isidentifier() else ""


def _without_none(kind: Any) -> Any:
    return kind.type if isinstance(kind, types.Optional) else kind


def _tuple(items: list[str]) -> str:
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


def _join(parts: list[Message], separator: str) -> Message:
    text, codes = separator.join(part[0] for part in parts), "".join(part[1] for part in parts)
    return text, codes, [word for part in parts for word in part[2]]


def _store(builder: Any, pointer: Any, first: int, words: list[Any]) -> None:
    for offset, word in enumerate(words, first):
        builder.store(word, builder.gep(pointer, [_i64(offset)]))


def _claim(module: Any) -> Any:
    """`claim(report, site, *block, *thread)` is true for the first thread of a launch to fail."""
    if _CLAIM in module.globals:
        return module.globals[_CLAIM]
    function = ir.Function(module, ir.FunctionType(ir.IntType(1), [_i64] * 8), _CLAIM)
    function.linkage = "internal"
    address, site, *place = function.args
    builder = ir.IRBuilder(function.append_basic_block())
    report = builder.inttoptr(address, _i64.as_pointer())
    # Looking first spares a GPU an atomic across the bus for each of a million failing threads.
    with (
        builder.if_then(builder.icmp_unsigned("!=", address, _i64(0))),
        builder.if_then(builder.icmp_unsigned("==", builder.load(report), _i64(0))),
    ):
        mark = builder.add(site, _i64(1))
        swap = builder.cmpxchg(report, _i64(0), mark, "monotonic", "monotonic")
        with builder.if_then(builder.extract_value(swap, 1)):
            _store(builder, report, sites.BLOCK, place)
            builder.ret(cgutils.true_bit)
    builder.ret(cgutils.false_bit)
    return function
