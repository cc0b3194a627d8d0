"""The limits that a container, a batch job or a systemd unit puts on this process."""

import contextlib
import math
from pathlib import Path

_ROOT = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
# For cgroups 2 and 1: the files that hold a quota of processor time, and then its period.
_QUOTAS = ("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us")


def groups(controller: str) -> list[Path]:
    """This process's cgroups and those above them.

    A container's limit is at the root, but that of a Slurm job or a systemd unit is further down.
    """
    found = [_ROOT, _ROOT / controller]
    with contextlib.suppress(OSError, ValueError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own, top = Path(name.lstrip("/")), _ROOT / controller if controllers else _ROOT
                found += [top / part for part in reversed([own, *own.parents])]
    return list(dict.fromkeys(found))


def cores_allowed(visible: int) -> int:
    """Under `docker --cpus` or in a pod, a process sees every core but has time for only a few."""
    for group in groups("cpu"):
        for names in _QUOTAS:
            with contextlib.suppress(OSError, ValueError):  # No limit is "max", or -1.
                quota, period = map(int, " ".join((group / n).read_text() for n in names).split())
                if quota > 0:
                    visible = min(visible, math.ceil(quota / period))
    return visible
