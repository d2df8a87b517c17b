"""Our recurrences and networks as Flax NNX modules."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import jax.numpy as jnp
from flax import nnx
from jax import Array

from nerv_jax import layers
from nerv_jax.compose.recurrences import gru, lstm
from nerv_jax.graph.network import Network
from nerv_jax.layers.flax_bridge import as_layer
from nerv_jax.params.repo import ParamRepo

__all__ = ["GRU", "LSTM", "NetworkModule", "as_layer"]


class _Recurrence(nnx.Module):
    _layer: ClassVar[type[layers.LSTM | layers.GRU]]
    _function: ClassVar[Callable[..., Any]]

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        *,
        time_major: bool = False,
        reverse: bool = False,
        precision: str = "float32",
        rngs: nnx.Rngs,
    ) -> None:
        self.in_features, self.hidden_features = in_features, hidden_features
        self.time_major, self.reverse, self.precision = time_major, reverse, precision
        specs = self._layer(in_features, hidden_features).param_specs()
        self.slots = tuple(specs)
        for slot, spec in specs.items():
            setattr(self, slot, nnx.Param(spec.init(rngs.params(), spec.shape)))

    def __call__(
        self,
        x: Array,
        state: Any = None,
        *,
        lengths: Array | None = None,
        resets: Array | None = None,
    ) -> tuple[Array, Any]:
        """The outputs and the final state, as from `nj.lstm` and `nj.gru`.

        `x`, `resets` and the outputs are `[batch, time, ...]` unless `time_major`.
        """

        def turned(array: Any) -> Any:
            return array if self.time_major or array is None else jnp.swapaxes(array, 0, 1)

        outputs, state = type(self)._function(
            turned(x),
            **{slot: getattr(self, slot)[...] for slot in self.slots},
            state=state,
            lengths=lengths,
            resets=turned(resets),
            reverse=self.reverse,
            precision=self.precision,
        )
        return turned(outputs), state


class LSTM(_Recurrence):
    """`nj.lstm` with its own weights: `[batch, time, in_features]` to `[..., hidden_features]`."""

    _layer, _function = layers.LSTM, lstm


class GRU(_Recurrence):
    """`nj.gru` with its own weights: `[batch, time, in_features]` to `[..., hidden_features]`."""

    _layer, _function = layers.GRU, gru


class _Constant(nnx.Variable):
    """A parameter that the network says must not train."""


class NetworkModule(nnx.Module):
    """A `Network` as an NNX module, with `params`, and those that it lacks drawn from `rngs`."""

    def __init__(
        self, network: Network, params: Mapping[str, Array] | None = None, *, rngs: nnx.Rngs
    ) -> None:
        self.network = network
        specs = network.wiring.params
        self.weights = nnx.data(
            {
                id: (nnx.Param if specs[id].trainable else _Constant)(value)
                for id, value in network.init(rngs.params(), params).items()
            }
        )

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        """`Network.apply` on time-major inputs, with its options: `(outputs, carry)`."""
        return self.network.apply(self.to_repo(), inputs, **options)

    def to_repo(self) -> ParamRepo:
        """The present parameters."""
        return ParamRepo({id: variable[...] for id, variable in self.weights.items()})
