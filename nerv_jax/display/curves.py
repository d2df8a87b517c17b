"""A training history as curves."""

import base64

from nerv_jax.display.markup import block, tag
from nerv_jax.train import curves
from nerv_jax.train.state import History


def history_html(history: History) -> str:
    """Loss and metrics by epoch."""
    if not history:
        return block("No epochs yet.")
    data = base64.b64encode(curves.picture(history, "svg")).decode()
    source = f"data:image/svg+xml;base64,{data}"
    return block(tag("img", src=source, alt="learning curves", style="max-width:100%"))
