"""cpu:0 and cpu:1 keep the rules of two GPUs."""

import numpy as np
import peer as there
import pytest
from support import assert_waiting, assign, increase

import nkcore as nk


@pytest.fixture
def home():
    with nk.Pool("cpu:0") as pool:
        yield pool


@pytest.fixture
def away():
    return nk.device("cpu:1").stream()


def refused():
    return pytest.raises(ValueError, match=r"cpu:1 but .* cpu:0.*allow_access\('cpu:1'\)")


def test_access_covers_present_and_future_arrays_until_it_is_revoked(home, away):
    present = nk.zeros(8, "i8", memory=home)
    with refused():
        increase[1, 8, away](present, 1)
    home.allow_access("cpu:1")
    future = nk.zeros(1 << 20, "i8", memory=nk.memory.Tracked(home))[:8]
    with refused():
        nk.fill(nk.empty(8, device="cpu:0"), 1, stream=away)
    for a in (present, future):
        increase.compile(nk.empty_like(a, device="cpu:1"), 1)
        with nk.Latch(away):
            home.allow_access("cpu:1")
            increase[1, 8, away](a, 1)
            home.revoke_access("cpu:1")
        assert nk.compare(a, 1)


def test_revoking_stops_a_launch_that_was_being_repeated(home, away):
    home.allow_access("cpu:1")
    a, later = nk.zeros(8, "i8", memory=home), nk.zeros(1 << 20, "i8", memory=home)
    for _ in range(3):
        increase[1, 8, away](a, 1)
    home.revoke_access("cpu:1")
    for barred in (a, later):
        with refused():
            increase[1, 8, away](barred, 1)
    assert nk.compare(a, 3)


def test_revoking_stops_bound_launches_and_graphs(home, away):
    home.allow_access("cpu:1")
    a = nk.zeros(8, "i8", memory=home)
    with nk.capture(away) as graph:
        increase[1, 8, away](a, 1)
    prepared = increase[1, 8, away].bind(a, 1), graph.launch
    for launch in prepared * 2:
        launch()
    home.revoke_access("cpu:1")
    for launch in prepared:
        with refused():
            launch()
    assert nk.compare(a, 4)


def test_a_buffer_decides_for_itself_alone_and_the_later_decision_stands(home, away):
    a, neighbour = nk.Buffer(8, memory=home), nk.Buffer(8, memory=home)
    a.allow_access("cpu:1")
    nk.fill(a, 1, stream=away)
    with refused():
        nk.fill(neighbour, 1, stream=away)
    home.allow_access("cpu:1")
    a.revoke_access("cpu:1")
    nk.fill(neighbour, 1, stream=away)
    with refused():
        nk.fill(a, 1, stream=away)


def test_work_goes_to_the_device_that_can_reach_everything_and_memory_waits_for_it(home, away):
    home.allow_access("cpu:1")
    x, out = nk.full(8, 3, memory=home), nk.empty(8, "i8", device="cpu:1")
    assert nk.compare(x, out.copy()).size == 8
    assign.compile(out, x)
    with nk.Latch(away):
        assign[1, 8, away](out, x)
        del x
        assert home.stats().pending == 256
        nk.full(8, 4, memory=home).synchronize()
    assert nk.compare(out, 3)


def test_a_copy_between_peers_is_queued_and_ordered(home):
    home.allow_access("cpu:1")
    stream, out = home.device.stream(), nk.zeros((4, 3), "i8", device="cpu:1")
    with nk.Latch(stream):
        nk.copy(out, nk.full((3, 4), 7, memory=home, stream=stream).T)
        assert_waiting(out)
    assert nk.compare(out, 7)


def test_a_copy_needs_no_access(home, away):
    a = nk.to_device(np.arange(8), memory=home)
    assert nk.compare(nk.to_device(a[::-1], stream=away), np.arange(8)[::-1], stream=away)
    with refused():
        nk.copy(a, a.copy(), stream=away)


def test_pinned_memory_is_open_to_every_peer(away):
    pinned = nk.device("cpu:0").pinned_memory
    assert nk.compare(nk.zeros(8, memory=pinned), 0, stream=away)
    with pytest.raises(ValueError, match="always"):
        pinned.revoke_access("cpu:1")


def test_wrong_requests_are_refused(home):
    home.allow_access("cpu:0")
    with pytest.raises(ValueError, match="always"):
        home.revoke_access("cpu:0")
    with pytest.raises(TypeError, match="name the device"):
        home.allow_access(None)
    with pytest.raises(TypeError, match="Pool"):
        nk.asarray(np.zeros(8)).buffer.allow_access("cpu:1")


def fill_from_the_other_device(a):
    stream = nk.device("cpu:1").stream()
    with refused():
        nk.fill(a, 1, stream=stream)
    a.buffer.allow_access("cpu:1")
    nk.fill(a, 2, stream=stream)
    return a


def test_a_receiver_opens_received_memory_to_its_own_peers(home):
    home.allow_access("cpu:1")
    with there.Peer() as peer:
        assert nk.compare(peer(fill_from_the_other_device, nk.zeros(8, memory=home)), 2)


@pytest.mark.gpu
def test_a_gpu_and_the_cpu_device_are_not_peers(pool, home):
    for owner, other in ((pool, home), (home, pool)):
        with pytest.raises(ValueError, match=r"nk\.copy"):
            owner.allow_access(other.device)
