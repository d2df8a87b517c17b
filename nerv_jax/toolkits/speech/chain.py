"""Networks as TNet and Kaldi nnet1 hold them: one component after another."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nerv_jax.compose.sequential import sequential
from nerv_jax.errors import FormatError, UsageError, WiringError
from nerv_jax.graph.block_array import BlockArray
from nerv_jax.graph.connections import INPUT, OUTPUT
from nerv_jax.graph.nested import Nested, NestedFrames, as_layer
from nerv_jax.graph.network import Network
from nerv_jax.graph.param_checks import check_param
from nerv_jax.graph.planned import Planned
from nerv_jax.layers import ClipErrors, Identity, Layer, Loss
from nerv_jax.model import Model
from nerv_jax.params.repo import adopt
from nerv_jax.toolkits.speech.layers.tnet import Copy, check_equal


@dataclass(frozen=True)
class Part:
    """One component: a layer with its arrays, and their metadata, by slot."""

    layer: Layer
    params: Mapping[str, np.ndarray] = field(default_factory=dict)
    notes: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    name: str = ""
    width: int | None = None  # of the input, for a layer that leaves it open
    frozen: bool = False  # it lies in a block that does not train

    @property
    def dim_in(self) -> int:
        """The input width; 0 if nothing settles it."""
        return self.layer.input_ports()[0].width or self.width or 0

    @property
    def dim_out(self) -> int:
        """The output width."""
        return self.layer.output_ports()[0].width or self.dim_in

    def becoming(self, layer: Layer, **params: np.ndarray) -> "Part":
        """The same component as another layer, with any further arrays."""
        return dataclasses.replace(self, layer=layer, params={**self.params, **params})

    def member(self, name: str, layer: Layer, width: int | None = None) -> "Part":
        """The layer inside this one whose slots begin with `name`."""
        return self._inner(name, layer, {s: f"{name}.{s}" for s in layer.param_specs()}, width)

    def blocks(self) -> list["Part"]:
        """The blocks of a block array."""
        array = self.layer
        assert isinstance(array, BlockArray)
        blocks = map(self.member, array.names, array.blocks, array.widths)
        return [
            dataclasses.replace(block, frozen=self.frozen or name in array.frozen)
            for name, block in zip(array.names, blocks, strict=True)
        ]

    def refused(self, family: str, repair: str = "") -> FormatError:
        """The error for a component that the format `family` does not have."""
        if isinstance(self.layer, Loss):
            repair = "Build the network with a Softmax in place of its loss, and the same params."
        return FormatError(
            f"layer {self.name!r} is {self.layer!r}, which {family} has no component for. "
            + (repair or "Write an Orbax folder, which holds any registered layer.")
        )

    def _inner(self, name: str, layer: Layer, slots: Mapping[str, str], width: Any) -> "Part":
        specs = layer.param_specs()
        params = {own: self.params[slots[own]].reshape(spec.shape) for own, spec in specs.items()}
        notes = {own: self.notes.get(slot, {}) for own, slot in slots.items()}
        path = f"{self.name}.{name}" if self.name else name
        return Part(layer, params, notes, path, width, self.frozen)


def holding(layer: Layer, members: Mapping[str, Part]) -> Part:
    """The component `layer`, whose arrays are those of its `members` as `<name>.<slot>`."""
    return Part(
        layer,
        {f"{name}.{slot}": v for name, part in members.items() for slot, v in part.params.items()},
        {f"{name}.{slot}": v for name, part in members.items() for slot, v in part.notes.items()},
    )


def joined(parts: Sequence[Part]) -> Part:
    """A network of `parts`, each named for its type and place; none give the identity."""
    named = {
        f"{type(part.layer).__name__.removeprefix('Sequence').lower()}{place}": part
        for place, part in enumerate(parts or [Part(Identity())], start=1)
    }
    network = sequential(**{name: part.layer for name, part in named.items()})
    return holding(as_layer(network, ""), named)


def block_array(blocks: Sequence[Sequence[Part]], dim_in: int, dim_out: int) -> Part:
    """A block array of these chains, checked against the declared widths."""
    members = [joined(parts) if parts else None for parts in blocks]
    array = BlockArray([part and part.layer for part in members], dim_in=dim_in, dim_out=dim_out)
    return holding(array, {n: part for n, part in zip(array.names, members, strict=True) if part})


def as_model(parts: Sequence[Part], metadata: Mapping[str, Any]) -> Model:
    """The model of a file's components."""
    whole = joined(parts)
    assert isinstance(whole.layer, Nested | NestedFrames)
    assert isinstance(whole.layer.network, Network)
    arrays = {id: np.array(value, np.float32, order="C") for id, value in whole.params.items()}
    return Model(whole.layer.network, adopt(arrays, whole.notes), metadata)


@contextmanager
def checked(place: str, tag: str) -> Iterator[None]:
    """Turn a layer's refusal of its sizes into an error at the component's place in the file."""
    try:
        yield
    except (UsageError, WiringError) as error:
        raise FormatError(f"{place}: in {tag}: {error}") from None


def check_widths(part: Part, dim_in: int, dim_out: int, before: Sequence[Part]) -> None:
    """Refuse a component that does not fit its header, or the components `before` it."""
    check_equal("the declared input width", dim_in, "the component's", part.dim_in)
    check_equal("the declared output width", dim_out, "the component's", part.dim_out)
    if before:
        check_equal("the input width", dim_in, "the output before it", before[-1].dim_out)


def layer_order(network: Planned) -> list[str]:
    """The layers from input to output. A network that is no plain chain is a `FormatError`."""
    feeds, order, name = network.wiring.feeds, [], OUTPUT
    while name != INPUT:
        feed, layer = feeds[name][0], network.wiring.layers.get(name)
        if len(feeds[name]) > 1 or feed.delay or feed.source.port:
            if isinstance(layer, Loss):
                raise Part(layer, name=name).refused("the format")
            raise FormatError(
                f"{'layer ' if layer else ''}{name!r} has several inputs, a delayed one or part "
                "of an output, and the format holds only a chain of components. Use BlockArray "
                "for branches, or write an Orbax folder."
            )
        order.append(name := feed.source.layer)
    return order[-2::-1]


def components(model: Model) -> list[Part]:
    """The components of a model that is to be written, with float32 arrays on the host."""
    network = model.network
    layer_order(network)
    params = {}
    for id in network.param_shapes:
        check_param(network.wiring, id, model.params[id])
        with np.errstate(over="ignore"):
            params[id] = np.asarray(model.params[id]).astype(np.float32, copy=False)
        if not np.isfinite(params[id]).all():
            raise FormatError(f"{id!r} holds NaN or infinity, and so the file would not load.")
    whole = Part(Identity(), params, model.params.metadata)
    parts = _chain_of(network, whole)
    return flattened(parts[0], parts[1:]) if any(part.dim_in for part in parts) else _open(parts)


def _open(parts: Sequence[Part]) -> list[Part]:
    for part in parts:
        if not isinstance(part.layer, Identity):
            raise FormatError(f"the width of layer {part.name!r} is open. Give it one.")
    return []


def flattened(first: Part, rest: Sequence[Part] = ()) -> list[Part]:
    """Components with nested networks laid out in line; at least one, as a block needs."""
    found: list[Part] = []
    pending = [first, *rest]
    while pending:
        part = pending.pop(0)
        # A user's subclass of one of our layers may compute something else.
        if not type(getattr(part.layer, "cell", part.layer)).__module__.startswith("nerv_jax."):
            raise part.refused("the format")
        if isinstance(part.layer, Nested | NestedFrames):
            pending[:0] = _chain_of(part.layer.network, part)
        elif not isinstance(part.layer, Identity | ClipErrors):
            found.append(part)
    return found or [Part(Copy(first.dim_in, first.dim_in, tuple(range(first.dim_in))))]


def _chain_of(network: Planned, whole: Part) -> list[Part]:
    wiring, parts = network.wiring, []
    width = wiring.widths[wiring.inputs[0]] or whole.width
    for name in layer_order(network):
        parts.append(whole._inner(name, wiring.layers[name], wiring.param_ids[name], width))
        width = parts[-1].dim_out
    return parts
