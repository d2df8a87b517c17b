import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import nerv_jax as nj
from nerv_jax import layers
from nerv_jax.errors import UsageError
from tests.support import assert_close, normal, outputs_and_gradients, random_flags, random_params

X, Y = normal(0, 4, 2, 3), normal(1, 4, 2, 3)
IDS = np.arange(8).reshape(4, 2) % 3
LOG_P = special.log_softmax(X, axis=-1)


def standard(x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


def summed(x):
    return x.sum(-1, keepdims=True)


CASES = [
    (layers.Embedding(3, 5), [IDS], lambda p: p["weight"][IDS]),
    (layers.Embedding(3, 5), [IDS[..., None] * 1.0], lambda p: p["weight"][IDS]),
    (layers.Affine(3, 2, bias=False, transposed=True), [X], lambda p: X @ p["weight"].T),
    (layers.Bias(3), [X], lambda p: X + p["bias"]),
    (layers.Scale(3), [X], lambda p: X * p["scale"]),
    (layers.LayerNorm(3), [X], lambda p: standard(X) * p["scale"] + p["bias"]),
    (
        layers.Product(),
        [np.full((1, 1, 1), 300, np.float16)] * 2,
        lambda p: np.full((1, 1, 1), 9e4),
    ),
    (layers.RMSNorm(3, 0.1), [X], lambda p: X / np.sqrt(summed(X**2) / 3 + 0.1) * p["scale"]),
    (layers.SiLU(), [X], lambda p: X * special.expit(X)),
    (layers.ReLU(), [X], lambda p: X.clip(0)),
    (layers.GELU(), [X], lambda p: X * special.ndtr(X)),
    (layers.Softmax(), [X], lambda p: np.exp(LOG_P)),
    (layers.LogSoftmax(), [X], lambda p: LOG_P),
    (layers.Sum(weights=[2, -1]), [X, Y], lambda p: 2 * X - Y),
    (layers.Product(count=3), [X, Y, X], lambda p: X * Y * X),
    (layers.SoftmaxCrossEntropy(3), [X, IDS], lambda p: -summed(LOG_P * np.eye(3)[IDS])),
    (layers.SoftmaxCrossEntropy(), [X, Y**2], lambda p: -summed(LOG_P * Y**2)),
    (layers.SquaredError(3), [X, Y], lambda p: summed((X - Y) ** 2) / 3),
    (layers.SquaredError(), [X, IDS], lambda p: summed((X - np.eye(3)[IDS]) ** 2) / 3),
    (layers.SquaredError(), [X[..., :1], Y[..., 0]], lambda p: (X - Y)[..., :1] ** 2),
    (layers.Lambda(lambda p, x: x @ p["w"], 3, 2, {"w": (3, 2)}), [X], lambda p: X @ p["w"]),
]


@pytest.mark.parametrize(("layer", "inputs", "expected"), CASES, ids=lambda v: type(v).__name__)
def test_layers_compute_their_equations(layer, inputs, expected):
    network = nj.sequential(it=layer)
    params = random_params(network)
    slots = {id.removeprefix("it."): value for id, value in params.items()}
    assert_close(network.apply(params, inputs)[0], [expected(slots)])


def test_padding_cannot_reach_the_singularity_of_a_function():
    network = nj.sequential(
        a=layers.Affine(3, 3, bias=False),
        log=layers.Lambda(lambda p, x: jnp.log(jnp.abs(x * p["w"])), 3, params={"w": 3}),
    )
    flags = random_flags(0, 4, 2)
    assert (flags == 0).any()
    padded = outputs_and_gradients(network, random_params(network), [X], flags)[1]
    real = outputs_and_gradients(network, random_params(network), [X[flags != 0][None]])[1]
    assert_close(padded, real)


def test_variational_and_embedding_dropout_keep_their_masks_through_a_chunk():
    ids = np.tile(np.arange(40), (6, 1))
    for embed, dropout, constant_axes in ((0.0, 0.5, (0,)), (0.5, 0.0, (0, 2))):
        network = nj.sequential(e=layers.Embedding(40, 8, embed), d=layers.Dropout(dropout, True))
        (y,), _ = network.apply({"e.weight": jnp.ones((40, 8))}, [ids], key=jax.random.key(0))
        assert set(np.unique(y)) == {0, 2}
        assert (y.std(axis=constant_axes) == 0).all()


def test_errors_are_clipped_element_by_element():
    network = nj.sequential(clip=layers.ClipErrors(0.5))
    gradient = jax.grad(lambda x: (network.apply({}, [x])[0][0] * Y).sum())(X)
    assert_close(gradient, Y.clip(-0.5, 0.5))


@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.Dropout(1.0),
        lambda: layers.Affine(0, 3),
        lambda: layers.LSTM(3, 2.5),
        lambda: layers.Pool("median"),
        lambda: layers.Sum(weights=(1, 2, 3)),
        lambda: layers.Bidirectional(layers.Tanh()),
    ],
)
def test_impossible_settings_are_refused(make):
    with pytest.raises(UsageError):
        make()
