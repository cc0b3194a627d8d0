"""Runs an instrumented kernel on copies of its arguments, to check it or to explain it."""
