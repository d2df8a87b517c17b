"""From layers to a Kaldi nnet1 file."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nerv_jax import layers
from nerv_jax.graph.block_array import BlockArray
from nerv_jax.layers.splice import Splice
from nerv_jax.model import Model
from nerv_jax.toolkits.speech import chain
from nerv_jax.toolkits.speech.chain import Part
from nerv_jax.toolkits.speech.kaldi import items, settings
from nerv_jax.toolkits.speech.layers import kaldi, kaldi_sequences, tnet
from nerv_jax.toolkits.speech.layers.kaldi_sequences import ClippedLSTM

_NEW_LINE = None  # among the items; a binary file has no lines


def write_model(path: Path, model: Model, *, binary: bool) -> None:
    """Write a network whose layers nnet1 has components for; any other is refused by name."""
    with path.open("wb") as file:
        file.write(items.BINARY_MARK if binary else b"")
        for item in _network(chain.components(model)):
            if item is not _NEW_LINE:
                items.write(file, item.T if isinstance(item, np.ndarray) else item, binary=binary)
            elif not binary:
                file.write(b"\n")


def _network(parts: Sequence[Part]) -> Iterator[Any]:
    yield from ("<Nnet>", _NEW_LINE)
    for part in parts:
        marker, *body = _component(_in_kaldis_terms(part))
        yield from (marker, part.dim_out, part.dim_in, _NEW_LINE)
        for item in body:
            yield from _network(chain.flattened(item)) if isinstance(item, Part) else [item]
        yield from ("<!EndOfComponent>", _NEW_LINE)
    yield from ("</Nnet>", _NEW_LINE)


def _in_kaldis_terms(part: Part) -> Part:
    """A layer that Kaldi lacks as one that it has and that computes the same."""
    dim_in, dim_out, params = part.dim_in, part.dim_out, part.params
    match part.layer:
        case layers.Affine(transposed=True, bias=bias):
            return part.becoming(layers.Affine(dim_in, dim_out, bias), weight=params["weight"].T)
        case tnet.SparseAffine():
            return part.becoming(layers.Affine(dim_in, dim_out))
        case tnet.SharedAffine(count=count, trainable=trainable):
            layer = kaldi.BandConvolution(dim_in, dim_out, dim_in // count, dim_in // count, dim_in)
            part = dataclasses.replace(part, frozen=part.frozen or not trainable)
            return part.becoming(layer, bias=params.get("bias", _zeros(dim_out // count)))
        case tnet.BlockDiagonal(outputs=outputs):
            *weights, joined_bias = params.values()
            biases = np.split(joined_bias, np.cumsum(outputs)[:-1])
            blocks = [
                [Part(layers.Affine(len(weight), len(own)), {"weight": weight, "bias": own})]
                for weight, own in zip(weights, biases, strict=True)
            ]
            array = chain.block_array(blocks, dim_in, dim_out)
            return part.becoming(array.layer, **array.params)
        case tnet.Transpose(frames=frames):
            columns = np.arange(dim_in).reshape(frames, -1).T.ravel().tolist()
            return part.becoming(tnet.Copy(dim_in, dim_out, tuple(columns)))
        case layers.ReLU():
            slopes = {"alpha": _zeros(dim_in) + 1, "beta": _zeros(dim_in)}
            return part.becoming(kaldi.ParametricReLU(dim_in, dim_out), **slopes)
    return part


def _component(part: Part) -> list[Any]:
    """The marker and the body: items, and parts that stand for nested networks."""
    params = part.params

    def plain(marker: str, table: Sequence[settings.Setting], *slots: str) -> list[Any]:
        arrays = [params[slot] for slot in slots or part.layer.param_specs()]
        return [marker, *settings.as_items(table, part), *arrays]

    match part.layer:
        case layers.Affine(bias=True):
            return plain("<AffineTransform>", settings.AFFINE)
        case layers.Affine():
            return plain("<LinearTransform>", settings.ONE_RATE)
        case layers.Bias():
            return plain("<AddShift>", settings.ONE_RATE)
        case layers.Scale():
            return plain("<Rescale>", settings.ONE_RATE)
        case kaldi.ParametricReLU():
            return plain("<ParametricRelu>", settings.PARAMETRIC_RELU)
        case layers.RNN(activation="tanh", reverse=False):
            return plain("<RecurrentComponent>", settings.RECURRENT)
        case layers.Sigmoid() | layers.Tanh() | layers.Softmax() | kaldi.HiddenSoftmax():
            return [f"<{type(part.layer).__name__}>"]
        case kaldi.LengthNorm():
            return ["<LengthNormComponent>"]
        case tnet.BlockSoftmax(widths=widths):
            return ["<BlockSoftmax>", tuple(widths)]
        case layers.Dropout(rate=rate):
            return ["<Dropout>", "<DropoutRate>", float(rate)]
        case tnet.Copy(columns=columns):
            return ["<Copy>", tuple(column + 1 for column in columns)]
        case Splice(offsets=offsets):
            return ["<Splice>", tuple(offsets)]
        case tnet.Rbm(visible=visible, hidden=hidden):
            return ["<Rbm>", visible, hidden, *plain("", (), "weight", "visible_bias", "bias")[1:]]
        case kaldi.KlHmm():
            return ["<KlHmm>", params["counts"].astype(np.float64)]
        case kaldi.BandConvolution(size=size, step=step, bands=bands):
            sizes = ["<PatchDim>", size, "<PatchStep>", step, "<PatchStride>", bands]
            arrays = ["<Filters>", params["weight"], "<Bias>", params["bias"]]
            rates = settings.as_items(settings.AFFINE, part)
            return ["<ConvolutionalComponent>", *sizes, *rates, *arrays]
        case kaldi.BandPooling(size=size, step=step, filters=filters, mode=mode):
            marker = "<MaxPoolingComponent>" if mode == "max" else "<AveragePoolingComponent>"
            return [marker, "<PoolSize>", size, "<PoolStep>", step, "<PoolStride>", filters]
        case kaldi.FramePooling(bands=bands, starts=starts, normalize=normalize):
            head = ["<FeatureDim>", bands, *settings.as_items(settings.ONE_RATE, part)]
            pools = ["<FrameOffset>", tuple(starts), "<FrameWeight>", *params.values()]
            return ["<FramePoolingComponent>", *head, "<Normalize>", bool(normalize), *pools]
        case layers.LSTM(reverse=False) | ClippedLSTM(reverse=False):
            return ["<LstmProjected>", *_lstm([part])]
        case layers.Bidirectional(cell=layers.LSTM() | ClippedLSTM() as cell):
            ways = [part.member(way, cell) for way in ("forward", "backward")]
            return ["<BlstmProjected>", *_lstm(ways)]
        case kaldi_sequences.UtteranceMean() as mean:
            return [
                "<SimpleSentenceAveragingComponent>",
                *("<GradientBoost>", float(mean.gradient_boost)),
                *("<Shrinkage>", float(mean.shrinkage)),
                *("<OnlySumming>", bool(mean.only_summing)),
            ]
        case kaldi_sequences.UtteranceSummary(summary=summary):
            return ["<SentenceAveragingComponent>", part.member("summary", summary)]
        case kaldi_sequences.MultiBasis(members=members, selector_rate=rate):
            selector, *bases = (part.member(*member) for member in members.items())
            head = ["<SelectorLearnRateCoef>", float(rate), "<Selector>", selector]
            return ["<MultiBasisComponent>", *head, *_numbered("<NumBasis>", "<Basis>", bases)]
        case BlockArray():
            blocks = _numbered("<NestedNnetCount>", "<NestedNnet>", part.blocks())
            return ["<ParallelComponent>", *blocks, "</ParallelComponent>"]
    raise part.refused("Kaldi nnet1")


def _numbered(count_token: str, token: str, networks: Sequence[Part]) -> list[Any]:
    rest = [item for k, part in enumerate(networks, 1) for item in (token, k, _NEW_LINE, part)]
    return [count_token, len(networks), _NEW_LINE, *rest]


def _lstm(ways: Sequence[Part]) -> list[Any]:
    cell: Any = ways[0].layer
    clip = float(getattr(cell, "cell_clip", 0))
    body = ["<CellDim>", cell.hidden, "<CellClip>", clip]
    body += settings.as_items(settings.LSTM, ways[0])
    for params in (way.params for way in ways):
        for slot in ("input_weight", "recurrent_weight", "bias"):
            i, f, g, o = np.split(params[slot], 4, axis=-1)
            body.append(np.concatenate([g, i, f, o], axis=-1))
        body += list(params.get("peepholes", _zeros(3, cell.hidden)))
        body.append(params.get("projection", np.eye(cell.hidden, dtype=np.float32)))
    return body


def _zeros(*shape: int) -> np.ndarray:
    return np.zeros(shape, np.float32)
