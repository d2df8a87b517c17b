"""What running and fine-tuning a speech model share: its parts, and features that fit them."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from nerv_jax import layers
from nerv_jax.errors import DataError, UsageError
from nerv_jax.files.paths import PathLike, expanded, os_errors
from nerv_jax.formats.api import load_model
from nerv_jax.graph.network import Network
from nerv_jax.graph.outputs import prediction_ports
from nerv_jax.graph.planned import Planned
from nerv_jax.model import Model
from nerv_jax.toolkits.speech import streaming
from nerv_jax.toolkits.speech.features import streams
from nerv_jax.toolkits.speech.features.streams import Location, Utterance
from nerv_jax.toolkits.speech.kaldi import items, reader
from nerv_jax.toolkits.speech.scanner import Scanner


def as_model(model: Model | PathLike) -> Model:
    """The model, or that in the file; it must map frames of features to frames."""
    found = model if isinstance(model, Model) else _load(model)
    network, wiring = found.network, found.network.wiring
    plan = network.plan(prediction_ports(network))
    takes_ids = any(wiring.port(end).kind == "ids" for end, _ in wiring.readers[wiring.inputs[0]])
    is_simple = list(plan.inputs) == wiring.inputs[:1] and len(plan.outputs) == 1
    if takes_ids or not is_simple or not wiring.axis(plan.outputs[0].source):
        raise UsageError(
            f"{'The model' if found is model else model} does not map one input of features to "
            "one output a frame. Load it with load_model, and call it from Python."
        )
    return found


def _load(path: PathLike) -> Model:
    streams.refuse_plain_command(path)
    location = Location.of_argument(path)
    if location.offset is None or location.range is not None:
        return load_model(path)
    with streams.opened(location, may_run=False) as file:
        items.start_object(source := Scanner(file, location.path, location.offset))
        return reader.scan_model(source)


def as_transform(transform: Model | PathLike | None, model: Model) -> Model | None:
    """The feature transform, checked against the model after it. An empty file is none."""
    if transform is None or (not isinstance(transform, Model) and _is_empty(expanded(transform))):
        return None
    found = as_model(transform)
    given, taken = width_at(found.network, output_port(found.network)), input_width(model)
    if given and taken and given != taken:
        raise DataError(
            f"The feature transform gives {given} values a frame, but the model takes {taken}. "
            "Use the transform that the model was trained with."
        )
    return found


def _is_empty(path: Path) -> bool:
    with os_errors(path, "read"):
        return path.is_file() and path.stat().st_size < 16 and not path.read_bytes().strip()


def output_port(network: Planned) -> str:
    """The network's prediction."""
    return prediction_ports(network)[0]


def source_of(network: Planned, port: str) -> tuple[layers.Layer | None, str]:
    """The layer that computes `port`, and the port that feeds that layer."""
    feed = streaming.feed_of(network, port)
    layer = network.wiring.layers.get(feed.source.layer)
    if layer is None or feed.delay or (before := network.wiring.feeds[feed.source.layer][0]).delay:
        return None, port
    return layer, str(before.source)


def width_at(network: Network, port: str) -> int | None:
    """The width of a port, unless it follows that of the input."""
    return network.wiring.widths[streaming.feed_of(network, port).source]


def input_width(model: Model) -> int | None:
    """The width that a model takes, unless it takes any."""
    return model.network.wiring.widths[model.network.wiring.inputs[0]]


def fitting(
    utterances: Iterable[Utterance], name: str, model: Model, transform: Model | None
) -> Iterator[Utterance]:
    """The utterances, each checked to be as wide as the first network takes."""
    own = transform and input_width(transform)
    width, taker = (own, "the feature transform") if own else (input_width(model), "the model")
    for one in utterances:
        if not one.frames.size:  # Kaldi's empty matrix has no columns either
            yield one._replace(frames=np.zeros((0, width or one.frames.shape[1] or 1), np.float32))
            continue
        if width is None:
            width, taker = one.frames.shape[1], "the first utterance, and so the model,"
        if one.frames.shape[1] != width:
            repair = "" if transform else ", or give its feature transform (--feature-transform)"
            raise DataError(
                f"{name}: {one.key!r} has {one.frames.shape[1]} values a frame, but {taker} takes "
                f"{width}. Use the features that it was trained on{repair}."
            )
        yield one


def transformed(
    transform: Model | None, stream: streaming.Stream[streaming.Tag]
) -> streaming.Stream[streaming.Tag]:
    """The stream after the feature transform, if there is one."""
    return streaming.run(transform, stream, output_port(transform.network)) if transform else stream
