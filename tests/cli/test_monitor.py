import json
import os
import subprocess
import sys

import pytest
from support import PATIENCE, ROOT

from nkcore._cli import main, monitor
from nkcore.testing import ScriptedSource


@pytest.fixture
def watch(monkeypatch, capsys):
    """Runs the command, and plays the script once its sets are open."""

    def run(*arguments, play=lambda script: None):
        def watch_after_playing(*arguments, watch=monitor._watch):
            play(script)
            return watch(*arguments)

        monkeypatch.setattr(monitor, "_watch", watch_after_playing)
        with ScriptedSource("GPU-one", "GPU-two", kinds=["xid", "clock"]) as script:
            status = main(["monitor", *arguments])
        printed = capsys.readouterr()
        return status, printed.out.splitlines(), printed.err.splitlines()

    return run


def a_bit_of_everything(script):
    script.emit("clock")
    script.emit("xid", 79, device="GPU-two", gpu_instance_id=3, compute_instance_id=0)
    script.emit("xid", 7777, device="GPU-two")
    script.emit("unbind")


def test_it_watches_everything_and_explains_xids(watch):
    status, lines, notes = watch("--timeout", "0", play=a_bit_of_everything)
    assert (status, len(notes)) == (0, 3)
    clock, known, unknown, unbind = (line.split("  ", 1)[1] for line in lines)
    assert (clock, unbind) == ("GPU-one  clock", "00000000:01:00.0  unbind")
    assert known.startswith("GPU-two (MIG 3/0)  xid 79: the GPU has fallen off the bus")
    assert unknown.startswith("GPU-two  xid 7777: see ")


@pytest.mark.parametrize(
    ("arguments", "kinds"),
    [
        (["--kinds", "clock,unbind"], ["clock", "unbind"]),
        (["--kinds", "unbind"], ["unbind"]),
        (["--device", "cuda:1"], ["xid", "xid"]),
    ],
)
def test_json_and_filters(watch, arguments, kinds):
    status, lines, _ = watch("--json", "--timeout", "0.01", *arguments, play=a_bit_of_everything)
    events = list(map(json.loads, lines))
    assert (status, [event["kind"] for event in events]) == (0, kinds)
    assert all(bool(event["meaning"]) == (event["kind"] == "xid") for event in events)


def test_a_lost_gpu_ends_it_after_its_last_event(watch):
    status, lines, notes = watch(play=lambda script: (script.emit("xid", 79), script.lose()))
    assert (status, len(lines)) == (1, 1)
    assert "GPU-one is lost" in notes[-1]


@pytest.mark.parametrize(
    ("argument", "text"),
    [
        ("--kinds=xdi", "ecc_double"),
        ("--kinds=", "ecc_double"),
        ("--kinds=pstate", "are xid, clock"),
        ("--timeout=-1", "zero or more"),
        ("--timeout=nan", "zero or more"),
        ("--device=gpu", "does not name"),
        ("--device=GPU-three", "GPU-one, GPU-two"),
    ],
)
def test_a_bad_argument_gets_one_line(watch, argument, text):
    status, lines, (note,) = watch(argument)
    assert (status, lines) == (1, [])
    assert text in note


CHILD = """
import sys, threading
import nkcore as nk
from nkcore._cli import main

def play():
    for line in sys.stdin:
        script.emit("xid", int(line))

with nk.testing.ScriptedSource() as script:
    threading.Thread(target=play, daemon=True).start()
    sys.exit(main(["monitor", "--kinds", "xid"]))
"""


@pytest.mark.parametrize(("ending", "status"), [("interrupt", 130), ("reader leaves", 0)])
def test_events_reach_a_pipe_as_they_come_and_it_ends_quietly(ending, status):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": ""}
    with subprocess.Popen([sys.executable, "-c", CHILD], env=environment, **pipes) as child:
        try:
            assert child.stderr.readline().startswith(b"watching")
            os.write(child.stdin.fileno(), b"31\n")
            assert b"xid 31: a memory page fault" in child.stdout.readline()
            if ending == "interrupt":
                child.send_signal(2)
            else:
                child.stdout.close()
                os.write(child.stdin.fileno(), b"31\n")
            child.stdin.close()
            assert (child.wait(PATIENCE), child.stderr.read()) == (status, b"")
        finally:
            child.kill()
