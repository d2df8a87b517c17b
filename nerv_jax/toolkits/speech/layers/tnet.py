"""TNet's components that no general layer covers. Kaldi nnet1 inherited some of them."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nerv_jax.errors import UsageError, check_choice, check_count
from nerv_jax.layers.base import Context, Layer, Param, Params, Port
from nerv_jax.layers.initialisers import constant
from nerv_jax.layers.registry import register
from nerv_jax.ops.cells import row


@dataclass(frozen=True)
class Component(Layer):
    """Base of layers from `[..., dim_in]` to `[..., dim_out]`, which check their sizes."""

    dim_in: int
    dim_out: int
    finite: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check()

    def check(self) -> None:
        """Refuse sizes that do not fit each other. By default the two widths must be equal."""
        check_equal("the output width", self.dim_out, "the input width", self.dim_in)

    def input_ports(self) -> Sequence[Port]:
        return [Port("input", self.dim_in)]

    def output_ports(self) -> Sequence[Port]:
        return [Port("output", self.dim_out)]


def check_equal(what: str, value: int, other: str, expected: int) -> None:
    """Refuse two sizes that differ."""
    if value != expected:
        raise UsageError(f"{what} is {value}, but {other} is {expected}. Make the two equal.")


def quotient(what: str, value: int, other: str, divisor: int) -> int:
    """`value / divisor`, which must be whole and not negative."""
    check_count(other, divisor)
    if value < 0 or value % divisor:
        raise UsageError(f"{what} is {value}, which is no multiple of {other}, {divisor}.")
    return value // divisor


def stripes(x: Array, widths: Sequence[int]) -> list[Array]:
    """`x[..., sum(widths)]` cut into columns of these widths."""
    return jnp.split(x, list(itertools.accumulate(widths))[:-1], axis=-1)


@register("SharedAffine")
@dataclass(frozen=True)
class SharedAffine(Component):
    """One `weight[dim_in / count, dim_out / count]` and bias for each of `count` equal stripes."""

    count: int
    bias: bool = True
    trainable: bool = True

    def check(self) -> None:
        quotient("the input width", self.dim_in, "the number of stripes", self.count)
        quotient("the output width", self.dim_out, "the number of stripes", self.count)

    def param_specs(self) -> Mapping[str, Param]:
        rows, columns = self.dim_in // self.count, self.dim_out // self.count
        shapes = {"weight": (rows, columns), **({"bias": (columns,)} if self.bias else {})}
        return {slot: Param(shape, trainable=self.trainable) for slot, shape in shapes.items()}

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        lead = inputs[0].shape[:-1]
        y = inputs[0].reshape(*lead, self.count, -1) @ params["weight"]
        return (y + row(params["bias"], y) if self.bias else y).reshape(*lead, -1)


@register("BlockDiagonal")
@dataclass(frozen=True)
class BlockDiagonal(Component):
    """Stripe k times `weight<k>[inputs[k], outputs[k]]`, joined, plus `bias[dim_out]`."""

    inputs: Sequence[int]
    outputs: Sequence[int]

    def check(self) -> None:
        check_equal("the input width", self.dim_in, "the blocks' sum", sum(self.inputs))
        check_equal("the output width", self.dim_out, "the blocks' sum", sum(self.outputs))

    def param_specs(self) -> Mapping[str, Param]:
        shapes = enumerate(zip(self.inputs, self.outputs, strict=True), start=1)
        return {f"weight{k}": Param(shape) for k, shape in shapes} | {
            "bias": Param((self.dim_out,))
        }

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        parts = enumerate(stripes(inputs[0], self.inputs), start=1)
        y = jnp.concatenate([x @ params[f"weight{k}"] for k, x in parts], axis=-1)
        return y + row(params["bias"], y)


@dataclass(frozen=True)
class _Dense(Component):
    def check(self) -> None:
        """Any two widths fit."""

    def param_specs(self) -> Mapping[str, Param]:
        return {"weight": Param((self.dim_in, self.dim_out)), "bias": Param((self.dim_out,))}


@register("SparseAffine")
@dataclass(frozen=True)
class SparseAffine(_Dense):
    """`x @ weight[dim_in, dim_out] + bias`. Where `mask` is zero, a weight gets no gradient."""

    def param_specs(self) -> Mapping[str, Param]:
        mask = Param((self.dim_in, self.dim_out), constant(1.0), trainable=False)
        return {**super().param_specs(), "mask": mask}

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        weight = params["weight"]
        y = inputs[0] @ jnp.where(params["mask"] != 0, weight, lax.stop_gradient(weight))
        return y + row(params["bias"], y)


@register("Rbm")
@dataclass(frozen=True)
class Rbm(_Dense):
    """`x @ weight[dim_in, dim_out] + bias`, through a sigmoid if `hidden` is "bern".

    `visible`, `visible_bias[dim_in]` and `sparsity_cost` are only kept for writing it back.
    """

    visible: str = "bern"
    hidden: str = "bern"
    sparsity_cost: float | None = None

    def check(self) -> None:
        for kind in (self.visible, self.hidden):
            check_choice("type of unit", kind, ("bern", "gauss"))

    def param_specs(self) -> Mapping[str, Param]:
        return {**super().param_specs(), "visible_bias": Param((self.dim_in,), trainable=False)}

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        y = inputs[0] @ params["weight"] + row(params["bias"], inputs[0])
        return jax.nn.sigmoid(y) if self.hidden == "bern" else y


@register("BlockSoftmax")
@dataclass(frozen=True)
class BlockSoftmax(Component):
    """A softmax within each stripe of these `widths`."""

    widths: Sequence[int]

    def check(self) -> None:
        super().check()
        for width in self.widths:
            check_count("the width of a stripe", width)
        check_equal("the output width", self.dim_out, "the stripes' sum", sum(self.widths))

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        return jnp.concatenate([jax.nn.softmax(x) for x in stripes(inputs[0], self.widths)], -1)


@register("Copy")
@dataclass(frozen=True)
class Copy(Component):
    """`y[..., j] = x[..., columns[j]]`, with columns counted from 0."""

    columns: Sequence[int]

    def check(self) -> None:
        check_equal("the output width", self.dim_out, "the number of columns", len(self.columns))
        for column in self.columns:
            if not 0 <= column < self.dim_in:
                raise UsageError(
                    f"there is no column {column + 1}, counted from 1, among {self.dim_in} inputs."
                )

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        return inputs[0][..., np.array(self.columns)]


@register("Transpose")
@dataclass(frozen=True)
class Transpose(Component):
    """`frames` spliced frames regrouped band by band: `y[d frames + k] = x[k bands + d]`."""

    frames: int

    def check(self) -> None:
        super().check()
        quotient("the input width", self.dim_in, "the number of frames", self.frames)

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        x = inputs[0]
        return x.reshape(*x.shape[:-1], self.frames, -1).swapaxes(-1, -2).reshape(x.shape)


@register("Log")
@dataclass(frozen=True)
class Log(Component):
    """`ln x`, without a floor."""

    finite: ClassVar[bool] = False

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        return jnp.log(inputs[0])
