"""The pure models, each against a brute-force one."""

import functools
import itertools
from dataclasses import dataclass
from unittest import mock

from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from nkcore._backends import Slab
from nkcore._memory.arena import Arena
from nkcore._runtime import history as history_module
from nkcore._runtime.happens_before import Order
from nkcore._runtime.history import History


@dataclass(eq=False)
class Timeline:
    is_retired = False
    position: int = 0
    done: int = 0

    def can_forget(self, position):
        return position <= self.done


spans = st.lists(st.integers(1, 9), min_size=2, max_size=2, unique=True).map(sorted)
accesses = st.tuples(
    st.integers(0, 2), spans, st.sampled_from(["read", "write", "unseen", "finish"])
)


@functools.cache
def scan_for(few):
    with mock.patch.object(history_module, "_FEW", few):
        return history_module.scanner.__wrapped__()


@settings(max_examples=400)
@given(st.lists(accesses, max_size=40), st.sampled_from([0, 1, 8]))
def test_history_knows_exactly_what_each_byte_needs(program, few):
    history, streams = History(), [Timeline() for _ in range(3)]
    uses = []  # Each has a stream, a position, its bytes, whether it wrote, and what it came after.

    def comes_after(stream):
        """The uses that the stream's next work follows, by the waits that were made."""
        return set().union(*({i} | use[4] for i, use in enumerate(uses) if use[0] is stream))

    def reached(needs):
        direct = [i for i, use in enumerate(uses) if use[1] <= needs.get(use[0], 0)]
        return set().union(*({i} | uses[i][4] for i in direct))

    def check(low, high, write):
        """Waiting for the conflicts is enough, and each of them is real."""
        needs = history.conflicts(low, high, write)
        real = {
            i
            for i, (stream, position, span, wrote, _) in enumerate(uses)
            if span[0] < high and low < span[1] and (write or wrote) and position > stream.done
        }
        assert real <= reached(needs)
        assert set(needs.items()) <= {uses[i][:2] for i in real}
        return real

    sizes = {"_FEW": few, "SHORT": few + 1, "_SCANS_PER_SORT": few}
    scan = scan_for(few)
    with mock.patch.multiple(history_module, scanner=lambda: scan, **sizes):
        for index, (low, high), action in program:
            stream, write = streams[index], action != "read"
            if action == "finish":
                for i in comes_after(stream):
                    uses[i][0].done = max(uses[i][0].done, uses[i][1])
                continue
            real, after = check(low, high, write), comes_after(stream)
            stream.position += 1
            if action == "unseen":
                history.note(low, high, stream, stream.position, write)
            else:
                if history.owner is stream:
                    assert real <= after
                else:
                    history.gather((low, high), write, stream, needs := {})
                    after |= reached(needs)
                    history.follow((low, high), stream, write, needs)
                    if history.can_own(stream, needs):
                        history.owner = stream
                history.logs[write][low, high] = stream.position
            uses.append((stream, stream.position, (low, high), write, after))
        for byte, write in itertools.product(range(1, 9), (False, True)):
            check(byte, byte + 1, write)


def test_history_forgets_finished_work():
    history, stream = History(), Timeline()
    for position in range(1, 10_000):
        history.note(2 * position, 2 * position + 1, stream, position, write=True)
        stream.done = position - 5
    assert len(history) < 300


steps = st.tuples(
    st.sampled_from(["work", "work", "wait", "wait", "observe"]),
    st.integers(0, 3),
    st.integers(0, 1000),
)


@settings(max_examples=400)
@given(st.lists(steps, max_size=60))
def test_clocks_agree_with_a_happens_before_graph(program):
    tracks = [Order() for _ in range(4)]
    positions, nodes, edges = [0] * 4, [], {}
    latest = [set() for _ in tracks]  # what each track's next work directly follows
    observed = set()

    def ancestors(starts):
        found, waiting = set(), list(starts)
        while waiting:
            if (node := waiting.pop()) not in found:
                found.add(node)
                waiting += edges[node]
        return found

    for action, index, choice in program:
        if action == "work" or not nodes:
            positions[index] += 1
            nodes.append((index, positions[index]))
            edges[nodes[-1]], latest[index] = latest[index] | observed, {nodes[-1]}
        else:
            other, position = node = nodes[choice % len(nodes)]
            if action == "wait":
                tracks[index].wait_for(positions[index] + 1, tracks[other], position)
                latest[index] = latest[index] | {node}
            else:
                tracks[other].observe(position)
                observed.add(node)
        for track, direct in zip(tracks, latest, strict=True):
            ordered = {node for node in nodes if track.comes_after(tracks[node[0]], node[1])}
            assert ordered == ancestors(direct | observed)


def test_a_clock_stays_small_when_the_host_never_looks():
    one, other = Order(), Order()
    for position in range(1, 20_000):
        one.wait_for(position, other, position)
    assert len(one.waits) <= 4096


class ArenaModel(RuleBasedStateMachine):
    """Keeps, for each byte, whether it is live, and who used it last."""

    def __init__(self):
        super().__init__()
        self.arena, self.streams = Arena(), [Timeline(), Timeline()]
        self.slabs, self.live, self.last_use = [], [], {}
        self.addresses = itertools.count(0, 16)  # Slabs touch, and still must not merge.

    def is_usable(self, byte, stream):
        user, position = self.last_use.get(byte, (stream, 0))
        is_live = any(block.ptr <= byte < block.ptr + block.size for block in self.live)
        return not is_live and (user is stream or position <= user.done)

    @rule()
    def grow(self):
        self.slabs.append(Slab("device", next(self.addresses), 16))
        self.arena.add_slab(self.slabs[-1])

    @rule(size=st.integers(1, 16), index=st.integers(0, 1))
    def take(self, size, index):
        stream = self.streams[index]
        block = self.arena.take(size, stream) or self.arena.take_joined(size, stream)
        if block is None:
            # Merged blocks wait for their latest use, so only untouched runs surely count.
            for slab in self.slabs:
                for start in range(slab.ptr, slab.ptr + 17 - size):
                    run = range(start, start + size)
                    users = {self.last_use.get(byte, (stream,))[0] for byte in run}
                    assert users != {stream} or not all(
                        self.is_usable(byte, stream) for byte in run
                    )
            return
        assert block.size == size
        assert block.slab.ptr <= block.ptr <= block.slab.ptr + 16 - size
        for byte in range(block.ptr, block.ptr + size):
            assert self.is_usable(byte, stream)
            user, position = self.last_use.get(byte, (stream, 0))
            assert position <= user.done or (block.stream is user and block.position >= position)
        self.live.append(block)

    @precondition(lambda self: self.live)
    @rule(which=st.integers(0, 99), index=st.integers(0, 1))
    def give(self, which, index):
        block, stream = self.live.pop(which % len(self.live)), self.streams[index]
        stream.position += 1
        block.stream, block.position = stream, stream.position
        self.last_use |= dict.fromkeys(
            range(block.ptr, block.ptr + block.size), (stream, stream.position)
        )
        self.arena.give(block)

    @rule(index=st.integers(0, 1))
    def finish(self, index):
        self.streams[index].done = self.streams[index].position
        self.arena.settle()

    @rule()
    def trim(self):
        for slab in self.arena.idle_slabs():
            self.arena.discard_idle_slab(slab)
            assert all(self.is_usable(byte, Timeline()) for byte in range(slab.ptr, slab.ptr + 16))
            self.slabs.remove(slab)

    @invariant()
    def every_byte_is_accounted_for(self):
        listed = [block for entries in self.arena._listed.values() for _, _, block in entries]
        free = sum(block.size for block in filter(None, [*listed, self.arena._loose]))
        assert free + sum(block.size for block in self.live) == 16 * len(self.slabs)

    def teardown(self):
        while self.live:
            self.give(0, 0)
        self.finish(0)
        self.finish(1)
        assert set(self.arena.idle_slabs()) == set(self.slabs)


TestArena = ArenaModel.TestCase
