"""Whatever changes a kernel's code changes its key, or keeps it out of the disk cache."""

import builtins
import math
import types

import numpy as np
import pytest
from support import run_script
from targets import define

import nkcore as nk
from nkcore import _compiler

DEVICE = "cuda.jit(device=True)"
# A cell with a gap for 1 or 2, and what the kernel stores.
EDITS = {
    "module passed to a helper": (f"m.N = {{}}; get = {DEVICE}(lambda s: s.N)", "get(m)"),
    "module as a default": (f"m.N = {{}}; get = {DEVICE}(lambda s=m: s.N)", "get()"),
    "module that a helper returns": (f"m.N = {{}}; get = {DEVICE}(lambda: m)", "get().N"),
    "module in a module": ("m.inner = type(m)('inner'); m.inner.N = {}", "m.inner.N"),
    "helper's default": (f"get = {DEVICE}(lambda n={{}}: n)", "get()"),
    "enum": ("import enum; E = enum.IntEnum('E', dict(A={}))", "E.A.value"),
    "dtype": ("T = np.dtype('i{}')", "cuda.local.array(1, T).itemsize"),
    "sign of a NaN": ("X = math.copysign(math.nan, {} - 1.5)", "1.5 + math.copysign(0.5, X)"),
    "builtin that is shadowed": (f"if {{}} == 2: abs = {DEVICE}(lambda n: 2)", "abs(-1)"),
    "data put into a library": ("math.nk_test = {}", "math.nk_test"),
    "function put into a library": (
        "math.nk_test = (0, math.floor, math.ceil)[{}]",
        "math.nk_test(1.5)",
    ),
    "library's submodule": ("np.linalg.nk_test = {}", "np.linalg.nk_test"),
    "library passed to a helper": (
        f"math.nk_test = {{}}; get = {DEVICE}(lambda s: s.nk_test)",
        "get(math)",
    ),
    "name put among the builtins": ("import builtins; builtins.nk_test = {}", "nk_test"),
    "jitable": (
        "from numba.extending import register_jitable; get = register_jitable(lambda: {})",
        "get()",
    ),
}


@pytest.mark.parametrize("case", EDITS)
def test_an_edit_is_never_served_the_old_code(monkeypatch, case):
    for library in (math, np.linalg, builtins):
        monkeypatch.setattr(library, "nk_test", None, raising=False)
    cell, expression = EDITS[case]
    for value in (1, 2):
        source = f"{cell.format(value)}\ndef k(x): x[0] = {expression}"
        nk.kernel(define(source, m=types.ModuleType("m"))["k"])[1, 1](x := np.zeros(1))
        assert x[0] == value


def test_loading_the_compilers_leaves_a_key_alone():
    script = """
        import math, numba, numpy as np, nkcore as nk
        from numba import cuda
        from nkcore._compiler.fingerprint import fingerprint

        def k(x):
            tile = cuda.shared.array(2, numba.types.float32)
            tile[0] = np.abs(x[cuda.grid(1)]) + math.pi + cuda.libdevice.sinf(numba.float32(1))
            cuda.atomic.add(x, 0, min(tile[0], cuda.fp16.hadd(np.float16(1), np.float16(2))))

        before = fingerprint(k, False)
        nk.kernel(k).ptx(np.zeros(1))
        nk.kernel(k)[1, 1](np.zeros(1))
        print(before is not None and fingerprint(k, False) == before)
    """
    assert run_script(script) == "True\n"


def test_an_edited_overload_in_the_next_process(tmp_path):
    script = """
        import math, numba, numpy as np, nkcore as nk
        from numba.extending import overload, overload_method
        overload_method(numba.types.Array, "bias")(lambda a: lambda a: {0})
        overload(math.comb)(lambda n, k: lambda n, k: {0})
        def method(x): x[0] = x.bias()
        def function(x): x[1] = math.comb(3, 2)
        x = np.zeros(2, int)
        nk.kernel(method)[1, 1](x), nk.kernel(function)[1, 1](x)
        print(*x)
    """
    for value in (1, 2):
        printed = run_script(script.format(value), NKCORE_CACHE_DIR=str(tmp_path))
        assert printed == f"{value} {value}\n"


@pytest.mark.parametrize(
    "wheel", ["nvidia-nvjitlink", "nvidia-nvjitlink-cu12", "nvidia-nvvm", "nvidia-cuda-nvcc-cu12"]
)
def test_the_key_has_the_versions_of_nvvm_and_nvjitlink(monkeypatch, wheel):
    before, real = _compiler.cache_key("sm_90"), _compiler.installed_version
    monkeypatch.setattr(_compiler, "_cuda_toolchain", _compiler._cuda_toolchain.__wrapped__)
    assert _compiler.cache_key("sm_90") == before
    monkeypatch.setattr(_compiler, "installed_version", lambda n: "0" if n == wheel else real(n))
    assert _compiler.cache_key("sm_90") != before


def test_a_library_from_no_wheel_is_known_by_its_file(monkeypatch):
    monkeypatch.setattr(_compiler, "installed_version", lambda name: None)
    found = str(_compiler._cuda_toolchain.__wrapped__())
    assert "libnvvm.so" in found
    assert "libnvJitLink.so" in found
