"""Launches inside `torch.compile`, with eager mode as the oracle."""

import collections
import enum
import re
import textwrap

import numpy as np
import pytest
import torch
from numba import cuda
from support import assign, increase, python
from torch._dynamo.exc import Unsupported
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code

import nkcore as nk
from nkcore.interop._torch import operators

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning:torch"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning:triton"),
    pytest.mark.filterwarnings("ignore::FutureWarning:torch"),
    pytest.mark.filterwarnings("ignore::UserWarning:torch"),  # Inductor's advice on TF32 and such
]


@nk.kernel
def multiply(out, x, y):
    i = cuda.grid(1)
    if i < out.size:
        out[i] = x[i] * y[i]


@nk.kernel
def chain(out, x):
    """With one thread, so that its result tells whether the arrays overlap."""
    for i in range(min(out.size, x.size)):
        out[i] = x[i] + 1


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        out = torch.empty_like(x)
        multiply.forall(x.numel())(out.view(-1), x.view(-1), x.view(-1))
        return out

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        out = torch.empty_like(x)
        multiply.forall(x.numel())(out.view(-1), (2 * x).view(-1), gradient.contiguous().view(-1))
        return out


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()
    counters.clear()
    yield
    torch._dynamo.reset()


@pytest.fixture
def where(device):
    return device.name if device.kind == "cuda" else "cpu"


@pytest.fixture
def ramp(where):
    return lambda n=8, **options: torch.arange(float(n), device=where, **options)


@pytest.fixture
def backend():
    return CompileCounterWithBackend("aot_eager")


@pytest.fixture
def whole(backend):
    return lambda function, **options: torch.compile(
        function, backend=backend, fullgraph=True, **options
    )


def assert_as_eager(function, compiled, make_arguments):
    ours, theirs = make_arguments(), make_arguments()
    torch.testing.assert_close((compiled(*ours), ours), (function(*theirs), theirs), rtol=0, atol=0)


def by_inductor(function):
    quick = {"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False}
    return torch.compile(function, fullgraph=True, options=quick)


def test_each_form_of_launch_is_in_the_graph(ramp, whole):
    outside, nothing = increase[1, 2], increase.forall(0)

    def step(x):
        increase[1, 8](x, 1.0)
        increase[(1, 1), [4], None, 16](x, 2.0)
        increase.forall(3, tpb=1)(x, 4.0)
        increase.forall(0)(x, 8.0)
        outside(x, 16.0)
        nothing(x, 32.0)
        return x + 1

    assert_as_eager(step, whole(step), lambda: (ramp(),))


def test_a_launch_made_outside_is_guarded_by_its_kernel_and_sizes(ramp, whole, backend):
    step = whole(lambda launch, x: launch(x, 1.0))
    x = ramp(4) * 0
    for launch in (
        *(increase.forall(n, 1) for n in (1, 1, 2, 0)),
        nk.kernel(increase.py_func)[1, 3],
    ):
        step(launch, x)
    assert (x.tolist(), backend.frame_count) == ([4, 2, 1, 0], 4)


def test_sizes_and_scalars_change_without_compiling_again(ramp, whole, backend):
    def step(x, rate, count):
        n = len(x)
        increase[(n + 3) // 4, 4](x, rate)
        increase.forall(n - 2, 1)(x[1:], 1 / n)
        increase.forall(n)(x, count * n)
        increase.forall(n)(x, n > 9)

    compiled = whole(step, dynamic=True)
    for n in range(5, 16):
        assert_as_eager(step, compiled, lambda n=n: (ramp(n), n / 7, n + 20))
    assert backend.frame_count == 1


Pair = collections.namedtuple("Pair", "array amount")


class Level(enum.IntEnum):
    HIGH = 3


def test_sizes_that_depend_on_data(ramp, whole, backend):
    def step(x):
        chosen = x[x > 2]
        out, rows = torch.empty_like(chosen), torch.stack([chosen, chosen], 1)
        multiply.forall(len(chosen))(out, chosen, rows[:, 1])
        increase.forall(len(chosen))(rows[:, 0], 1.0)
        chain[1, 1](out[1:], out)
        return out, rows

    compiled = whole(step)
    for shift in (0, 3, -4, -9):
        assert_as_eager(step, compiled, lambda shift=shift: [ramp() + shift])
    assert backend.frame_count == 1


def test_tuples_defaults_and_constants(ramp, whole):
    @nk.kernel
    def mixed(pair, rest, offset=0.5):
        pair.array[0] = pair.amount + offset + rest[0][1] + rest[1][0] + rest[2].imag
        pair.array[1] = rest[3]
        pair.array[2] = rest[4] % np.uint64(10)

    def step(out, x):
        mixed[1, 1](Pair(out, Level.HIGH), (x, x.shape, 2j, -float("inf"), (1 << 64) - 1))
        return out * 1

    assert_as_eager(step, whole(step), lambda: (ramp(), ramp()))


def test_numpy_scalars_keep_their_types(ramp, whole):
    def step(x, given):
        increase[1, 8](x, given)
        increase[1, 8](x, np.float32(0.1))

    compiled = whole(step)
    for given in (np.float32(0.3), np.float32(0.7)):
        ours, theirs = ramp(dtype=torch.float64), ramp(dtype=torch.float64)
        compiled(ours, given)
        step(theirs, given)
        assert torch.equal(ours, theirs)


def test_a_kernel_gets_the_strides_that_it_would_in_eager_mode(ramp, whole):
    @nk.kernel
    def describe(out, x):
        out[0] = x.strides[0] + 100 * x.strides[1] + x[1, 0]

    def step(out, x):
        square = x.view(4, 4) + 1
        for i, view in enumerate((square, square.T, square[::2, 1:])):
            describe[1, 1](out[i:], view)

    assert_as_eager(step, whole(step), lambda: (ramp(), ramp(16)))


VIEWS = {
    "twice": lambda x: (x, x),
    "overlapping": lambda x: (x[1:], x[:-1]),
    "slice": lambda x: (x[2:], x * 2),
    "column": lambda x: (x.view(4, 2)[:, 1], x * 2),
    "moved": lambda x: (x.add_(1)[2:], x * 2),
    "detached": lambda x: (x.detach()[1:], x * 2),
}


@pytest.mark.parametrize("views", VIEWS.values(), ids=VIEWS)
def test_written_views_stay_in_place_wherever_the_input_starts(ramp, whole, views):
    def step(x):
        chain[1, 1](*views(x))
        return x + 1

    compiled = whole(step)
    for start in (4, 0, 2):
        assert_as_eager(step, compiled, lambda start=start: ((3 * ramp(12))[start : start + 8],))


def test_inductor_confines_each_write_to_its_tensor(ramp):
    """One graph, because each compilation takes seconds."""

    def step(shifted, x, y):
        tail = shifted[2:].clone()  # Inductor drops this clone,
        increase[1, 8](tail, 1.0)

        twice = shifted + 1  # would compute this for each argument,
        chain[1, 1](twice[1:], twice)

        old = x * 2  # this after the first launch,
        chain[1, 1](x, old)
        chain[1, 1](x[1:], old)

        part = y * 2  # and this inside `joined`.
        joined = torch.cat([y, part])
        increase[1, 16](joined, 1.0)
        chain[1, 1](y, part)
        return tail + shifted[2:], twice, joined + 1

    assert_as_eager(step, by_inductor(step), lambda: ((3 * ramp(12))[4:], ramp(), ramp()))


def test_inductor_keeps_the_copies_of_a_written_input(ramp):
    def step(cleared, returned, moved, previous, summed, widened):
        written = cleared.clone()
        increase[1, 8](written, 1.0)
        cleared.zero_()

        increase[1, 8](returned, 1.0)

        previous.copy_(moved)
        increase[1, 8](moved, 1.0)

        increase[1, 8](summed, 1.0)
        same = summed + torch.zeros_like(summed)
        summed.zero_()

        increase[1, 8](widened, 1.0)
        return written, returned[1:].clone(), same, widened.double().float()

    def run(function):
        inputs = [ramp() * n for n in range(1, 7)]
        outputs = function(*inputs)
        return outputs, [one.add_(100) for one in inputs]

    torch.testing.assert_close(run(by_inductor(step)), run(step), rtol=0, atol=0)


def test_inductor_keeps_a_written_copy_apart_from_its_source(ramp):
    def step(x):
        source = x * 2
        out = source.clone()
        chain[1, 1](out[1:], source)
        return out

    assert_as_eager(step, by_inductor(step), lambda: (ramp(),))


def test_inductor_passes_a_bool_that_is_computed_from_shapes(ramp):
    @nk.kernel
    def negate(out, flag):
        out[0] = ~flag  # -1 or -2 for an integer

    def step(x):
        negate[1, 1](x, len(x) > 5)

    compiled = by_inductor(step)
    for n in (4, 7, 3):
        assert_as_eager(step, compiled, lambda n=n: [ramp(n)])


def test_inductor_writes_through_a_view_with_another_dtype(ramp):
    def step(x):
        y, z = x + 1, (x + 2).view(2, 4).t()
        before = 2 * y
        increase[1, 8](y.view(torch.int32), 1)
        increase[1, 8](z[1].view(torch.int32), 1)
        old, copy = x.clone(), x.clone()
        increase[1, 8](copy.view(torch.int32), 2)
        increase[1, 8](x.view(torch.int32), 3)
        return before, y, z, old, copy

    assert_as_eager(step, by_inductor(step), lambda: [ramp()])


def test_inductor_leaves_an_input_alone_when_its_copy_is_written_as_another_dtype(ramp):
    def step(x):
        copy, bits = x.clone(), x.view(torch.int32).clone()
        increase[1, 8](copy.view(torch.int32), 1)
        increase[1, 8](bits, 2)
        return copy, bits

    assert_as_eager(step, by_inductor(step), lambda: [ramp()])


def test_inductor_writes_an_input_in_place(ramp):
    def step(x):
        chain[1, 1](x[:4], x[6:])
        return x[1:]

    x = ramp()
    result, (code,) = run_and_get_code(by_inductor(step), x)
    assert (x[0].item(), result.data_ptr()) == (7, x[1:].data_ptr())
    assert not re.search(r"= empty_strided_\w+\(", code)


def test_inductor_saves_the_old_values_of_a_written_input(ramp):
    class ScaleLater(torch.autograd.Function):
        @staticmethod
        def forward(ctx, weight, state):
            ctx.save_for_backward(state.clone())
            increase[1, 8](state, 1.0)
            return weight + 1

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.saved_tensors[0], None

    def loss(weight, state, other):
        total = weight * state.clone() + weight * (state + 1)
        increase[1, 8](state, 1.0)
        total = total + weight * state.clone()
        increase[1, 8](state, 1.0)
        return (total + ScaleLater.apply(weight, other)).sum()

    def run(function):
        weight, *states = ramp(requires_grad=True), ramp(), ramp()
        (function(weight, *states) + function(weight, *states)).backward()
        return weight.grad, states

    torch.testing.assert_close(run(by_inductor(loss)), run(loss), rtol=0, atol=0)


def test_inputs_may_be_parts_of_one_tensor(ramp, whole, backend):
    def step(out, x):
        chain[1, 1](out, x)

    def check(compiled, *starts):
        ours, theirs = ramp(12), ramp(12)
        compiled(*(ours[start : start + 4] for start in starts))
        step(*(theirs[start : start + 4] for start in starts))
        assert torch.equal(ours, theirs)

    with pytest.raises(Unsupported, match="two inputs"):
        check(whole(step), 1, 0)
    for starts in (6, 1), (0, 8):
        check(whole(step), *starts)
    torch._dynamo.reset()
    for starts in (1, 0), (2, 0), (0, 3):
        check(torch.compile(step, backend=backend), *starts)


def test_a_written_constant_is_no_longer_constant(ramp, whole):
    def step(x):
        total = torch.tensor([1.0], device=x.device)
        chain[1, 1](total, x[3:])
        return x * total.item()

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        assert_as_eager(step, whole(step), lambda: (ramp(),))


def test_kernels_of_one_name_are_told_apart_and_guarded(ramp, whole):
    def adding(amount):
        @nk.kernel
        def add(x):
            x[0] += amount

        return add

    one, other, x = adding(1), adding(10), ramp(1)
    step = whole(lambda: (one[1, 1](x), other[1, 1](x)))
    step()
    other = adding(100)  # As a later cell of a notebook does.
    step()
    assert x.item() == 112


@pytest.mark.parametrize("name", ["aot_eager", "inductor"])
def test_a_kernel_that_prints_is_never_dead_code(device, ramp, capsys, name):
    @nk.kernel
    def show(x):
        print(x[0])

    @nk.kernel
    def show_and_write(out, x):
        out[0] = x[1]
        print(x[1])

    def step(x):
        show[1, 1](x)
        show_and_write[1, 1](torch.empty_like(x), x)

    torch.compile(step, backend=name, fullgraph=True)(ramp())
    device.synchronize()
    assert list(map(float, capsys.readouterr().out.split())) == [0, 1]


def test_a_checked_kernel_reports(device, ramp, whole):
    @nk.kernel(checked=True)
    def past_the_end(x):
        x[x.size] = 1

    with pytest.raises(nk.KernelError, match="past_the_end"):
        whole(lambda x: past_the_end[1, 1](x + 1))(ramp())
        device.synchronize()


def test_an_autograd_function_is_one_graph_with_dynamic_shapes(ramp, whole, backend):
    loss = whole(lambda x: Square.apply(x + 1).sum(), dynamic=True)
    for n in (4, 300, 700):
        x = ramp(n, requires_grad=True)
        loss(x).backward()
        assert torch.equal(x.grad, 2 * (x + 1))
    assert backend.frame_count == 1


def test_a_tensor_that_requires_grad_is_refused_as_in_eager_mode(ramp, whole, backend):
    def step(x):
        assign[1, 8](torch.empty_like(x), x)

    x = ramp(requires_grad=True)
    with torch.no_grad():
        whole(step)(x)
    with pytest.raises(Unsupported, match="requires grad"):
        whole(step)(x)
    with pytest.raises(ValueError, match="requires grad"):
        torch.compile(step, backend=backend)(x)


def test_autograd_sees_writes_and_only_writes(ramp, whole):
    out, x = ramp(), ramp()
    whole(lambda: assign[1, 8](out, x))()
    assert (out._version > 0, x._version) == (True, 0)

    def overwrite_what_is_saved(weight, x):
        scale = x + 1
        product = weight * scale
        increase[1, 8](scale, 1.0)
        return product

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        whole(overwrite_what_is_saved)(ramp(requires_grad=True), x).sum().backward()


def test_inference_mode(ramp, whole):
    def step(x):
        chain[1, 1](x[1:], x)
        return Square.apply(x)

    with torch.inference_mode():
        assert_as_eager(step, whole(step), lambda: (ramp(12)[4:],))


def test_autocast_gives_the_kernel_what_it_would_in_eager_mode(ramp, whole):
    def step(x):
        with torch.autocast(x.device.type, torch.bfloat16):
            product = (x.view(2, 2) @ x.view(2, 2)).view(-1)
            out = torch.empty_like(product)
            assign[1, 4](out, product)
            return out

    compiled = whole(step)
    assert_as_eager(step, compiled, lambda: (ramp(4),))
    assert compiled(ramp(4)).dtype == torch.bfloat16


def with_default(table):
    @nk.kernel
    def look_up(out, table=table):
        out[0] = table[1]

    return look_up


BREAKS = {
    "nkcore's Array": lambda x, ours, host, stream, look_up: assign[1, 8](x, ours),
    "a NumPy array": lambda x, ours, host, stream, look_up: assign[1, 8](x, host),
    "a stream": lambda x, ours, host, stream, look_up: increase[1, 8, stream](x, 1.0),
    "the default of table": lambda x, ours, host, stream, look_up: look_up[1, 1](x),
    "views of one tensor": lambda x, *_: chain[1, 1](x.detach()[1:], x),
    "make that call last": lambda x, *_: increase[1, 8](x.view(torch.int32)[1:], 1),
    "only a kernel's launch": lambda x, *_: nk.fill(x, 3),
    "can be part of a graph": lambda x, *_: increase[1, 8].bind(x, 1.0),
}


@pytest.mark.parametrize("reason", BREAKS)
def test_what_cannot_be_an_operator_is_one_graph_break(ramp, first, whole, backend, reason):
    call, others = BREAKS[reason], (nk.full(8, 5, "f4"), np.ones(8, "f4"), first)
    look_up = with_default(ramp())

    def step(x):
        x = x + 1
        call(x, *others, look_up)
        return x * 2

    with pytest.raises(Unsupported, match=reason):
        whole(step)(ramp())
    torch._dynamo.reset()
    assert_as_eager(step, torch.compile(step, backend=backend), lambda: (ramp(),))
    # The views that the call makes are a graph of their own.
    assert backend.frame_count == 2 + (reason in ("views of one tensor", "make that call last"))


def test_no_frame_of_nkcore_or_numba_is_traced(ramp, backend):
    def twice(out, x):
        out[cuda.grid(1)] = 2 * x[cuda.grid(1)]

    def step(x):
        kernel, out = nk.kernel(twice, cache=False), nk.empty(8, "f4")
        with nk.ordering("strict"), nk.device().stream() as stream:
            stream.synchronize()
        kernel[1, 8](out, x)
        kernel[1, 8].bind(out[::-1], nk.asarray(x))()
        return out.to_torch()

    assert torch.compile(step, backend=backend)(ramp()).tolist() == list(range(14, -1, -2))
    assert files_traced() == {__file__}


def files_traced():
    traced = {code().co_filename for code in torch._dynamo.convert_frame.input_codes.seen}
    return {name for name in traced if not name.startswith(torch.__path__[0])}


def test_no_launcher_is_traced_under_a_frame_that_dynamo_skips(ramp, backend):
    out = nk.zeros(8, "f4")

    @torch.compiler.disable(recursive=False)
    def skipped():
        for _ in range(3):
            increase[1, 8](out, 1.0)

    torch.compile(lambda x: skipped() or x + 1, backend=backend)(ramp())
    assert files_traced() == {__file__}
    assert nk.compare(out, 3)


def test_a_graph_break_among_the_arguments(ramp, backend):
    def step(x):
        increase.forall(len(x))(x, torch._dynamo.graph_break() or 2.0)
        return x + 1

    assert_as_eager(step, torch.compile(step, backend=backend), lambda: (ramp(),))


def test_a_kernels_own_errors_are_those_of_eager_mode(ramp, whole, backend):
    with pytest.raises(TypeError, match="takes 2 arguments, not 1"):
        torch.compile(lambda x: increase[1, 8](x), backend=backend)(ramp())
    with pytest.raises(ValueError, match="block size 2000"):
        whole(lambda x: increase[1, 2000](x, 1.0))(ramp())


CACHED = """
    import torch._dynamo  # Before nkcore, unlike in the other tests.
    import nkcore as nk
    from numba import cuda
    from torch._dynamo.utils import counters

    @nk.kernel
    def edited(a, b):
        a[0] = b[0] + {amount}

    @nk.kernel
    def reversed(a, b):
        {reversed}

    for kernel in edited, reversed:
        a, b = torch.tensor([[1.0], [2.0]], device=nk.device().kind).unbind()
        a, b = a.clone(), b.clone()
        torch.compile(lambda a, b: kernel[1, 1](a, b), fullgraph=True)(a, b)
        hits = counters["inductor"]["fxgraph_cache_hit"]
        print(int(a), int(b), a._version > 0, b._version > 0, hits)
"""


def test_the_disk_cache_follows_an_edited_kernel(tmp_path):
    def run(**parts):
        script = textwrap.dedent(CACHED).format(**parts)
        quick = {"TORCHINDUCTOR_VEC_ISA_OK": "0", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        result = python("-c", script, TORCHINDUCTOR_CACHE_DIR=str(tmp_path), **quick)
        assert result.returncode == 0, result.stderr
        return result.stdout.splitlines()

    before = run(amount=10, reversed="a[0] = b[0]")
    after = run(amount=20, reversed="b[0] = a[0]")
    assert before == ["12 2 True False 0", "2 2 True False 0"]
    assert after == ["22 2 True False 1", "1 1 False True 1"]


@pytest.mark.gpu
def test_reduce_overhead_replays_launches_in_both_passes(ramp, monkeypatch):
    loss = torch.compile(
        lambda x: Square.apply(x + 1).sum(), fullgraph=True, mode="reduce-overhead"
    )
    for step in range(5):  # A warm-up, a recording and replays.
        x = (ramp() + step).requires_grad_()
        result = loss(x)
        result.backward()
        assert result.item() == ((x + 1) ** 2).sum().item()
        assert torch.equal(x.grad, 2 * (x + 1))
        del result, x
    assert not counters["inductor"]["cudagraph_skips"]
    monkeypatch.setattr(operators, "_launches", {})  # A replay does not look its kernels up.
    loss(ramp().requires_grad_()).backward()


@pytest.mark.gpu
def test_reduce_overhead_does_not_replay_an_old_float_or_lose_a_report(device, ramp, capsys):
    @nk.kernel
    def show(x):
        print(x[0])

    def step(x, amount):
        x = x + 1
        increase[1, 8](x, amount)
        show[1, 1](x)
        return x * 2

    compiled = torch.compile(step, fullgraph=True, mode="reduce-overhead")
    amounts = [0.5, 1.5, 1.5, 1.5, 1.5, 2.5]
    for amount in amounts:
        assert compiled(ramp(), amount).tolist() == ((ramp() + 1 + amount) * 2).tolist()
    device.synchronize()
    assert [float(word) - 1 for word in capsys.readouterr().out.split()] == amounts


@cuda.jit(device=True)
def halved(x):
    return x / 2


@nk.kernel(promotion="numpy", specialize=True)
def choose_target(a, b, WHICH: nk.Const, then, bias=None, dtype: nk.Const = np.float32):
    i, j = cuda.grid(2)
    if i < a.shape[0] and j < a.shape[1]:
        value = dtype(then(5.0) + (0 if bias is None else bias[j]))
        if WHICH == 2:
            a[i, j] = value
        else:
            b[i, j] = value


def test_constants_keywords_none_and_functions_stay_in_the_graph(device):
    def step(x, bias):
        a, b = x.clone(), x.clone()
        launch = choose_target.forall(x.shape)
        launch(a, b, then=halved, WHICH=x.shape[0], bias=bias, dtype=torch.int32)
        return a + 10 * b

    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows, has_bias, expected in (2, False, 12), (3, False, 21), (2, True, 13):
        x = torch.ones(rows, 5, device=device.kind)
        assert (compiled(x, x[0].clone() if has_bias else None) == expected).all()
