"""Arrays, buffers and events to handles and back. A handle is a plain, picklable dictionary."""

from __future__ import annotations

import functools
from typing import Any

from nkcore import _holds, _modes, _order, _runtime
from nkcore._array import Array, Buffer
from nkcore._deadline import Deadline
from nkcore._device import Device, by_uuid
from nkcore._errors import PeerError
from nkcore._handle import Handle
from nkcore._holds import Hold
from nkcore._lane import Lane, Timeline
from nkcore._layout import Layout
from nkcore._memory.allocation import Allocation, Anchor
from nkcore._sharing import borrower, counters, lender, loans, peers, server, transport
from nkcore._sharing.counters import Counter
from nkcore._sharing.peers import Patience
from nkcore._stream import Event

VERSION = 1
PASSING = transport.Shortage, peers.Unanswered, KeyboardInterrupt  # A later open may work.

Fields = dict[str, Any]
Point = tuple[Timeline, int]

_checked_layout = functools.lru_cache(maxsize=1024)(Layout.checked)


def export(obj: Handle | Event) -> Fields:
    """Capture the order that is pending now, and lend the memory until the handle is opened."""
    _modes.refuse_in_capture("sending an array or event")
    if _holds.holds:
        for timeline in _pending(obj):
            if isinstance(timeline, Lane):
                _holds.admit(timeline, may_wait=not _runtime.lock._is_owned())
    with _runtime.lock:
        allocation = None
        if isinstance(obj, Event):
            points = [(obj._open_timeline(), obj._position)]
            suspects: Any = obj._suspects
            fields: Fields = {"version": VERSION, "type": "event", "device": obj._device.uuid}
        else:
            points, allocation = [*_needs(obj).items()], obj._allocation()
            fields = _describe(obj, allocation)
            suspects, allocation = allocation.suspects, allocation if obj._layout.size else None
        ours = lender.current or server.start()
        if allocation is not None:
            fields["memory"] = allocation.shared_as or ours.identify(allocation)
        for hold in suspects:
            points.append((hold.timeline, hold.position))
        order, pages = [], []
        for timeline, position in points:
            if type(timeline) is Lane:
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


def finish_own_work(obj: Handle | Event) -> None:
    """Wait for what is pending in this process, unless that waits for somebody else to act."""
    for timeline, position in _pending(obj).items():
        with _runtime.lock:
            can_finish = isinstance(timeline, Lane) and not _holds.is_held(timeline, position)
        if can_finish:
            timeline.wait(position, Deadline())


def _pending(obj: Handle | Event) -> dict[Timeline, int]:
    with _runtime.lock:
        return {obj._open_timeline(): obj._position} if isinstance(obj, Event) else _needs(obj)


def _needs(view: Handle) -> dict[Timeline, int]:
    """Reads too, even of a read-only view: the receiver may be its owner, about to refill it."""
    return _order.unfinished(view, write=True)


def _describe(view: Handle, allocation: Allocation) -> Fields:
    layout = view._layout
    dtype = layout.dtype.char if layout.dtype.isbuiltin == 1 else layout.dtype  # Quicker to pickle.
    return {
        "version": VERSION,
        "type": "buffer" if isinstance(view, Buffer) else "array",
        "device": allocation.device._backend.uuid,
        "kind": allocation.kind,
        "layout": (dtype, layout.shape, layout.strides),
        "offset": view._ptr - allocation.ptr,
        "readonly": view._readonly,
    }


def open_handle(
    handle: Any, patience: Patience | None = None, may_retry: bool = False
) -> Handle | Event:
    """The ticket is used up even if this fails; with `may_retry`, not after a `PASSING` error."""
    _runtime.check_not_forked()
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


def _open(handle: Fields, patience: Patience | None) -> Handle | Event:
    if (version := handle["version"]) != VERSION:
        raise PeerError(
            f"this handle has format {version!r}, not {VERSION}; run one nkcore release on both "
            "sides"
        )
    device, identity, ticket = _device_of(handle["device"]), handle.get("memory"), handle["ticket"]
    sender, origins = None, {}
    if ticket is not None:
        if not loans.is_ticket(ticket):
            raise ValueError(f"{ticket!r} is not a ticket")
        sender = origins[handle["sender"]] = _peer(handle["sender"], None, patience)
    for address, _, _ in handle["order"]:
        if address not in origins:
            origins[address] = _peer(address, sender, patience)
    anchor = None
    if identity is not None:
        with _runtime.lock:
            anchor = borrower.held(identity)
            if anchor is None and sender is not None and identity[0] == sender.address:
                anchor = borrower.claim(sender, ticket, identity, device)
                if anchor is not None:
                    ticket = None  # It has become the lease.
        if anchor is None:
            if (owner := _peer(identity[0], sender, patience)) is None:
                raise PeerError(lender.STALE)
            anchor = borrower.fetch(owner, sender, identity, device, patience)

    opened: Handle | Event
    with _runtime.lock:
        points: list[Point] = []
        suspects: list[Hold] = []
        for address, slot, value in handle["order"]:
            points.append(_point(origins[address], slot, value))
        if "lost" in handle:
            points.append((Counter("", 0, None), 1))
        for timeline, at in points:
            if type(timeline) is Counter and not timeline.is_reached(at):
                suspects.append(timeline.fence(device, at))
        if handle["type"] == "event":
            # The first point is the event's own, if it is pending; the rest lie before it.
            timeline, position = points[0] if points else (device._default_lane, 0)
            opened = Event(device, timeline, position, suspects)
        else:
            opened = _as_view(handle, device, anchor, points, suspects)
    if sender is None:
        withdraw(handle)
    elif ticket is not None:
        sender.give_back(ticket)
    return opened


@functools.cache
def _device_of(uuid: object) -> Device:
    return by_uuid(str(uuid))


def _peer(address: str, sender: peers.Peer | None, patience: Patience | None) -> peers.Peer | None:
    """The process at an address, with its page mapped if that can be had; `None` for this one."""
    if (ours := lender.current) is not None and address == ours.address:
        return None
    found = peers.peer(address)
    if found.page is None:
        found.map_page(sender, patience)
    return found


def _point(origin: peers.Peer | None, slot: int, value: int) -> Point:
    is_whole = type(slot) is type(value) is int
    if not (is_whole and 0 < slot < counters.WORDS and 0 < value < counters.BROKEN):
        raise ValueError(f"counter {slot!r} cannot reach {value!r}")
    if origin is not None:
        return origin.counter(slot), value
    lane = server.start().lanes[slot]
    return lane, min(value, lane.position)


def _as_view(
    handle: Fields, device: Device, anchor: Anchor | None, points: list[Point], suspects: list[Hold]
) -> Handle:
    layout = _checked_layout(*handle["layout"])
    anchor = anchor or Anchor(Allocation(device, handle["kind"], 0, 0))
    allocation, offset = anchor.allocation, handle["offset"]
    if type(offset) is not int or handle["type"] not in ("array", "buffer"):
        raise TypeError(f"a {handle['type']!r} at offset {offset!r}")
    if layout.size and not -layout.low <= offset <= allocation.nbytes - layout.high:
        raise ValueError(f"its layout reaches outside its {allocation.nbytes} bytes")
    if handle["type"] == "buffer" and (layout.low or layout.high != layout.nbytes):
        raise ValueError("a buffer is one run of bytes")
    array = Array(anchor, allocation.ptr + offset, layout, bool(handle["readonly"]))
    if layout.size:
        allocation.was_received = True
        for timeline, position in points:
            if position > timeline.done:
                allocation.open_history().note(*array._span(), timeline, position, write=True)
        if allocation.suspects:  # Or an array that is received again and again would collect them.
            allocation.forget_settled()
        if suspects:
            _order.add_suspects(allocation, suspects)
    return Buffer._over(array, array._ptr, layout.nbytes) if handle["type"] == "buffer" else array
