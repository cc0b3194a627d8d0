"""What to change, ranked by a rough price in cycles of one multiprocessor."""

import operator
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nkcore._backends import WARP, Multiprocessor
from nkcore._compiler import CubinUsage, sites
from nkcore._compiler.inspected import ATOMIC, NOWHERE, READ, SHARED
from nkcore._inspection.counting import BANKS, SECTOR, WORD, Count, wavefronts_if_padded
from nkcore._inspection.elements import Element, element_at
from nkcore._inspection.run import Run
from nkcore._inspection.subject import Index
from nkcore._memory.callers import shown_name

# A sector and a wavefront cost one. A statement is a few instructions, four of which go at once.
_STATEMENT, _FLOAT64 = 0.5, 4.0
_LEAST_SHARE = 0.05  # of the launch's price, for a saving to be worth a sentence
_WASTEFUL = 1.5  # times the ideal
_LOW_OCCUPANCY = 0.25
_ORDINALS = "first", "second", "third", "fourth"

_Accesses = list[tuple[Count, Element | None]]  # to one array


class _Advice(NamedTuple):
    saving: float
    text: str


def price(count: Count) -> float:
    if count.space != NOWHERE:
        return count.cost
    return count.requests * (_FLOAT64 if count.site.codes else _STATEMENT)


def advise(
    run: Run, counts: list[Count], usage: CubinUsage | None, multiprocessor: Multiprocessor | None
) -> tuple[str, ...]:
    total = sum(map(price, counts))
    found = [*_on_memory(run, counts), *_on_float64(run, counts), *_on_idle_lanes(run, counts)]
    if usage is not None:
        found += _on_resources(run, usage, multiprocessor, total)
    savings: dict[str, float] = {}
    for saving, text in found:
        savings[text] = savings.get(text, 0) + saving
    ranked = sorted(savings, key=lambda text: -savings[text])
    return tuple(text for text in ranked if savings[text] > _LEAST_SHARE * total)


def _line(run: Run, count: Count) -> str:
    is_elsewhere = count.site.filename != run.subject.program.source.__code__.co_filename
    return f"line {count.site.line}" + f" of {shown_name(count.site.filename)}" * is_elsewhere


def _first_line(run: Run) -> str:
    return f"line {run.subject.program.source.__code__.co_firstlineno}"


def _on_memory(run: Run, counts: list[Count]) -> Iterator[_Advice]:
    by_array: dict[object, _Accesses] = defaultdict(list)
    for count in counts:
        if count.space != NOWHERE:
            element = element_at(run, count.space, count.offset, count.site.array)
            by_array[count.space, element and (element.array, element.layout.shape)].append(
                (count, element)
            )
    for accesses in by_array.values():
        padded = _best_shape(accesses)
        for count, element in accesses:
            if count.cost < _WASTEFUL * count.ideal:
                continue
            pieces = _pieces(element, count, accesses)
            if pieces == 2:  # A complex number or a random state, which has no better layout.
                continue
            each, ideal = (f"{n / count.requests:.3g}" for n in (count.cost, count.ideal))
            verb = (
                "reads" if count.kind == READ else "updates" if count.kind >= ATOMIC else "writes"
            )
            if count.space == SHARED:
                what = f"{verb} shared memory in {each} wavefronts a request where {ideal} would do"
                why = _why_banks_conflict(element, count, pieces, padded)
            else:
                what = f"{verb} {each} sectors a request where {ideal} would do"
                why = _why_uncoalesced(element, count, pieces, run.subject.block)
            if why:
                yield _Advice(count.cost - count.ideal, f"{_line(run, count)} {what}: {why}.")


def _pieces(element: Element | None, count: Count, accesses: _Accesses) -> int:
    """In how many each thread moves the whole of its element, or zero if it does not."""
    if element is None or abs(count.step or 0) != element.layout.dtype.itemsize:
        return 0
    alike = count.kind, count.size, count.step
    places = {e.byte for c, e in accesses if e and (c.kind, c.size, c.step) == alike}
    return len(places) * (len(places) * count.size == element.layout.dtype.itemsize)


def _best_shape(accesses: _Accesses) -> tuple[int, ...] | None:
    """The padding of a shared array that all its accesses together would gain most by."""
    (first, element), counts = accesses[0], [count for count, _ in accesses]
    if first.space != SHARED or element is None or len(element.position) < 2:
        return None
    if all(count.cost < _WASTEFUL * count.ideal for count in counts):
        return None
    (*outer, last), itemsize = element.layout.shape, element.layout.dtype.itemsize
    within = sum(map(operator.mul, element.position, element.layout.strides)) + element.byte
    rows = first.offset - within, last * itemsize
    costs = {
        extra: sum(wavefronts_if_padded(count, *rows, extra * itemsize) for count in counts)
        for extra in (words * max(WORD // itemsize, 1) for words in (0, 1, 2, 4, 8))
    }
    best = min(costs, key=costs.__getitem__)
    return (*outer, last + best) if costs[best] < (1 - _LEAST_SHARE) * costs[0] else None


def _axis_of(element: Element, step: int) -> int | None:
    axes = zip(element.layout.shape, element.layout.strides, strict=True)
    return next(
        (a for a, (n, stride) in enumerate(axes) if n > 1 and abs(stride) == abs(step)), None
    )


def _ordinal(axis: int, element: Element) -> str:
    is_last = axis == len(element.position) - 1
    return "last" if is_last else _ORDINALS[axis] if axis < len(_ORDINALS) else f"{axis + 1}th"


def _why_in_pieces(element: Element, count: Count, pieces: int) -> str:
    name, remedy = element.array, "Keep each field in an array of its own"
    if not pieces:
        return f"it uses one part of each element of {name}. {remedy}"
    if count.size == 1:
        return f"it moves each record of {name} a byte at a time. {remedy}"
    return f"it moves each element of {name} in {pieces} pieces. {remedy}"


def _why_uncoalesced(element: Element | None, count: Count, pieces: int, block: Index) -> str:
    if count.cost <= count.size * count.requests:  # A warp in a row takes that many,
        return ""
    step = abs(count.step or 0)
    if step == count.size and count.cost <= (count.size + 1) * count.requests:  # or one more.
        return ""
    has_rows = element is not None and len(element.position) > 1
    if element is None or not step or (step <= count.size and not (has_rows and block[0] < WARP)):
        return (
            f"neighbouring threads are scattered over {element.array if element else 'memory'}. "
            "Sort or group the indices, or give each warp one run of elements"
        )
    name, layout = element.array, element.layout
    itemsize, axis = layout.dtype.itemsize, _axis_of(element, step)
    if step <= count.size:
        return (
            f"each warp lies in several rows of {name}. Make the block at least {WARP} threads "
            "wide along x, or go through a shared tile"
        )
    if step == itemsize:
        return _why_in_pieces(element, count, pieces)
    if axis is None:
        return (
            f"neighbouring threads are {_distance(step, itemsize)} apart in {name}. Give "
            "neighbouring threads neighbouring elements, as a grid-stride loop does"
        )
    densest = min(
        range(len(layout.shape)), key=lambda a: (layout.shape[a] < 2, abs(layout.strides[a]))
    )
    if axis == densest:
        return f"{name} is a view with gaps between its elements. Pass a contiguous .copy()"
    differ = f"neighbouring threads differ in the {_ordinal(axis, element)} index of {name}"
    if layout.shape[densest] * itemsize < SECTOR:
        return f"{differ}, whose rows are too short for a warp. Store it transposed"
    return (
        f"{differ}. Let threadIdx.x run along the {_ordinal(densest, element)}, or go through a "
        "shared tile"
    )


def _distance(step: int, itemsize: int) -> str:
    return f"{step} bytes" if step % itemsize else f"{step // itemsize} elements"


def _why_banks_conflict(
    element: Element | None, count: Count, pieces: int, padded: tuple[int, ...] | None
) -> str:
    step, pad = abs(count.step or 0), f"Pad it to the shape {padded}"
    if element is None or step <= count.size:
        if padded and element:
            return f"threads meet in the same of the {BANKS} banks of {element.array}. {pad}"
        # Rows that were padded for another access, or a histogram's chance meetings.
        if count.cost <= (2 if step else 4 * (count.kind >= ATOMIC)) * count.ideal:
            return ""
        return (
            f"threads meet in the same of the {BANKS} banks. Give neighbouring threads "
            "neighbouring words"
        )
    name, itemsize = element.array, element.layout.dtype.itemsize
    if step == itemsize:
        return _why_in_pieces(element, count, pieces)
    if (axis := _axis_of(element, step)) is None:
        apart = f"are {_distance(step, itemsize)} apart in"
    else:
        apart = f"differ in the {_ordinal(axis, element)} index of"
    other = "Give neighbouring threads neighbouring elements, or make that distance odd"
    remedy = pad if padded else other
    return f"neighbouring threads {apart} {name}, and so share banks. {remedy}"


def _has_doubles(dtype: np.dtype) -> bool:
    return dtype.base.char in "dD" or any(
        _has_doubles(f[0]) for f in (dtype.base.fields or {}).values()
    )


def _on_float64(run: Run, counts: list[Count]) -> Iterator[_Advice]:
    doubles = [count for count in counts if count.space == NOWHERE and count.site.codes]
    is_meant = any(_has_doubles(argument.layout.dtype) for argument in run.subject.arguments)
    is_meant |= any(site.kind == sites.ARRAY and site.codes for site in run.sites)
    if doubles and not is_meant:
        lines = dict.fromkeys(_line(run, c) for c in sorted(doubles, key=lambda c: -c.requests))
        first, *others = lines
        also = f", as {'does' if len(others) == 1 else 'do'} {', '.join(others)}" * bool(others)
        remedy = 'Use promotion="numpy", or write constants as np.float32(0.5)'
        if run.subject.program.promotion == "numpy":
            remedy = "Convert integers and float64 numbers first, as in np.float32(i) / n"
        yield _Advice(
            sum(count.requests for count in doubles) * (_FLOAT64 - _STATEMENT),
            f"{first} computes in float64{also}, though no array is one. {remedy}.",
        )


def _on_idle_lanes(run: Run, counts: list[Count]) -> Iterator[_Advice]:
    threads, statements = run.subject.threads, [c for c in counts if c.space == NOWHERE]
    warps = -(-threads // WARP)
    filled, total = threads / (warps * WARP), sum(map(price, counts))
    if filled < 1:
        yield _Advice(
            (1 - filled) * total * (filled <= 0.8),
            f"{_first_line(run)} is launched with blocks of {threads} thread{'s' * (threads > 1)}, "
            f"which leave {1 - filled:.0%} of the lanes idle. Use a multiple of {WARP}.",
        )
    # A warp's first lane often has one last thing to do, and a reduction ends with few.
    often = 8 * warps * run.subject.blocks
    idle = [c for c in statements if c.lanes <= 0.5 * filled * WARP * c.requests]
    # Fewer, fuller warps would also make fewer requests to shared memory. A lone lane leads.
    sparse = {c.site[1:3] for c in idle if warps > 1 and 2 <= c.lanes / c.requests <= WARP / 4}
    requests = [c for c in counts if c.space == SHARED and c.site[1:3] in sparse]
    wasted = {
        id(c): (c.ideal or price(c)) * (1 - c.lanes / (filled * WARP * c.requests))
        for c in idle + requests
    }
    if idle and (sum(c.requests for c in idle) > often or sum(wasted.values()) > 0.2 * total):
        worst = max(idle, key=lambda count: wasted[id(count)])
        yield _Advice(
            sum(wasted.values()),
            f"{_line(run, worst)} runs with {worst.lanes / (WARP * worst.requests):.0%} of a "
            "warp's lanes. Give the threads of a warp the same branch and the same amount of work.",
        )


def _on_resources(
    run: Run, usage: CubinUsage, multiprocessor: Multiprocessor | None, total: float
) -> Iterator[_Advice]:
    subject = run.subject
    if usage.spilled_bytes:
        warps = subject.blocks * -(-subject.threads // WARP)
        yield _Advice(
            max(2 * usage.spilled_bytes * warps, 2 * _LEAST_SHARE * total),
            f"{_first_line(run)} spills {usage.spilled_bytes} bytes a thread from its "
            f"{usage.registers} registers. Raise max_registers, lower launch_bounds, or keep "
            "fewer values at once.",
        )
    used = subject.threads, usage.registers, usage.shared_bytes + subject.dynamic_bytes
    if multiprocessor is None or (occupancy := multiprocessor.occupancy(*used)) >= _LOW_OCCUPANCY:
        return
    allowed = multiprocessor.blocks_allowed(*used)
    remedy = {
        "threads": "Use larger blocks",
        "registers": "Set max_registers, or use smaller blocks",
        "shared memory": "Use less of it, or more threads in a block",
    }[scarce := min(allowed, key=allowed.__getitem__)]
    yield _Advice(
        total * (1 - occupancy / _LOW_OCCUPANCY) / 2,
        f"{_first_line(run)} fills {occupancy:.0%} of a multiprocessor's warps, for want of "
        f"{scarce}. {remedy}.",
    )
