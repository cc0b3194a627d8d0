"""Programs and pickles of each release still work. `record_release.py` wrote its folder."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from record_release import BYTECODE, describe, parameters, public_objects

import nkcore as nk

RELEASES = [path.parent for path in Path(__file__).parent.glob("*/surface.json")]
VALUES = [(r, name) for r in RELEASES for name in json.loads((r / "values.json").read_text())]
POSITIONAL = "POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD"
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


@pytest.fixture(scope="module")
def public():
    return public_objects()


def load(release, name):
    return pickle.loads((release / f"{name}.pickle").read_bytes())


def accepts_all_calls(now, then):
    positional = [p for p in then if p[1] in POSITIONAL]
    added = [p for p in now if p not in then]
    return (
        now[: len(positional)] == positional
        and all(p in now for p in then)
        and all(default is not None or kind.startswith("VAR") for _, kind, default in added)
    )


@pytest.mark.parametrize(
    ("now", "is_compatible"),
    [
        (lambda a, b=1, c=2, *, d=3, e=4: 0, True),
        (lambda a, renamed=1, *, d=3: 0, False),
        (lambda a, b=2, *, d=3: 0, False),
        (lambda a, c=2, b=1, *, d=3: 0, False),
        (lambda a, b=1: 0, False),
        (lambda a, b=1, *, d=3, required: 0, False),
    ],
)
def test_a_changed_signature_is_noticed(now, is_compatible):
    then = parameters("f", lambda a, b=1, *, d=3: 0)
    assert accepts_all_calls(parameters("f", now), then) == is_compatible


@each_release
def test_every_name_member_and_parameter_is_still_there(release, public):
    surface = json.loads((release / "surface.json").read_text())
    assert surface.keys() - public.keys() == set()
    now = {name: parameters(name, public[name]) for name, then in surface.items() if then}
    assert [name for name in now if not accepts_all_calls(now[name], surface[name])] == []


@pytest.mark.parametrize(("release", "name"), VALUES, ids=lambda x: getattr(x, "name", x))
def test_a_stored_value_opens_whole(release, name):
    assert describe(load(release, name)) == json.loads((release / "values.json").read_text())[name]


@each_release
def test_stored_errors_are_caught_as_todays(release):
    kinds = {type(error) for error in load(release, "errors")}
    assert {nk.ClosedError, nk.KernelError, nk.memory.OverrunError} < kinds
    assert all(issubclass(kind, nk.Error) for kind in kinds)


@each_release
def test_stored_functions_and_classes_are_todays(release, public):
    stored = load(release, "references")
    assert "nkcore.Pool" in stored
    assert [name for name, value in stored.items() if value is not public[name]] == []


@pytest.mark.parametrize("release", [r for r in RELEASES if any(r.glob(f"kernels.{BYTECODE}.*"))])
def test_stored_kernels_and_launches_run(release):
    kernel, four_threads, no_threads = load(release, f"kernels.{BYTECODE}")
    x, out = nk.to_device(np.arange(6.0)), nk.zeros(6)
    no_threads(out, x)
    assert nk.compare(out, 0)
    for _ in range(2):
        four_threads(out, x)
    assert out.to_numpy().tolist() == [0, 2, 4, 6, 0, 0]
    kernel.forall(6)(out, x)
    assert out.to_numpy().tolist() == [0, 2, 4, 6, 8, 10]
    assert kernel.compile(out, x).max_threads == 128
