"""Losses whose prediction is a distribution of each real value, and so gives intervals."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from nerv_jax.errors import DataError, UsageError, check_count
from nerv_jax.layers.base import Context, Params, Port
from nerv_jax.layers.losses import LossOfValues
from nerv_jax.layers.registry import register


@dataclass(frozen=True)
class Distribution(LossOfValues):
    """The prediction is `parts` stripes, each as wide as the target, `dim`."""

    dim: int = 1

    def __post_init__(self) -> None:
        check_count(f"The dim of {type(self).__name__}, which is its target's width,", self.dim)
        super().__post_init__()

    @property
    def parts(self) -> int:
        raise NotImplementedError

    def at_score(self, prediction: Any, score: Any) -> Any:
        """The values `[..., dim]` at the level that a standard normal has at `score`."""
        raise NotImplementedError

    def quantiles(self, prediction: Any, levels: Sequence[float]) -> np.ndarray:
        """`[len(levels), ..., dim]`: the predicted quantiles, such as an interval's two ends."""
        if isinstance(prediction, list) and len(set(map(np.shape, prediction))) > 1:
            raise DataError("The predictions differ in length. Give each sequence's by itself.")
        prediction, scores = np.asarray(prediction), _scores(levels)
        if prediction.shape[-1:] != (self.parts * self.dim,):
            raise DataError(
                f"A prediction for this {type(self).__name__} is {self.parts * self.dim} wide, "
                f"and this has the shape {list(prediction.shape)}. Give what the model predicts."
            )
        self.check_spread()
        return np.stack([self.at_score(prediction, score) for score in scores])

    def check_spread(self) -> None:
        """Refuse to tell a spread that is not predicted."""

    def input_ports(self) -> Sequence[Port]:
        return [Port("prediction", self.parts * self.dim), Port("target", self.dim, "target")]

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        if inputs[1].ndim < inputs[0].ndim:
            raise DataError(
                f"{type(self).__name__} takes targets of {self.dim} values, and got one. Its dim "
                "is the width of the target."
            )
        return super().apply(params, inputs, context)

    def _stripes(self, prediction: Any) -> Any:
        return prediction.reshape(*prediction.shape[:-1], self.parts, self.dim)


@register("GaussianLoss")
@dataclass(frozen=True)
class GaussianLoss(Distribution):
    """`-log N(target | mean, scale²)`, averaged over a target `[..., dim]`; NaN adds nothing.

    The prediction `[..., 2 dim]` is the means, and then the logarithms of the scales.

    >>> GaussianLoss().quantiles([10, 0], [0.025, 0.975]).round(2).tolist()
    [[8.04], [11.96]]
    """

    @property
    def parts(self) -> int:
        return 2

    def terms(self, prediction: Array, target: Array) -> Array:
        mean, log_scale = jnp.split(prediction, 2, axis=-1)
        score = (target - mean) * jnp.exp(-log_scale)
        return (score * score + math.log(2 * math.pi)) / 2 + log_scale

    def at_score(self, prediction: Any, score: Any) -> Any:
        exp = prediction.__array_namespace__().exp
        return prediction[..., : self.dim] + exp(prediction[..., self.dim :]) * score


@register("QuantileLoss")
@dataclass(frozen=True)
class QuantileLoss(Distribution):
    """The pinball loss, averaged over `levels` and a target `[..., dim]`; NaN adds nothing.

    The prediction `[..., len(levels) dim]` is the quantiles of the first level, then of the next.
    For other levels and for samples they are sorted, and joined and continued by straight lines
    on a normal probability plot.

    >>> QuantileLoss(levels=[0.1, 0.9]).quantiles([4, 2], [0.1, 0.5]).tolist()
    [[2.0], [3.0]]
    """

    levels: Sequence[float] = (0.05, 0.25, 0.5, 0.75, 0.95)
    finite: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_count("The dim of QuantileLoss, which comes before levels=,", self.dim)
        if not (np.diff(_scores(self.levels)) > 0).all():
            raise UsageError(f"The levels of QuantileLoss must rise, unlike {self.levels!r:.60}.")
        object.__setattr__(self, "levels", tuple(map(float, self.levels)))
        super().__post_init__()

    @property
    def parts(self) -> int:
        return len(self.levels)

    def terms(self, prediction: Array, target: Array) -> Array:
        errors = target[..., None, :] - self._stripes(prediction)
        levels = jnp.asarray(self.levels, errors.dtype).reshape(*[1] * (target.ndim - 1), -1, 1)
        return jnp.maximum(levels * errors, (levels - 1) * errors).mean(axis=-2)

    def check_spread(self) -> None:
        if self.parts < 2:
            raise UsageError(
                "A QuantileLoss of one level predicts no spread, so it gives no other quantiles "
                "and no samples. Train with several levels."
            )

    def at_score(self, prediction: Any, score: Any) -> Any:
        library, knots = prediction.__array_namespace__(), _scores(self.levels)
        ordered = library.sort(self._stripes(prediction), axis=-2)
        value = ordered[..., 0, :]
        for k, gap in enumerate(np.diff(knots).tolist()):
            least, most = 0.0 if k else -math.inf, 1.0 if k < self.parts - 2 else math.inf
            share = library.clip((score - knots[k]) / gap, least, most)
            value = value + share * (ordered[..., k + 1, :] - ordered[..., k, :])
        return value


def _scores(levels: Any) -> list[float]:
    values = np.asarray(levels)
    is_list = values.ndim == 1 and values.size and values.dtype.kind == "f"
    if not is_list or not ((values > 0) & (values < 1)).all():
        raise UsageError(
            f"Levels are a list of numbers between 0 and 1, such as [0.1, 0.9], not {levels!r:.60}."
        )
    return [NormalDist().inv_cdf(level) for level in values.tolist()]
