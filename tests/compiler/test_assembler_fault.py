"""Before 13.4, nvJitLink gives some unrolled upper words of `a * b + c` another turn's value."""

import json

import numpy as np
import pytest
from numba import cuda
from support import ROOT, install, run_script
from targets import binary_for

import nkcore as nk
from nkcore._compiler.numba_cuda import assembler_fault


def narrowed(out, x, u):
    t, trail = cuda.grid(1), 0
    for i in range(out.shape[1] - 1, -1, -1):
        trail = (trail * 31 + i) & 0xFFFFFFFFFF
        out[t, i] = np.int32(np.uint64(i) * np.uint64(0x2AAAAAAAAAAAAAAA))
        out[t, 0] += t
    out[t, 0] = trail


def shifted(out, x, u):
    t = cuda.grid(1)
    a, b = np.uint64(u[t]), np.uint64(u[t + 1])
    for j in range(6):
        out[t, j + 1] = (a * b + np.uint64((j * 77 + 5) << 32)) >> np.uint64(32)
        x[t] ^= j


def compared(out, x, u):
    t = cuda.grid(1)
    a, b = x[t], x[t + 2]
    for j in range(16):
        out[t, j + 1] = a * b + ((j * 77 + 5) << 32) < 0
        x[t] ^= j


def arguments():
    x = np.array([-300 << 16, 900 << 16, 1 << 16, -1 << 16])
    return np.zeros((2, 70), "i8"), x, np.array([7, 2**32 - 1, 2**31], "u4")


A, B = arguments()[1].reshape(2, 2, 1)
TURNS = np.arange(16) * 77 + 5


@pytest.mark.parametrize("is_forced", [False, True], ids=["as found", "at -O0"])
@pytest.mark.parametrize(
    ("function", "right"),
    [
        (narrowed, (np.arange(1, 70) * 0x2AAAAAAAAAAAAAAA).astype("i4")),
        (shifted, np.array([[6], [2**31 - 1]]) + TURNS[:6]),
        (compared, A * B + (TURNS << 32) < 0),
    ],
)
def test_each_turn_has_its_own_value(monkeypatch, function, right, is_forced):
    if is_forced:
        monkeypatch.setattr(assembler_fault, "may_be_in", lambda *_: True)
    out, x, u = arguments()
    nk.kernel(function, cache=False)[1, 2](out, x, u)
    assert (out[:, 1 : 1 + right.shape[-1]] == right).all()


@pytest.mark.parametrize(
    ("arch", "version", "is_found"),
    [("sm_90", (12, 4), True), ("sm_120", (13, 3), True), ("sm_90", (13, 4), False)],
)
def test_only_older_assemblers_are_distrusted(monkeypatch, arch, version, is_found):
    asks, cc = assembler_fault.may_be_in, divmod(int(arch[3:]), 10)
    monkeypatch.setattr(assembler_fault, "may_be_in", lambda *_: False)
    cubin = binary_for(arch, nk.kernel(shifted, cache=False), *arguments()).image
    monkeypatch.setattr(assembler_fault.nvjitlink, "version", lambda: version)
    assert asks(cubin, cc) == is_found


@pytest.mark.parametrize(
    ("line", "steps"),
    [
        (b"sub.s64 %rd2, %rd1, -5;", [b"%whole, %rd1;", b"%whole, -5;", b"sub.cc.u32", b"subc"]),
        (b"mad.lo.s64 %rd2, %rd1, 3, %rd4;", [b"mul.lo.s64 %product, %rd1, 3;", b"%whole, %rd4;"]),
        (b"mad.wide.u32 %rd2, %r1, %r2, 9;", [b"mul.wide.u32 %product, %r1, %r2;", b"addc"]),
    ],
)
def test_sums_are_split_unless_the_carry_flag_is_in_use(line, steps):
    split = assembler_fault.with_sums_of_words(line)
    assert all(step in split for step in [*steps, b"mov.b64 %rd2, {%lower0, %upper0};"])
    carrying = b"add.cc.u32 %r5, %r5, 1;\n" + line
    assert assembler_fault.with_sums_of_words(carrying) == carrying


@pytest.mark.tooling
def test_the_compiler_that_pytorch_pins_is_kept_from_it(tmp_path):
    install(tmp_path, "nvidia-nvvm==13.0.88", "nvidia-nvjitlink==13.0.88")
    script = f"""
        import ctypes, sys
        for name in "libnvvm.so.4", "libnvJitLink.so.13":
            ctypes.CDLL({str(tmp_path)!r} + "/nvidia/cu13/lib/" + name)
        sys.path.append({str(ROOT / "tests/compiler")!r})
        import nkcore as nk, random_kernels, numpy as np, test_assembler_fault as cases
        from nkcore._compiler.numba_cuda import assembler_fault

        source, (case, *_) = random_kernels.generate(1695)
        calls = [(random_kernels.compiled(source, True, {{}}), *case.arguments(np.array)[1])]
        for function in cases.shifted, cases.compared:
            calls.append((nk.kernel(function, cache=False), *cases.arguments()))

        def count(call):
            return sum(
                int((words & 0xFFF == 0xE27).sum())
                for words in assembler_fault._first_words(cases.binary_for("sm_90", *call).image)
            )

        verdicts, asks = [], assembler_fault.may_be_in
        assembler_fault.may_be_in = lambda *given: verdicts.append(asks(*given)) or verdicts[-1]
        found = [[*map(count, calls)], [*map(int, verdicts)]]
        assembler_fault.with_sums_of_words = lambda ptx: ptx
        found.append([*map(count, calls)])
        assembler_fault.may_be_in = lambda *_: False
        print([*found, [*map(count, calls)]])
    """
    split, verdicts, at_o0, untreated = json.loads(run_script(script))
    assert split == at_o0 == [0, 0, 0]
    assert verdicts == [1, 1, 0] * 3  # Splitting is enough.
    assert untreated == [2, 5, 3]  # of 4, 6 and 16 turns
