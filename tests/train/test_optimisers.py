import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nerv_jax as nj
from nerv_jax.errors import UsageError
from tests.support import assert_close, normal

KEY = jax.random.key(0)
NETWORK = nj.sequential(out=nj.layers.Affine(2, 3), loss=nj.layers.SoftmaxCrossEntropy(3))
BATCHES = [nj.Batch(normal(n, 3, 1, 2), np.array([[0], [1], [n % 2]])) for n in range(4)]
START = nj.ParamRepo({"out.weight": normal(9, 2, 3), "out.bias": normal(8, 3)})


def loss_of(params, batch):
    logits = batch.inputs[0] @ params["out.weight"] + params["out.bias"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch.targets[0]).sum()


def trainer_of(optimizer, network=NETWORK, **options):
    return nj.Trainer(network, optimizer, progress=False, **options)


def by_hand(optimizer, params, wanted=(), fast=lambda params: params):
    @jax.jit
    def step(params, state, x, y):
        def loss(params):
            return loss_of(params, nj.Batch(x, y))

        value, grad = jax.value_and_grad(loss)(fast(params))
        known = {"value": value, "grad": grad, "value_fn": loss, "obj_fn": loss}
        known["grad_fn"] = lambda params, _: jax.grad(loss)(params)
        updates, state = optimizer.update(grad, state, params, **{k: known[k] for k in wanted})
        return optax.apply_updates(params, updates), state

    state = optimizer.init(params)
    for batch in BATCHES * 2:
        params, state = step(params, state, *batch.inputs, *batch.targets)
    return params, state


SEARCH = ("value", "grad", "value_fn")
OPTIMISERS = {
    "multi-steps": (optax.MultiSteps(optax.adam(0.1), 3), ()),
    "multi-steps-value": (optax.MultiSteps(optax.polyak_sgd(0.1), 3), ("value",)),
    "backtracking": (
        optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(4)),
        SEARCH,
    ),
    "random-key": (optax.chain(optax.add_noise(0.1, 0.5, KEY), optax.sgd(0.1)), ()),
    "bfloat16-state": (optax.adam(0.1, mu_dtype=jnp.bfloat16), ()),
    "sophia": (optax.contrib.sophia(0.1), ("obj_fn",)),
    "sam": (optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.1), opaque_mode=True), ("grad_fn",)),
}


@pytest.mark.parametrize("name", OPTIMISERS)
def test_a_resumed_run_equals_optax_driven_by_hand(name, tmp_path):
    optimizer, wanted = OPTIMISERS[name]
    trainer = trainer_of(optimizer)
    for epochs in (1, 2):
        state = trainer.init(KEY, START)
        state, _ = trainer.fit(state, BATCHES, epochs=epochs, run=tmp_path, resume=True)
    assert_close(state.params, by_hand(optimizer, START, wanted)[0], 1e-4)


def test_the_model_has_the_weights_that_optax_says_to_evaluate():
    def model_after(optimizer):
        trainer = trainer_of(optimizer)
        return trainer.model(trainer.fit(trainer.init(KEY, START), BATCHES, epochs=2)[0]).params

    lookahead = optax.lookahead(optax.sgd(0.1), 3, 0.5)
    pair, _ = by_hand(lookahead, optax.LookaheadParams.init_synced(START), fast=lambda p: p.fast)
    assert_close(model_after(lookahead), pair.slow)
    free = optax.contrib.schedule_free_sgd(0.1)
    params, state = by_hand(free, START)
    assert_close(model_after(free), optax.contrib.schedule_free_eval_params(state, params))


def test_wrappers_keep_the_rate_and_the_reduction():
    injected = optax.inject_hyperparams(optax.sgd)(learning_rate=0.25)
    for inner in (injected, nj.optim.sgd(0.25)):
        trainer = trainer_of(optax.MultiSteps(inner, 2))
        assert trainer.epoch(trainer.init(KEY), BATCHES)[1].learning_rate == 0.25
    batch = nj.Batch(normal(0, 3, 2, 2), np.zeros((3, 2), int))
    trainers = trainer_of(nj.optim.kaldi(0.1)), trainer_of(optax.MultiSteps(nj.optim.kaldi(0.1), 1))
    assert_close(*[one.step(one.init(KEY), batch)[0].params for one in trainers])


def test_an_argument_that_no_trainer_has_is_named():
    def update(updates, state, params, *, temperature, **_):
        return updates, state

    trainer = trainer_of(optax.GradientTransformationExtraArgs(lambda _: (), update))
    with pytest.raises(UsageError, match="temperature"):
        trainer.step(trainer.init(KEY), BATCHES[0])


def test_a_frozen_infinity_trains_like_a_very_low_number(tmp_path):
    optimizer = optax.chain(optax.add_decayed_weights(0.1), optax.clip_by_global_norm(1e9))
    trainer = trainer_of(
        optax.chain(optimizer, optax.sgd(0.5)),
        frozen="out.bias",
        schedule=nj.optim.EpochSchedule(average_patience=0),
    )
    opposite = [nj.Batch(one.inputs, 1 - one.targets[0]) for one in BATCHES]
    models = []
    for low in (-np.inf, -1e3):
        state = trainer.init(KEY, START.replace({"out.bias": np.float32([0, 0, low])}))
        state, _ = trainer.fit(state, BATCHES, opposite, epochs=4, run=tmp_path / str(low))
        assert state.average.steps > 0
        models.append(trainer.model(state).params)
        assert (
            models[-1]["out.bias"][2] == nj.load_params(tmp_path / str(low))["out.bias"][2] == low
        )
    assert_close(*[params["out.weight"] for params in models])
