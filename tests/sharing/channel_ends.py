"""What the other end does in the tests of channels."""

import contextlib
import os
import resource
import signal

from internals import (
    backend_of,
    view_of,
)

import nkcore as nk
from nkcore._sharing.peers import Peer


def fill_with_two(channel):
    message, stream = channel.recv(), nk.device().stream()
    stream.wait(message["after"])
    nk.fill(message["array"], 2, stream=stream)
    channel.send(stream.record())


def count_requests(channel):
    counts = {"import_slab": 0, "ask": 0}

    def count(owner, name):
        def counted(*arguments):
            counts[name] += 1
            return original(*arguments)

        original = getattr(owner, name)
        setattr(owner, name, counted)

    count(backend_of(nk.device()), "import_slab")
    count(Peer, "ask")
    for array in channel:
        value = array[0].item()
        del array
        channel.send((value, *counts.values()))


def check_frames(channel, is_held):
    stream, checks = nk.device().stream(), []
    latch = nk.Latch(stream, timeout=240)
    if not is_held:
        latch.release()
    for message in channel:
        if message == "release":
            latch.release()
        elif message == "report":
            channel.send([check.mismatches for check in checks])
            return
        else:
            frame, slot = message
            checks.append(nk.compare(slot, frame, stream=stream))
            channel.send(slot)


def greet_and_stall(channel):
    channel.send("hello")
    signal.pause()


@contextlib.contextmanager
def descriptors_used_up(spare=0):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    taken = []
    with contextlib.suppress(OSError):
        while True:
            taken.append(os.dup(0))
    for _ in range(spare):
        os.close(taken.pop())
    try:
        yield
    finally:
        for fd in taken:
            os.close(fd)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def receive_with_few_descriptors(channel, spare):
    nk.attach(nk.share(nk.zeros(1)).name).item()  # Python's imports need descriptors too.
    complaint = ""
    with descriptors_used_up(spare):
        try:
            array = channel.recv()
        except nk.PeerError as error:
            complaint = str(error)
    array = channel.recv() if complaint else array
    channel.send((complaint, array.to_numpy().tolist()))


def send_with_no_descriptors(channel, notes):
    channel.send(nk.full(3, 7))
    with descriptors_used_up():
        try:
            nk.Channel.pair()
        except nk.PeerError as error:
            notes.send(str(error))
        notes.recv()
    notes.send("freed")


class Unloadable:
    def __reduce__(self):
        return divmod, (1, 0)


def send_and_stop(channel):
    channel.send(nk.full(3, 7))
    channel.send("next")
    os.kill(os.getpid(), signal.SIGSTOP)
    channel.recv()


def count_peer_work(channel):
    for array in channel:
        channel.send(len(view_of(array).allocation().peer_work))
        channel.send(array[0].item())


def send_and_raise(channel, error):
    own = nk.Channel.connect(channel.recv())
    for end in (own, channel):
        end.send(1)
    raise error
