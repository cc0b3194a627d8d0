"""What loops as people write them cost the host, beside the same loops with CuPy's RawKernel."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import cupy
import numpy as np
import torch
from loop_kernels import add_seven, raw, raw_2d, raw_seven, scale, scale_2d, scale_pair
from measure import Table, require
from numba import cuda

import nkcore as nk

N, ROWS = 1024, 64
ROUNDS, CALLS = 7, 300
ONE, TWO, SIZE = np.float32(1), np.float32(2), np.int32(N)
WORST = 1.5

# It takes the number of the call, and gives its result. A launch gives None: hence `... or y`.
Step = Callable[[int], Any]


class Loop(NamedTuple):
    name: str
    ours: Step
    peer: Step
    expected: Step
    within: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext


class Arrays(NamedTuple):
    """One library's. `y` and `out` are for results."""

    y: Any
    x: Any
    out: Any
    matrix: Any
    seven: list[Any]

    @classmethod
    def of(cls, convert: Callable[[Any], Any]) -> "Arrays":
        shapes = [N, N, (ROWS, N), (ROWS, N), *[N] * 7]
        y, x, out, matrix, *seven = (convert(np.ones(shape, "f4")) for shape in shapes)
        return cls(y, x, out, matrix, seven)


class Libraries(NamedTuple):
    """`host` has the values that the others are given before each check."""

    host: Arrays
    ours: Arrays
    cupys: Arrays
    torchs: Arrays
    numbas: Arrays


def launches(device: nk.Device, arrays: Libraries) -> Iterator[Loop]:
    host, (y, x, out, _, seven), (cy, cx, cout, _, cseven) = arrays[:3]

    def plain(i: int) -> Any:
        return raw((4,), (256,), (cy, cx, TWO, SIZE)) or cy

    def doubled(i: int) -> Any:
        return 2 * host.x

    yield Loop("same arrays", lambda i: scale[4, 256](y, x, TWO) or y, plain, doubled)
    y2, x2 = y.reshape((32, 32)), x.reshape((32, 32))
    yield Loop("2-D grid", lambda i: scale_2d[(2, 2), (16, 16)](y2, x2, TWO) or y, plain, doubled)
    yield Loop("`forall`", lambda i: scale.forall(N)(y, x, TWO) or y, plain, doubled)
    yield Loop("a default argument", lambda i: scale[4, 256](y, x) or y, plain, doubled)
    yield Loop("a tuple of arrays", lambda i: scale_pair[4, 256]((y, x), TWO) or y, plain, doubled)
    pair, cpair = (y, x), (cy, cx)
    yield Loop(
        "ping-pong",
        lambda i: scale[4, 256](pair[i & 1], pair[~i & 1], 1.0) or y,
        lambda i: raw((4,), (256,), (cpair[i & 1], cpair[~i & 1], np.float32(1.0), SIZE)) or cy,
        lambda i: host.x,
    )
    yield Loop(
        "eight arrays",
        lambda i: add_seven[4, 256](y, *seven) or y,
        lambda i: raw_seven((4,), (256,), (cy, *cseven, SIZE)) or cy,
        lambda i: 7,
    )
    yield Loop(
        "a new output each call",
        lambda i: scale[4, 256](new := nk.empty_like(x), x, TWO) or new,
        lambda i: raw((4,), (256,), (new := cupy.empty_like(cx), cx, TWO, SIZE)) or new,
        doubled,
    )
    yield Loop(
        "a row of a matrix each call",
        lambda i: scale[4, 256](row := out[i % ROWS], x, TWO) or row,
        lambda i: raw((4,), (256,), (row := cout[i % ROWS], cx, TWO, SIZE)) or row,
        doubled,
    )
    yield Loop(
        "a slice of a new length each call",
        lambda i: scale[4, 256](part := y[: 1 + i % 1021], x, TWO) or part,
        lambda i: (
            raw((4,), (256,), (part := cy[: (n := 1 + i % 1021)], cx, TWO, np.int32(n))) or part
        ),
        lambda i: 2 * host.x[: 1 + i % 1021],
    )
    streams = device.stream(), device.stream()
    cstreams = [cupy.cuda.Stream(non_blocking=True) for _ in streams]
    event = cupy.cuda.Event(disable_timing=True)

    def ordered_by_hand(i: int) -> Any:
        raw((4,), (256,), (cpair[i & 1], cpair[~i & 1], ONE, SIZE), stream=cstreams[i & 1])
        event.record(cstreams[i & 1])
        cstreams[~i & 1].wait_event(event)
        return cy

    yield Loop(
        "two streams, each waiting for the other",
        lambda i: scale[4, 256, streams[i & 1]](pair[i & 1], pair[~i & 1], ONE) or y,
        ordered_by_hand,
        lambda i: host.x,
    )
    yield Loop(
        "launch, then read one value",
        lambda i: scale[4, 256](y, x, TWO) or y[0].item(),
        lambda i: raw((4,), (256,), (cy, cx, TWO, SIZE)) or cy[0].item(),
        lambda i: 2 * host.x[0],
    )
    ny, nx = arrays.numbas[:2]
    yield Loop("Numba's device arrays", lambda i: scale[4, 256](ny, nx, TWO) or ny, plain, doubled)
    yield Loop(
        "CuPy: a new output each call",
        lambda i: scale[4, 256](new := cupy.empty_like(cx), cx, TWO) or new,
        lambda i: raw((4,), (256,), (new := cupy.empty_like(cx), cx, TWO, SIZE)) or new,
        doubled,
    )
    yield Loop(
        "CuPy: a row each call",
        lambda i: scale[4, 256](row := cout[i % ROWS], cx, TWO) or row,
        lambda i: raw((4,), (256,), (row := cout[i % ROWS], cx, TWO, SIZE)) or row,
        doubled,
    )


def tensors(device: nk.Device, arrays: Libraries) -> Iterator[Loop]:
    y, x, out, _, seven = arrays.torchs

    def by_address(y: Any, stream: Any = None) -> Any:
        return raw((4,), (256,), (y.data_ptr(), x.data_ptr(), TWO, SIZE), stream=stream) or y

    def doubled(i: int) -> Any:
        return 2 * arrays.host.x

    yield Loop(
        "PyTorch: same tensors",
        lambda i: scale[4, 256](y, x, TWO) or y,
        lambda i: by_address(y),
        doubled,
    )
    yield Loop(
        "PyTorch: a new output each call",
        lambda i: scale[4, 256](new := torch.empty_like(x), x, TWO) or new,
        lambda i: by_address(torch.empty_like(x)),
        doubled,
    )
    yield Loop(
        "PyTorch: a row each call",
        lambda i: scale[4, 256](row := out[i % ROWS], x, TWO) or row,
        lambda i: by_address(out[i % ROWS]),
        doubled,
    )
    eight = y, *seven
    yield Loop(
        "PyTorch: eight tensors",
        lambda i: add_seven[4, 256](*eight) or y,
        lambda i: raw_seven((4,), (256,), (*[t.data_ptr() for t in eight], SIZE)) or y,
        lambda i: 7,
    )
    sides = torch.cuda.Stream(), torch.cuda.Stream()
    csides = [nk.Stream.borrow(side).to_cupy() for side in sides]
    yield Loop(
        "PyTorch: a new output on a side stream",
        lambda i: scale[4, 256](new := torch.empty_like(x), x, TWO) or new,
        lambda i: by_address(torch.empty_like(x), csides[0]),
        doubled,
        lambda: torch.cuda.stream(sides[0]),
    )
    targets, switch = (y, out[0]), torch.cuda.set_stream
    yield Loop(
        "PyTorch: two streams in turn",
        lambda i: switch(sides[i & 1]) or scale[4, 256](targets[i & 1], x, TWO) or targets[i & 1],
        lambda i: switch(sides[i & 1]) or by_address(targets[i & 1], csides[i & 1]),
        doubled,
        lambda: torch.cuda.stream(sides[0]),  # Leaving it puts the default stream back.
    )
    yield Loop(
        "`to_torch` of a new array",
        lambda i: nk.empty(N, "f4").to_torch().shape[0],
        lambda i: torch.from_dlpack(cupy.empty(N, "f4")).shape[0],
        lambda i: N,
    )
    yield Loop(
        "`to_cupy` of a new array",
        lambda i: nk.empty(N, "f4").to_cupy().shape[0],
        lambda i: cupy.from_dlpack(torch.empty(N, device="cuda")).shape[0],
        lambda i: N,
    )


def views(device: nk.Device, arrays: Libraries) -> Iterator[Loop]:
    host, (y, x, out, matrix, _), (cy, cx, cout, cmatrix, _) = arrays[:3]
    for name, view in {
        "a view": lambda a: lambda i: a[i % ROWS],
        "`reshape`": lambda a: lambda i: a.reshape((1 << i % 16, -1)),
        "`view(dtype)`": lambda a: lambda i: a.view(np.int32),
        "a transposed 2-D slice of a new size": lambda a: lambda i: a[: 1 + i % 61, i % 1021 :].T,
    }.items():
        yield Loop(name, view(matrix), view(cmatrix), view(host.matrix))
    side = np.int32(32)
    yield Loop(
        "launch on reshaped arrays",
        lambda i: scale_2d[(2, 2), (16, 16)](y.reshape(32, 32), x.reshape(32, 32), TWO) or y,
        lambda i: (
            raw_2d(
                (2, 2), (16, 16), (cy.reshape(32, 32), cx.reshape(32, 32), TWO, side, side, side)
            )
            or cy
        ),
        lambda i: 2 * host.x,
    )

    def corner(i: int) -> Any:
        m, n = 2 + i % 61, 2 + i % 1021
        part = out[:m, :n]
        return scale_2d[(n // 32 + 1, m // 8 + 1), (32, 8)](part, matrix[:m, :n], TWO) or part

    def cupys_corner(i: int) -> Any:
        m, n = 2 + i % 61, 2 + i % 1021
        part = cout[:m, :n]
        values = part, cmatrix[:m, :n], TWO, np.int32(m), np.int32(n), SIZE
        return raw_2d((n // 32 + 1, m // 8 + 1), (32, 8), values) or part

    yield Loop(
        "launch on 2-D slices of a new size",
        corner,
        cupys_corner,
        lambda i: 2 * host.matrix[: 2 + i % 61, : 2 + i % 1021],
    )


def new_sizes(device: nk.Device, arrays: Libraries) -> Iterator[Loop]:
    values, source, csource = (each.matrix.reshape(-1) for each in arrays[:3])
    target, ctarget = (each.out.reshape(-1) for each in arrays[1:3])
    sizes = (1 + np.random.default_rng(0).permutation(ROWS * N)).tolist()  # None comes twice.

    def shaped(i: int) -> Any:
        new = nk.empty(n := sizes[i], "f4")
        return scale[n // 256 + 1, 256](new, source, TWO) or new

    def cupys_shaped(i: int) -> Any:
        new = cupy.empty(n := sizes[i], "f4")
        return raw((n // 256 + 1,), (256,), (new, csource, TWO, np.int32(n))) or new

    yield Loop(
        "a new shape and grid each call", shaped, cupys_shaped, lambda i: 2 * values[: sizes[i]]
    )
    yield Loop("`zeros`", lambda i: nk.zeros(N, "f4"), lambda i: cupy.zeros(N, "f4"), lambda i: 0)
    yield Loop(
        "`zeros` of a new size",
        lambda i: nk.zeros(sizes[i], "f4"),
        lambda i: cupy.zeros(sizes[i], "f4"),
        lambda i: np.zeros(sizes[i]),
    )
    yield Loop(
        "`full` of a new value",
        lambda i: nk.full(N, i + 0.5, "f4"),
        lambda i: cupy.full(N, i + 0.5, "f4"),
        lambda i: i + 0.5,
    )
    yield Loop(
        "`fill` of a new size",
        lambda i: nk.fill(part := target[: sizes[i]], 1.5) or part,
        lambda i: (part := ctarget[: sizes[i]]).fill(1.5) or part,
        lambda i: np.full(sizes[i], 1.5),
    )
    yield Loop(
        "`copy` of a new size",
        lambda i: nk.copy(part := target[: sizes[i]], source[: sizes[i]]) or part,
        lambda i: cupy.copyto(part := ctarget[: sizes[i]], csource[: sizes[i]]) or part,
        lambda i: values[: sizes[i]],
    )
    yield Loop(
        "`.copy()` of a new size",
        lambda i: source[: sizes[i]].copy(),
        lambda i: csource[: sizes[i]].copy(),
        lambda i: values[: sizes[i]],
    )


GROUPS = launches, tensors, views, new_sizes


def drain(device: nk.Device) -> None:
    device.synchronize()
    torch.cuda.synchronize()


def seconds_a_call(device: nk.Device, loop: Loop) -> list[float]:
    """The median of alternating rounds. Calls are numbered on, so that new sizes stay new."""
    samples: list[list[float]] = [[], []]
    for first in range(0, (ROUNDS + 1) * CALLS, CALLS):
        for step, found in zip((loop.ours, loop.peer), samples, strict=True):
            drain(device)
            with loop.within():
                start = time.perf_counter()
                for i in range(first, first + CALLS):
                    step(i)
                found.append((time.perf_counter() - start) / CALLS)
    return [statistics.median(found[1:]) for found in samples]


def check(device: nk.Device, loop: Loop, arrays: Libraries) -> None:
    """With new inputs, so that nothing that an earlier call left behind can pass."""
    host, rng, i = arrays.host, np.random.default_rng(), (ROUNDS + 1) * CALLS
    for whose, step in (("nkcore", loop.ours), ("CuPy", loop.peer)):
        for values in host[:4]:
            rng.random(dtype=np.float32, out=values)
        drain(device)
        for each in arrays[1:]:
            for target, values in zip(each[:4], host[:4], strict=True):
                nk.copy(target, values)
        drain(device)
        with loop.within():
            found = step(i)
        drain(device)
        expected = loop.expected(i)
        is_right = found == expected if np.isscalar(found) else nk.compare(found, expected)
        require(is_right, f"{loop.name}, with {whose}")


def each_librarys_arrays() -> Libraries:
    converters = np.asarray, nk.to_device, cupy.asarray, lambda a: torch.tensor(a, device="cuda")
    return Libraries(*map(Arrays.of, (*converters, cuda.to_device)))


def run(device: nk.Device) -> int:
    table = Table(f"Host cost of a call in a loop, on {device.model}")
    arrays = each_librarys_arrays()
    timed: list[list[float]] = []
    for group in GROUPS:
        with table.surviving(f"the rest of {group.__name__}"):
            for loop in group(device, arrays):
                with table.surviving(loop.name):
                    ours, peer = seconds_a_call(device, loop)
                    check(device, loop, arrays)
                    table.time(loop.name, ours, "CuPy", peer, 1 / WORST)
                    timed.append([ours, peer])
    if timed:
        ours, peer = map(statistics.geometric_mean, zip(*timed, strict=True))
        table.time(f"geometric mean of {len(timed)} loops", ours, "CuPy", peer, 1)
    return table.missed
