"""A kernel for one tuple of Numba's types, as `kernel.overloads` has it."""

from typing import Any

import numpy as np
from numba import types
from numba.np import numpy_support

from nkcore._array.creation import empty
from nkcore._base import DType, as_dtype
from nkcore._device import context_of
from nkcore._kernel.core import Kernel
from nkcore._kernel.info import KernelInfo
from nkcore.interop._numba_cuda import pointers, selection
from nkcore.interop._numba_cuda.errors import not_served, translated


class NumbaOverload:
    def __init__(
        self, kernel: Kernel, argument_types: tuple[Any, ...], addresses: Any = ()
    ) -> None:
        self._kernel, self.argument_types = kernel, argument_types
        self._passed = pointers.as_arrays(argument_types, addresses)

    def info(self) -> KernelInfo:
        """Compiles it, for the current device."""
        try:
            return self._kernel.compile(*map(_sample, self._passed))
        except Exception as error:
            raise translated(error) from None

    def _on_a_gpu(self, name: str) -> KernelInfo:
        if selection.current().kind != "cuda":
            raise not_served(f"a kernel's {name} on the CPU device")
        return self.info()

    regs_per_thread = property(lambda self: self._on_a_gpu("regs_per_thread").registers)
    shared_mem_per_block = property(lambda self: self.info().shared_bytes)
    local_mem_per_thread = property(lambda self: self._on_a_gpu("local_mem_per_thread").local_bytes)
    max_threads_per_block = property(lambda self: self.info().max_threads)

    def max_cooperative_grid_blocks(self, blockdim: Any, dynsmemsize: int = 0) -> int:
        device, threads = selection.current(), int(np.prod(blockdim))
        resident = context_of(device).backend.multiprocessor.threads
        warps = -(-threads // 32)
        each = round(self.info().occupancy(threads, dynsmemsize) * resident / (32 * warps))
        return each * device.sm_count

    def inspect_asm(self, cc: tuple[int, int]) -> str:
        return self._kernel.ptx(*map(_sample, self._passed), arch=f"sm_{cc[0]}{cc[1]}")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise not_served(f"a compiled kernel's {name}")


def _dtype(kind: Any) -> DType:
    return as_dtype("bfloat16" if "bfloat16" in str(kind) else numpy_support.as_dtype(kind))


def _sample(kind: Any) -> Any:
    """An argument of that type. Most arrays that may have any layout turn out to be in C order."""
    if isinstance(kind, types.Array):
        array = empty((2,) * kind.ndim, _dtype(kind.dtype), device=selection.current())
        return array.T if kind.layout == "F" else array
    if isinstance(kind, types.BaseTuple):
        named = getattr(kind, "instance_class", None)
        return named(*map(_sample, kind)) if named else tuple(map(_sample, kind))
    if kind == types.none:
        return None
    if isinstance(kind, (types.CPointer, types.RawPointer)):
        raise not_served(f"a kernel's parameter of type {kind}", "pass an array")
    return np.zeros((), _dtype(kind))[()]
