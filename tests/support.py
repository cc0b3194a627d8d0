"""What several test modules need."""

import contextlib
import os
import re
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from hypothesis import strategies as st
from numba import cuda

import nkcore as nk

ROOT = Path(__file__).parent.parent
PATIENCE = 60  # seconds; only a hang takes this long

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOAT8 = [np.dtype(name) for name in dir(ml_dtypes) if name.startswith("float8_")]
NUMBERS = [*map(np.dtype, "?bhilBHILefdFD"), BFLOAT16]
RECORD = np.dtype([("id", "u1"), ("at", "f4", 2)])
DTYPES = [*NUMBERS, RECORD, np.dtype("S3"), np.dtype("M8[s]")]


@nk.kernel
def assign(out, x):
    i = cuda.grid(1)
    if i < x.size:
        out[i] = x[i]


@nk.kernel
def increase(x, amount):
    i = cuda.grid(1)
    if i < x.size:
        x[i] += amount


def assert_waiting(waitable):
    """A slow machine cannot fail this; a missing wait does."""
    with pytest.raises(TimeoutError):
        waitable.synchronize(timeout=0.05)
    assert not waitable.is_done


def eventually(condition):
    """For what a background thread or another process does in its own time."""
    end = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < end, "it never happened"
        time.sleep(0.005)


@contextlib.contextmanager
def any_thread_warns(category, match):
    """In free-threaded Python, `pytest.warns` sees only its own thread's warnings."""
    with mock.patch("warnings.warn") as warn:
        yield
        eventually(lambda: warn.called)
    text, kind = warn.call_args.args
    assert (warn.call_count, kind) == (1, category)
    assert re.search(match, text)


def in_use(pool):
    stats = pool.stats()
    return stats.live + stats.pending


def descriptors():
    return len(os.listdir("/proc/self/fd"))


def python(*arguments, timeout=240, **environment):
    paths = [str(ROOT), str(ROOT / "tests"), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths)), **environment}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=timeout)


def run_script(source, quiet=True, **environment):
    """Run it in a fresh process, which must end cleanly; return what it printed."""
    result = python("-c", textwrap.dedent(source), **environment)
    assert result.returncode == 0, result.stderr
    assert not (quiet and result.stderr), result.stderr
    return result.stdout


def install(folder, *packages):
    """Only these, without what they depend on."""
    options = "--quiet", "--no-deps", "--no-compile", "--target", folder
    result = python("-m", "pip", "install", *options, *packages)
    assert result.returncode == 0, result.stderr


def random_bytes(nbytes, seed):
    return np.random.default_rng(seed).integers(0, 256, nbytes, np.uint8)


shapes = st.one_of(
    st.lists(st.integers(0, 5), max_size=4).map(tuple),
    st.tuples(st.integers(0, 100)),
    st.tuples(st.integers(1000, 40_000)),
    st.tuples(st.integers(1, 70), st.integers(1, 70)),
)


class Placement:
    """A way to lay a shape into a run of bytes, at any alignment, in nkcore and NumPy alike."""

    def __init__(self, dtype, shape, skew, steps, order):
        self.dtype, self.skew, self.steps, self.order = dtype, skew, steps, order
        self.padded = tuple(shape[axis] * abs(steps[axis]) for axis in order)
        self.used = int(np.prod(self.padded)) * dtype.itemsize
        self.nbytes = skew + self.used + 32

    def view(self, raw):
        whole = raw[self.skew : self.skew + self.used].view(self.dtype).reshape(self.padded)
        upright = whole.transpose(np.argsort(self.order).tolist())
        return upright[(*(slice(None, None, step) for step in self.steps), ...)]

    def __repr__(self):
        return f"Placement({vars(self)})"


@st.composite
def placements(draw, dtype, shape):
    skew = draw(
        st.one_of(st.just(0), st.integers(0, 8).map(dtype.itemsize.__mul__), st.integers(0, 17))
    )
    if draw(st.booleans()):
        return Placement(dtype, shape, skew, [1] * len(shape), list(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, -1, 2, -3])) for _ in shape]
    return Placement(dtype, shape, skew, steps, draw(st.permutations(range(len(shape)))))


def assert_same_bytes(ours, expected):
    np.testing.assert_array_equal(ours.to_numpy(), expected, strict=True)


def cached_kernels(directory):
    """All that is in a disk cache, but for nkcore's own native code."""
    return [path for path in directory.iterdir() if path.suffix != ".native"]
