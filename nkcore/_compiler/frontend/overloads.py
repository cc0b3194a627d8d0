"""What Numba has been told about a user's plain Python function."""

import sys
from types import FunctionType
from typing import Any

from nkcore._compiler.references import is_library

_REGISTRIES = ("numba.core.typing.templates", "numba.cuda.typing.templates")


def _templates(value: Any) -> list[Any]:
    if not isinstance(value, FunctionType) or is_library(value.__module__):
        return []
    registries = [sys.modules[name].builtin_registry for name in _REGISTRIES if name in sys.modules]
    kinds = [kind for registry in registries for key, kind in registry.globals if key is value]
    return [template for kind in kinds for template in getattr(kind, "templates", ())]


def jitable_options(value: Any) -> dict[str, Any] | None:
    """The options of a function whose only overloads come from `@register_jitable`."""
    templates = _templates(value)
    makers = [getattr(getattr(t, "_overload_func", None), "__qualname__", "") for t in templates]
    if not makers or not all(maker.startswith("register_jitable.") for maker in makers):
        return None
    inline = "always" if templates[0]._inline.is_always_inline else "never"
    return {**templates[0]._jit_options, "inline": inline}


def is_for_cuda_alone(value: Any) -> bool:
    return {getattr(t, "metadata", {}).get("target") for t in _templates(value)} == {"cuda"}
