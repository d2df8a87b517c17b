"""Softmax cross-entropy, estimated from a sample of the classes."""

import jax
import jax.numpy as jnp
from jax import Array


def draw_classes(key: Array, count: int, classes: int, targets: Array) -> tuple[Array, Array]:
    """`count` ids, and how often each is expected among them.

    Half follow the frequencies among `targets`, so the classes may be numbered in any order. The
    others are uniform, which reaches the classes that `targets` lack.
    """
    seen, common = jnp.sort(jnp.clip(targets.reshape(-1), 0, classes - 1)), count // 2
    for_common, for_any = jax.random.split(key)
    # Evenly spaced places give each class nearly its exact share.
    places = (jnp.arange(common) + jax.random.uniform(for_common)) * (len(seen) / max(common, 1))
    drawn = jnp.concatenate([
        jnp.take(seen, places.astype(jnp.int32), mode="clip"),
        jax.random.randint(for_any, (count - common,), 0, classes),
    ])  # fmt: skip
    shares = jnp.bincount(seen, length=classes)[drawn] / len(seen)
    return drawn, common * shares + (count - common) / classes


def sampled_cross_entropy(
    target_logits: Array, drawn_logits: Array, ids: Array, drawn: Array, expected: Array
) -> Array:
    """An estimate of the loss from `target_logits[...]` and `drawn_logits[..., count]`.

    The normaliser is the target's own term plus an importance-sampled sum over the other classes.
    """
    drawn, expected = (x.reshape((1,) * ids.ndim + (-1,)) for x in (drawn, expected))
    others = jnp.where(drawn == ids[..., None], -jnp.inf, drawn_logits - jnp.log(expected))
    terms = jnp.concatenate([target_logits[..., None], others], axis=-1)
    return jax.nn.logsumexp(terms, axis=-1) - target_logits
