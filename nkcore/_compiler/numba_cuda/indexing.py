"""Index arithmetic that NVVM can see through."""

import contextlib
import functools
import re
from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from nkcore._compiler.assumptions import BLOCK_BITS
from nkcore._compiler.frontend.patching import patched

# A grid has at most 65,535 blocks along y and z. Told that, NVVM sign-extends the indices.
_MOST = {"tid": 1024, "ctaid": 1 << BLOCK_BITS, "ctaid.x": (1 << 31) - 1}
_BLOCKS = re.compile(r'(sreg\.(n?)ctaid\.x"\(\).*!range )!\d+')


@contextlib.contextmanager
def made_plain(cuda: Any) -> Iterator[None]:
    """NVVM takes a thread's index for possibly negative, and an integer for any array's address."""
    reads = cuda.nvvmutils.call_sreg

    def read(builder: Any, name: str) -> Any:
        value, index = reads(builder, name), name.removeprefix("n")
        if most := _MOST.get(index) or _MOST.get(index.partition(".")[0]):
            least = int(index != name)  # A count is one more than the last index.
            bounds = value.type(least), value.type(least + most)
            value.set_metadata("range", builder.module.add_metadata(bounds))
        return value

    @functools.cache
    def read_on_entry(entry: Any, name: str) -> Any:
        if name.startswith("ntid"):
            # If `blockDim` is read before `blockIdx`, the assembler fetches them with the slower
            # LDC and S2UR, and every load waits for those.
            read_on_entry(entry, name.replace("ntid", "ctaid"))
        builder = ir.IRBuilder(entry)  # The caller's would lose its place.
        with builder.goto_entry_block():
            return read(builder, name)

    def call_sreg(builder: Any, name: str) -> Any:
        entry = builder.function.entry_basic_block
        return read(builder, name) if builder.block is entry else read_on_entry(entry, name)

    def pointer_add(builder: Any, pointer: Any, offset: Any, return_type: Any = None) -> Any:
        steps = cgutils.intp_t(offset) if isinstance(offset, int) else offset
        moved = builder.gep(builder.bitcast(pointer, cgutils.voidptr_t), [steps])
        return builder.bitcast(moved, return_type or pointer.type)

    with (
        patched(cuda.nvvmutils, call_sreg=call_sreg),
        patched(cuda.cgutils, pointer_add=pointer_add),
    ):
        yield


def with_few_blocks(module: str) -> str:
    """Then NVVM computes a thread's place in the grid in 32 bits."""

    def narrowed(found: re.Match[str]) -> str:
        least = len(found[2])
        return f"{found[1]}!{{i32 {least}, i32 {least + (1 << BLOCK_BITS)}}}"

    return _BLOCKS.sub(narrowed, module)
