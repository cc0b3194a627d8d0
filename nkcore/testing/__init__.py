"""Assertions for tests of kernels."""

from nkcore.testing._assertions import assert_close, assert_equal

__all__ = ["assert_close", "assert_equal"]
