"""`nkcore.lang` as a module: its names, its errors and the disk cache."""

import numpy as np
import pytest
from support import run_script
from targets import ARCHES, binary_for, define

from nkcore import lang


def test_it_has_six_names_and_they_need_a_kernel():
    assert [name for name in dir(lang) if name[0].isalpha()] == lang.__all__
    with pytest.raises(TypeError, match=r"lang\.load works only in an @nk\.kernel"):
        lang.load(np.zeros(4), 0, 4)


@pytest.mark.parametrize(
    ("statement", "remedy"),
    [
        ("lang.load(x[0], 0, n)", "count of lang.load must be a constant"),
        ("lang.load(x[0], 0, 0)", "count of lang.load must be a constant from 1"),
        ("lang.load(x, 0, 4)", "takes a 1-D array of numbers"),
        ("lang.store(x[0], 0.5, (1, 2))", "must be an integer"),
        ("lang.store(x[0], 0, 1)", "takes a tuple of numbers or a 1-D local array"),
        ("lang.block_reduce(x, max)", "a number or a tuple of numbers"),
        ("lang.warp_scan(n, n)", "op must be operator.add, min, max or a device function"),
        ("lang.block_scan(n, divmod)", "op must combine two of int64 into a third"),
        ("lang.warp_reduce((n, 0.5), operator.mul)", "No implementation of function mul"),
    ],
)
def test_bad_input_gets_the_same_message_on_both_devices(statement, remedy):
    function, messages = define(f"def bad(x, n):\n    {statement}", lang=lang)["bad"], set()
    for arch in ARCHES:
        with pytest.raises(TypeError, match=r"\A<string>:2: cannot compile kernel bad") as caught:
            binary_for(arch, function, np.zeros((2, 4)), 4)
        messages.add(str(caught.value))
    (message,) = messages
    assert remedy in message
    assert "lang.py" not in message


def test_a_warm_start_needs_no_numba():
    script = """
        import operator, sys
        import numpy as np
        import nkcore as nk
        from nkcore.lang import load

        @nk.kernel
        def sums(x):
            nk.lang.store(x, 0, nk.lang.warp_reduce(load(x, 2, 2), operator.add))

        x = np.arange(4)
        sums[1, 5](x)
        print(*x, "numba" in sys.modules)
    """
    run_script(script)
    assert run_script(script).split() == ["10", "15", "2", "3", "False"]
