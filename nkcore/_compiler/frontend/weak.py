"""The types of Python's numbers under `promotion="numpy"`, which NumPy calls weak.

They exist while types are inferred, and in signatures. All else sees the plain type that holds one.
"""

import contextlib
from collections.abc import Callable
from typing import Any

from numba import types
from numba.core.datamodel import models
from numba.extending import register_model

from nkcore._compiler.frontend.patching import patched


class Weak:
    plain: Any

    def __init__(self, plain: Any) -> None:
        vars(self).update(vars(plain), name=f"Python's {plain}", plain=plain)


class _Integer(Weak, types.Integer):  # type: ignore[misc]
    pass


class _Float(Weak, types.Float):  # type: ignore[misc]
    pass


class _Complex(Weak, types.Complex):  # type: ignore[misc]
    pass


_OF = {
    **{kind: _Integer(kind) for kind in (types.int32, types.int64, types.uint64)},
    types.float64: _Float(types.float64),
    types.complex128: _Complex(types.complex128),
}


def register_models(register: Any, models: Any) -> None:
    """Each target has its own registry of models, and its own classes."""
    register(_Integer)(models.IntegerModel)
    register(_Float)(lambda manager, kind: models.FloatModel(manager, kind.plain))
    register(_Complex)(models.ComplexModel)


register_models(register_model, models)


def known_to(context: Any) -> contextlib.AbstractContextManager[None]:
    """Numba converts no named tuple, and to it one with weak items is another type."""
    casts = type(context).cast

    def cast(context: Any, builder: Any, value: Any, source: Any, target: Any) -> Any:
        if isinstance(source, types.BaseNamedTuple) and are_alike(source, target):
            source, target = (types.BaseTuple.from_types(list(each)) for each in (source, target))
        return casts(context, builder, value, source, target)

    return patched(type(context), cast=cast)


def are_alike(first: Any, second: Any) -> bool:
    """Tuples of one class and length."""
    if not all(isinstance(kind, types.BaseTuple) for kind in (first, second)):
        return False
    ours, theirs = (getattr(kind, "instance_class", None) for kind in (first, second))
    return ours is theirs and len(first) == len(second)


def is_weak(kind: Any) -> bool:
    """A bool counts, because nothing tells Python's from NumPy's."""
    return isinstance(kind, (Weak, types.IntegerLiteral, types.Boolean))


def count(kind: Any) -> int:
    return sum(map(count, kind)) if isinstance(kind, types.BaseTuple) else is_weak(kind)


def weakened(kind: Any) -> Any:
    return mapped(kind, lambda part: _OF.get(part, part))


def plain(kind: Any) -> Any:
    return mapped(kind, lambda part: part.plain if isinstance(part, Weak) else part)


def like(kind: Any, items: list[Any]) -> Any:
    """A tuple type with other items."""
    if items == list(kind):
        return kind
    if isinstance(kind, (types.StarArgTuple, types.StarArgUniTuple)):
        return types.StarArgTuple(items)
    return types.BaseTuple.from_types(items, getattr(kind, "instance_class", None))


def mapped(kind: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(kind, types.Number):
        return change(kind)
    if isinstance(kind, (types.BaseAnonymousTuple, types.BaseNamedTuple)):
        return like(kind, [mapped(item, change) for item in kind])
    if isinstance(kind, types.Pair):
        return types.Pair(mapped(kind.first_type, change), kind.second_type)
    if isinstance(kind, types.UniTupleIter):
        return types.UniTupleIter(mapped(kind.container, change))
    if isinstance(kind, types.EnumerateType):
        return types.EnumerateType(mapped(kind.source_type, change))
    if isinstance(kind, types.ZipType):
        return types.ZipType([mapped(source, change) for source in kind.source_types])
    return kind
