"""`launch.check`: runs a launch under the inspector until its cells are fine enough."""

import linecache

from nkcore._base import Deadline, KernelError, OutOfMemoryError
from nkcore._compiler import inspected, sites
from nkcore._inspection.findings import failures, findings_of
from nkcore._inspection.result import CheckResult, parts
from nkcore._inspection.run import UNLIMITED, Run
from nkcore._inspection.subject import InspectedLaunch

_MOST_PAUSES = 1 << 26  # some seconds of polling


def check(
    subject: InspectedLaunch, timeout: float | None, most_pauses: int = UNLIMITED
) -> CheckResult:
    deadline, shifts = Deadline(timeout), None
    while True:
        run = Run(subject, shifts)
        run.state["most_pauses"] = most_pauses
        try:
            run.copy_arguments(deadline)
            run.go(deadline)
        except TimeoutError:
            late = f"the check of kernel {subject.name} did not end within {timeout:g} s"
            raise TimeoutError(f"{late}{_where_it_was(run)}") from None
        except KeyboardInterrupt as interrupt:
            interrupt.add_note(f"kernel {subject.name} was being checked{_where_it_was(run)}")
            raise
        if run.state["error"] != inspected.NEEDS_FINER_CELLS:
            break
        shifts = run.shifts
        del run  # Or two would be in memory at once.
    refuse_if_incomplete(run)
    result = CheckResult(subject.name, findings_of(run))
    if run.was_stopped and result.ok:
        raise TimeoutError(
            f"kernel {subject.name} could not be checked, since it waits for something outside "
            f"its launch{_where_it_was(run)}"
        )
    return result


def refuse_if_incomplete(run: Run) -> None:
    name = run.subject.name
    if run.state["error"] == inspected.NEEDS_MEMORY:
        raise OutOfMemoryError(
            f"kernel {name} makes more accesses to shared elements than the host's memory can "
            "record; check it on smaller arrays"
        )
    if run.state["error"]:
        raise TypeError(
            f"kernel {name} cannot be checked: a recursive function has a local array, "
            "or one chosen at run time does"
        )


def _where_it_was(run: Run) -> str:
    text = ""
    for site, words in failures(run):
        if site.kind == sites.STOPPED:
            block, thread = sites.who_failed(words)
            text = (
                f"; block {block}, thread {thread} was in the loop at {site.filename}:{site.line}"
                f"\n    {linecache.getline(site.filename, site.line).strip()}"
            )
            break
    so_far = CheckResult(run.subject.name, findings_of(run))
    return text + f"\nUp to there, {so_far}" * (not so_far.ok)


def first_error(subject: InspectedLaunch) -> KernelError | None:
    """For a launch that has already ended, so a check that does not end waits in vain."""
    return as_error(check(subject, None, _MOST_PAUSES))


def as_error(result: CheckResult) -> KernelError | None:
    for finding in result.findings:
        if finding.kind != "same-value":
            last = parts(finding)[1][-1]
            text = f"{last.filename}:{last.line}: {result}"
            return KernelError(
                text, result.kernel, last.filename, last.line, last.block, last.thread
            )
    return None
