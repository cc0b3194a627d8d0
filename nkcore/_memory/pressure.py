"""What happens when memory runs short: reclaiming it, and saying who has it."""

import gc
import resource
from collections.abc import Callable, Iterator

from nkcore._backends import host_memory
from nkcore._base import Deadline, format_bytes
from nkcore._memory import allocation, holders, neighbours, releases
from nkcore._memory.heap import capacity, heaps, source_of
from nkcore._runtime import blockers, hooks, process
from nkcore._runtime.context import Context, opened
from nkcore._runtime.stream_state import StreamState
from nkcore._runtime.timeline import Timeline


def efforts(context: Context, kind: str, could_fit: Callable[[], bool]) -> Iterator[bool]:
    """Yields after each step that may have made room, cheapest first.

    Caches are left alone unless `could_fit()`, because emptying them does not lift a limit.
    """
    source = source_of(context, kind)
    releases.settle()
    yield True
    if releases.inside_resource.depth:
        return  # The caller of the outermost resource goes on, where `deallocate` can run.
    _finish_dropped(source)
    yield True
    gc.collect()
    _finish_dropped(source)
    yield True
    if could_fit():
        _trim(source)
        yield True
        if not context.backend.is_host:
            neighbours.empty_caches(context)
            yield True


def _finish_dropped(source: Context | None) -> None:
    """Wait for work on dropped memory, unless a latch or a peer could make that endless."""
    releases.settle()
    with process.lock:
        uses: list[tuple[Timeline, int]] = []
        for heap in heaps():
            if heap.source is source:
                uses += [(block.stream, block.position) for block in heap.busy()]
        for dropped in allocation.pending:
            if source_of(dropped.context, dropped.kind) is source and not dropped.lent:
                uses += dropped.last_accesses().items()
        if source is not None:  # Other libraries' arrays that only our queued work keeps alive.
            for stream in (source.default_stream, *source.streams.values()):
                uses += [(stream, entry.position) for entry in stream.kept.values()]
        uses = [use for use in uses if _will_finish(*use)]
    for timeline, position in uses:
        timeline.synchronize(position, Deadline())
    releases.settle()


def _will_finish(timeline: Timeline, position: int) -> bool:
    if not isinstance(timeline, StreamState) or position <= timeline.done:
        return position > timeline.done and timeline.can_wait(position)
    if timeline.backend.failure is not None:
        return False
    return not (blockers.is_blocked(timeline, position) or timeline.is_capturing())


def _trim(source: Context | None) -> None:
    with process.lock:
        hooks.SHORT_OF_MEMORY.run()
        process.drain()
        for heap in heaps():
            if heap.source is source:
                heap.trim()


def _reserved() -> int:
    with process.lock:
        return sum(heap.reserved for heap in heaps())


def working_gpus() -> list[Context]:
    backends = {context: context.backend for context in list(opened.values())}
    return [gpu for gpu, its in backends.items() if not its.is_host and its.failure is None]


def reclaim(*, history: bool = False) -> int:
    """Give back all the memory that can be, CuPy's and PyTorch's caches too; return the bytes.

    It collects garbage. It waits for work on dropped arrays, unless a latch or another process
    holds that up. `history=True` first drops the last traceback and IPython's stored outputs.
    """
    process.check_not_forked()
    before = _reserved()
    if history:
        holders.forget_history()
    gc.collect()
    gpus = working_gpus()
    for source in (*gpus, None):
        _finish_dropped(source)
        _trim(source)
    process.collect()
    return max(0, before - _reserved()) + sum(map(neighbours.empty_caches, gpus))


def free_memory(source: Context | None) -> int:
    free = host_memory.free_memory() if source is None else source.backend.free_memory("device")
    return max(0, free)


def explain(reason: str, context: Context, kind: str) -> str:
    """The text of an out-of-memory error: why, who holds what, and what to do."""
    if releases.inside_resource.depth:
        return reason
    source = source_of(context, kind)
    with process.lock:
        ours = sum(heap.reserved for heap in heaps() if heap.source is source)
        rivals = [a for a in allocation.of_users() if source_of(a.context, a.kind) is source]
    total, shares = capacity(source), [f"nkcore {format_bytes(ours)}"]
    for library in [] if source is None else neighbours.usage(source):
        shares.append(f"{library.name} {format_bytes(library.live + library.cached)}")
    sentences = [
        reason.rstrip("."),
        f"{format_bytes(total - free_memory(source))} of {format_bytes(total)} is in use on "
        f"{'the host' if source is None else source.name} ({', '.join(shares)})",
    ]
    if (addresses := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        sentences.append(f"`ulimit -v` limits this process to {format_bytes(addresses)} in all")
    if rivals:
        largest = max(rivals, key=lambda rival: rival.nbytes)
        made = "" if largest.site is None else f", made at {largest.site}"
        names = holders.find([largest], in_libraries=False)[largest]
        held = f", held by {' and '.join(names)}" if names else ""
        sentences.append(f"The largest block is {format_bytes(largest.nbytes)}{made}{held}")
    advice = ", or release the latch that holds dropped ones" if blockers.active() else ""
    sentences.append(f"Drop or close arrays that you no longer need{advice}")
    return ". ".join([*sentences, "See nk.memory_report()."])
