"""The options that change how a kernel is compiled."""

from dataclasses import dataclass

from nkcore._units import as_int


@dataclass(frozen=True)
class Options:
    checked: bool = False
    fastmath: bool = False
    lineinfo: bool = False
    max_registers: int | None = None
    launch_bounds: int | tuple[int, ...] | None = None

    def __post_init__(self) -> None:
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
