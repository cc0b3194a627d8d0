"""A program's overloads mean the same on both devices, and are never served stale."""

import numpy as np
import pytest
from support import run_script
from targets import constant_stored, define

import nkcore as nk
from nkcore._compiler.fingerprint import fingerprint

IMPORTS = """
from numba.extending import overload, overload_attribute, overload_method, register_jitable
from numba.cuda import extending
def which(x): ...
"""


def cell(source):
    namespace = define(IMPORTS)
    exec(source, namespace)
    return namespace


def results(function, dtype="i8"):
    """From the device, and from the PTX."""
    kernel, out = nk.kernel(function), nk.zeros(1, "i8")
    kernel[1, 1](out, np.ones(1, dtype))
    return out.item(), constant_stored(kernel, out, np.ones(1, dtype))


CHOICES = {
    "cuda before generic": (
        "overload(which)(lambda x: lambda x: 1)\n"
        "overload(which, target='cuda')(lambda x: lambda x: 2)",
        "which(x)",
    ),
    "generic before cpu": (
        "overload(which, target='cpu')(lambda x: lambda x: 1)\n"
        "overload(which)(lambda x: lambda x: 2)",
        "which(x)",
    ),
    "numba-cuda's decorator": ("extending.overload(which)(lambda x: lambda x: 2)", "which(x)"),
    "one that declines": (
        "extending.overload(which)(lambda x: None); overload(which)(lambda x: lambda x: 2)",
        "which(x)",
    ),
    "inlined": (
        "overload(which, target='cuda', inline='always')(lambda x: lambda x: 2)",
        "which(x)",
    ),
    "uses cuda": ("overload(which)(lambda x: lambda x: cuda.popc(np.int32(5)))", "which(x)"),
    "a library's function": (
        "extending.overload(math.lcm)(lambda x: lambda x: 2)",
        "math.lcm(x[0])",
    ),
    "a method for each": (
        "extending.overload_method(types.Array, 'pick')(lambda x, n=0: lambda x, n=0: n)\n"
        "overload_method(types.Array, 'pick')(lambda x, n=0: lambda x, n=0: 1)",
        "x.pick(n=2)",
    ),
    "Numba's method": ("overload_method(types.Array, 'two')(lambda x: lambda x: 2)", "x.two()"),
    "an attribute": (
        "extending.overload_attribute(types.Array, 'pair')(lambda x: lambda x: 2)",
        "x.pair",
    ),
    "by float16": (
        "overload(which)(lambda x: (lambda x: 2) if x.dtype == types.float16 else lambda x: 1)",
        "which(x)",
    ),
}


@pytest.mark.parametrize("case", CHOICES)
def test_both_targets_choose_the_same_overload(case):
    overloads, call = CHOICES[case]
    made = cell(f"{overloads}\ndef k(out, x): out[0] = {call}")
    assert results(made["k"], "f2" if "float16" in case else "i8") == (2, 2)


def test_numba_itself_still_chooses_its_own():
    made = cell(
        "overload(which)(lambda x: lambda x: 1); extending.overload(which)(lambda x: lambda x: 2)\n"
        "def k(out, x): out[0] = which(x)\n"
        "on_host = numba.njit(lambda: which(0))"
    )
    assert (*results(made["k"]), made["on_host"]()) == (2, 2, 1)


@pytest.mark.parametrize(
    "helper", ["overload(which)(lambda x: lambda x: N)", "which = register_jitable(lambda x: N)"]
)
def test_a_new_kernel_gets_the_globals_of_its_moment(helper):
    made = cell(f"{helper}\ndef k(out, x): out[0] = which(x)")
    for made["N"] in (3, 4):
        assert results(made["k"]) == (made["N"],) * 2


def test_indices_in_an_overload_are_checked():
    made = cell("overload(which)(lambda x: lambda x: x[9])\ndef k(x): x[0] = which(x)")
    x = nk.zeros(1)
    nk.kernel(made["k"], checked=True)[1, 1](x)
    with pytest.raises(nk.KernelError, match="index 9 is out of range"):
        x.synchronize()


def test_only_a_kernel_that_may_meet_an_overload_stays_out_of_the_cache():
    made = cell(
        "from math import isqrt as root\n"
        "def by_name(x): x[0] = math.isqrt(x[0])\n"
        "def by_alias(x): x[0] = root(x[0])\n"
        "def by_method(x): x[0] = x.root()\n"
        "def by_operator(x): x[0] @= x[0]\n"
        "def by_jitable(x): x[0] = twice(x[0] + 1)\n"
        "twice = register_jitable(lambda n: 2 * n)"
    )

    def cached():
        return {name for name in made if name.startswith("by_") and fingerprint(made[name], False)}

    assert len(cached()) == 5
    exec(
        "extending.overload(math.isqrt)(lambda n: None)\n"
        "overload_method(types.Array, 'root')(lambda x: None)\n"
        "overload(operator.matmul)(lambda a, b: None)",
        made,
    )
    assert cached() == {"by_jitable"}


def test_what_replaces_a_reader_may_write_and_the_builtins_never_meet_it(tmp_path):
    """In a process of its own, since Numba cannot forget an overload."""
    script = """
        import operator, numpy as np, nkcore as nk
        from numba import types
        from numba.cuda.extending import overload, overload_method
        from targets import ARCHES, binary_for

        def clear(x):
            x[0] = 0
            return 7

        def clear_at(x, i):
            x[0] = 0
            return 7

        is_ours = lambda x: getattr(x, "dtype", None) == types.int16
        overload(len)(lambda x: clear if is_ours(x) else None)
        overload(operator.neg)(lambda x: clear if is_ours(x) else None)
        overload(operator.getitem)(lambda x, i: clear_at if i == types.float64 else None)
        overload_method(types.Array, "prod")(lambda x: clear)
        overload(min)(lambda a, b: lambda a, b: 0)

        def k(out, a, b, c, d, e):
            out[0] = len(a) + -b + c[0.5] + d.prod() + len(e) + e[0]

        arrays = [np.ones(1, kind) for kind in "i8 i2 i2 i4 i1 f4".split()]
        print(*(binary_for(arch, k, *arrays).written for arch in ARCHES))
        nk.kernel(k)[1, 1](*arrays)
        print(*(array[0] for array in arrays), nk.full(3, 5).to_numpy())
    """
    assert run_script(script, NKCORE_CACHE_DIR=str(tmp_path)).splitlines() == [
        "(0, 1, 2, 3, 4) (0, 1, 2, 3, 4)",
        "30 0 0 0 0 1.0 [5 5 5]",
    ]
