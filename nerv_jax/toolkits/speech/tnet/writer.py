"""From layers to TNet's text."""

import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nerv_jax import layers
from nerv_jax.errors import NervWarning
from nerv_jax.graph.block_array import BlockArray
from nerv_jax.layers.splice import Splice
from nerv_jax.model import Model
from nerv_jax.toolkits.speech import chain
from nerv_jax.toolkits.speech.chain import Part
from nerv_jax.toolkits.speech.layers import kaldi, tnet
from nerv_jax.toolkits.speech.scanner import text_rows


def write_model(path: Path, model: Model) -> None:
    """Write a network whose layers TNet has components for; any other is refused by name."""
    with path.open("wb") as file:
        file.writelines(line + b"\n" for line in _lines(chain.components(model)))


def _lines(parts: Sequence[Part]) -> Iterator[bytes]:
    for part in parts:
        if isinstance(part.layer, layers.Dropout):
            warnings.warn(f"TNet has no dropout, so {part.name!r} is left out.", NervWarning, 2)
            if len(parts) == 1:
                yield from _lines(chain.flattened(part.becoming(layers.Identity())))
        elif type(part.layer) is layers.LogSoftmax:
            steps = (layers.Softmax(), tnet.Log(part.dim_in, part.dim_in))
            yield from _lines([part.becoming(step) for step in steps])
        else:
            tag, *body = _component(part)
            yield f"<{tag}> {part.dim_out} {part.dim_in}".encode()
            for item in body:
                yield from _item(item)


def _item(item: Any) -> Iterator[bytes]:
    if isinstance(item, Part):
        yield from _lines(chain.flattened(item))
    elif isinstance(item, tuple):
        yield " ".join(map(str, ["v", len(item), *item])).encode()
    elif not isinstance(item, np.ndarray):
        yield str(item).encode()
    elif item.ndim == 1:
        yield b"v %d %s" % (len(item), next(text_rows(item[None])))
    else:
        yield b"m %d %d" % item.T.shape
        yield from text_rows(item.T)


def _component(part: Part) -> list[Any]:
    """The tag and the body: arrays, tuples of integers, blocks and plain words."""
    params = part.params
    match part.layer:
        case layers.Affine() as layer:
            weight = params["weight"].T if layer.transposed else params["weight"]
            return ["biasedlinearity", weight, params.get("bias", np.zeros(part.dim_out))]
        case tnet.SharedAffine(bias=True, count=count):
            return ["sharedlinearity", count, params["weight"], params["bias"]]
        case tnet.SharedAffine():
            return ["blocklinearity", params["weight"]]
        case kaldi.BandConvolution() as layer if layer.size == layer.step and (
            layer.bands == layer.dim_in
        ):
            count = layer.bands // layer.size
            return ["sharedlinearity", count, params["weight"], params["bias"]]
        case tnet.BlockDiagonal(inputs=inputs):
            return ["discretelinearity", len(inputs), *params.values()]
        case tnet.SparseAffine():
            return ["sparselinearity", params["weight"], params["bias"], params["mask"]]
        case tnet.Rbm(sparsity_cost=cost) as layer:
            arrays = [params[slot] for slot in ("weight", "visible_bias", "bias")]
            body = [f"{layer.visible} {layer.hidden}", *arrays]
            return ["rbm", *body] if cost is None else ["rbmsparse", *body, f"{cost:.9g}"]
        case layers.RNN(activation="sigmoid", reverse=False):
            weight = np.concatenate([params["input_weight"], params["recurrent_weight"]])
            return ["recurrent", weight, params["bias"]]
        case layers.Sigmoid():
            return ["sigmoid"]
        case layers.Softmax() | kaldi.HiddenSoftmax():
            return ["softmax"]
        case tnet.BlockSoftmax(widths=widths):
            return ["blocksoftmax", tuple(widths)]
        case Splice(offsets=offsets):
            return ["expand", tuple(offsets)]
        case tnet.Copy(columns=columns):
            return ["copy", tuple(column + 1 for column in columns)]
        case tnet.Transpose(frames=frames):
            return ["transpose", frames]
        case layers.Bias():
            return ["bias", params["bias"]]
        case layers.Scale():
            return ["window", params["scale"]]
        case tnet.Log():
            return ["log"]
        case BlockArray():
            blocks = enumerate(part.blocks(), start=1)
            items = [item for k, block in blocks for item in (f"<block> {k}", block, "<endblock>")]
            return ["blockarray", len(part.layer.blocks), *items]
    raise part.refused("TNet")
