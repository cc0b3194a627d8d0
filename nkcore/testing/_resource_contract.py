"""The tests that every memory resource must pass. They need pytest only to be collected."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

from nkcore._array.array import Buffer
from nkcore._array.creation import empty
from nkcore._device import MemoryResource, Pool, Stream, check_resource, context_of, device_of
from nkcore._exchange.pointer import unordered
from nkcore._memory import releases
from nkcore._memory.view import View
from nkcore._ops.compare import compare, verify_pattern
from nkcore._ops.copy import copy
from nkcore._ops.fill import fill, fill_pattern
from nkcore._ops.latch import Latch

_SIZES = (1, 3, 255, 256, 257, 4096, 100_001, (1 << 20) + 1)
_ALIGNMENT = 16  # complex128's size, and the widest load that a kernel makes
_HOLD_SECONDS = 1.0


class ResourceContract:
    """Subclass it as `TestSomething` and define `make_resource`; pytest runs the rest."""

    def make_resource(self) -> MemoryResource:
        """A fresh resource with room for 8 MiB."""
        raise NotImplementedError(f"{type(self).__name__} must define make_resource()")

    def test_it_has_the_protocols_members(self) -> None:
        check_resource(self.make_resource(), "the resource")

    def test_live_blocks_are_aligned_and_disjoint(self) -> None:
        memory = self.make_resource()
        with _blocks(memory, _stream_on(memory), _SIZES) as blocks:
            for ptr, nbytes in blocks:
                _require(type(ptr) is int and ptr > 0, f"allocate gave {ptr!r}, not an address")
                _require(ptr % _ALIGNMENT == 0, f"{ptr:#x}, for {nbytes} bytes, is not aligned")
            for (ptr, nbytes), (following, _) in itertools.pairwise(sorted(blocks)):
                _require(ptr + nbytes <= following, f"{nbytes} bytes at {ptr:#x} overlap the next")

    def test_buffers_keep_their_contents(self) -> None:
        _exercise(self.make_resource(), _SIZES, 0)

    def test_it_works_from_several_threads(self) -> None:
        from concurrent.futures import ThreadPoolExecutor

        memory = self.make_resource()
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(lambda n: _exercise(memory, _SIZES[:-1], 100 * n), range(8)))

    def test_an_impossible_size_raises_memory_error_and_spoils_nothing(self) -> None:
        memory = self.make_resource()
        try:
            answer = memory.allocate(1 << 60, _stream_on(memory))
        except MemoryError:
            _exercise(memory, _SIZES[:3], 0)
        else:
            raise AssertionError(f"allocate gave {answer!r} for 1 EiB, and no MemoryError")

    def test_freed_memory_is_not_reused_before_its_stream_gets_there(self) -> None:
        memory, nbytes = self.make_resource(), 4096
        first, second = _stream_on(memory), _stream_on(memory)
        if first is None or second is None:  # Host memory has no streams; it is freed at once.
            memory.deallocate(memory.allocate(nbytes, None), nbytes, None)
            return
        seen = empty(nbytes, "uint8", memory=Pool(first.device), stream=first)
        ptr = memory.allocate(nbytes, first)
        fill(_bytes(memory, ptr, nbytes), 1, stream=first)
        first.synchronize()
        # A resource may block until the latch times out, or make `second` wait: both are safe.
        with contextlib.closing(Latch(first, timeout=_HOLD_SECONDS)) as latch:
            copy(seen, _bytes(memory, ptr, nbytes), stream=first)
            memory.deallocate(ptr, nbytes, first)
            with _blocks(memory, second, [nbytes] * 4) as blocks:
                for block in blocks:
                    fill(_bytes(memory, *block), 2, stream=second)
                with contextlib.suppress(TimeoutError):
                    second.synchronize(_HOLD_SECONDS)
                latch.release()
                second.synchronize()
        _require(
            compare(seen, 1, stream=first),
            "another stream got the memory while work queued before deallocate still needed it",
        )


def _require(condition: object, problem: str) -> None:
    __tracebackhide__ = True
    if not condition:
        raise AssertionError(problem)


def _stream_on(memory: MemoryResource) -> Stream | None:
    return None if memory.device is None else memory.device.stream()


def _bytes(memory: MemoryResource, ptr: int, nbytes: int) -> View:
    return unordered(context_of(device_of(memory)), memory.kind, ptr, nbytes)


@contextlib.contextmanager
def _blocks(memory: MemoryResource, stream: Any, sizes: Any) -> Iterator[list[tuple[int, int]]]:
    blocks = [(memory.allocate(nbytes, stream), nbytes) for nbytes in sizes]
    yield blocks  # After a failure they leak, as the resource cannot be trusted with them.
    for ptr, nbytes in blocks:
        memory.deallocate(ptr, nbytes, stream)


def _exercise(memory: MemoryResource, sizes: tuple[int, ...], seed: int) -> None:
    """Twice, so that the second round gets what the first one freed."""
    stream = device_of(memory).stream()
    for first_seed in (seed, seed + len(sizes)):
        buffers = [Buffer(nbytes, memory=memory, stream=stream) for nbytes in sizes]
        for n, buffer in enumerate(buffers, first_seed):
            fill_pattern(buffer, n, stream=stream)
        for n, buffer in enumerate(buffers, first_seed):
            found = verify_pattern(buffer, n, stream=stream)
            _require(found, f"{buffer!r} changed while it was live: {found}")
        for buffer in buffers:
            buffer.close()
        releases.settle()
