"""TNet's block array: column stripes, each through its own network."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from nerv_jax.compiler.tuning import Tuning
from nerv_jax.errors import WiringError, check_choice, check_count
from nerv_jax.graph.nested import as_layer
from nerv_jax.layers.base import Context, Layer, Outputs, Param, Params, Port, SequenceLayer
from nerv_jax.layers.registry import register


@register("BlockArray")
@dataclass(frozen=True)
class BlockArray(Layer):
    """Cuts `[..., dim_in]` into stripes, gives one to each block and joins their outputs.

    Blocks are called `block1`, `block2`, ..., and their parameters `block1.<slot>`. Equal blocks
    run under one `vmap`, each with its own parameters, unless they are faster apart.

    Attributes:
        blocks: networks, layers or NNX modules, each with one input and one output.
        dim_in: if given, it is checked against the sum over the blocks, as is `dim_out`.
        widths: the width of each stripe, needed only if a block leaves its own open.
        frozen: the names of blocks that do not train. Errors still flow through them.

    >>> from nerv_jax.layers import GRU, Affine
    >>> array = BlockArray([Affine(3, 8), Affine(3, 8), GRU(5, 4)], frozen=["block3"])
    >>> array.dim_in, array.dim_out
    (11, 20)
    """

    blocks: Sequence[Any]
    dim_in: int | None = field(default=None, kw_only=True)
    dim_out: int | None = field(default=None, kw_only=True)
    widths: Sequence[int] = field(default=(), kw_only=True)
    frozen: Sequence[str] = field(default=(), kw_only=True)

    def __post_init__(self) -> None:
        settle = functools.partial(object.__setattr__, self)
        if not isinstance(self.blocks, list | tuple):
            raise WiringError(f"BlockArray takes a list of blocks, not {self.blocks!r}.")
        if not self.blocks:
            raise WiringError("A block array needs at least 1 block, and has 0.")
        settle("blocks", tuple(map(_as_block, self.blocks, self.names)))
        settle("widths", self._stripe_widths())
        settle("frozen", (self.frozen,) if isinstance(self.frozen, str) else tuple(self.frozen))
        for name in self.frozen:
            check_choice("block", name, self.names)
        for name, widths in (("dim_in", self.widths), ("dim_out", self.output_widths)):
            if getattr(self, name) not in (None, sum(widths)):
                raise WiringError(
                    f"The block array declares an {name[4:]}put width of {getattr(self, name)}, "
                    f"but its blocks' sum to {sum(widths)} ({' + '.join(map(str, widths))}). "
                    "Make the two equal."
                )
            settle(name, sum(widths))
        # Only an array with no block that looks across frames fits after pooling or in a cycle.
        across = any(isinstance(block, SequenceLayer) for block in self.blocks)
        if type(self) in (BlockArray, SequenceBlockArray):
            settle("__class__", SequenceBlockArray if across else BlockArray)
        super().__post_init__()

    @property
    def names(self) -> list[str]:
        """The blocks' names, in order."""
        return [f"block{number}" for number in range(1, len(self.blocks) + 1)]

    @property
    def output_widths(self) -> tuple[int, ...]:
        """The width of each block's output."""
        pairs = zip(self.blocks, self.widths, strict=True)
        return tuple(block.output_ports()[0].width or width for block, width in pairs)

    @functools.cached_property
    def groups(self) -> tuple[tuple[int, ...], ...]:
        """The indices of equal blocks, which can run together."""
        kinds = list(zip(self.blocks, self.widths, strict=True))
        groups: list[list[int]] = []
        for index, kind in enumerate(kinds):
            if group := next((g for g in groups if _equal(kinds[g[0]], kind)), None):
                group.append(index)
            else:
                groups.append([index])
        return tuple(map(tuple, groups))

    @property
    def finite(self) -> bool:  # type: ignore[override]
        return all(block.finite for block in self.blocks)

    def input_ports(self) -> Sequence[Port]:
        return [Port("input", self.dim_in)]

    def output_ports(self) -> Sequence[Port]:
        return [Port("output", self.dim_out)]

    def param_specs(self) -> Mapping[str, Param]:
        return {
            f"{name}.{slot}": spec._replace(trainable=False) if name in self.frozen else spec
            for name, block in zip(self.names, self.blocks, strict=True)
            for slot, spec in block.scaled_specs().items()
        }

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        return self._run_blocks(params, inputs[0], [None] * len(self.blocks), context)[0]

    def _runs(self, frames: int, tuning: Tuning) -> list[tuple[int, ...]]:
        """`groups`, but with the blocks apart whose products are large enough on their own."""
        runs: list[tuple[int, ...]] = []
        for group in self.groups:
            block = self.blocks[group[0]]
            weights = sum(math.prod(spec.shape) for spec in block.param_specs().values())
            # A recurrence takes its frames a step at a time, and an export leaves them open.
            at_once = frames if isinstance(frames, int) and not block.reads_past else 1
            is_joined = tuning.joins_blocks(weights, at_once)
            runs += [group] if is_joined else [(index,) for index in group]
        return runs

    def _stripe_widths(self) -> tuple[int, ...]:
        own = [block.input_ports()[0].width for block in self.blocks]
        widths = list(self.widths) or own
        if len(widths) != len(own):
            raise WiringError(f"The block array has {len(own)} blocks, but {len(widths)} widths.")
        for name, width, taken in zip(self.names, widths, own, strict=True):
            if width is None:
                raise WiringError(
                    f"The input width of {name} is open. Give its first layer a width, or give "
                    "BlockArray the width of each stripe: widths=[...]."
                )
            check_count(f"The width of {name}", width)
            if taken not in (None, width):
                raise WiringError(f"{name} takes a width of {taken}, but its stripe has {width}.")
        return tuple(widths)

    def _block_params(self, params: Params) -> list[Params]:
        def own(name: str, block: Layer) -> Params:
            found = {slot: params[f"{name}.{slot}"] for slot in block.param_specs()}
            return lax.stop_gradient(found) if name in self.frozen else found

        return list(map(own, self.names, self.blocks))

    def _run_blocks(
        self, params: Params, x: Array, states: Sequence[Any], context: Context
    ) -> tuple[Array, list[Any]]:
        own = self._block_params(params)
        edges = [0, *itertools.accumulate(self.widths)]
        pieces: dict[int, Array] = {}
        after = list(states)
        for group in self._runs(math.prod(x.shape[:-1]), context.tuning):
            block, first = self.blocks[group[0]], group[0]

            def run(params: Params, x: Array, state: Any, index: Any, block: Layer = block) -> Any:
                (y,), state = block.run(params, [x], state, context.fold_in(index))
                return y, state

            # Neighbours are cut out and put back in one piece.
            spans = _spans(group)
            stripes = _joined([x[..., edges[start] : edges[stop]] for start, stop in spans])
            if len(group) == 1:
                pieces[first], after[first] = run(own[first], stripes, states[first], first)
                continue
            ys, stacked = jax.vmap(run, in_axes=(0, -2, 0, 0), out_axes=(-2, 0))(
                _stacked([own[index] for index in group]),
                stripes.reshape(*x.shape[:-1], len(group), -1),
                _stacked([states[index] for index in group]),
                jnp.array(group),
            )
            for start, stop in spans:
                place = group.index(start)
                pieces[start] = ys[..., place : place + stop - start, :].reshape(*x.shape[:-1], -1)
            for place, index in enumerate(group):
                after[index] = jax.tree.map(lambda leaf, place=place: leaf[place], stacked)
        return _joined([pieces[start] for start in sorted(pieces)]), after


@register("SequenceBlockArray")
class SequenceBlockArray(BlockArray, SequenceLayer):
    """What a `BlockArray` becomes when a block looks across frames; it carries their states."""

    @property
    def reads_future(self) -> bool:
        return any(block.reads_future for block in self.blocks)

    @property
    def pools(self) -> bool:
        return any(block.pools for block in self.blocks)

    def initial_state(self, params: Params, batch: int) -> Any:
        pairs = zip(self.blocks, self._block_params(params), strict=True)
        return [block.initial_state(own, batch) for block, own in pairs]

    def scan(
        self, params: Params, inputs: Sequence[Any], state: Any, context: Context
    ) -> tuple[Outputs, Any]:
        return self._run_blocks(params, inputs[0], state, context)


def _as_block(value: Any, name: str) -> Layer:
    wiring = getattr(value, "wiring", None)
    if value in (None, (), []) or (wiring is not None and not wiring.layers):
        raise WiringError(f"{name} is empty: a block needs at least 1 layer, and it has 0.")
    block = as_layer(value, name)
    inputs, outputs = block.input_ports(), block.output_ports()
    if (len(inputs), len(outputs)) != (1, 1):
        raise WiringError(
            f"A block has 1 input and 1 output, but {name} has {len(inputs)} and {len(outputs)}."
        )
    if inputs[0].kind != "values":
        raise WiringError(
            f"{name} takes ids or pools, but a block maps frames of values to frames. Put that "
            "layer outside the block array."
        )
    if block.ids:
        raise WiringError(
            f"{name} has ids of its own. To share parameters, give ids= to BlockArray, such as "
            '{"block2.weight": "array.block1.weight"}.'
        )
    return block


def _equal(first: Any, second: Any) -> bool:
    try:
        return bool(first == second)
    except ValueError:  # a field holds an array, so the blocks run apart
        return False


def _spans(indices: Sequence[int]) -> list[tuple[int, int]]:
    """`(start, stop)` of each run of consecutive numbers."""
    starts = [index for index in indices if index - 1 not in indices]
    stops = [index + 1 for index in indices if index + 1 not in indices]
    return list(zip(starts, stops, strict=True))


def _joined(arrays: Sequence[Array]) -> Array:
    return jnp.concatenate(arrays, axis=-1)


def _stacked(trees: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)
