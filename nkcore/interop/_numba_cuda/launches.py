"""`kernel[grid, block, stream, sharedmem]`."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numba
import numpy as np
from numba import cuda, types
from numba.cuda import args as hints

from nkcore._base import DeviceError, KernelError
from nkcore._kernel.launch import Launch
from nkcore._memory.view import HasView
from nkcore.interop._numba_cuda import placing, pointers, selection, streams
from nkcore.interop._numba_cuda.arrays import DeviceRecord, is_cuda_array, on_device
from nkcore.interop._numba_cuda.errors import invalid, raised_by_kernel, translated

Afterwards = list[Callable[[], object]]  # what is to be done when the kernel has finished


class NumbaLaunch:
    """Most arguments go to nkcore as they are. Only when it refuses one are they looked at."""

    __slots__ = ("_is_plain", "_launch", "_sizes", "_stream", "device", "dispatcher")

    def __init__(self, dispatcher: Any, first: Any, second: Any, stream: Any, shared: int) -> None:
        """The sizes are a grid and a block as tuples, or else `forall`'s two numbers."""
        self.dispatcher, self.device = dispatcher, selection.current()
        self._sizes, self._stream = (first, second, shared), streams.given_or_default(stream)
        is_debug = dispatcher.targetoptions.get("debug")
        self._is_plain = not (is_debug or dispatcher.extensions or dispatcher.pointers)
        kernel, config = dispatcher.kernel, (first, second, self._stream.inner, shared)
        try:
            self._launch: Launch = (
                kernel[config] if type(first) is tuple else kernel.forall(*config)
            )
        except ValueError as error:
            raise invalid(error) from None

    griddim = property(lambda self: self._sizes[0])
    blockdim = property(lambda self: self._sizes[1])
    sharedmem = property(lambda self: self._sizes[2])

    def __call__(self, *args: Any) -> None:
        try:
            self._stream.ready()
            if self._is_plain and not (placing.host_sees_work and _has_host_array(args)):
                try:
                    return self._launch(*args)
                except (TypeError, ValueError, DeviceError):
                    if not any(map(_needs_converting, args)):
                        raise
                    self._is_plain = False
            return self._convert_and_launch(args)
        except Exception as error:
            raise self._explained(error) from None

    def _convert_and_launch(self, args: tuple[Any, ...]) -> None:
        afterwards: Afterwards = []
        converted = [self._convert(self._extended(each, afterwards), afterwards) for each in args]
        for position, dtype in self.dispatcher.pointers.items():
            if position < len(converted):
                converted[position] = pointers.array_at(converted[position], dtype)
        self._launch(*converted)
        # numba-cuda copies every host array back, and looks at once whether a debug kernel raised.
        is_debug = self.dispatcher.targetoptions.get("debug")
        if afterwards or is_debug or _has_host_array(converted):
            self._stream.inner.synchronize()
        for finish in afterwards:
            finish()

    def _extended(self, value: Any, afterwards: Afterwards) -> Any:
        if not self.dispatcher.extensions:
            return value
        kind = (cuda.typing.typeof if hasattr(cuda, "typing") else numba).typeof(value)
        for each in reversed(self.dispatcher.extensions):
            kind, value = each.prepare_args(kind, value, stream=self._stream, retr=afterwards)
        return np.dtype(str(kind)).type(value) if isinstance(kind, types.Number) else value

    def _convert(self, value: Any, afterwards: Afterwards) -> Any:
        if not _needs_converting(value):
            return value
        if isinstance(value, tuple):
            items = [self._convert(item, afterwards) for item in value]
            return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
        if isinstance(value, hints.ArgHint):
            is_kept = isinstance(value, hints.In) and not is_cuda_array(value.value)
            inner = self._convert(value.value, afterwards)
            return inner.copy("A") if is_kept and hasattr(inner, "flags") else inner
        if isinstance(value, DeviceRecord):
            host = value.copy_to_host(stream=self._stream)
            afterwards.append(functools.partial(value.copy_to_device, host, self._stream))
            return host[()]
        return on_device(value)

    def _explained(self, error: Exception) -> Exception:
        if isinstance(error, KernelError) and self.dispatcher.targetoptions.get("debug"):
            return raised_by_kernel(error, self.dispatcher.py_func.__globals__) or translated(error)
        return invalid(error) if type(error) is ValueError else translated(error)

    def __reduce__(self) -> tuple[Any, ...]:
        first, second, shared = self._sizes
        stream = 0 if isinstance(self._stream, streams.DefaultStream) else self._stream
        return NumbaLaunch, (self.dispatcher, first, second, stream, shared)


def _has_host_array(values: Iterable[Any]) -> bool:
    for each in values:
        if isinstance(each, np.ndarray) or (isinstance(each, tuple) and _has_host_array(each)):
            return True
    return False


def _needs_converting(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_needs_converting, value))
    if isinstance(value, (hints.ArgHint, DeviceRecord)):
        return True
    # nkcore would copy a mapped array, and takes any CUDA Array Interface for a GPU's.
    is_misread = isinstance(value, np.ndarray) or selection.current().kind != "cuda"
    return is_misread and not isinstance(value, HasView) and is_cuda_array(value)
