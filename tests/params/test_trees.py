import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

import nerv_jax as nj
from nerv_jax.params.trees import repo_to_tree, tree_to_repo
from tests.support import assert_close


def test_a_pytree_turns_into_a_repo_and_back():
    weights = {"dense": {"kernel": jnp.ones((3, 2))}, "pair": (np.zeros(1, "f4"), None)}
    tree = {"weights": weights, "optimizer": optax.scale_by_rms().init(weights), "step": 3}
    repo = tree_to_repo(tree)
    assert list(repo.select("*kernel")) == ["optimizer/nu/dense/kernel", "weights/dense/kernel"]
    back = repo_to_tree(repo.to(nj.HOST), like=tree)
    assert_close(back, tree, 0)
    assert (type(back["step"]), type(back["weights"]["dense"]["kernel"])) == (
        int,
        type(jnp.ones(1)),
    )


def test_an_nnx_state_turns_into_a_repo_and_back(tmp_path):
    def build(seed):
        rngs = nnx.Rngs(seed)
        return nnx.Sequential(nnx.Linear(2, 9, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    first, second = build(0), build(1)
    nj.save_params(tmp_path / "x.npz", tree_to_repo(nnx.state(first)))
    repo = nj.load_params(tmp_path / "x.npz")
    assert "layers/0/kernel" in repo
    nnx.update(second, repo_to_tree(repo, like=nnx.state(second)))
    assert_close(second(jnp.ones((1, 2))), first(jnp.ones((1, 2))), 0)


@given(st.sets(st.text("ab/", max_size=5), max_size=6))
def test_any_ids_nest_and_come_back(ids):
    repo = nj.ParamRepo({id: np.array(n) for n, id in enumerate(sorted(ids))})
    assert tree_to_repo(repo_to_tree(repo)) == repo


def test_a_tree_that_does_not_fit_is_explained():
    repo = nj.ParamRepo({"a/w": np.ones(2), "spare": np.ones(1)})
    with pytest.raises(nj.errors.ParamError, match="lacks 'a/b' and also has 'spare'"):
        repo_to_tree(repo, like={"a": {"w": 0, "b": 0}})
    with pytest.raises(nj.errors.ParamError, match=r"'a/w' has shape \(2,\).*\(3,\)"):
        repo_to_tree(repo, like={"a/w": jax.ShapeDtypeStruct((3,), "f4"), "spare": np.ones(1)})
    with pytest.raises(nj.errors.ParamError, match="Duplicate parameter id 'a/w'"):
        tree_to_repo({"a": {"w": 0}, "a/w": 1})
