"""What the compiler knows about `nkcore.lang`."""

import importlib
from typing import Any

from nkcore._compiler.references import LANG, home_of
from nkcore.kernels.lang_memory import load, store  # Numba must know them before it types.


def source_of(value: Any) -> Any:
    """The code behind one of its names, or else `None`."""
    if not callable(value) or home_of(value) != LANG:
        return None
    return getattr(importlib.import_module("nkcore.kernels.lang"), value.__name__)


def access_in(call: Any, callee: Any) -> tuple[str, list[Any]] | None:
    """For a `load` or a `store` in Numba's IR, that name and the variables of its arguments."""
    function, named = getattr(callee, "typing_key", None), dict(call.kws)
    if (function is not load and function is not store) or call.vararg is not None:
        return None
    by_name = [named[name] for name in ("a", "i", "n", "values") if name in named]
    return function.__name__, [*call.args, *by_name]
