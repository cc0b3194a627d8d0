"""Real Ctrl-C, from another process, into loops over the public calls.

`python tests/interrupting.py COUNT [SEED] [LOOP ...]` interrupts each loop COUNT times. After each
interrupt it checks results, and at the end locks, memory and descriptors.
"""

import contextlib
import gc
import os
import signal
import subprocess
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from peer import Peer, share_sevens
from support import PATIENCE, descriptors, eventually, increase

import nkcore as nk

SENDER = """
import os, random, sys, time
pid, rng = os.getppid(), random.Random(sys.argv[1])
while os.getppid() == pid:
    time.sleep(rng.random() * 0.002)
    os.kill(pid, 2)
"""
LOOPS = {}


def loop(function):
    """It yields the body of the loop, and what to check after each interrupt."""
    LOOPS[function.__name__] = contextlib.contextmanager(function)


@loop
def allocate(first, second):
    pool, sizes = nk.Pool(), [1, 300, 70_000, 3 << 20]
    tracked = nk.memory.Tracked(pool)

    def body():
        arrays = [nk.empty(size, "u1", memory=pool, stream=first) for size in sizes]
        nk.zeros(100, memory=tracked, stream=second)[3:].close()
        del arrays
        pool.trim()

    def check():
        arrays = [nk.full(size, n, "u1", memory=pool) for n, size in enumerate(sizes)]
        assert all(nk.compare(array, n) for n, array in enumerate(arrays))

    yield body, check
    eventually(lambda: not tracked.allocations)


@loop
def pinned(first, second):
    def body():
        with nk.Pool(kind="pinned") as pool:
            nk.empty(1 << 20, "u1", memory=pool)

    yield body, lambda: nk.full(9, 1, memory=nk.Pool(kind="pinned")).synchronize()


@loop
def launch(first, second):
    a, host = nk.zeros(64, "i8"), np.zeros(64, "i8")
    bound = increase[1, 64, first].bind(a, 1)

    def body():
        for _ in range(3):
            increase[1, 64, second](a, 1)
            bound(), bound()
        increase[1, 64](host, 1)
        a.synchronize()

    def check():
        before = a.to_numpy()
        bound()
        assert len(set(before)) == len(set(host)) == 1
        assert nk.compare(a, before + 1)

    yield body, check


@loop
def transfer(first, second):
    values = [np.arange(size, dtype="i4") for size in (10, 50_000, 300_000)]

    def body():
        for expected in values:
            assert np.array_equal(nk.to_device(expected, stream=first).to_numpy(), expected)
        assert nk.to_device(values[1])[::-2].to_numpy()[0] == values[1][-1]

    yield body, body


@loop
def compare(first, second):
    a = nk.to_device(np.arange(1000))

    def body():
        assert nk.compare(a, 5, stream=first).mismatches == 999
        assert nk.compare(a, a, stream=first)
        nk.compare(a, 0, stream=second)

    yield body, body


@loop
def capture(first, second):
    a, kept = nk.zeros(8, "i4"), []

    def body():
        with nk.capture(first) as graph:
            kept[:] = [graph]  # As a notebook's variable would.
            nk.fill(a, 1, stream=first)
        graph.launch()

    def check():
        nk.fill(a, 2)
        assert nk.compare(a, 2)

    yield body, check
    kept.clear()


@loop
def modes(first, second):
    a = nk.zeros(8, "i4", stream=first)

    @contextlib.contextmanager
    def unordered():
        with nk.ordering("off"):
            yield

    def body():
        for mode in ("off", "strict"):
            with nk.ordering(mode):
                nk.fill(a, 0, stream=first)
        for _ in range(10):
            with contextlib.ExitStack() as stack:
                stack.enter_context(nk.ordering("off"))
            with unordered():
                pass
        first.synchronize()

    def check():
        with nk.Latch(first):
            nk.fill(a, 7, stream=first)
            copy = a.copy(stream=second)
            assert not copy.is_done
        assert nk.compare(copy, 7, stream=first)

    yield body, check


@loop
def latch(first, second):
    a = nk.zeros(8, "i4")

    def body():
        with nk.Latch(first, timeout=2 * PATIENCE):
            nk.fill(a, 1, stream=first)
            second.wait(first)
        second.synchronize()

    yield body, lambda: first.synchronize(PATIENCE)


@contextlib.contextmanager
def emptied_pair():
    ours, theirs = nk.Channel.pair()

    def check():
        with contextlib.suppress(TimeoutError):
            while True:
                assert nk.compare(theirs.recv(0)[0], 3)
        ours.send("next", PATIENCE)
        assert theirs.recv(PATIENCE) == "next"

    with ours, theirs:
        yield ours, theirs, check


@loop
def send(first, second):
    with emptied_pair() as (ours, _, check):
        # Nobody receives, so it ends up waiting for room, in the middle of a message.
        yield lambda: ours.send([nk.full(8, 3, stream=first), bytes(40_000)]), check


@loop
def receive(first, second):
    with emptied_pair() as (ours, theirs, check):

        def body():
            ours.send([nk.full(8, 3, stream=first)])
            assert nk.compare(theirs.recv()[0], 3)
            with contextlib.suppress(TimeoutError):
                theirs.recv(0.0002)

        yield body, check


@loop
def attach(first, second):
    name = f"interrupted-{os.getpid()}"
    with Peer() as owner:
        owner(share_sevens, name)

        def body():
            assert nk.attach(name, timeout=PATIENCE)[0].item() == 7
            with nk.share(nk.full(4, 1)) as shared:
                assert nk.attach(shared.name)[0].item() == 1

        yield body, body


class Interrupter:
    """Lets one signal through for each call, so that the checks are not interrupted too."""

    def __init__(self):
        self.is_armed, self.lost = False, []

    def handle(self, *_):
        if self.is_armed:
            self.is_armed = False
            raise KeyboardInterrupt

    def until_interrupted(self, body):
        signal.signal(signal.SIGINT, self.handle)  # As Jupyter does before each cell.
        try:
            self.is_armed = True
            while not self.lost:
                body()
            raise AssertionError(f"an error was dropped in {self.lost}")
        except KeyboardInterrupt as error:
            return traceback.extract_tb(error.__traceback__)


def holdings():
    gc.collect()
    nk.reclaim()
    report = nk.memory_report()
    return sum(pool.live + pool.pending for pool in report.pools), len(report.blocks), descriptors()


def settle(most):
    try:
        eventually(lambda: all(map(int.__le__, holdings(), most)))
    except AssertionError:
        raise AssertionError(f"{holdings()} is over {most}:\n{nk.memory_report()}") from None


def run(name, count, interrupter):
    first, second = nk.device().stream(), nk.device().stream()
    with LOOPS[name](first, second) as (body, check):
        for number in range(count):
            where = interrupter.until_interrupted(body)
            try:
                check()
            except Exception as error:
                error.add_note(f"after interrupt {number}, at:\n{''.join(where.format())}")
                raise
        with ThreadPoolExecutor(1) as other:  # It would hang on a lock that this thread has kept.
            other.submit(check).result(PATIENCE)


def main(count, seed="0", *names):
    interrupter = Interrupter()
    nk.Latch(nk.device().stream()).release()
    increase.compile(nk.zeros(1, "i8"), 1)
    with nk.share(nk.zeros(1)) as shared:  # What nkcore opens once and keeps is not a leak.
        nk.attach(shared.name)
    signal.signal(signal.SIGINT, interrupter.handle)
    sys.unraisablehook = lambda report: interrupter.lost.append(report.object)
    with subprocess.Popen([sys.executable, "-S", "-c", SENDER, seed]) as sender:
        try:
            for name in names or LOOPS:
                run(name, 2, interrupter)
                settle((0, 0, sys.maxsize))
                before = holdings()
                run(name, int(count), interrupter)
                settle(before)
                print(f"{name}: whole after {int(count):,} interrupts", flush=True)
        finally:
            sender.kill()


if __name__ == "__main__":
    main(*sys.argv[1:])
