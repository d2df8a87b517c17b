"""A language model one token at a time."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nerv_jax.data.vocabulary import Vocabulary
from nerv_jax.errors import UsageError
from nerv_jax.graph.outputs import prediction_ports
from nerv_jax.graph.run import Carry
from nerv_jax.layers.activations import Softmax
from nerv_jax.model import Model
from nerv_jax.serve.tokens import Predictor

# The key in a model's metadata that says whether it was trained on independent sentences.
INDEPENDENT = "independent_sentences"


def logit_port(model: Model, vocabulary: Vocabulary | None = None) -> str:
    """The port of the logits, after checking that this is a language model of `vocabulary`."""
    wiring = model.network.wiring
    port = prediction_ports(model.network)[0]
    last = model.network.plan([port]).outputs[0].source.layer
    if isinstance(wiring.layers.get(last), Softmax):
        port = str(wiring.feeds[last][0].source)
    plan = model.network.plan([port])
    readers = [wiring.port(reader).kind for reader, _ in wiring.readers[wiring.inputs[0]]]
    if plan.inputs != (wiring.inputs[0],) or "ids" not in readers:
        raise UsageError("This is no language model: its prediction must follow from tokens alone.")
    classes = wiring.widths[plan.outputs[0].source]
    if vocabulary is not None and classes != len(vocabulary):
        raise UsageError(
            f"The model predicts {classes} tokens, but the vocabulary has {len(vocabulary)}. "
            "Use the one that it was trained with: Vocabulary.load(run)."
        )
    return port


def next_token(model: Model, tokens: Any, carry: Carry | None = None) -> tuple[Array, Carry]:
    """Log-probabilities `[batch, vocabulary]` of what follows `tokens[batch]`, and the new carry.

    Begin with the vocabulary's `eos_id` and no carry, and for a model of independent sentences
    do so at each sentence. Every leaf of a carry is `[batch, ...]`, so
    `jax.tree.map(lambda x: x[rows], carry)` reorders or copies hypotheses.
    """
    if (result := _compiled_step(model, tokens, carry)) is not None:
        return result
    if jnp.ndim(jnp.asarray(tokens)) > 1:
        raise UsageError(
            "next_token takes one token for each slot, [batch]. Feed a prompt in turn."
        )
    (logits,), carry = model.network.apply(
        model.device_params, [jnp.reshape(jnp.asarray(tokens), (1, -1))], carry,
        outputs=[logit_port(model)],
    )  # fmt: skip
    return jax.nn.log_softmax(logits[0]), carry


def _compiled_step(model: Model, tokens: Any, carry: Any) -> tuple[Array, Carry] | None:
    """None leaves the call to `Network.apply`, which takes traced values and explains bad ones."""
    if type(tokens) is list and len(tokens) == 1 and type(tokens[0]) is int:
        return model.compiled(predictor)(tokens, carry)
    try:
        ids = np.asarray(tokens)
    except jax.errors.TracerArrayConversionError:
        return None
    if ids.ndim > 1 or ids.dtype.kind not in "iu" or not ids.size:
        return None
    return model.compiled(predictor)(ids.ravel().tolist(), carry)


def predictor(model: Model) -> Predictor:
    """For `Model.compiled`."""
    return Predictor(model, logit_port(model))
