"""A called function gets the arguments, defaults and captured values that Python would give it."""

import numpy as np
import pytest
from numba.extending import overload
from targets import ARCHES, binary_for, constant_stored, define, writes_on_both

import nkcore as nk

HELPERS = """
SEVEN = 7

@jit
def apply(f): return f(3)

@jit
def apply_by_name(f): return f(3, b=4)

@jit
def starred(x, a=1, *, b=2): return 100 * x + 10 * a + b

@jit
def required(x, *, a, b=2): return 100 * x + 10 * a + b

@jit
def through(x): return starred(x, 4)

@jit
def capturing(c):
    d = 5
    return apply(lambda x: x * d) + c

@jit
def with_rest(x, *rest, b=2): return 100 * x + 10 * len(rest) + b

@jit
def out_of_order(x=1, *, b): return 10 * x + b

@jit
def with_more(x, **more): return x

inlined_with_more = cuda.jit(device=True, inline="always")(lambda x, **more: x)
"""
STARS = r"no \*\* parameters"
INNER = "def g(x, a=1, b=2): return 100 * x + 10 * a + b\n    "


def function_of(body, jit="cuda.jit(device=True)"):
    return define(f"jit = {jit}\n{HELPERS}\ndef k(out):\n    {body}")["k"]


def check_against_python(body, *jit):
    expected, out = [0], np.zeros(1, "i8")
    function_of(body, "lambda f: f")(expected)
    kernel = nk.kernel(function_of(body, *jit))
    kernel[1, 1](out)
    assert [out[0]] == [constant_stored(kernel, out)] == expected


def check_refused(arch, body, message):
    with pytest.raises(TypeError, match=message):
        binary_for(arch, function_of(body), np.zeros(1, "i8"))


@pytest.mark.parametrize(
    "body",
    [
        INNER + "out[0] = g(3) + 1000 * g(3, 4)",
        INNER + "out[0] = g(3, b=4) + 1000 * g(b=5, x=6, a=7)",
        INNER + "out[0] = apply(g) + 1000 * apply_by_name(g)",
        "g = lambda x, a=SEVEN, b=SEVEN + 1: 100 * x + 10 * a + b; out[0] = g(3, 4)",
        "g = lambda x, *rest: 10 * x + len(rest); out[0] = g(3) + 100 * g(4, 5, 6)",
        "g = lambda x, a=1, **more: x + a; out[0] = g(3, 4) + 10 * g(3, z=5)",
        "g = lambda x=1, *, b: 10 * x + b; out[0] = g(b=2) + 100 * apply_by_name(g)",
        "g = lambda *rest, b: 10 * len(rest) + b; out[0] = g(3, 4, b=5)",
        "g = lambda x, y=None: x if y is None else x * y; out[0] = g(3) + 10 * g(3, y=2)",
        "out[0] = 4; g = lambda a=out[0]: a; out[0] = 5; out[0] = g()",
        "g = lambda x: (lambda a=1, b=x: 10 * a + b)(2); out[0] = g(3)",
        "t = 0\n    for i in range(3):\n        g = lambda a=t: a; t += 5; out[0] = g()",
    ],
)
def test_an_inner_function_gets_pythons_arguments(body):
    check_against_python(body)


@pytest.mark.parametrize(
    "body",
    [
        "out[0] = apply(lambda x=2: x)",
        "limit = 1e999; out[0] = apply(lambda x: 5 if x < limit else 6)",
        "c = 2; g = lambda c: apply(lambda x: x * c); out[0] = g(5) + c",
        "c = SEVEN; out[0] = apply(lambda x: x * c)",
        "d = 2; out[0] = capturing(d)",
    ],
)
def test_a_function_that_is_passed_on_keeps_its_values(body):
    check_against_python(body)


@pytest.mark.parametrize(
    "body",
    [
        "how = 'max'; out[0] = apply(lambda x: x if how == 'max' else -x)",
        "out[0] = apply(lambda x, how='sum': x if how == 'sum' else -x)",
    ],
)
def test_a_string_stays_a_string_in_a_function_that_is_passed_on(body):
    kernel, out = nk.kernel(function_of(body)), np.zeros(1, "i8")
    kernel[1, 1](out)
    assert out[0] == 3
    assert writes_on_both(kernel, out) == {0}


def test_a_function_that_is_passed_on_can_capture_a_const():
    source = "def k(out, n: nk.Const): out[0] = apply(lambda x: x * n)"
    kernel = nk.kernel(define(f"jit = cuda.jit(device=True)\n{HELPERS}\n{source}", nk=nk)["k"])
    for n in (2, 5):
        kernel[1, 1](out := np.zeros(1, "i8"), n)
        assert out[0] == constant_stored(kernel, out, n) == 3 * n


def test_a_default_can_size_an_array():
    body = "g = lambda n=4: cuda.local.array(n, np.int64).size; out[0] = g() + 10 * g(n=6)"
    kernel, out = nk.kernel(function_of(body)), np.zeros(1, "i8")
    kernel[1, 1](out)
    assert out[0] == constant_stored(kernel, out) == 64


@pytest.mark.parametrize("inline", ["never", "always"])
@pytest.mark.parametrize(
    "body",
    [
        "out[0] = starred(3) + 1000 * through(3)",
        "out[0] = starred(3, b=4) + 1000 * starred(3, 4, b=6)",
        "out[0] = required(3, a=4) + 1000 * required(b=5, a=6, x=7)",
        "out[0] = out_of_order(b=4) + 100 * out_of_order(3, b=5)",
    ],
)
def test_a_helper_can_have_keyword_only_parameters(body, inline):
    check_against_python(body, f"cuda.jit(device=True, inline={inline!r})")


def test_keyword_only_parameters_can_follow_star_args():
    check_against_python("out[0] = with_rest(3, 4, 5) + 1000 * with_rest(3, 4, b=6)")


def test_an_overload_can_have_keyword_only_parameters():
    def mix(x, a=1, *, b):
        raise NotImplementedError

    @overload(mix, target="generic")
    def _(x, a=1, *, b):
        return lambda x, a=1, *, b: 100 * x + 10 * a + b

    @nk.kernel
    def kernel(out):
        out[0] = mix(3, b=4) + 1000 * mix(5, 6, b=7)

    kernel[1, 1](out := np.zeros(1, "i8"))
    assert out[0] == constant_stored(kernel, out) == 567314


def test_a_keyword_only_argument_is_still_taken_by_position():
    body = "g = lambda x, *, b: 10 * x + b; out[0] = g(3, 4) + 100 * out_of_order(5, 6)"
    kernel, out = nk.kernel(function_of(body)), np.zeros(1, "i8")
    kernel[1, 1](out)
    assert out[0] == constant_stored(kernel, out) == 5634


@pytest.mark.parametrize(
    "body",
    [
        INNER + "out[0] = g(3, 4, 5, 6)",
        INNER + "out[0] = g(3, 4, b=5, z=6)",
        INNER + "out[0] = g(3, 4, 5, b=6)",
        "g = lambda x, **more: x; out[0] = g(345, 6)",
        "g = lambda x, *rest: x + rest[1]; out[0] = g(340, 4, 5, z=6)",
    ],
)
def test_surplus_arguments_of_an_inner_function_get_a_warning(body):
    for _ in range(2):  # The disk cache must not hide it.
        with pytest.warns(RuntimeWarning, match="call of .* ignored"):
            (kernel := nk.kernel(function_of(body)))[1, 1](out := np.zeros(1, "i8"))
    with pytest.warns(RuntimeWarning, match="call of .* ignored"):
        assert out[0] == constant_stored(kernel, out) == 345


@pytest.mark.parametrize("star", ["*", "*rest"])
def test_a_write_through_a_keyword_only_parameter_is_seen(star):
    source = f"""
    @cuda.jit(device=True)
    def copy(source, {star}, to): to[0] = source[0]
    def k(a, b): copy(a, to=b)
    """
    assert writes_on_both(define(source)["k"], np.zeros(1), np.zeros(1)) == {1}


@pytest.mark.parametrize("arch", ARCHES)
@pytest.mark.parametrize(
    ("body", "message"),
    [
        (INNER + "out[0] = g(a=1)", "call of g: missing .* 'x'"),
        ("g = lambda x, **more: len(more); out[0] = g(1, y=2)", STARS),
        ("out[0] = apply(lambda x, **more: x)", STARS),
        ("out[0] = inlined_with_more(3)", STARS),
        ("out[0] = with_more(3)", STARS),
        ("out[0] = with_more(3, y=2)", STARS),
        ("g = lambda x, *, b=2: x + b; out[0] = g(1)", r"take the \* out"),
        ("c = out[0]; out[0] = apply(lambda x: x * c)", "and c is not one"),
        ("c = 2; g = lambda x: x * c; c = 3; out[0] = apply(g)", "and c is not one"),
        ("c = 2; g = lambda x: x * c; c = 3; out[0] = apply(g) + (lambda: 1)()", "c is not one"),
        ("out[0] = apply(lambda x, a=out[0]: x * a)", "only literals as its defaults"),
        ("f = through if out[0] else capturing; out[0] = apply(f)", "call in each branch"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*First-class function")
def test_a_call_that_cannot_be_bound_is_refused(arch, body, message):
    check_refused(arch, body, message)


SETTER = """c = 2
    def put(v):
        nonlocal c
        c = v
        return c
    """


@pytest.mark.parametrize(
    "body",
    [
        SETTER + "out[0] = 10 * (c + put(9)) + c",
        SETTER + "out[0] = starred(c, put(9), b=c)",
        SETTER + "c += put(c + 5); out[0] = c",
        SETTER + "for i in range(3): out[0] = c + 10 * put(c + i)",
    ],
)
def test_a_nonlocal_is_read_in_order(body):
    check_against_python(body)


@pytest.mark.parametrize(
    "body",
    [
        SETTER.replace("return c", "c = c * 5") + "put(3); out[0] = c",
        SETTER.replace("c = v", "c = v if v > c else c") + "put(9); put(4); out[0] = c",
        SETTER.replace("c = v", "while (c := c + v) < 9: pass") + "put(3); out[0] = c",
        SETTER.replace("c = v", "c += (lambda x: x * x)(v)") + "put(3); put(4); out[0] = c",
        SETTER + "later = lambda g: (put(5), g())[1]; out[0] = later(lambda: c)",
        SETTER + "def f(): g = lambda: c; put(5); return g()\n    out[0] = f()",
        """c = 2
    def outer():
        def inner():
            nonlocal c
            c = 9
        inner()
    outer(); out[0] = c""",
        """e = 7
    def counter(e):
        def step():
            nonlocal e
            e += 1
            return e
        return step
    a, b = counter(0), counter(50); a(); b(); out[0] = 100 * a() + b() + 1000 * e""",
        SETTER + "out[0] = c",
        SETTER + "never = lambda: put(5); out[0] = c",
        """def f(v):
        if v > 1: g = lambda u: u * v; return g(v)
        else: g = lambda u: u + v; return g(v)
    out[0] = 10 * f(3) + f(1)""",
        "def make(): e = 1; g = lambda: e; e = 2; return g\n    out[0] = make()()",
    ],
)
def test_inner_functions_share_a_variable(body):
    check_against_python(body)


@pytest.mark.parametrize("counts", ["", "nonlocal c; c += 1"])
def test_an_inner_function_may_leave_a_variable_unset(counts):
    check_against_python(f"""c = 0
    def f(v):
        {counts}
        if v > 1: r = 2 * v
        return r if v > 1 else 5
    for i in range(3): c += 10 * f(i)
    out[0] = c""")


@pytest.mark.parametrize("arch", ARCHES)
@pytest.mark.parametrize(
    ("body", "message"),
    [
        (SETTER + "out[0] = apply(put) + c", "nonlocal c would be lost"),
        (SETTER + "out[0] = apply((put, put)[0]) + c", "nonlocal c would be lost"),
        (SETTER + "g = lambda x: c; put(5); out[0] = apply(g)", "c is not one"),
    ],
)
def test_a_function_that_is_passed_on_cannot_share_one(arch, body, message):
    check_refused(arch, body, message)


@pytest.mark.parametrize("arch", ARCHES)
def test_a_kernel_cannot_assign_to_its_makers_variable(arch):
    count = 0

    def counting(out):
        nonlocal count
        count += 1
        out[0] = count

    line = counting.__code__.co_firstlineno + 2
    with pytest.raises(TypeError, match=rf":{line}: .*\n.*count \+= 1\n.*would be lost"):
        binary_for(arch, counting, np.zeros(1))
