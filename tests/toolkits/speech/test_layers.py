"""The speech layers against NumPy, written from their equations."""

import numpy as np
import pytest

import nerv_jax as nj
from nerv_jax.layers.splice import Splice
from nerv_jax.toolkits.speech.layers import kaldi, kaldi_sequences, tnet
from tests.support import (
    assert_close,
    chain,
    normal,
    outputs_and_gradients,
    random_flags,
    sequences_in,
)
from tests.toolkits.speech.support import IN_KALDI, model_of, utterances


def softmax(x):
    return np.exp(x) / np.exp(x).sum(axis=1, keepdims=True)


def convolution(x, weight, bias):
    patches = [np.hstack([x[:, n : n + 2], x[:, 3 + n : 5 + n]]) for n in range(2)]
    return np.hstack([patch @ weight + bias for patch in patches])


def kl(x, counts):
    q = counts / counts.sum(axis=0)
    return -(x[:, :, None] * (np.log(x[:, :, None]) - np.log(q))).sum(axis=1)


EQUATIONS = {
    tnet.SharedAffine(6, 4, 2): lambda x, weight, bias: np.hstack(
        [x[:, :3] @ weight + bias, x[:, 3:] @ weight + bias]
    ),
    tnet.BlockDiagonal(6, 3, (2, 4), (2, 1)): lambda x, weight1, weight2, bias: (
        np.hstack([x[:, :2] @ weight1, x[:, 2:] @ weight2]) + bias
    ),
    tnet.SparseAffine(6, 2): lambda x, weight, bias, mask: x @ weight + bias,
    tnet.Rbm(6, 2): lambda x, weight, bias, visible_bias: 1 / (1 + np.exp(-x @ weight - bias)),
    tnet.BlockSoftmax(6, 6, (2, 4)): lambda x: np.hstack([softmax(x[:, :2]), softmax(x[:, 2:])]),
    tnet.Transpose(6, 6, 2): lambda x: x[:, [0, 3, 1, 4, 2, 5]],
    tnet.Copy(6, 3, (5, 0, 5)): lambda x: x[:, [5, 0, 5]],
    kaldi.LengthNorm(6, 6): lambda x: x / np.sqrt((x * x).sum(axis=1, keepdims=True)),
    kaldi.BandConvolution(6, 4, 2, 1, 3): convolution,
    kaldi.BandPooling(6, 4, 2, 1, 2): lambda x: np.maximum(x[:, :4], x[:, 2:]),
    kaldi.BandPooling(6, 4, 2, 1, 2, "mean"): lambda x: (x[:, :4] + x[:, 2:]) / 2,
    kaldi.FramePooling(6, 2, 2, (1,), (2,)): lambda x, weight1: (
        weight1[0] * x[:, 2:4] + weight1[1] * x[:, 4:]
    ),
    kaldi.ParametricReLU(6, 6): lambda x, alpha, beta: np.where(x >= 0, alpha * x, beta * x),
    kaldi.KlHmm(6, 2): kl,
    kaldi_sequences.UtteranceMean(6, 6, 3): lambda x: np.tile(x.sum(axis=0) / (5 + 3), (5, 1)),
}


@pytest.mark.parametrize("layer", EQUATIONS, ids=lambda layer: type(layer).__name__)
def test_layer_computes_its_equation(layer):
    model, x = model_of(layer), normal(0, 5, 6)
    x = softmax(x) if isinstance(layer, kaldi.KlHmm) else x
    params = {id.removeprefix("layer1."): value for id, value in model.params.items()}
    assert_close(model(x), EQUATIONS[layer](x, **params))


def test_splice_repeats_the_edges_of_each_sequence():
    x, flags, offsets = normal(0, 12, 3, 2), random_flags(0, 12, 3, whole=True), (-2, 0, 3)
    (y,), _ = chain(Splice(2, offsets)).apply({}, [x], flags=flags)
    for slot, steps in sequences_in(flags):
        places = np.clip(np.arange(len(steps))[:, None] + offsets, 0, len(steps) - 1)
        assert_close(np.asarray(y)[steps, slot], x[steps, slot][places].reshape(len(steps), -1))


def test_clipped_lstm_is_the_lstm_until_its_cell_reaches_the_limit():
    x, plain = normal(0, 9, 6), model_of(nj.layers.LSTM(6, 4, peepholes=True, projection=3))
    assert_close(model_of(kaldi_sequences.ClippedLSTM(6, 4, 3))(x), plain(x))
    bound = np.tanh(0.01) * np.abs(plain.params["layer1.projection"]).sum(axis=0)
    assert np.all(np.abs(model_of(kaldi_sequences.ClippedLSTM(6, 4, 3, 0.01))(x)) <= bound)
    assert np.any(np.abs(plain(x)) > bound)


def test_sums_over_an_utterance_ignore_its_neighbours_and_padding():
    model, arrays = model_of(*IN_KALDI["utterances"]), list(utterances(6, (8, 3)).values())
    assert_close(model.predict(arrays), [model(x) for x in arrays])


def test_masked_weights_get_no_gradient():
    model, mask = model_of(tnet.SparseAffine(2, 2)), np.eye(2, dtype=np.float32)
    params = model.params.replace({"layer1.mask": mask})
    _, gradients, _ = outputs_and_gradients(model.network, params, [normal(0, 3, 1, 2)])
    assert np.array_equal(gradients["layer1.weight"] != 0, mask)
