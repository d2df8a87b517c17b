"""Losses of whole label sequences, CTC and the CRF, and the CRF's best path."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from nerv_jax.errors import DataError, UsageError, check_count
from nerv_jax.layers.base import Context, Param, Params, Port, SequenceLayer, Whole
from nerv_jax.layers.initialisers import constant
from nerv_jax.layers.losses import Loss, LossOfLogits
from nerv_jax.layers.registry import register
from nerv_jax.ops.crf import crf_loss, viterbi
from nerv_jax.ops.ctc import ctc_loss


@register("CTC")
@dataclass(frozen=True)
class CTC(LossOfLogits):
    """`-log P(labels)`, `[batch, 1]`, from `logits[time, batch, classes]` and `labels[n, batch]`.

    The labels lie on a time axis of their own, by default "labels"; a negative one is padding.
    `classes` counts the blank. A label needs a frame, and a repeated one a second for the blank
    before it. Labels that cannot fit are refused; under your own `jit` their loss is infinite.
    """

    classes: int
    blank: int = 0
    finite: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("blank", self.blank, least=0)
        if self.blank >= self.classes:
            raise UsageError(f"The blank is one of {self.classes} classes, so not {self.blank}.")

    def input_ports(self) -> Sequence[Port]:
        return [Port("logits", self.classes, "whole"), Port("labels", 1, "whole", axis="labels")]

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        (logits, valid), (labels, is_label) = inputs
        ids = labels[..., 0].astype(jnp.int32)
        loss = ctc_loss(logits, valid, ids, is_label & (ids >= 0), self.blank, context.tuning)
        return loss[:, None]

    def check_sequences(self, inputs: Sequence[Whole]) -> None:
        if inputs[1].values is None:
            return
        ids, real = _checked_ids(inputs[1], self.classes, "label")
        for place in np.argwhere(real & (ids == self.blank)).tolist():
            raise DataError(
                f"the label at {place} is {self.blank}, which is the blank. Number the labels "
                "without it, or give another blank=."
            )
        order = np.argsort(~real, axis=0, kind="stable")
        ids, real = (np.take_along_axis(x, order, axis=0) for x in (ids, real))
        counts, frames = real.sum(axis=0), inputs[0].valid.sum(axis=0)
        needed = counts + (real[1:] & (ids[1:] == ids[:-1])).sum(axis=0)
        for slot in np.flatnonzero(needed > frames):
            raise DataError(
                f"the {counts[slot]} labels in slot {slot} cannot fit its {frames[slot]} frames: "
                f"with a blank between equal ones they need {needed[slot]}. Leave such sequences "
                "out, or give them more frames."
            )


@register("CRF")
@dataclass(frozen=True)
class CRF(Loss):
    """`-log P(tags)`, `[batch, 1]`, from `scores[time, batch, classes]` and `tags[time, batch]`.

    Row 0 of `weight[classes + 2, classes]` scores the first tag, row 1 the last, and row `2 + k`
    a move from tag k. A negative tag is unknown, and any tag counts as right there.
    """

    classes: int
    finite: ClassVar[bool] = True

    def input_ports(self) -> Sequence[Port]:
        return [Port("scores", self.classes, "whole"), Port("tags", 1, "whole")]

    def param_specs(self) -> Mapping[str, Param]:
        return _transitions(self.classes)

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        (scores, valid), tags = inputs[0], inputs[1].values[..., 0].astype(jnp.int32)
        return crf_loss(scores, valid, tags, params["weight"], context.tuning)[:, None]

    def check_sequences(self, inputs: Sequence[Whole]) -> None:
        if not np.array_equal(inputs[0].valid, inputs[1].valid):
            raise DataError("it takes a tag for each frame. Put both on one time axis.")
        if inputs[1].values is not None:
            _checked_ids(inputs[1], self.classes, "tag")


@register("Viterbi")
@dataclass(frozen=True)
class Viterbi(SequenceLayer):
    """The best tags under a `CRF`, as integers `[time, batch, 1]`.

    Give it that layer's parameter: `Viterbi(classes, ids={"weight": "crf.weight"})`.
    """

    classes: int
    finite: ClassVar[bool] = True

    @property
    def reads_future(self) -> bool:
        return True

    def input_ports(self) -> Sequence[Port]:
        return [Port("scores", self.classes)]

    def output_ports(self) -> Sequence[Port]:
        return [Port("ids", 1)]

    def param_specs(self) -> Mapping[str, Param]:
        return _transitions(self.classes)

    def scan(
        self, params: Params, inputs: Sequence[Any], state: Any, context: Context
    ) -> tuple[Array, None]:
        return viterbi(inputs[0], context.frames, params["weight"], context.tuning)[..., None], None


def _transitions(classes: int) -> Mapping[str, Param]:
    return {"weight": Param((classes + 2, classes), constant(0.0))}


def _checked_ids(given: Whole, classes: int, what: str) -> tuple[np.ndarray, np.ndarray]:
    """The ids `[n, batch]`, and which of them are real and not negative."""
    ids = np.reshape(given.values, given.valid.shape)
    wrong = given.valid & ((ids >= classes) | (ids != np.floor(ids)))
    for place in np.argwhere(wrong).tolist():
        raise DataError(
            f"the {what} {ids[tuple(place)]} at {place} is out of range. Give whole numbers below "
            f"{classes}, or raise the number of classes."
        )
    return ids, np.asarray(given.valid & (ids >= 0))
