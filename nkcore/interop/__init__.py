"""Makes CuPy and Numba allocate from nkcore."""

from nkcore.interop._use_pool import use_pool

__all__ = ["use_pool"]
