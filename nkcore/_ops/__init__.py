"""Fill, copy, compare and the latch: the host side of the built-in kernels."""
