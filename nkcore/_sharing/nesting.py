"""Dicts, lists and tuples of arrays, taken apart into the arrays and an outline, and put back."""

import pickle
import sys
from collections import OrderedDict, namedtuple
from collections.abc import Iterator, Sequence
from typing import Any

from nkcore._array.array import Array, Buffer

_DEEPEST = 100


def take_apart(nest: Any) -> tuple[bytes, list[tuple[str, Array | Buffer]]]:
    """The outline, and each array with its place, such as `['w'][0]`."""
    arrays: list[tuple[str, Array | Buffer]] = []
    outline = _outline(nest, "", 0, arrays)
    try:
        return pickle.dumps(outline), arrays
    except Exception as error:
        raise TypeError(f"the keys of a shared dict must be picklable: {error}") from None


def _outline(item: Any, place: str, depth: int, arrays: list[tuple[str, Array | Buffer]]) -> Any:
    if isinstance(item, (Array, Buffer)):
        arrays.append((place, item))
        return None
    if not isinstance(item, (dict, list, tuple)):
        raise TypeError(
            "only an nkcore Array or Buffer, or a dict, list or tuple of them, can be shared, "
            f"not {type(item).__name__}{f' (at {place})' if place else ''}; share "
            "nk.asarray(x).copy(), but note that a copy does not follow its source"
        )
    if depth == _DEEPEST:
        raise ValueError(f"this contains itself, or is nested more than {_DEEPEST} deep")
    pairs = item.items() if isinstance(item, dict) else enumerate(item)
    inner = [(key, _outline(each, f"{place}[{key!r}]", depth + 1, arrays)) for key, each in pairs]
    return _kind_of(item), inner


def _kind_of(container: Any) -> Any:
    kind = type(container)
    if isinstance(container, tuple) and hasattr(kind, "_fields"):
        return kind.__module__, kind.__name__, tuple(kind._fields)
    return next(base for base in (OrderedDict, dict, list, tuple) if isinstance(container, base))


def put_together(outline: bytes, arrays: Sequence[Any]) -> Any:
    return _filled(pickle.loads(outline), iter(arrays))


def _filled(outline: Any, arrays: Iterator[Any]) -> Any:
    if outline is None:
        return next(arrays)
    kind, pairs = outline
    items = {key: _filled(item, arrays) for key, item in pairs}
    if isinstance(kind, tuple):
        return _named_tuple(*kind)._make(items.values())
    return kind(items if issubclass(kind, dict) else items.values())


def _named_tuple(module: str, name: str, fields: tuple[str, ...]) -> Any:
    """The class may be from the other process's script or notebook, which this one cannot load."""
    ours = getattr(sys.modules.get(module), name, None)
    is_same = getattr(ours, "_fields", None) == fields
    return ours if is_same else namedtuple(name, fields, rename=True)
