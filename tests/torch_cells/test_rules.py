"""Every rule against PyTorch, at ordinary points and at kinks and ties."""

import pytest

torch = pytest.importorskip("torch")

import jax  # noqa: E402
import numpy as np  # noqa: E402
from torch.nn import functional as F  # noqa: E402

from nerv_jax.torch import rules  # noqa: E402
from nerv_jax.torch.recording import Recording  # noqa: E402
from nerv_jax.torch.replay import replay  # noqa: E402

X = torch.tensor([[0, 1, -1, 0.3], [3, 3, -3, 0.5], [0, 0, 0, 0], [-0.7, 25, 6, -2.5]])
Y = torch.tensor([[0, 2, -1, 0.4], [1, 3, 2, -0.5], [0.2, -1, 0, 4], [1.5, 0.1, -2, 0.9]])
IDS = torch.tensor([[2, 0], [1, 3], [0, 1], [3, 2]])
SMOOTH = "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sin cos tan sinh cosh tanh asin acos atan"
SMOOTH += " asinh atanh erf erfc reciprocal sigmoid"
KINKED = "abs neg sign sgn floor ceil trunc round relu tril triu t diagonal"
ACTIVATIONS = "silu mish glu gelu elu selu celu leaky_relu softplus softshrink hardtanh relu6"
ACTIVATIONS += " hardsigmoid hardswish logsigmoid softsign normalize"
REDUCTIONS = "sum mean prod amax amin logsumexp cumsum cumprod argmax argmin max min var std"


def written(x, y):
    z = x * 1
    view, detached = z.t()[1:], z.detach()
    z[:, 1] = y[0]
    z[::2, ::3] += y[:2, :2]
    z[z > 2] = 0.5
    z[IDS[:2, 0], IDS[:2, 1]] = y[0, :2]
    view[0, 0].mul_(3)
    z.view(-1).tanh_()
    fresh = torch.tensor([1.0, 2, 3, 4])
    fresh += x[0]
    return z, view, detached * y, fresh, (x * 1).zero_(), (x * 1).unsqueeze_(0).transpose_(1, 2)


def unseen(x, y):
    with torch.no_grad():
        z = x * y
    return z * x, x.data * y, x.detach() * y


CASES = {
    "smooth": lambda x, y: [getattr(torch, f)(y.sin() / 3 + 0.5) for f in SMOOTH.split()],
    "kinked": lambda x, y: [getattr(torch, f)(x) for f in KINKED.split()],
    "activations": lambda x, y: [getattr(F, f)(x) for f in ACTIVATIONS.split()],
    "options": lambda x, y: [
        *(F.gelu(x, approximate="tanh"), F.softplus(x, 2, 1), F.elu(x, 0.3), F.celu(x, 2)),
        *(F.threshold(x, 1, 7), F.prelu(x, y[0]), x.softmax(0), x.log_softmax(-1)),
        *(x.clamp(0, 1), x.clamp(min=y), x.clamp_min(0), x.clamp_max(3), (x * x + 2).acosh()),
    ],
    "two operands": lambda x, y: [
        *(x.add(y, alpha=2), x.sub(y, alpha=3), 1.5 - x, x * 0.1, x / (y + 5), 2 / (y + 5)),
        *(x**2, x**3.0, 2**y, (y + 5) ** 0.7, (y + 5) ** y, x.maximum(y), x.minimum(y)),
        *(x.addcmul(y, x, value=2), x.addcdiv(y, y + 5), x.lerp(y, 0.3), x.lerp(y, y)),
        *(x.atan2(y + 5), x.logaddexp(y), x % 1.5, x.fmod(2), x.detach() // 2),
        *(x.div(2, rounding_mode="trunc"), x.detach().heaviside(y.detach()), x.max(y)),
    ],
    "types": lambda x, y: [
        *(x.long() / 2, x.long() * 0.5, x.long().div(2, rounding_mode="trunc"), x.int() % 3),
        *(x.double() + y, x * y[0, 1].double(), (x > 0) + y, (x > 0).sum(1), x.long() > 0.5),
        *(x.long() * 2**40, x.long().exp2(), (x > 0) * (y > 0), x.bfloat16().float(), x > 0.3),
    ],
    "logic": lambda x, y: [
        *(x == y, x != 0, x < y, x <= 0.5, x >= y, x.isnan(), (x > 0).any(1), (x >= 0).all()),
        *(~(x > 0) & (y > 0) | (x > y) ^ (y > 1), x.logical_not(), x.logical_and(y)),
        *(x.logical_or(y), x.logical_xor(y), torch.where(x > y, x, 2.0), x.masked_fill(y > 0, 3)),
    ],
    "reductions": lambda x, y: [getattr(torch, f)(x, 1) for f in REDUCTIONS.split()],
    "whole reductions": lambda x, y: [
        *(x.sum(), x.mean((0, 1), True), x.max(), x.min(), x.argmax(), x.var(correction=0)),
        *(x.norm(p, dim=1) for p in (0, 1, 2, 3, np.inf)),
        *x.max(-1, keepdim=True),
    ],
    "products": lambda x, y: [
        *(x @ y, x @ y[0], x[0] @ y, x[1] @ y[1], x[None] @ y[None], F.linear(x, y, y[0])),
        *(x.addmm(x, y, beta=0.5, alpha=2), x[0].addmv(x, y[1]), x.baddbmm(x[None], y[None])),
        *(F.mse_loss(x, y, reduction=how) for how in ("none", "mean", "sum")),
        F.scaled_dot_product_attention(y, y, x, X > 0),
        torch.einsum("bi,bj->bij", x, y),
        F.conv1d(x[None], y.view(4, 2, 2), y[0], stride=2, padding=1, groups=2),
        F.conv2d(x[None, None], y[None, None, :2, :2], dilation=2),
    ],
    "norms": lambda x, y: [
        *(F.layer_norm(y, [4], x[0], x[1]), F.layer_norm(y, [4, 4]), F.rms_norm(y, [4], x[0])),
        *(F.group_norm(y[None], 2, x[0], x[1]), F.instance_norm(y[None])),
        F.batch_norm(y, None, None, x[0], x[1], training=True),
        F.batch_norm(x, Y[0], Y[1].abs(), y[0], y[1]),
    ],
    "layout": lambda x, y: [
        *(x.t().reshape(2, 8), x[None].permute(2, 0, 1).squeeze(), x[0].expand(3, 4), x[...]),
        *(x.flip(0), x.roll(1, 1), x.roll(3), x.repeat(2, 1, 2), x[1:-1, ::3], x[:, -1], x[3:1]),
        *(*x.unbind(1), *x.chunk(3, -1), *x.split([1, 3]), *x.unsafe_split_with_sizes([3, 1])),
        *(torch.cat([x, y], -1), torch.stack([x, y], 1), F.pad(x, (1, -1, 0, 2), value=3)),
        *(*x.unsafe_chunk(2), x.clone()),
    ],
    "indices": lambda x, y: [
        *(x[IDS], x[:, IDS[0] - 3], x.index_select(1, IDS[:, 0]), x.gather(1, IDS)),
        *(
            F.embedding(IDS, x, padding_idx=1),
            x.scatter(1, IDS, 2.0),
            x.scatter_add(0, IDS, y[:, 2:]),
        ),
        x.scatter(1, IDS, y[:, :2]),
    ],
    "fills": lambda x, y: [
        *(torch.zeros(2), torch.ones(2), torch.full((2,), 3), x.new_zeros(2), x.new_ones(2)),
        *(x.new_full((2,), 4), torch.zeros_like(x), torch.ones_like(x), torch.full_like(x, 2)),
        *(torch.empty(4).copy_(x[0]), torch.empty_like(x).fill_(2), x.new_empty(2).zero_()),
        x @ torch.eye(4) + torch.arange(4),
    ],
    "in place": written,
    "unseen by autograd": unseen,
}


def recorded(case):
    cell = lambda carry, x: (None, list(map(torch.Tensor.clone, flat(case(*x)))))  # noqa: E731
    return Recording([]).take(cell, None, [x[None].clone().requires_grad_() for x in (X, Y)])


def flat(values):
    return [x for own in values for x in ([own] if torch.is_tensor(own) else own)]


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_are_pytorchs(name):
    recording = recorded(CASES[name])
    tape, given = recording.tape, [x.clone().requires_grad_() for x in (X, Y)]
    expected = flat(CASES[name](*given))
    weights = [np.cos(np.arange(y.numel()) + n).reshape(y.shape) for n, y in enumerate(expected)]

    def total(*frames):
        known = {name: x.numpy() for name, x in recording.captured.items()}
        known |= zip([*tape.frames, *tape.numbers], [*frames, *recording.numbers], strict=True)
        known = replay(tape, tape.entries, jax.tree.map(jax.numpy.asarray, known))
        outputs = [known[name] for name in tape.outputs]
        return sum((y * w).sum() for y, w in zip(outputs, weights, strict=True)), outputs

    with jax.enable_x64():
        gradients, outputs = jax.jit(jax.grad(total, (0, 1), has_aux=True))(X.numpy(), Y.numpy())
    torch.testing.assert_close(list(map(torch.from_dlpack, outputs)), expected)
    plain = sum((y * torch.tensor(w)).sum() for y, w in zip(expected, weights, strict=True))
    wanted = torch.autograd.grad(plain, given, materialize_grads=True)
    torch.testing.assert_close(
        tuple(map(torch.from_dlpack, gradients)), wanted, rtol=1e-4, atol=1e-4
    )


def test_no_rule_goes_untested():
    used = {entry.operation for case in CASES.values() for entry in recorded(case).tape.entries}
    assert set(rules.RULES) - used == set(rules.DRAWS)  # which have a test of their own
