"""A stream of utterances through a model, in bounded memory and a few shapes.

The frame-wise layers at the end of a network, where most of the work usually lies, run on blocks
of frames that ignore the borders of utterances. What comes before them, splicing apart, runs on
padded batches.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from nerv_jax.compiler.tuning import Tuning
from nerv_jax.compose.sequential import sequential
from nerv_jax.graph.connections import INPUT, OUTPUT, End, Feed
from nerv_jax.graph.network import Network
from nerv_jax.graph.padding import bucket_length
from nerv_jax.graph.param_checks import needed_params
from nerv_jax.graph.planned import Planned
from nerv_jax.layers.base import Layer, SequenceLayer
from nerv_jax.layers.splice import Splice
from nerv_jax.model import Model

Tag = TypeVar("Tag")
Stream = Iterable[tuple[Tag, np.ndarray]]

_WINDOW_FRAMES = 32768
_MOST_SLOTS = 16
_BATCH_FRAMES = 16384


def feed_of(network: Planned, port: str) -> Feed:
    """What the port called `port` delivers."""
    return network.plan([port]).outputs[0]


def split(network: Network, port: str) -> tuple[str | None, Network | None]:
    """The network up to `port` in two: a port to run it to, and a chain of frame-wise layers.

    Either is None if there is nothing for it to do. The chain has the network's parameter ids.
    """
    feed, tail = feed_of(network, port), dict[str, Layer]()
    if feed.delay:
        return port, None
    while (name := feed.source.layer) != INPUT:
        layer, feeds = network.layers[name], network.wiring.feeds[name]
        is_plain = len(feeds) == len(layer.output_ports()) == 1 and not feeds[0].delay
        if not is_plain or isinstance(layer, SequenceLayer) or layer.pools:
            break
        feed, tail = feeds[0], {name: layer, **tail}
    head = None if feed.source == End(INPUT, 0) else str(feed.source)
    return head, sequential(**tail) if tail else None


def run(model: Model, stream: Stream[Tag], port: str = OUTPUT) -> Stream[Tag]:
    """The values `[time, dim]` at `port` for each tagged utterance `[time, dim]`, in order."""
    head, tail = split(model.network, port)
    if head:
        stream = _across_frames(model, head, stream)
    return _by_blocks(tail, model, stream) if tail else stream


def _across_frames(model: Model, port: str, stream: Stream[Tag]) -> Stream[Tag]:
    network = model.network
    feed = feed_of(network, port)
    layer = network.layers.get(feed.source.layer)
    if type(layer) is not Splice or feed.delay:
        return _by_utterances(model, port, stream)
    (before,) = network.wiring.feeds[feed.source.layer]
    if before.delay:
        return _by_utterances(model, port, stream)
    # Splicing only copies, which the host does for any length without compiling.
    inputs = run(model, stream, str(before.source))
    return ((tag, _spliced(frames, layer.offsets)) for tag, frames in inputs)


def _spliced(frames: np.ndarray, offsets: Sequence[int]) -> np.ndarray:
    rows = np.add.outer(np.arange(len(frames)), offsets).clip(0, len(frames) - 1)
    return frames[rows].reshape(len(frames), len(offsets) * frames.shape[1])


def _by_utterances(model: Model, port: str, stream: Stream[Tag]) -> Stream[Tag]:
    for window in _windows(stream):
        tags, arrays = zip(*window, strict=True)
        fitting = max(_BATCH_FRAMES // max(1, *map(len, arrays)), 1)
        slots = min(1 << (fitting.bit_length() - 1), _MOST_SLOTS)
        yield from zip(tags, model.predict(arrays, batch_size=slots, outputs=[port]), strict=True)


def _windows(stream: Stream[Tag]) -> Iterator[list[tuple[Tag, np.ndarray]]]:
    window, frames = [], 0
    for item in stream:
        window.append(item)
        frames += len(item[1]) + 1
        if frames >= _WINDOW_FRAMES:
            yield window
            window, frames = [], 0
    if window:
        yield window


def _by_blocks(chain: Network, model: Model, stream: Stream[Tag]) -> Stream[Tag]:
    params = needed_params(chain.wiring, list(chain.layers), model.params)
    size = Tuning().frames_a_call()
    waiting: deque[tuple[Tag, int]] = deque()
    inputs, outputs = Frames(), Frames()

    def advance(count: int, padded: int) -> Stream[Tag]:
        block = np.pad(inputs.take(count), ((0, padded - count), (0, 0)))
        (result,), _ = chain.apply(params, [block[:, None]])
        outputs.add(np.asarray(result)[:count, 0])
        while waiting and waiting[0][1] <= len(outputs):
            tag, length = waiting.popleft()
            yield tag, outputs.take(length)

    has_run = False
    for tag, frames in stream:
        waiting.append((tag, len(frames)))
        inputs.add(frames)
        while len(inputs) >= size:
            yield from advance(size, size)
            has_run = True
    if waiting:
        yield from advance(len(inputs), size if has_run else bucket_length(len(inputs)))


class Frames:
    """A queue of rows, which come and go in arrays of any length."""

    def __init__(self) -> None:
        self._arrays: deque[np.ndarray] = deque()
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def add(self, rows: np.ndarray) -> None:
        """Put `rows` at the back."""
        self._arrays.append(rows)
        self._count += len(rows)

    def take(self, count: int) -> np.ndarray:
        """A new array of the first `count` rows."""
        self._count -= count
        pieces = []
        while count > len(self._arrays[0]):
            pieces.append(self._arrays.popleft())
            count -= len(pieces[-1])
        pieces.append(self._arrays[0][:count])
        self._arrays[0] = self._arrays[0][count:]
        return np.concatenate(pieces)
