"""Compiling the built-in kernels side by side."""

import os
import signal
import textwrap
import threading

import pytest
from support import PATIENCE, cached_kernels, python, run_script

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
    assert len(cached_kernels(tmp_path)) == 6


def test_compare_is_the_same_code_when_children_compile_its_parts():
    script = """
        from nkcore import _compiler
        from nkcore._compiler.numba_cuda import entry, target

        def watched(*arguments, lower=target._lower):
            compiled = lower(*arguments)
            waits = entry.can_wait(compiled.library, (9, 0))
            lines = compiled.library.get_asm_str((9, 0)).splitlines()
            opcodes.append(sorted(line.split()[0] for line in lines if line[:1] == "\\t"))
            print("nk_judge" in compiled.library.get_llvm_str(), waits)
            return compiled

        target._lower, opcodes, _compiler._cached = watched, [], lambda build, *_: build()
        for in_parts in (True, False):
            _compiler.compile_builtin("compare", "sm_90", in_parts)
        print(opcodes[0] == opcodes[1], len(opcodes[0]) > 1000)
    """
    assert run_script(script) == "True True\nFalse True\nTrue True\n"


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
    jobs = {
        "good": lambda: Binary(bytes(300_000), str(os.getpid())),
        "raises": lambda: 1 / 0,
        "dies": lambda: os.kill(os.getpid(), signal.SIGKILL),
        "hangs": threading.Event().wait,
    }
    with forked.running(jobs) as wait:
        results = wait()
    assert list(results) == ["good"]
    assert results["good"].image == bytes(300_000)
    with pytest.raises(ChildProcessError):
        os.waitpid(int(results["good"].entry), os.WNOHANG)


def test_a_child_does_not_run_the_programs_signal_handlers():
    script = """
        import signal
        from concurrent.futures import ThreadPoolExecutor
        from nkcore._compiler import forked

        signal.signal(signal.SIGTERM, lambda *_: print("handled", flush=True))
        jobs = {"signalled": lambda: signal.raise_signal(signal.SIGTERM), "good": int}

        def run():
            with forked.running(jobs) as results:
                return results()

        with ThreadPoolExecutor(1) as thread:
            print(run(), thread.submit(run).result())
        signal.raise_signal(signal.SIGTERM)
    """
    assert run_script(script) == "{'good': 0} {'good': 0}\nhandled\n"


def test_children_end_when_their_parent_has_died():
    script = """
        import os, signal
        from nkcore._compiler import forked

        def large():
            signal.alarm(100)  # So that a failure of this test leaves nothing behind.
            return bytes(1 << 20)

        forked._read = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        with forked.running({"first": large, "second": large}) as results:
            results()
    """
    # This returns only once the children have closed the output that they inherited.
    assert python("-c", textwrap.dedent(script), timeout=PATIENCE).returncode == -signal.SIGKILL


def test_a_stuck_child_ends_though_its_parent_has_died():
    script = """
        import os, signal, time
        from nkcore._compiler import forked

        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        forked.PATIENCE_SECONDS = 1
        with forked.running({"stuck": lambda: time.sleep(100)}):
            os.kill(os.getpid(), signal.SIGKILL)
    """
    assert python("-c", textwrap.dedent(script), timeout=PATIENCE).returncode == -signal.SIGKILL
