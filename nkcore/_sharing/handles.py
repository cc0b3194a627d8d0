"""Arrays, buffers and events to handles and back. A handle is a plain, picklable dictionary."""

from __future__ import annotations

from typing import Any

from nkcore import _holds, _order, _runtime
from nkcore._array import Array, Buffer
from nkcore._device import Device, by_uuid
from nkcore._errors import PeerError
from nkcore._handle import Handle
from nkcore._holds import Hold
from nkcore._lane import Lane, Timeline
from nkcore._layout import Layout
from nkcore._memory.allocation import Allocation, Anchor
from nkcore._sharing import borrower, counters, transport
from nkcore._sharing import lender as lending
from nkcore._sharing.counters import Counter
from nkcore._stream import Event
from nkcore._units import as_int

VERSION = 1

Point = tuple[Timeline, int]


def export(obj: Handle | Event) -> dict[str, Any]:
    """Capture the order that is pending now, and lend the memory until the handle is opened."""
    allocation = None
    fields: dict[str, Any] = {}
    with _runtime.lock:
        if isinstance(obj, Event):
            device, needs = obj.device, {obj._open_timeline(): obj._position}
            suspects = list(obj._suspects)
        else:
            anchor = obj._open_anchor()
            device, layout = anchor.allocation.device, obj._layout
            if layout.size:
                allocation = anchor.allocation
                fields["memory"] = lending.lender().identify(allocation)
            needs = _order.unfinished(obj, not obj._readonly)
            suspects = list(anchor.allocation.suspects)
            offset = obj._ptr - anchor.allocation.ptr
            fields |= {"layout": (layout.dtype, layout.shape, layout.strides), "offset": offset}
            fields |= {"readonly": obj._readonly, "kind": anchor.allocation.kind}
    for timeline in needs:
        if _holds.holds and isinstance(timeline, Lane):
            _holds.admit(timeline)
    with _runtime.lock:
        lender = lending.lender()
        points = [*needs.items(), *((hold.timeline, hold.position) for hold in suspects)]
        order, pages = [], []
        for timeline, position in points:
            if isinstance(timeline, Lane):
                if not timeline.is_done(position):
                    signal = lender.signal(timeline, position, exact=isinstance(obj, Event))
                    order.append((lender.address, *signal))
            elif isinstance(timeline, Counter):
                if not timeline.is_done(position):
                    order.append((timeline.origin, timeline.slot, position))
                    pages += [timeline.page] if timeline.page else []
                elif position > timeline.done:
                    fields["lost"] = True
        # With nothing to fetch, the receiver does not need us, and we need not wait for it at exit.
        ticket = lender.issue_ticket(allocation, pages) if allocation or order else None
    sender = {"version": VERSION, "sender": lender.address, "ticket": ticket}
    return sender | {"device": device.uuid, "order": order} | fields


def open_handle(handle: Any) -> Handle | Event:
    _runtime.check_not_forked()
    if not isinstance(handle, dict) or handle.get("version") != VERSION:
        found = handle.get("version") if isinstance(handle, dict) else None
        raise PeerError(
            f"this handle has format {found!r}, not {VERSION}; run one nkcore release on both sides"
        )
    try:
        try:
            return _open(handle)
        finally:
            _redeem(handle["sender"], handle["ticket"])
    except PeerError:
        raise
    except OSError as error:
        raise PeerError(f"cannot open shared memory: {transport.describe(error)}") from None
    except (KeyError, TypeError, ValueError) as error:
        raise PeerError(f"this handle is malformed: {error!r}") from None


def _is_us(address: str) -> bool:
    return lending.current is not None and address == lending.current.address


def _redeem(sender: str, ticket: int | None) -> None:
    if ticket is None:
        return
    if _is_us(sender):
        with _runtime.lock:
            lending.lender().redeem(ticket)
    else:
        borrower.peer(sender).tell({"redeem": ticket})


def _open(handle: dict[str, Any]) -> Handle | Event:
    device = by_uuid(str(handle["device"]))
    identity = handle.get("memory")
    anchor = None if identity is None else borrower.held(identity)
    wanted = identity if anchor is None else None
    addresses = {address for address, _, _ in handle["order"]} | set(wanted[:1] if wanted else ())
    peers = {address: borrower.peer(address) for address in addresses if not _is_us(address)}
    if wanted is not None and (_is_us(wanted[0]) or _is_us(handle["sender"])):
        raise PeerError(lending.STALE)
    if peers and not _is_us(handle["sender"]):
        sender = borrower.peer(handle["sender"])
        anchor = borrower.fetch(sender, device, wanted, list(peers.values())) or anchor

    with _runtime.lock:
        points = [_point(peers, *entry) for entry in handle["order"]]
        if handle.get("lost"):
            points.append((Counter("", 0, None), 1))
        suspects: list[Hold] = [t.fence(device, at) for t, at in points if isinstance(t, Counter)]
        if handle["type"] == "event":
            # The first point is the event's own, if it is pending; the rest lie before it.
            timeline, position = points[0] if points else (device._default_lane, 0)
            return Event(device, timeline, position, suspects)
        return _as_view(handle, device, anchor, points, suspects)


def _point(peers: dict[str, borrower.Peer], address: str, slot: int, value: int) -> Point:
    if not 0 < as_int(slot, "a slot") < counters.WORDS or not 0 < value < counters.BROKEN:
        raise ValueError(f"counter {slot} cannot reach {value}")
    if address in peers:
        return peers[address].counter(slot), value
    lane = lending.lender().lanes[slot]
    return lane, min(value, lane.position)


def _as_view(
    handle: dict[str, Any],
    device: Device,
    anchor: Anchor | None,
    points: list[Point],
    suspects: list[Hold],
) -> Handle:
    layout = Layout.checked(*handle["layout"])
    anchor = anchor or Anchor(Allocation(device, handle["kind"], 0, 0))
    allocation, offset = anchor.allocation, as_int(handle["offset"], "the offset")
    if layout.size and not -layout.low <= offset <= allocation.nbytes - layout.high:
        raise ValueError(f"its layout reaches outside its {allocation.nbytes} bytes")
    array = Array(anchor, allocation.ptr + offset, layout, bool(handle["readonly"]))
    if layout.size:
        for timeline, position in points:
            allocation.open_history().note(*array._span(), timeline, position, write=True)
        if unsettled := [fence for fence in suspects if not fence.is_settled()]:
            _order.add_suspects(allocation, unsettled)
    return Buffer._over(array, array._ptr, layout.nbytes) if handle["type"] == "buffer" else array
