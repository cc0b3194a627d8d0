"""What `tune` gives back."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from nkcore._base import Displayed
from nkcore._tools.timing import format_seconds

SHOWN = 20  # choices, and reasons
_NAMED = 3  # of the choices that share a reason


@dataclass(frozen=True)
class Trial:
    """`seconds` is the device's time for one launch, or `None` if `rejected` has a reason."""

    choice: dict[str, Any]
    seconds: float | None
    rejected: str | None


@dataclass(frozen=True, repr=False)
class TuningResult(Displayed):
    """`trials` has the fastest first, and the rejected ones last."""

    trials: tuple[Trial, ...]
    _title: str

    @property
    def best(self) -> dict[str, Any]:
        return dict(self.trials[0].choice)

    def __repr__(self) -> str:
        timed = ranked(self)
        lines = [self._title]
        for choice, seconds in timed[:SHOWN]:
            lines += [
                f"{format_seconds(seconds):>10} {seconds / timed[0][1]:6.2f}x  {spelled(choice)}"
            ]
        lines += [f"and {len(timed) - SHOWN:,} slower"] * (len(timed) > SHOWN)
        return "\n".join(lines + rejection_lines(self.trials))


def title_of(result: TuningResult) -> str:
    return result._title


def ranked(result: TuningResult) -> list[tuple[dict[str, Any], float]]:
    return [(one.choice, one.seconds) for one in result.trials if one.seconds is not None]


def spelled_value(value: Any) -> str:
    return str(getattr(value, "__name__", value))


def spelled(choice: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={spelled_value(value)}" for name, value in choice.items())


def rejections(trials: Iterable[Trial]) -> list[tuple[str, str]]:
    """The choices that share each reason, and the reason."""
    choices = defaultdict(list)
    for trial in trials:
        if trial.rejected is not None:
            choices[trial.rejected].append(spelled(trial.choice))
    return [
        ("; ".join(all[:_NAMED]) + f"; and {len(all) - _NAMED:,} more" * (len(all) > _NAMED), why)
        for why, all in choices.items()
    ]


def rejection_lines(trials: Iterable[Trial]) -> list[str]:
    found, lines = rejections(trials), []
    for choices, reason in found[:SHOWN]:
        lines += [f"rejected {choices}:", *(f"    {line}" for line in reason.splitlines())]
    return lines + [f"and {len(found) - SHOWN:,} more reasons"] * (len(found) > SHOWN)
