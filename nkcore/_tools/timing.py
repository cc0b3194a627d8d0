"""What `nk.timeit` gives back."""

import statistics
from dataclasses import dataclass

from nkcore._base import Displayed


@dataclass(frozen=True, kw_only=True, repr=False)
class Timing(Displayed):
    """Seconds for one call. `samples` are on the device, and `host_samples` on the host."""

    samples: tuple[float, ...]
    host_samples: tuple[float, ...]
    first_call: float  # To the end of its work, with any compiling.
    includes_host: bool  # The work could not be held back, so `device` has the host's gaps in it.
    flush_cache: bool
    nbytes: int | None
    copy_bandwidth: float | None  # Of a large copy on this device, bytes read plus written.

    @property
    def device(self) -> float:
        return statistics.median(self.samples)

    @property
    def host(self) -> float:
        return statistics.median(self.host_samples)

    @property
    def bandwidth(self) -> float | None:
        """Bytes a second, if `nbytes` was given."""
        if self.nbytes is None:
            return None
        return self.nbytes / self.device if self.device else float("inf")

    def __repr__(self) -> str:
        lines = [f"{name:<11}{value}  {detail}".rstrip() for name, value, detail in rows(self)]
        return "\n".join([*lines, remark(self)])


def format_seconds(seconds: float) -> str:
    for unit, scale in (("s", 1.0), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= 0.9995 * scale:
            return f"{seconds / scale:.{3 if seconds < 999 * scale else 6}g} {unit}"
    return f"{seconds * 1e9:.0f} ns"


def _format_rate(rate: float) -> str:
    return f"{rate / 1e9:,.0f} GB/s" if rate >= 1e11 else f"{rate / 1e9:.3g} GB/s"


def _spread(samples: tuple[float, ...]) -> str:
    return f"{format_seconds(min(samples))} to {format_seconds(max(samples))}"


def rows(timing: Timing) -> list[tuple[str, str, str]]:
    """Name, value and detail, for text and HTML alike."""
    found = [
        ("device", format_seconds(timing.device), _spread(timing.samples)),
        ("host", format_seconds(timing.host), _spread(timing.host_samples)),
        ("first call", format_seconds(timing.first_call), ""),
    ]
    if (rate := timing.bandwidth) is not None:
        copy = timing.copy_bandwidth
        share = f"{rate / copy:.0%} of a device copy's {_format_rate(copy)}" if copy else ""
        found.append(("bandwidth", _format_rate(rate), share))
    return found


def remark(timing: Timing) -> str:
    cache = "flushed" if timing.flush_cache else "warm"
    text = f"Medians and ranges of {len(timing.samples)} samples, with a {cache} cache."
    if timing.includes_host:
        text += (
            " The function synchronizes, or queues too much to hold back, so the device time"
            " includes the host's."
        )
    return text
