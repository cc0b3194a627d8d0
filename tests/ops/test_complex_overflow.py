"""Complex numbers whose parts are NaN, infinite or about to overflow, against `numpy.isclose`."""

import itertools

import numpy as np
import pytest

import nkcore as nk

PARTS = [0, 1, -1, 3e38, -3e38, np.inf, -np.inf, np.nan, 1e-45]
NUMBERS = np.array([complex(*parts) for parts in itertools.product(PARTS, repeat=2)])


@pytest.mark.parametrize("dtypes", [("c8", "c8"), ("c8", "c16"), ("c16", "c8"), ("c8", "f4")])
def test_every_pair_is_judged_as_numpy_judges_it(dtypes):
    grids = zip(np.meshgrid(NUMBERS, NUMBERS), dtypes, strict=True)
    a, b = ((grid if dtype[0] == "c" else grid.real).astype(dtype) for grid, dtype in grids)
    for rtol, atol, equal_nan in itertools.product([0, 1e-5, 2], [0, np.inf], [False, True]):
        with np.errstate(all="ignore"):
            close = np.isclose(a, b, rtol, atol, equal_nan)
        rule = {"rtol": rtol, "atol": atol, "equal_nan": equal_nan}
        assert nk.compare(a[close], b[close], **rule)
        assert nk.compare(a, b, **rule).mismatches == (~close).sum()
