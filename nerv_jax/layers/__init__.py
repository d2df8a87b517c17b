"""Layers, and the protocol for writing new ones."""

from nerv_jax import late_names
from nerv_jax.layers.activations import (
    GELU,
    ClipErrors,
    Identity,
    LogSoftmax,
    ReLU,
    Sigmoid,
    SiLU,
    Softmax,
    Tanh,
)
from nerv_jax.layers.attention import Attention
from nerv_jax.layers.base import Context, Layer, Param, Port, SequenceLayer, Whole
from nerv_jax.layers.combiners import Concat, Product, Split, Sum
from nerv_jax.layers.convolution import Conv1d
from nerv_jax.layers.distributions import GaussianLoss, QuantileLoss
from nerv_jax.layers.dropout import Dropout
from nerv_jax.layers.functions import Lambda, Recurrent
from nerv_jax.layers.linear import Affine, Bias, Embedding, LayerNorm, RMSNorm, Scale
from nerv_jax.layers.losses import Loss, Penalty, SoftmaxCrossEntropy, SquaredError
from nerv_jax.layers.parallel import RGLRU, CausalConv, MinGRU
from nerv_jax.layers.pooling import Pool
from nerv_jax.layers.recurrent import GRU, LSTM, RNN, Bidirectional, Cell, LinearRecurrence
from nerv_jax.layers.registry import register
from nerv_jax.layers.sequence_losses import CRF, CTC, Viterbi
from nerv_jax.layers.spectra import ISTFT, STFT, MelBank
from nerv_jax.layers.splice import Splice
from nerv_jax.layers.xlstm import MLSTM, SLSTM

__all__ = [
    "CRF",
    "CTC",
    "GELU",
    "GRU",
    "ISTFT",
    "LSTM",
    "MLSTM",
    "RGLRU",
    "RNN",
    "SLSTM",
    "STFT",
    "Affine",
    "Attention",
    "Bias",
    "Bidirectional",
    "CausalConv",
    "Cell",
    "ClipErrors",
    "Concat",
    "Context",
    "Conv1d",
    "Dropout",
    "Embedding",
    "GaussianLoss",
    "Identity",
    "Lambda",
    "Layer",
    "LayerNorm",
    "LinearRecurrence",
    "LogSoftmax",
    "Loss",
    "MelBank",
    "MinGRU",
    "Param",
    "Penalty",
    "Pool",
    "Port",
    "Product",
    "QuantileLoss",
    "RMSNorm",
    "ReLU",
    "Recurrent",
    "Scale",
    "SequenceLayer",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "SoftmaxCrossEntropy",
    "Splice",
    "Split",
    "SquaredError",
    "Sum",
    "Tanh",
    "Viterbi",
    "Whole",
    "register",
]
__getattr__, __dir__ = late_names.offering(__name__, __all__, late_names.PUBLIC_LAYERS)
