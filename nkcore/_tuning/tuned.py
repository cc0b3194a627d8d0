"""`nk.autotune`, and the callable that it gives."""

import functools
import itertools
from collections.abc import Callable, Collection, Mapping
from typing import Any, NoReturn

from nkcore._compiler.signature import ConstType, NoneType, Signature
from nkcore._kernel.arguments import types_of
from nkcore._kernel.core import Kernel
from nkcore._kernel.launch import Launch
from nkcore._tuning import trials
from nkcore._tuning.candidates import candidates_for
from nkcore._tuning.records import Records
from nkcore._tuning.result import Trial, TuningResult, rejection_lines
from nkcore._tuning.space import Call, Space
from nkcore._tuning.verdicts import Verdicts
from nkcore._tuning.winners import Attempt, Shortcut, Winner

_MOST_TRIED_IN_TRACING = 16


class TunedKernel:
    """Call it with the kernel's arguments that are not in the space. See `nk.autotune`."""

    def __init__(self, space: Space) -> None:
        self.__name__ = space.kernel.__name__
        self._space, self._parameters = space, space.parameters
        self._count = len(space.parameters.names)
        self._records = Records()
        # For each `Call.key`, by the number of the choice, and with the fastest first.
        self._winners: dict[tuple[Any, Signature, Any], dict[int, Winner]] = {}
        self._shortcuts: dict[object, Shortcut] = {}
        self._last: Attempt = lambda arguments, stream: True
        self._traced: dict[object, tuple[frozenset[str], bool]] = {}

    def __call__(self, /, *args: Any, stream: Any = None, **named: Any) -> None:
        """Queue one launch of the best choice. If that is not known yet, `tune` comes first."""
        if named or len(args) != self._count:
            args = self._parameters.in_order(args, named)
        if not self._last(args, stream):
            return
        for shortcut in tuple(self._shortcuts.values()):
            if shortcut.attempt is not self._last and not shortcut.attempt(args, stream):
                self._last = shortcut.attempt
                return
        call = Call(self._space, args, stream)
        if (found := self._choose(call, stream)) is None:
            self._tune(call)
        winner, launch = found or self._choose(call, stream) or self._refuse()
        launch(*call.all_args(winner.choice))
        if (kind := (*call.key[:2], types_of(args))) not in self._shortcuts:
            self._shortcuts[kind] = Shortcut(call)
        fastest = next(iter(self._winners[call.key].values()))
        self._shortcuts[kind].learn(call, winner, winner is fastest)

    def tune(self, /, *args: Any, stream: Any = None, **named: Any) -> TuningResult:
        """Find and load the best choice for these arguments, which are left as they are.

        Choices that are not in the cache are tried, after a wait for the device's queued work.
        Ctrl-C keeps the trials that have finished.

        Raises:
            ValueError: No choice is right, or a graph is being captured.
            LatchError: A latch is held.
        """
        call = Call(self._space, self._parameters.in_order(args, named), stream)
        result = self._tune(call)
        winner, launch = self._choose(call, stream) or self._refuse()
        launch.bind(*call.all_args(winner.choice))  # It loads the code for these very arrays.
        return result

    def _choose(self, call: Call, stream: Any) -> tuple[Winner, Launch] | None:
        declared = self._traced.get(_constants_of(call.arguments.signature))
        for winner in self._winners.get(call.key, {}).values():
            launch = winner.launch_for(call, stream)
            if launch and (declared is None or self._writes(winner) <= declared[0]):
                return winner, launch
        return None

    def _refuse(self) -> NoReturn:
        raise ValueError(
            f"the choices of kernel {self.__name__} that passed for sizes like these do not fit "
            "these ones, or write other arguments than torch.compile was told; rule them out with "
            "where=, or call .tune(...) before torch.compile"
        )

    def _tune(self, call: Call) -> TuningResult:
        candidates, reasons = candidates_for(call)
        records = trials.settle(call, list(candidates.values()), self._records)
        verdicts, choices = Verdicts(records), self._space.choices
        before = self._winners.get(call.key, {})
        winners = {number: one for number, one in before.items() if number not in candidates}
        found = []
        for number, candidate in candidates.items():
            if reason := verdicts.reason(candidate):
                reasons[number] = reason
                continue
            seconds, winner = records[candidate].seconds, before.get(number)
            if winner is None or winner.name != candidate.name:
                kernel = candidate.plain.kernel if candidate is verdicts.accepted[0] else None
                winner = Winner(candidate.choice, candidate.name, seconds, kernel)
            winners[number], winner.seconds = winner, seconds
            found.append(Trial(dict(candidate.choice), seconds, None))
        rejected = [Trial(dict(choices[n]), None, reason) for n, reason in sorted(reasons.items())]
        if not found:
            raise self._none_left(rejected, is_split=bool(verdicts.votes))
        self._winners[call.key] = dict(sorted(winners.items(), key=lambda one: one[1].seconds))
        for shortcut in tuple(self._shortcuts.values()):
            shortcut.forget()
        found.sort(key=lambda trial: trial.seconds or 0)
        shapes, model = ", ".join(map(str, call.shapes)), call.stream.backend.model
        return TuningResult((*found, *rejected), f"{self.__name__} for {shapes} on {model}")

    def _none_left(self, rejected: list[Trial], is_split: bool) -> ValueError:
        problem = "every choice was rejected" if rejected else "where allows no choice"
        if is_split:
            problem = "no outputs have a majority; give a reference, or a larger rtol or atol"
        lines = f"cannot tune kernel {self.__name__}: {problem}", *rejection_lines(rejected)
        return ValueError("\n".join(lines))

    def _writes(self, winner: Winner) -> frozenset[str]:
        written = winner.variant.written if winner.variant else ()
        return frozenset(self._space.all_names[at] for at in written)

    def _effects(self, /, *args: Any, **named: Any) -> tuple[frozenset[str], bool]:
        """For `torch.compile`: which arguments a call writes, and whether it reports to the host.

        The arguments are stand-ins that nothing can be tuned on, so the winners so far answer, or
        else the first choice that compiles. From then on, a choice that writes more is passed over.
        """
        call = Call(self._space, self._parameters.in_order(args, named), None)
        if (constants := _constants_of(call.arguments.signature)) not in self._traced:
            alike = (
                self._winners[key] for key in self._winners if _constants_of(key[1]) == constants
            )
            loaded = [one for winners in alike for one in winners.values() if one.variant]
            loaded = loaded or [self._first_that_compiles(call)]
            writes = frozenset[str]().union(*map(self._writes, loaded))
            reports = any(one.variant and one.variant.submit_with_report for one in loaded)
            self._traced[constants] = writes, reports
        return self._traced[constants]

    def _first_that_compiles(self, call: Call) -> Winner:
        space, errors = self._space, []
        is_about_arguments = space.where and not space.values.keys() >= set(space.where.names)
        choices = (one for one in space.choices if is_about_arguments or call.allows(one))
        for choice in itertools.islice(choices, _MOST_TRIED_IN_TRACING):
            winner = Winner(choice, "", 0.0)
            try:
                winner.load(call)
                return winner
            except (TypeError, ValueError) as error:
                errors.append(error)
        raise errors[0] if errors else self._none_left([], is_split=False)

    def __reduce__(self) -> tuple[Any, ...]:
        """What it was made from. The disk cache has the rest."""
        space = self._space
        functions = {"launch": space.launch, "where": space.where, "reference": space.reference}
        given: dict[str, Any] = {name: one and one.function for name, one in functions.items()}
        remake = functools.partial(autotune, **given, rtol=space.rtol, atol=space.atol)
        return remake, (space.kernel, space.values)

    def __repr__(self) -> str:
        names, count = ", ".join(self._parameters.names), len(self._space.choices)
        return f"<nkcore.TunedKernel {self.__name__}({names}), {count:,} choices>"


def _constants_of(signature: Signature) -> object:
    """All that can change which arguments a kernel writes."""
    return tuple(kind if isinstance(kind, ConstType | NoneType) else None for kind in signature)


def autotune(
    kernel: Kernel,
    space: Mapping[str, Collection[Any]],
    *,
    launch: Callable[..., Any],
    where: Callable[..., Any] | None = None,
    reference: Callable[..., Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> TunedKernel:
    """A callable that launches `kernel` with the fastest right choice from `space`.

    `space` has lists of values for the kernel's parameters, for its options and for `launch`, and
    the callable takes the other arguments. `launch` returns `(grid, block)` or `(grid, block,
    sharedmem)`, and `where` says whether a choice may be used. Both get, by name, the arguments and
    choices that they name. `reference` gets copies of arguments, and writes or returns the right
    outputs; without it, a choice must agree with most others. Tolerances default to those of
    `nk.testing.assert_close`.

    The first call for a device, dtypes, layouts and sizes (to the nearest power of two) blocks, and
    tries the choices on copies. The caller's arrays see exactly one launch.
    """
    return TunedKernel(Space.checked(kernel, space, launch, where, reference, rtol, atol))
