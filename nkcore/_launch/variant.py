"""A kernel compiled and loaded for one device and one set of argument types."""

import struct
from collections.abc import Callable
from dataclasses import dataclass, field

from nkcore._backends import Function
from nkcore._compiler.signature import Signature
from nkcore._device import Device


@dataclass
class Variant:
    device: Device
    signature: Signature
    command: struct.Struct
    function: Function
    max_threads: int
    written: frozenset[int]
    submit: Callable[[bytes], int]  # Use it once for each position, in place of the back end's.
    shortcuts_tried: set[tuple[type, ...]] = field(default_factory=set)
