import re
from pathlib import Path

import faulty_kernels
import pytest

import nkcore as nk

PATH = faulty_kernels.__file__
LINES = Path(PATH).read_text().splitlines()
BARRIER = re.compile(r" +(cuda\.(syncthreads|syncwarp|threadfence)|grid\.sync)\(.*")


def _sections():
    """Each case's lines, with those of the helpers before it."""
    start = 1
    for name, (function, *_) in faulty_kernels.CASES.items():
        end = max(line for *_, line in function.__code__.co_lines() if line)
        yield name, range(start, end + 1)
        start = end + 1


SECTIONS = {name: [n for n in lines if LINES[n - 1][:1] == " "] for name, lines in _sections()}


def marked(name, word):
    return [n for n in SECTIONS[name] if word in LINES[n - 1].partition("#")[2]]


def check(name, changes):
    lines = list(LINES)
    for number, code in changes.items():
        lines[number - 1] = re.match(" *", lines[number - 1])[0] + code
    exec(compile("\n".join(lines), PATH, "exec"), names := {"__name__": "faulty_kernels"})
    function, _, _, launch, arguments = names["CASES"][name]
    return nk.kernel(function)[launch].check(*arguments(), timeout=60)


@pytest.mark.parametrize("name", SECTIONS)
def test_the_fault_is_found_on_its_lines_and_its_twin_is_clean(name):
    _, kind, array, _, _ = faulty_kernels.CASES[name]
    assert check(name, {}).findings == ()
    result = check(name, {n: LINES[n - 1].split("faulty: ")[1] for n in marked(name, "faulty:")})
    assert not result.ok
    findings = [finding for finding in result.findings if finding.kind != "same-value"]
    assert {finding.kind for finding in findings} == {kind}
    assert {line for finding in findings for line in finding.lines} == set(marked(name, "found"))
    assert array is None or {finding.array for finding in findings} == {array}


@pytest.mark.parametrize(
    ("name", "line"),
    [
        (name, line)
        for name, lines in SECTIONS.items()
        for line in lines
        if BARRIER.match(text := LINES[line - 1]) and not re.search("faulty: pass|spare:", text)
    ],
)
def test_removing_any_other_barrier_is_reported(name, line):
    assert not check(name, {line: "pass"}).ok
