"""Memory resources as users write them."""

import ctypes
import threading

_libc = ctypes.CDLL(None)
_malloc = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(("malloc", _libc))
_free = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(("free", _libc))


class Malloc:
    device, kind = None, "host"

    def __init__(self):
        self.freed = []

    def allocate(self, nbytes, stream):
        assert stream is None
        if ptr := _malloc(nbytes):
            return ptr
        raise MemoryError

    def deallocate(self, ptr, nbytes, stream):
        self.freed.append((ptr, nbytes, stream))
        _free(ptr)


class Counting:
    """It holds a plain lock while it calls upstream, so entering it twice would hang."""

    def __init__(self, upstream):
        self.upstream, self.device, self.kind = upstream, upstream.device, upstream.kind
        self.freed, self.lock = [], threading.Lock()

    def allocate(self, nbytes, stream):
        with self.lock:
            return self.upstream.allocate(nbytes, stream)

    def deallocate(self, ptr, nbytes, stream):
        with self.lock:
            self.upstream.deallocate(ptr, nbytes, stream)
            self.freed.append((ptr, nbytes, stream.handle))
