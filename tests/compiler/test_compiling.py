"""The disk cache, and code for GPUs that are not here."""

import re
import sys
import textwrap
import types
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest
from llvmlite import ir
from numba import cuda
from numba.cuda import extending
from support import assign, cached_kernels, run_script
from targets import binary_for

import nkcore as nk
from nkcore import _compiler
from nkcore._base import native
from nkcore._compiler import cpu
from nkcore._compiler.fingerprint import fingerprint
from nkcore._compiler.signature import ArrayType, ScalarType, from_annotation
from nkcore.kernels.params import Report
from nkcore.kernels.tally import end_pass


def run_counting_compiles(cache):
    script = """
        import sys
        import nkcore as nk
        from numba import cuda

        @nk.kernel
        def count(x):
            x[cuda.grid(1)] = cuda.grid(1) ** 2

        x = nk.empty(4, "i8")
        count[1, 4](x)
        assert x.to_numpy().tolist() == [0, 1, 4, 9]
        print("nkcore._compiler.frontend.translate" in sys.modules)
    """
    return run_script(script, NKCORE_CACHE_DIR=str(cache)).strip() == "True"


def test_concurrent_writers_leave_one_good_entry(tmp_path):
    with ThreadPoolExecutor(3) as threads:
        assert any(list(threads.map(run_counting_compiles, [tmp_path] * 3)))
    assert len(cached_kernels(tmp_path)) == 1
    assert not run_counting_compiles(tmp_path)


def test_builtins_start_warm_without_numba():
    script = """
        import sys
        import nkcore as nk
        assert nk.compare(nk.full(9, 1), 1)
        print("numba" in sys.modules)
    """
    run_script(script)
    assert run_script(script) == "False\n"


def test_a_second_process_compiles_no_native_code_and_a_damaged_entry_again(tmp_path):
    script = """
        import nkcore as nk
        from nkcore._base import native
        from support import increase
        compiled, real = [], native._compile
        native._compile = lambda source: compiled.append(source) or real(source)
        x = nk.zeros(4, "i8")
        for _ in range(3):
            increase[1, 4](x, 1)
        assert x.to_numpy().tolist() == [3] * 4
        print(len(compiled))
    """
    assert int(run_script(script, NKCORE_CACHE_DIR=str(tmp_path))) > 2
    assert int(run_script(script, NKCORE_CACHE_DIR=str(tmp_path))) == 0
    next(tmp_path.glob("*.native")).write_bytes(b"cut")
    assert int(run_script(script, NKCORE_CACHE_DIR=str(tmp_path))) == 1


def make(source, **namespace):
    namespace |= {"cuda": cuda, "numba": numba, "__name__": "cell"}
    exec(textwrap.dedent(source), namespace)  # No source file, as in a notebook.
    return namespace["function"]


def result_of(function, **options):
    x = nk.zeros(1)
    nk.kernel(function, **options)[1, 1](x)
    return x.item()


def seven(x):
    x[0] = 7


@pytest.mark.parametrize("damage", ["empty", "cut", "flipped", "another's"])
def test_a_damaged_entry_is_made_again(tmp_path, monkeypatch, damage):
    nk.zeros(1)
    monkeypatch.setenv("NKCORE_CACHE_DIR", str(tmp_path))
    assert result_of(make("def function(x): x[0] = 8")) == 8
    (other,) = cached_kernels(tmp_path)
    assert result_of(seven) == 7
    (entry,) = set(cached_kernels(tmp_path)) - {other}
    good = entry.read_bytes()
    middle = len(good) // 2
    flipped = good[:middle] + bytes([good[middle] ^ 1]) + good[middle + 1 :]
    bad = {"empty": b"", "cut": good[:middle], "flipped": flipped, "another's": other.read_bytes()}
    entry.write_bytes(bad[damage])
    assert result_of(seven) == 7
    assert entry.read_bytes() != bad[damage]


def test_a_cache_that_cannot_be_written_only_costs_time(tmp_path, monkeypatch):
    nk.zeros(1)
    (tmp_path / "file").touch()
    monkeypatch.setenv("NKCORE_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert result_of(seven) == 7
    monkeypatch.setenv("NKCORE_CACHE_DIR", str(tmp_path))
    assert result_of(seven, cache=False) == 7
    assert [path.name for path in cached_kernels(tmp_path)] == ["file"]


def test_the_key_covers_helpers_globals_and_modules(monkeypatch):
    settings = types.ModuleType("settings")
    monkeypatch.setitem(sys.modules, "settings", settings)
    source = """
        @cuda.jit(device=True)
        def helper():
            return {literal} + NUMBER + TABLE[1] + settings.OFFSET + settings.inner()
        def function(x):
            x[0] = helper()
    """
    for changed in range(6):
        literal, number, table, settings.OFFSET, inner = (
            int(i == changed) * 2**i for i in range(5)
        )
        settings.inner = make("@numba.njit\ndef function(): return VALUE", VALUE=inner)
        namespace = {"NUMBER": number, "TABLE": np.array([0, table]), "settings": settings}
        assert result_of(make(source.format(literal=literal), **namespace)) == 2**changed % 32


def test_a_helper_is_compiled_with_the_globals_of_the_moment():
    function = make(
        """
        @cuda.jit(device=True)
        def helper():
            return NUMBER
        def function(x):
            x[0] = helper()
        """
    )
    for number in (1, 2):
        function.__globals__["NUMBER"] = number
        assert result_of(function) == number


@pytest.mark.parametrize("barrier", ["", "cuda.syncthreads()"])
@pytest.mark.parametrize(("size", "is_cached"), [(10, True), (200_000, False)])
def test_only_code_that_points_into_this_process_stays_out_of_the_cache(size, is_cached, barrier):
    source = f"""
        @cuda.jit(device=True)
        def helper(i):
            {barrier}
            return TABLE[i]
        def function(x):
            x[0] = helper(int(x[0]))
    """
    function, x = make(source, TABLE=np.arange(size) * 2.0), nk.full(1, size - 1.0, device="cpu")
    nk.kernel(function)[1, 1](x)
    assert x.item() == 2 * size - 2
    signature = (ArrayType(x.dtype, 1, "C"),)
    binary = _compiler.compile_kernel(function, signature, _compiler.Options(), "host", True)
    assert binary.cacheable == is_cached


def test_what_cannot_be_fingerprinted_is_not_cached():
    plain = make("def function(x): x[0] = helper()", helper=lambda: 1)
    assert fingerprint(plain, with_lines=False) is None
    assert fingerprint(seven, with_lines=False) is not None


def test_a_mapped_array_as_a_global_is_an_address():
    class Mapped(np.ndarray):
        __cuda_ndarray__ = True
        __cuda_array_interface__ = np.zeros(1).__array_interface__ | {"data": (0xABC000, False)}

    kernel = nk.kernel(make("def function(x): x[0] = TABLE[0]", TABLE=np.zeros(1).view(Mapped)))
    assert fingerprint(kernel.py_func, False) is None
    assert str(0xABC000) in kernel.ptx(np.zeros(1))
    with pytest.raises(TypeError, match="a device array as a global"):
        binary_for("host", kernel, np.zeros(1))


@pytest.mark.parametrize("arch", ["sm_75", "sm_90", "sm_120"])
@pytest.mark.parametrize("name", _compiler.BUILTINS)
def test_every_builtin_compiles_to_a_cubin(name, arch):
    image = _compiler.compile_builtin(name, arch).image
    assert image[:4] == b"\x7fELF"
    assert int.from_bytes(image[18:20], "little") == 190  # EM_CUDA
    assert arch.encode() in image


def builtin_ptx(name):
    function, signature = _compiler.builtin_source(name)
    return _compiler.compile_ptx(function, signature, _compiler.Options(), "sm_90")


def test_the_builtins_use_the_instructions_they_are_meant_to():
    wide = r"\.global\S*\.v2\.[ub]64"
    assert re.search("st" + wide, builtin_ptx("fill"))
    assert re.search("st" + wide, builtin_ptx("fill_pattern"))
    assert re.search("ld" + wide, builtin_ptx("verify_pattern"))
    assert re.search("ld" + wide, builtin_ptx("compare"))
    latch = builtin_ptx("latch")
    assert "ld.acquire.sys" in latch
    assert "%globaltimer" in latch


def test_a_match_is_reported_with_a_release_as_a_mismatch_is():
    signature = from_annotation(Report), ScalarType(np.dtype("i8"))
    ptx = _compiler.compile_ptx(end_pass.py_func, signature, _compiler.Options(), "sm_90")
    assert ptx.count("st.release.sys") == 2


@extending.intrinsic
def load_read_only(context, address):
    def lower(context, builder, signature, args):
        kind = ir.FunctionType(ir.IntType(32), [ir.IntType(64)])
        return builder.asm(kind, "ld.global.nc.u32 $0, [$1];", "=r,l", args, False)

    return numba.int32(numba.int64), lower


def test_a_kernel_waits_on_entry_only_where_no_load_can_pass_the_wait():
    def plain(x):
        x[0] = x[1]

    def through_the_cache(x):
        x[0] = load_read_only(x[1])

    def with_linked_code(x):
        x[0] = x.reshape(2, 2)[1, 0]

    signature, options = (ArrayType(np.dtype("i8"), 1, "C"),), _compiler.Options()
    for function, arch, waits in [
        (plain, "sm_90", True),
        (plain, "sm_89", False),
        (through_the_cache, "sm_90", False),
        (with_linked_code, "sm_90", False),
    ]:
        binary = _compiler.compile_kernel(function, signature, options, arch, use_cache=False)
        before, wait, _ = _compiler.compile_ptx(function, signature, options, arch).partition(
            "griddepcontrol.wait"
        )
        assert binary.waits_on_entry == bool(wait) == waits
        assert bool(re.search(r"(ld|st)\.global", before)) != waits


UPDATES = [
    "add",
    "sub",
    "max",
    "min",
    "nanmax",
    "nanmin",
    "and_",
    "or_",
    "xor",
    "exch",
    "inc",
    "dec",
]
ATOMICS = [f"{name}(a, 0, 1)" for name in UPDATES] + [
    "cas(a, 0, 1, 2)",
    "compare_and_swap(a, 1, 2)",
]
READS = "len(a)", "max(a[0], 1)", "cuda.ldcg(a, 0)", "cuda.ldcv(a, 0)"


@pytest.mark.parametrize("arch", ["host", "sm_90"])
@pytest.mark.parametrize("call", [*(f"cuda.atomic.{call}" for call in ATOMICS), *READS])
def test_both_targets_know_that_every_atomic_writes(call, arch):
    function = make(f"def function(a, out): out[0] = {call}")
    signature = (ArrayType(np.dtype("u4"), 1, "C"),) * 2
    binary = _compiler.compile_kernel(function, signature, _compiler.Options(), arch, True)
    assert binary.written == ((1,) if call in READS else (0, 1))


def test_code_for_the_cpu_device_also_compiles_for_arm(monkeypatch):
    def rotate(x):
        tile = cuda.shared.array(32, x.dtype)
        tile[cuda.laneid] = cuda.shfl_xor_sync(-1, cuda.popc(cuda.laneid), 1)
        cuda.syncthreads()
        x[cuda.laneid] = tile[31 - cuda.laneid]

    llvm, signature = native.llvm(), (ArrayType(np.dtype("f2"), 1, "C"),)
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    arm = llvm.Target.from_triple("aarch64-unknown-linux-gnu")
    monkeypatch.setattr(native, "target_machine", lambda: arm.create_target_machine(reloc="pic"))
    (kernel,) = cpu.to_binaries(
        rotate, signature, _compiler.Options(), "host", cpu.new_translator()
    )
    for binary in (kernel, cpu.library_binary(cpu.SCHEDULER)):
        assert int.from_bytes(binary.image[18:20], "little") == 183  # EM_AARCH64


def test_checks_and_prints_in_helpers_compile_to_a_cubin():
    @cuda.jit(device=True)
    def descend(x, i):
        print(i)
        if i == 0:
            return 0
        return x[i] + descend(x, i - 1)

    def function(x):
        x[0] = descend(x, x.size)

    signature, options = (ArrayType(np.dtype("f4"), 1, "C"),), _compiler.Options(checked=True)
    binary = _compiler.compile_kernel(function, signature, options, "sm_90", use_cache=False)
    assert binary.image[:4] == b"\x7fELF"
    top = descend.py_func.__code__.co_firstlineno
    assert {(site.kind, site.line - top) for site in binary.sites} >= {("print", 2), ("check", 5)}


def test_ptx_needs_no_gpu_and_leaves_numpy_alone():
    had_row_stack, x = "row_stack" in vars(np), np.zeros(4, "f4")
    assert ".target sm_80" in assign.ptx(x, x, arch="sm_80")
    assert ("row_stack" in vars(np)) == had_row_stack
    with pytest.raises(ValueError, match="sm_90"):
        assign.ptx(x, x, arch="sm_999")


@pytest.mark.parametrize("arch", ["host", "sm_90"])
def test_what_the_cache_gives_back_is_what_was_compiled(arch, monkeypatch, tmp_path):
    monkeypatch.setenv("NKCORE_CACHE_DIR", str(tmp_path))
    given = assign.py_func, (ArrayType(np.dtype("f4"), 1, "C"),) * 2
    options = _compiler.Options(checked=True)
    made, found = (_compiler.compile_kernel(*given, options, arch, True) for _ in range(2))
    assert made.sites
    assert made.sites is not found.sites
    assert repr(found) == repr(made)


@pytest.mark.parametrize("first_use", ["kernel[1, 1](x)", "kernel.ptx(x)"])
def test_threads_may_all_be_the_first_to_use_a_kernel(first_use):
    script = f"""
        import sys, threading
        from concurrent.futures import ThreadPoolExecutor
        import nkcore as nk

        def increment(x):
            x[0] += 1

        def use(x):
            kernel = nk.kernel(increment, cache=False)
            together.wait()
            {first_use}

        arrays, together = [nk.zeros(1) for _ in range(8)], threading.Barrier(8)
        sys.setswitchinterval(1e-5)
        with ThreadPoolExecutor(8) as threads:
            print(len(list(threads.map(use, arrays))))
    """
    assert run_script(script) == "8\n"
