"""Writes random kernels that have one right result, which is also plain Python's.

Python's integers do not wrap, so every value carries a bound on its bits. One that overflows 32 or
64 bits goes through `np.int32` or `np.int64`. A thread uses only its own row of `out` and `other`,
except between barriers, so nothing races.
"""

import random
from typing import NamedTuple

MOST_THREADS, TOTALS = 8, 6  # in a block; and the last two totals are for tickets
KEPT, LOADED, WIDEST = 34, 54, 62  # bits of a variable, of an element, and of any value
HIGH = (1 << 63) - 1
LARGE = (1 << 31) - 1, 1 << 31, -(1 << 31), (1 << 32) + 1, 46341, 1 << 16
FAR = (1 << 31) - 3, -(1 << 31), (1 << 32) - 2, HIGH - 40, 40 - HIGH
PROLOGUE = """\
def kernel(out, other, x, totals, p, q, large):
    t, lane, n = cuda.grid(1), cuda.threadIdx.x, x.size
    a, b, i, j, trail = p, q, 0, 1, 0
"""
# The last thread to finish reads what all the others wrote.
TICKETS = f"""\
    cuda.threadfence()
    if cuda.atomic.add(totals, {TOTALS - 2}, 1) == cuda.gridsize(1) - 1:
        cuda.threadfence()
        for i in range(out.shape[0]):
            totals[-1] += out[i, 0]
"""


class Value(NamedTuple):
    text: str
    bits: int

    def __str__(self):
        return self.text


class Writer:
    """Many of its kernels have no barriers or atomics, since those restrain the optimiser."""

    def __init__(self, seed, dtype):
        self.random, self.lines, self.dtype = random.Random(seed), [], dtype
        self.talk = self.pick(None, None, None, "atomics", "barriers", "barriers", "tickets")
        self.row = "t"

    def source(self, bodies):
        if self.talk == "barriers":
            self.add(1, f"tile = cuda.shared.array({MOST_THREADS}, np.int64)")
        for _ in range(bodies):
            self.loop(1, is_uniform=self.talk == "barriers")
        self.add(1, "out[t, 0] += np.int64(trail + a + 3 * b + 5 * i + 7 * j)")
        return PROLOGUE + "".join(self.lines) + TICKETS * (self.talk == "tickets")

    def add(self, depth, *lines):
        self.lines += [f"{'    ' * depth}{line}\n" for line in lines]

    def pick(self, *choices):
        return self.random.choice(choices)

    def leaf(self):
        kind = self.random.random()
        if kind < 0.55:
            return Value(self.pick(*"abiijj", "large"), KEPT)
        if kind < 0.8:
            return Value(self.pick(*"ttpqn", "lane", "out.shape[1]", "cuda.blockIdx.x"), 6)
        number = self.pick(self.random.randint(-9, 9), self.pick(*LARGE))
        return Value(f"({number})", number.bit_length())

    def value(self, depth=1, bits=WIDEST):
        found = self.computed(depth) if depth else self.leaf()
        if found.bits <= bits:
            return found
        if bits >= 32 and self.random.random() < 0.5:
            return Value(f"np.int64(np.int32({found}))", 32)
        return Value(f"({found} >> {found.bits - bits})", bits)

    def computed(self, depth):
        kind = self.pick(*"+-**%%^", "//", "//", "load", "load", "wrap", "hash")
        if kind == "load":
            element = self.element(self.pick("x", "out", "other"), depth - 1)
            return self.loaded(element)
        left = self.value(depth - 1, WIDEST - 8)
        if kind == "wrap":
            return Value(f"np.int64(np.uint64({left}) * np.uint64({HIGH // 3}))", 64)
        if kind == "hash":
            factor = self.pick(1, HIGH // 3, 6364136223846793005)
            return Value(f"np.int64(np.int64({left}) * {factor} + {self.pick(1, HIGH - 3)})", 64)
        if kind in ("//", "%"):
            by = self.pick(3, -3, 8, -2, "p", "n", "-n", "out.shape[1]", self.pick(*LARGE))
            return Value(f"({left} {kind} {by})", left.bits if kind == "//" else KEPT)
        if kind == "*":
            right = self.value(0, WIDEST - left.bits)
            return Value(f"({left} * {right})", left.bits + right.bits)
        right = self.value(0)
        return Value(f"({left} {kind} {right})", max(left.bits, right.bits) + 1)

    def loaded(self, element):
        """In 64 bits whatever the kernel's promotion."""
        return (
            Value(element, LOADED) if self.dtype == "int64" else Value(f"np.int64({element})", 32)
        )

    def extent(self, array):
        return "n" if array == "x" else f"{array}.shape[1]"

    def at(self, array, index):
        return f"x[{index}]" if array == "x" else f"{array}[{self.row}, {index}]"

    def element(self, array, depth):
        value, extent = self.value(depth), self.extent(array)
        wrapped = f"{value} % {extent}", f"{value} % -{extent}"
        return self.at(array, self.pick(*wrapped, f"max(min({value}, 0), -{extent})", 0, -1))

    def small(self, is_uniform):
        fixed = str(self.random.randint(-3, 5)), "0", "p", "q", "n", "out.shape[1]"
        return self.pick(*fixed, *(() if is_uniform else ("t", "lane", "i % 4", "a % -3")))

    def bounds(self, is_uniform):
        start, stop = self.small(is_uniform), self.small(is_uniform)
        steps = 2, 3, -1, -1, -2, "p", "-p", "cuda.blockDim.x", "cuda.gridsize(1)"
        return start, stop, self.pick(*steps)

    def header(self, depth, name, is_uniform):
        """Opens a loop. Returns an element that its counter reaches with no check, if any."""
        (start, stop, step), kind = self.bounds(is_uniform), self.random.random()
        array = self.pick("x", "out", "other")
        extent = self.extent(array)
        if kind < 0.12:
            counter, first = f"at{len(self.lines)}", self.pick(0, f"-{extent}", "lane")
            self.add(depth, f"{counter} = {0 if is_uniform else first}")
            self.add(depth, f"while {counter} < {extent}:")
            stride = self.pick(1, 3, "abs(p)", "n", "cuda.blockDim.x")
            self.add(depth + 1, f"{name} = {counter}", f"{counter} += {stride}")
            return self.at(array, name)
        if kind < 0.4:
            strided = f"{0 if is_uniform else 'lane'}, {extent}, cuda.blockDim.x"
            whole = extent, extent, strided, f"{extent} - 1, -1, -1", f"-{extent}, {extent}, 3"
            self.add(depth, f"for {name} in range({self.pick(*whole)}):")
            return self.at(array, self.pick(name, name, f"-1 - {name}"))
        if kind < 0.8:
            given = self.pick([stop], [start, stop], *[[start, stop, step]] * 3)
            form = self.pick("{}", "{}", "{}", "np.int32({})")
            self.add(depth, f"for {name} in range({', '.join(map(form.format, given))}):")
            return None
        far = self.pick(*FAR)
        awkward = self.pick(
            f"{far} + {start}, {far} + {stop}, {step}",
            f"{far} + {start}, {far} + {stop}",
            f"{start}, {far}, {far // 3} + p",
            f"{-far} + {start}, {far}, {self.pick(far // 2, -far // 2)} + p",
            f"np.uint64({start} & 7), np.uint64({stop} & 7)",
        )
        counter = f"far{len(self.lines)}"
        self.add(depth, f"for {counter} in range({awkward}):")
        self.add(depth + 1, f"{name} = np.int64({counter}) {self.pick('>> 31', '& 0x1FFFFFFFF')}")
        return None

    def loop(self, depth, is_uniform):
        """Barriers stand only where every thread of a block takes the same path."""
        name = self.pick(*"ij")
        element = self.header(depth, name, is_uniform)
        self.add(depth + 1, f"trail = (trail * 31 + {name}) & 0xFFFFFFFFFF")
        if element and element.startswith("x"):
            self.add(depth + 1, f"trail += {self.loaded(element)}")
        elif element:
            self.store(depth + 1, element)
        for _ in range(self.pick(1, 1, 1, 1, 2)):
            self.statement(depth + 1, is_uniform)
        if self.random.random() < 0.15:
            self.add(depth, "else:", "    trail += 1")

    def store(self, depth, element, value_depth=1):
        value = self.value(value_depth, KEPT)
        stored = value if self.dtype == "int64" else f"np.int64({value})"
        self.add(depth, f"{element} {self.pick('=', '+=')} {stored}")

    def statement(self, depth, is_uniform):
        kind = self.pick("set", "store", "guard", "loop", "loop", "leave", "talk", "talk")
        if kind == "loop" and depth < self.pick(2, 3, 4):
            self.loop(depth, is_uniform and self.random.random() < 0.6)
        elif kind == "talk" and is_uniform:
            self.between_barriers(depth)
        elif kind == "talk" and self.talk == "atomics":
            where, value = self.value(0), self.value(1, KEPT)
            self.add(depth, f"cuda.atomic.add(totals, {where} % {TOTALS - 2}, {value})")
        elif kind == "leave" and not is_uniform:
            self.add(depth, f"if {self.value()} & 3 == 0: {self.pick('break', 'continue')}")
        elif kind == "guard":
            array, index = self.pick("x", "out", "other"), self.pick(*"abij")
            extent = self.extent(array)
            self.add(depth, f"if {self.pick(0, f'-{extent}')} <= {index} < {extent}:")
            self.add(depth + 1, f"trail ^= {self.loaded(self.at(array, index))}")
        elif kind == "set" or self.random.random() < 0.3:
            self.add(depth, f"{self.pick(*'aabbij')} = {self.value(self.pick(1, 2), KEPT)}")
        else:
            self.store(depth, self.element(self.pick("out", "other"), self.pick(0, 1)))

    def between_barriers(self, depth):
        """A thread writes its own element, lets the others at it, and reads it again."""
        barrier = self.pick("cuda.syncthreads()", "cuda.syncthreads()", "cuda.syncwarp()")
        kind, column = self.pick("shared", "neighbour", "atomic"), self.pick(0, -1)
        neighbour = f"(lane + {self.pick(1, 'p', 'q')}) % cuda.blockDim.x"
        if kind == "shared":
            self.add(depth, f"tile[lane] = {self.value(1, KEPT)}", barrier)
            self.add(depth, f"trail ^= tile[{neighbour}]", barrier)
            return
        array, own = self.pick("out", "out", "other"), self.at("out", column)
        self.store(depth, own, value_depth=0)
        self.add(depth, barrier)
        if kind == "atomic":
            self.add(depth, f"cuda.atomic.add({array}, (t - lane, 0), {self.value(0, 24)})")
        else:
            self.row = f"t - lane + {neighbour}"
            self.store(depth, self.at(array, column))
            self.row = "t"
        self.add(depth, barrier, f"trail ^= {self.loaded(own)}")
