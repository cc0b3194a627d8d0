"""The native reading of launch sizes, against the general one."""

import functools
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nkcore as nk
from nkcore._kernel import launch

EDGES = [-1, 0, 1, 2, 32, 64, 65, 1024, 1025, 65535, 65536, 2**31 - 1, 2**31, 2**32 + 1, 2**64 + 1]
NUMBERS = st.sampled_from([1, 2, 8] * 12 + [*EDGES, True, 4.0, np.int32(4), None, "4"])
SIZES = NUMBERS | st.lists(NUMBERS, max_size=4).map(tuple) | st.lists(NUMBERS, max_size=2)
SLOTS = "_kernel", "_geometry", "_threads", "_shared", "_stream", "_follows_library"


@nk.kernel
def nothing():
    pass


def outcome(configure, config):
    try:
        made = configure(config)
    except (TypeError, ValueError) as error:
        return type(error), str(error)
    return type(made), *(getattr(made, name) for name in SLOTS)


def assert_agree(config):
    assert outcome(nothing.__getitem__, config) == outcome(
        functools.partial(launch.configure_anything, nothing), config
    )


@given(SIZES, SIZES, st.sampled_from([None, 0]), NUMBERS, st.integers(0, 5))
def test_any_config_gives_the_same_launch_or_error(grid, block, stream, shared, length):
    assert_agree((grid, block, stream, shared, 0)[:length])


@pytest.mark.parametrize("edge", EDGES)
def test_each_limit_is_the_same(edge, first):
    for sizes in edge, (edge,), (1, edge), (1, 1, edge), (2, 2, edge):
        assert_agree((sizes, 1))
        assert_agree((1, sizes, first))
    assert_agree((1, 1, first, edge))


def test_a_launch_holds_each_of_its_parts_once(first):
    shared = int("4096")
    parts = nothing, first, shared
    before = [sys.getrefcount(part) for part in parts]
    made = nothing[(2, 3), 512, first, shared]
    assert [sys.getrefcount(part) - 1 for part in parts] == before
    del made
    assert [sys.getrefcount(part) for part in parts] == before
