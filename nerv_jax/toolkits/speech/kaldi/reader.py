"""From a Kaldi nnet1 file to layers. Matrices are stored out × in there, and in × out here."""

import functools
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nerv_jax import layers
from nerv_jax.errors import FormatError, NervWarning, nearest
from nerv_jax.layers.splice import Splice
from nerv_jax.model import Model
from nerv_jax.toolkits.speech import chain
from nerv_jax.toolkits.speech.chain import Part
from nerv_jax.toolkits.speech.kaldi import items, settings
from nerv_jax.toolkits.speech.kaldi.settings import Setting
from nerv_jax.toolkits.speech.layers import kaldi, kaldi_sequences, tnet
from nerv_jax.toolkits.speech.scanner import Scanner

_UNTAGGED = re.compile(rb"[^<]*")
_OTHER_KINDS = {
    "<Nnet3>": "an nnet3 model. Run it with nnet3-compute",
    "<NumComponents>": "an nnet2 model. Run it with nnet-compute",
    "<TransitionModel>": (
        "an acoustic model that starts with a transition model (final.mdl: GMM, nnet2 or nnet3). "
        "An nnet1 system keeps its network beside it, in final.nnet"
    ),
    "<NnetProto>": "a prototype, which has no weights. Make a model of it with nnet-initialize",
}


def read_model(path: Path) -> Model:
    """The network in a text or binary nnet1 file."""
    with path.open("rb") as file:
        source = items.scanner_of(file, path)
        model = scan_model(source)
        if source.next_word():
            message = f"{source.place}: what follows </Nnet> is ignored, as in Kaldi."
            source.read(_UNTAGGED)
            if source.peek(1):
                raise source.expected(
                    "nothing after </Nnet>",
                    repair="A file holds one network: keep each in its own, or use nnet-concat.",
                )
            warnings.warn(message, NervWarning, stacklevel=2)
    return model


def scan_model(source: Scanner) -> Model:
    """The network that starts where `source` stands."""
    try:
        parts = _network(source, nested=False)
    except RecursionError:
        raise FormatError(f"{source.name}: its networks are nested too deeply to read.") from None
    return chain.as_model(parts, {"kaldi": {"binary": source.binary}})


def _network(source: Scanner, *, nested: bool = True) -> list[Part]:
    parts: list[Part] = []
    # Kaldi takes a file that stops between two components. One that opened <Nnet> was cut short.
    must_close = _skip(source, "<Nnet>") or nested
    while not _skip(source, "</Nnet>") and ((marker := source.next_word()) or must_close):
        if marker in _OTHER_KINDS:
            raise FormatError(
                f"{source.name}: only Kaldi's nnet1 is read, and this is {_OTHER_KINDS[marker]}."
            )
        if (read := _BY_LOWER_CASE.get(marker.lower())) is None:
            wanted = "an nnet1 component" + (" or </Nnet>" if must_close else "")
            raise source.expected(wanted, repair=nearest(marker, _READERS).strip())
        with chain.checked(source.place, source.word()):
            dim_out = items.integer(source, f"the output width of {marker}", least=1)
            dim_in = items.integer(source, f"the input width of {marker}", least=1)
            part = read(source, dim_in, dim_out)
            chain.check_widths(part, dim_in, dim_out, parts)
        parts.append(part)
        _skip(source, "<!EndOfComponent>")
    return parts


def _skip(source: Scanner, token: str) -> bool:
    return source.next_word() == token and bool(source.word())


def _value(source: Scanner, token: str, read: Callable[[Scanner, str], Any] = items.integer) -> Any:
    items.expect(source, token)
    return read(source, token)


def _options(source: Scanner, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Optional tokens in any order; each value is of the type of its default."""
    values = dict(defaults)
    readers: dict[type, Any] = {bool: items.boolean, int: items.integer, float: items.number}
    while (token := items.next_tag(source)) in defaults:
        values[token] = _value(source, token, readers[type(defaults[token])])
    return values


def _array(source: Scanner, what: str, *shape: int) -> np.ndarray:
    """A vector, or a matrix that is in × out once read, of this shape or of any."""
    if not source.binary:
        source.skip_space()
    place, values = source.place, items.array(source, what)
    values = np.atleast_2d(values).T if len(shape) == 2 else values
    values = values[0] if len(shape) < 2 and len(values) == 1 and values.ndim == 2 else values
    if values.shape != (shape or (values.size,)):
        wanted, found = (" × ".join(map(str, sizes[::-1])) for sizes in (shape, values.shape))
        raise FormatError(
            f"{place}: expected {wanted or 'one row of'} numbers for {what}, found {found}. "
            "Correct the array, or the sizes after the component's marker."
        )
    if not np.isfinite(values).all():
        raise FormatError(
            f"{place}: NaN or infinity in {what}. Use a model from before it diverged."
        )
    return values


def _arrays(source: Scanner, layer: layers.Layer, slots: Sequence[str] = ()) -> dict[str, Any]:
    specs = layer.param_specs()
    return {slot: _array(source, f"the {slot}", *specs[slot].shape) for slot in slots or specs}


def _plain(kind: Callable[..., Any], table: Sequence[Setting], source: Scanner, *dims: int) -> Part:
    """A component of optional tokens, and then its arrays in the order of the layer's slots."""
    values, layer = _options(source, settings.defaults(table)), kind(*dims)
    params = _arrays(source, layer)
    return Part(layer, params, settings.as_notes(table, values, params) if table else {})


def _elementwise(kind: Any, source: Scanner, dim_in: int, dim_out: int) -> Part:
    part = _plain(kind, settings.ONE_RATE, source, dim_in)
    (note,) = part.notes.values()
    return part.becoming(kind(dim_in, trainable=note["kaldi"]["learn_rate_coef"] != 0))


def _dropout(source: Scanner, dim_in: int, dim_out: int) -> Part:
    values = _options(source, {"<DropoutRate>": 0.5, "<DropoutRetention>": np.nan})
    kept = values["<DropoutRetention>"]
    rate = values["<DropoutRate>"] if np.isnan(kept) else round(1 - kept, 9)
    return Part(layers.Dropout(rate), width=dim_in)


def _rbm(source: Scanner, dim_in: int, dim_out: int) -> Part:
    kinds = [source.word().lower() for _ in range(2)]
    layer = tnet.Rbm(dim_in, dim_out, kinds[0], kinds[1])
    return Part(layer, _arrays(source, layer, ("weight", "visible_bias", "bias")))


def _convolution(source: Scanner, dim_in: int, dim_out: int) -> Part:
    sizes = [_value(source, f"<Patch{name}>") for name in ("Dim", "Step", "Stride")]
    layer = kaldi.BandConvolution(dim_in, dim_out, *sizes)
    values = _options(source, settings.defaults(settings.AFFINE))
    params: dict[str, Any] = {}
    for token, slot in (("<Filters>", "weight"), ("<Bias>", "bias")):
        items.expect(source, token)
        params |= _arrays(source, layer, [slot])
    return Part(layer, params, settings.as_notes(settings.AFFINE, values, params))


def _pooling(mode: str, source: Scanner, dim_in: int, dim_out: int) -> Part:
    size, step, filters = (_value(source, f"<Pool{name}>") for name in ("Size", "Step", "Stride"))
    return Part(kaldi.BandPooling(dim_in, dim_out, size, step, filters, mode))


def _frame_pooling(source: Scanner, dim_in: int, dim_out: int) -> Part:
    bands = _value(source, "<FeatureDim>")
    values = {"<LearnRateCoef>": _value(source, "<LearnRateCoef>", items.number)}
    normalize = _value(source, "<Normalize>", items.boolean)
    starts = _value(source, "<FrameOffset>", items.integers)
    items.expect(source, "<FrameWeight>")
    params = {f"weight{k + 1}": _array(source, "a pool's weights") for k in range(len(starts))}
    sizes = tuple(map(len, params.values()))
    layer = kaldi.FramePooling(dim_in, dim_out, bands, starts, sizes, normalize)
    return Part(layer, params, settings.as_notes(settings.ONE_RATE, values, params))


def _lstm(source: Scanner, dim_in: int, dim_out: int, *, both_ways: bool = False) -> Part:
    own = {"<CellDim>": 0, "<CellClip>": 50.0, "<ClipGradient>": np.nan}
    values = _options(source, settings.defaults(settings.LSTM) | own)
    if values["<CellDim>"] < 1:
        raise source.expected("<CellDim> with a size of at least 1")
    if not np.isnan(values["<ClipGradient>"]):
        values["<GradClip>"] = values["<ClipGradient>"]
    width = tnet.quotient("the output width", dim_out, "the directions", 1 + both_ways)
    cell = kaldi_sequences.ClippedLSTM(dim_in, values["<CellDim>"], width, values["<CellClip>"])
    params = {}
    for way in ("forward.", "backward.") if both_ways else ("",):
        gated = _arrays(source, cell, ("input_weight", "recurrent_weight", "bias"))
        for slot, gates in gated.items():
            g, i, f, o = np.split(gates, 4, axis=-1)
            params[way + slot] = np.concatenate([i, f, g, o], axis=-1)
        peepholes = [_array(source, f"the peephole {gate}", cell.hidden) for gate in "ifo"]
        params[f"{way}peepholes"] = np.stack(peepholes)
        params[f"{way}projection"] = _array(source, "the projection", cell.hidden, width)
    layer = layers.Bidirectional(cell) if both_ways else cell
    return Part(layer, params, settings.as_notes(settings.LSTM, values, params))


def _utterance_mean(source: Scanner, dim_in: int, dim_out: int) -> Part:
    defaults = {"<Shrinkage>": 0.0, "<OnlySumming>": False, "<GradientBoost>": 100.0}
    values = _options(source, defaults).values()
    return Part(kaldi_sequences.UtteranceMean(dim_in, dim_out, *values))


def _numbered_networks(source: Scanner, count_token: str, token: str) -> list[list[Part]]:
    items.expect(source, count_token)
    networks = []
    for _ in range(items.integer(source, count_token, least=1)):
        _value(source, token)  # Kaldi does not check these numbers
        networks.append(_network(source))
    return networks


def _parallel(source: Scanner, dim_in: int, dim_out: int) -> Part:
    blocks = _numbered_networks(source, "<NestedNnetCount>", "<NestedNnet>")
    items.expect(source, "</ParallelComponent>")
    return chain.block_array(blocks, dim_in, dim_out)


def _utterance_summary(source: Scanner, dim_in: int, dim_out: int) -> Part:
    summary = chain.joined(_network(source))
    layer = kaldi_sequences.UtteranceSummary(dim_in, dim_out, summary.layer)
    return chain.holding(layer, {"summary": summary})


def _multi_basis(source: Scanner, dim_in: int, dim_out: int) -> Part:
    (rate,) = _options(source, {"<SelectorLearnRateCoef>": 1.0}).values()
    items.expect(source, "<Selector>")
    networks = [_network(source), *_numbered_networks(source, "<NumBasis>", "<Basis>")]
    parts = list(map(chain.joined, networks))
    selector, *bases = (part.layer for part in parts)
    layer = kaldi_sequences.MultiBasis(dim_in, dim_out, selector, tuple(bases), rate)
    return chain.holding(layer, dict(zip(layer.members, parts, strict=True)))


def _copy(source: Scanner, dim_in: int, dim_out: int) -> Part:
    columns = tuple(column - 1 for column in items.integers(source, "the columns"))
    return Part(tnet.Copy(dim_in, dim_out, columns))


def _block_softmax(source: Scanner, dim_in: int, dim_out: int) -> Part:
    return Part(tnet.BlockSoftmax(dim_in, dim_out, items.integers(source, "the widths")))


_partial = functools.partial
# Each takes the scanner and the input and output widths.
_READERS: dict[str, Callable[[Scanner, int, int], Part]] = {
    "<AffineTransform>": _partial(_plain, layers.Affine, settings.AFFINE),
    "<BiasedLinearity>": _partial(_plain, layers.Affine, settings.AFFINE),
    "<LinearTransform>": _partial(_plain, _partial(layers.Affine, bias=False), settings.ONE_RATE),
    "<AddShift>": _partial(_elementwise, layers.Bias),
    "<Rescale>": _partial(_elementwise, layers.Scale),
    "<Sigmoid>": lambda source, i, o: Part(layers.Sigmoid(i)),
    "<Tanh>": lambda source, i, o: Part(layers.Tanh(i)),
    "<ReLU>": lambda source, i, o: Part(layers.ReLU(i)),  # of a fork
    "<Softmax>": lambda source, i, o: Part(layers.Softmax(i)),
    "<HiddenSoftmax>": _partial(_plain, kaldi.HiddenSoftmax, ()),
    "<BlockSoftmax>": _block_softmax,
    "<ParametricRelu>": _partial(_plain, kaldi.ParametricReLU, settings.PARAMETRIC_RELU),
    "<Dropout>": _dropout,
    "<LengthNormComponent>": _partial(_plain, kaldi.LengthNorm, ()),
    "<Copy>": _copy,
    "<Rbm>": _rbm,
    "<KlHmm>": _partial(_plain, kaldi.KlHmm, ()),
    "<ConvolutionalComponent>": _convolution,
    "<MaxPoolingComponent>": _partial(_pooling, "max"),
    "<AveragePoolingComponent>": _partial(_pooling, "mean"),
    "<FramePoolingComponent>": _frame_pooling,
    "<Splice>": lambda source, i, o: Part(Splice(i, items.integers(source, "the offsets"))),
    "<RecurrentComponent>": _partial(_plain, layers.RNN, settings.RECURRENT),
    "<LstmProjected>": _lstm,
    "<LstmProjectedStreams>": _lstm,
    "<BlstmProjected>": _partial(_lstm, both_ways=True),
    "<BlstmProjectedStreams>": _partial(_lstm, both_ways=True),
    "<SimpleSentenceAveragingComponent>": _utterance_mean,
    "<ParallelComponent>": _parallel,
    "<SentenceAveragingComponent>": _utterance_summary,
    "<MultiBasisComponent>": _multi_basis,
}
_BY_LOWER_CASE = {marker.lower(): read for marker, read in _READERS.items()}
