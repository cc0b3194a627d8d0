import _thread
import asyncio
import contextlib
import copy
import itertools
import multiprocessing
import os
import pickle
import secrets
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import channel_ends as there
import numpy as np
import pytest
from internals import (
    backend_of,
    wire_of,
)
from support import PATIENCE, assert_waiting, descriptors, eventually, in_use, run_script

import nkcore as nk
from nkcore._sharing import transport
from nkcore._sharing.channel import endpoint_of
from nkcore._sharing.peers import Peer

SPAWN = multiprocessing.get_context("spawn")


@pytest.fixture
def pair():
    one, other = nk.Channel.pair()
    with one, other:
        yield one, other


@contextlib.contextmanager
def child(target, *arguments, method="spawn"):
    ours, theirs = nk.Channel.pair()
    process = multiprocessing.get_context(method).Process(target=target, args=(theirs, *arguments))
    process.start()
    try:
        yield ours, process
    finally:
        ours.close()
        process.kill()
        process.join(PATIENCE)
        process.close()


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_fresh_child_queues_work_while_the_latch_is_held(first, method):
    a = nk.zeros(1000, "i4")
    with child(there.fill_with_two, method=method) as (channel, process):
        with nk.Latch(first, timeout=4 * PATIENCE):
            nk.fill(a, 1, stream=first)
            channel.send({"array": a, "after": first.record()})
            answer = channel.recv(4 * PATIENCE)
            assert_waiting(answer)
        answer.synchronize(timeout=PATIENCE)
        assert nk.compare(a, 2)
        assert list(channel) == []
        process.join(PATIENCE)
        assert process.exitcode == 0


def test_any_value_arrives(pair):
    a, big = nk.zeros(3, [("x", "f4"), ("y", "u1")]), np.arange(10_000)
    values = [None, 1, "", b"\0", [], {"k": (1.5, range(3))}]
    for value in (*values, a, (a, a, big)):
        pair[0].send(value)
    assert [pair[1].recv(0) for _ in values] == values
    assert pair[1].recv(0).dtype == a.dtype
    one, same, copied = pair[1].recv(0)
    assert one is same
    assert one.ptr == a.ptr
    np.testing.assert_array_equal(copied, big)


def test_only_the_first_message_from_a_slab_asks_or_maps(pool):
    with child(there.count_requests) as (channel, _):
        counts = []
        for value in range(20):
            channel.send(nk.full(10, value, memory=pool))
            got, *count = channel.recv(4 * PATIENCE)
            assert got == value
            counts.append(count)
        assert counts == [[1, 2]] * 20  # one mapping; one request for the page and one for the slab
        eventually(lambda: not in_use(pool))


@pytest.mark.parametrize("lend", [lambda a: a, nk.Array.as_readonly], ids=["as is", "read-only"])
def test_a_ring_of_buffers_shows_no_torn_frame(first, lend):
    with (
        child(there.check_frames, True) as (slow, _),
        child(there.check_frames, False) as (fast, _),
    ):
        ring = [nk.empty(1 << 16, "i4") for _ in range(3)]
        for frame in range(30):
            for consumer in (slow, fast) if frame >= 3 else ():
                assert consumer.recv(4 * PATIENCE).ptr == ring[frame % 3].ptr
            nk.fill(ring[frame % 3], frame, stream=first)
            if frame == 3:
                assert_waiting(ring[0])
                slow.send("release")
            for consumer in (slow, fast):
                consumer.send((frame, lend(ring[frame % 3])))
        for consumer in (slow, fast):
            consumer.send("report")
            assert list(consumer)[-1] == [0] * 30


def test_closing_ends_the_loop_after_what_was_sent(pair, pool):
    pair[1].send("never read")
    pair[0].send(nk.full(2, 9, memory=pool))
    pair[0].close()
    assert [a.to_numpy().tolist() for a in pair[1]] == [[9, 9]]
    with pytest.raises(EOFError):
        pair[1].recv()
    with pytest.raises(nk.PeerError, match="closed"):
        pair[1].send(nk.zeros(1, memory=pool))
    for use in (pair[0].recv, lambda: pair[0].send(1)):
        with pytest.raises(nk.ClosedError):
            use()
    eventually(lambda: not in_use(pool))


def test_an_exception_is_not_a_clean_end(pair):
    with pytest.raises(KeyError), pair[0]:
        pair[0].send(1)
        raise KeyError
    assert pair[1].recv(0) == 1
    with pytest.raises(nk.PeerError, match="failed"):
        list(pair[1])


def test_a_crash_raises_and_unread_arrays_come_back(pool):
    with child(there.greet_and_stall) as (channel, process):
        assert channel.recv(4 * PATIENCE) == "hello"
        channel.send(nk.zeros(9, memory=pool))
        assert in_use(pool)
        process.kill()
        with pytest.raises(nk.PeerError, match="died"):
            channel.recv(PATIENCE)
        eventually(lambda: not in_use(pool))


def test_unread_arrays_come_back_when_the_sender_closed_first(pair, pool):
    pair[0].send(nk.zeros(9, memory=pool))
    pair[0].close()
    assert in_use(pool)
    before = descriptors()
    pair[1].close()
    eventually(lambda: not in_use(pool) and descriptors() <= before - 2)


def test_a_forked_child_can_have_an_end():
    printed = run_script(
        """
        import multiprocessing, nkcore as nk
        ours, theirs = nk.Channel.pair()
        def double(end):
            end.send(2 * end.recv())
        process = multiprocessing.get_context("fork").Process(target=double, args=(theirs,))
        process.start()
        theirs.close()
        ours.send(21)
        print(list(ours))
        """,
        quiet=False,  # Python 3.12 warns of forking with threads.
    )
    assert printed == "[42]\n"


def test_a_full_channel_pushes_back_and_loses_nothing(pair, pool):
    sent = 0
    with pytest.raises(TimeoutError, match="nothing was sent"):
        while sent < 100_000:
            pair[0].send((sent, nk.empty(1, memory=pool)), timeout=0)
            sent += 1
    assert [pair[1].recv(0)[0] for _ in range(sent)] == list(range(sent))
    eventually(lambda: not in_use(pool))
    with pytest.raises(TimeoutError):
        pair[0].send(bytes(1 << 20), timeout=0.01)
    with pytest.raises(TimeoutError):
        pair[1].recv(0)
    pair[0].send("next")
    assert pair[1].recv(0) == "next"


def test_a_full_channel_still_closes_cleanly(pair):
    with pytest.raises(TimeoutError):
        while True:
            pair[0].send(1, timeout=0)
    pair[0].close()
    assert set(pair[1]) == {1}


def test_unopened_arrays_push_back_by_their_size(pair, device, monkeypatch):
    arrays = [nk.empty(1024, "u1") for _ in range(3)]
    monkeypatch.setattr(backend_of(device), "total_memory", 8 * 1500)
    for array in (arrays[0], arrays[0], arrays[1]):
        pair[0].send(array, timeout=0)
    with pytest.raises(TimeoutError):
        pair[0].send(arrays[2], timeout=0.01)
    assert [pair[1].recv(0).ptr for _ in range(2)] == [arrays[0].ptr] * 2
    pair[0].send(arrays[2], timeout=0)


def test_what_cannot_be_sent_raises_at_once_and_keeps_nothing(pair, pool):
    for bad, error in (
        (bytes(65 << 20), ValueError),
        (nk.asarray(np.zeros(1)), TypeError),
        (pair[1], TypeError),
    ):
        with pytest.raises(error):
            pair[0].send((nk.empty(1, memory=pool), bad))
    pair[0].send((there.Unloadable(), nk.empty(1, memory=pool)))
    with pytest.raises(ZeroDivisionError):
        pair[1].recv(0)
    pair[0].send("fine")
    assert pair[1].recv(0) == "fine"
    eventually(lambda: not in_use(pool))


def test_threads_share_both_ends(pair):
    def send(number):
        for _ in range(10):
            pair[0].send(bytes([number]) * 100_000, PATIENCE)

    with ThreadPoolExecutor(8) as threads:
        received = [
            threads.submit(lambda: [pair[1].recv(PATIENCE) for _ in range(10)]) for _ in range(4)
        ]
        list(threads.map(send, range(4)))
    messages = sorted(message for future in received for message in future.result())
    assert messages == [bytes([number]) * 100_000 for number in range(4) for _ in range(10)]


def test_closing_wakes_a_blocked_receiver(pair):
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(pair[0].recv)
        with pytest.raises(TimeoutError):
            waiting.result(0.05)
        pair[0].close()
        with pytest.raises(nk.ClosedError):
            waiting.result(PATIENCE)


def test_ctrl_c_interrupts_a_receive(pair):
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.05, _thread.interrupt_main).start()
        pair[0].recv(PATIENCE)
    pair[1].send(1)
    assert pair[0].recv(0) == 1


class EndsEarly:
    """A socket whose peer sends and hangs up in the middle of each read, as Linux allows."""

    def __init__(self, real):
        self._real, self._is_early = real, itertools.cycle([True, False])

    def __getattr__(self, name):
        return getattr(self._real, name)

    def recv(self, *given):
        return b"" if next(self._is_early) else self._real.recv(*given)

    def recvmsg(self, *given):
        return (b"", [], 0, None) if next(self._is_early) else self._real.recvmsg(*given)


def test_what_is_sent_just_before_the_end_arrives(pair):
    pair[0].send("last")
    pair[0].close()
    wire_of(pair[1]).connection = EndsEarly(wire_of(pair[1]).connection)
    assert list(pair[1]) == ["last"]


def test_so_does_a_peers_last_request():
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with ours, theirs:
        transport.send(theirs, {"return": 1})
        theirs.shutdown(socket.SHUT_WR)
        early = EndsEarly(ours)
        assert transport.receive(early) == ({"return": 1}, [])
        with pytest.raises(EOFError):
            transport.receive(early)


class Interleaved:
    """A socket that lets another thread run just before each call of one method."""

    def __init__(self, real, method, work):
        self._real, self._method, self._work, self.runs = real, method, work, 0

    def __getattr__(self, name):
        if name == self._method:
            self.runs += 1
            with ThreadPoolExecutor(1) as thread:
                thread.submit(self._work).result(PATIENCE)
        return getattr(self._real, name)


@pytest.mark.parametrize("method", ["setsockopt", "send", "shutdown"])
@pytest.mark.parametrize("rival", ["tend", "close"])
def test_no_other_thread_takes_the_socket_from_under_a_clean_close(pair, method, rival):
    endpoint, real = endpoint_of(pair[0]), wire_of(pair[0]).connection
    pair[0].send("last")
    endpoint.wire.connection = racing = Interleaved(real, method, getattr(endpoint, rival))
    pair[0].close()
    assert list(pair[1]) == ["last"]
    assert racing.runs == 1
    eventually(lambda: real.fileno() < 0)


def test_a_listener_serves_others_while_one_stalls_and_one_babbles():
    name = secrets.token_hex(8)
    with nk.Channel.listen(name) as listener:
        clients = [nk.Channel.connect(name) for _ in range(4)]
        wire_of(clients[1]).connection.send(b"GET / HTTP/1.1")
        wire_of(clients[2]).connection.send(b"nk1W\x80\x05trunc")
        clients[3].send("hello")
        stalled, babbling, truncated, good = (listener.accept(PATIENCE) for _ in clients)
        with pytest.raises(TimeoutError):
            listener.accept(0)
    assert good.recv(0) == "hello"
    with pytest.raises(nk.PeerError, match="format"):
        babbling.recv(0)
    with pytest.raises(nk.PeerError, match="truncated"):
        truncated.recv(0)
    with pytest.raises(TimeoutError):
        stalled.recv(0)
    with pytest.raises(nk.ClosedError):
        listener.accept()
    with pytest.raises(nk.PeerError, match="nobody listened"):
        nk.Channel.connect(name, timeout=0)


def test_tasks_accept_and_receive_and_cancelling_loses_nothing():
    async def main(listener):
        accepting = asyncio.create_task(listener.accept_async())
        await asyncio.sleep(0)
        client = nk.Channel.connect(listener.name)
        server = await accepting
        tasks = [asyncio.create_task(server.recv_async()) for _ in range(3)]
        await asyncio.sleep(0)
        for value in (None, None, 3, 4):
            client.send(value)
        tasks[0].cancel()
        assert await asyncio.gather(*tasks[1:]) == [None, None]
        waiting = [asyncio.create_task(c) for c in (client.recv_async(), listener.accept_async())]
        await asyncio.sleep(0)
        client.close()
        listener.close()
        errors = await asyncio.gather(*waiting, return_exceptions=True)
        assert list(map(type, errors)) == [nk.ClosedError] * 2
        return [value async for value in server]

    listener = nk.Channel.listen(secrets.token_hex(8))
    assert asyncio.run(asyncio.wait_for(main(listener), PATIENCE)) == [3, 4]


# conda's Python has no pidfd_open, and so needs one descriptor less.
@pytest.mark.parametrize("spare", range(3 + hasattr(os, "pidfd_open")))
def test_a_receiver_at_the_descriptor_limit_keeps_the_message(pool, spare):
    with child(there.receive_with_few_descriptors, spare) as (channel, _):
        channel.send(nk.full(2, 5, memory=pool))
        complaint, values = channel.recv(4 * PATIENCE)
        assert "ulimit -n" in complaint
        assert values == [5, 5]
        eventually(lambda: not in_use(pool))


def test_a_sender_at_the_descriptor_limit_works_again_afterwards():
    notes, theirs = SPAWN.Pipe()
    with notes, theirs, child(there.send_with_no_descriptors, theirs) as (channel, _):
        assert "ulimit -n" in notes.recv()
        with pytest.raises(nk.PeerError, match="too many open files"):
            channel.recv(PATIENCE)
        notes.send("free them")
        assert notes.recv() == "freed"
        assert nk.compare(channel.recv(PATIENCE), 7)


@contextlib.contextmanager
def stopped_sender():
    with child(there.send_and_stop) as (channel, process):
        os.waitid(os.P_PID, process.pid, os.WSTOPPED)
        yield channel, lambda: os.kill(process.pid, signal.SIGCONT)


def interrupted(wait):
    return lambda *arguments: (signal.raise_signal(signal.SIGINT), wait(*arguments))[1]


def test_a_stopped_sender_costs_a_timeout_and_no_message(monkeypatch):
    with stopped_sender() as (channel, resume):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Peer, "ask", interrupted(Peer.ask))
            channel.recv(PATIENCE)
        for _ in range(3):
            with pytest.raises(TimeoutError, match="is it stopped"):
                channel.recv(0)
        resume()
        assert nk.compare(channel.recv(PATIENCE), 7)
        assert channel.recv(0) == "next"


def test_a_stopped_sender_does_not_hold_up_an_event_loop():
    async def main(channel, resume):
        waiting = asyncio.create_task(channel.recv_async())
        await asyncio.sleep(0)
        assert waiting.cancel()
        resume()
        return await channel.recv_async(), await channel.recv_async()

    with stopped_sender() as (channel, resume):
        array, following = asyncio.run(asyncio.wait_for(main(channel, resume), PATIENCE))
        assert nk.compare(array, 7)
        assert following == "next"


def test_ctrl_c_in_a_blocked_send_keeps_nothing(pair, pool):
    with pytest.raises(TimeoutError):
        while True:
            pair[0].send(1, timeout=0)
    with nk.empty(1, memory=pool) as a:
        wire_of(pair[0])._poll = interrupted(wire_of(pair[0])._poll)
        with pytest.raises(KeyboardInterrupt):
            pair[0].send(a)
        del wire_of(pair[0])._poll
    eventually(lambda: not in_use(pool))


def test_a_message_that_is_never_opened_does_not_block_later_ones(pair, device, monkeypatch):
    arrays = [nk.empty(1024, "u1") for _ in range(8)]
    monkeypatch.setattr(backend_of(device), "total_memory", 8 * 3000)
    pair[0].send(arrays.pop())
    wire_of(pair[1]).try_receive()  # As when Ctrl-C comes just as it arrives.
    for array in arrays:
        pair[0].send(array, timeout=0)
        assert pair[1].recv(0).ptr == array.ptr


def test_what_an_end_sent_before_it_moved_still_arrives(pair, pool):
    pair[0].send(nk.full(2, 9, memory=pool))
    end = endpoint_of(pair[0])
    nk.spawn(lambda end: None, pair[0]).result(4 * PATIENCE)
    end.tend()
    assert in_use(pool)
    assert nk.compare(pair[1].recv(0), 9)


def test_a_process_that_fails_to_start_keeps_nothing(pair, pool):
    with pytest.raises(TypeError, match="pickle"):
        SPAWN.Process(args=(pair[1], nk.zeros(9, memory=pool), threading.Lock())).start()
    eventually(lambda: not in_use(pool))
    assert not pair[1].closed
    assert endpoint_of(pair[1]).moving_to is None


def test_an_array_that_is_received_again_and_again_collects_nothing(first):
    a = nk.zeros(4, "i4")
    with child(there.count_peer_work) as (channel, _):
        for value in range(5):
            with nk.Latch(first, timeout=4 * PATIENCE):
                nk.fill(a, value, stream=first)
                channel.send(a)
                assert channel.recv(4 * PATIENCE) == 1
            assert channel.recv(PATIENCE) == value


@pytest.mark.parametrize(
    ("error", "ending"),
    [(KeyError(), nk.PeerError), (SystemExit(3), nk.PeerError), (SystemExit(0), EOFError)],
    ids=["exception", "status 3", "status 0"],
)
def test_only_a_process_that_succeeds_closes_cleanly(error, ending):
    with (
        nk.Channel.listen(secrets.token_hex(8)) as listener,
        child(there.send_and_raise, error) as (given, _),
    ):
        given.send(listener.name)
        with listener.accept(4 * PATIENCE) as made_there:
            for channel in (given, made_there):
                assert channel.recv(PATIENCE) == 1
                with pytest.raises(ending):
                    channel.recv(PATIENCE)


@pytest.mark.parametrize("duplicate", [pickle.dumps, copy.copy])
def test_a_listener_cannot_be_pickled_or_copied(duplicate):
    with nk.Channel.listen(secrets.token_hex(8)) as listener:
        with pytest.raises(TypeError, match="a listener cannot be pickled"):
            duplicate(listener)
        nk.Channel.connect(listener.name, timeout=PATIENCE).close()
