"""The inspector: native code that an instrumented kernel tells of all that it does.

Numba compiles it once. It runs on one core, a thread at a time, so a run repeats exactly.
"""
