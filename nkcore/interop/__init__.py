"""Makes CuPy and Numba allocate from nkcore, and runs numba-cuda programs on it."""

from nkcore.interop._numba_cuda import replace_numba_cuda
from nkcore.interop._use_pool import use_pool

__all__ = ["replace_numba_cuda", "use_pool"]
