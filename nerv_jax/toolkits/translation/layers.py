"""The dense layer and the GRU of dl4mt, Nematus, Amun and Marian, with their normalisations.

`norm` is None, "amun" (a gain, before the bias) or "nematus" (a gain and a shift, after it).
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from nerv_jax.errors import UsageError, check_choice, check_count
from nerv_jax.layers.base import Context, Layer, Param, Params, Port
from nerv_jax.layers.initialisers import constant
from nerv_jax.layers.registry import register
from nerv_jax.ops.cells import row

_EPSILON = {"amun": 1e-9, "nematus": 1e-5}


@dataclass(frozen=True)
class _Normalising(Layer):
    dim_in: int
    dim_out: int
    norm: str | None = None
    finite: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if self.norm is not None:
            check_choice("normalisation", self.norm, _EPSILON)
        super().__post_init__()

    def output_ports(self) -> Sequence[Port]:
        return [Port("output", self.dim_out)]

    def _matrix_specs(self, slot: str, rows: int, columns: int) -> dict[str, Param]:
        specs = {slot: Param((rows, columns))}
        if self.norm == "nematus":
            specs[f"{slot}_lns"] = Param((columns,), constant(1.0))
            specs[f"{slot}_lnb"] = Param((columns,))
        return specs

    def _products(
        self, params: Params, x: Array, terms: Mapping[str, str | None], gamma: str
    ) -> list[Array]:
        """`x @ matrix + bias`, normalised, for each matrix and bias (or None) of `terms`."""
        results = [x @ params[matrix] for matrix in terms]
        if self.norm == "amun":  # over all the columns together
            joined = self._scaled(jnp.concatenate(results, axis=-1), params[gamma])
            results = jnp.split(joined, [y.shape[-1] for y in results[:-1]], axis=-1)
        for number, (matrix, bias) in enumerate(terms.items()):
            y = results[number] + row(params[bias], x) if bias else results[number]
            if self.norm == "nematus":
                y = self._scaled(y, params[f"{matrix}_lns"]) + row(params[f"{matrix}_lnb"], y)
            results[number] = y
        return results

    def _scaled(self, x: Array, gain: Array) -> Array:
        variance = x.var(axis=-1, keepdims=True)  # in two passes, unlike the default
        epsilon = _EPSILON[str(self.norm)]
        return jax.nn.standardize(x, variance=variance, epsilon=epsilon) * row(gain, x)


@register("NematusDense")
@dataclass(frozen=True)
class NematusDense(_Normalising):
    """`x[..., dim_in] @ W + b`, normalised with `gamma`, or with `W_lns` and `W_lnb`."""

    bias: bool = True

    def input_ports(self) -> Sequence[Port]:
        return [Port("input", self.dim_in)]

    def param_specs(self) -> Mapping[str, Param]:
        specs = self._matrix_specs("W", self.dim_in, self.dim_out)
        if self.bias:
            specs["b"] = Param((self.dim_out,))
        if self.norm == "amun":
            specs["gamma"] = Param((self.dim_out,), constant(1.0))
        return specs

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        return self._products(params, inputs[0], {"W": "b" if self.bias else None}, "gamma")[0]


@register("NematusGRU")
@dataclass(frozen=True)
class NematusGRU(_Normalising):
    """One step of a GRU, from `input[..., dim_in]` and `state[..., dim_out]` to the new state.

    It keeps no state itself: a delayed connection closes the cycle, perhaps through attention.
    `W`, `U` and `b` make the reset and update gates, `Wx`, `Ux` and `bx` the candidate. The biases
    go with the input's products or, in the `conditional` cell after attention, with the state's.
    `transitions` further cells without input follow; their slots end in `_drt_1`, `_drt_2`, ...
    """

    conditional: bool = False
    transitions: int = 0

    def __post_init__(self) -> None:
        check_count("transitions", self.transitions, least=0)
        if self.transitions and self.norm == "amun":
            raise UsageError('Deep transition goes with norm=None or "nematus", not with "amun".')
        super().__post_init__()

    def input_ports(self) -> Sequence[Port]:
        return [Port("input", self.dim_in), Port("state", self.dim_out)]

    def param_specs(self) -> Mapping[str, Param]:
        specs: dict[str, Param] = {}
        for part, columns in (("", 2 * self.dim_out), ("x", self.dim_out)):
            specs |= self._matrix_specs(f"W{part}", self.dim_in, columns)
            for cell in self._cells():
                specs |= self._matrix_specs(f"U{part}{cell}", self.dim_out, columns)
                specs[f"b{part}{cell}"] = Param((columns,))
        if self.norm == "amun":
            specs |= dict.fromkeys(("gamma1", "gamma2"), Param((3 * self.dim_out,), constant(1.0)))
        return specs

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        x, h = inputs
        for cell in self._cells():
            b, bx = f"b{cell}", f"bx{cell}"
            input_b, input_bx, state_b, state_bx = (
                (None, None, b, bx) if self.conditional else (b, bx, None, None)
            )
            given: Sequence[Array | float]
            if cell:
                given = [row(params[bias], h) if bias else 0.0 for bias in (input_b, input_bx)]
            else:
                given = self._products(params, x, {"W": input_b, "Wx": input_bx}, "gamma1")
            terms = {f"U{cell}": state_b, f"Ux{cell}": state_bx}
            gates, candidate = self._products(params, h, terms, "gamma2")
            reset, update = jnp.split(jax.nn.sigmoid(given[0] + gates), 2, axis=-1)
            h = update * h + (1 - update) * jnp.tanh(given[1] + reset * candidate)
        return h

    def _cells(self) -> list[str]:
        return ["", *(f"_drt_{number}" for number in range(1, self.transitions + 1))]
