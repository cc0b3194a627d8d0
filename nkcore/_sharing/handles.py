"""Arrays, buffers and events to handles and back. A handle is a plain, picklable dictionary."""

from __future__ import annotations

import functools
from typing import Any

from nkcore._array.array import Array, Buffer, buffer_over
from nkcore._array.base import ArrayBase
from nkcore._base import Deadline, Layout, PeerError
from nkcore._device import Event, Point, by_uuid, context_of, point_of
from nkcore._memory.allocation import Allocation, AllocationRef
from nkcore._memory.view import View, view_of
from nkcore._ordering import submit
from nkcore._runtime import blockers, modes, process
from nkcore._runtime.blockers import Blocker
from nkcore._runtime.context import Context
from nkcore._runtime.stream_state import StreamState
from nkcore._runtime.timeline import Timeline
from nkcore._sharing import borrower, counters, lender, loans, peers, server, transport
from nkcore._sharing.counters import Counter
from nkcore._sharing.peers import Patience

VERSION = 1
PASSING = transport.Shortage, peers.Unanswered, KeyboardInterrupt  # A later open may work.

Fields = dict[str, Any]

_checked_layout = functools.lru_cache(maxsize=1024)(Layout.checked)


def export(obj: ArrayBase | Event) -> Fields:
    """Capture the order that is pending now, and lend the memory until the handle is opened."""
    modes.refuse_in_capture("sending an array or event")
    if blockers.listed:
        for timeline in _pending(obj):
            if isinstance(timeline, StreamState):
                blockers.admit(timeline, may_wait=not process.lock._is_owned())
    with process.lock:
        allocation, points = None, [*_needs(obj).items()]
        if isinstance(obj, Event):
            peer_work: Any = point_of(obj).peer_work
            fields: Fields = {"version": VERSION, "type": "event", "device": obj.device.uuid}
        else:
            allocation = (view := view_of(obj)).allocation()
            fields = _describe(view, allocation, isinstance(obj, Buffer))
            peer_work, allocation = allocation.peer_work, allocation if view.layout.size else None
        ours = lender.current or server.start()
        if allocation is not None:
            fields["memory"] = allocation.shared_as or ours.identify(allocation)
        for blocker in peer_work:
            points.append((blocker.timeline, blocker.position))
        order, pages = [], []
        for timeline, position in points:
            if type(timeline) is StreamState:
                if signal := ours.signal(timeline, position, fields["type"] == "event"):
                    order.append((ours.address, *signal))
            elif type(timeline) is Counter:
                if not timeline.is_done(position):
                    order.append((timeline.origin, timeline.slot, position))
                    pages += [timeline.page] if timeline.page else []
                elif position > timeline.done:
                    fields["lost"] = True
        # With nothing to fetch, the receiver does not need us, and we need not wait for it at exit.
        fields["ticket"] = ours.issue_ticket(allocation, pages) if allocation or order else None
    fields["sender"], fields["order"] = ours.address, order
    return fields


def finish_own_work(obj: ArrayBase | Event) -> None:
    """Wait for what is pending in this process, unless that waits for somebody else to act."""
    for timeline, position in _pending(obj).items():
        with process.lock:
            is_blocked = blockers.is_blocked(timeline, position)
        if isinstance(timeline, StreamState) and not is_blocked:
            timeline.synchronize(position, Deadline())


def _pending(obj: ArrayBase | Event) -> dict[Timeline, int]:
    with process.lock:
        return _needs(obj)


def _needs(obj: ArrayBase | Event) -> dict[Timeline, int]:
    """Reads too, even of a read-only view: the receiver may be its owner, about to refill it."""
    if isinstance(obj, Event):
        return dict([point_of(obj)[:2]])
    return submit.unfinished(view_of(obj), write=True)


def _describe(view: View, allocation: Allocation, is_buffer: bool) -> Fields:
    layout = view.layout
    dtype = layout.dtype.char if layout.dtype.isbuiltin == 1 else layout.dtype  # Quicker to pickle.
    return {
        "version": VERSION,
        "type": "buffer" if is_buffer else "array",
        "device": allocation.context.backend.uuid,
        "kind": allocation.kind,
        "layout": (dtype, layout.shape, layout.strides),
        "offset": view.ptr - allocation.ptr,
        "readonly": view.readonly,
    }


def open_handle(
    handle: Any, patience: Patience | None = None, may_retry: bool = False
) -> ArrayBase | Event:
    """The ticket is used up even if this fails; with `may_retry`, not after a `PASSING` error."""
    process.check_not_forked()
    try:
        try:
            return _open(handle, patience)
        except OSError:
            with transport.explained("open shared memory"):
                raise
    except PASSING:
        if not may_retry:
            withdraw(handle)
        raise
    except (KeyError, TypeError, ValueError, IndexError) as error:
        withdraw(handle)
        raise PeerError(f"this handle is malformed: {error!r}") from None
    except BaseException:
        withdraw(handle)
        raise


def is_unopened(handle: Fields) -> bool:
    """For a handle that this process made."""
    ticket, ours = handle["ticket"], lender.current
    return ticket is not None and ours is not None and ours.table.is_unused(ticket)


def withdraw(handle: Any) -> None:
    """Let the memory go, as far as this handle kept it."""
    if not isinstance(handle, dict):
        return
    sender, ticket = handle.get("sender"), handle.get("ticket", 0)
    if isinstance(sender, str) and loans.is_ticket(ticket):
        if (ours := lender.current) is not None and sender == ours.address:
            ours.table.cancel(ticket)
        else:
            peers.cancel(sender, ticket)


def _open(handle: Fields, patience: Patience | None) -> ArrayBase | Event:
    if (version := handle["version"]) != VERSION:
        raise PeerError(
            f"this handle has format {version!r}, not {VERSION}; run one nkcore release on both "
            "sides"
        )
    context = _context_of(handle["device"])
    identity, ticket = handle.get("memory"), handle["ticket"]
    sender, origins = None, {}
    if ticket is not None:
        if not loans.is_ticket(ticket):
            raise ValueError(f"{ticket!r} is not a ticket")
        sender = origins[handle["sender"]] = _peer(handle["sender"], None, patience)
    for address, _, _ in handle["order"]:
        if address not in origins:
            origins[address] = _peer(address, sender, patience)
    ref = None
    if identity is not None:
        with process.lock:
            ref = borrower.held(identity)
            if ref is None and sender is not None and identity[0] == sender.address:
                ref = borrower.claim(sender, ticket, identity, context)
                if ref is not None:
                    ticket = None  # It has become the lease.
        if ref is None:
            if (owner := _peer(identity[0], sender, patience)) is None:
                raise PeerError(lender.STALE)
            ref = borrower.fetch(owner, sender, identity, context, patience)

    opened: ArrayBase | Event
    with process.lock:
        points: list[tuple[Timeline, int]] = []
        peer_work: list[Blocker] = []
        for address, slot, value in handle["order"]:
            points.append(_point(origins[address], slot, value))
        if "lost" in handle:
            points.append((Counter("", 0, None), 1))
        for timeline, at in points:
            if type(timeline) is Counter and not timeline.is_reached(at):
                peer_work.append(timeline.blocker(context, at))
        if handle["type"] == "event":
            # The first point is the event's own, if it is pending; the rest lie before it.
            timeline, position = points[0] if points else (context.default_stream, 0)
            opened = Event(context, Point(timeline, position, peer_work))
        else:
            opened = _as_view(handle, context, ref, points, peer_work)
    if sender is None:
        withdraw(handle)
    elif ticket is not None:
        sender.give_back(ticket)
    return opened


@functools.cache
def _context_of(uuid: object) -> Context:
    return context_of(by_uuid(str(uuid)))


def _peer(address: str, sender: peers.Peer | None, patience: Patience | None) -> peers.Peer | None:
    """The process at an address, with its page mapped if that can be had; `None` for this one."""
    if (ours := lender.current) is not None and address == ours.address:
        return None
    found = peers.peer(address)
    if found.page is None:
        found.map_page(sender, patience)
    return found


def _point(origin: peers.Peer | None, slot: int, value: int) -> tuple[Timeline, int]:
    is_whole = type(slot) is type(value) is int
    if not (is_whole and 0 < slot < counters.WORDS and 0 < value < counters.BROKEN):
        raise ValueError(f"counter {slot!r} cannot reach {value!r}")
    if origin is not None:
        return origin.counter(slot), value
    stream = server.start().streams[slot]
    return stream, min(value, stream.position)


def _as_view(
    handle: Fields,
    context: Context,
    ref: AllocationRef | None,
    points: list[tuple[Timeline, int]],
    peer_work: list[Blocker],
) -> ArrayBase:
    layout = _checked_layout(*handle["layout"])
    ref = ref or AllocationRef(Allocation(context, handle["kind"], 0, 0))
    allocation, offset = ref.allocation, handle["offset"]
    if type(offset) is not int or handle["type"] not in ("array", "buffer"):
        raise TypeError(f"a {handle['type']!r} at offset {offset!r}")
    if layout.size and not -layout.low <= offset <= allocation.nbytes - layout.high:
        raise ValueError(f"its layout reaches outside its {allocation.nbytes} bytes")
    if handle["type"] == "buffer" and (layout.low or layout.high != layout.nbytes):
        raise ValueError("a buffer is one run of bytes")
    view = View(ref, allocation.ptr + offset, layout, bool(handle["readonly"]))
    if layout.size:
        allocation.was_received = True
        for timeline, position in points:
            if position > timeline.done:
                allocation.open_history().note(*view.span(), timeline, position, write=True)
        if allocation.peer_work:  # Or an array that is received again and again would collect them.
            allocation.forget_settled()
        if peer_work:
            allocation.add_peer_work(peer_work)
    return buffer_over(view, view.ptr, layout.nbytes) if handle["type"] == "buffer" else Array(view)
