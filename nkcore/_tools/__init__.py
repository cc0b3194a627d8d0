"""Timing and tracing."""
