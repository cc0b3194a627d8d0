"""What the compiler knows about `nkcore.lang`."""

import importlib
from typing import Any

from numba import cuda, types
from numba.core import cgutils

from nkcore._compiler.references import LANG, home_of
from nkcore.kernels.lang_memory import load, store  # Numba must know them before it types.

_SOURCE = "nkcore.kernels.lang"


def source_of(value: Any) -> Any:
    """The code behind one of its names, or else `None`."""
    if not callable(value) or home_of(value) != LANG:
        return None
    return getattr(importlib.import_module(_SOURCE), value.__name__)


def access_in(call: Any, callee: Any) -> tuple[str, list[Any]] | None:
    """For a `load` or a `store` in Numba's IR, that name and the variables of its arguments."""
    function, named = getattr(callee, "typing_key", None), dict(call.kws)
    if (function is not load and function is not store) or call.vararg is not None:
        return None
    by_name = [named[name] for name in ("a", "i", "n", "values") if name in named]
    return function.__name__, [*call.args, *by_name]


def collective_in(callee: Any) -> str | None:
    """The name of a reduction or a scan, given the type of what is called."""
    function = getattr(getattr(callee, "dispatcher", None), "py_func", None)
    name = function.__name__ if function and function.__module__ == _SOURCE else ""
    return name if name.startswith(("block_", "warp_")) else None


def meet(context: Any, builder: Any, translator: Any, name: str) -> None:
    """Have the threads of a reduction or a scan wait for each other, as they would inside it."""
    kinds: tuple[Any, ...]
    values: tuple[Any, ...]
    if name.startswith("block_"):
        function, kinds, values = cuda.syncthreads, (), ()
    else:  # A vote, because a warp's call orders no memory.
        function, kinds = cuda.all_sync, (types.int32, types.boolean)
        values = cgutils.int32_t(-1), cgutils.true_bit
    callee = context.typing_context.resolve_value_type(translator.value(function))
    signature = context.typing_context.resolve_function_type(callee, kinds, {})
    context.get_function(callee, signature)(builder, values)
