"""Text drawn from a language model."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nerv_jax.compiler.cached import cached_jit
from nerv_jax.compiler.scan import scan
from nerv_jax.data.vocabulary import Vocabulary
from nerv_jax.decode.language import INDEPENDENT, logit_port
from nerv_jax.errors import check_amount, check_count
from nerv_jax.graph.network import Network
from nerv_jax.graph.padding import bucket_length
from nerv_jax.graph.run import Carry
from nerv_jax.layers.base import Params
from nerv_jax.model import Model
from nerv_jax.serve.tokens import first_carry, token_step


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
    tokens = _draw(
        model.network,
        logit_port(model, vocabulary),
        min(top_k or len(vocabulary), len(vocabulary)),
        dict(model.device_params),
        forced,
        vocabulary.eos_id if independent else -1,
        penalty,
        temperature,
        jax.random.key(seed),
    )
    return vocabulary.continued(prompt, np.asarray(tokens)[len(known) : len(known) + length])


@cached_jit(static=3)
def _draw(
    network: Network,
    port: str,
    top_k: int,
    params: Params,
    forced: Array,
    reset_id: Array,
    penalty: Array,
    temperature: Array,
    key: Array,
) -> Array:
    """The tokens at every step: those of `forced`, and a drawn one where that is negative."""

    def step(loop: tuple[Array, Carry], frame: tuple[Array, Array]) -> tuple[tuple, Array]:
        (logits, carry), (wanted, time) = loop, frame
        best, ids = lax.top_k(logits, top_k) if top_k < len(logits) else (logits, None)
        noise = jax.random.gumbel(jax.random.fold_in(key, time), best.shape)
        choice = jnp.argmax(best + temperature * noise)
        token = jnp.where(wanted >= 0, wanted, choice if ids is None else ids[choice])
        going_on = {axis: x & (token != reset_id) for axis, x in carry.open.items()}
        scores, carry = token_step(
            network, port, params, carry._replace(open=going_on), token[None]
        )
        return ((scores[0] + penalty).astype(logits.dtype), carry), token

    first = penalty.astype(float), first_carry(network, port, params, 1)
    return scan(step, first, (forced, jnp.arange(len(forced)) - 1), unroll=1)[1]
