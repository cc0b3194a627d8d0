"""What the driver library says of itself, asked directly so that no CUDA package is needed."""

import ctypes
import functools
import importlib.util
import shlex
import uuid

from nkcore._base import DeviceError

_NO_GPU = (34, 100)  # CUDA_ERROR_STUB_LIBRARY, CUDA_ERROR_NO_DEVICE
_POINTER_MEMORY_TYPE, _POINTER_DEVICE_ORDINAL, _POINTER_IS_MANAGED = 2, 9, 8
_MEMORY_TYPE_HOST = 1


@functools.cache
def library() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


@functools.cache
def address_of(function: str) -> int:
    return ctypes.cast(getattr(library(), function), ctypes.c_void_p).value or 0


def version() -> tuple[int, int] | None:
    """The newest CUDA version that the driver supports. This does not start the driver."""
    driver, number = library(), ctypes.c_int()
    if driver is None or driver.cuDriverGetVersion(ctypes.byref(number)):
        return None
    return number.value // 1000, number.value % 1000 // 10


def requirements(major: int) -> list[str]:
    """Those of nkcore's extra. numba-cuda's own would replace the libraries that PyTorch pins."""
    common = "cuda-core>=1.2,<1.3", "numba-cuda>=0.30.4,<0.31"
    if major < 13:
        libraries = [f"nvidia-cuda-{name}-cu12" for name in ("cccl", "nvcc", "nvrtc", "runtime")]
        return ["cuda-bindings>=12.9.3,<13", *common, *libraries, "nvidia-nvjitlink-cu12>=12.3"]
    names = "cuda-cccl", "cuda-nvrtc", "cuda-runtime", "nvjitlink", "nvvm"
    return ["cuda-bindings>=13.0.2,<14", *common, *(f"nvidia-{name}==13.*" for name in names)]


def install_command() -> str:
    return shlex.join(["pip", "install", *requirements((version() or (13, 0))[0])])


@functools.cache
def gpu_count() -> int:
    driver, count = library(), ctypes.c_int()
    if driver is None:
        return 0
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    if status and status not in _NO_GPU:
        name = ctypes.c_char_p(b"an unknown error")
        driver.cuGetErrorName(status, ctypes.byref(name))
        raise DeviceError(
            f"the NVIDIA driver did not start: {(name.value or b'').decode()} ({status}). In a "
            "forked process, use the 'spawn' start method. Otherwise check `nvidia-smi`, or set "
            "NKCORE_DEVICE=cpu to work without the GPU."
        )
    return count.value


def gpu_uuid(index: int) -> str:
    driver, raw = library(), ctypes.create_string_buffer(16)
    if driver is None or driver.cuDeviceGetUuid_v2(raw, index):
        raise DeviceError(f"the driver does not know cuda:{index}")
    return f"GPU-{uuid.UUID(bytes=raw.raw)}"


def require_toolchain() -> None:
    for module in ("cuda", "cuda.bindings", "numba_cuda"):
        if importlib.util.find_spec(module) is None:
            raise DeviceError(
                f"there is a GPU, but the Python module {module} is missing. Run "
                f"`{install_command()}`, or set NKCORE_DEVICE=cpu to work without the GPU."
            )


def locate_pointer(ptr: int) -> tuple[int, str] | None:
    """The GPU and the kind of memory at an address, if the driver knows it."""
    driver = library()
    if driver is None or not gpu_count():
        return None
    asked = (ctypes.c_int * 3)(_POINTER_MEMORY_TYPE, _POINTER_DEVICE_ORDINAL, _POINTER_IS_MANAGED)
    memory_type, ordinal, managed = answers = [ctypes.c_int() for _ in asked]
    addresses = (ctypes.c_void_p * 3)(*map(ctypes.addressof, answers))
    status = driver.cuPointerGetAttributes(3, asked, addresses, ctypes.c_uint64(ptr))
    if status or not memory_type.value:
        return None
    if managed.value:
        return ordinal.value, "managed"
    return ordinal.value, "pinned" if memory_type.value == _MEMORY_TYPE_HOST else "device"
