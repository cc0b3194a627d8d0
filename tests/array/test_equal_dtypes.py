"""Dtypes that compare equal may still differ, and no cache may hand out one for the other."""

import re

import numpy as np
import pytest

import nkcore as nk

FIELDS = [("low", "i4"), ("high", "i4")]
PACKED, ALIGNED = np.dtype(FIELDS), np.dtype(FIELDS, align=True)


def traits(dtype):
    return dtype.isalignedstruct, dtype.metadata, dtype.type


@pytest.mark.parametrize(
    "pair",
    [
        (PACKED, ALIGNED),
        (np.dtype("f4"), np.dtype("f4", metadata={"unit": "m"})),
        (np.dtype("f4", metadata={"unit": "m"}), np.dtype("f4", metadata={"unit": "s"})),
        (np.dtype("l"), np.dtype("q")),
    ],
)
def test_an_array_and_its_rows_keep_the_dtype_that_was_given(pair):
    for dtype in (*pair, *pair):
        made = nk.empty((3, 5), dtype), nk.to_device(np.zeros((3, 5), dtype))
        for array in (*made, made[0][1], made[0].to_numpy()):
            assert traits(array.dtype) == traits(dtype)


def test_code_for_aligned_records_is_not_run_on_packed_ones():
    @nk.kernel
    def widen(spans):
        spans[0].high += 1

    raw = nk.zeros(24, "u1")
    aligned, packed = raw[:8].view(ALIGNED), raw[9:17].view(PACKED)
    for spans in (aligned, aligned, packed, packed):
        widen[1, 1](spans)
    assert raw.to_numpy()[[4, 13]].tolist() == [2, 2]
    assert re.search(r"st\.global\.[ub]32", widen.ptx(aligned))
    assert not re.search(r"st\.global\.[ub]32", widen.ptx(packed))
