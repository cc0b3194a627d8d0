"""A kernel compiled and loaded for one device and one set of argument types."""

import struct
from dataclasses import dataclass, field

from nkcore._backends import COMMAND_HEAD, Function
from nkcore._compiler.signature import Signature
from nkcore._device import Device

MAX_PARAMETER_BYTES = 4096


def command_format(signature: Signature) -> struct.Struct:
    command = struct.Struct(COMMAND_HEAD + "".join(kind.format for kind in signature))
    size = command.size - struct.calcsize(COMMAND_HEAD)
    if size > MAX_PARAMETER_BYTES:
        raise ValueError(
            f"these arguments take {size} bytes, and a launch passes at most "
            f"{MAX_PARAMETER_BYTES}; put them in an array"
        )
    return command


@dataclass
class Variant:
    device: Device
    signature: Signature
    command: struct.Struct
    function: Function
    max_threads: int
    written: frozenset[int]
    shortcuts_tried: set[tuple[type, ...]] = field(default_factory=set)
