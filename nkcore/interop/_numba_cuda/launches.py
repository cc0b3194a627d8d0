"""`kernel[grid, block, stream, sharedmem]`."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba.cuda import args as hints

from nkcore._base import KernelError
from nkcore._kernel.core import Kernel, Launch
from nkcore._memory.view import HasView
from nkcore.interop._numba_cuda import placing, selection, streams
from nkcore.interop._numba_cuda.arrays import DeviceRecord, is_cuda_array, on_device
from nkcore.interop._numba_cuda.errors import invalid, raised_by_kernel, translated


class NumbaLaunch:
    """Most arguments go to nkcore as they are. Only when it refuses one are they looked at."""

    __slots__ = ("_is_debug", "_is_plain", "_kernel", "_launch", "_stream", "device")

    def __init__(
        self, kernel: Kernel, is_debug: bool, stream: Any, configure: Callable[[Any], Launch]
    ) -> None:
        self.device = selection.current()
        self._stream = streams.given_or_default(stream, self.device)
        self._kernel, self._is_debug, self._is_plain = kernel, is_debug, not is_debug
        try:
            self._launch = configure(self._stream.inner)
        except ValueError as error:
            raise invalid(error) from None

    def __call__(self, *args: Any) -> None:
        try:
            self._stream.ready()
            if self._is_plain and not placing.is_any_mapped:
                try:
                    return self._launch(*args)
                except (TypeError, ValueError):
                    if not any(map(_needs_converting, args)):
                        raise
                    self._is_plain = False
            return self._convert_and_launch(args)
        except Exception as error:
            raise self._explained(error) from None

    def _convert_and_launch(self, args: tuple[Any, ...]) -> None:
        records: list[tuple[DeviceRecord, Any]] = []
        converted = [self._convert(each, records) for each in args]
        self._launch(*converted)
        for record, value in records:
            record.copy_to_device(value, self._stream)
        # numba-cuda copies every host array back, and looks at once whether a debug kernel raised.
        if self._is_debug or any(isinstance(each, np.ndarray) for each in converted):
            self._stream.inner.synchronize()

    def _convert(self, value: Any, records: list[tuple[DeviceRecord, Any]]) -> Any:
        if not _needs_converting(value):
            return value
        if isinstance(value, tuple):
            items = [self._convert(item, records) for item in value]
            return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
        if isinstance(value, hints.ArgHint):
            inner = self._convert(value.value, records)
            is_kept = isinstance(value, hints.In) and isinstance(inner, (np.ndarray, np.void))
            return inner.copy("A") if is_kept else inner
        if isinstance(value, DeviceRecord):
            records.append((value, host := value.copy_to_host(stream=self._stream)))
            return host[()]
        return on_device(value)

    def _explained(self, error: Exception) -> Exception:
        if isinstance(error, KernelError) and self._is_debug:
            return raised_by_kernel(error, self._kernel.py_func.__globals__) or translated(error)
        return invalid(error) if type(error) is ValueError else translated(error)


def _needs_converting(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_needs_converting, value))
    if isinstance(value, (hints.ArgHint, DeviceRecord)):
        return True
    # nkcore would copy a mapped array, and takes any CUDA Array Interface for a GPU's.
    is_misread = isinstance(value, np.ndarray) or selection.current().kind != "cuda"
    return is_misread and not isinstance(value, HasView) and is_cuda_array(value)
