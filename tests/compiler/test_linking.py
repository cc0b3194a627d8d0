"""Beside PyTorch, nvJitLink is older than NVVM. Here NVVM is made to look newer instead."""

import re
import tomllib

import numpy as np
import pytest
from numba import cuda
from support import BFLOAT16, ROOT

from nkcore import _compiler
from nkcore._compiler.numba_cuda import target
from nkcore._compiler.signature import ArrayType


@pytest.fixture
def newer_nvvm(monkeypatch, tmp_path):
    from cuda.bindings.nvjitlink import nvJitLinkError

    nvvm = target.numba_cuda().cudadrv.nvvm
    real = nvvm.compile_ir

    def compile_ir(modules, **options):
        if "gen-lto" in options:
            error = nvJitLinkError(6)
            error.args = ("may need newer version of nvJitLink library",)
            raise error
        return re.sub(rb"\.version [\d.]+", b".version 19.9", real(modules, **options))

    monkeypatch.setattr(nvvm, "compile_ir", compile_ir)
    monkeypatch.setenv("NKCORE_CACHE_DIR", str(tmp_path))


@pytest.mark.parametrize("dtype", [np.dtype("f4"), BFLOAT16], ids=["plain", "with CUDA C"])
def test_a_kernel_links(newer_nvvm, dtype):
    def square(x):
        x[0] *= x[0]

    signature = (ArrayType(dtype, 1, "C"),)
    binary = _compiler.compile_kernel(square, signature, _compiler.Options(), "sm_90", False)
    assert binary.image[:4] == b"\x7fELF"


@pytest.mark.parametrize("dtype", [np.dtype("f2"), BFLOAT16])
def test_line_information_links_with_cuda_c(dtype):
    def square(x):
        x[0] *= x[0]

    signature, options = (ArrayType(dtype, 1, "C"),), _compiler.Options(lineinfo=True)
    binary = _compiler.compile_kernel(square, signature, options, "sm_90", False)
    assert b".debug_line" in binary.image


@pytest.mark.parametrize("arch", ["sm_86", "sm_90", "sm_120"])
def test_shared_memory_is_counted(newer_nvvm, arch):
    def staged(x):
        tile = cuda.shared.array(1000, np.float32)
        tile[cuda.threadIdx.x] = x[0]
        cuda.syncthreads()
        x[1] = tile[int(x[2])]

    signature = (ArrayType(np.dtype("f4"), 1, "C"),)
    assert target.usage_of(staged, signature, _compiler.Options(), arch, None)[1:] == (0, 4000)


@pytest.mark.parametrize("arch", ["sm_86", "sm_90", "sm_120"])
def test_the_device_runtimes_kernels_are_not_counted(arch):
    def cooperative(x):
        tile = cuda.shared.array(10, np.float32)
        tile[cuda.threadIdx.x] = x[0]
        cuda.cg.this_grid().sync()
        x[1] = tile[int(x[2])]

    signature = (ArrayType(np.dtype("f4"), 1, "C"),)
    assert target.usage_of(cooperative, signature, _compiler.Options(), arch, None)[1:] == (0, 40)


def test_a_builtin_links(newer_nvvm):
    assert _compiler.compile_builtin("latch", "sm_90").image[:4] == b"\x7fELF"


@pytest.mark.parametrize("extra", ["cu12", "cu13"])
def test_the_extras_pin_no_library_that_pytorch_pins(extra):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = " ".join(project["optional-dependencies"][extra])
    assert not re.search(r"\[|cuda-toolkit|==\d+\.\d", wanted)
