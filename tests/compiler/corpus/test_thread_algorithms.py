"""Kernels whose threads work alone, each against NumPy."""

import cmath
import math

import numpy as np
import pytest
from numba import cuda, int32, uint32
from numba.cuda import random
from numba.cuda.random import xoroshiro128p_uniform_float32

import nkcore as nk


@pytest.fixture
def rng():
    return np.random.default_rng(6)


def test_monte_carlo_draws_what_numba_draws_on_the_host():
    @nk.kernel
    def estimate(hits, noise, states):
        i = cuda.grid(1)
        noise[i] = random.xoroshiro128p_normal_float64(states, i)
        for _ in range(200):
            x = xoroshiro128p_uniform_float32(states, i)
            y = xoroshiro128p_uniform_float32(states, i)
            hits[i] += x * x + y * y <= 1

    theirs = np.empty(300, random.xoroshiro128p_dtype)
    random.init_xoroshiro128p_states_cpu(theirs, 42, 0)
    states = nk.random_states(300, 42)
    np.testing.assert_array_equal(states.to_numpy(), theirs, strict=True)
    hits, noise = np.zeros(300), nk.empty(300)
    estimate[3, 100](hits, noise, states)
    expected = [random.xoroshiro128p_normal_float64(theirs, i) for i in range(300)]
    nk.testing.assert_close(noise, expected, rtol=1e-5, atol=1e-5)
    assert 4 * hits.mean() / 200 == pytest.approx(math.pi, abs=0.03)


def test_mandelbrot_with_a_stride_along_both_axes():
    @cuda.jit(device=True)
    def escape_time(c):
        z = 0j
        for step in range(12):
            z = z * z + c
            if z.real**2 + z.imag**2 > 4:
                return step
        return 12

    @nk.kernel
    def draw(image):
        left, top = cuda.grid(2)
        across, down = cuda.gridsize(2)
        for x in range(left, image.shape[1], across):
            for y in range(top, image.shape[0], down):
                image[y, x] = escape_time(complex(x / 16 - 2, y / 16 - 1))

    image = nk.empty((33, 50), "u1")
    draw[(2, 3), (8, 4)](image)
    c = np.arange(50) / 16 - 2 + 1j * (np.arange(33)[:, None] / 16 - 1)
    z, expected = 0 * c, np.zeros(c.shape)
    for _ in range(12):
        z = np.where(z.real**2 + z.imag**2 > 4, z, z * z + c)
        expected += z.real**2 + z.imag**2 <= 4
    nk.testing.assert_equal(image, expected)


def test_black_scholes(rng):
    @nk.kernel
    def price(calls, spot, strike, years):
        i = cuda.grid(1)
        spread = 0.3 * math.sqrt(years[i])
        d = (math.log(spot[i] / strike) + 0.02 * years[i]) / spread + spread / 2
        paid = strike * math.exp(-0.02 * years[i]) * math.erfc((spread - d) / math.sqrt(2)) / 2
        calls[i] = spot[i] * cuda.libdevice.normcdf(d) - paid

    (spot, years), calls = 1 + rng.random((2, 64)), nk.empty(64)
    price[2, 32](calls, spot, 1.5, years)
    cdf, spread = np.vectorize(lambda x: (1 + math.erf(x / 2**0.5)) / 2), 0.3 * years**0.5
    d = (np.log(spot / 1.5) + 0.02 * years) / spread + spread / 2
    nk.testing.assert_close(calls, spot * cdf(d) - 1.5 * np.exp(-0.02 * years) * cdf(d - spread))


def test_fourier_transform_in_one_block(rng):
    @nk.kernel
    def fft(out, x):
        data = cuda.shared.array(64, np.complex128)
        t, half = cuda.threadIdx.x, 1
        data[cuda.brev(uint32(t)) >> uint32(cuda.clz(int32(x.size)) + 1)] = x[t]
        while half < x.size:
            cuda.syncthreads()
            if not t & half:
                turned = data[t + half] * cmath.exp(-1j * cmath.pi * (t % half) / half)
                data[t], data[t + half] = data[t] + turned, data[t] - turned
            half *= 2
        cuda.syncthreads()
        out[t] = data[t]

    x, out = rng.random(128, "f4").view("c8"), nk.empty(64, "c16")
    fft[1, 64](out, x)
    nk.testing.assert_close(out, np.fft.fft(x.astype("c16")))


def test_median_filter_sorts_a_local_array(rng):
    @nk.kernel
    def medians(out, x):
        window = cuda.local.array(7, x.dtype)
        for i in range(cuda.grid(1), out.size, cuda.gridsize(1)):
            for count, value in enumerate(x[i : i + 7]):
                at = count
                while at > 0 and window[at - 1] > value:
                    window[at] = window[at - 1]
                    at -= 1
                window[at] = value
            out[i] = window[3]

    x, out = rng.integers(0, 999, 506, "i2"), nk.empty(500, "i2")
    medians[3, 64](out, x)
    nk.testing.assert_equal(out, np.median(np.lib.stride_tricks.sliding_window_view(x, 7), 1))


def test_game_of_life_on_booleans(rng):
    @nk.kernel
    def step(new, old):
        i, j = cuda.grid(2)
        rows, columns = old.shape
        around = 0
        for di in (-1, 0, 1):
            for dj in (-1, 0, 1):
                around += old[(i + di) % rows, (j + dj) % columns]
        new[i, j] = around == 3 or (old[i, j] and around == 4)

    old, new = rng.random((16, 24)) < 0.4, nk.empty((16, 24), bool)
    step[(2, 3), (8, 8)](new, old)
    around = sum(np.roll(old, (i - 1, j - 1), (0, 1)).astype(int) for i, j in np.ndindex(3, 3))
    nk.testing.assert_equal(new, (around == 3) | old & (around == 4))


def test_k_means_assigns_records_to_centres(rng):
    point = np.dtype([("at", "f4", 2), ("label", "i1")], align=True)

    @nk.kernel
    def assign(points, sums, centres):
        mine, nearest = points[cuda.grid(1)], math.inf
        for label, centre in enumerate(centres):
            distance = math.hypot(mine.at[0] - centre[0], mine["at"][1] - centre[1])
            if distance < nearest:
                nearest, mine["label"] = distance, label
        for axis in range(2):
            cuda.atomic.add(sums, (mine.label, axis), mine.at[axis])

    points, centres, sums = np.zeros(200, point), rng.random((4, 2)), nk.zeros((4, 2))
    points["at"] = rng.random((200, 2))
    assign[4, 50](points, sums, centres)
    labels = np.linalg.norm(points["at"][:, None] - centres, axis=2).argmin(1)
    np.testing.assert_array_equal(points["label"], labels)
    nk.testing.assert_close(sums, np.eye(4)[labels].T @ points["at"])


def test_a_recursive_helper(rng):
    @cuda.jit(device=True)
    def euclid(a, b):
        if b == 0:
            return a
        return euclid(b, a % b)

    @nk.kernel
    def divisors(out, a, b):
        i = cuda.grid(1)
        out[i] = euclid(a[i], b[i])

    (a, b), out = rng.integers(1, 999, (2, 64)), nk.empty(64, "i8")
    divisors[1, 64](out, a, b)
    nk.testing.assert_equal(out, np.gcd(a, b))


def test_assignment_expressions_mean_what_they_do_in_python():
    def fill_row(row, n):
        row[0] = n + (n := n * 3) + n
        row[1] = (a := abs(n)) * 100 + (a := n + 1) * 10 + a
        row[2] = (b := n % 2) and (b := n + 7)
        row[3] = (c := n - 1) if (d := n % 4) > 1 else (c := d)
        row[4] = max(e := n * n, b, c) + e
        while (n := n // 2) > 0:
            row[5] += n
        row[6] = row[(f := row.size - 4)] + f
        row[7] = (rest := row[5:]).size + rest[0]

    helper = cuda.jit(device=True)(fill_row)

    @nk.kernel
    def fill(out):
        if (i := cuda.grid(1)) < out.shape[0]:
            helper(out[i], i)

    out, expected = nk.zeros((9, 8), "i8"), np.zeros((9, 8), "i8")
    fill[1, 32](out)
    for i, row in enumerate(expected):
        fill_row(row, i)
    assert nk.compare(out, expected)


def test_a_new_first_axis():
    @nk.kernel
    def number(out):
        out[None][0, cuda.grid(1)] = out[None].shape[0] + cuda.grid(1)

    number[1, 4](out := nk.zeros(4))
    assert nk.compare(out, [1, 2, 3, 4])
