"""A launch's arguments: their types, and the values that go to the device."""

import dataclasses
import enum
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nkcore._base import Layout, is_ml_float
from nkcore._compiler.assumptions import is_integer
from nkcore._compiler.signature import (
    ArgType,
    ArrayType,
    ConstType,
    NoneType,
    ScalarType,
    Signature,
    TupleType,
)
from nkcore._exchange.inbound import Host, Operand, find_operand
from nkcore._exchange.libraries import is_tensor
from nkcore._memory.view import View
from nkcore._ops.staging import Staging
from nkcore._runtime.stream_state import StreamState

_PYTHON_SCALARS = {kind: ScalarType(np.dtype(kind)) for kind in (bool, int, float, complex)}
_NOWHERE = 1 << 60  # A host array that a launch would copy by itself is said to lie past here.


class Arguments:
    """Arrays are numbered in the order they come, those inside tuples too."""

    def __init__(
        self,
        names: Sequence[str],
        values: Sequence[Any],
        stream: StreamState | None,
        promotion: str = "numba",
        constant_type: Callable[[int, Any], ConstType | None] = lambda position, value: None,
        hosts_apart: bool = False,
    ) -> None:
        self._has_weak = promotion == "numpy"
        self.operands: dict[str, Operand] = {}
        self.parameter_of: list[int] = []
        self.integers: list[int] = []
        self._stream = stream
        self._flat: list[Any] = []  # Scalars as they are packed; None for each array.
        self._records: set[str] = set()
        shapes = [
            constant_type(i, value) or self._read_parameter(names[i], i, value)
            for i, value in enumerate(values)
        ]
        self.staging = Staging(list(self.operands.values()), hosts_apart)
        kinds = iter(map(self._array_type, self.operands.items(), self.staging.layouts))
        self.signature: Signature = tuple(_typed(shape, kinds) for shape in shapes)

    def _read_parameter(self, name: str, parameter: int, value: Any) -> Any:
        if isinstance(value, np.void) and value.dtype.names:
            self._records.add(f"argument {name}")
            value = np.asarray(value)  # It shares the record's memory, so writes come back.
        return self._read(name, parameter, value)

    def _read(self, name: str, parameter: int, value: Any) -> Any:
        """The value's type, with `None` in place of each array's."""
        if value is None:
            return NoneType()
        if isinstance(value, enum.IntEnum):
            return dataclasses.replace(self._read_scalar(name, int(value)), is_member=True)
        if isinstance(value, tuple):
            items = (self._read(f"{name}[{i}]", parameter, item) for i, item in enumerate(value))
            return TupleType(tuple(items), type(value) if hasattr(value, "_fields") else None)
        if type(value) in _PYTHON_SCALARS or isinstance(value, np.generic):
            return self._read_scalar(name, value)
        found = find_operand(value, self._stream)
        if found is None:
            raise TypeError(
                f"argument {name} must be an array, a number or a tuple of those, not "
                f"{type(value).__name__}"
            )
        self.operands[f"argument {name}"] = found
        self.parameter_of.append(parameter)
        self._flat.append(None)
        return None

    def _read_scalar(self, name: str, value: Any) -> ScalarType:
        kind = _PYTHON_SCALARS.get(type(value)) or ScalarType(value.dtype)
        if type(value) is int and not -(1 << 63) <= value < 1 << 63:
            if not 0 <= value < 1 << 64:
                raise ValueError(f"argument {name} does not fit in 64 bits: {value}")
            kind = ScalarType(np.dtype(np.uint64))
        if not kind.format:
            raise TypeError(f"argument {name} is a {kind} scalar; pass an array of one element")
        if kind.dtype.kind == "c":
            self._flat += value.real, value.imag
        elif kind.dtype.kind in "mM" or is_ml_float(kind.dtype):
            self._flat.append(value.view(kind.format))
        else:
            self._flat.append(value)
        if is_integer(kind):
            self.integers.append(int(value))
        is_weak = self._has_weak and type(value) in (int, float, complex)
        return ScalarType(kind.dtype, is_weak) if is_weak else kind

    def _array_type(self, named: tuple[str, Operand], layout: Layout) -> ArrayType:
        name, found = named
        address = found.ptr if isinstance(found, View) else 0
        if layout.size and (address | layout.stride_bits) % (alignment := layout.dtype.alignment):
            raise ValueError(
                f"{name} is not aligned to the {alignment} bytes that {layout.dtype} needs, and "
                "would fault on a GPU; pass a .copy()"
            )
        order = "C" if layout.is_c_contiguous else "F" if layout.is_f_contiguous else "A"
        return ArrayType(layout.dtype, len(layout.shape), order, name in self._records)

    def device_views(self) -> list[View]:
        """All the arrays, or none if some have yet to be copied to the device."""
        views = [found for found in self.operands.values() if isinstance(found, View)]
        return views if len(views) == len(self.operands) else []

    def placed_views(self) -> list[View]:
        """Each array's address and layout as a launch would have them, but with no memory."""
        views, staging = [], self.staging
        for number, operand in enumerate(self.operands.values()):
            address = operand.array.ctypes.data if isinstance(operand, Host) else operand.ptr
            address = _NOWHERE + (number << 48) if number in staging.packed else address
            views.append(View(None, address, staging.layouts[number]))  # type: ignore[arg-type]
        return views

    def values(self, views: Sequence[View]) -> list[Any]:
        arrays = iter(views)
        values: list[Any] = []
        for value in self._flat:
            if value is None:
                view = next(arrays)
                layout, address = view.layout, view.ptr if view.layout.size else 0
                values += (
                    layout.size,
                    layout.dtype.itemsize,
                    address,
                    *layout.shape,
                    *layout.strides,
                )
            else:
                values.append(value)
        return values


def _typed(shape: Any, array_types: Any) -> ArgType:
    if isinstance(shape, TupleType):
        return TupleType(tuple(_typed(item, array_types) for item in shape.items), shape.named)
    kind: ArgType = next(array_types) if shape is None else shape
    return kind


def types_of(value: Any) -> Any:
    """All that a launcher is made for, beside the signature."""
    if isinstance(value, tuple):
        return type(value), *map(types_of, value)
    return type(value), is_tensor(value) and value.is_cuda
