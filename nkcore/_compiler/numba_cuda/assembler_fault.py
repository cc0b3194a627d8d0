"""Keeps kernels from a wrong result of the assembler in nvJitLink before 13.4, from sm_90 on.

For the upper word of `a * b + c`, with one `c` in all lanes, that assembler uses `IMAD.HI` with a
pair of uniform registers. It then takes two of those for equal if only the upper words of their
addends differ, as in an unrolled loop. NVVM makes `np.int32(i * k + c)` into such an upper word
too. PyTorch pins such versions, so they cannot be refused.
"""

import re
import struct
from collections.abc import Iterator

import numpy as np
from cuda.bindings import nvjitlink

_OPCODE_BITS, _OPCODE = 0xFFF, 0xE27
_EXECUTABLE = 4  # SHF_EXECINSTR
_SUM = re.compile(rb"(?m)^\s*(add|sub)\.s64\s+(%\w+), (\S+), (\S+);")
_MULTIPLY_ADD = re.compile(rb"(?m)^\s*mad(\.lo\.s64|\.wide\.[su]32)\s+(%\w+), (\S+, \S+), (\S+);")
_PRODUCT_THEN_SUM = rb"""
    { .reg .b64 %product; mul\1 %product, \3;
    add.s64 \2, %product, \4; }"""
_SUM_OF_WORDS = rb"""
    { .reg .b64 %whole; .reg .b32 %lower<2>, %upper<2>;
    mov.b64 %whole, \3; mov.b64 {%lower0, %upper0}, %whole;
    mov.b64 %whole, \4; mov.b64 {%lower1, %upper1}, %whole;
    \1.cc.u32 %lower0, %lower0, %lower1; \1c.u32 %upper0, %upper0, %upper1;
    mov.b64 \2, {%lower0, %upper0}; }"""


def may_be_in(cubin: bytes, cc: tuple[int, int]) -> bool:
    """One of the instructions is enough, since the assembler may have dropped the others."""
    if cc < (9, 0) or tuple(nvjitlink.version()) >= (13, 4):
        return False
    return any((words & _OPCODE_BITS == _OPCODE).any() for words in _first_words(cubin))


def with_sums_of_words(ptx: bytes) -> bytes:
    """The assembler fuses no product with a 64-bit sum that is written as two of 32 bits."""
    if b".cc." in ptx:  # There is one carry flag, and this code may hold it across a sum.
        return ptx
    return _SUM.sub(_SUM_OF_WORDS, _MULTIPLY_ADD.sub(_PRODUCT_THEN_SUM, ptx))


def _first_words(cubin: bytes) -> Iterator[np.ndarray]:
    """Of the 16-byte instructions in each section of code. A cubin is a 64-bit ELF file."""
    table, step, count = struct.unpack_from("<40xQ10xHH", cubin)
    for header in range(table, table + step * count, step):
        flags, start, nbytes = struct.unpack_from("<8xQ8xQQ", cubin, header)
        if flags & _EXECUTABLE:
            yield np.frombuffer(cubin, "<u4", nbytes // 4, start)[::4]
