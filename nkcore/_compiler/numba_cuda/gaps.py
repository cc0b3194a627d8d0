"""What the CPU device compiles and numba-cuda gets wrong or fails on, mended while we compile."""

import contextlib
import functools
import math
import operator
import re
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError

from nkcore._compiler.frontend import float8, promotion
from nkcore._compiler.frontend.patching import patched
from nkcore._compiler.frontend.promotion import is_16_bit_float
from nkcore._compiler.frontend.translate import local_types

_MOVES = ("selp", "shfl_sync", "shfl_up_sync", "shfl_down_sync", "shfl_xor_sync")
_COUNTS = ("syncthreads_and", "syncthreads_or", "syncthreads_count")
_IN_BOTH = "sqrt exp exp2 expm1 log1p floor ceil trunc copysign fmod nextafter isinf isfinite fabs"
_FROM_MATH = {
    **{getattr(np, name): getattr(math, name) for name in _IN_BOTH.split()},
    np.absolute: math.fabs,
    np.power: math.pow,
    np.float_power: math.pow,
}
_NRT_CALL = re.compile(r'^declare .*@"?(NRT_\w+)', re.MULTILINE)
# numba-cuda calls these as the CPU target does, and nothing on a GPU defines them.
_IN_LIBDEVICE = {
    "llvm.rint.f32": "__nv_rintf",
    "llvm.rint.f64": "__nv_rint",
    **{f"numba_{name}": f"__nv_{name}" for name in ("ldexp", "ldexpf", "nextafter", "nextafterf")},
}


@contextlib.contextmanager
def filled(cuda: Any) -> Iterator[None]:
    context = cuda.descriptor.cuda_target.target_context
    typing, kind, allocate = context.typing_context, type(context), cuda.cudaimpl._generic_array

    def array(*args: Any, **keywords: Any) -> Any:
        numbers = cuda.types.number_domain | {cuda.types.bfloat16, *float8.TYPES.values()}
        with patched(cuda.types, number_domain=numbers):
            return allocate(*args, **keywords)

    def takes(self: Any, typing: Any, other: Any) -> Any:
        return converts(self, typing, types.int16 if isinstance(other, types.Boolean) else other)

    def declare(module: Any, fnty: Any, name: str) -> Any:
        return declares(module, fnty, _IN_LIBDEVICE.get(name, name))

    def compile_extra(self: Any, function: Any) -> Any:  # numba-cuda has no `locals=`.
        self.state.locals = local_types(function) or self.state.locals
        return compiles(self, function)

    def constant(self: Any, builder: Any, type_: Any, value: Any) -> Any:
        if not isinstance(value, np.void):  # For a record it calls `tostring`, which NumPy dropped.
            return constants(self, builder, type_, value)
        raw = ir.ArrayType(ir.IntType(8), value.nbytes)(bytearray(value.tobytes()))
        slot = cgutils.alloca_once_value(builder, raw)
        slot.align = value.dtype.alignment
        return slot

    def modules(library: Any) -> list[Any]:
        """It lists a helper once for each path to it, which defines its shared arrays twice."""
        return list(dict.fromkeys(lists(library)))

    lists = cuda.codegen.CUDACodeLibrary.modules.fget
    constants = kind.get_constant_generic
    compiles = cuda.compiler.CUDACompiler.compile_extra
    converts = type(cuda.types.bfloat16).can_convert_from
    declares = cuda.cgutils.get_or_insert_function
    with (
        patched(type(cuda.types.bfloat16), can_convert_from=takes),
        patched(cuda.compiler.CUDACompiler, compile_extra=compile_extra),
        patched(cuda.codegen.CUDACodeLibrary, modules=property(modules)),
        patched(kind, get_constant_generic=constant),
        promotion.as_in_numpy(typing),
        patched(typing, resolve_function_type=_widening(typing.resolve_function_type)),
        patched(kind, cast=_casting(kind.cast), get_function=_calling(kind.get_function)),
        patched(kind, get_constant_generic=_constants(kind.get_constant_generic)),
        patched(kind, get_ufunc_info=_all_ufuncs(kind.get_ufunc_info)),
        patched(cuda.cudaimpl, _generic_array=array),
        patched(cuda.cgutils, get_or_insert_function=declare),
        patched(typing, _lookup_global=_with_gcd(typing._lookup_global)),
    ):
        yield


def _with_gcd(theirs: Any) -> Any:
    def lookup(value: Any) -> Any:
        found = theirs(value)
        return _gcd() if found is None and value is math.gcd else found

    return lookup


@functools.cache
def _gcd() -> Any:
    """numba-cuda has its types and its code, and leaves out the types."""
    from numba.cuda.typing.mathdecl import Math_gcd

    return types.Function(type("Gcd", (Math_gcd,), {"key": math.gcd}))


def _bits(kind: Any, value: Any) -> Any:
    dtype = np.float16 if kind.name == "float16" else ml_dtypes.bfloat16
    with np.errstate(over="ignore"):
        return ir.IntType(16)(int(np.array(float(value), dtype).view(np.uint16)))


def _constants(theirs: Any) -> Any:
    def constant(context: Any, builder: Any, kind: Any, value: Any) -> Any:
        is_short = is_16_bit_float(kind)
        return _bits(kind, value) if is_short else theirs(context, builder, kind, value)

    return constant


def _casting(theirs: Any) -> Any:
    def cast(context: Any, builder: Any, value: Any, source: Any, target: Any) -> Any:
        if isinstance(source, types.Literal) and is_16_bit_float(target):
            return _bits(target, source.literal_value)  # numba-cuda's bfloat16 of 1 is 0.
        if is_16_bit_float(source) and target == types.boolean:
            return builder.icmp_unsigned("!=", builder.shl(value, value.type(1)), value.type(0))
        if source != target and _lacks_cast(source, target):
            value, source = theirs(context, builder, value, source, types.float32), types.float32
        return theirs(context, builder, value, source, target)

    return cast


def _lacks_cast(source: Any, target: Any) -> bool:
    if is_16_bit_float(source):
        return is_16_bit_float(target) or isinstance(target, types.Complex)
    return is_16_bit_float(target) and source in (types.boolean, types.int8, types.uint8)


def _cuda_name(function: Any) -> str | None:
    key = getattr(function, "typing_key", None)
    is_cudas = str(getattr(key, "__module__", "")).startswith("numba.cuda")
    return getattr(key, "__name__", None) if is_cudas else None


def _widening(theirs: Any) -> Any:
    """These take a 16-bit float as a float32, and a bool as an int32."""

    def resolve(function: Any, kinds: Any, named: Any) -> Any:
        name, short = _cuda_name(function), next(filter(is_16_bit_float, kinds), None)
        if name in _COUNTS and kinds and isinstance(kinds[0], types.Boolean):
            return theirs(function, (types.int32,), named)
        converts = getattr(function, "typing_key", None) in (int, float) and short != types.float16
        if short is None or not (converts or name in _MOVES):
            return theirs(function, kinds, named)
        found = theirs(function, tuple(types.float32 if k == short else k for k in kinds), named)
        moved = set(kinds[1:] if name == "selp" else kinds[1:2])
        return found.replace(return_type=short) if found and moved == {short} else found

    return resolve


def _calling(theirs: Any) -> Any:
    def find(context: Any, function: Any, signature: Any, *rest: Any, **keywords: Any) -> Any:
        kinds, result = signature.args, signature.return_type
        key = getattr(function, "typing_key", function)
        if key is operator.getitem and isinstance(kinds[0], types.Array) and kinds[1] == types.none:
            index = types.Tuple(kinds[1:])  # It has `a[None,]`, and not `a[None]`.
            view = theirs(context, key, signature.replace(args=(kinds[0], index)))
            return lambda b, given, *_: view(b, [given[0], context.make_tuple(b, index, given[1:])])
        if key in (bool, operator.truth) and is_16_bit_float(kinds[0]):
            return lambda builder, values, *_: context.cast(builder, *values, *kinds, result)
        if _cuda_name(function) in _MOVES and is_16_bit_float(result):
            move = theirs(context, function, signature.replace(return_type=types.float32))
            return lambda b, values, *_: context.cast(b, move(b, values), types.float32, result)
        return theirs(context, function, signature, *rest, **keywords)

    return find


def _all_ufuncs(theirs: Any) -> Any:
    """numba-cuda types every ufunc, and so every operator on an array, but lowers only some."""

    def loops(context: Any, ufunc: Any) -> Any:
        from numba.cuda import libdevice
        from numba.cuda.np import ufunc_db

        with contextlib.suppress(KeyError):
            return theirs(context, ufunc)
        found = dict(ufunc_db.get_ufunc_info(ufunc))
        function = libdevice.rint if ufunc is np.rint else _FROM_MATH.get(ufunc)

        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            is_single = signature.args[0] == types.float32
            chosen = libdevice.rintf if function is libdevice.rint and is_single else function
            return context.get_function(chosen, signature)(builder, values)

        found |= {loop: lower for loop in found if function and loop[0] in "fd"}
        return found

    return loops


def drop_counting(library: Any, module: Any) -> None:
    """NUMBA_CUDA_ENABLE_NRT counts references to what a kernel allocates, and ours cannot."""
    # As text, which is how the parts that forked children compile arrive.
    called = {name for each in library.modules for name in _NRT_CALL.findall(str(each))}
    if any("alloc" in name.lower() for name in called):
        raise TypingError("NRT required, and nkcore does not link it")
    for name in {"NRT_incref", "NRT_decref"} & called:
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t])
        function = cgutils.get_or_insert_function(module, kind, name)
        function.linkage = "weak_odr"
        ir.IRBuilder(function.append_basic_block()).ret_void()
