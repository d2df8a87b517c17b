import copy

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nerv_jax as nj
from nerv_jax.errors import MissingKeyError, NervWarning, ParamError

ONES = np.ones((4, 2), np.float32)


@pytest.fixture
def repo():
    return nj.ParamRepo({"b.weight": ONES, "a.bias": ONES[0]}, {"a.bias": {"info": {"n": 1}}})


def test_changes_give_new_repos_and_keep_metadata(repo):
    changed = repo.add("c", ONES).rename({"a.bias": "z"}).replace({"z": 2 * ONES[0]}).remove("b.*")
    assert changed == nj.ParamRepo({"c": ONES, "z": 2 * ONES[0]})
    assert changed.metadata == {"c": {}, "z": {"info": {"n": 1}}}
    assert list(repo) == ["a.bias", "b.weight"]
    assert repo.has("a.bias") and "c" not in repo and repo.get("c") is None


@given(st.lists(st.text(), unique=True, min_size=1, max_size=5))
def test_any_ids_flatten_sorted_and_select_themselves(ids):
    repo = nj.ParamRepo({id: np.int32(n) for n, id in enumerate(ids)})
    assert jax.tree.leaves(repo) == [ids.index(id) for id in sorted(ids)]
    assert nj.ParamRepo.merge(repo.select(id) for id in ids) == repo


def test_nothing_outside_changes_a_repo(repo):
    source = ONES.copy()
    on_host = nj.ParamRepo({"w": source})
    on_device = on_host.to(nj.DEVICE)
    source[:] = 0
    jax.jit(lambda r: jax.tree.map(jnp.negative, r), donate_argnums=0)(on_device)
    assert (on_host["w"] == 1).all()
    for array in (on_host["w"], copy.deepcopy(on_host)["w"], on_host.map(lambda _, v: v + 1)["w"]):
        with pytest.raises(ValueError, match="WRITEABLE"):
            array.flags.writeable = True
    repo.metadata["a.bias"]["info"]["n"] = 2
    assert repo.metadata["a.bias"] == {"info": {"n": 1}}


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda r: r.add("a.bias", ONES), ParamError, "Duplicate.*'a.bias'"),
        (lambda r: nj.ParamRepo.merge([r, r]), ParamError, "Duplicate"),
        (lambda r: r.rename({"a.bias": "b.weight"}), ParamError, "Duplicate.*'b.weight'"),
        (lambda r: r["b.wieght"], MissingKeyError, "Did you mean 'b.weight'"),
        (lambda r: r.select("c.*"), MissingKeyError, "matches 'c.*'"),
        (lambda r: r.replace({"c": ONES}), MissingKeyError, "'c'"),
        (lambda r: r.add("c", [1.0]), ParamError, "'c' is no array"),
        (lambda r: r.add("c", np.array([None])), ParamError, "'c' is no array"),
        (lambda r: r.add("c", jnp.ones(2)), ParamError, "'c' is on a device"),
        (lambda r: r.add("c", np.array([2**40])).to(nj.DEVICE), ParamError, "'c'.*do not fit"),
        (lambda r: r.add("c", np.array([1e300])).to(nj.DEVICE), ParamError, "'c'.*do not fit"),
    ],
)
def test_refusals_name_the_id(repo, action, error, message):
    with pytest.raises(error, match=message):
        action(repo)


def test_narrowing_is_announced():
    with pytest.warns(NervWarning, match="'w' is narrowed from float64"):
        assert nj.ParamRepo({"w": np.ones(2)}).to(nj.DEVICE)["w"].dtype == np.float32


def test_placement_follows_the_leaves(repo):
    mesh = jax.sharding.Mesh(jax.devices()[:2], "x")
    sharded = repo.to(jax.NamedSharding(mesh, jax.P("x")))
    assert sharded["b.weight"].sharding.shard_shape((4, 2)) == (4 // mesh.size, 2)
    assert (repo.placement, sharded.placement) == (nj.HOST, nj.DEVICE)
    assert sharded.to(nj.HOST).placement == nj.HOST and sharded.to(nj.HOST) == repo
    assert jax.tree.map(lambda _: 1, repo).placement is None


def test_it_works_with_optax_masks_and_labels_whatever_the_metadata(repo):
    gradients = nj.ParamRepo(dict(repo))
    masked = optax.masked(optax.scale(2.0), repo.map(lambda id, _: "bias" in id))
    labels = repo.map(lambda id, _: id[0])
    by_label = optax.multi_transform({"a": optax.scale(2.0), "b": optax.identity()}, labels)
    for optimizer in (masked, by_label):
        updates, _ = optimizer.update(gradients, optimizer.init(repo))
        assert updates == nj.ParamRepo({"a.bias": 2 * ONES[0], "b.weight": ONES})
    assert jax.eval_shape(lambda r: r, repo)["b.weight"].shape == (4, 2)


@pytest.mark.parametrize(
    "function",
    [
        lambda repo: repo,
        lambda repo: repo.map(lambda _, value: 2 * value),
        lambda repo: repo.add("v", repo["w"]).rename({"v": "u"}),
    ],
)
def test_jit_keeps_a_repos_metadata_and_never_gives_anothers(function):
    first, second = (nj.ParamRepo({"w": ONES}, {"w": {"type": kind}}) for kind in "AB")
    jitted = jax.jit(function)
    assert [jitted(first).metadata["w"] for _ in range(3)] == [{"type": "A"}] * 3
    assert [jitted(repo).metadata["w"] for repo in (second, nj.ParamRepo({"w": ONES}))] == [{}] * 2
    assert jax.tree.map(jnp.add, first, second).metadata["w"] == {"type": "A"}


def test_a_jitted_function_that_reads_metadata_sees_each_repos_own():
    kinds = [{}, {"type": "nerv.BiasParam"}, {"type": "nerv.LinearTransParam"}] * 2
    repos = [nj.ParamRepo({"w": ONES}, {"w": kind}) for kind in kinds]
    rule = nj.optim.nerv(0.1, batch_size=1)
    init = jax.jit(lambda repo: rule.init(repo.map(lambda _, x: 2 * x)).decays["w"])
    assert [init(repo) for repo in repos] == [1, 0, 1] * 2
    assert jax.tree.map(jnp.add, *repos[:2])["w"].sum() == 2 * ONES.sum()
