"""Assertions for tests of kernels, the contract of a memory resource, and a stand-in for NVML."""

from nkcore.testing._assertions import assert_close, assert_equal, assert_race_free
from nkcore.testing._resource_contract import ResourceContract
from nkcore.testing._scripted import ScriptedSource
from nkcore.testing._stream_safety import assert_stream_safe

__all__ = [
    "ResourceContract",
    "ScriptedSource",
    "assert_close",
    "assert_equal",
    "assert_race_free",
    "assert_stream_safe",
]
