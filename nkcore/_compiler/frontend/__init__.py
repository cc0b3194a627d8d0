"""What both targets do to a kernel on its way through Numba."""
