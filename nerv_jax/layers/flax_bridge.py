"""A Flax NNX module as one of our layers."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from nerv_jax.errors import WiringError
from nerv_jax.layers.base import Context, Layer, Outputs, Param, Params, Port
from nerv_jax.layers.recurrent import Cell


def as_layer(module: nnx.Module, dim_in: int | None = None) -> Layer:
    """A frame-wise NNX module, or an NNX recurrent cell, as a layer.

    A network does this by itself for a module whose input width it can find as `in_features`.
    The layer's parameters start as copies of the module's `nnx.Param` values, and nothing else
    trains: batch statistics stay as they are. Dropout follows the network's key.
    """
    found = (getattr(part, "in_features", None) for part in (module, *_parts(module)))
    dim_in = dim_in or next((width for width in found if isinstance(width, int)), None)
    if dim_in is None:
        raise WiringError(
            f"The input width of this {type(module).__name__} is unknown. "
            "Wrap it: nj.nnx.as_layer(module, dim_in)."
        )
    drops = any(isinstance(part, nnx.Dropout) and part.rate for part in _parts(module))
    if drops and isinstance(module, nnx.RNNCellBase):
        raise WiringError(
            f"The {type(module).__name__} has dropout inside, which a cell's step cannot draw. "
            "Take it out, and put a Dropout layer before or after the cell."
        )
    kind = NNXCell if isinstance(module, nnx.RNNCellBase) else NNXModule
    return kind(_Frozen(module), dim_in)


def _parts(holder: Any) -> list[Any]:
    """Submodules in the order of their assignment, which is usually the order of their use."""
    held = holder if isinstance(holder, list | tuple | nnx.List) else vars(holder).values()
    children = [value for value in held if isinstance(value, nnx.Module | list | tuple)]
    return [part for child in children for part in (child, *_parts(child))]


class _Frozen:
    """A snapshot of a module, from which working copies are made."""

    def __init__(self, module: nnx.Module) -> None:
        self.name = type(module).__name__
        pieces: Any = nnx.split(nnx.clone(module), nnx.Param, ...)
        self._graph, params, self._rest = pieces
        self._params = {
            ".".join(map(str, path)): (path, v) for path, v in nnx.to_flat_state(params)
        }
        self.values = {slot: variable.get_value() for slot, (_, variable) in self._params.items()}

    def __eq__(self, other: object) -> bool:
        """Whether the two compute alike, given the same parameters and key."""
        if not isinstance(other, _Frozen):
            return NotImplemented
        mine, theirs = (jax.tree.map(np.shape, side.values) for side in (self, other))
        if (self._graph, mine) != (other._graph, theirs):
            return False
        fixed = (
            jax.tree.leaves(nnx.filter_state(s._rest, nnx.Not(nnx.RngState))) for s in (self, other)
        )
        return all(map(np.array_equal, *fixed))

    def __hash__(self) -> int:
        return hash(tuple(self.values))

    def specs(self) -> dict[str, Param]:
        return {
            slot: Param(value.shape, functools.partial(lambda value, *_: value, value))
            for slot, value in self.values.items()
        }

    def module(self, params: Params, key: Array | None) -> Any:
        state = {path: v.replace(params[slot]) for slot, (path, v) in self._params.items()}
        module = nnx.merge(self._graph, nnx.from_flat_state(state), self._rest, copy=True)
        module.set_attributes(
            deterministic=key is None, use_running_average=True, raise_if_not_found=False
        )
        streams = (node for _, node in nnx.iter_graph(module) if isinstance(node, nnx.RngKey))
        for number, stream in enumerate(streams):
            if key is not None:
                stream.set_value(jax.random.fold_in(key, number))
        return module


@dataclass(frozen=True)
class _ModuleLayer(Layer):
    frozen: _Frozen
    dim_in: int

    def input_ports(self) -> Sequence[Port]:
        return [Port("input", self.dim_in)]

    def output_ports(self) -> Sequence[Port]:
        return [Port("output", self._dim_out)]

    def param_specs(self) -> Mapping[str, Param]:
        return self.frozen.specs()

    def _try(self, x: Array) -> Array:
        raise NotImplementedError

    @functools.cached_property
    def _dim_out(self) -> int:
        """Found by trying the module, which also shows whether it keeps frames apart."""
        x = jnp.asarray(np.random.default_rng(0).random((3, self.dim_in)), jnp.float32)
        repair = "Check dim_in, or for a recurrent module give its cell."
        try:
            together, alone = self._try(x), self._try(x.at[::2].add(1.0))
            is_apart = together.ndim == 2 and np.allclose(together[1], alone[1], atol=1e-5)
        except (TypeError, ValueError, IndexError, AttributeError) as error:
            raise WiringError(
                f"The {self.frozen.name} fails on frames [n, {self.dim_in}]: {error} {repair}"
            ) from error
        if not is_apart:
            raise WiringError(
                f"The {self.frozen.name} does not map each frame [{self.dim_in}] to a vector by "
                f"itself, so it would mix sequences. {repair}"
            )
        return together.shape[-1]


@dataclass(frozen=True)
class NNXModule(_ModuleLayer):
    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        rows = self.frozen.module(params, context.key)(inputs[0].reshape(-1, self.dim_in))
        return rows.reshape(*inputs[0].shape[:-1], -1)

    def _try(self, x: Array) -> Array:
        return self.frozen.module(self.frozen.values, None)(x)


@dataclass(frozen=True)
class NNXCell(_ModuleLayer, Cell):
    def initial_state(self, params: Params, batch: int) -> Any:
        cell = self.frozen.module(params, None)
        return cell.initialize_carry((batch, self.dim_in), nnx.Rngs(0))

    def step(self, params: Params, state: Any, *inputs: Any) -> tuple[Any, Outputs]:
        return self.frozen.module(params, None)(state, inputs[0])

    def _try(self, x: Array) -> Array:
        values = self.frozen.values
        return jnp.asarray(self.step(values, self.initial_state(values, len(x)), x)[1])
