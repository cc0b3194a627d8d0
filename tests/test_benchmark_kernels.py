"""The kernels of the `codegen` and `ranges` benchmarks are right, and their C++ compiles."""

import importlib
import math
import re
from pathlib import Path

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import nkcore as nk


@pytest.fixture
def benchmark_problems(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    return importlib.import_module("codegen_problems")


def heat(u, rate):
    around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
    return np.pad(u[1:-1, 1:-1] + rate * (around - 4 * u[1:-1, 1:-1]), 1)


def blur(image, weights):
    windows = sliding_window_view(np.pad(image, len(weights) // 2, "edge"), weights.shape)
    return (windows * weights).sum((2, 3))


def nbody(p):
    gaps = p[None, :, :3] - p[:, None, :3]
    return (gaps * (p[:, 3] * ((gaps**2).sum(2) + 0.01) ** -1.5)[..., None]).sum(1)


def black_scholes(spot, years, rate, volatility):
    cdf, spread = np.vectorize(lambda x: math.erfc(-x / 2**0.5) / 2), volatility * years**0.5
    d = (np.log(spot) + (rate + volatility**2 / 2) * years) / spread
    return spot * cdf(d) - np.exp(-rate * years) * cdf(d - spread)


def resize(image, scale):
    old, new = np.arange(len(image)), np.arange(len(image) / scale) * scale
    for axis in (0, 1):
        image = np.apply_along_axis(lambda line: np.interp(new, old, line), axis, image)
    return image


IN_NUMPY = {
    "saxpy": lambda x, a: a * x,
    "gelu": lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
    "heat": heat,
    "blur": blur,
    "to_nhwc": lambda x: x.transpose(0, 2, 3, 1),
    "matmul": np.matmul,
    "tiled_matmul": np.matmul,
    "nbody": nbody,
    "spmv": lambda starts, columns, values, x: np.add.reduceat(values * x[columns], starts[:-1]),
    "distances": lambda p, q: np.linalg.norm(p[:, None] - q, axis=2),
    "histogram": lambda x: np.histogram(x, 256, (0, 1))[0],
    "transpose": np.transpose,
    "black_scholes": black_scholes,
    "rms_norm": lambda x, gain: x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-6) * gain,
    "resize": resize,
}


@pytest.mark.parametrize("promotion", ["numba", "numpy"])
def test_the_kernels_agree_with_numpy(benchmark_problems, promotion):
    for problem in benchmark_problems.problems(128, sm_count=1):
        name, result = problem.function.__name__, np.zeros(problem.result, problem.dtype)
        nk.kernel(problem.function, promotion=promotion)[problem.launch](result, *problem.inputs)
        expected = IN_NUMPY[name](*problem.inputs)
        tolerance = 1e-5 * abs(expected).max()
        np.testing.assert_allclose(result, expected, rtol=0, atol=tolerance, err_msg=name)


def test_every_shape_of_loop_adds_up_its_share(benchmark_problems):
    shapes, x = importlib.import_module("range_kernels"), np.arange(5 * 64, dtype="f4")
    for function in shapes.KERNELS:
        nk.kernel(function)[2, 32](out := np.zeros(64, "f4"), x, np.zeros(1, "i8"), 5, 64)
        np.testing.assert_array_equal(out, shapes.expected(function, x, 5), function.__name__)


def compiled_by_nvrtc(source):
    from cuda.bindings import nvrtc

    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, 1, [b"--gpu-architecture=sm_90"])
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
    ptx = bytearray(nvrtc.nvrtcGetPTXSize(program)[1])
    nvrtc.nvrtcGetPTX(program, ptx)
    nvrtc.nvrtcDestroyProgram(program)
    return ptx.decode()


def test_the_cpp_compiles_and_takes_the_same_arguments(benchmark_problems):
    ptx = compiled_by_nvrtc(benchmark_problems.CUDA_SOURCE)
    counts = {
        name: parameters.count(".param")
        for name, parameters in re.findall(r"\.entry (\w+)\((.*?)\)", ptx, re.S)
    }
    assert counts == {
        problem.function.__name__: 1 + len(problem.inputs) + len(problem.sizes)
        for problem in benchmark_problems.problems(64, sm_count=1)
    }
