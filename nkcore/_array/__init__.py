"""The public arrays, and the calls that make them."""

from nkcore._array.array import Array, Buffer, _unpickle  # Stored pickles name these here.
