"""nvJitLink 12.8 to 13.3 give some unrolled `np.int32(i * k)` the value of the turn before."""

import json

import numpy as np
import pytest
from numba import cuda
from support import install, run_script

import nkcore as nk
from nkcore._compiler.numba_cuda import assembler_fault


def falling(out):
    t, trail = cuda.grid(1), 0
    for i in range(out.shape[1] - 1, -1, -1):
        trail = (trail * 31 + i) & 0xFFFFFFFFFF
        out[t, i] = np.int32(np.uint64(i) * np.uint64(0x2AAAAAAAAAAAAAAA))
        out[t, 0] += t
    out[t, 0] = trail


def test_each_turn_has_its_own_value():
    nk.kernel(falling)[1, 2](out := np.zeros((2, 70), "i8"))
    assert (out[:, 1:] == (np.arange(1, 70) * 0x2AAAAAAAAAAAAAAA).astype("i4")).all()


@pytest.mark.parametrize(
    ("line", "upper", "addend"),
    [
        (b"\tmul.lo.s64 \t%rd2, %rd1, -6148914694099828736;", b"-1431655766", b"0"),
        (b"\tmad.lo.s64 \t%rd2, %rd1, 12884901888, %rd3;", b"3", b"%rd3"),
    ],
)
def test_only_products_with_multiples_of_2_to_the_32_are_narrowed(line, upper, addend):
    other = b"\tmul.lo.s64 \t%rd4, %rd1, 12884901889;\n\tmul.lo.s64 \t%rd5, %rd1, %rd4;\n"
    narrowed = assembler_fault.with_narrow_products(other + line)
    assert narrowed.startswith(other)
    assert b"mul.lo.s32 %upper, %upper, " + upper + b";" in narrowed
    assert b"add.s64 %rd2, %product, " + addend + b";" in narrowed


@pytest.mark.tooling
def test_the_compiler_that_pytorch_pins_is_kept_from_it(tmp_path):
    install(tmp_path, "nvidia-nvvm==13.0.88", "nvidia-nvjitlink==13.0.88")
    script = f"""
        import ctypes, re
        for name in "libnvvm.so.4", "libnvJitLink.so.13":
            ctypes.CDLL({str(tmp_path)!r} + "/nvidia/cu13/lib/" + name)
        import numpy as np, random_kernels, targets
        from nkcore._compiler.numba_cuda import assembler_fault

        def count():
            source, (case, *_) = random_kernels.generate(1695)
            kernel = random_kernels.compiled(source, True, {{}})
            cubin = targets.binary_for("sm_90", kernel, *case.arguments(np.array)[1]).image
            return len(re.findall(rb"(?s)\\x27\\x7e.\\xff", cubin))

        found = [count()]
        assembler_fault.with_narrow_products = lambda ptx: ptx
        found.append(count())
        assembler_fault.may_be_in = lambda *_: False
        print([*found, count()])
    """
    narrowed, at_o1, untreated = json.loads(run_script(script))
    assert (narrowed, at_o1, untreated) == (0, 4, 2)  # Four turns are unrolled.
