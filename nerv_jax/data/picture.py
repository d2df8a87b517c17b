"""Chunks as a picture of their flags: time runs to the right, and each row is a batch slot."""

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from nerv_jax.markup import BLUE, GREEN, ORANGE, Markup, block, svg, tag, text
from nerv_jax.ops.borders import SEQ_END, SEQ_NORM, SEQ_START

_MOST_CHUNKS, _MOST_SLOTS, _MOST_STEPS = 6, 32, 128
_CELL, _GAP, _TOP = 10, 14, 18
_PADDING = "#808080"


def flags_html(chunks: Iterable[Any]) -> str:
    """The flags of the first chunks side by side, with a legend."""
    parts: list[Markup] = []
    left, height, steps = 0, 0, 0
    for number, flags in enumerate(itertools.islice(chunks, _MOST_CHUNKS), start=1):
        by_axis = flags if isinstance(flags, dict) else {"": flags}
        for axis, marks in by_axis.items():
            shown = np.asarray(marks)[:_MOST_STEPS, :_MOST_SLOTS]
            title = f"{number} {axis}".strip() + f": {marks.shape[0]} × {marks.shape[1]}"
            title += "" if shown.shape == marks.shape else ", cut"
            parts.append(text(left, _TOP / 2, title))
            parts += [
                _frame(left + _CELL * step, _TOP + _CELL * slot, int(word))
                for (step, slot), word in np.ndenumerate(shown)
            ]
            left += max(_CELL * len(shown), 7 * len(title)) + _GAP
            height, steps = max(height, _TOP + _CELL * shown.shape[1]), steps + len(shown)
        if steps >= _MOST_STEPS / 2:
            break
    legend = {
        "start": SEQ_NORM | SEQ_START,
        "frame": SEQ_NORM,
        "end": SEQ_NORM | SEQ_END,
        "padding": 0,
    }
    for place, (name, word) in enumerate(legend.items()):
        parts += [_frame(70 * place, height + 8, word), text(70 * place + 14, height + 12, name)]
    return block(svg(max(left, 290), height + 22, *parts, label="the flags of the first chunks"))


def _frame(x: int, y: int, word: int) -> Markup:
    def half(offset: float, width: float, colour: str, opacity: float = 1) -> Markup:
        return tag(
            "rect", x=x + offset, y=y, width=width, height=_CELL - 1, fill=colour, opacity=opacity
        )

    side = _CELL - 1
    if not word & SEQ_NORM:
        return half(0, side, _PADDING, 0.15)
    if word & SEQ_START and word & SEQ_END:
        return tag("g", half(0, side / 2, GREEN), half(side / 2, side / 2, ORANGE))
    if word & (SEQ_START | SEQ_END):
        return half(0, side, GREEN if word & SEQ_START else ORANGE)
    return half(0, side, BLUE, 0.45)
