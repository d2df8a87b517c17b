"""Kaldi nnet1's components that look across the frames of an utterance."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array

from nerv_jax.layers.base import Context, Layer, Outputs, Param, Params, Port, SequenceLayer
from nerv_jax.layers.recurrent import LSTM, Cell
from nerv_jax.layers.registry import register
from nerv_jax.ops import cells
from nerv_jax.ops.borders import zero_padding
from nerv_jax.toolkits.speech.layers.tnet import Component, check_equal

_LEAST_BASIS_WEIGHT = 0.1


@register("ClippedLSTM")
@dataclass(frozen=True)
class ClippedLSTM(Cell):
    """`LSTM` with peepholes and a projection, and a cell within ±`cell_clip` unless that is 0."""

    dim_in: int
    hidden: int
    projection: int
    cell_clip: float = 50.0
    finite: ClassVar[bool] = True

    @property
    def _unclipped(self) -> LSTM:
        return LSTM(self.dim_in, self.hidden, peepholes=True, projection=self.projection)

    def input_ports(self) -> Sequence[Port]:
        return self._unclipped.input_ports()

    def output_ports(self) -> Sequence[Port]:
        return self._unclipped.output_ports()

    def param_specs(self) -> Mapping[str, Param]:
        return self._unclipped.param_specs()

    def initial_state(self, params: Params, batch: int) -> Any:
        return self._unclipped.initial_state(params, batch)

    def step(self, params: Params, state: Any, *inputs: Any) -> tuple[Any, Array]:
        return cells.lstm_step(params, state, inputs[0], cell_clip=max(self.cell_clip, 0))


@dataclass(frozen=True)
class _Utterance(Component, SequenceLayer):
    """A layer that sums over a whole utterance, and may hold other layers by name."""

    @property
    def pools(self) -> bool:
        return True

    @property
    def members(self) -> Mapping[str, Layer]:
        """The layers inside it; their parameters are `<name>.<slot>`."""
        return {}

    def param_specs(self) -> Mapping[str, Param]:
        return {
            f"{name}.{slot}": spec
            for name, member in self.members.items()
            for slot, spec in member.scaled_specs().items()
        }

    def _run_member(self, name: str, params: Params, x: Array, context: Context) -> Array:
        member = self.members[name]
        own = {slot: params[f"{name}.{slot}"] for slot in member.param_specs()}
        state, number = member.initial_state(own, x.shape[1]), list(self.members).index(name)
        return member.run(own, [x], state, context.fold_in(number))[0][0]


def _total(x: Array, context: Context) -> Array:
    return zero_padding(context.frames.valid, x).sum(axis=0, keepdims=True)


def _count(x: Array, context: Context) -> Array:
    return jnp.maximum(context.frames.valid.sum(axis=0), 1).astype(x.dtype)[None, :, None]


def _widths(layer: Layer) -> tuple[int, int]:
    return layer.input_ports()[0].width or 0, layer.output_ports()[0].width or 0


@register("UtteranceMean")
@dataclass(frozen=True)
class UtteranceMean(_Utterance):
    """`Σ x / (frames + shrinkage)` over the utterance, or the plain sum, at every frame.

    `gradient_boost` is only kept for writing it back.
    """

    shrinkage: float = 0.0
    only_summing: bool = False
    gradient_boost: float = 100.0

    def scan(
        self, params: Params, inputs: Sequence[Any], state: Any, context: Context
    ) -> tuple[Outputs, Any]:
        x = inputs[0]
        divisor = 1 if self.only_summing else _count(x, context) + self.shrinkage
        return jnp.broadcast_to(_total(x, context) / divisor, x.shape), None


@register("UtteranceSummary")
@dataclass(frozen=True)
class UtteranceSummary(_Utterance):
    """The mean of `summary(x)` over the utterance, followed by `x`, at every frame."""

    summary: Layer

    @property
    def members(self) -> Mapping[str, Layer]:
        return {"summary": self.summary}

    def check(self) -> None:
        taken, given = _widths(self.summary)
        check_equal("the input width", self.dim_in, "the nested network's", taken)
        check_equal("the output width", self.dim_out, "that of mean and input", given + taken)

    def scan(
        self, params: Params, inputs: Sequence[Any], state: Any, context: Context
    ) -> tuple[Outputs, Any]:
        x = inputs[0]
        y = self._run_member("summary", params, x, context)
        mean = jnp.broadcast_to(_total(y, context) / _count(y, context), y.shape)
        return jnp.concatenate([mean, x], axis=-1), None


@register("MultiBasis")
@dataclass(frozen=True)
class MultiBasis(_Utterance):
    """`Σ selector(v)[k] basis<k>(u)` for the input `[u, v]`.

    A basis whose weight sums to at most 0.1 over the utterance is left out. `selector_rate` is
    only kept for writing it back.
    """

    selector: Layer
    bases: Sequence[Layer]
    selector_rate: float = 1.0

    @property
    def members(self) -> Mapping[str, Layer]:
        bases = {f"basis{k}": basis for k, basis in enumerate(self.bases, start=1)}
        return {"selector": self.selector, **bases}

    def check(self) -> None:
        taken, count = _widths(self.selector)
        check_equal("the number of bases", len(self.bases), "the selector's output width", count)
        for own, given in map(_widths, self.bases):
            check_equal("the input width", self.dim_in, "that of basis and selector", own + taken)
            check_equal("the output width", self.dim_out, "that of a basis", given)

    def scan(
        self, params: Params, inputs: Sequence[Any], state: Any, context: Context
    ) -> tuple[Outputs, Any]:
        u, v = jnp.split(inputs[0], [_widths(self.bases[0])[0]], axis=-1)
        weights = self._run_member("selector", params, v, context)
        weights = jnp.where(_total(weights, context) > _LEAST_BASIS_WEIGHT, weights, 0)
        bases = [self._run_member(name, params, u, context) for name in list(self.members)[1:]]
        return (jnp.stack(bases, axis=-1) * weights[:, :, None]).sum(axis=-1), None
