"""What arrays and buffers have in common: lifetime, waiting, and the exchange protocols."""

from __future__ import annotations

import sys
from collections.abc import Generator
from typing import Any, Self

import numpy as np

from nkcore._base import Closing, HostArray, is_float8, is_ml_float
from nkcore._device import Device, MemoryResource, place
from nkcore._exchange import interface, outbound
from nkcore._memory import releases
from nkcore._memory.view import HasView, View
from nkcore._ops.copy import copy_operands
from nkcore._ops.device_copy import dense, temporary
from nkcore._ops.operands import StreamChoice
from nkcore._ordering import host, submit
from nkcore._ordering.exports import Export
from nkcore._runtime import process


class ArrayBase(HasView, Closing):
    # Consumers of the two array interfaces keep this object, not its memory, so once there is an
    # `_export` it outlives `close()`.
    __slots__ = ("_export",)

    def __init__(self, view: View) -> None:
        if not isinstance(view, View):
            raise TypeError("get an Array from nk.empty, nk.to_device, nk.asarray or their like")
        self._view = view

    @property
    def ptr(self) -> int:
        """The address of the first element; 0 if there is none."""
        self._view.open_ref()
        return self._view.ptr if self._view.layout.size else 0

    @property
    def nbytes(self) -> int:
        return self._view.layout.nbytes

    @property
    def device(self) -> Device:
        device: Device = self._view.allocation().context.owner
        return device

    @property
    def is_done(self) -> bool:
        """Whether all the work that reads or writes these bytes has finished."""
        with process.lock:
            return host.wait_of(self._view, write=True).poll()

    def synchronize(self, timeout: float | None = None) -> None:
        """Block until all the work that reads or writes these bytes has finished.

        A timeout or Ctrl-C abandons the wait, not the work, and you may wait again.

        Raises:
            TimeoutError: The work was not done within `timeout` seconds.
            PeerError: The contents depend on a process that died first.
        """
        host.synchronize(self._view, write=True, timeout=timeout)

    def __await__(self) -> Generator[Any, None, Self]:
        """Like `synchronize`, but suspends the task. Cancelling abandons only the wait."""
        return host.wait_of(self._view, write=True).suspend(self)

    def record_stream(self, stream: Any) -> None:
        """Declare work already queued on `stream` that nkcore cannot see, such as through `.ptr`.

        Later work, and reuse of the memory, will wait for it. No stream waits now.
        """
        state = StreamChoice(0 if stream is None else stream).choose({"the array": self._view})
        with process.lock:
            submit.declare(self._view, state)

    @property
    def closed(self) -> bool:
        return self._view.ref is None

    def close(self) -> None:
        """Let go of the memory. Queued work, views and other libraries' arrays stay valid.

        After an export through an array interface, such as `numpy.asarray`, the memory is freed
        only when this object is, because that is all that the consumer holds.
        """
        self._view.close(type(self).__name__)
        process.collect(wait=False)
        releases.run()

    def _lasting_export(self) -> Export:
        with process.lock:
            self._view.open_ref()
            if not hasattr(self, "_export"):
                self._export = Export(self._view)
            return self._export

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self._view.allocation().context.backend.is_host:
            raise AttributeError(f"memory on {self.device.name} has no CUDA Array Interface")
        if is_float8(dtype := self._view.layout.dtype):
            raise AttributeError(
                f"the CUDA Array Interface cannot name {dtype}; use DLPack, or .view('uint8')"
            )
        return outbound.cuda_interface(self._view, self._lasting_export())

    @property
    def __array_interface__(self) -> dict[str, Any]:
        if not self._view.allocation().is_on_host:
            raise AttributeError(f"the host cannot reach memory on {self.device.name}")
        if is_ml_float(dtype := self._view.layout.dtype):
            raise AttributeError(f"the array interface cannot name {dtype}")  # See __array__.
        export = self._lasting_export()
        outbound.wait_for_host(self._view)
        described = interface.describe(self._view.ptr, self._view.layout, self._view.readonly)
        if not self._view.layout.size:  # NumPy takes a null pointer to mean "no data given".
            described["data"] = id(export), self._view.readonly
        return described

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        if not self._view.allocation().is_on_host:
            raise TypeError(
                f"NumPy cannot reach memory on {self.device.name}; call .to_numpy() for a copy"
            )
        return np.array(outbound.to_host_array(self._view), dtype, copy=copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return outbound.dlpack_device(self._view)

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        def copy_to(device: Device | None) -> View:
            memory, state = place(device, None if device else self._like_memory(), None)
            duplicate = temporary(state, dense(self._view), memory)
            copy_operands(duplicate, self._view, StreamChoice(None))
            return duplicate

        caller = sys._getframe(1)
        return outbound.to_dlpack(self._view, stream, max_version, dl_device, copy, copy_to, caller)

    def _like_memory(self) -> MemoryResource:
        allocation = self._view.allocation()
        context, is_pinned = allocation.context, allocation.kind == "pinned"
        memory: MemoryResource = context.pinned_memory if is_pinned else context.memory
        return memory


def where(view: View) -> str:
    if (ref := view.ref) is None:
        return ", closed"
    kind = f", {ref.allocation.kind}" * (ref.allocation.kind != "device")
    return f" on {ref.allocation.context.name}{kind}{', read-only' * view.readonly}"
