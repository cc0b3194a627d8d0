"""Reads the line of `%nk_timeit`, and times its statement. This needs no IPython."""

import functools
import re
from typing import Any

from nkcore._tools.timeit import timeit
from nkcore._tools.timing import Timing

USAGE = "usage: %nk_timeit [--stream=EXPRESSION] [--nbytes=EXPRESSION] [--flush-cache] statement"
_OPTION = re.compile(r"\s*--(?:(stream|nbytes)[=\s]\s*(\S+)|flush-cache)(?:\s+|$)")


def split_options(line: str) -> tuple[dict[str, str], str]:
    """`timeit`'s arguments as source text, and the rest of the line."""
    options = {}
    while match := _OPTION.match(line):
        options[match[1] or "flush_cache"] = match[2] or "True"
        line = line[match.end() :]
    return options, line.strip()


def time_statement(statement: str, options: dict[str, str], variables: dict[str, Any]) -> Timing:
    """As with `%timeit`, what the statement assigns is not kept."""
    code, namespace = compile(statement, "<nk_timeit>", "exec"), dict(variables)
    try:
        arguments = {name: eval(source, namespace) for name, source in options.items()}
        return timeit(functools.partial(exec, code, namespace), **arguments)
    finally:
        namespace.clear()  # A stored traceback would keep every variable's array alive.
