"""Between a `ParamRepo` and the nested pytrees of JAX, Flax linen and NNX."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nerv_jax.errors import ParamError, listing
from nerv_jax.params.nesting import SEPARATOR, nest
from nerv_jax.params.placement import DEVICE, move
from nerv_jax.params.repo import ParamRepo


def tree_to_repo(tree: Any) -> ParamRepo:
    """The leaves of a pytree or an NNX state, each under its keys joined with `/`.

    Python numbers become 0-d arrays, and random keys their `uint32` data. If any leaf is on a
    device, so is the repo.

    >>> list(tree_to_repo({"dense": {"kernel": np.ones((3, 2))}, "steps": [1, 2]}))
    ['dense/kernel', 'steps/0', 'steps/1']
    """
    pairs = _ids(tree)
    on_device = any(isinstance(leaf, jax.Array) for _, leaf in pairs)
    return ParamRepo((id, _as_array(id, leaf, on_device)) for id, leaf in pairs)


def repo_to_tree(repo: ParamRepo, like: Any = None) -> Any:
    """Nested dicts, from ids split at `/`; or a pytree or NNX state with the structure of `like`.

    The ids and shapes must be those of `tree_to_repo(like)`. Values keep their dtype, and go to a
    device where the leaf of `like` is on one.
    """
    if like is None:
        return nest(repo)
    wanted = dict(_ids(like))
    problems = []
    if absent := [id for id in wanted if id not in repo]:
        problems.append(f"lacks {listing(absent)}")
    if spare := [id for id in repo if id not in wanted]:
        problems.append(f"also has {listing(spare)}")
    if problems:
        raise ParamError(
            f"The repo does not fit the tree: it {' and '.join(problems)}. Use repo.rename or "
            "repo.select to make the ids those of tree_to_repo(like)."
        )
    leaves = [_as_leaf(id, repo[id], leaf) for id, leaf in _ids(like)]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def _ids(tree: Any) -> list[tuple[str, Any]]:
    return [(_id(path), leaf) for path, leaf in jax.tree.flatten_with_path(tree)[0]]


def _id(path: Sequence[Any]) -> str:
    if len(path) > 1 and path[-1] == jax.tree_util.GetAttrKey("value"):
        path = path[:-1]  # the box that NNX and linen put around an array
    return jax.tree_util.keystr(tuple(path), simple=True, separator=SEPARATOR)


def is_key(leaf: Any) -> bool:
    """Whether `leaf` holds typed random keys."""
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _as_array(id: str, leaf: Any, on_device: bool) -> Any:
    if is_key(leaf):
        return jax.random.key_data(leaf)
    if isinstance(leaf, int | float | complex) and not isinstance(leaf, np.generic):
        return jnp.asarray(leaf) if on_device else np.asarray(leaf)
    return (
        move(id, leaf, DEVICE) if on_device and isinstance(leaf, np.ndarray | np.generic) else leaf
    )


def _as_leaf(id: str, value: Any, like: Any) -> Any:
    shape = np.shape(jax.random.key_data(like) if is_key(like) else like)
    if value.shape != shape:
        raise ParamError(
            f"{id!r} has shape {value.shape} in the repo and {shape} in the tree. Build the model "
            "with the sizes of the checkpoint."
        )
    if is_key(like):
        return jax.random.wrap_key_data(value, impl=jax.random.key_impl(like))
    if isinstance(like, int | float | complex) and not isinstance(like, np.generic):
        return value.item()
    if isinstance(like, jax.Array):
        return move(id, value, like.sharding if like.committed else DEVICE)
    return value
