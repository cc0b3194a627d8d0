"""What the compiler knows about `nkcore.lang`."""

import importlib
import sys
from typing import Any

from nkcore._compiler.references import LANG, home_of


def source_of(value: Any) -> Any:
    """The code behind one of its names, or else `None`."""
    if not callable(value) or home_of(value) != LANG:
        return None
    return getattr(importlib.import_module("nkcore.kernels.lang"), value.__name__)


def access_in(call: Any, callee: Any) -> tuple[str, list[Any]] | None:
    """For a `load` or a `store` in Numba's IR, that name and the variables of its arguments."""
    module, function = sys.modules.get("nkcore.kernels.lang"), getattr(callee, "typing_key", None)
    for name, last in (("load", "n"), ("store", "values")):
        if module and function is getattr(module, name) and call.vararg is None:
            named = dict(call.kws)
            return name, [*call.args, *(named[k] for k in ("a", "i", last) if k in named)]
    return None
