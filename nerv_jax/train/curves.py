"""The picture of a training history."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any

from nerv_jax.markup import BLUE, ORANGE, block, tag

# Readable on white and on black, as the picture of a notebook is transparent.
_INK = "#808080"
_COLOURS = {"training": BLUE, "validation": ORANGE}


def curves_html(lines: Sequence[Mapping[str, Any]]) -> str:
    """The `picture` for a notebook."""
    if not lines:
        return block("No epochs yet.")
    source = f"data:image/svg+xml;base64,{base64.b64encode(picture(lines, 'svg')).decode()}"
    return block(tag("img", src=source, alt="learning curves", style="max-width:100%"))


def picture(lines: Sequence[Mapping[str, Any]], format: str) -> bytes:
    """Panels for the loss and each metric in lines of `Report.to_dict`, as "png" or "svg"."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    keys = (key.partition("_") for line in lines for key in line)
    figures = (name for side, _, name in keys if side in ("train", "valid"))
    names = [name for name in dict.fromkeys(["loss", *figures]) if name != "perplexity"]
    figure = Figure(figsize=(5.5 * len(names), 3.2), layout="constrained")
    for name, panel in zip(names, figure.subplots(1, len(names), squeeze=False)[0], strict=True):
        for (label, colour), prefix in zip(_COLOURS.items(), ("train", "valid"), strict=True):
            key = f"{prefix}_{name}"
            points = [(line["epoch"], line[key]) for line in lines if line.get(key) is not None]
            if points:
                panel.plot(
                    *zip(*points, strict=True), "o-", color=colour, label=label, markersize=4
                )
        panel.set_xlabel("epoch", color=_INK)
        panel.set_ylabel(name, color=_INK, parse_math=False)
        panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        panel.tick_params(colors=_INK)
        panel.spines[["top", "right"]].set_visible(False)
        panel.spines[["left", "bottom"]].set_color(_INK)
        panel.grid(alpha=0.2, color=_INK)
        if panel.lines:
            panel.legend(frameon=False, labelcolor=_INK)
    buffer = io.BytesIO()
    figure.savefig(buffer, format=format, dpi=120, transparent=format == "svg")
    return buffer.getvalue()
