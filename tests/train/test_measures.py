"""A loss or metric gives its right value or is refused, whatever sizes happen to be equal."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nerv_jax as nj
from nerv_jax.errors import DataError
from tests.support import L, assert_close, chain, normal

FRAMES, POOLED = chain(L.Identity()), chain(L.Pool("sum"))
SIZES = pytest.mark.parametrize(
    ("steps", "slots", "width"), [(3, 3, 3), (4, 1, 1), (1, 1, 1), (1, 2, 2), (4, 2, 3)]
)


def loss_of(network, data, loss, **options):
    return nj.Trainer(network, optax.sgd(0.1), loss=loss, **options).evaluate({}, data).loss


def squares(outputs, targets):
    return ((outputs - targets) ** 2).sum(-1)


@SIZES
def test_each_kind_is_averaged_over_what_it_counts(steps, slots, width):
    x, y = normal(0, slots, steps, width), normal(1, slots, steps, width)
    frames = nj.batch_sequences(x, y, labels="frame")
    vectors = nj.batch_sequences(x, y[:, 0], labels="sequence")
    weights = jnp.arange(1.0, len(next(iter(frames)).mask) + 1)[:, None]

    def at_the_end(outputs, targets, mask):
        return squares(outputs[mask.sum(0) - 1, jnp.arange(mask.shape[1])], targets)

    cases = [
        (FRAMES, frames, lambda o, t, m: squares(o, t), squares(x, y)),
        (
            FRAMES,
            frames,
            lambda o, t, m: squares(o, t) * weights,
            squares(x, y) * weights[:steps].T,
        ),
        (FRAMES, frames, lambda o, t, m: (squares(o, t) * m).sum(0), squares(x, y).sum(1)),
        (FRAMES, vectors, lambda o, t, m: squares(o, t), squares(x, y[:, :1])),
        (FRAMES, frames, lambda o, t, m: (squares(o, t) * m).cumsum(0)[-1], squares(x, y).sum(1)),
        (FRAMES, vectors, at_the_end, squares(x[:, -1], y[:, 0])),
        (POOLED, vectors, lambda o, t, m: squares(o, t), squares(x.sum(1), y[:, 0])),
    ]
    for network, data, loss, values in cases:
        assert_close(loss_of(network, data, loss), values.mean())


MISTAKES = {
    "a mean": lambda o, t, m: squares(o, t).mean(),
    "a sum over padding too": lambda o, t, m: squares(o, t).sum(),
    "the first frame": lambda o, t, m: squares(o[0], t[0]),
    "the first frame, masked": lambda o, t, m: squares(o[0], t[0]) * m[0],
    "the first frame of the result": lambda o, t, m: (squares(o, t) * m)[0],
    "the first target": lambda o, t, m: squares(o, t[0]),
    "the first target, under jit": jax.jit(lambda o, t, m: squares(o, t[0])),
    "the first target, taken": jax.checkpoint(lambda o, t, m: squares(o, jnp.take(t, 0, axis=0))),
    "the last step, which may be padding": lambda o, t, m: squares(o[-1], t[-1]),
    "a mean over padding too": lambda o, t, m: squares(o, t).mean(0),
    "a value a step": lambda o, t, m: (squares(o, t) * m).sum(1),
    "the batch first": lambda o, t, m: squares(o, t).T,
    "a sum over time for the width": lambda o, t, m: ((o - t) ** 2).sum(0).T,
    "a lost axis": lambda o, t, m: squares(o, t[..., 0]),
}


@SIZES
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_refused_at_every_size(mistake, steps, slots, width):
    x = normal(0, slots, steps, width)
    own = x.swapaxes(0, 1)
    for data in (nj.batch_sequences(x, x), nj.Batch(own, own)):
        with pytest.raises(DataError, match="The function for 'own'"):
            metrics = {"own": MISTAKES[mistake]}
            loss_of(FRAMES, data, lambda o, t, m: squares(o, t), metrics=metrics)


@pytest.mark.parametrize("slots", [1, 3])
@pytest.mark.parametrize(
    "loss", [lambda o, t, m: (o - t) ** 2, lambda o, t, m: (o[:, 0] - t[0]) ** 2]
)
def test_pooled_outputs_meet_their_own_labels_only(loss, slots):
    with pytest.raises(DataError, match="The function for 'loss'"):
        loss_of(POOLED, nj.batch_sequences(normal(0, slots, 3, 1), normal(1, slots)), loss)


def test_frame_targets_beside_pooled_outputs_stay_so_in_a_batch_of_even_lengths():
    targets = [np.ones(2), np.ones(3)]
    data = nj.batch_sequences([y[:, None] for y in targets], targets, batch_size=1)
    assert loss_of(POOLED, data, lambda o, t, m: o[:, 0] + t.sum(0)) == 5


def test_vectors_of_a_square_batch_reach_a_sequence_metric_whole():
    vectors, seen = np.arange(4).reshape(2, 2), []
    data = nj.batch_sequences(normal(0, 2, 2, 2), vectors, labels="sequence", shuffle=False)
    metric = nj.SequenceMetric(lambda _, wanted: seen.extend(wanted) or 0, lambda _, xs: xs)
    loss_of(POOLED, data, lambda o, t, m: squares(o, t), metrics={"seen": metric})
    assert np.array_equal(seen, vectors)


@SIZES
def test_a_masked_sum_counts_as_its_frames_do(steps, slots, width):
    x, y = normal(0, slots, steps, width), normal(1, slots, steps, width)
    data = nj.batch_sequences([x[0, :1], *x[1:]], [y[0, :1], *y[1:]], labels="frame")
    values = np.append(squares(x[0, :1], y[0, :1]), squares(x[1:], y[1:]))
    assert_close(loss_of(FRAMES, data, lambda o, t, m: (squares(o, t) * m).sum()), values.mean())


@pytest.mark.parametrize(
    "loss",
    [
        lambda o, t, m: (squares(o, t) * m / m.sum()).sum(),
        lambda o, t, m: (squares(o, t) * m).mean(0).sum(),
        lambda o, t, m: (squares(o, t) * m).sum() / m.shape[1],
        lambda o, t, m: (squares(o, t) * m).max(),
        lambda o, t, m: (squares(o, t) * m)[0].sum(),
        lambda o, t, m: (o == t).mean(),
    ],
)
def test_no_other_number_passes_for_a_masked_sum(loss):
    with pytest.raises(DataError, match="returns one number"):
        loss_of(FRAMES, nj.Batch(normal(0, 1, 1, 2), normal(1, 1, 1, 2)), loss)


@pytest.mark.parametrize("pool", [lambda o: o[-1], lambda o: o.mean(0)])
def test_windows_without_padding_may_be_pooled_without_the_mask(pool):
    x, y = normal(0, 4, 2, 3), normal(1, 2, 3)

    def loss(outputs, targets, mask):
        return squares(pool(outputs), targets)

    assert_close(loss_of(FRAMES, nj.Batch(x, y), loss), squares(pool(x), y).mean())
    padded = nj.batch_sequences([x[:, 0], x[:2, 1]], y, labels="sequence")
    first = nj.Batch(x, y), lambda o, t, m: squares(o[0], t)
    for data, function in [(padded, loss), first]:
        with pytest.raises(DataError, match="The function for 'loss'"):
            loss_of(FRAMES, data, function)
