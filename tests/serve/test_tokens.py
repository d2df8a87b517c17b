"""The compiled step behind `next_token` and `sample`, against `Network.apply`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nerv_jax as nj
from nerv_jax.decode import sampling
from nerv_jax.decode.language import logit_port
from nerv_jax.errors import DataError
from tests.serve.networks import own_cell
from tests.support import L, assert_close, chain, random_params


def wired():
    layers = {"embed": L.Embedding(7, 3), "mix": L.Affine([3, 3, 7], 7), "tanh": L.Tanh()}
    wires = [("<input>", "embed"), ("embed", "mix[1]"), ("embed", "mix[2]", 2), ("mix", "tanh")]
    return nj.Network(layers, [*wires, ("tanh", "mix[3]", 1), ("tanh", "<output>")])


NETWORKS = {
    "tied": lambda: nj.language_model(7, 5, 1, tied=True),
    "own cell": lambda: chain(L.Embedding(7, 3), own_cell(), L.Affine(4, 7)),
    "wired": wired,
    "not native": lambda: chain(
        L.Embedding(7, 7), L.GRU(7, 7), L.Lambda(jax.lax.lgamma), L.GRU(7, 7)
    ),
    "threads": lambda: nj.language_model(4000, 150, 1),
}


@functools.cache
def model_of(name):
    network = NETWORKS[name]()
    return nj.Model(network, random_params(network).to(nj.HOST))


def plain(model, tokens, carry=None):
    (logits,), carry = model.network.apply(
        model.params,
        [jnp.asarray(tokens)[None]],
        carry,
        outputs=[logit_port(model)],
        tuning=nj.Tuning(reference=True),
    )
    return jax.nn.log_softmax(logits[0]), carry


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "tied")) for name in NETWORKS]
)
def test_scores_and_carries_are_those_of_apply(name):
    model, carry, expected = model_of(name), None, None
    for tokens in [1, 2], [6, 0], [3, 3], [0, 5]:
        # Each goes on from the other's carry.
        got, wanted = nj.next_token(model, tokens, expected), plain(model, tokens, carry)
        assert_close(got, wanted, 1e-4)
        carry, expected = (jax.tree.map(lambda x: x[::-1], own[1]) for own in (got, wanted))
        is_from_kernel = all(type(x) is np.ndarray for x in jax.tree.leaves(got[1]))
        assert is_from_kernel == (name != "not native")


@pytest.mark.slow
def test_any_number_of_batch_sizes_is_served():
    model = nj.Model(model_of("tied").network, model_of("tied").params)
    for batch in range(1, 7):
        assert_close(nj.next_token(model, np.arange(batch)), plain(model, np.arange(batch)))


def test_bad_tokens_and_carries_are_explained():
    model = model_of("tied")
    carry = nj.next_token(model, [1, 2])[1]
    for tokens in [7, 0], [0, -1]:
        with pytest.raises(DataError, match="vocabulary"):
            nj.next_token(model, tokens, carry)
    with pytest.raises(DataError, match="batch of 2"):
        nj.next_token(model, [1], carry)
    with pytest.raises(DataError, match="what an earlier"):
        nj.next_token(model, [1, 2], tuple(carry))


@pytest.mark.slow
def test_it_may_be_traced_exported_and_differentiated():
    network, params = model_of("tied").network, model_of("tied").params
    model = nj.Model(network, params)

    def second(model, step, token):
        return step(model, token[None], step(model, [1])[1])[0][0, 2]

    ours = jax.jit(functools.partial(second, model, nj.next_token))
    expected = second(model, plain, np.int32(4))
    assert_close(jax.export.export(ours)(np.int32(4)).call(np.int32(4)), expected)
    assert_close(second(model, nj.next_token, np.int32(4)), expected)  # no tracer was kept
    got, wanted = (
        jax.grad(lambda own, step=step: second(nj.Model(network, own), step, np.int32(4)))(params)
        for step in (nj.next_token, plain)
    )
    assert_close(got, wanted)


@pytest.mark.parametrize("top_k", [3, 7])
def test_sampling_is_one_native_loop(top_k):
    model, forced = model_of("tied"), np.full(16, -1)
    draw = functools.partial(sampling._draw, model.network, logit_port(model), top_k)
    text = nj.describe(
        lambda: draw(dict(model.params), forced, -1, np.zeros(7), 1.0, jax.random.key(0))
    )
    assert "forward loop: native" in text and "portable" not in text


@pytest.mark.slow
@pytest.mark.parametrize("independent", [False, True])
def test_a_greedy_sample_follows_the_likeliest_tokens(independent):
    model, vocabulary = model_of("own cell"), nj.Vocabulary.build("a b c d e")
    known, carry, drawn = [vocabulary.eos_id, *vocabulary.encode("a b\nc\n")[:-1]], None, []
    for step in range(len(known) + 5):
        token = known[step] if step < len(known) else drawn[-1]
        starts = independent and token == vocabulary.eos_id
        scores, carry = plain(model, [token], None if starts else carry)
        drawn += [int(scores.argmax())] * (step >= len(known) - 1)
    options = {"temperature": 0, "allow_unknown": True, "independent": independent}
    text = nj.sample(model, vocabulary, "a b\nc ", length=6, **options)
    assert text == "a b\nc " + vocabulary.decode(drawn)
