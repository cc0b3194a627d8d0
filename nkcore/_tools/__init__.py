"""Timing and tracing, and copies on which a kernel can be timed."""
