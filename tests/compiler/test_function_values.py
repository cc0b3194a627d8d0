"""A lambda that is passed on, or a helper that is chosen at run time, is device code like any."""

import numpy as np
import pytest
from numba import cuda
from support import run_script
from targets import binary_for

import nkcore as nk


@cuda.jit(device=True)
def apply(function, x):
    return function(x)


@cuda.jit(device=True)
def plus_thread(x):
    return x + cuda.threadIdx.x


@cuda.jit(device=True)
def doubled(x):
    return x * 2


@cuda.jit(device=True)
def from_neighbour(x):
    held, t = cuda.shared.array(4, np.int64), cuda.threadIdx.x
    held[t] = x
    cuda.syncthreads()
    return held[t - 1]


@cuda.jit(device=True, inline="always")
def inlined(x):
    return apply(lambda v: plus_thread(v), x)


def calls_a_helper(out, n):
    out[cuda.threadIdx.x] = apply(lambda v: plus_thread(v), n)


def reads_its_thread(out, n):
    out[cuda.threadIdx.x] = apply(lambda v: v + cuda.threadIdx.x, n)


def in_an_inlined_helper(out, n):
    out[cuda.threadIdx.x] = inlined(n)


def meets_a_barrier(out, n):
    out[cuda.threadIdx.x] = apply(lambda v: from_neighbour(v), plus_thread(n))


def shares_by_two_paths(out, n):
    out[cuda.threadIdx.x] = apply(lambda v: from_neighbour(v), plus_thread(n))
    cuda.syncthreads()
    out[cuda.threadIdx.x] += from_neighbour(10 * plus_thread(0))


def divides_by_zero(out, n):
    out[cuda.threadIdx.x] = apply(lambda v: 1.0 / (v - 3), n)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (calls_a_helper, [3, 4, 5, 6]),
        (reads_its_thread, [3, 4, 5, 6]),
        (in_an_inlined_helper, [3, 4, 5, 6]),
        (meets_a_barrier, [6, 3, 4, 5]),
        (shares_by_two_paths, [36, 3, 14, 25]),
        (divides_by_zero, [np.inf] * 4),
    ],
)
def test_a_lambda_runs_and_is_checked(function, expected):
    kernel, out = nk.kernel(function), np.zeros(4)
    assert not kernel[1, 4].check(out, 3).findings
    kernel[1, 4](out, 3)
    assert out.tolist() == expected
    assert binary_for("sm_90", kernel, out, 3).written == (0,)


def overruns(out, n):
    out[0] = apply(lambda x: x[9], out)


def test_a_checked_kernel_checks_its_lambda():
    with pytest.raises(nk.KernelError, match=f":{overruns.__code__.co_firstlineno + 1}"):
        nk.kernel(overruns, checked=True)[1, 1](np.zeros(4), 3)


def choosing(out, n):
    chosen = plus_thread if n > 2 else doubled
    out[cuda.threadIdx.x] = chosen(n) + 10 * plus_thread(0)


@pytest.mark.filterwarnings("ignore:.*First-class function")
@pytest.mark.parametrize("checked", [False, True])
def test_the_cpu_device_calls_a_helper_chosen_at_run_time(checked):
    kernel, out = nk.kernel(choosing, checked=checked), nk.zeros(4, np.int64, device="cpu")
    for n, expected in ((3, [3, 14, 25, 36]), (2, [4, 14, 24, 34])):
        assert not kernel[1, 4].check(out, n).findings
        kernel[1, 4](out, n)
        assert out.to_numpy().tolist() == expected
    with pytest.raises(TypeError, match="Cannot cast"):
        binary_for("sm_90", kernel, out, 3)


def test_a_function_given_to_map_does_not_break_later_compilations():
    """In a process of its own, which a missing symbol would abort."""
    script = """
        import numpy as np, nkcore as nk
        from numba import cuda

        named = cuda.jit(device=True)(lambda i: i + cuda.threadIdx.x)

        @nk.kernel(checked=True, cache=False)
        def mapping(out, n):
            for v in map(named, filter(lambda i: i > cuda.threadIdx.x, (0, n))):
                out[cuda.threadIdx.x] += v

        @nk.kernel(cache=False)
        def later(out, n):
            out[2] = max(n, 2)

        out = nk.zeros(3, np.int64, device="cpu")
        print(len(mapping[1, 2].check(out, 5).findings))
        mapping[1, 2](out, 5)
        later[1, 1](out, 7)
        print(out.to_numpy())
    """
    assert run_script(script).splitlines() == ["0", "[5 6 7]"]
