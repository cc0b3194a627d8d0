"""`nk.kernel(existing)` honours each option of `@cuda.jit`, or names the one that it cannot."""

import enum
import pickle

import numba
import numpy as np
import pytest
from internals import backend_of
from numba import cuda
from support import run_script
from targets import binary_for

import nkcore as nk
from nkcore.interop._numba_cuda.dispatcher import CUDADispatcher

TRIPLE = 'extern "C" __device__ int triple(int *result, int x) { *result = 3 * x; return 0; }'
triple = cuda.declare_device("triple", "int32(int32)")


def store(out, n, x):
    out[0], out[1] = n, x


def call_triple(out):
    out[0] = triple(7)


@pytest.fixture(params=["njit", pytest.param("cuda.jit", marks=pytest.mark.gpu)])
def declare(request):
    """`@cuda.jit` compiles a signature at once, for which it needs a GPU."""
    if request.param == "njit":
        return numba.njit
    nk.kernel(store).ptx(np.zeros(2), 1, 1)  # On NumPy 2.5, numba-cuda works only after this.
    return cuda.jit


def test_numbers_are_cast_to_the_declared_types(declare):
    kernel, out = nk.kernel(declare("void(float64[:], uint8, float32)")(store)), nk.zeros(2)
    for again in (kernel, kernel, pickle.loads(pickle.dumps(kernel)), nk.kernel(kernel)):
        for n, x, expected in [(3, 0.5, 3), (-1, 0.1, 255), (258, 1e99, 2), (2.9, 1, 2)]:
            again[1, 1](out, n, x)
            assert out.to_numpy().tolist() == [expected, np.inf if x > 1 else np.float32(x)]
    kernel[1, 1].bind(out, -2, True)()
    assert out.to_numpy().tolist() == [254, 1]


def test_what_does_not_fit_the_signature_is_refused(declare):
    kernel = nk.kernel(declare("void(float64[:], uint8, float32)")(store))
    for args in [(np.zeros(2, "f4"), 1, 1), (np.zeros((2, 2)), 1, 1), (np.zeros(2), 1, 1j)]:
        with pytest.raises(TypeError, match=r"argument \w+ is .*, but @cuda.jit has it as"):
            kernel[1, 1](*args)
    with pytest.raises(ValueError, match="nan cannot be passed"):
        kernel[1, 1](np.zeros(2), np.nan, 1)


def test_the_nearest_of_several_signatures_is_chosen(declare):
    signatures = ["void(f8[:], i1, f4)", "void(f8[:], i8, f8)", "void(i4[:], i1, f4)"]
    kernel, reals, whole = nk.kernel(declare(signatures)(store)), np.zeros(2), np.zeros(2, "i4")
    kernel[1, 1](reals, 257, 0.1)
    kernel[1, 1](whole.__dlpack__(), 257, 2)
    assert (reals.tolist(), whole.tolist()) == ([257, 0.1], [1, 2])


def test_a_declared_tuple_is_cast_item_by_item(declare):
    @nk.kernel
    @declare("void(f8[:], UniTuple(u1, 2))")
    def unpack(out, pair):
        out[0], out[1] = pair

    unpack[1, 1](out := np.zeros(2), (-1, 2.5))
    assert out.tolist() == [255, 2]


def test_a_declared_pointer_is_refused_by_name():
    kernel = nk.kernel(numba.njit("void(CPointer(int32))")(lambda p: None))
    with pytest.raises(TypeError, match=r"signature.*argument p a int32\*"):
        kernel[1, 1](0)


class Change:
    def __init__(self, change):
        self.change = change

    def prepare_args(self, ty, val, stream, retr):
        return ty, self.change(val) if isinstance(ty, numba.types.Integer) else val


def test_extensions_see_every_launch_from_the_last_to_the_first():
    extensions = [Change(lambda n: n + 1), Change(lambda n: 2 * n)]
    kernel, out = nk.kernel(cuda.jit(extensions=extensions)(store)), nk.zeros(2)
    for n in (1, 2, 3):
        kernel[1, 1](out, n, 0.5)
        assert out.to_numpy().tolist() == [2 * n + 1, 0.5]
    bound = kernel[1, 1].bind(out, 5, 0.5)
    extensions[0].change = lambda n: -n
    bound()
    assert out[0].item() == -10


def test_an_extension_can_pass_its_own_class_and_fetch_the_result():
    from numba.cuda.extending import typeof_impl

    class Box:
        values = None

    class Unbox:
        def prepare_args(self, ty, val, stream, retr):
            if not isinstance(val, Box):
                return ty, val
            array = nk.zeros(2)
            retr.append(lambda: setattr(val, "values", array.to_numpy().tolist()))
            return ty, array

    typeof_impl.register(Box)(lambda *_: numba.float64[::1])
    nk.kernel(cuda.jit(extensions=[Unbox()])(store))[1, 1](box := Box(), 1, 2)
    assert box.values == [1, 2]


@pytest.mark.parametrize("lto", [None, False])
def test_linked_code_is_read_again_after_an_edit(tmp_path, lto):
    path, images = tmp_path / "triple.cu", set()
    for factor in "34":
        path.write_text(TRIPLE.replace("3 *", f"{factor} *"))
        linked = cuda.jit(call_triple, link=[str(path)], lto=lto)
        images.add(binary_for("sm_90", linked, np.zeros(1)).image)
    assert len(images) == 2


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"lto": False}, {"opt": False}], ids=str)
def test_linked_code_runs(options):
    linked = cuda.jit(call_triple, link=[cuda.CUSource(TRIPLE)], **options)
    nk.kernel(linked)[1, 1](out := np.zeros(1))
    assert out[0] == 21


def test_a_callback_of_linked_code_is_refused_by_name():
    linked = cuda.jit(link=[cuda.CUSource(TRIPLE, setup_callback=lambda module: None)])(call_triple)
    with pytest.raises(TypeError, match="setup_callback"):
        binary_for("sm_90", linked, np.zeros(1))


def test_a_debug_build_is_checked_and_not_optimised():
    debug, args = nk.kernel(cuda.jit(debug=True, opt=False)(store)), (nk.zeros(1), 1, 2)
    assert len(debug.ptx(*args)) > len(nk.kernel(store, checked=True).ptx(*args))
    assert binary_for("sm_90", debug, *args).sites
    debug[1, 1](*args)
    with pytest.raises(nk.KernelError, match="index 1 is out of range"):
        args[0].synchronize()


def test_a_zero_divisor_is_no_error_in_a_debug_build():
    @cuda.jit(device=True, debug=True, opt=False)
    def quotient(a, b):
        return a / b

    def divide(out, x):
        out[0], out[1] = 1 / x, quotient(1.0, x)

    for kernel in nk.kernel(divide), nk.kernel(cuda.jit(debug=True, opt=False)(divide)):
        kernel[1, 1](out := nk.zeros(2), 0.0)
        assert out.to_numpy().tolist() == [np.inf, np.inf]
        assert not any(
            "ZeroDivision" in s.text for s in binary_for("sm_90", kernel, out, 0.0).sites
        )


def test_in_a_numba_cuda_program_it_is():
    @cuda.jit(device=True)
    def plain_quotient(a, b):
        return a / b

    def divide(out, x, n):
        out[0] = plain_quotient(1.0, 0.0)
        out[1] = 1 / x
        out[2] = 7 % n

    debug, out = CUDADispatcher(divide, {"debug": True, "opt": False}).kernel, nk.zeros(3)
    assert any(
        "ZeroDivision" in site.text for site in binary_for("sm_90", debug, out, 1.0, 1).sites
    )
    for x, n, expected in [(0.0, 4, [np.inf, 0, 0]), (0.5, 0, [np.inf, 2, 0])]:
        debug[1, 1](out, x, n)
        with pytest.raises(nk.KernelError, match="ZeroDivisionError"):
            out.synchronize()
        assert out.to_numpy().tolist() == expected
    nk.kernel(divide, checked=True)[1, 1](out, 0.0, 4)
    assert out.to_numpy().tolist() == [np.inf, np.inf, 3]


@pytest.mark.parametrize("arch", ["host", "sm_90"])
@pytest.mark.parametrize("promotion", ["numba", "numpy"])
def test_the_identity_of_an_int_enum_argument_is_refused(arch, promotion):
    modes = enum.IntEnum("Mode", ["EXACT", "FAST"])

    @nk.kernel(promotion=promotion)
    def choose(out, mode):
        out[0] = mode is modes.FAST

    with pytest.raises(TypeError, match="IntEnum arguments with ==, not `is`"):
        binary_for(arch, choose, nk.zeros(1), modes.FAST)


def test_two_integers_are_the_same_if_they_are_equal_and_not_members():
    @nk.kernel
    def same(out, a, pair):
        out[0] = a is pair[0]

    out, modes = nk.zeros(1), enum.IntEnum("Mode", ["EXACT", "FAST"])
    for other in 1, 2:
        same[1, 1](out, 1, (other,))
        assert out.item() == (other == 1)
    assert binary_for("sm_90", same, out, 1, (1,)).written == (0,)
    for arch in "host", "sm_90":
        with pytest.raises(TypeError, match="IntEnum arguments with ==, not `is`"):
            binary_for(arch, same, out, 1, (modes.EXACT,))


def test_the_other_options_are_named():
    with pytest.raises(TypeError, match=r"cannot honour \['unroll'\]"):
        nk.kernel(cuda.jit(unroll=4)(store))


@pytest.mark.parametrize(
    ("given", "percent"), [("MaxShared", 100), ("MaxL1", 0), (50, 50), ("default", None)]
)
def test_the_carveout_reaches_the_driver(device, given, percent):
    kernel, out = nk.kernel(cuda.jit(shared_memory_carveout=given)(store)), nk.zeros(2)
    for again in (kernel, nk.kernel(kernel)):
        assert binary_for("sm_90", again, out, 1, 2).carveout == percent
    kernel[1, 1](out, 1, 2)
    assert nk.compare(out, [1, 2])
    if device.kind == "cuda":
        from cuda.bindings import driver

        (variant,) = kernel._state.variants.values()
        name = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
        function = driver.CUfunction(variant.function.handle & ~1)  # The lowest bit is a flag.
        found = backend_of(device).call(driver.cuFuncGetAttribute, name, function)
        assert found == (-1 if percent is None else percent)


def test_a_kernels_own_locals_are_refused_by_name():
    with pytest.raises(TypeError, match="`locals` only in a helper"):
        nk.kernel(numba.njit(locals={"n": numba.uint8})(store))


def test_wrapping_a_kernel_of_ours_keeps_its_options():
    again = nk.kernel(nk.kernel(store, launch_bounds=32, reads="out"), fastmath=True)
    info = again.compile(nk.zeros(2), 1, 2)
    assert (info.max_threads, info.writes) == (32, ())


def test_numbas_runtime_may_be_switched_on():
    script = """
        import numpy as np, nkcore as nk
        from numba import cuda
        from targets import binary_for

        first = cuda.jit(device=True)(lambda x: x[0])
        def slices(x): x[0] = first(x[1:]) + x[1:].sum()
        def allocates(x): x[0] = np.zeros(2)[0]

        x = np.arange(3.0)
        for options in ({}, {"lto": False}):
            assert binary_for("sm_90", cuda.jit(slices, **options), x).written == (0,)
        nk.kernel(slices)[1, 1](x)
        print(x[0])
        try:
            binary_for("sm_90", allocates, x)
        except TypeError as error:
            print("cannot allocate" in str(error))
    """
    assert run_script(script, NUMBA_CUDA_ENABLE_NRT="1").split() == ["4.0", "True"]
