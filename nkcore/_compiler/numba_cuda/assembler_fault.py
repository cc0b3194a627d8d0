"""Keeps kernels from a wrong result of the assembler in nvJitLink 12.8 to 13.3, from sm_90 on.

NVVM makes `np.int32(i * k + c)` into `(i * (k << 32) + (c << 32)) >> 32`, and that assembler uses
`IMAD.HI r, RZ, i, UR` for it. It then takes two of those for equal if only the upper words of their
addends differ, as in an unrolled loop. PyTorch pins such versions, so they cannot be refused.
"""

import re

import numpy as np

_FIELDS, _INSTRUCTION = 0xFF000FFF, 0xFF000E27  # its first source and its opcode
_PRODUCT = re.compile(rb"(?m)^\s*(?:mul|mad)\.lo\.s64\s+(%\w+), (%\w+), (-?\d+)(?:, (\S+))?;")


def may_be_in(cubin: bytes, cc: tuple[int, int]) -> bool:
    """Instructions have 16 bytes and are aligned. A match in the data would only cost speed."""
    first_words = np.frombuffer(cubin, "<u4", len(cubin) // 4)[::4]
    return cc >= (9, 0) and bool((first_words & _FIELDS == _INSTRUCTION).any())


def with_narrow_products(ptx: bytes) -> bytes:
    """A product with a multiple of 2**32 needs only a 32-bit multiplication."""

    def narrowed(found: re.Match[bytes]) -> bytes:
        result, source, factor, addend = found.groups(b"0")
        upper, lower = divmod(int(factor), 1 << 32)
        steps = (
            b"{ .reg .b32 %%upper; .reg .b64 %%product; cvt.u32.u64 %%upper, %b; "
            b"mul.lo.s32 %%upper, %%upper, %d; mov.b64 %%product, {0, %%upper}; "
            b"add.s64 %b, %%product, %b; }"
        )
        return found[0] if lower else steps % (source, upper, result, addend)

    return _PRODUCT.sub(narrowed, ptx)
