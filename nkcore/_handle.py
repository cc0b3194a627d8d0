"""What arrays and buffers have in common: lifetime, waiting, and the exchange protocols."""

from __future__ import annotations

import sys
from collections.abc import Generator
from typing import Any, Self

import numpy as np

from nkcore import _order, _runtime
from nkcore._closing import Closing
from nkcore._device import Device
from nkcore._dtypes import HostArray, is_bfloat16
from nkcore._exchange import interface, outbound
from nkcore._history import NO_USE
from nkcore._lane import Lane
from nkcore._memory import releases
from nkcore._memory.resource import MemoryResource, place
from nkcore._ops.copy import copy_operands
from nkcore._ops.device_copy import dense, temporary
from nkcore._ops.operands import Target
from nkcore._order import Export
from nkcore._view import View


class Handle(View, Closing):
    # Consumers of the two array interfaces keep this object, not its memory, so once there is an
    # `_export` it outlives `close()`.
    __slots__ = ("_export",)

    @property
    def ptr(self) -> int:
        """The address of the first element; 0 if there is none."""
        self._open_anchor()
        return self._ptr if self._layout.size else 0

    @property
    def nbytes(self) -> int:
        return self._layout.nbytes

    @property
    def device(self) -> Device:
        return self._allocation().device

    @property
    def is_done(self) -> bool:
        """Whether all the work that reads or writes these bytes has finished."""
        with _runtime.lock:
            return _order.pending(self, write=True).poll()

    def synchronize(self, timeout: float | None = None) -> None:
        """Block until all the work that reads or writes these bytes has finished.

        A timeout or Ctrl-C abandons the wait, not the work, and you may wait again.

        Raises:
            TimeoutError: The work was not done within `timeout` seconds.
            PeerError: The contents depend on a process that died first.
        """
        _order.wait(self, write=True, timeout=timeout)

    def __await__(self) -> Generator[Any, None, Self]:
        """Like `synchronize`, but suspends the task. Cancelling abandons only the wait."""
        return _order.pending(self, write=True).suspend(self)

    def record_stream(self, stream: Any) -> None:
        """Declare work already queued on `stream` that nkcore cannot see, such as through `.ptr`.

        Later work, and reuse of the memory, will wait for it. No stream waits now.
        """
        lane: Lane = Target(0 if stream is None else stream).choose({"the array": self})
        with _runtime.lock:
            _order.declare(self, lane)

    @property
    def closed(self) -> bool:
        return self._anchor is None

    def close(self) -> None:
        """Let go of the memory. Queued work, views and other libraries' arrays stay valid.

        After an export through an array interface, such as `numpy.asarray`, the memory is freed
        only when this object is, because that is all that the consumer holds.
        """
        self._anchor = None
        self._use = NO_USE
        _runtime.collect(wait=False)
        releases.run()

    def _lasting_export(self) -> Export:
        with _runtime.lock:
            self._open_anchor()
            if not hasattr(self, "_export"):
                self._export = Export(self)
            return self._export

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self.device._backend.is_host:
            raise AttributeError(f"memory on {self.device.name} has no CUDA Array Interface")
        return outbound.cuda_interface(self, self._lasting_export())

    @property
    def __array_interface__(self) -> dict[str, Any]:
        if not self._allocation().is_on_host:
            raise AttributeError(f"the host cannot reach memory on {self.device.name}")
        if is_bfloat16(self._layout.dtype):
            raise AttributeError("the array interface cannot name bfloat16")  # See __array__.
        export = self._lasting_export()
        outbound.wait_for_host(self)
        described = interface.describe(self._ptr, self._layout, self._readonly)
        if not self._layout.size:  # NumPy takes a null pointer to mean "no data given".
            described["data"] = id(export), self._readonly
        return described

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        if not self._allocation().is_on_host:
            raise TypeError(
                f"NumPy cannot reach memory on {self.device.name}; call .to_numpy() for a copy"
            )
        return np.array(outbound.to_host_array(self), dtype, copy=copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return outbound.dlpack_device(self)

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        def copy_to(device: Device | None) -> View:
            memory, lane = place(device, None if device else self._like_memory(), None)
            duplicate = temporary(lane, dense(self), memory)
            copy_operands(duplicate, self, Target(None))
            return duplicate

        consumer = sys._getframe(1)
        return outbound.to_dlpack(self, stream, max_version, dl_device, copy, copy_to, consumer)

    def _like_memory(self) -> MemoryResource:
        allocation = self._allocation()
        device = allocation.device
        return device._pinned_memory if allocation.kind == "pinned" else device._memory

    def _where(self) -> str:
        anchor = self._anchor
        if anchor is None:
            return ", closed"
        kind = f", {anchor.allocation.kind}" * (anchor.allocation.kind != "device")
        return f" on {anchor.allocation.device.name}{kind}{', read-only' * self._readonly}"
