"""A network as one layer of another."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax.numpy as jnp

from nerv_jax.errors import WiringError
from nerv_jax.graph.checks import whole_sequence_layers
from nerv_jax.graph.connections import OUTPUT, End
from nerv_jax.graph.execution import execute, fresh_carry
from nerv_jax.graph.planned import Planned
from nerv_jax.graph.run import Chunk
from nerv_jax.graph.schedule import Schedule
from nerv_jax.layers.base import Context, Layer, Outputs, Param, Params, Port, SequenceLayer
from nerv_jax.layers.registry import register
from nerv_jax.ops.borders import SEQ_NORM


def as_layer(value: Any, name: str) -> Layer:
    """`value` itself, or a network or NNX module wrapped as a layer."""
    if isinstance(value, Layer):
        return value
    if isinstance(value, Planned):
        return Nested(value) if _looks_across_frames(value) else NestedFrames(value)
    if is_nnx_module(value):
        from nerv_jax.layers import flax_bridge  # Flax is slow to import

        return flax_bridge.as_layer(value)
    raise WiringError(
        f"Layer {name!r} is {value!r}, which is no layer. Use one from nj.layers, a Network or an "
        "NNX module, or wrap a function in nj.layers.Lambda."
    )


def is_nnx_module(value: Any) -> bool:
    """Told without importing Flax."""
    return any(cls.__module__.startswith("flax.nnx") for cls in type(value).__mro__)


def _looks_across_frames(network: Planned) -> bool:
    wiring = network.wiring
    return any(feed.delay for _, feed in wiring.edges()) or any(
        isinstance(layer, SequenceLayer) or layer.pools for layer in wiring.layers.values()
    )


@dataclass(frozen=True)
class _Wrapper(Layer):
    """Its slots are the inner network's ids, and its ports the inner `<input>` and `<output>`."""

    network: Planned
    finite: ClassVar[bool] = True  # the inner run guards its own layers

    def __post_init__(self) -> None:
        wiring = self.network.wiring
        ends = [*wiring.inputs, *(feed.source for feed in wiring.feeds[OUTPUT])]
        if len({wiring.axis(end) for end in ends}) > 1:
            raise WiringError(
                "A network can be a layer only if its inputs and outputs lie on one time axis. "
                "Put its layers straight into the outer network."
            )
        super().__post_init__()

    def input_ports(self) -> Sequence[Port]:
        wiring = self.network.wiring

        def port(end: End) -> Port:
            name = f"input{end.port + 1}"
            for reader, _ in wiring.readers[end]:
                if wiring.port(reader).kind in ("ids", "target"):
                    return Port(name, wiring.port_width(reader), wiring.port(reader).kind)
            return Port(name, wiring.widths[end])

        return [port(end) for end in wiring.inputs]

    def output_ports(self) -> Sequence[Port]:
        wiring = self.network.wiring
        feeds = enumerate(wiring.feeds[OUTPUT], start=1)
        return [Port(f"output{number}", wiring.widths[feed.source]) for number, feed in feeds]

    def param_specs(self) -> Mapping[str, Param]:
        return self.network.wiring.params

    def _run_inner(
        self, params: Params, inputs: Sequence[Any], flags: Any, carry: Any, context: Context
    ) -> tuple[list[Any], Any]:
        wiring = self.network.wiring
        by_axis = {axis: flags for axis in wiring.axes.values() if axis}
        chunk = Chunk(inputs, by_axis, jnp.ones(flags.shape[1], bool))
        plan = self.network.plan(None, context.tuning)
        return execute(
            wiring, plan, params, chunk, carry, dataclasses.replace(context, borders=None)
        )


@register("NestedFrames")
@dataclass(frozen=True)
class NestedFrames(_Wrapper):
    """A network of frame-wise layers, which therefore also works on pooled values."""

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Outputs:
        first = inputs[0]
        lead = first.shape if self.input_ports()[0].kind == "ids" else first.shape[:-1]
        inputs = [x if len(lead) == 2 else x[None] for x in inputs]
        flags = jnp.full(inputs[0].shape[:2], SEQ_NORM)
        outputs = self._run_inner(params, inputs, flags, None, context)[0]
        return [y if len(lead) == 2 else y[0] for y in outputs]


@register("Nested")
@dataclass(frozen=True)
class Nested(_Wrapper, SequenceLayer):
    """A network that looks across frames; its carry is the layer's state."""

    @property
    def _plan(self) -> Schedule:
        return self.network.plan(None)

    @property
    def reads_future(self) -> bool:
        return bool(whole_sequence_layers(self.network.wiring, self._plan))

    @property
    def pools(self) -> bool:
        return any(pools for *_, pools in whole_sequence_layers(self.network.wiring, self._plan))

    def initial_state(self, params: Params, batch: int) -> Any:
        return fresh_carry(self.network.wiring, self._plan, params, batch)

    def scan(
        self, params: Params, inputs: Sequence[Any], state: Any, context: Context
    ) -> tuple[Outputs, Any]:
        return self._run_inner(params, inputs, context.frames.flags, state, context)
