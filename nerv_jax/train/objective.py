"""What is minimised and measured on one batch."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from nerv_jax.compiler.tuning import Tuning
from nerv_jax.data import labelling
from nerv_jax.data.batch import Batch
from nerv_jax.errors import DataError, UsageError
from nerv_jax.graph import checks, padding
from nerv_jax.graph.connections import INPUT, OUTPUT
from nerv_jax.graph.execution import execute
from nerv_jax.graph.nested import Nested, NestedFrames
from nerv_jax.graph.network import Network
from nerv_jax.graph.outputs import maker_of, output_makers, prediction_ports
from nerv_jax.graph.planned import Planned
from nerv_jax.graph.run import Carry, Chunk
from nerv_jax.graph.schedule import Schedule
from nerv_jax.graph.wiring import Axis
from nerv_jax.layers.base import Context, Layer, Params
from nerv_jax.layers.losses import Loss, LossOfValues, Penalty
from nerv_jax.ops.borders import SEQ_NORM, UNLABELLED, zero_padding
from nerv_jax.params.repo import ParamRepo
from nerv_jax.train.measures import Axes, Measure, summed
from nerv_jax.train.missing_values import SkippingGaps, known_count, lacks_some

LOSS = "loss"


@jax.tree_util.register_static
@dataclass(frozen=True)
class TargetLayout:
    """Whether the targets have a time axis, where the maker of a batch has said so.

    `is_unpadded`: they are one a sequence, and every sequence fills the batch's time axis.
    `has_gaps`: the one target lacks some of its values where it has others.
    `is_whole`: `batch_sequences` made the batch, and its flags are still those of whole sequences.
    """

    per_frame: bool | None = None
    is_unpadded: bool = False
    has_gaps: bool = False
    is_whole: bool = False


class CheckedBatch(NamedTuple):
    """A checked batch: the network's part, and the targets for the user's functions."""

    chunk: Chunk
    targets: tuple[Any, ...]
    layout: TargetLayout = TargetLayout()


# Name to a sum, and the number of frames or sequences in it. One whose target lacks some values
# counts by the share that it has, so that a mean is over the values that are there.
Sums = dict[str, tuple[Array, Array]]


class Objective:
    """The network's outputs or a `loss` function, plus its penalties; and the `metrics`."""

    def __init__(
        self,
        network: Network,
        loss: Measure | None,
        metrics: Mapping[str, Measure],
        outputs: Sequence[str] | None,
    ) -> None:
        self.network, self.wiring = network, network.wiring
        self._measures = ({LOSS: loss} if loss else {}) | dict(metrics)
        self._with_params = {name for name, f in self._measures.items() if _wants_params(f)}
        self.loss_reads_params = LOSS in self._with_params
        makers = output_makers(network)
        self._penalties = [port for port, maker in makers.items() if isinstance(maker, Penalty)]
        self._losses = {} if loss else _loss_signs(network, makers)
        shown = [outputs] if isinstance(outputs, str) else outputs or prediction_ports(network)
        self._shown = list(shown) if self._measures else []
        for feed in network.plan(self._shown).outputs if not outputs else ():
            if isinstance(maker_of(network, feed.source), Loss):
                raise UsageError(
                    f"The loss layer is inside {feed.source.layer!r}, where its prediction cannot "
                    "be shown to a function. Move it into the outer network, or give outputs=."
                )
        self._ports = [*self._losses, *self._penalties, *self._shown]
        self.names = [LOSS, *metrics]
        self._default_plan = self.plan(Tuning())
        self._whole = checks.whole_sequence_layers(self.wiring, self._default_plan)
        feeds = network.plan(self._shown).outputs
        self._is_pooled = bool(feeds) and not any(self.wiring.axis(feed.source) for feed in feeds)
        self._main_axis = self.wiring.axis(feeds[0].source) if feeds else None

    def plan(self, tuning: Tuning) -> Schedule:
        return self.network.plan(self._ports, tuning)

    def prepare(self, batch: Batch) -> CheckedBatch:
        """Check a batch on the host, where an error can still say which value is at fault."""
        ports, is_ours = len(self.wiring.inputs), batch.layout is not None
        batch = labelling.as_taken(batch, self.wiring, is_pooled=self._is_pooled)
        arrays = (*batch.inputs, *batch.targets)
        if len(arrays) > ports and batch.targets and not self._measures:
            raise DataError(
                f"The batch has {len(arrays)} arrays, but the network takes {ports}, so nothing "
                "reads the targets. End the network in a loss layer, or give Trainer(loss=...)."
            )
        taken = arrays[: max(ports, len(batch.inputs))]
        chunk = checks.as_chunk(self.wiring, self._default_plan, taken, batch.flags, batch.present)
        # In other data the answer may change from batch to batch, at the price of a program.
        is_whole = is_ours and all(map(padding.are_whole, chunk.flags.values()))
        if not is_whole:
            checks.check_whole(self._whole, chunk.flags, continues=True)
        if not self._measures:
            return CheckedBatch(chunk, (), TargetLayout(is_whole=is_whole))
        per_frame = labelling.is_per_frame(batch)
        is_unpadded = self._is_unpadded(chunk, batch.targets, per_frame)
        has_gaps = lacks_some(batch.targets, rank=3 if self._main_axis else 2)
        layout = TargetLayout(per_frame, is_unpadded, has_gaps, is_whole)
        return CheckedBatch(chunk, batch.targets, layout)

    def _is_unpadded(self, chunk: Chunk, targets: Sequence[Any], per_frame: bool | None) -> bool:
        """Asked only for frames beside targets a sequence, as each answer costs a compilation."""
        if self._main_axis is None or not targets or per_frame:
            return False
        mask = _counted(chunk, self._main_axis)
        if per_frame is None and any(y.shape[:2] == mask.shape for y in targets):
            return False
        is_full = (mask | ~chunk.present).all()
        return not isinstance(is_full, jax.core.Tracer) and bool(is_full)

    def __call__(
        self,
        params: Params,
        data: CheckedBatch,
        carry: Carry,
        context: Context,
        given: Mapping[str, Array] | None = None,
    ) -> tuple[Array, tuple[Sums, Carry]]:
        """The summed objective, what is reported, and the next carry."""
        plan = self.plan(context.tuning)
        results, carry = execute(
            self.wiring, plan, params, data.chunk, carry, context, given, data.layout.is_whole
        )
        values = dict(zip(self._ports, results, strict=True))
        axes = {
            port: self.wiring.axis(feed.source)
            for port, feed in zip(self._ports, plan.outputs, strict=True)
        }
        sums: Sums = {}
        if self._losses:
            masks = {port: _counted(data.chunk, axes[port]) for port in self._losses}
            terms = (s * zero_padding(masks[p], values[p]).sum() for p, s in self._losses.items())
            first = self._ports[0]
            sums[LOSS] = (
                sum(terms, jnp.zeros(())),
                known_count(masks[first], self._values(first, data)),
            )
        for name, measure in self._measures.items():
            if name in self._with_params:
                measure = functools.partial(measure, params=ParamRepo(params))
            main = axes[self._shown[0]]
            mask, present = _counted(data.chunk, main), data.chunk.present
            leading = {main: "tb", None: "b"}
            shown = [(values[port], leading.get(axes[port], ".b")) for port in self._shown]
            targets = [(y, _possible_axes(y, mask, data.layout)) for y in data.targets]
            has_gaps = data.layout.has_gaps and data.targets[0].shape[:-1] == mask.shape
            skipping = SkippingGaps(measure)
            total, count = summed(
                name, skipping if has_gaps else measure, shown, targets, mask, present,
                data.layout.is_unpadded,
            )  # fmt: skip
            count = (
                known_count(mask, data.targets[0]) if skipping.has_skipped else count.astype(float)
            )
            sums[name] = total, count
        penalties = (values[port].sum() for port in self._penalties)
        return sum(penalties, sums[LOSS][0]), (sums, carry)

    def _values(self, port: str, data: CheckedBatch) -> Array | None:
        """The target of this output's layer, if it is an input in which values may be missing."""
        layer = self.network.plan([port]).outputs[0].source.layer
        if not isinstance(self.wiring.layers.get(layer), LossOfValues):
            return None
        source, delay, _ = self.wiring.feeds[layer][1]
        return data.chunk.inputs[source.port] if source.layer == INPUT and not delay else None


def _loss_signs(network: Network, makers: Mapping[str, Layer | None]) -> dict[str, float]:
    """The outputs to minimise, each with the factor that makes a loss of it."""
    costs = {port: maker for port, maker in makers.items() if isinstance(maker, Loss)}
    if not any(cost.sign < 0 for cost in costs.values()) and _has_likelihood(network):
        raise UsageError(
            "The network computes a log-likelihood that is not itself an output, so it is not "
            "known what to minimise. Give loss=, with outputs= for the port that it reads."
        )
    if any(cost.excludes_other_outputs for cost in costs.values()):
        return {port: cost.sign for port, cost in costs.items()}
    wiring, signs = network.wiring, {}
    for (port, maker), feed in zip(makers.items(), wiring.feeds[OUTPUT], strict=True):
        # A wide output beside a loss layer is a prediction that was put out to be looked at.
        if not isinstance(maker, Penalty) and (not costs or wiring.widths[feed.source] == 1):
            signs[port] = costs[port].sign if port in costs else 1.0
    if not signs:
        raise UsageError("The network's outputs are all penalties. Add a loss, or give loss=.")
    return signs


def _has_likelihood(network: Planned) -> bool:
    return any(
        _has_likelihood(layer.network)
        if isinstance(layer, Nested | NestedFrames)
        else isinstance(layer, Loss) and layer.sign < 0
        for layer in network.wiring.layers.values()
    )


def mask_of(chunk: Chunk, axis: Axis) -> Array:
    """The real frames of a time axis, or the real sequences."""
    return chunk.present if axis is None else (chunk.flags[axis] & SEQ_NORM) != 0


def _counted(chunk: Chunk, axis: Axis) -> Array:
    real = mask_of(chunk, axis)
    return real if axis is None else real & (chunk.flags[axis] & UNLABELLED == 0)


def _wants_params(function: Measure) -> bool:
    try:
        arguments = inspect.signature(function).parameters
    except (TypeError, ValueError):  # some built-in functions have no signature
        return False
    return (
        "params" in list(arguments)[3:] and arguments["params"].default is inspect.Parameter.empty
    )


def _possible_axes(target: Array, mask: Array, layout: TargetLayout) -> list[Axes]:
    found, slots = [], mask.shape[-1:]
    if layout.per_frame is not False and target.shape[1:2] == slots:
        found.append("tb" if target.shape[:2] == mask.shape else ".b")
    if not layout.per_frame and target.shape[:1] == slots:
        found.append("b")
    return found or [""]
