"""Small speech models that are built by hand, for the tests of their formats."""

import numpy as np

import nerv_jax as nj
from nerv_jax.graph.nested import as_layer
from nerv_jax.layers.splice import Splice
from nerv_jax.toolkits.speech.layers import kaldi, kaldi_sequences, tnet
from tests.support import L, chain, normal, random_params


def model_of(*layers, seed=0):
    network = chain(*layers)
    params = random_params(network, seed)
    return nj.Model(network, params.map(lambda id, v: np.abs(v) if "counts" in id else v))


def utterances(width, lengths=(7, 3, 12), seed=0):
    return {f"utt{k}": normal([seed, k], length, width) for k, length in enumerate(lengths)}


def _inner(*layers):
    return as_layer(chain(*layers), "inner")


# Layers by what they show. All take frames of 6 values.
IN_BOTH = {
    "dense": [
        L.Bias(6),
        L.Scale(6, trainable=False),
        L.Affine(6, 5, transposed=True),
        L.Sigmoid(),
        chain(L.Identity(), L.Affine(5, 4, bias=False)),
        tnet.SparseAffine(4, 3),
        tnet.Rbm(3, 4, "gauss", "bern"),
        tnet.Rbm(4, 5, "bern", "gauss", sparsity_cost=0.25),
        L.Softmax(),
    ],
    "stripes": [
        Splice(6, (-2, 0, 1)),
        tnet.Transpose(18, 18, 3),
        tnet.SharedAffine(18, 12, 6, bias=False),
        tnet.SharedAffine(12, 6, 2),
        tnet.BlockDiagonal(6, 5, (2, 4), (3, 2)),
        tnet.Copy(5, 6, (4, 0, 0, 2, 1, 3)),
        tnet.BlockSoftmax(6, 6, (2, 4)),
    ],
    "arrays": [
        nj.BlockArray(
            [
                L.Affine(1, 2),
                nj.BlockArray([chain(Splice(2, (-1, 1)), L.Affine(4, 2)), L.Sigmoid(1)]),
                L.Affine(1, 2),
                L.Identity(1),
            ]
        ),
        kaldi.HiddenSoftmax(8, 8),
    ],
}
IN_TNET = IN_BOTH | {
    "recurrent": [L.RNN(6, 4, activation="sigmoid"), tnet.Log(4, 4), L.LogSoftmax()],
}
IN_KALDI = IN_BOTH | {
    "bands": [
        Splice(6, (-1, 0, 1)),
        kaldi.FramePooling(18, 12, 6, (0, 1), (2, 2)),
        kaldi.BandConvolution(12, 10, 2, 1, 6),
        kaldi.BandPooling(10, 8, 2, 1, 2),
        kaldi.BandPooling(8, 4, 2, 2, 2, "mean"),
        kaldi.ParametricReLU(4, 4),
        L.Dropout(0.25),
        kaldi.LengthNorm(4, 4),
        L.ReLU(),
        L.Tanh(),
        L.Softmax(),
        kaldi.KlHmm(4, 3),
    ],
    "recurrent": [
        L.RNN(6, 4),
        L.LSTM(4, 3),
        L.Bidirectional(L.LSTM(3, 4, peepholes=True, projection=2)),
        kaldi_sequences.ClippedLSTM(4, 5, 3, cell_clip=0.2),
    ],
    "utterances": [
        kaldi_sequences.UtteranceSummary(6, 8, _inner(L.Affine(6, 2), L.Tanh())),
        kaldi_sequences.MultiBasis(
            8, 4, _inner(L.Affine(3, 2), L.Softmax()), [_inner(L.Affine(5, 4))] * 2
        ),
        nj.BlockArray([kaldi_sequences.UtteranceMean(2, 2, shrinkage=3), L.Tanh(2)]),
    ],
}
