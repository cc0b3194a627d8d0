"""Compiling the built-in kernels side by side."""

import os
import signal
import threading

import pytest
from support import run_script

from nkcore._backends import Binary
from nkcore._compiler import forked


def test_the_first_latch_has_children_compile_the_builtins(tmp_path):
    script = """
        import sys
        import nkcore as nk
        from nkcore import _compiler
        _compiler._CORES_WORTH_FORKING = 1
        with nk.Latch(nk.device().default_stream):
            found = nk.compare(nk.full(9, 1), 2)
        print(found.mismatches, "nkcore.kernels.compare" in sys.modules)
    """
    assert run_script(script, NKCORE_CACHE_DIR=str(tmp_path)) == "9 False\n"
    assert len(list(tmp_path.iterdir())) == 6


def test_a_builtin_that_another_thread_loads_before_its_latch_is_not_refused():
    script = """
        import nkcore as nk
        from nkcore import _compiler

        def overtaken(name, arch):
            _compiler.compile_builtin = usual
            latches.append(nk.Latch(nk.device().stream()))
            return usual(name, arch)

        latches, usual, _compiler.compile_builtin = [], _compiler.compile_builtin, overtaken
        a = nk.full(9, 1)
        latches[0].release()
        print(a[8].item())
    """
    assert run_script(script) == "1\n"


def test_children_that_fail_die_or_hang_are_left_out_and_reaped(monkeypatch):
    monkeypatch.setattr(forked, "PATIENCE_SECONDS", 5)
    results = forked.compile_all(
        {
            "good": lambda: Binary(bytes(300_000), str(os.getpid())),
            "raises": lambda: 1 / 0,
            "dies": lambda: os.kill(os.getpid(), signal.SIGKILL),
            "hangs": threading.Event().wait,
        }
    )
    assert list(results) == ["good"]
    assert results["good"].image == bytes(300_000)
    with pytest.raises(ChildProcessError):
        os.waitpid(int(results["good"].entry), os.WNOHANG)
