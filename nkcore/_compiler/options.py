"""The options that change how a kernel is compiled."""

import os
from dataclasses import dataclass, field
from typing import Any

from nkcore._base import as_int

# `nk.kernel`'s
KEYWORDS = (
    "checked",
    "fastmath",
    "lineinfo",
    "max_registers",
    "launch_bounds",
    "promotion",
    "specialize",
)


@dataclass(frozen=True)
class JitOptions:
    """Those that only a wrapped `@cuda.jit` kernel has. Stored pickles name the fields."""

    opt: bool = True
    lto: bool = True
    link: tuple[Any, ...] = ()
    debug: bool = False
    is_served: bool = False  # It is a numba-cuda program's, so where the two differ, that decides.
    # The rest do not change the code, so they are no part of the cache's key.
    carveout: int | None = field(default=None, repr=False)
    extensions: tuple[Any, ...] = field(default=(), repr=False)
    signatures: tuple[tuple[Any, ...], ...] = field(default=(), repr=False)


@dataclass(frozen=True)
class Options:
    checked: bool = False
    fastmath: bool = False
    lineinfo: bool = False
    max_registers: int | None = None
    launch_bounds: int | tuple[int, ...] | None = None
    jit: JitOptions = JitOptions()
    promotion: str = "numba"
    specialize: bool = False
    races: bool = field(default=False, repr=False)  # `NKCORE_CHECKED=races` sets it.
    inspect: str = ""  # What the code is instrumented for; see inspected.py.
    optimize: bool = False  # `NKCORE_OPTIMIZE` sets it. The built-in kernels are tuned without.

    @property
    def sees_every_launch(self) -> bool:
        return self.races or bool(self.jit.extensions)

    def __post_init__(self) -> None:
        for name in ("checked", "specialize"):
            if not isinstance(value := getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, not {value!r}")
        if self.promotion not in ("numba", "numpy"):
            raise ValueError(f'promotion must be "numba" or "numpy", not {self.promotion!r}')
        registers = self.max_registers
        if registers is not None and not 16 <= as_int(registers, "max_registers") <= 255:
            raise ValueError(f"max_registers must be from 16 to 255, not {registers}")
        if len(self._bounds) > 3 or any(as_int(n, "launch_bounds") < 1 for n in self._bounds):
            raise ValueError(
                f"launch_bounds must be one to three positive integers, not {self.launch_bounds}"
            )

    @property
    def _bounds(self) -> tuple[int, ...]:
        bounds = self.launch_bounds
        return () if bounds is None else bounds if isinstance(bounds, tuple) else (bounds,)

    @property
    def max_threads(self) -> int:
        return min((*self._bounds[:1], 1024))


def forced_options() -> dict[str, bool]:
    """What the environment sets for every kernel."""
    forced = {"optimize": _switch("NKCORE_OPTIMIZE", "0", "1") != "0"}
    checked = _switch("NKCORE_CHECKED", "0", "1", "races")
    forced |= {"checked": True} if checked in ("1", "races") else {}
    return forced | {"races": checked == "races"}


def _switch(name: str, *values: str) -> str:
    value = os.environ.get(name, "")
    if value and value not in values:
        raise ValueError(f"{name} must be {' or '.join(values)}, not {value!r}")
    return value
