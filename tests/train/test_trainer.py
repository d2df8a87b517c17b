import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nerv_jax as nj
from nerv_jax import layers
from nerv_jax.errors import (
    DataError,
    DivergedError,
    MissingKeyError,
    NervWarning,
    ParamError,
    UsageError,
)
from tests.support import assert_close, normal, random_params

KEY = jax.random.key(0)
LM = nj.language_model(40, 6, 1, dropout=0.0)
IDS = np.random.default_rng(0).integers(8, size=62)  # so that ids repeat within a chunk
STREAM = nj.chunk_stream(IDS, 3, 5)


def trainer_of(network, optimizer, **options):
    return nj.Trainer(network, optimizer, progress=False, **options)


@jax.jit
def plain_step(params, carry, batch, divisor):
    def loss(params):
        inputs = [*batch.inputs, *batch.targets]
        (losses,), new = LM.apply(
            params, inputs, carry, batch.flags, tuning=nj.Tuning(reference=True)
        )
        return losses.sum() / divisor, (losses.sum(), new)

    optimizer = optax.chain(optax.clip_by_global_norm(0.8), optax.sgd(0.5))
    gradients, (total, carry) = jax.grad(loss, has_aux=True)(params)
    updates, _ = optimizer.update(gradients, optimizer.init(params))
    return optax.apply_updates(params, updates), carry, total


@pytest.mark.parametrize("reduction", ["sum", "batch", "tokens"])
def test_an_epoch_equals_a_plain_loop_with_dense_gradients(reduction):
    trainer = trainer_of(LM, nj.optim.sgd(0.5, clip_norm=0.8), reduction=reduction)
    assert "updated by rows: embed.weight" in trainer.describe()
    state = trainer.init(KEY)
    trained, report = trainer.epoch(state, STREAM)

    params, carry, total = state.params, None, 0.0  # the first state must still be whole
    for batch in STREAM:
        divisor = {"sum": 1, "batch": 3, "tokens": batch.mask.sum()}[reduction]
        params, carry, loss = plain_step(params, carry, batch, np.float32(divisor))
        total += loss
    assert_close(trained.params, params)
    assert report.train_perplexity == pytest.approx(np.exp(total / 61), rel=1e-5)
    assert (report.epoch, report.learning_rate, report.valid_loss) == (1, 0.5, None)


@pytest.mark.parametrize(
    "options",
    [
        {"tied": True},
        {"sampled_softmax": 10},
        {"tied": True, "embed": 4, "variational": True, "embedding_dropout": 0.2}
        | {"weight_drop": 0.3, "activation_penalty": 2.0, "temporal_penalty": 1.0},
    ],
    ids=["tied", "sampled", "awd"],
)
def test_steps_on_the_reference_equal_a_fast_epoch_with_every_regulariser(options):
    network = nj.language_model(40, 6, 1, dropout=0.3, **options)
    fast, plain = (
        trainer_of(network, nj.optim.sgd(0.5), clip_errors=0.05, tuning=nj.Tuning(reference=choice))
        for choice in (False, True)
    )
    state = fast.init(KEY)
    trained, _ = fast.epoch(state, STREAM)
    for batch in STREAM:
        state, _ = plain.step(state, batch)
    assert_close(trained.params, state.params, 1e-4)


def test_penalties_are_minimised_but_not_reported():
    def one_step(**penalties):
        trainer = trainer_of(nj.language_model(40, 6, 1, dropout=0.0, **penalties), optax.sgd(1.0))
        return trainer.step(trainer.init(KEY), next(iter(STREAM)))

    (plain, loss), (penalised, same) = one_step(), one_step(activation_penalty=9.0)
    assert loss == pytest.approx(same)
    assert not np.allclose(plain.params["lstm0.bias"], penalised.params["lstm0.bias"], atol=1e-3)


def test_errors_are_clipped_where_they_go_back_in_time():
    network = nj.Network(
        {"a": layers.Affine((1, 1), 1)}, [("<input>", "a[1]"), ("a", "a[2]", 1), ("a", "<output>")]
    )
    params = {
        "a.weight1": jnp.zeros((1, 1)),
        "a.weight2": jnp.full((1, 1), 3.0),
        "a.bias": jnp.zeros(1),
    }
    for limit, errors in ((None, [13, 4, 1]), (3.5, [4.5, 4, 1])):
        trainer = trainer_of(network, optax.sgd(1.0), clip_errors=limit)
        state, _ = trainer.step(trainer.init(KEY, params), nj.Batch(np.zeros((3, 1, 1))))
        assert state.params["a.bias"] == -sum(errors)


def test_perplexity_of_ragged_sentences_is_that_of_each_alone_whatever_the_chunks():
    rng, params = np.random.default_rng(0), random_params(LM)
    sentences = [rng.integers(40, size=n) for n in (2, 9, 1, 4, 17, 2, 6)]
    model = nj.Model(LM, params)
    total = sum(model(s[:-1], s[1:]).sum() for s in sentences)
    trainer = trainer_of(LM, optax.sgd(1.0))
    for sizes in ((1, 1), (3, 4), (9, 30)):
        result = trainer.evaluate(params, nj.pack_sequences(sentences, *sizes))
        assert result.tokens == 34
        assert result.perplexity == pytest.approx(np.exp(total / 34), rel=1e-5)


def test_frozen_parameters_do_not_move_even_under_weight_decay():
    trainer = trainer_of(LM, optax.adamw(0.1, weight_decay=0.5), frozen=["lstm0.*", "embed.weight"])
    given = random_params(LM).remove("out.*").with_metadata({"lstm0.bias": {"type": "mine"}})
    state = trainer.init(KEY, given)
    trained, _ = trainer.epoch(state, STREAM)
    assert state.drawn == ("out.bias", "out.weight")
    assert trained.params.remove("out.*") == given and trained.params != state.params
    assert trained.params.metadata["lstm0.bias"] == {"type": "mine"}
    with pytest.raises(MissingKeyError, match=r"matches 'lstm1\.\*'"):
        trainer_of(LM, optax.sgd(0.1), frozen="lstm1.*")


def test_an_optimiser_that_wants_the_loss_gets_it():
    trainer = trainer_of(LM, optax.polyak_sgd(max_learning_rate=1.0))
    _, history = trainer.fit(trainer.init(KEY), STREAM, epochs=2)
    assert history[1].train_loss < history[0].train_loss


def test_ctc_needs_only_a_loss_function():
    def ctc(logits, labels, mask):
        return optax.ctc_loss(
            logits.swapaxes(0, 1), 1.0 - mask.T, labels.clip(0), 1.0 * (labels < 0)
        )

    labels = [[1], [2, 1], [1, 2, 1], [2], [1, 2]]
    inputs = [np.repeat(np.eye(3)[ids], 2, axis=0) for ids in labels]
    trainer = trainer_of(nj.sequential(out=layers.Affine(3, 3)), optax.adam(0.3), loss=ctc)
    data = nj.batch_sequences(inputs, labels, 2, labels="free")
    state, history = trainer.fit(trainer.init(KEY), data, epochs=10)
    assert history[-1].train_loss < history[0].train_loss / 10
    assert trainer.evaluate(state.params, data).tokens == 5


def test_metrics_see_the_prediction_and_count_real_sequences_only():
    network = nj.sequential(pool=layers.Pool("sum"), loss=layers.SoftmaxCrossEntropy(2))
    metrics = {"accuracy": lambda logits, labels, mask: logits.argmax(-1) == labels}
    data = nj.batch_sequences([np.eye(2)[ids] for ids in ([1], [0, 0], [])], [1, 1, 0], 2)
    result = trainer_of(network, optax.sgd(1.0), metrics=metrics).evaluate({}, data)
    assert (result.tokens, result.metrics) == (3, {"accuracy": 2 / 3})
    assert result.loss == pytest.approx(np.log1p(np.exp([-1, 2, 0])).mean())


def test_nan_in_padded_inputs_and_targets_reaches_nothing():
    network, x = nj.sequential(gru=layers.GRU(2, 2)), normal(0, 4, 1, 2)
    trainer = trainer_of(network, optax.sgd(0.1), loss=lambda y, wanted, mask: (y - wanted) ** 2)
    padded = np.concatenate([x, np.full((2, 1, 2), np.nan)])
    flags = np.array([[7, 3, 3, 11, 0, 0]]).T
    results = [
        trainer.step(trainer.init(KEY), b)
        for b in (nj.Batch(x, x), nj.Batch(padded, padded, flags))
    ]
    assert_close(*[(state.params, loss) for state, loss in results])


def test_vmap_over_a_stack_of_states_trains_an_ensemble():
    trainer, batch = trainer_of(LM, nj.optim.sgd(0.5)), next(iter(STREAM))
    keys = jax.random.split(KEY, 2)
    states, _ = jax.vmap(lambda state: trainer.step(state, batch))(jax.vmap(trainer.init)(keys))
    alone, _ = trainer.step(trainer.init(keys[1]), batch)
    assert_close(jax.tree.map(lambda x: x[1], states.params), alone.params)


def test_bad_data_and_divergence_are_explained():
    trainer = trainer_of(LM, nj.optim.sgd(0.5))
    state = trainer.init(KEY)
    with pytest.raises(DataError, match=r"Batch 2 of epoch 1: The id 40 .* out of range"):
        trainer.epoch(state, nj.chunk_stream(np.where(np.arange(62) == 7, 40, IDS), 3, 5))
    with pytest.raises(DataError, match="generator, it is used up"):
        trainer.fit(state, iter(STREAM), epochs=2)
    with pytest.raises(DataError, match=r"<input>\[2\].*has shape \[4, 3\]"):
        trainer.step(state, nj.Batch(np.ones((5, 3), int), np.ones((4, 3), int)))
    broken = state.params.replace({"out.bias": jnp.full(40, jnp.nan)})
    with pytest.raises(DivergedError, match="loss became nan at batch 1 of epoch 1"):
        trainer.epoch(trainer.init(KEY, broken), STREAM)


def test_a_stray_id_that_cannot_be_checked_gives_nan():
    trainer, ids = trainer_of(LM, nj.optim.sgd(0.5)), np.ones((2, 2), int)
    assert np.isnan(jax.jit(trainer.step)(trainer.init(KEY), nj.Batch(77 * ids, ids))[1])


def test_a_loss_that_broadcasts_by_mistake_is_refused():
    network = nj.sequential(pool=layers.Pool())
    trainer = trainer_of(network, optax.sgd(0.1), loss=lambda y, wanted, mask: (y - wanted) ** 2)
    with pytest.raises(DataError, match=r"returned shape \[3, 3\], which is \[batch, batch\]"):
        trainer.evaluate({}, nj.Batch(np.ones((2, 3, 1)), np.ones(3)))


def test_errors_in_a_linear_recurrence_are_clipped_too():
    gates = layers.Lambda(lambda x: (3 + 0 * x, x), 1, (1, 1))
    network = nj.sequential(b=layers.Bias(1), gates=gates, scan=layers.LinearRecurrence(1))
    trainer = trainer_of(network, optax.sgd(1.0), clip_errors=3.5)
    state, _ = trainer.step(trainer.init(KEY), nj.Batch(np.zeros((3, 1, 1))))
    assert state.params["b.bias"] == -(4.5 + 4 + 1)


@pytest.mark.parametrize(
    "call",
    [
        lambda trainer: trainer.init(0),
        lambda trainer: trainer.evaluate(trainer.init(KEY), STREAM),
        lambda trainer: trainer.epoch(trainer.init(KEY).params, STREAM),
        lambda trainer: nj.Trainer(LM, optax.adam),
        lambda trainer: nj.Trainer(LM, optax.sgd(1.0), schedule=optax.constant_schedule(1.0)),
        lambda trainer: nj.Trainer(nj.sequential(lm=LM), optax.sgd(1.0), metrics={"m": max}),
    ],
)
def test_arguments_of_the_wrong_kind_are_explained(call):
    with pytest.raises(UsageError):
        call(trainer_of(LM, optax.sgd(1.0)))


def test_the_step_for_a_gpu_lowers_for_cuda():
    tuning = nj.Tuning(precision="bfloat16", unroll=5, pad_to=32, max_logits=200)
    trainer = trainer_of(nj.language_model(40, 6), nj.optim.sgd(1.0, clip_norm=5.0), tuning=tuning)
    step = jax.jit(lambda state: trainer.step(state, next(iter(STREAM))))
    text = step.trace(trainer.init(KEY)).lower(lowering_platforms=("cuda",)).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert products and all("bf16" in line and line.endswith("xf32>") for line in products)
    assert any("tensor<32x32xbf16>" in line for line in products)


def test_trained_weights_are_not_dropped_for_a_layer_of_another_name():
    trained = random_params(nj.sequential(gru=layers.GRU(2, 3), out=layers.Affine(3, 2)))
    renamed = nj.sequential(rnn=layers.GRU(2, 3), out=layers.Affine(3, 2))
    with pytest.raises(ParamError, match=r"does not use 'gru\..* would draw 'rnn\..*rename"):
        renamed.init(KEY, trained)
    with pytest.warns(NervWarning, match="does not use 'out.bias'"):
        params = nj.sequential(gru=layers.GRU(2, 3), head=layers.Affine(3, 5)).init(KEY, trained)
    assert_close(params.select("gru.*"), trained.select("gru.*"), 0)


def test_forbidden_moves_stay_so_under_decay_averaging_and_resuming(tmp_path):
    network = nj.sequential(out=layers.Affine(2, 3), crf=layers.CRF(3))
    weight = np.zeros((5, 3), np.float32)
    weight[:, 2] = -np.inf
    frames = normal(0, 4, 3, 2)
    data = nj.batch_sequences(frames, (frames[..., 0] > 0).astype(int))
    valid = nj.batch_sequences(frames, (frames[..., 0] < 0).astype(int))
    schedule = nj.optim.EpochSchedule(average_patience=0)
    trainer = trainer_of(network, nj.optim.adam(0.1, weight_decay=0.1), schedule=schedule)
    start = trainer.init(KEY, {"crf.weight": weight})
    for epochs in (1, 4):
        state, history = trainer.fit(start, data, valid, epochs=epochs, run=tmp_path, resume=True)
    assert state.average and history[-1].train_loss < history[0].train_loss
    for params in (trainer.model(state).params, nj.load_params(tmp_path)):
        assert (params["crf.weight"][:, 2] == -np.inf).all()
        assert np.isfinite(params["crf.weight"][:, :2]).all() and params["crf.weight"][2, 0]
    with pytest.raises(DivergedError, match=r"infinity in 'crf\.weight' forbids"):
        trainer.epoch(start, nj.batch_sequences(frames, np.full((4, 3), 2)))


def test_a_last_step_that_overflows_is_divergence():
    trainer = trainer_of(nj.sequential(b=layers.Bias(1)), optax.sgd(np.inf))
    with pytest.raises(DivergedError, match=r"'b\.bias' stopped being finite"):
        trainer.epoch(trainer.init(KEY), nj.Batch(np.zeros((1, 1, 1))))
