"""A translation model's `Architecture`, and the network whose parameter ids are its file's keys.

The inputs are source ids on the axis "source" and target ids on "time", each ending in EOS. The
output is the loss of each target word.
"""

import dataclasses
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nerv_jax.graph.network import Network
from nerv_jax.layers.activations import Identity, Tanh
from nerv_jax.layers.attention import Attention
from nerv_jax.layers.base import Layer
from nerv_jax.layers.combiners import Concat, Sum
from nerv_jax.layers.linear import Affine, Embedding
from nerv_jax.layers.losses import SoftmaxCrossEntropy
from nerv_jax.layers.pooling import Pool
from nerv_jax.toolkits.translation.layers import NematusDense, NematusGRU

OUTPUT_MATRIX = "ff_logit_W"
TRANSPOSED_OUTPUT_MATRIX = "decoder_ff_logit_l2_Wt"
# A layer that does nothing. It marks the network itself, which outlives a model's metadata.
RIGHT_LEFT = "right_to_left"
_READOUT = ("prev", "lstm", "ctx")


@dataclass(frozen=True)
class Architecture:
    """All that tells one translation network from another.

    Attributes:
        norm: None, "amun" or "nematus".
        target_table: the key of the target embedding, which is "Wemb" if tied to the source's.
        output_matrix: its key, which is `target_table` if tied.
        transitions: cells without input, in the encoder, the decoder and the stacked decoders.
        two_way_layers: encoder layers with both directions; `one_way_layers` follow them.
        upper_layers: decoder layers above the one with attention.
        deep_context: whether those also read the attention's context.
        s2s: whether the keys have the names of Marian's type s2s.
        right_left: whether it takes both sentences reversed, with EOS still last.
    """

    source_words: int
    target_words: int
    embedding: int
    state: int
    norm: str | None = None
    target_table: str = "Wemb_dec"
    output_matrix: str = OUTPUT_MATRIX
    transitions: tuple[int, int, int] = (0, 0, 0)
    two_way_layers: int = 1
    one_way_layers: int = 0
    upper_layers: int = 0
    deep_context: bool = False
    s2s: bool = False
    right_left: bool = False

    @property
    def is_stacked(self) -> bool:
        """Whether it has Nematus's further layers, which Marian and Amun lack."""
        return self.two_way_layers + self.one_way_layers + self.upper_layers > 1

    def network(self) -> Network:
        """The network."""
        draft = _Draft(self)
        annotations = _add_encoder(draft, self)
        state = _add_decoder(draft, self, annotations)
        _add_output(draft, self, state)
        return Network(draft.layers, draft.connections, {"<input>[1]": "source"})


def s2s_key(key: str, *, shared_table: bool = False) -> str:
    """The name that Marian's type s2s has for a key of the other types."""
    rules: dict[str, Any] = {
        r"Wemb": "Wemb" if shared_table else "encoder_Wemb",
        r"Wemb_dec": "decoder_Wemb",
        r"encoder_(.+)": r"encoder_bi_\1",
        r"decoder_([WUb]x?)": r"decoder_cell1_\1",
        r"decoder_Wc(x?)": r"decoder_cell2_W\1",
        r"decoder_([Ub]x?)_nl": r"decoder_cell2_\1",
        r"ff_logit_([Wb])": r"decoder_ff_logit_l2_\1",
        r"ff_logit_(prev|lstm|ctx)_([Wb])": (
            lambda found: f"decoder_ff_logit_l1_{found[2]}{_READOUT.index(found[1])}"
        ),
        r"(ff_.+)": r"decoder_\1",
    }
    for pattern, new in rules.items():
        if re.fullmatch(pattern, key):
            return re.sub(pattern, new, key)
    return key


class _Draft:
    """Layers and connections as they are added."""

    def __init__(self, architecture: Architecture) -> None:
        self.architecture = architecture
        self.layers: dict[str, Layer] = {}
        self.connections: list[tuple[Any, ...]] = []

    def add(self, name: str, layer: Layer, *feeds: Any, **keys: str) -> str:
        """A feed is a port or `(port, delay[, initial])`; `keys` gives the key of each slot."""
        ids = {slot: keys[slot] for slot in layer.param_specs()}
        if self.architecture.s2s:
            shared = self.architecture.target_table == "Wemb"
            ids = {slot: s2s_key(key, shared_table=shared) for slot, key in ids.items()}
        self.layers[name] = dataclasses.replace(layer, ids=ids)
        for number, feed in enumerate(feeds, start=1):
            source, *delay = feed if isinstance(feed, tuple) else (feed,)
            self.connections.append((source, f"{name}[{number}]", *delay))
        return name

    def feed_forward(self, name: str, feed: Any, sizes: tuple[int, int], gamma: str) -> str:
        """One of the dense layers whose keys start with "ff_"."""
        keys = {"W": f"{name}_W", "b": f"{name}_b", "W_lns": f"{name}_ln_s"}
        layer = NematusDense(*sizes, self.architecture.norm)
        return self.add(name, layer, feed, **keys, W_lnb=f"{name}_ln_b", gamma=gamma)

    def projection(
        self, name: str, feed: str, dim_in: int, matrix: str, gamma: str, bias: str = ""
    ) -> str:
        """The dense layer that makes attention's keys, or its query."""
        layer = NematusDense(
            dim_in, 2 * self.architecture.state, self.architecture.norm, bool(bias)
        )
        keys = {"W": matrix, "W_lns": f"{matrix}_lns", "W_lnb": f"{matrix}_lnb"}
        return self.add(name, layer, feed, **keys, b=bias, gamma=gamma)

    def cell(
        self, name: str, layer: NematusGRU, *feeds: Any, key: Callable[[str], str] | None = None
    ) -> str:
        """A GRU whose keys are `key(slot)`, by default `<name>_<slot>`."""
        keys = {slot: key(slot) if key else f"{name}_{slot}" for slot in layer.param_specs()}
        return self.add(name, layer, *feeds, **keys)

    def residual(self, name: str, below: str) -> str:
        """The sum of a layer's output and the layer below."""
        return self.add(f"{name}_sum", Sum(), name, below)


def _add_encoder(draft: _Draft, arch: Architecture) -> str:
    def recurrence(name: str, below: str, dim_in: int, dim_out: int, delay: int) -> str:
        layer = NematusGRU(dim_in, dim_out, arch.norm, transitions=arch.transitions[0])
        return draft.cell(name, layer, below, (name, delay))

    table = Embedding(arch.source_words, arch.embedding)
    words = draft.add("source_embedding", table, "<input>[1]", weight="Wemb")
    if arch.right_left:
        words = draft.add(RIGHT_LEFT, Identity(), words)
    size = arch.state
    forward = recurrence("encoder", words, arch.embedding, size, 1)
    backward = recurrence("encoder_r", words, arch.embedding, size, -1)
    for level in range(2, arch.two_way_layers + 1):  # each direction reads the other one below
        forward, backward = (
            draft.residual(recurrence(f"encoder_{level}", backward, size, size, 1), backward),
            draft.residual(recurrence(f"encoder_r_{level}", forward, size, size, -1), forward),
        )
    top = draft.add("annotations", Concat((size, size)), forward, backward)
    for above in range(1, arch.one_way_layers + 1):
        name = f"encoder_{arch.two_way_layers + above}"
        top = draft.residual(recurrence(name, top, 2 * size, 2 * size, 1), top)
    return top


def _add_decoder(draft: _Draft, arch: Architecture, annotations: str) -> str:
    size, wide = arch.state, 2 * arch.state
    mean = draft.add("source_mean", Pool("mean"), annotations)
    start = draft.add(
        "start", Tanh(), draft.feed_forward("ff_state", mean, (wide, size), "ff_state_gamma")
    )
    table = Embedding(arch.target_words, arch.embedding)
    words = draft.add("target_embedding", table, "<input>[2]", weight=arch.target_table)
    first = NematusGRU(arch.embedding, size, arch.norm)
    draft.cell("decoder_cell1", first, (words, 1), ("decoder_cell2", 1, start), key=_first_key)
    keys = draft.projection(
        "keys", annotations, wide, "decoder_Wc_att", "decoder_att_gamma1", "decoder_b_att"
    )
    query = draft.projection(
        "query", "decoder_cell1", size, "decoder_W_comb_att", "decoder_att_gamma2"
    )
    draft.add("attention", Attention(wide, wide), query, keys, annotations, weight="decoder_U_att")
    second = NematusGRU(wide, size, arch.norm, conditional=True, transitions=arch.transitions[1])
    top = draft.cell("decoder_cell2", second, "attention", "decoder_cell1", key=_second_key)
    for level in range(2, arch.upper_layers + 2):
        name, below, dim_in = f"decoder_{level}", top, size
        if arch.deep_context:
            below, dim_in = f"{name}_input", size + wide
            draft.add(below, Concat((size, wide)), top, "attention")
        layer = NematusGRU(dim_in, size, arch.norm, transitions=arch.transitions[2])
        top = draft.residual(draft.cell(name, layer, below, (name, 1, start)), top)
    return top


def _first_key(slot: str) -> str:
    return f"decoder_cell1_{slot}" if "gamma" in slot else f"decoder_{slot}"


def _second_key(slot: str) -> str:
    if "gamma" in slot:
        return f"decoder_cell2_{slot}"
    return "decoder_" + re.sub(r"^([Ub]x?)", r"\1_nl", slot.replace("W", "Wc"))


def _add_output(draft: _Draft, arch: Architecture, state: str) -> None:
    feeds = (("target_embedding", 1), state, "attention")
    widths = (arch.embedding, arch.state, 2 * arch.state)
    terms = [
        draft.feed_forward(
            f"ff_logit_{name}", feeds[n], (widths[n], arch.embedding), f"ff_logit_l1_gamma{n}"
        )
        for n, name in enumerate(_READOUT)
    ]
    readout = draft.add("readout", Tanh(), draft.add("readout_sum", Sum(count=3), *terms))
    transposed = arch.output_matrix != OUTPUT_MATRIX
    output = Affine(arch.embedding, arch.target_words, transposed=transposed)
    draft.add("logits", output, readout, weight=arch.output_matrix, bias="ff_logit_b")
    draft.add("loss", SoftmaxCrossEntropy(arch.target_words), "logits", "<input>[2]")
    draft.connections.append(("loss", "<output>[1]"))
