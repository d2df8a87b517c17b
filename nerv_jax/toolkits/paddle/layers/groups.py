"""What a recurrent group of Paddle v1 needs beside delayed connections."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from nerv_jax.compiler.tuning import Tuning
from nerv_jax.graph.network import Network
from nerv_jax.layers.base import Context, DimWide, Layer, Param, Params, Port, Whole
from nerv_jax.layers.registry import register
from nerv_jax.ops.borders import Borders, zero_padding
from nerv_jax.toolkits.paddle.layers.sequences import ranks, spoiled


@register("PaddleRepeat")
@dataclass(frozen=True)
class PaddleRepeat(DimWide):
    """`input[..., dim]` on the time axis of `like`: a per-sequence value comes at every frame."""

    dim: int
    finite: ClassVar[bool] = True

    def input_ports(self) -> Sequence[Port]:
        return [Port("input", self.dim), Port("like")]

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        return inputs[0]


@register("PaddleConstant")
@dataclass(frozen=True)
class PaddleConstant(DimWide):
    """`[batch, dim]` full of `value`: one row for each sequence of `like`."""

    dim: int
    value: float = 0.0
    finite: ClassVar[bool] = True
    ignores_frames: ClassVar[bool] = True  # so a stream need not wait for them

    def input_ports(self) -> Sequence[Port]:
        return [Port("like", None, "whole")]

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        return jnp.full((inputs[0].valid.shape[1], self.dim), self.value, float)


@register("PaddleInnerSequence")
@dataclass(frozen=True)
class PaddleInnerSequence(Layer):
    """A `network` over whole sequences that runs once for each step of a group.

    This is attention, and the inner level of a nested group. The network's per-sequence inputs
    get the step's rows, and its one output is the step's row. Its sequence inputs are the same at
    every step, but on the `spanned` axes a step sees one subsequence: each adds a port of spans.

    Attributes:
        widths: of the network's inputs.
        joins: the output is a subsequence. Those of all steps are joined into one sequence, on the
            time axis of a last port.
    """

    network: Network
    widths: Sequence[int]
    dim_out: int
    spanned: Sequence[str] = ()
    joins: bool = False

    @property
    def _axes(self) -> list[str | None]:
        return [self.network.wiring.axis(end) for end in self.network.wiring.inputs]

    def input_ports(self) -> Sequence[Port]:
        axes = [*self._axes, *(None for _ in self.spanned)]
        widths = [*self.widths, *(2 for _ in self.spanned)]
        return [
            Port(f"input{number}", width, "whole" if axis or self.joins else "values")
            for number, (axis, width) in enumerate(zip(axes, widths, strict=True), start=1)
        ] + [Port("like")] * self.joins

    def output_ports(self) -> Sequence[Port]:
        return [Port("output", self.dim_out)]

    def param_specs(self) -> Mapping[str, Param]:
        return self.network.wiring.params

    def param_ids(self, name: str) -> dict[str, str]:
        return {id: id for id in self.param_specs()}

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        axes = [*self._axes, *(None for _ in self.spanned)]
        rows = {port: inputs[port] for port, axis in enumerate(axes) if axis is None}

        def one_step(rows: dict[int, Array], step: Array | int) -> Array:
            given = [rows.get(port, inputs[port]) for port in range(len(axes))]
            return self._run(params, given, context.fold_in(step))

        if self.joins:  # a padding step gets an empty span, and so adds nothing
            rows = {port: zero_padding(x.valid, x.values) for port, x in rows.items()}
        first = next(iter(rows.values()), None)
        if first is None or first.ndim == 2:
            return one_step(rows, 0)
        outputs = jax.vmap(one_step)(rows, jnp.arange(first.shape[0]))
        return outputs.sum(axis=0) if self.joins else outputs

    def _run(self, params: Params, given: list[Any], context: Context) -> Array:
        values, spans = given[: len(self.widths)], given[len(self.widths) :]
        masks = {axis: x.valid for axis, x in zip(self._axes, values, strict=True) if axis}
        for axis, span in zip(self.spanned, spans, strict=True):
            rank = ranks(masks[axis])
            masks[axis] &= (rank >= span[None, :, 0]) & (rank < span[None, :, 1])
        (output,), _ = self.network.apply(
            params,
            [x.values if isinstance(x, Whole) else x for x in values],
            flags={axis: _flags_of(valid) for axis, valid in masks.items()},
            key=context.key,
            tuning=Tuning(reference=context.tuning.reference, precision=context.tuning.precision),
        )
        for span in spans:
            output += spoiled(span[None]) if self.joins else spoiled(span[None])[0]
        return output


def _flags_of(valid: Array) -> Array:
    rank = ranks(valid)
    return Borders(valid, valid & (rank == 0), valid & (rank == rank[-1:])).flags
