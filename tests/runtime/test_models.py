"""The pure models, each against a brute-force one."""

import itertools
import sys
from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from nkcore._backends import Slab
from nkcore._memory.arena import Arena, Block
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


@settings(max_examples=400)
@given(st.lists(accesses, max_size=40))
def test_history_knows_exactly_what_each_byte_needs(program):
    history, streams = History(), [Timeline() for _ in range(3)]
    uses = {byte: [] for byte in range(10)}
    repeats = {}

    def expected(low, high, write):
        needs = {}
        for stream, position, wrote in itertools.chain(*(uses[byte] for byte in range(low, high))):
            if (write or wrote) and position > stream.done:
                needs[stream] = max(position, needs.get(stream, 0))
        return needs

    for index, (low, high), action in program:
        stream, write = streams[index], action != "read"
        if action == "finish":
            stream.done = stream.position
            continue
        assert history.conflicts(low, high, write) == expected(low, high, write)
        stream.position += 1
        use = repeats.get((low, high))
        if action == "unseen":
            history.note(low, high, stream, stream.position, write)
        elif use and write and use.may_write is stream:
            assert set(expected(low, high, write)) <= {stream}
            use.wrote = stream.position
        elif use and not write and use.may_read is stream:
            use.read = stream.position
        elif use := history.record(low, high, stream, stream.position, write):
            use.may_read, use.may_write = stream, stream if write else use.may_write
            repeats[low, high] = use
        for byte in range(low, high):
            uses[byte] = [
                *(() if action == "write" else uses[byte]),
                (stream, stream.position, write),
            ]
    for byte, write in itertools.product(range(1, 9), (False, True)):
        assert history.conflicts(byte, byte + 1, write) == expected(byte, byte + 1, write)


def test_history_forgets_finished_work():
    history, stream = History(), Timeline()
    for position in range(1, 10_000):
        history.record(2 * position, 2 * position + 1, stream, position, write=True)
        stream.done = position - 5
    assert len(history) < 100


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
        free = sum(size for entries in self.arena._free.values() for size, _, _ in entries)
        assert free + sum(block.size for block in self.live) == 16 * len(self.slabs)

    def teardown(self):
        while self.live:
            self.give(0, 0)
        self.finish(0)
        self.finish(1)
        assert set(self.arena.idle_slabs()) == set(self.slabs)


TestArena = ArenaModel.TestCase


def interrupted_at(step, work, *args):
    """The result, or `KeyboardInterrupt`. Ctrl-C comes on entering or leaving a call."""
    steps = itertools.count()

    def interrupt(frame, event, argument):
        is_arena = frame.f_globals is sys.modules[Arena.__module__].__dict__
        if is_arena and event in ("call", "c_return") and next(steps) == step:
            raise KeyboardInterrupt

    sys.setprofile(interrupt)
    try:
        return work(*args)
    except KeyboardInterrupt:
        return KeyboardInterrupt
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize("action", ["take", "take_joined", "give", "settle"])
def test_ctrl_c_anywhere_in_the_arena_loses_and_doubles_nothing(action):
    for step in itertools.count():
        arena, slab, stream = Arena(), Slab("device", 0, 16), Timeline()
        arena.add_slab(slab)
        idle, busy, middle, last = (arena.take(3, None) for _ in range(4))
        busy.stream, middle.stream, last.stream = stream, stream, stream
        for block in (idle, busy, last):
            arena.give(block)
        args = {"take": (2, stream), "take_joined": (5, stream), "give": (middle,), "settle": ()}
        taken = interrupted_at(step, getattr(arena, action), *args[action])
        arena.recover()
        if isinstance(taken, Block):
            arena.give(taken)
        if action != "give" or step == 0:
            arena.give(middle)
        arena.settle()
        assert arena._free == {None: [(16, 0, idle)]}
        if taken is not KeyboardInterrupt:
            break
    assert step > 5
