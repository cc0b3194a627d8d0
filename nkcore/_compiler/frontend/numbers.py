"""Where nkcore's numbers and ranges differ from Numba's, on both targets."""

import contextlib
from collections.abc import Iterator
from typing import Any

from nkcore._compiler.frontend import float8, index_arithmetic, integers, ranges, weak


@contextlib.contextmanager
def known_to(context: Any, package: str, is_builtin: bool) -> Iterator[None]:
    """`package` is the target's copy of Numba."""
    with (
        float8.known_to(context),
        weak.known_to(context),
        index_arithmetic.wrapping(package, is_builtin),
        contextlib.nullcontext() if is_builtin else integers.as_in_numpy(context),
        ranges.as_in_python(context),
    ):
        yield
