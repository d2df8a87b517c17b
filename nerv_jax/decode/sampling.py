"""Text drawn from a language model."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nerv_jax.data.vocabulary import Vocabulary
from nerv_jax.decode.language import INDEPENDENT, logit_port, predictor
from nerv_jax.errors import check_amount, check_count
from nerv_jax.graph.padding import bucket_length
from nerv_jax.graph.run import Carry
from nerv_jax.model import Model
from nerv_jax.serve.single import Weights
from nerv_jax.serve.tokens import TokenStep


def sample(
    model: Model,
    vocabulary: Vocabulary,
    prompt: str = "",
    *,
    length: int = 100,
    temperature: float = 1.0,
    top_k: int | None = None,
    seed: int = 0,
    allow_unknown: bool = False,
    independent: bool | None = None,
) -> str:
    """The prompt and `length` more tokens, line ends included.

    `temperature` 0 always takes the likeliest token, and `top_k` draws among that many. A word of
    the prompt that is not in the vocabulary is read as `<unk>`. `independent` is as for
    `evaluate_text`.
    """
    check_count("length", length, least=0)
    if top_k is not None:
        check_count("top_k", top_k)
    check_amount("temperature", temperature)
    known = [vocabulary.eos_id, *vocabulary.encode(prompt + "\n")[:-1]]
    penalty = np.zeros(len(vocabulary), np.float32)
    penalty[vocabulary.unknown_id] = 0 if allow_unknown else -np.inf
    forced = np.full(bucket_length(len(known) + length), -1)
    forced[: len(known)] = known
    if independent is None:
        independent = bool(model.metadata.get(INDEPENDENT))
    logit_port(model, vocabulary)
    step, weights = model.compiled(predictor).step(1)
    tokens = _draw(
        step,
        min(top_k or len(vocabulary), len(vocabulary)),
        weights,
        forced,
        vocabulary.eos_id if independent else -1,
        penalty,
        temperature,
        jax.random.key(seed),
    )
    return vocabulary.continued(prompt, np.asarray(tokens)[len(known) : len(known) + length])


@functools.partial(jax.jit, static_argnums=(0, 1))
def _draw(
    predict: TokenStep,
    top_k: int,
    weights: Weights,
    forced: Array,
    reset_id: Array,
    penalty: Array,
    temperature: Array,
    key: Array,
) -> Array:
    """The tokens at every step: those of `forced`, and a drawn one where that is negative."""

    def advance(token: Array, carry: Carry) -> tuple[Array, Carry]:
        carry = carry._replace(
            open={axis: x & (token != reset_id) for axis, x in carry.open.items()}
        )
        scores, carry = predict(weights, carry, token)
        return scores[0] + penalty, carry

    def step(loop: tuple[Array, Carry], frame: tuple[Array, Array]) -> tuple[tuple, Array]:
        (logits, carry), (wanted, time) = loop, frame
        best, ids = lax.top_k(logits, top_k) if top_k < len(logits) else (logits, None)
        noise = jax.random.gumbel(jax.random.fold_in(key, time), best.shape)
        choice = jnp.argmax(best + temperature * noise)
        token = jnp.where(wanted >= 0, wanted, choice if ids is None else ids[choice])
        return advance(token, carry), token

    frames = forced[1:], jnp.arange(len(forced) - 1)
    first = advance(forced[0], predict.first_carry())
    return jnp.concatenate([forced[:1], lax.scan(step, first, frames)[1]])
