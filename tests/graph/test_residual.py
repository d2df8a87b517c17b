import dataclasses

import jax
import numpy as np
import pytest

import nerv_jax as nj
from nerv_jax.compose.residual_blocks import MIXERS
from nerv_jax.config.recipe import find_config
from nerv_jax.errors import UsageError, WiringError
from tests.support import L, assert_close, chain, normal, random_flags, random_params

FLAGS = random_flags(3, 8, 3, whole=True)
X = np.where(FLAGS[..., None] != 0, normal(0, 8, 3, 2), np.nan)
BODIES = {
    "open width": L.Tanh(),
    "frames": chain(L.RMSNorm(2), L.Affine(2, 2)),
    "cell": L.GRU(2, 2),
    "future": chain(L.Splice(2, [0, 1]), L.Residual(L.CausalConv(4)), L.Affine(4, 2)),
}


@pytest.mark.parametrize("name", BODIES)
def test_a_residual_adds_its_input_to_its_body_and_has_its_parameters(name):
    plain, network = nj.sequential(it=BODIES[name]), nj.sequential(it=L.Residual(BODIES[name]))
    assert network.param_shapes == plain.param_shapes
    assert nj.Network.from_dict(network.to_dict()) == network
    params = random_params(plain)
    (y,), (inner,) = (net.apply(params, [X], flags=FLAGS)[0] for net in (network, plain))
    assert_close(y, inner + np.nan_to_num(X))


def test_a_residual_streams_with_its_bodys_look_ahead():
    network = chain(L.Residual(BODIES["future"]))
    model, x = nj.Model(network, random_params(network)), normal(0, 5, 2)
    stream = model.stream()
    assert_close(np.concatenate([stream(x[:1]), stream(x[1:]), stream.flush()]), model(x))


def test_a_residual_follows_its_body_past_a_pool_and_when_it_is_replaced():
    across = L.Residual(L.GRU(2, 2))
    with pytest.raises(WiringError, match="runs over time"):
        chain(L.Pool("mean"), across)
    network = chain(L.Pool("mean"), dataclasses.replace(across, body=L.Identity(2)))
    assert_close(nj.Model(network, {})(np.ones((3, 2))), np.full(2, 2))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (L.Affine(2, 3), r"End the body with Affine\(3, 2\)"),
        (L.Sum(), "one input and one output"),
        (L.Embedding(3, 3), "frames of values"),
        (L.Affine(2, 2, ids={"weight": "w"}), "give ids= to Residual"),
        (np.tanh, "no layer"),
    ],
)
def test_a_body_that_cannot_be_added_to_its_input_is_refused(body, message):
    with pytest.raises(WiringError, match=message):
        L.Residual(body)


@pytest.mark.slow
@pytest.mark.parametrize("cell", MIXERS)
def test_a_language_model_of_each_block_learns_what_needs_a_memory(cell):
    text = "the cat sat on the mat\nthe dog ate the bone\n" * 60
    vocabulary = nj.Vocabulary.build(text)
    network = nj.language_model(len(vocabulary), 16, 1, cell, 0.0, tied=True, embed=12)
    assert nj.Network.from_dict(network.to_dict()) == network
    trainer = nj.Trainer(network, nj.optim.adam(0.01, clip_norm=1.0))
    data = nj.chunk_stream(vocabulary.encode(text), batch_size=4, chunk_size=13)
    _, history = trainer.fit(trainer.init(jax.random.key(0)), data, epochs=20)
    assert history[-1].train_perplexity < 1.1  # without a memory, no less than 1.5


@pytest.mark.parametrize("cell", MIXERS)
def test_a_config_names_each_block(cell):
    config = nj.TrainerConfig.from_file(find_config("default")).override([f"cell={cell}"])
    network = config.model_config.build(9)
    assert network == nj.language_model(9, 200, 2, cell, 0.25, tied=True)
    assert any(id.startswith(f"{cell}1.mix.cell.") for id in network.param_shapes)


def test_a_block_has_no_recurrent_weight_to_drop():
    with pytest.raises(UsageError, match="weight_drop works with"):
        nj.language_model(5, 4, cell="mlstm", weight_drop=0.5)
