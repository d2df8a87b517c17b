import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nerv_jax as nj
from nerv_jax.errors import DataError
from tests.support import assert_close, normal

X, LENGTHS = normal(0, 6, 3, 2), np.array([6, 1, 4])
WEIGHTS = normal(1, 2, 16), normal(2, 4, 16), normal(3, 16)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_values_and_gradients_equal_pytorch_with_lengths_and_a_state(kind, reverse):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    peer = getattr(torch.nn, kind)(2, 4, bidirectional=True)
    side, suffix = int(reverse), "_reverse" * reverse
    own = [
        getattr(peer, f"{name}_l0{suffix}")
        for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
    ]
    first = [torch.randn(2, 3, 4, requires_grad=True) for _ in range(2 if kind == "LSTM" else 1)]
    packed = torch.nn.utils.rnn.pack_padded_sequence(torch.tensor(X), LENGTHS, enforce_sorted=False)
    outputs, last = peer(packed, tuple(first) if kind == "LSTM" else first[0])
    outputs = torch.nn.utils.rnn.pad_packed_sequence(outputs)[0].chunk(2, -1)[side]
    total = outputs.sin().sum() + (last[-1] if kind == "LSTM" else last)[side].sum()
    total.backward()

    w_in, w_state, b_in, b_state = (value.detach().numpy().T for value in own)

    def ours(w_state, state):
        options = {"lengths": LENGTHS, "reverse": reverse}
        if kind == "LSTM":
            y, (_, last) = nj.lstm(X, w_in, w_state, b_in + b_state, state=state, **options)
        else:
            bias = b_in + np.pad(b_state[:8], (0, 4))
            y, last = nj.gru(X, w_in, w_state, bias, b_state[8:], state=state[0], **options)
        return jnp.sin(y).sum() + last.sum()

    state = [value[side].detach().numpy() for value in first]
    expected = total.item(), (own[1].grad.numpy().T, [value.grad[side].numpy() for value in first])
    assert_close(jax.jit(jax.value_and_grad(ours, (0, 1)))(w_state, state), expected)


def test_a_reset_starts_from_zero_and_vmap_works():
    resets = np.arange(6)[:, None] == np.full(3, 2)
    state = (np.ones((3, 4)),) * 2
    batched = jax.vmap(lambda x: nj.lstm(x, *WEIGHTS, state=state, resets=resets)[0])(
        np.stack([X, -X])
    )
    expected = [nj.lstm(-X[:2], *WEIGHTS, state=state)[0], nj.lstm(-X[2:], *WEIGHTS)[0]]
    assert_close(batched[1], np.concatenate(expected))


def test_lengths_may_be_closed_over():
    lengths = jnp.asarray(LENGTHS)
    y, _ = jax.jit(lambda x: nj.lstm(x, *WEIGHTS, lengths=lengths))(X)
    assert (np.asarray(y) != 0).any(axis=2).sum(axis=0).tolist() == LENGTHS.tolist()


def test_wrong_shapes_are_named():
    with pytest.raises(DataError, match=r"input_weight has shape \(16, 2\)"):
        nj.lstm(X, WEIGHTS[0].T, WEIGHTS[1])
    with pytest.raises(DataError, match="lengths must be from 0 to 6"):
        nj.lstm(X, *WEIGHTS, lengths=[7, 1, 1])
    with pytest.raises(DataError, match="state must have the shape"):
        nj.lstm(X, *WEIGHTS, state=np.zeros((3, 4)))
