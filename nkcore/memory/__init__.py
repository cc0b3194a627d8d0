"""Adaptors that go round any memory resource, and round each other."""

from nkcore._memory.report import MemoryReport
from nkcore.memory._adaptors import Failing, Limited, Tracked
from nkcore.memory._guarded import Guarded, OverrunError

__all__ = ["Failing", "Guarded", "Limited", "MemoryReport", "OverrunError", "Tracked"]
