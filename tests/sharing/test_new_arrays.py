"""A new array for each message."""

import logging
import time

from support import PATIENCE, in_use

import nkcore as nk
from nkcore._runtime import process

MIB = 1 << 20


def test_a_receiver_that_never_waits_gives_back_what_it_has_finished_with(pool):
    def consume(channel):
        process._TICK_SECONDS = 4 * PATIENCE  # The service thread would do it, in its own time.
        stream = nk.device().stream()
        with nk.Latch(stream, timeout=PATIENCE):
            nk.fill(channel.recv(), 1, stream=stream)
            channel.recv()  # It learns of the drop while the fill is still held.
        stream.synchronize()
        channel.recv()
        channel.send("received")
        time.sleep(PATIENCE)

    ours, theirs = nk.Channel.pair()
    future = nk.spawn(consume, theirs)
    try:
        for message in (nk.empty(2 * MIB, "u1", memory=pool), 1, 2):
            ours.send(message)
        assert ours.recv(PATIENCE) == "received"
        assert not in_use(pool)
    finally:
        future.kill()
        ours.close()


def test_a_pool_that_is_shared_from_grows_by_few_slabs(pool, caplog):
    ours, theirs = nk.Channel.pair()
    with ours, theirs, caplog.at_level(logging.DEBUG, "nkcore"):
        for _ in range(64):
            ours.send(nk.empty(2 * MIB, "u1", memory=pool))
    actions = [getattr(record, "action", None) for record in caplog.records]
    assert actions.count("reserve") == 7
