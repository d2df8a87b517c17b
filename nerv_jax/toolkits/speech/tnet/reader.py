"""From TNet's text to layers. Matrices are stored out × in there, and in × out here."""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from nerv_jax import layers
from nerv_jax.errors import FormatError, nearest
from nerv_jax.formats.numbers import as_number
from nerv_jax.layers.splice import Splice
from nerv_jax.model import Model
from nerv_jax.toolkits.speech import chain
from nerv_jax.toolkits.speech.chain import Part
from nerv_jax.toolkits.speech.layers import tnet
from nerv_jax.toolkits.speech.scanner import Scanner

_LETTER = re.compile(rb"(?:[a-z](?![a-z]))?")


def read_model(path: Path) -> Model:
    """The network in a TNet file."""
    try:
        return chain.as_model(_network(Scanner.of_text(path), nested=False), {"tnet": {}})
    except RecursionError:
        raise FormatError(f"{path}: its block arrays are nested too deeply to read.") from None


def _network(text: Scanner, *, nested: bool) -> list[Part]:
    parts: list[Part] = []
    while (tag := text.next_word().lower()) != "<endblock>" and (tag or nested):
        if tag not in _READERS:
            repair = nearest(tag, _READERS).strip()
            if as_number(tag.encode()) is not None:
                repair = "The component before it has more numbers than it declares."
            wanted = "a component's tag" + (" or <endblock>" if nested else "")
            raise text.expected(wanted, repair=repair)
        with chain.checked(text.place, text.word()):
            dim_out = text.text_integer(f"the output width of {tag}", least=1)
            dim_in = text.text_integer(f"the input width of {tag}", least=1)
            part = _READERS[tag](text, dim_in, dim_out)
            chain.check_widths(part, dim_in, dim_out, parts)
        parts.append(part)
    text.word()
    return parts


def _sizes(text: Scanner, letter: str, what: str, *wanted: int | None) -> list[int]:
    """The sizes after `m`, `v` or `c`, which must be the `wanted` ones where those are given."""
    text.skip_space()
    if text.look(_LETTER) != letter.encode():
        raise text.expected(f"{letter!r} before {what}", repair="Check the count of numbers.")
    text.read(_LETTER)
    sizes = [text.text_integer(f"the size of {what}", least=1) for _ in wanted]
    if any(size not in (None, own) for size, own in zip(wanted, sizes, strict=True)):
        shown = [" ".join(map(str, [letter, *numbers])) for numbers in (wanted, sizes)]
        raise text.expected(f"'{shown[0]}' for {what}", f"'{shown[1]}'")
    return sizes


def _matrix(
    text: Scanner, dim_in: int | None = None, dim_out: int | None = None, what: str = "the weights"
) -> np.ndarray:
    rows, columns = _sizes(text, "m", what, dim_out, dim_in)
    return text.text_numbers(rows * columns, what).reshape(rows, columns).T


def _vector(text: Scanner, size: int, what: str = "the bias") -> np.ndarray:
    return text.text_numbers(_sizes(text, "v", what, size)[0], what)


def _integers(text: Scanner, what: str, letter: str = "v") -> tuple[int, ...]:
    (count,) = _sizes(text, letter, what, None)
    return tuple(
        text.text_integer(f"number {n + 1} of the {count} in {what}") for n in range(count)
    )


def _weights(text: Scanner, dim_in: int, dim_out: int) -> dict[str, np.ndarray]:
    return {"weight": _matrix(text, dim_in, dim_out), "bias": _vector(text, dim_out)}


def _biased(text: Scanner, dim_in: int, dim_out: int) -> Part:
    return Part(layers.Affine(dim_in, dim_out), _weights(text, dim_in, dim_out))


def _shared(text: Scanner, dim_in: int, dim_out: int) -> Part:
    layer = tnet.SharedAffine(dim_in, dim_out, text.text_integer("the number of stripes", least=1))
    return Part(layer, _weights(text, dim_in // layer.count, dim_out // layer.count))


def _block_linearity(text: Scanner, dim_in: int, dim_out: int) -> Part:
    weight = _matrix(text)
    count = tnet.quotient("the input width", dim_in, "the matrix's columns", len(weight))
    tnet.check_equal("the output width", dim_out, "that of the stripes", count * weight.shape[1])
    layer = tnet.SharedAffine(dim_in, dim_out, count, bias=False, trainable=False)
    return Part(layer, {"weight": weight})


def _discrete(text: Scanner, dim_in: int, dim_out: int) -> Part:
    weights = [_matrix(text) for _ in range(text.text_integer("the number of blocks", least=1))]
    inputs, outputs = zip(*(weight.shape for weight in weights), strict=True)
    params = {f"weight{k}": weight for k, weight in enumerate(weights, start=1)}
    layer = tnet.BlockDiagonal(dim_in, dim_out, inputs, outputs)
    return Part(layer, params | {"bias": _vector(text, dim_out)})


def _sparse(text: Scanner, dim_in: int, dim_out: int) -> Part:
    params = _weights(text, dim_in, dim_out)
    extras = [
        _matrix(text, dim_in, dim_out, what)
        for what in ("the mask", "the accumulator")
        if text.next_word().startswith("m")
    ]
    mask = extras[0] if extras else np.ones_like(params["weight"])
    return Part(tnet.SparseAffine(dim_in, dim_out), params | {"mask": mask})


def _cluster(text: Scanner, dim_in: int, dim_out: int) -> Part:
    for _ in range(text.text_integer("the number of clusters", least=0)):
        _integers(text, "a cluster's outputs", "c")
        _weights(text, dim_in, dim_in)
    _weights(text, dim_in, dim_out)
    return _biased(text, dim_in, dim_out)  # the combined layer, which alone gives the output


def _rbm(text: Scanner, dim_in: int, dim_out: int, *, sparse: bool = False) -> Part:
    kinds = []
    for side in ("visible", "hidden"):
        if text.next_word() not in ("bern", "gauss"):
            raise text.expected(f"'bern' or 'gauss' for the {side} units")
        kinds.append(text.word())
    params = {
        "weight": _matrix(text, dim_in, dim_out),
        "visible_bias": _vector(text, dim_in, "the visible bias"),
        "bias": _vector(text, dim_out, "the hidden bias"),
    }
    cost = float(text.text_numbers(1, "the sparsity cost")[0]) if sparse else None
    return Part(tnet.Rbm(dim_in, dim_out, kinds[0], kinds[1], cost), params)


def _recurrent(text: Scanner, dim_in: int, dim_out: int) -> Part:
    weight, bias = _weights(text, dim_in + dim_out, dim_out).values()
    params = {"input_weight": weight[:dim_in], "recurrent_weight": weight[dim_in:], "bias": bias}
    return Part(layers.RNN(dim_in, dim_out, activation="sigmoid"), params)


def _block_array(text: Scanner, dim_in: int, dim_out: int) -> Part:
    blocks = []
    count = text.text_integer("the number of blocks", least=1)
    for number in range(1, count + 1):
        if text.next_word().lower() != "<block>":
            raise text.expected(f"<block> {number} of {count}")
        text.word()
        if (found := text.text_integer("the block's number")) != number:
            raise text.expected(f"<block> {number}", f"<block> {found}", "Number them from 1.")
        blocks.append(_network(text, nested=True))
    return chain.block_array(blocks, dim_in, dim_out)


def _columns(text: Scanner) -> tuple[int, ...]:
    return tuple(column - 1 for column in _integers(text, "the columns"))


def _fixed(kind: Any, slot: str, text: Scanner, dim_in: int, dim_out: int) -> Part:
    return Part(kind(dim_in, trainable=False), {slot: _vector(text, dim_out, f"the {slot}")})


# Each takes the scanner and the input and output widths.
_READERS: dict[str, Callable[[Scanner, int, int], Part]] = {
    "<biasedlinearity>": _biased,
    "<sharedlinearity>": _shared,
    "<discretelinearity>": _discrete,
    "<sparselinearity>": _sparse,
    "<blocklinearity>": _block_linearity,
    "<clusterlinearity>": _cluster,
    "<rbm>": _rbm,
    "<rbmsparse>": functools.partial(_rbm, sparse=True),
    "<recurrent>": _recurrent,
    "<sigmoid>": lambda text, i, o: Part(layers.Sigmoid(i)),
    "<softmax>": lambda text, i, o: Part(layers.Softmax(i)),
    "<blocksoftmax>": lambda text, i, o: Part(
        tnet.BlockSoftmax(i, o, _integers(text, "the widths"))
    ),
    "<expand>": lambda text, i, o: Part(Splice(i, _integers(text, "the offsets"))),
    "<copy>": lambda text, i, o: Part(tnet.Copy(i, o, _columns(text))),
    "<transpose>": lambda text, i, o: Part(tnet.Transpose(i, o, text.text_integer("the context"))),
    "<bias>": functools.partial(_fixed, layers.Bias, "bias"),
    "<window>": functools.partial(_fixed, layers.Scale, "scale"),
    "<log>": lambda text, i, o: Part(tnet.Log(i, o)),
    "<blockarray>": _block_array,
}
