"""Checks that another project's private code still has the names that we look for in its frames."""

import functools
import operator
import sys
import warnings


def has_function(module: str, function: str, variable: str | None = None) -> bool:
    """Whether a loaded module has this function, with this local variable in it."""
    try:
        found = operator.attrgetter(function)(sys.modules[module])
        if found.__globals__ is not vars(sys.modules[module]):
            return True  # A debugger or a coverage tool has wrapped it, and hides the original.
    except (KeyError, AttributeError):
        return False
    code = found.__code__
    return code.co_qualname == function and variable in (None, *code.co_varnames)


@functools.cache
def warn_if_changed(module: str, function: str, variable: str | None, consequence: str) -> None:
    """Once for each function. It never raises, because the caller may be a queue's thread."""
    if has_function(module, function, variable):
        return
    message = (
        f"nkcore does not know this Python's {module}.{function}, so {consequence}; upgrade "
        "nkcore, or use an earlier Python"
    )
    try:
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    except RuntimeWarning:
        print(f"RuntimeWarning: {message}", file=sys.stderr)
