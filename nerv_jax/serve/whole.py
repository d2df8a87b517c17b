"""One whole sequence by way of a stream's kernel, which compiles nothing for a new length."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nerv_jax.errors import NervError
from nerv_jax.layers.base import Layer, SequenceLayer
from nerv_jax.layers.functions import Lambda
from nerv_jax.layers.losses import Loss, Penalty
from nerv_jax.serve.programs import Programs, Served, traced
from nerv_jax.serve.stream import Stream


def streamed(model: Served, inputs: Sequence[Any], outputs: Sequence[str] | None) -> Any:
    """What `model(*inputs)` gives. None leaves the call to XLA's road, which explains mistakes."""
    if len(inputs) != 1 or type(inputs[0]) is not np.ndarray or not inputs[0].size:
        return None
    if inputs[0].dtype.kind == "f" and np.isnan(inputs[0]).any():
        return None
    ports = None if outputs is None else (outputs,) if isinstance(outputs, str) else (*outputs,)
    if not model.compiled(_gains, ports):
        return None
    try:
        stream = Stream(model, outputs=ports)
        first = stream(inputs[0])
    except NervError:
        return None
    if not stream.look_ahead:
        return first
    if isinstance(first, tuple):
        return tuple(map(np.concatenate, zip(first, stream.flush(), strict=True)))
    return np.concatenate([first, stream.flush()])


def _gains(model: Served, ports: tuple[str, ...] | None) -> bool:
    """Whether a kernel runs a recurrence, and is sure to compute what the whole sequence gives."""
    wiring = model.network.wiring
    has_losses = any(isinstance(layer, Loss | Penalty) for layer in wiring.layers.values())
    if ports is None and has_losses and len(wiring.inputs) == 1:
        return False  # a stream would give the predictions in their place
    try:
        outline, pieces, _ = traced(model.network, ports)
        layers = outline.layers.values()
        if not all(map(_is_known, layers)) or not any(isinstance(x, SequenceLayer) for x in layers):
            return False
        if not pieces.inputs[0].axis:
            return False
        return not isinstance(model.compiled(Programs, ports, 1, "float32", None).weights, str)
    except NervError:
        return False


def _is_known(layer: Layer) -> bool:
    """A user's own function may look across time without saying so."""
    module = type(layer).__module__
    return module.startswith("nerv_jax.") and "flax" not in module and not isinstance(layer, Lambda)
