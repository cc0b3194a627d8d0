"""Sharing under stress: `python tests/stress.py chaos KILLS`, or `threads SECONDS`.

The suite runs short forms of both. A seed may follow.
"""

import contextlib
import os
import random
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

from internals import (
    wire_of,
)

import nkcore as nk

PATIENCE = 120
MEMBERS = 4


def settles(what, read, wanted):
    end = time.monotonic() + PATIENCE
    while (found := read()) != wanted:
        assert time.monotonic() < end, f"{what}: {found}, not {wanted}"
        time.sleep(0.01)


def in_use(pool):
    stats = pool.stats()
    return stats.live + stats.pending


def patterned(rng, memory, stream=None):
    seed = rng.getrandbits(32)
    array = nk.empty(rng.choice([100, 5000, 300_000, 3 << 20]), "u1", memory=memory, stream=stream)
    nk.fill_pattern(array, seed, stream=stream)
    return seed, array


class Member:
    """Makes arrays, checks those that it gets, keeps a few and passes some on."""

    def __init__(self, number, seed):
        self.rng, self.pool, self.stream = random.Random(seed), nk.Pool(), nk.device().stream()
        self.listener = nk.Channel.listen(f"member-{number}")
        self.others = dict.fromkeys(other for other in range(MEMBERS) if other != number)
        self.inboxes, self.kept, self.checked = [], [], 0

    def pass_on(self, seed, array):
        other = self.rng.choice(list(self.others))
        try:
            if self.others[other] is None:
                self.others[other] = nk.Channel.connect(f"member-{other}", timeout=0)
            self.others[other].send((seed, array), timeout=0.01)
        except TimeoutError:
            return
        except nk.PeerError:
            self.others[other] = None

    def take(self, seed, array):
        self.kept = [*self.kept[-5:], (seed, array)]
        if self.rng.random() < 0.6:
            self.pass_on(seed, array)  # While its order may still be pending.
        for seed, array in (self.kept[-1], self.kept[0]):
            with contextlib.suppress(nk.PeerError):  # Its maker died before filling it.
                check = nk.verify_pattern(array, seed, stream=self.stream)
                check.synchronize(PATIENCE)
                assert check, str(check)
                self.checked += 1

    def step(self):
        self.pass_on(*patterned(self.rng, self.pool, self.stream))
        with contextlib.suppress(TimeoutError):
            self.inboxes.append(self.listener.accept(0))
        for inbox in list(self.inboxes):
            for _ in range(8):
                try:
                    message = inbox.recv(0.001)
                except TimeoutError:
                    break
                except (nk.PeerError, EOFError):
                    if wire_of(inbox).has_ended:
                        self.inboxes.remove(inbox)
                        break
                else:
                    self.take(*message)


def run_member(control, number, seed):
    member = Member(number, seed)
    while True:
        member.step()
        with contextlib.suppress(TimeoutError):
            if (message := control.recv(0)) is None:
                break
            member.take(*message)
            control.send(member.checked)
    pool = member.pool
    del member, message
    settles("a member's bytes in use", lambda: in_use(pool), 0)


def chaos(kills, seed):
    rng, pool = random.Random(seed), nk.Pool()

    def start(number):
        ours, theirs = nk.Channel.pair()
        return ours, nk.spawn(run_member, theirs, number, rng.random())

    def poke(number):
        control, future = members[number]
        try:
            control.send(patterned(rng, pool), PATIENCE)
            return control.recv(PATIENCE)
        except (nk.PeerError, EOFError):
            future.result(PATIENCE)
            raise

    def footprint():
        pool.trim()
        files = sorted(os.listdir(os.environ["NKCORE_SOCKET_DIR"]))
        return pool.stats().reserved, len(os.listdir("/proc/self/fd")), files

    nk.share(patterned(rng, pool)[1]).close()
    nk.device().synchronize()
    before = footprint()
    members, checked = [start(number) for number in range(MEMBERS)], 0
    for _ in range(kills):
        counts = [[poke(number) for number in range(MEMBERS)] for _ in range(rng.randint(1, 4))]
        victim = rng.randrange(MEMBERS)
        checked += counts[-1][victim]
        control, future = members[victim]
        control.send(patterned(rng, pool))
        time.sleep(rng.random() * 0.02)  # So that it dies at any point of its work.
        future.kill()
        assert "signal 9" in str(future.exception(PATIENCE)), future.result()
        control.close()
        members[victim] = start(victim)
    checked += sum(map(poke, range(MEMBERS)))
    for control, _ in members:
        control.send(None)
    for control, future in members:
        future.result(2 * PATIENCE)
        control.close()
    settles("bytes reserved, descriptors and socket files", footprint, before)
    assert checked > kills
    print(f"{kills} kills, {checked:,} checks of arrays, nothing left behind")


def trade(channel, seed):
    rng = random.Random(seed)
    for their_seed, theirs in channel:
        assert nk.verify_pattern(theirs, their_seed)
        with nk.Pool(kind=rng.choice(["device", "pinned"])) as pool:
            channel.send(patterned(rng, pool))


def trade_on_threads(ends):
    with ThreadPoolExecutor(len(ends)) as executor:
        list(executor.map(trade, ends, range(len(ends))))


def threads(seconds, seed):
    def work(channel, seed):
        rng, stream, rounds, end = random.Random(seed), nk.device().stream(), 0, None
        with channel:
            while end is None or time.monotonic() < end:
                with nk.Pool(kind=rng.choice(["device", "pinned"])) as pool:
                    ours_seed, ours = patterned(rng, pool, stream)
                    with ours, nk.share(ours) as handle, nk.attach(handle.name) as alias:
                        channel.send((ours_seed, alias), PATIENCE)
                        assert nk.verify_pattern(alias, ours_seed, stream=stream)
                their_seed, theirs = channel.recv(PATIENCE)
                with theirs:
                    assert nk.verify_pattern(theirs, their_seed, stream=stream)
                rounds, end = rounds + 1, end or time.monotonic() + seconds
        return rounds

    ours, theirs = zip(*(nk.Channel.pair() for _ in range(8)), strict=True)
    future = nk.spawn(trade_on_threads, theirs)
    with ThreadPoolExecutor(8) as executor:
        rounds = sum(executor.map(work, ours, range(seed, seed + 8)))
    future.result(PATIENCE)
    has_gil = getattr(sys, "_is_gil_enabled", lambda: True)()
    print(f"8 threads on each side, {rounds:,} rounds, {'with' if has_gil else 'without'} the GIL")


if __name__ == "__main__":
    import stress  # Children import these functions by name.

    which, amount, chosen_seed = [*sys.argv[1:], "0"][:3]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["NKCORE_SOCKET_DIR"] = folder
        getattr(stress, which)(int(amount), int(chosen_seed))
