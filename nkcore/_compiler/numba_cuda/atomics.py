"""`cuda.atomic.add` on float16 and bfloat16, which numba-cuda lacks."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba import types

from nkcore._compiler.frontend.patching import lowered_first, patched
from nkcore._compiler.frontend.promotion import is_16_bit_float

_i16 = ir.IntType(16)
_ADDS_BFLOAT16 = (9, 0)


@contextlib.contextmanager
def on_16_bit_floats(cuda: Any, capability: tuple[int, int]) -> Iterator[None]:
    context, template = cuda.descriptor.cuda_target.target_context, cuda.cudadecl.Cuda_atomic_add
    types_it = template.generic
    lower = cuda.cudaimpl._atomic_dispatcher(functools.partial(_add, capability))

    def generic(self: Any, kinds: Any, named: Any) -> Any:
        if len(kinds) != 3 or not is_16_bit_float(getattr(kinds[0], "dtype", None)):
            return types_it(self, kinds, named)
        array, index, _ = kinds
        return array.dtype(array, types.intp if array.ndim == 1 else index, array.dtype)

    def ours(key: Any, signature: Any) -> Any:
        return lower if key is cuda.atomic.add and is_16_bit_float(signature.return_type) else None

    with patched(template, generic=generic), lowered_first(context, ours):
        yield


def _atom(builder: Any, operation: str, pointer: Any, *values: Any) -> Any:
    operands = [builder.ptrtoint(pointer, ir.IntType(64)), *values]
    text = f"atom.{operation} $0, [$1]" + "".join(f", ${at + 2}" for at in range(len(values)))
    kind = ir.FunctionType(_i16, [operand.type for operand in operands])
    return builder.asm(kind, f"{text};", f"=h,l{',h' * len(values)},~{{memory}}", operands, True)


def _add(
    capability: tuple[int, int], context: Any, builder: Any, dtype: Any, pointer: Any, value: Any
) -> Any:
    if dtype.name == "float16":
        return _atom(builder, "add.noftz.f16", pointer, value)
    if capability >= _ADDS_BFLOAT16:
        return _atom(builder, "add.noftz.bf16", pointer, value)
    before = builder.block
    again, done = builder.append_basic_block("again"), builder.append_basic_block("done")
    builder.branch(again)
    builder.position_at_end(again)
    old = builder.phi(_i16)
    old.add_incoming(_i16(0), before)  # A guess, because a plain load would race.
    total = builder.fadd(*(context.cast(builder, x, dtype, types.float32) for x in (old, value)))
    new = context.cast(builder, total, types.float32, dtype)
    seen = _atom(builder, "cas.b16", pointer, old, new)
    old.add_incoming(seen, builder.block)
    builder.cbranch(builder.icmp_unsigned("==", seen, old), done, again)
    builder.position_at_end(done)
    return seen
