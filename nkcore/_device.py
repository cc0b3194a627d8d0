"""Devices: how they are named and found, and the lanes that each one has."""

from __future__ import annotations

import os
import re
import weakref
from collections import deque
from typing import TYPE_CHECKING, Any

from nkcore import _faults, _holds, _modes, _runtime
from nkcore._backends import Backend, Function
from nkcore._backends.cuda import driver
from nkcore._deadline import Deadline
from nkcore._errors import DeviceError
from nkcore._history import History
from nkcore._lane import Lane, Timeline
from nkcore._pending import Pending
from nkcore._units import as_int

if TYPE_CHECKING:
    from nkcore._memory.pool import Pool
    from nkcore._memory.resource import MemoryResource
    from nkcore._stream import Stream

_NAME = re.compile(r"(cuda|cpu)(?::([0-9]{1,4}))?")
# CUDA's names for the default stream. The per-thread one (2) is ordered both ways with it.
LAST_DEFAULT_HANDLE = 2
_PRIORITY_LIMIT = 64
_SET_ASIDE = 32  # Strict ordering keeps this many dropped streams apart from new ones.

opened: dict[str, Device] = {}
_default: Device | None = None


class Device:
    """A GPU, or the CPU standing in for one. Get one from `nk.device()`."""

    def __init__(self, backend: Backend) -> None:
        from nkcore._memory.pool import Pool
        from nkcore._stream import Stream

        if not hasattr(backend, "submit"):
            raise TypeError("get a Device from nk.device(name)")
        self._backend = backend
        self._spare_events: tuple[deque[Any], deque[Any]] = deque(), deque()  # plain, timing
        self._default_lane = Lane(self, backend.default_stream, None, None)
        self._lanes: weakref.WeakValueDictionary[int, Lane] = weakref.WeakValueDictionary()
        self._own_lanes: list[Lane] = []
        self._unused_lanes: list[Lane] = []
        self._builtins: dict[str, Function] = {}
        # Other libraries' arrays can overlap in any way, so they share one history.
        self._foreign_history: History[Timeline] = History()
        self._default_stream = Stream(self._default_lane, "default")
        self._memory: MemoryResource = Pool(self)
        self._pinned_memory: MemoryResource = Pool(self, kind="pinned")
        # Our own needs stay out of the user's statistics and limits.
        self._scratch: Pool = Pool(self)
        self._staging: Pool = Pool(self, kind="pinned")

    @property
    def name(self) -> str:
        return f"{self.kind}:{self.index}"

    @property
    def kind(self) -> str:
        """`"cuda"` or `"cpu"`."""
        return self._backend.kind

    @property
    def index(self) -> int:
        return self._backend.index

    @property
    def model(self) -> str:
        return self._backend.model

    @property
    def uuid(self) -> str:
        return self._backend.uuid

    @property
    def sm_count(self) -> int:
        """Multiprocessors on a GPU; usable cores on the CPU device."""
        return self._backend.sm_count

    @property
    def default_stream(self) -> Stream:
        """CUDA's legacy default stream, which CuPy, PyTorch and Numba also start on."""
        return self._default_stream

    @property
    def memory(self) -> Any:
        """Where arrays come from unless `memory=` is given: a `Pool`, until you assign another."""
        return self._memory

    @memory.setter
    def memory(self, resource: MemoryResource) -> None:
        self._memory = self._checked_resource(resource, ("device", "managed"))

    @property
    def pinned_memory(self) -> Any:
        """The default resource for host memory that the device can reach."""
        return self._pinned_memory

    @pinned_memory.setter
    def pinned_memory(self, resource: MemoryResource) -> None:
        self._pinned_memory = self._checked_resource(resource, ("pinned",))

    def _checked_resource(self, resource: MemoryResource, kinds: tuple[str, ...]) -> MemoryResource:
        from nkcore._memory.resource import device_of

        if device_of(resource) is not self or resource.kind not in kinds:
            raise ValueError(
                f"expected {kinds[0]} memory on {self.name}, not {resource.kind} memory on "
                f"{device_of(resource).name}"
            )
        return resource

    def stream(self, priority: int = 0, name: str | None = None) -> Stream:
        """A new stream that does not synchronize with the default one.

        A lower priority runs first. The CPU device ignores it.
        """
        from nkcore._stream import Stream

        if name is not None and not isinstance(name, str):
            raise TypeError(f"a stream's name must be text, not {name!r}")
        priority = max(-_PRIORITY_LIMIT, min(as_int(priority, "priority"), _PRIORITY_LIMIT))
        self._check()
        with _runtime.lock:
            return Stream(self._take_lane(priority), name)

    def _take_lane(self, priority: int) -> Lane:
        # Streams are reused and never destroyed, so a handle that we gave out cannot dangle.
        _runtime.drain()
        self._unused_lanes = [lane for lane in self._unused_lanes if not lane.users]
        for lane in self._spare_lanes(priority):
            is_over = lane.track.is_over(lane.position)
            if lane.is_done(lane.advance()) and not _has_failure(lane):
                if is_over:
                    lane.observe(lane.position)
                self._unused_lanes.remove(lane)
                lane.forget_name()
                return lane
        lane = Lane(self, self._backend.create_stream(priority), priority, None)
        self._own_lanes.append(lane)
        self._lanes[lane.handle] = lane
        return lane

    def _spare_lanes(self, priority: int) -> list[Lane]:
        """Best first. A new stream comes after its lane's old work, which could hide a race."""
        newest = [lane for lane in reversed(self._unused_lanes) if lane.priority == priority]
        if _modes.ordering_now() is not _modes.STRICT:
            return newest
        return [lane for lane in newest if lane.track.is_over(lane.position)] + newest[_SET_ASIDE:]

    def _release_lane(self, lane: Lane) -> None:
        lane.users -= 1
        if not lane.users and lane.priority is not None and lane not in self._unused_lanes:
            self._unused_lanes.append(lane)

    def _lane_for(self, handle: int, owner: object = None) -> Lane:
        """The lane of any stream on this device. `owner` keeps another library's stream alive."""
        if handle <= LAST_DEFAULT_HANDLE:
            return self._default_lane
        with _runtime.lock:
            lane = self._lanes.get(handle)
            if lane is None:
                if handle == self._default_lane.handle:  # The CPU device's is an address.
                    return self._default_lane
                lane = self._lanes[handle] = Lane(self, handle, None, owner)
            elif lane.owner is None and lane.priority is None:
                lane.owner = owner
            return lane

    def synchronize(self, timeout: float | None = None) -> None:
        """Block until all work queued so far on nkcore's streams of this device has finished.

        A timeout or Ctrl-C abandons the wait, not the work.
        """
        deadline = Deadline(timeout)
        self._check()
        with _runtime.lock:
            # A stream that is known only by its handle may be gone once our work on it is.
            ends: list[tuple[Timeline, int]] = [
                (lane, lane.advance() if lane.users or lane.priority is not None else lane.position)
                for lane in (self._default_lane, *self._lanes.values())
            ]
        try:
            Pending(dict(ends), ()).block(deadline)
        finally:
            _runtime.collect()

    def _take_event(self, timing: bool) -> Any:
        """The caller holds the lock, and puts it back among the spares."""
        spares = self._spare_events[timing]
        return spares.pop() if spares else self._backend.create_event(timing)

    def _check(self) -> None:
        if self._backend.failure is not None:
            raise DeviceError(self._backend.failure)

    def __reduce__(self) -> tuple[Any, ...]:
        return by_uuid, (self.uuid,)

    def __repr__(self) -> str:
        return f"<nkcore.Device {self.name}, {self.model}>"


def _has_failure(lane: Lane) -> bool:
    """Whether a wait on this idle lane would raise, for a kernel or for a peer."""
    is_cut_off = any(not hold.is_spent() for hold in _holds.ahead_of([lane.clock]))
    return is_cut_off or _faults.lies_behind_one(lane)


def device(name: str | Device | None = None) -> Device:
    """The device called `"cuda"`, `"cuda:1"`, `"cpu"` or `"cpu:1"`.

    The default is `NKCORE_DEVICE`, else `cuda:0` if the driver reports a GPU, else `cpu:0`.

    Raises:
        DeviceError: There is no such device, or there is a GPU but no working toolchain.
    """
    global _default
    _runtime.check_not_forked()
    if isinstance(name, Device):
        return name
    if name is None:
        _default = device(
            os.environ.get("NKCORE_DEVICE") or ("cuda" if driver.gpu_count() else "cpu")
        )
        return _default
    if not isinstance(name, str):
        raise TypeError(f"a device is a Device or a name such as 'cuda:0', not {name!r}")
    if name in opened:
        return opened[name]
    match = _NAME.fullmatch(name)
    if match is None:
        raise ValueError(f"{name!r} does not name a device; use 'cuda', 'cuda:1', 'cpu' or 'cpu:1'")
    kind, index = match[1], int(match[2] or 0)
    with _runtime.lock:
        if f"{kind}:{index}" not in opened:
            _modes.read_environment()
            backend = _open_gpu(index) if kind == "cuda" else _open_cpu(index)
            opened[f"{kind}:{index}"] = Device(backend)
            _runtime.serve(backend)
        return opened[f"{kind}:{index}"]


def default_device() -> Device:
    return _default or device()


def devices() -> list[Device]:
    """Every GPU, then `cpu:0`."""
    _runtime.check_not_forked()
    return [*(device(f"cuda:{index}") for index in range(driver.gpu_count())), device("cpu")]


def by_uuid(uuid: str) -> Device:
    """Processes may number GPUs differently, so a device travels as its UUID."""
    _runtime.check_not_forked()
    for known in list(opened.values()):
        if known._backend.uuid == uuid:
            return known
    if uuid.startswith("CPU-"):
        return device(f"cpu:{uuid.removeprefix('CPU-')}")
    for index in range(driver.gpu_count()):
        if driver.gpu_uuid(index) == uuid:
            return device(f"cuda:{index}")
    raise DeviceError(f"this process cannot see {uuid}; check CUDA_VISIBLE_DEVICES")


def _open_cpu(index: int) -> Backend:
    from nkcore._backends.cpu import CpuBackend

    return CpuBackend(index)


def _open_gpu(index: int) -> Backend:
    count = driver.gpu_count()
    if index >= count:
        found = f"the driver reports {count} GPUs" if driver.library() else "no NVIDIA driver"
        raise DeviceError(f"there is no cuda:{index} ({found}); 'cpu' works on any machine")
    driver.require_toolchain()
    from nkcore._backends.cuda.backend import CudaBackend

    return CudaBackend(index)
