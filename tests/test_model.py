import numpy as np
import pytest

import nerv_jax as nj
from nerv_jax import layers
from nerv_jax.errors import DataError
from nerv_jax.graph.padding import bucket_length
from tests.support import assert_close, normal, random_params

SEQUENCES = [normal(n, n, 2) for n in (5, 0, 11, 1, 3)]
RNN = layers.Bidirectional(layers.RNN(2, 3))
UNPADDED = nj.sequential(rnn=RNN)


@pytest.mark.parametrize(
    ("mode", "pool"),
    [
        ("last", lambda y: y[-1]),
        ("first", lambda y: y[0]),
        ("mean", lambda y: y.mean(axis=0)),
        ("sum", lambda y: y.sum(axis=0)),
        ("max", lambda y: y.max(axis=0)),
    ],
)
def test_a_prediction_depends_on_its_own_sequence_alone(mode, pool):
    network = nj.sequential(
        rnn=RNN, pool=layers.Pool(mode, literal=True), loss=layers.SquaredError()
    )
    model = nj.Model(network, random_params(network))

    def alone(x):
        return pool(np.asarray(UNPADDED.apply(model.params, [x[:, None]])[0][0])[:, 0])

    expected = [alone(x) if len(x) else np.zeros(6) for x in SEQUENCES]
    assert_close(model.predict(SEQUENCES), expected)
    assert_close(model.predict(SEQUENCES[::-1], batch_size=2), expected[::-1])


def test_answers_are_unpadded_and_targets_turn_predictions_into_losses():
    network = nj.sequential(out=layers.Affine(2, 3), loss=layers.SquaredError())
    model = nj.Model(network, random_params(network))
    answers = model.predict([*SEQUENCES, []])
    assert [y.shape for y in answers] == [(len(x), 3) for x in [*SEQUENCES, []]]
    assert_close(model(SEQUENCES[0], answers[0] + 2), np.full((5, 1), 4.0))
    assert model.predict([]) == []
    with pytest.raises(DataError, match="Sequence 0 has 4 frames in input 2, and 5"):
        model(SEQUENCES[0], answers[0][:4])


def test_lengths_fall_into_few_shapes_with_bounded_padding():
    buckets = [bucket_length(n) for n in range(8, 10_000)]
    assert all(n <= bucket < 1.5 * n for n, bucket in enumerate(buckets, start=8))
    assert len(set(buckets)) == 22
