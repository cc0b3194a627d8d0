"""Host slabs: memfd files, mapped shared so that other processes can map them too."""

import contextlib
import ctypes
import errno
import functools
import itertools
import mmap
import os
import sys
from pathlib import Path

from nkcore._backends import Slab
from nkcore._base import DeviceError, cgroups
from nkcore._base.native import libc

PAGE = mmap.PAGESIZE

# Python's mmap would hold a second descriptor for every slab.
_mmap = ctypes.CFUNCTYPE(
    ctypes.c_ssize_t,
    *(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long),
    use_errno=True,
)(("mmap", libc))
_munmap = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t)(("munmap", libc))
# conda's Python is built for an old C library, and so has no os.memfd_create.
_memfd_create = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.c_uint, use_errno=True)(
    ("memfd_create", libc)
)
_CLOSE_ON_EXEC = 1
# For cgroups 2 and 1: the limit, and those statistics that the kernel cannot drop.
_LIMITS = "memory.max", "memory.limit_in_bytes"
_IN_USE = ("anon", "shmem"), ("total_rss", "total_shmem")
_REMEDIES = {errno.EMFILE: "ulimit -n", errno.EFBIG: "ulimit -f"}

_created: dict[int, tuple[int, int]] = {}  # address -> descriptor, bytes
_created_bytes = 0


@functools.cache
def _groups() -> list[Path]:
    """The tightest first."""
    return sorted(cgroups.groups("memory"), key=_limit)


def _limit(group: Path) -> int:
    for name in _LIMITS:
        with contextlib.suppress(OSError, ValueError):
            return int((group / name).read_text())
    return sys.maxsize


@functools.cache
def total_memory() -> int:
    return min(os.sysconf("SC_PHYS_PAGES") * PAGE, _limit(_groups()[0]))


def free_memory() -> int:
    """What is left once every slab of ours is touched, and other programs keep what they have."""
    slabs = list(_created.values())
    return _free_beside(sum(max(0, nbytes - _touched(fd)) for fd, nbytes in slabs))


def _free_beside(untouched: int) -> int:
    taken = max(_created_bytes, _used_in_container() + untouched)
    return min(total_memory() - taken, _available() - untouched)


def _used_in_container() -> int:
    """/proc/meminfo describes the machine, even to a process whose container has a limit."""
    if total_memory() < os.sysconf("SC_PHYS_PAGES") * PAGE:
        for group, parts in itertools.product(_groups(), _IN_USE):
            with contextlib.suppress(OSError, KeyError, ValueError):
                fields = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                return sum(int(fields[part]) for part in parts)
    return 0


def _touched(fd: int) -> int:
    try:
        return os.fstat(fd).st_blocks * 512
    except OSError:  # Another thread has just released it.
        return 0


def _available() -> int:
    try:
        fields = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
        return (int(fields["MemAvailable:"]) + int(fields.get("SwapFree:", 0))) * 1024
    except (OSError, KeyError, ValueError):
        return total_memory()


def create(kind: str, nbytes: int) -> Slab | None:
    # A memfd of any size maps without complaint, and kills the process when it is touched.
    global _created_bytes
    if nbytes > _free_beside(_created_bytes) and nbytes > free_memory():  # The first is quicker.
        return None
    fd = None
    try:
        fd = _checked(_memfd_create(b"nkcore", _CLOSE_ON_EXEC))
        os.ftruncate(fd, nbytes)
        slab = attach(kind, fd, nbytes)
    except OSError as error:
        if fd is not None:
            os.close(fd)
        if error.errno == errno.ENOMEM:
            return None
        remedy = _REMEDIES.get(error.errno or 0)
        hint = f"; raise the limit with `{remedy}`" if remedy else ""
        raise DeviceError(f"cannot create shared host memory: {error.strerror}{hint}") from None
    _created[slab.ptr] = fd, nbytes
    _created_bytes += nbytes
    return slab


def attach(kind: str, fd: int, nbytes: int) -> Slab:
    if os.fstat(fd).st_size < nbytes:
        raise OSError(errno.EINVAL, f"the shared memory is shorter than {nbytes} bytes")
    ptr = _mmap(None, nbytes, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, fd, 0)
    return Slab(kind, _checked(ptr), nbytes, fd)


def _checked(result: int) -> int:
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def release(slab: Slab) -> None:
    global _created_bytes
    _created_bytes -= _created.pop(slab.ptr, (0, 0))[1]
    _munmap(slab.ptr, slab.nbytes)
    if slab.fd is not None:
        os.close(slab.fd)
