"""A trace as plain data, in seconds from its start, and as Perfetto's JSON."""

from collections.abc import Iterator
from typing import Any, NamedTuple


class Span(NamedTuple):
    """One operation. If it is not done, its times are only the earliest that they could be."""

    name: str
    site: str
    is_latch: bool
    queued: float
    start: float
    end: float
    is_done: bool


class Row(NamedTuple):
    device: str
    name: str
    spans: list[Span]


class StreamWait(NamedTuple):
    """`row` waited for `source_row`, which is `None` for another process.

    `source` and `target` are the operations on either side, where the trace has them.
    """

    queued: float
    row: int
    target: Span | None
    source_row: int | None
    source: Span | None


class Allocated(NamedTuple):
    time: float
    device: str
    nbytes: int
    site: str


class Recording(NamedTuple):
    rows: list[Row]
    waits: list[StreamWait]
    allocations: list[Allocated]
    memory: dict[str, list[tuple[float, int]]]  # Bytes in use in each device's pools.
    left_out: int


def source_name(timeline: Recording, wait: StreamWait) -> str:
    return "another process" if wait.source_row is None else timeline.rows[wait.source_row].name


def chrome_events(timeline: Recording) -> Iterator[dict[str, Any]]:
    """The Trace Event Format: a process for each device, and a thread for each stream."""
    devices = dict.fromkeys([*(row.device for row in timeline.rows), *timeline.memory])
    pids = {device: pid for pid, device in enumerate(devices, 1)}

    def on_row(number: int, seconds: float) -> dict[str, Any]:
        pid = pids[timeline.rows[number].device]
        return {"pid": pid, "tid": len(pids) + 1 + number, "ts": seconds * 1e6}

    for device, pid in pids.items():
        yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": device}}
    for number, row in enumerate(timeline.rows):
        yield {"ph": "M", "name": "thread_name", **on_row(number, 0), "args": {"name": row.name}}
        for span in row.spans:
            kind = "unfinished" if not span.is_done else "latch" if span.is_latch else "work"
            phase = {"ph": "X", "dur": (span.end - span.start) * 1e6}
            yield {
                **(phase if span.is_done else {"ph": "i", "s": "t"}),
                **on_row(number, span.start),
                "name": span.name,
                "cat": kind,
                "args": {"called_at": span.site, "queued_us": span.queued * 1e6},
            }
    for number, wait in enumerate(timeline.waits):
        named = {"name": "wait", "cat": "wait"}
        if wait.source_row is not None and wait.source and wait.target:
            # An arrow attaches to the slice that its time lies in.
            ends = ("s", wait.source_row, wait.source), ("f", wait.row, wait.target)
            for letter, index, span in ends:
                middle = on_row(index, (span.start + span.end) / 2)
                yield {"ph": letter, "bp": "e", "id": number, **named, **middle}
        else:
            details = {"for": source_name(timeline, wait)}
            yield {"ph": "i", "s": "t", **named, **on_row(wait.row, wait.queued), "args": details}
    for made in timeline.allocations:
        when = {"pid": pids[made.device], "ts": made.time * 1e6}
        sizes = {"nbytes": made.nbytes, "called_at": made.site}
        yield {"ph": "i", "s": "p", "name": "allocate", "cat": "memory", **when, "args": sizes}
    for device, curve in timeline.memory.items():
        for seconds, nbytes in curve:
            when = {"pid": pids[device], "ts": seconds * 1e6}
            yield {"ph": "C", "name": "memory in use", **when, "args": {"bytes": nbytes}}
