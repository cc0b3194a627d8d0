"""Replaces placeholders with parameters, in recursive functions too, which are not inlined."""

import re

from nkcore._compiler.cpu.flow import closure
from nkcore._compiler.cpu.indices import PLACEHOLDER, REGISTERS

_PARAMETERS = {**dict.fromkeys((*REGISTERS, "dynamic"), "i32"), "report": "i64"}
_SYMBOL = r'@(?:"[^"]*"|[-\w.$]+)'
FUNCTION = re.compile(rf"^define [^@\n]*({_SYMBOL})\(.*?^}}", re.MULTILINE | re.DOTALL)
_OPENING = re.compile(rf"({_SYMBOL})\(")
_PLACEHOLDER_CALL = re.compile(rf"(?:tail )?call (i\d+) @{re.escape(PLACEHOLDER)}([\w.]+)\(\).*")


def fill_in(source: str, root: str) -> str:
    """`root` has the parameters already, and hands them down to the functions that it calls."""
    callees = {m[1]: set(_OPENING.findall(m[0])) for m in FUNCTION.finditer(source)}
    users = [name for name in callees if any(f"@{PLACEHOLDER}" in c for c in callees[name])]
    takers = closure(users, lambda name: [f for f in callees if name in callees[f]]).keys()

    def fill(function: re.Match[str]) -> str:
        prefix = "%" if function[1] == f"@{root}" else "%nkcore."  # clear of the user's names
        extra = "".join(f"{kind} {prefix}{name}, " for name, kind in _PARAMETERS.items())
        # Numba's functions all have parameters, so something follows the last comma.
        text = _OPENING.sub(
            lambda m: m[0] + extra if m[1] in takers and m[1] != f"@{root}" else m[0], function[0]
        )
        return _PLACEHOLDER_CALL.sub(rf"add \1 {prefix}\2, 0", text)

    return FUNCTION.sub(fill, source)
