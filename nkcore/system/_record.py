"""What an event says, and the names of its kinds."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

# The values are NVML's bits.
DEVICE_KINDS = {
    "ecc_single": 0x1,
    "ecc_double": 0x2,
    "pstate": 0x4,
    "xid": 0x8,
    "clock": 0x10,
    "power_source": 0x80,
    "mig_config": 0x100,
    "ecc_storm": 0x200,
    "dram_retirement": 0x400,
    "dram_retirement_failure": 0x800,
    "poison_nonfatal": 0x1000,
    "poison_fatal": 0x2000,
    "unavailable": 0x4000,
    "recovery_action": 0x8000,
}
SYSTEM_KINDS = {"unbind": 0x1, "bind": 0x2}
OVERFLOW = "overflow"

Kinds = str | Iterable[str] | None


@dataclass(frozen=True, slots=True)
class EventRecord:
    """One event.

    Attributes:
        kind: Such as `"xid"` or `"unbind"`. `"overflow"` stands for events that were dropped here
            because nobody was reading.
        data: The Xid code, the number of events dropped, or whatever NVML gives for the kind.
        time: When nkcore read it from the driver, as in `time.time()`.
    """

    kind: str
    data: int
    time: float
    pci_bus_id: str | None = None
    device_uuid: str | None = None
    gpu_instance_id: int | None = None
    compute_instance_id: int | None = None


def choose_kinds(kinds: Kinds, supported: Collection[str], whose: str) -> tuple[str, ...]:
    """Read a `kinds=` argument."""
    if kinds is None:
        return tuple(supported)
    named = [kinds] if isinstance(kinds, str) or not isinstance(kinds, Iterable) else list(kinds)
    listed = f"the supported kinds are {', '.join(supported)}"
    if not named:
        raise ValueError(f"no kind of event was named; {listed}")
    for kind in named:
        if not isinstance(kind, str):
            raise TypeError(f"a kind of event is a name, not {kind!r}; {listed}")
        if kind not in supported:
            raise ValueError(f"{whose} has no {kind!r} events; {listed}")
    return tuple(kind for kind in supported if kind in named)
