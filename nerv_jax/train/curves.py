"""The picture of a training history."""

import io

from nerv_jax.train.state import History

# Readable on white and on black, as the picture of a notebook is transparent.
_INK = "#808080"
_COLOURS = {"training": "#2f81f7", "validation": "#e8710a"}


def picture(history: History, format: str) -> bytes:
    """Loss by epoch, and a panel for each metric, as "png" or "svg"."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    lines = [report.to_dict() for report in history]
    metrics = (name for r in history for name in (*r.train_metrics, *r.valid_metrics))
    names = ["loss", *dict.fromkeys(metrics)]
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
