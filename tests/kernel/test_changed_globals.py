"""A kernel keeps the values that it was compiled with, and says so once when one changes."""

import gc
import sys
import types
import weakref

import numpy as np
import pytest
from internals import launchers_of

import nkcore as nk

HELPER = "@cuda.jit(device=True)\ndef helper(): return {}\n"
OVERLOAD = "def helper(): ...\noverload(helper)(lambda: lambda: {})\n"
FACTORY = "def make(n):\n    return cuda.jit(device=True)(lambda: n)\nhelper = make({})\n"
TAKER = "take = cuda.jit(device=True)(lambda module: module.SCALE)\n"
# The name in the warning; what the kernel stores; a cell that makes that 2, or 5.
CASES = {
    "number": ("GAIN .from 2.0 to 5.0.", "GAIN", "GAIN = float('{}')"),
    "tuple": ("PAIR", "PAIR[1]", "PAIR = tuple([0, {}])"),
    "array": ("TABLE", "TABLE[1]", "TABLE = np.array([0, {}])"),
    "array, in place": ("SMALL", "SMALL[1]", "SMALL[1] = {}"),
    "strided array, in place": ("STRIDED", "STRIDED[int(y[1])]", "STRIDED[0] = {}"),
    "record, in place": ("RECORD", "RECORD.n", "RECORD['n'] = {}"),
    "helper's code, as by autoreload": (
        "jitable",
        "jitable()",
        "jitable.__code__ = (lambda: {}).__code__",
    ),
    "helper": ("helper", "helper()", HELPER),
    "helper's global": ("GAIN", "get()", "GAIN = {}"),
    "helper's closure": ("helper", "helper()", FACTORY),
    "overload": ("helper", "helper()", OVERLOAD),
    "attribute": (r"settings\.SCALE", "settings.SCALE", "settings.SCALE = {}"),
    "module passed on": (r"settings\.SCALE", "take(settings)", "settings.SCALE = {}"),
}


class Notebook(dict):
    def __init__(self):
        super().__init__(__name__="cell", nk=nk, np=np, settings=types.ModuleType("settings"))
        self.run("from numba import cuda\nfrom numba.extending import overload, register_jitable")
        self.run("SMALL, STRIDED = np.zeros(2), np.zeros(8)[::2]")
        self.run("RECORD = np.zeros(1, [('n', 'i4')])[0]")
        self.run("jitable = register_jitable(lambda: 0)")
        self.run(TAKER + "get = cuda.jit(device=True)(lambda: GAIN)")

    def run(self, cell):
        exec(cell, self)

    def kernel(self, expression):
        self.run(f"@nk.kernel\ndef k(y): y[0] = {expression}")
        return self["k"]


@pytest.fixture
def notebook():
    return Notebook()


@pytest.mark.parametrize("case", CASES)
def test_the_old_value_stays_and_one_warning_names_it(notebook, case):
    name, expression, cell = CASES[case]
    notebook.run(cell.format(2))
    kernel, y = notebook.kernel(expression), nk.zeros(2)
    if case.startswith("record"):
        assert ".entry" in kernel.ptx(y)
    for _ in range(3):
        kernel[1, 1](y)
        notebook.run(cell.format(2))  # An equal value is no change.
    notebook.run(cell.format(5))
    with pytest.warns(RuntimeWarning, match=f"change to {name}[ ,].*Define k again") as seen:
        kernel[1, 1](y)
    assert [warning.filename for warning in seen] == [__file__]
    kernel[1, 1](y)
    assert y[0].item() == 2
    notebook.kernel(expression)[1, 1](y)
    assert y[0].item() == 5


@pytest.mark.parametrize("way", ["bound", "host array", "new types", "compile"])
def test_every_way_to_launch_warns(notebook, way):
    notebook["GAIN"] = 2
    kernel, y = notebook.kernel("GAIN"), nk.zeros(4)
    launch = {
        "bound": kernel[1, 1].bind(y),
        "host array": lambda: kernel[1, 1](np.zeros(4)),
        "new types": lambda: kernel[1, 1](y[::2]),
        "compile": lambda: kernel.compile(y[::2]),
    }[way]
    notebook["GAIN"] = 5
    with pytest.warns(RuntimeWarning, match="GAIN"):
        launch()
    launch()
    kernel[1, 1](y)
    assert y[0].item() == 2


def test_each_variable_gets_its_own_warning_and_others_get_none(notebook):
    notebook.run("A = B = C = size = settings.SCALE = settings.size = 1")
    kernel, y = notebook.kernel("A + B + C + settings.SCALE + y.size"), nk.zeros(1)
    kernel[1, 1](y)
    notebook.run("size = settings.size = 2; del C")
    kernel[1, 1](y)
    for name in "AB":
        notebook[name] = 1.0  # Equal to Python, and other code to a compiler.
        with pytest.warns(RuntimeWarning, match=rf"change to {name} \(from 1 to 1.0\), and"):
            kernel[1, 1](y)
        notebook[name] = 7
        kernel[1, 1](y)
    assert y.item() == 5


@pytest.mark.parametrize(
    ("name", "expression", "cell"),
    [
        ("abs", "abs(-2)", "abs = cuda.jit(device=True)(lambda n: 5)"),
        (r"np\.nk_test", "np.nk_test", "np.nk_test = 5"),
        ("k", "2", "k.py_func.__code__ = (lambda y: y.fill(5)).__code__"),
    ],
)
def test_a_rare_change_costs_a_launch_nothing_and_is_named_before_it_has_an_effect(
    monkeypatch, notebook, name, expression, cell
):
    monkeypatch.setattr(np, "nk_test", 2, raising=False)
    kernel, y = notebook.kernel(expression), nk.zeros(4)
    kernel[1, 1](y)
    notebook.run(cell)
    kernel[1, 1](y)
    assert y[0].item() == 2
    with pytest.warns(RuntimeWarning, match=f"change to {name}[ ,]"):
        kernel[1, 1](y[::2])


def test_a_variable_of_the_enclosing_function():
    gain = 2

    @nk.kernel
    def k(y):
        y[0] = gain

    k[1, 1](y := nk.zeros(1))
    gain = 5
    with pytest.warns(RuntimeWarning, match="gain"):
        k[1, 1](y)


@pytest.mark.parametrize("size", [1000, 200_000])
def test_a_large_array_on_the_cpu_device(notebook, size):
    table = notebook["TABLE"] = np.full(size, 2.0)
    kernel, y = notebook.kernel("TABLE[int(y[1]) - 1]"), nk.zeros(2, device="cpu")
    kernel[1, 1](y)
    table[-1] = 5
    with pytest.warns(RuntimeWarning, match="TABLE"):
        kernel[1, 1](y)
    assert y[0].item() == 2


def test_a_repeated_launch_only_compares_identities(notebook):
    notebook.run(HELPER.format("GAIN") + "GAIN = 2")
    kernel, y, called = notebook.kernel("helper() + cuda.grid(1)"), nk.zeros(1), []
    kernel[1, 1](y)
    assert launchers_of(kernel)
    sys.setprofile(lambda frame, event, _: called.append(frame.f_code.co_name))
    kernel[1, 1](y)
    sys.setprofile(None)
    assert "check" in called
    assert "review" not in called


@pytest.mark.gpu
def test_a_device_array_that_was_a_global_outlives_its_name(notebook):
    notebook["TABLE"] = nk.full(4, 2.0)
    kernel, y, table = notebook.kernel("TABLE[1]"), nk.zeros(1), weakref.ref(notebook["TABLE"])
    nk.device().synchronize()
    kernel[1, 1](y)
    del notebook["TABLE"]
    kernel[1, 1](y)
    gc.collect()
    assert table() is not None
    assert y.item() == 2


def test_an_array_that_is_given_another_shape_in_place(notebook):
    table = notebook["TABLE"] = np.ones(4)
    kernel, y = notebook.kernel("TABLE.shape[0]"), nk.zeros(1)
    kernel[1, 1](y)
    table.resize((2, 2), refcheck=False)
    with pytest.warns(RuntimeWarning, match="TABLE"):
        kernel[1, 1](y)
    assert y.item() == 4
