"""The types of a kernel's arguments, described without Numba so that a warm start needs none."""

from __future__ import annotations

import struct
import typing
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from nkcore._backends import COMMAND_HEAD
from nkcore._base import DType, is_ml_float

MAX_PARAMETER_BYTES = 4096

_FORMATS = {
    **{f"i{size}": code for size, code in zip((1, 2, 4, 8), "bhiq", strict=True)},
    **{f"u{size}": code for size, code in zip((1, 2, 4, 8), "BHIQ", strict=True)},
    "b1": "?",
    "f2": "e",
    "f4": "f",
    "f8": "d",
    "c8": "ff",
    "c16": "dd",
    "M8": "q",
    "m8": "q",
}


@dataclass(frozen=True, slots=True)
class ArrayType:
    dtype: DType
    ndim: int
    order: str  # "C", "F" or "A"
    is_record: bool = False  # The kernel gets its only element.
    alignment: int = field(init=False)  # Equal records may differ in it, and their code does too.

    def __post_init__(self) -> None:
        object.__setattr__(self, "alignment", self.dtype.alignment)

    @property
    def format(self) -> str:
        """Numba's ABI: two null pointers, size and item size; the data; shape and strides."""
        return f"0q16x2qQ{2 * self.ndim}q"

    def __str__(self) -> str:
        if self.is_record:
            return str(self.dtype)
        axes = [":"] * self.ndim
        if axes and self.order != "A":
            axes[-1 if self.order == "C" else 0] = "::1"
        return f"{self.dtype}[{', '.join(axes)}]"


@dataclass(frozen=True, slots=True)
class ScalarType:
    dtype: DType
    is_weak: bool = False  # one of Python's numbers, under `promotion="numpy"`
    is_member: bool = False  # of an `IntEnum`

    @property
    def format(self) -> str:
        """Empty if a kernel cannot take this scalar."""
        if is_ml_float(self.dtype):
            return "B" if self.dtype.itemsize == 1 else "H"
        return _FORMATS.get(f"{self.dtype.kind}{self.dtype.itemsize}", "")

    def __str__(self) -> str:
        return str(self.dtype)


@dataclass(frozen=True, slots=True)
class TupleType:
    items: tuple[ArgType, ...]
    named: type | None = None

    @property
    def format(self) -> str:
        return "".join(item.format for item in self.items)

    def __str__(self) -> str:
        fields = "" if self.named is None else f"{self.named.__name__}{vars(self.named)['_fields']}"
        return f"{fields}({', '.join(map(str, self.items))})"


@dataclass(frozen=True, slots=True)
class NoneType:
    format = "0q8x"  # a null pointer

    def __str__(self) -> str:
        return "None"


@dataclass(frozen=True, slots=True)
class ConstType:
    """The value is compiled in, and nothing is passed. `fingerprint` covers it in a cache key."""

    value: Any = field(compare=False, repr=False)
    key: Any = field(init=False, repr=False)
    format = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "key", constant_key(self.value))

    def __str__(self) -> str:
        return _spelled(self.value)


def constant_key(value: Any) -> Any:
    """Unlike `==`, it tells 1 from 1.0 and 0.0 from -0.0, and finds a NaN again."""
    if isinstance(value, tuple):
        return type(value), *map(constant_key, value)
    if isinstance(value, (float, complex, np.generic)):
        return type(value), (number := np.asarray(value)).dtype, number.tobytes()
    return type(value), value


def _spelled(value: Any) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(_spelled, value))})"
    return value.__name__ if callable(value) and hasattr(value, "__name__") else repr(value)


ArgType: TypeAlias = ArrayType | ScalarType | TupleType | NoneType | ConstType
Signature: TypeAlias = tuple[ArgType, ...]


def leaves(kinds: Iterable[ArgType]) -> Iterator[ArgType]:
    """With each tuple's items in its place."""
    for kind in kinds:
        yield from leaves(kind.items) if isinstance(kind, TupleType) else [kind]


def has_member(signature: Signature) -> bool:
    return any(isinstance(kind, ScalarType) and kind.is_member for kind in leaves(signature))


def constants_in(signature: Signature) -> tuple[Any, ...]:
    return tuple(kind.value for kind in signature if isinstance(kind, ConstType))


def command_format(signature: Signature) -> struct.Struct:
    command = struct.Struct(COMMAND_HEAD + "".join(kind.format for kind in signature))
    size = command.size - struct.calcsize(COMMAND_HEAD)
    if size > MAX_PARAMETER_BYTES:
        raise ValueError(
            f"these arguments take {size} bytes, and a launch passes at most "
            f"{MAX_PARAMETER_BYTES}; put them in an array"
        )
    return command


def parameters_of(function: Callable[..., Any]) -> Signature:
    annotations = function.__annotations__
    return tuple(from_annotation(kind) for name, kind in annotations.items() if name != "return")


def from_annotation(annotation: Any) -> ArgType:
    if typing.get_origin(annotation) is tuple:
        return TupleType(tuple(map(from_annotation, typing.get_args(annotation))))
    if issubclass(annotation, tuple):
        fields = typing.get_type_hints(annotation).values()
        return TupleType(tuple(map(from_annotation, fields)), annotation)
    return ScalarType(np.dtype(annotation))
