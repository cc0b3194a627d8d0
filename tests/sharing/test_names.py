"""`nk.share` and `nk.attach`, and who may connect."""

import gc
import os
import secrets
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import peer as there
import pytest
from internals import (
    heap_of,
)
from peer import Peer
from support import PATIENCE, assert_waiting, descriptors, eventually, in_use, run_script

import nkcore as nk
from nkcore._sharing import directory, lender, transport


@pytest.fixture(scope="module")
def peer():
    with Peer() as shared:
        yield shared


@pytest.fixture
def name():
    return f"test-{secrets.token_hex(8)}"


def test_an_unrelated_process_attaches_and_writes(name):
    a = nk.to_device(np.arange(100))
    with nk.share(a[10:20:3], name) as handle:
        assert handle.name == name
        printed = run_script(
            f"""
            import nkcore as nk
            view = nk.attach({name!r})
            print(view.to_numpy().tolist())
            nk.fill(view, -1)
            """
        )
    assert printed == "[10, 13, 16, 19]\n"
    assert a[9:14].to_numpy().tolist() == [9, -1, 11, 12, -1]


def test_attaching_where_it_was_shared_gives_an_alias():
    a = nk.zeros((2, 3)).as_readonly()
    with nk.share(a) as handle, nk.share(a.buffer) as whole, nk.share(a[:0]) as empty:
        ptr = a.ptr
        a.close()
        alias = nk.attach(handle.name)
        assert (alias.ptr, alias.shape, alias.readonly) == (ptr, (2, 3), True)
        assert type(nk.attach(whole.name)) is nk.Buffer
        assert nk.attach(empty.name).shape == (0, 3)
    assert handle.closed
    assert nk.compare(alias, 0)
    with pytest.raises(nk.PeerError, match="nothing was shared"):
        nk.attach(handle.name, timeout=0)


def test_the_order_is_that_of_the_moment_it_is_opened(peer, first):
    a = nk.zeros(10, "i4")
    with nk.share(a) as handle, nk.Latch(first, timeout=4 * PATIENCE):
        nk.fill(a, 1, stream=first)
        peer(there.attach_and_keep, handle.name)
        assert_waiting(peer(there.fill_after, a[:1], None, 1))
        peer.start(there.kept_values)
        assert not peer.connection.poll(0.05)
    assert peer.result() == [[1] * 10]


def test_attach_waits_for_the_name(name):
    with ThreadPoolExecutor(1) as thread:
        attached = thread.submit(nk.attach, name, timeout=PATIENCE)
        with pytest.raises(TimeoutError):
            attached.result(0.05)
        with nk.share(nk.full(2, 5), name):
            assert nk.compare(attached.result(PATIENCE), 5)


def test_a_dropped_handle_keeps_its_name_until_exit(name):
    with Peer() as child:
        child(there.share_sevens, name)
        child(gc.collect)
        a = nk.attach(name)
        child.exit()
    assert nk.compare(a, 7)
    assert not os.path.lexists(directory.entry(name, directory.ARRAY))


@pytest.mark.parametrize(
    ("take_there", "take"),
    [
        (there.share_sevens, lambda name: nk.share(nk.zeros(1), name)),
        (there.listen, nk.Channel.listen),
    ],
    ids=["share", "listen"],
)
def test_a_name_in_use_is_refused_and_a_killed_processes_is_not(name, take_there, take):
    with Peer() as child:
        child(take_there, name)
        with pytest.raises(ValueError, match="in use"):
            take(name)
    with take(name), pytest.raises(ValueError, match="in use"):
        take(name)
    take(name).close()


@pytest.mark.parametrize("bad", ["", "a/b", "../a", "..", "a\0", "x" * 5000, 7])
def test_bad_names(bad):
    for call in (
        lambda n: nk.share(nk.zeros(1), n),
        nk.attach,
        nk.Channel.listen,
        nk.Channel.connect,
    ):
        with pytest.raises(TypeError if bad == 7 else ValueError, match="name"):
            call(bad)


@pytest.mark.parametrize("prefix", ["x" * 170, "größe <b> "])
def test_unusual_names(name, prefix):
    with nk.share(nk.full(1, 3), prefix + name), nk.Channel.listen(prefix + name):
        assert nk.attach(prefix + name).item() == 3
        nk.Channel.connect(prefix + name).close()


def test_other_memory_is_refused_and_the_name_stays_free(name):
    for other in (np.zeros(1), nk.asarray(np.zeros(1))):
        with pytest.raises(TypeError, match=r"\.copy\(\).*does not follow"):
            nk.share(other, name)
    nk.share(nk.zeros(1), name).close()


def test_a_thousand_handles_leave_nothing_behind(pool):
    def cycle(holder, number):
        with nk.share(nk.full(3, number, memory=pool)) as handle:
            times = (0, 1, 3)[number % 3]
            assert holder(there.attach_often, handle.name, times) == [[number] * 3] * times
            if number % 10 == 9:
                holder(there.attach_and_keep, handle.name)

    with Peer() as holder:
        cycle(holder, 1)
    before = descriptors()
    for start in (0, 500):
        with Peer() as holder:
            for number in range(start, start + 500):
                cycle(holder, number)
            assert in_use(pool)
    eventually(
        lambda: not heap_of(pool).live + heap_of(pool).pending
    )  # Nothing here asks it to collect.
    eventually(lambda: descriptors() <= before)


def test_stalled_and_babbling_clients_hold_nobody_up(peer):
    with nk.share(nk.full(1, 4)) as handle:
        clients = [directory.connect(directory.locate(lender.current.address)) for _ in range(7)]
        for client, rubbish in zip(
            clients, (b"\xff\0", b"[]", b"{}", b'{"request": 1}'), strict=False
        ):
            client.send(rubbish)
        transport.send(clients[5], {"request": 1, "name": "none"})
        transport.send(clients[5], {"return": float("inf")})
        for number in range(100):  # This one asks and asks, and never reads.
            transport.send(clients[4], {"request": number, "name": "none"})
        assert peer(there.attach_often, handle.name, 1) == [[4]]
    for client in clients:
        client.close()


def test_an_answer_that_comes_too_late_keeps_nothing(name):
    with Peer() as owner:
        owner(there.share_from_a_pool, name)
        os.kill(owner.process.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, owner.process.pid, os.WSTOPPED)
        with pytest.raises(nk.PeerError, match="is it stopped"):
            nk.attach(name, timeout=0)
        os.kill(owner.process.pid, signal.SIGCONT)
        eventually(lambda: owner(there.unshare_once_asked) == 0)


def test_a_directory_that_others_can_enter_is_refused(tmp_path, monkeypatch):
    tmp_path.chmod(0o755)
    monkeypatch.setenv("NKCORE_SOCKET_DIR", str(tmp_path))
    for call in (nk.attach, nk.Channel.listen, nk.Channel.connect):
        with pytest.raises(nk.PeerError, match="chmod 700"):
            call("name")


def test_another_users_process_is_refused(name, monkeypatch):
    with nk.Channel.listen(name) as listener, nk.Channel.connect(name) as early:
        early.send("never unpickled")
        uid = os.geteuid() + 1
        monkeypatch.setattr(transport, "os", SimpleNamespace(**vars(os) | {"geteuid": lambda: uid}))
        with pytest.raises(TimeoutError):
            listener.accept(timeout=0.05)
        with pytest.raises(nk.PeerError, match="belongs to user"):
            nk.Channel.connect(name)
        one, other = socket.socketpair()
        with one, other, pytest.raises(nk.PeerError, match="belongs to user"):
            transport.Process(one)


def test_a_deep_directory_works_and_is_left_empty(tmp_path):
    folder = tmp_path / ("d" * 150)
    printed = run_script(
        """
        import os, nkcore as nk
        listener = nk.Channel.listen("c")
        print(nk.attach(nk.share(nk.full(1, 6), "a").name).item())
        print(len(os.listdir(os.environ["NKCORE_SOCKET_DIR"])))
        """,
        NKCORE_SOCKET_DIR=str(folder),
    )
    assert printed.split() == ["6", "3"]
    assert not list(folder.iterdir())


def test_a_dtype_too_long_for_an_answer_is_refused_at_once():
    with pytest.raises(ValueError, match="too many fields"):
        nk.share(nk.empty(1, [(f"field{number}", "u1") for number in range(3000)]))
