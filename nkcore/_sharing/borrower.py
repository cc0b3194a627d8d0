"""The receiving side: connections to peers, their slabs mapped once each, and our leases."""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from nkcore import _holds, _runtime
from nkcore._backends import Slab, host_memory
from nkcore._deadline import Deadline
from nkcore._device import Device
from nkcore._errors import PeerError
from nkcore._lane import Lane
from nkcore._memory.allocation import Allocation, Anchor
from nkcore._memory.pool import adopt_slab, release_slab
from nkcore._sharing import counters, transport
from nkcore._sharing.counters import Counter, Page
from nkcore._sharing.lender import MemoryId, known_memory, known_pages
from nkcore._sharing.transport import Message

_ANSWER_SECONDS = 30
_GONE = "the process that sent this exited before it was opened"


class _Gone(PeerError):
    pass


class Peer:
    """Another process that lends. It may have exited already."""

    def __init__(self, address: str) -> None:
        self.address = address
        self.page: Page | None = None
        self._counters: dict[int, Counter] = {}
        self._talking = threading.Lock()
        self._numbers = itertools.count(1)
        self._notes: deque[Message] = deque()
        self._process: transport.Process | None = None
        self._connection = transport.connect(Path(address))
        if self._connection is not None:
            try:
                self._process = transport.Process(self._connection)
            except OSError:
                self._connection.close()
                raise

    @property
    def is_gone(self) -> bool:
        return self._process is None

    def counter(self, slot: int) -> Counter:
        if slot not in self._counters:
            self._counters[slot] = Counter(self.address, slot, self.page)
        if self.is_gone:
            self._counters[slot].abandon()
        return self._counters[slot]

    def ask(self, request: Message) -> tuple[Message, list[int]]:
        """The caller owns the descriptors in the answer."""
        with self._talking:
            if self._connection is None or self._process is None:
                raise _Gone(_GONE)
            connection, process, number = self._connection, self._process, next(self._numbers)
            self._notes.append(request | {"request": number})
            answers = []

            def answered(seconds: float) -> bool:
                self._flush()
                if not transport.poll(connection.fileno(), seconds):
                    if process.has_exited():
                        raise EOFError
                    return False
                answers.append(transport.receive(connection, transport.MAX_DESCRIPTORS))
                if answers[-1][0].get("request") != number:  # Its asker was interrupted.
                    transport.close_all(answers.pop()[1])
                return bool(answers)

            try:
                Deadline(_ANSWER_SECONDS).block(answered)
            except TimeoutError:
                raise PeerError(f"process {process.pid} did not answer; is it stopped?") from None
            except (EOFError, ConnectionError):
                raise _Gone(_GONE) from None
        reply, fds = answers[0]
        if "error" in reply:
            raise PeerError(reply["error"])
        return reply, fds

    def tell(self, note: Message) -> None:
        """Never blocks: what cannot be sent now goes at the next tick."""
        self._notes.append(note)
        self.flush()

    def flush(self) -> None:
        if self._notes and self._talking.acquire(blocking=False):
            try:
                self._flush()
            except OSError:
                self._notes.clear()
            finally:
                self._talking.release()

    def _flush(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while self._notes and self._connection is not None:
                transport.send(self._connection, self._notes[0])
                self._notes.popleft()

    def bury_if_dead(self) -> None:
        if not self._talking.acquire(blocking=False):
            return
        try:
            if self._process is not None and self._process.has_exited():
                self._process.close()
                self._process = self._connection = None
        except OSError:  # At the descriptor limit; look again later.
            return
        finally:
            self._talking.release()
        if self.is_gone:
            with _runtime.lock:
                for counter in self._counters.values():
                    counter.abandon()
                if _peers.get(self.address) is self:
                    del _peers[self.address]

    def slab_epoch(self) -> int:
        return 0 if self.page is None else int(self.page.words[counters.SLAB_EPOCH])


@dataclass(eq=False)
class _Mapping:
    device: Device
    origin: Peer
    slab: Slab
    users: int = 0
    epoch: int = 0  # The origin's, while a lease still showed that it had the slab.


class Borrowed(Allocation):
    def __init__(self, mapping: _Mapping, identity: MemoryId, offset: int, nbytes: int) -> None:
        super().__init__(mapping.device, mapping.slab.kind, mapping.slab.ptr + offset, nbytes)
        self.shared_as = identity
        self._mapping = mapping
        mapping.users += 1

    def free(self, lane: Lane | None, position: int) -> None:
        mapping = self._mapping
        mapping.users -= 1
        mapping.epoch = mapping.origin.slab_epoch()
        mapping.origin.tell({"release": self.shared_as})


_peers: dict[str, Peer] = {}
_mappings: dict[tuple[str, int], _Mapping] = {}


def peer(address: str) -> Peer:
    with _runtime.lock:
        if address not in _peers:
            _peers[address] = Peer(address)
        return _peers[address]


def held(identity: MemoryId) -> Anchor | None:
    """Another anchor on memory that this process has already."""
    with _runtime.lock:
        allocation = known_memory.get(identity)
        return None if allocation is None or allocation.is_freed else Anchor.another(allocation)


def fetch(
    sender: Peer, device: Device, identity: MemoryId | None, origins: list[Peer]
) -> Anchor | None:
    """Get the counter pages of `origins`, and a lease on the memory if there is any."""
    missing = [origin.address for origin in origins if origin.page is None]
    if identity is None and not missing:
        return None
    reply, fds = sender.ask({"memory": identity, "pages": missing})
    with contextlib.ExitStack() as undo:
        undo.callback(transport.close_all, fds)
        release = undo.enter_context(contextlib.ExitStack())
        if identity is not None:
            release.callback(sender.tell, {"release": identity})
        if len(fds) != len(reply["pages"]) + (identity is not None):
            raise PeerError("too many open files; close some, or raise the limit with `ulimit -n`")
        for origin in origins:
            if origin.address in reply["pages"]:
                _map_page(origin, fds[reply["pages"].index(origin.address)])
        if identity is None:
            return None
        if reply["device"] != device.uuid:
            raise PeerError("this handle is malformed: it names another device than its memory's")
        origin = next(origin for origin in origins if origin.address == identity[0])
        if origin is not sender:
            # Take the lease from the owner, so that it outlives the process that passed it on.
            with contextlib.suppress(_Gone):  # Then nobody is left to reuse the memory.
                transport.close_all(origin.ask({"memory": identity, "pages": []})[1])
            release.close()
            release.callback(origin.tell, {"release": identity})
        with _runtime.lock:
            if (anchor := held(identity)) is None:
                key, slab_bytes, offset, nbytes = reply["place"]
                mapping = _map_slab(device, origin, reply["kind"], key, slab_bytes, fds[-1])
                known_memory[identity] = borrowed = Borrowed(mapping, identity, offset, nbytes)
                anchor = Anchor(borrowed)
                release.pop_all()
            return anchor


def _map_page(origin: Peer, fd: int) -> None:
    with _runtime.lock:
        if origin.page is None:
            with _duplicate(fd) as own:
                origin.page = Page(host_memory.attach("pinned", own, counters.PAGE_BYTES))
            known_pages[origin.address] = origin.page


def _map_slab(device: Device, origin: Peer, kind: str, key: int, nbytes: int, fd: int) -> _Mapping:
    if (origin.address, key) not in _mappings:
        with _duplicate(fd) as own:
            slab = device._backend.import_slab(kind, own, nbytes)
        slab.key = key
        adopt_slab(device, slab)
        _mappings[origin.address, key] = _Mapping(device, origin, slab)
    return _mappings[origin.address, key]


@contextlib.contextmanager
def _duplicate(fd: int) -> Iterator[int]:
    """A descriptor for the block to hand on; it is closed only if the block fails."""
    own = os.dup(fd)
    try:
        yield own
    except BaseException:
        os.close(own)
        raise


def _tick() -> None:
    for known in list(_peers.values()):
        known.flush()
        known.bury_if_dead()
    with _runtime.lock:
        for key, mapping in list(_mappings.items()):
            backend = mapping.device._backend
            # An idle slab stays mapped for the next message, until its owner releases any slab.
            is_wanted = not mapping.origin.is_gone and mapping.origin.slab_epoch() == mapping.epoch
            if mapping.users or is_wanted or backend.failure is not None:
                continue
            if not (backend.release_blocks(mapping.slab.kind) and _holds.active()):
                release_slab(mapping.device, _mappings.pop(key).slab)


_runtime.tickers.append(_tick)
