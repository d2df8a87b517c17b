import random
import sys
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch")

import jax  # noqa: E402
from torch import nn  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

import nerv_jax as nj  # noqa: E402
from nerv_jax.torch import compiled, function, loops  # noqa: E402
from tests.torch_cells.twins import assert_twins, drawn, python_loop, results  # noqa: E402

H, XS = drawn(0, 3, 4), drawn(1, 7, 3, 4)
DIRECT = loops.Direct if nj.Tuning().expects_native_loop() else loops.Pieces


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def roads(monkeypatch):
    """The class of each loop that is compiled."""
    found = []

    def loop_of(step, reverse):
        found.append(type(loop := loops.loop_of(step, reverse)))
        return loop

    monkeypatch.setattr(function, "_PROGRAMS", OrderedDict())
    monkeypatch.setattr(compiled, "loop_of", loop_of)
    return found


class Cell(nn.Module):
    """`step(self, carry, x)`, with the given attributes."""

    def __init__(self, step, **parts):
        super().__init__()
        self.step = step
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, carry, x):
        return self.step(self, carry, x)


def simple(**parts):
    def step(self, h, x):
        h = self.act(self.linear(h) * self.gain + x)
        return h, h

    return Cell(step, **{"linear": nn.Linear(4, 4), "gain": 0.5, "act": nn.Tanh()} | parts)


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(context, voltage, slope):
        context.save_for_backward(voltage)
        context.slope = slope
        return (voltage > 0).float()

    @staticmethod
    def backward(context, error):
        error = error.clone()
        error[context.saved_tensors[0].abs() > 2] = 0
        return error / (1 + context.slope * context.saved_tensors[0].abs()) ** 2, None


class Pair(torch.autograd.Function):
    """Keeps a result, has one without a gradient, and leaves a broadcast to autograd."""

    @staticmethod
    def forward(context, factor, x, scale):
        y, signs = (x * scale).tanh(), x > 0
        context.save_for_backward(y, signs)
        context.mark_non_differentiable(signs)
        return y, signs, x * factor

    @staticmethod
    def backward(context, first, _, second):
        y, signs = context.saved_tensors
        return None, first * y + second * signs, first - second


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda x: x)
    setup_context = staticmethod(lambda *_: None)
    backward = staticmethod(lambda _, error: -error)


def spiking(self, carry, x):
    voltage, spikes = carry
    voltage = 0.9 * voltage + x + self.linear(spikes)
    spikes = Spike.apply(voltage - 1, self.slope)
    voltage -= spikes.detach()
    return (voltage, spikes), spikes


def paired(self, h, x):
    y, signs, z = Pair.apply(0.5, Reversed.apply(h + x), self.scale)
    z *= signs
    return y + z, Reversed.apply(Reversed.apply(z) * Reversed.apply(self.scale))


def test_an_lstm_cell_is_called_directly(roads):
    cell = Cell(lambda self, s, x: (s := self.lstm(x, s), s[0]), lstm=nn.LSTMCell(4, 16))
    assert_twins(cell, (drawn(2, 3, 16), drawn(3, 3, 16)), XS)
    assert roads == [DIRECT, DIRECT]


def test_joined_operands_and_weights_that_are_worked_out_are_called_directly(roads):
    def step(self, h, x):
        h = (self.linear(torch.cat([x, h], 1)) * self.gain + h @ (self.a @ self.b)).tanh()
        return h, (h, h)

    parts = {name: nn.Parameter(drawn(n, 4, 4).detach()) for n, name in enumerate("ab")}
    linear = nn.utils.parametrizations.weight_norm(nn.Linear(8, 4))
    cell = Cell(step, linear=linear, gain=0.5, **parts)
    assert_twins(cell, H, XS, tolerance=1e-3)
    assert roads == [DIRECT, DIRECT]
    first, second = nj.torch.scan(cell, H, XS)[1]
    assert first.data_ptr() != second.data_ptr()


@pytest.mark.parametrize("is_native", [True, False])
def test_xla_runs_any_length_in_pieces(is_native, roads, monkeypatch):
    if not is_native:
        monkeypatch.setattr(loops.choice, "native_plan", lambda *_: "this test says so")

    def step(self, h, x):
        h = (self.linear(h) / x + self.linear(x.log())).tanh()  # a frame of zeros would give NaN
        return h, (h, x.exp())

    cell = Cell(step, linear=nn.Linear(4, 4))
    for steps in (1, 64, 150):
        assert_twins(cell, H, (drawn(steps, steps, 3, 4).sigmoid() + 1), tolerance=1e-3)
    assert roads[0] is loops.Pieces and len(roads) == 2


def test_an_error_may_be_a_view_or_a_zero_without_memory():
    cell, error = simple(), drawn(2, 3, 7, 4).detach().transpose(0, 1)
    negated = torch.complex(error, error).conj().imag
    for scale in (lambda ys: ys * error, lambda ys: ys.sgn() + 0, lambda ys: ys):
        found = [
            torch.autograd.grad(scale(scan(cell, H, negated)[1]), cell.linear.weight, negated)
            for scan in (nj.torch.scan, python_loop)
        ]
        torch.testing.assert_close(*found)


def test_a_sparse_error_is_taken_and_a_batch_of_errors_refused():
    cell, error = simple(), XS.detach().relu()
    ours, plain = (scan(cell, H, XS)[1] for scan in (nj.torch.scan, python_loop))
    found = torch.autograd.grad(ours, H, error.to_sparse(), retain_graph=True)
    torch.testing.assert_close(found, torch.autograd.grad(plain, H, error))
    with pytest.raises(nj.NervError, match="without memory of its own"):
        torch.autograd.grad(ours, H, torch.stack([error] * 2), is_grads_batched=True)


def test_a_part_of_the_carry_that_never_changes_is_kept_once():
    def step(carry, x):
        memory, h = carry
        h = ((h + x) @ memory.t()).softmax(1) @ memory
        return (memory, h), h

    memory, sizes = drawn(2, 500, 4), []
    assert_twins(step, (memory, H), XS)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.shape), lambda x: x):
        assert nj.torch.scan(step, (memory, H), XS)[0][0] is memory
    assert (500, 4) in sizes and (len(XS), 500, 4) not in sizes


def test_an_index_out_of_range_gives_nan_however_large():
    def step(_, ids):
        return None, [H[ids], H.index_select(0, ids), H.gather(0, ids[:, None])]

    for ys in nj.torch.scan(step, None, torch.tensor([[1], [3], [2**32 + 1], [-(2**40)]]))[1]:
        assert ys.flatten(1).isnan().all(1).tolist() == [False, True, True, True]


def test_a_new_thread_keeps_pytorchs_number_of_threads():
    def work():
        nj.torch.scan(lambda h, x: (h + x, h), H, XS)
        return torch.get_num_threads()

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with ThreadPoolExecutor() as pool:
            assert pool.submit(work).result() == 1
    finally:
        torch.set_num_threads(threads)


def test_what_the_loss_does_not_need_gets_zeros():
    unused = drawn(2, 4)
    last, ys = nj.torch.scan(lambda h, x: (h * 2, x * unused), H, XS)
    found = torch.autograd.grad(last.sum(), [H, XS, unused], retain_graph=True)
    torch.testing.assert_close(found, (torch.full_like(H, 2**7), XS * 0, unused * 0))
    torch.testing.assert_close(torch.autograd.grad(ys.sum(), H)[0], H * 0)


def test_a_gru_cell_with_ids_and_trees():
    def step(self, carry, x):
        h = self.gru(self.table(x["ids"]), carry["h"])
        h = torch.where(x["mask"][:, None], h, carry["h"])
        return {"h": h, "count": carry["count"] + 1}, [h.argmax(1), None, (h, x["mask"])]

    cell = Cell(step, gru=nn.GRUCell(5, 4), table=nn.Embedding(6, 5, padding_idx=0))
    xs = {"ids": torch.randint(6, (7, 3)), "mask": XS[..., 0] > -0.5}
    assert_twins(cell, {"h": H, "count": torch.tensor(2**40)}, xs)


def test_a_function_with_tensors_from_outside():
    weight = drawn(2, 4, 4)
    context = Spike.apply(weight[0], 2.0) * 2

    def step(h, x):
        turn = torch.linalg.matrix_exp(weight - weight.t())  # it has no rule, and needs none
        h = (h @ turn + x * context).tanh() * weight[0, 0].item()
        return h, h

    assert_twins(step, H, XS, [weight])


def test_spikes_with_their_own_backward_which_may_change():
    cell = Cell(spiking, linear=nn.Linear(4, 4), slope=2.0)
    for cell.slope in (2.0, 5.0):
        assert_twins(cell, (H, torch.zeros(3, 4)), XS)


def test_functions_of_many_shapes():
    assert_twins(Cell(paired, scale=nn.Parameter(drawn(2, 4).detach())), H, XS)


def test_batch_norm_keeps_its_statistics_and_follows_eval():
    cell = simple(act=nn.Sequential(nn.BatchNorm1d(4), nn.Tanh()))
    assert_twins(cell, H, XS, tolerance=2e-3)
    assert cell.act[0].num_batches_tracked == len(XS)
    assert_twins(cell.eval(), H, XS)


def test_new_lengths_weights_and_numbers_compile_nothing(roads):
    cell = simple(act=nn.Sequential(nn.LayerNorm(4), nn.Tanh()))
    optimiser = torch.optim.SGD(cell.parameters(), 0.1)
    assert_twins(cell, H, XS)
    for steps in (1, 32, 33, 70):
        optimiser.zero_grad()
        python_loop(cell, H, XS)[1].sum().backward()
        optimiser.step()
        cell.gain *= 0.9
        assert_twins(cell, H, drawn(steps, 3, steps, 4).transpose(0, 1), tolerance=1e-3)
    assert roads == [DIRECT, DIRECT]


def test_every_change_to_the_cell_is_followed():
    cell = simple()
    changes = [
        lambda: None,
        lambda: cell.linear.weight.data.mul_(2),
        lambda: setattr(cell, "linear", nn.Linear(4, 4)),
        lambda: setattr(cell, "act", nn.Hardtanh(-0.5, 0.5)),
        lambda: setattr(cell.act, "max_val", 0.7),
        lambda: cell.linear.register_forward_hook(lambda _, __, y: -y),
        lambda: cell.linear.bias.requires_grad_(False),
        lambda: nn.utils.parametrizations.weight_norm(cell.linear),
    ]
    for change in changes:
        change()
        assert_twins(cell, H, XS)


def test_dropout_is_new_at_each_step_and_follows_the_seed_and_eval():
    cell = Cell(lambda self, h, x: (h, self.drop(x)), drop=nn.Dropout(0.25))
    xs = torch.ones(20, 10, 50, requires_grad=True)

    def run(seed):
        torch.manual_seed(seed)
        return nj.torch.scan(cell, None, xs)[1]

    ys = run(0)
    assert ys.unique().tolist() == pytest.approx([0, 4 / 3]) and abs(ys.mean() - 1) < 0.03
    assert len(ys.unique(dim=0)) == len(ys) and ys.equal(run(0)) and not ys.equal(run(1))
    assert torch.autograd.grad(ys.sum(), xs)[0].allclose(ys)
    cell.eval()
    assert run(0).equal(xs)


def test_random_numbers_have_pytorchs_distributions():
    def step(_, x):
        new, size = torch.empty_like, x.shape
        return None, [
            *(torch.rand(size), torch.rand_like(x), torch.randn(size), torch.randn_like(x)),
            *(x.bernoulli(), new(x).bernoulli_(0.8), new(x).uniform_(-1, 2), torch.normal(x, 2)),
            *(new(x).exponential_(2), new(x).normal_(1, 0.5), torch.normal(1, 2, size)),
        ]

    xs, levels = torch.full((16, 1000), 0.3), torch.tensor([0.1, 0.4, 0.6, 0.9])
    ours, plain = (
        torch.stack(f(step, None, xs)[1]).flatten(1) for f in (nj.torch.scan, python_loop)
    )
    torch.testing.assert_close(
        ours.quantile(levels, 1), plain.quantile(levels, 1), atol=0.15, rtol=0
    )


@pytest.mark.parametrize("dtype, tolerance", [(torch.float64, 1e-11), (torch.bfloat16, 0.1)])
def test_other_number_types(dtype, tolerance):
    given = drawn(0, 3, 4, dtype=dtype), drawn(1, 5, 3, 4, dtype=dtype)
    assert_twins(simple(gain=0.3).to(dtype), *given, tolerance=tolerance)
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode):
    cell = Cell(lambda self, s, x: (s := self.lstm(x, s), s[0]), lstm=nn.LSTMCell(4, 4))
    with mode():
        ours, plain = (scan(cell, (H, H), XS) for scan in (nj.torch.scan, python_loop))
    torch.testing.assert_close(ours, plain)
    assert not ours[1].requires_grad


def test_no_step_past_the_last_makes_a_nan():
    scale = torch.tensor(1.0, requires_grad=True)
    step = lambda h, x: (h - 1, (h * x * scale).log())  # noqa: E731
    assert_twins(step, torch.tensor(3.0), torch.ones(3), [scale])


def test_an_output_that_the_loss_leaves_out_makes_no_nan():
    step = lambda h, x: (h * x, (h, (h - h).sqrt()))  # noqa: E731
    totals = (scan(step, H, XS)[1][0].sum() for scan in (nj.torch.scan, python_loop))
    torch.testing.assert_close(*(torch.autograd.grad(total, [H, XS]) for total in totals))


def test_under_autocast():
    cell = simple()
    with torch.autocast("cpu"):
        assert_twins(cell, H, XS, tolerance=0.1)


@pytest.mark.slow
def test_inside_torch_compile():
    cell = simple()
    outer = torch.compile(lambda h: nj.torch.scan(cell, h * 2, XS), backend="aot_eager")
    torch.testing.assert_close(outer(H), python_loop(cell, H * 2, XS))


def thread_ids():
    return {path.name for path in Path("/proc/self/task").iterdir()}


def test_a_large_cell_runs_on_pytorchs_threads_however_many_it_has(monkeypatch):
    if sys.platform != "linux" or (threads := torch.get_num_threads()) == 1:
        pytest.skip("needs Linux and two threads")
    wanted, run = [], loops.THREADS.run
    monkeypatch.setattr(loops.THREADS, "run", lambda *given: wanted.append(given[1]) or run(*given))
    cell, given = simple(linear=nn.Linear(128, 128)), (drawn(0, 32, 128), drawn(1, 40, 32, 128))
    assert_twins(cell, *given, tolerance=1e-3)
    before, expected = thread_ids(), results(nj.torch.scan, cell, *given)[0]
    assert max(wanted) > 1 and thread_ids() <= before
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            torch.testing.assert_close(nj.torch.scan(cell, *given), expected, rtol=0, atol=0)
    finally:
        torch.set_num_threads(threads)


def test_pytorchs_threads_can_leave_for_xlas_and_come_back():
    if sys.platform != "linux" or (threads := torch.get_num_threads()) == 1:
        pytest.skip("needs Linux and two threads")
    torch.ones(1 << 20).sum()
    before = thread_ids()
    loops.THREADS.dismiss()
    assert any(before - thread_ids() for _ in range(100_000))  # a thread takes a moment to go
    assert torch.ones(1 << 20).sum() == 1 << 20 and torch.get_num_threads() == threads


def test_a_cell_is_recorded_on_one_thread_and_the_others_come_back_after_an_error():
    def cell(h, x):
        raise LookupError(torch.get_num_threads())

    if sys.platform != "linux" or (threads := torch.get_num_threads()) == 1:
        pytest.skip("needs Linux and two threads")
    with pytest.raises(LookupError, match=r"^1$"):
        nj.torch.scan(cell, H, drawn(1, 5, 3, 4))
    assert torch.get_num_threads() == threads


def test_tensors_may_be_changed_in_place_after_the_call():
    cell, xs = simple(), drawn(1, 32, 3, 4)
    expected = torch.autograd.grad(python_loop(cell, H, xs)[1].sum(), [xs, cell.linear.weight])
    h, given = H.clone(), xs.clone()
    last, ys = nj.torch.scan(cell, h, given)
    with torch.no_grad():
        for tensor in (h, given, cell.linear.weight):
            tensor.zero_()
    ys += 1
    last += 1
    torch.testing.assert_close(torch.autograd.grad(ys.sum(), [xs, cell.linear.weight]), expected)


def test_under_a_checkpoint():
    def scan(*given):
        return checkpoint(nj.torch.scan, *given, use_reentrant=False)

    cell = simple()
    torch.testing.assert_close(results(scan, cell, H, XS), results(python_loop, cell, H, XS))


def stashing(self, h, x):
    self.last = x + self.last
    return h, self.last


def counting(self, h, x):
    self.count += 1
    return h, x if self.count < 5 else -x


def delaying(self, h, x):
    self.line.append(x)
    return h, self.line.pop(0) + x


def hooked():
    cell = simple()
    cell.linear.register_full_backward_hook(lambda *_: None)
    return cell


TICKS, STASH = iter(range(1000)), []
REFUSED = {
    "value into Python": lambda h, x: (h if x.sum() > 0 else -h, x),
    "tensor's value into Python": lambda h, x: (h, torch.tensor(x.tolist())),
    "shares memory": lambda h, x: (h, torch.from_numpy(x.detach().numpy())),
    "uses aten.sort": lambda h, x: (h, x.sort()[0]),
    "depends on values": lambda h, x: (h, x[x > 0].sum()),
    "Python's random": lambda h, x: (h, x if random.random() < 2 else h),
    "complex numbers": lambda h, x: (h, x * 1j),
    "calls register_hook": lambda h, x: (h.register_hook(torch.neg) and h, x),
    "through .data": lambda h, x: (h + h.data.clamp_(0, 1), x),
    "generator of its own": lambda h, x: (h, torch.rand(2, generator=torch.Generator())),
    "from outside, with gradients": lambda h, x, total=torch.zeros(3, 4): (h, total.add_(h)),  # noqa: B008
    "outside the carry": lambda h, x: (h, x * float(next(TICKS))),
    "does not repeat itself": lambda h, x: (h, x * next(TICKS)),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_traced_is_refused_with_its_line(cause):
    with pytest.raises(nj.NervError, match=cause) as refusal:
        nj.torch.scan(REFUSED[cause], H, XS)
    line = REFUSED[cause].__code__.co_firstlineno
    assert str(refusal.value).startswith(f"{__file__}:{'' if 'random' in cause else line}")


@pytest.mark.parametrize(
    "cause, cell, carry, xs",
    [
        ("changes self.last", Cell(stashing, last=torch.zeros(3, 4)), H, torch.zeros(7, 3, 4)),
        ("changes self.count", Cell(counting, count=0), H, XS),
        ("changes self.line", Cell(delaying, line=[torch.zeros(3, 4)] * 3), H, XS),
        ("changes argument 0.count", partial(counting, SimpleNamespace(count=0)), H, XS),
        ("changes STASH", lambda h, x: (STASH.append(x) or h, x), H, XS),
        ("complex numbers", lambda h, x: (h, x), H, XS * 1j),
        ("backward hook", hooked(), H, XS),
        ("a pair", nn.GRUCell(4, 4), H, XS),
        ("returns a float", lambda h, x: (h, 1.0), H, XS),
        (r"carry of \[\(\(4,\).* into one of \[\(\(3, 4\)", lambda h, x: (h + x, x), H[0], XS),
        ("part of carry must be a tensor", simple(), 0.0, XS),
        ("on the CPU", simple(), H, XS.to("meta")),
        ("at least one step", simple(), H, XS[:0]),
        ("one first axis", simple(), H, (XS, XS[1:])),
    ],
)
def test_other_refusals(cause, cell, carry, xs):
    with pytest.raises(nj.NervError, match=cause):
        nj.torch.scan(cell, carry, xs)


def test_a_cell_that_turns_unrepeatable_is_refused_though_its_tape_is_known():
    def step(self, h, x):
        return h, x if not self.training or random.random() < 2 else h

    cell = Cell(step).eval()
    assert nj.torch.scan(cell, H, XS)[1].equal(XS)
    with pytest.raises(nj.NervError, match="Python's random"):
        nj.torch.scan(cell.train(), H, XS)


def test_a_second_derivative_is_refused():
    with pytest.raises(nj.NervError, match="first derivatives only"):
        torch.autograd.grad(nj.torch.scan(simple(), H, XS)[1].sum(), XS, create_graph=True)
