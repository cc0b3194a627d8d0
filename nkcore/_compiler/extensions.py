"""What a program or another package has taught Numba, read from its registries if it is loaded."""

import sys
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, NamedTuple

from nkcore._compiler.references import cell_values, home_of, is_library

_TYPING = {
    "numba.cuda.typing.templates": "builtin_registry",
    "numba.core.typing.templates": "builtin_registry",
}
_LOWERING = {
    "numba.core.imputils": "builtin_registry",
    "numba.cuda.core.imputils": "builtin_registry",
    "numba.cuda.cudaimpl": "registry",
    "numba.cuda.mathimpl": "registry",
}
_scanned: dict[tuple[str, str], tuple[int, tuple["Extension", ...]]] = {}


class Extension(NamedTuple):
    subject: Any  # a callable, an attribute's name, or None if any code may meet it
    code: Any
    template: Any = None  # only for an `@overload` and its kin

    @property
    def name(self) -> Any:
        return getattr(self.subject, "__name__", self.subject)


def registered() -> Iterator[Extension]:
    for module, registry in _TYPING.items():
        for kind in ("functions", "attributes"):
            yield from _scan(module, registry, kind, _from_template)
    for module, registry in _LOWERING.items():
        for kind in ("functions", "getattrs", "setattrs", "casts", "constants"):
            yield from _scan(module, registry, kind, _from_lowering)


def _scan(
    module: str, registry: str, kind: str, read: Callable[[Any], Extension | None]
) -> tuple[Extension, ...]:
    """The lists are long and only grow, so each entry is read once."""
    entries = getattr(getattr(sys.modules.get(module), registry, None), kind, [])
    count, found = _scanned.get((module, kind), (0, ()))
    if new := entries[count:]:
        found += tuple(filter(None, map(read, new)))
        _scanned[module, kind] = count + len(new), found
    return found


def _from_template(template: Any) -> Extension | None:
    typer = getattr(template, "_overload_func", None)
    if typer is None or not _is_foreign(typer):
        return None
    return Extension(getattr(template, "_attr", template.key), typer, template)


def _from_lowering(entry: tuple[Any, ...]) -> Extension | None:
    code, *subject, kinds = entry
    if not _is_foreign(code) or (subject and subject[0] is code):  # The second is an intrinsic.
        return None
    if not all(is_library(kind.__module__) for kind in kinds):
        return None  # Only code that is itself foreign can make a value of such a type.
    return Extension(subject[0] if subject else None, code)


def _is_foreign(code: Any) -> bool:
    """Numba's decorators keep the function that they were given in a closure."""
    if home_of(code).startswith("nkcore."):
        return False
    inner = [value for value in cell_values(code) if isinstance(value, FunctionType)]
    homes = map(home_of, (code, *inner))
    return not all(is_library(home) or home.startswith("nkcore.") for home in homes)


def overloads_of(value: Any) -> list[Extension]:
    return [each for each in registered() if each.subject is value and each.template]


def jitable_options(value: Any) -> dict[str, Any] | None:
    """The options of a user's function whose only overloads come from `@register_jitable`."""
    if not isinstance(value, FunctionType) or is_library(home_of(value)):
        return None
    found = overloads_of(value)
    makers = [getattr(each.code, "__qualname__", "") for each in found]
    if not makers or not all(maker.startswith("register_jitable.") for maker in makers):
        return None
    inline = "always" if found[0].template._inline.is_always_inline else "never"
    return {**found[0].template._jit_options, "inline": inline}
