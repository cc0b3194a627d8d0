"""The first hundred bodies of `random_kernels.py`, and that it would notice a wrong compiler."""

import numpy as np
import pytest
import random_kernels

from nkcore._compiler.frontend import counted_loops

SEEDS = range(100 // random_kernels.BODIES)
ASSEMBLER_FAULTS = 1143, 1695


@pytest.mark.parametrize("seed", [*SEEDS, *ASSEMBLER_FAULTS])
def test_the_optimiser_changes_no_result(seed):
    problem = random_kernels.check(seed)
    assert problem is None, problem


def test_a_loop_that_ends_a_step_early_is_noticed(monkeypatch):
    start = counted_loops.CountedLoops._start

    def one_short(self, kind, given, bounds):
        given.stop = self.builder.sub(given.stop, given.step)
        return start(self, kind, given, bounds)

    monkeypatch.setattr(counted_loops.CountedLoops, "_start", one_short)
    assert "With the optimiser on" in random_kernels.check(0)


def test_the_seeds_cover_what_could_go_wrong():
    sources, launches = zip(*map(random_kernels.generate, SEEDS), strict=True)
    for wanted in ("syncthreads", "syncwarp", "threadfence", "atomic.add", "break", "np.uint64"):
        assert any(wanted in source for source in sources), wanted
    arrays = [case.arguments(np.array)[1][:3] for cases in launches for case in cases]
    assert {np.shares_memory(out, other) for out, other, _ in arrays} == {False, True}
    assert {np.shares_memory(out, x) for out, _, x in arrays} == {False, True}
    assert {np.sign(out.strides[1]) for out, _, _ in arrays} == {-1, 1}
    assert {out.shape[1] for out, _, _ in arrays} >= {1, 3, 16, 17}
