"""Replaces placeholders with parameters, also in functions that are not inlined: those that are
recursive, or chosen at run time."""

import re
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from nkcore._compiler.cpu.indices import PLACEHOLDER, REGISTERS
from nkcore._compiler.reachability import closure

_PARAMETERS = {**dict.fromkeys((*REGISTERS, "dynamic"), "i32"), "report": "i64"}
_SYMBOL = r'@(?:"[^"]*"|[-\w.$]+)'
FUNCTION = re.compile(rf"^define [^@\n]*({_SYMBOL})\(.*?^}}", re.MULTILINE | re.DOTALL)
_OPENING = re.compile(rf"({_SYMBOL})\(")
_PLACEHOLDER_CALL = re.compile(rf"(?:tail )?call (i\d+) @{re.escape(PLACEHOLDER)}([\w.]+)\(\).*")
_POINTED_AT = re.compile(rf"\bptr (?:\w+ )*({_SYMBOL})(?=[\s,)}}])")
_CALL = f"{PLACEHOLDER}call"
_CALL_OF = re.compile(rf"\(ptr, \.\.\.\) @{re.escape(_CALL)}\(ptr (?:\w+ )*([^,]+), ")


def calling(module: Any) -> Any:
    """Calls its first argument with the rest. An indirect call would not get the parameters."""
    kind = ir.FunctionType(ir.IntType(32), [cgutils.voidptr_t], var_arg=True)
    return cgutils.get_or_insert_function(module, kind, _CALL)


def fill_in(source: str, root: str) -> str:
    """`root` has the parameters already, and hands them down to the functions that it calls."""
    callees = {m[1]: set(_OPENING.findall(m[0])) for m in FUNCTION.finditer(source)}
    users = [name for name in callees if any(f"@{PLACEHOLDER}" in c for c in callees[name])]
    if _CALL in source:
        users += callees.keys() & _POINTED_AT.findall(source)
    takers = closure(users, lambda name: [f for f in callees if name in callees[f]]).keys()

    def fill(function: re.Match[str]) -> str:
        prefix = "%" if function[1] == f"@{root}" else "%nkcore."  # clear of the user's names
        extra = "".join(f"{kind} {prefix}{name}, " for name, kind in _PARAMETERS.items())
        # Numba's functions all have parameters, so something follows the last comma.
        text = _OPENING.sub(
            lambda m: m[0] + extra if m[1] in takers and m[1] != f"@{root}" else m[0], function[0]
        )
        text = _CALL_OF.sub(rf"\1({extra}", text)
        return _PLACEHOLDER_CALL.sub(rf"add \1 {prefix}\2, 0", text)

    return FUNCTION.sub(fill, source)
