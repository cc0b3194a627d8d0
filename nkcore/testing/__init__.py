"""Assertions for tests of kernels, and a stand-in for NVML."""

from nkcore.testing._assertions import assert_close, assert_equal
from nkcore.testing._scripted import ScriptedSource

__all__ = ["ScriptedSource", "assert_close", "assert_equal"]
