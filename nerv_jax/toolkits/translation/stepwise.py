"""A translation network run one target word at a time, as a search needs it."""

from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from nerv_jax.errors import UsageError
from nerv_jax.graph.calls import call_layer
from nerv_jax.graph.connections import End
from nerv_jax.graph.cycle import Member, step_members
from nerv_jax.graph.execution import slot_params
from nerv_jax.graph.network import Network
from nerv_jax.graph.wiring import TIME
from nerv_jax.kernels.tuning import Tuning
from nerv_jax.layers.base import Context, Params, SequenceLayer, Whole
from nerv_jax.toolkits.translation.pairs import SOURCE

_WORDS, _LOGITS, _ALIGNMENT = End("target_embedding", 0), End("logits", 0), End("attention", 1)
_NEEDED = ("source_embedding", _WORDS.layer, _LOGITS.layer, _ALIGNMENT.layer, "loss")

# What each delayed connection delivers at the next step, `[batch, dim]`, by its name.
Past = dict[str, Array]


class Memory(NamedTuple):
    """What the decoder reads of the source: `frames[source, batch, dim]` by port, and a mask."""

    frames: Mapping[str, Array]
    valid: Array


class Stepwise:
    """The layers of `network` that lie on the target's time axis, and what they read.

    `name` is what errors call the model.
    """

    def __init__(self, network: Network, name: str) -> None:
        wiring = network.wiring
        if any(layer not in network.layers for layer in _NEEDED):
            raise UsageError(
                f"{name} is no translation model. Give an .npz or .bin of dl4mt, Nematus, Amun or "
                "Marian, or a checkpoint that was made from one."
            )
        self._network = network
        needed = network.plan([str(_LOGITS)], Tuning()).layers
        self._order = [n for n in needed if wiring.axes[n] == TIME and n != _WORDS.layer]
        feeds = dict.fromkeys(feed for layer in self._order for feed in wiring.feeds[layer])
        self._delayed = [feed for feed in feeds if feed.delay]
        self._whole = [feed.source for feed in feeds if wiring.axis(feed.source) == SOURCE]
        for layer in self._order:
            if isinstance(wiring.layers[layer], SequenceLayer) or not all(
                feed.source in self._whole
                or (feed.delay in (0, 1) and feed.source.layer in self._order)
                or (feed.delay == 1 and feed.source == _WORDS)
                for feed in wiring.feeds[layer]
            ):
                raise UsageError(
                    f"{name}: layer {layer!r} cannot be run word by word. A decoder's layers keep "
                    "no state, and read the source whole, each other, or the last step."
                )

    # Equal networks share their compiled searches, as a model does with its fine-tuned self.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stepwise) and self._network == other._network

    def __hash__(self) -> int:
        return hash(self._network)

    def encode(self, params: Params, source: Array, flags: Array) -> tuple[Memory, Past]:
        """Run the encoder on ids `[source, batch]`."""
        ends = [*self._whole, *(feed.initial for feed in self._delayed if feed.initial)]
        values, _ = self._network.apply(
            params, [source], flags={SOURCE: flags}, outputs=list(map(str, ends))
        )
        known, widths = dict(zip(ends, values, strict=True)), self._network.wiring.widths
        past = {
            str(feed): known[feed.initial]
            if feed.initial
            else jnp.zeros((source.shape[1], widths[feed.source] or 1))
            for feed in self._delayed
        }
        return Memory({str(end): known[end] for end in self._whole}, flags != 0), past

    def step(self, params: Params, memory: Memory, past: Past) -> tuple[Array, Array, Past]:
        """Logits `[batch, words]`, attention `[batch, source]`, and the states for `after`."""
        whole = {end: Whole(memory.frames[str(end)], memory.valid) for end in self._whole}
        members = {name: self._member(name, params, whole) for name in self._order}
        valid = jnp.ones(memory.valid.shape[1:], bool)
        now, _ = step_members(self._network.wiring, members, past, {}, valid)
        states = {str(feed): now[feed.source] for feed in self._delayed if feed.source != _WORDS}
        return now[_LOGITS], now[_ALIGNMENT], states

    def after(self, params: Params, states: Past, words: Array) -> Past:
        """The past of the next step, once `words[...]` are chosen."""
        wiring, name = self._network.wiring, _WORDS.layer
        own, valid = slot_params(wiring, name, params), jnp.ones(words.shape, bool)
        (rows,), _ = call_layer(wiring, name, own, [words], None, Context(), valid)
        return states | {str(feed): rows for feed in self._delayed if feed.source == _WORDS}

    def _member(self, name: str, params: Params, whole: Mapping[End, Whole]) -> Member:
        wiring = self._network.wiring
        feeds = enumerate(wiring.feeds[name])
        always = {port: whole[feed.source] for port, feed in feeds if feed.source in whole}
        return Member(slot_params(wiring, name, params), Context(), {}, always)
