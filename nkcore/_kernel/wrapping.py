"""What a `@cuda.jit` kernel was given, carried over so that wrapping does not change it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nkcore import _compiler
from nkcore._base import DType, as_dtype, is_bfloat16
from nkcore._compiler.options import KEYWORDS, JitOptions, Options
from nkcore._compiler.references import fixed_signatures
from nkcore._compiler.signature import ArgType, ArrayType, ScalarType, Signature, TupleType
from nkcore._exchange import dlpack
from nkcore._exchange.inbound import Host, find_operand
from nkcore._kernel.arguments import Arguments
from nkcore._runtime.stream_state import StreamState

Callbacks = list[Callable[[], object]]  # what extensions want done when the kernel has finished

_CARRIED = {*KEYWORDS, "debug", "opt", "lto", "link", "extensions", "shared_memory_carveout"}
_FOR_CALLERS = {"device", "inline", "forceinline", "nopython"}  # They change nothing in a launch.
_CARVEOUTS = {"default": None, "maxl1": 0, "maxshared": 100}


def options_of(function: Any) -> Options:
    theirs = getattr(function, "targetoptions", {})
    if "CUDA" in type(function).__name__:
        unknown = {name for name, value in theirs.items() if value} - _CARRIED - _FOR_CALLERS
        if unknown:
            raise TypeError(f"nkcore cannot honour {sorted(unknown)}; take that out of @cuda.jit")
    if getattr(function, "locals", None):
        raise TypeError(
            "nkcore honours `locals` only in a helper; cast those variables in the kernel, as in "
            "np.float32(x), or call this function from a kernel"
        )
    carveout = theirs.get("shared_memory_carveout")  # @cuda.jit has checked it.
    jit = JitOptions(
        opt=theirs.get("opt") is not False,
        lto=theirs.get("lto") is not False,
        link=tuple(theirs.get("link") or ()),
        debug=bool(theirs.get("debug")),
        is_served=getattr(function, "is_served", False),
        extensions=tuple(theirs.get("extensions") or ()),
        signatures=tuple(tuple(each.args) for each in fixed_signatures(function)),
        carveout=_CARVEOUTS[carveout.lower()] if isinstance(carveout, str) else carveout,
    )
    chosen = {name: theirs[name] for name in KEYWORDS if theirs.get(name)}
    return Options(**chosen, jit=jit, checked=jit.debug)


@dataclasses.dataclass
class Conversion:
    """Makes one launch's arguments what the declared signatures and the extensions ask for."""

    jit: JitOptions
    names: Sequence[str]
    stream: StreamState | None
    afterwards: Callbacks

    def apply(self, values: Sequence[Any]) -> tuple[Any, ...]:
        values = list(map(self._readable_twice, values))
        if not self.jit.signatures:
            kinds = tuple(map(self._numba_type, self.names, values))
        elif len(self.jit.signatures) == 1:
            (kinds,) = self.jit.signatures
        else:
            kinds = self._nearest(values)
        return tuple(map(self._convert, self.names, kinds, values))

    def _readable_twice(self, value: Any) -> Any:
        if not dlpack.is_capsule(value):
            return value
        found = find_operand(value, self.stream)
        return found.array if isinstance(found, Host) else found

    def type_of(self, name: str, value: Any) -> ArgType:
        return Arguments([name], [value], self.stream).signature[0]

    def _numba_type(self, name: str, value: Any) -> Any:
        try:
            return _compiler.numba_type(self.type_of(name, value))
        except TypeError:  # An object that only an extension understands.
            from numba.cuda.typing.typeof import typeof

            return typeof(value)

    def _nearest(self, values: Sequence[Any]) -> tuple[Any, ...]:
        given: Signature = tuple(map(self.type_of, self.names, values))

        def cost(kinds: tuple[Any, ...]) -> int:
            return sum(map(_cost, given, map(_declared, self.names, kinds)))

        return min(self.jit.signatures, key=cost)

    def _convert(self, name: str, kind: Any, value: Any) -> Any:
        wanted, passed = _declared(name, kind), kind
        for extension in reversed(self.jit.extensions):
            passed, value = extension.prepare_args(passed, value, stream=0, retr=self.afterwards)
        if isinstance(wanted, TupleType) and isinstance(value, tuple) and len(value) == len(kind):
            items = [self._convert(f"{name}[{i}]", kind[i], item) for i, item in enumerate(value)]
            return wanted.named(*items) if wanted.named else tuple(items)
        if _cost(given := self.type_of(name, value), wanted) >= _UNFIT:
            raise TypeError(f"argument {name} is {given}, but @cuda.jit has it as {kind}")
        return _cast(value, wanted.dtype) if isinstance(wanted, ScalarType) else value


def _declared(name: str, kind: Any) -> ArgType:
    from numba import types
    from numba.np import numpy_support

    def dtype_of(element: Any) -> DType:
        is_brain = "bfloat16" in str(element) and isinstance(element, types.Number)
        return as_dtype("bfloat16" if is_brain else numpy_support.as_dtype(element))

    if isinstance(kind, types.BaseTuple):
        items = tuple(_declared(name, item) for item in kind)
        return TupleType(items, getattr(kind, "instance_class", None))
    if isinstance(kind, types.Array):
        return ArrayType(dtype_of(kind.dtype), kind.ndim, kind.layout)
    if isinstance(kind, types.Record):
        return ArrayType(dtype_of(kind), 0, "C", is_record=True)
    if isinstance(kind, (types.Number, types.Boolean, types.NPDatetime, types.NPTimedelta)):
        return ScalarType(dtype_of(kind))
    if isinstance(kind, types.IntEnumMember):
        return ScalarType(dtype_of(kind.dtype))
    raise TypeError(
        f"the signature or the extensions of @cuda.jit make argument {name} a {kind}, and nkcore "
        "passes only arrays, numbers and tuples of those"
    )


# One cast of a sort outweighs any number of the sort before, as in Numba's choice of a signature.
_WIDER, _SAFE, _UNSAFE, _UNFIT = (1 << 12 * rank for rank in range(4))


def _cost(given: ArgType, wanted: ArgType) -> int:
    if isinstance(given, TupleType) and isinstance(wanted, TupleType):
        is_as_long = len(given.items) == len(wanted.items)
        return sum(map(_cost, given.items, wanted.items)) if is_as_long else _UNFIT
    if isinstance(given, ArrayType) and isinstance(wanted, ArrayType):
        # Any layout will do, because the kernel is compiled for the one that the array has.
        return 0 if (given.dtype, given.ndim) == (wanted.dtype, wanted.ndim) else _UNFIT
    if not (isinstance(given, ScalarType) and isinstance(wanted, ScalarType)):
        return _UNFIT
    source, target = given.dtype, wanted.dtype
    if source == target:
        return 0
    if source.kind != target.kind and (source.kind in "cmM" or target.kind in "mM"):
        return _UNFIT
    if not np.can_cast(source, target):
        return _UNSAFE
    return _WIDER if source.kind == target.kind else _SAFE


def _cast(value: Any, dtype: DType) -> Any:
    """As in C: an integer wraps, and a float rounds or overflows."""
    if dtype.kind in "iu":
        if not np.isfinite(float(value)):
            raise ValueError(f"{value} cannot be passed as the declared {dtype}")
        return np.uint64(int(value) % (1 << 64)).astype(dtype)
    if dtype.kind == "f" or is_bfloat16(dtype):
        value = float(value)
    with np.errstate(over="ignore"):
        return np.asarray(value, dtype)[()]
