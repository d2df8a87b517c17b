import json
import os
import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nerv_jax as nj
from nerv_jax.errors import (
    DataError,
    DivergedError,
    FileError,
    NervWarning,
    TargetExistsError,
    UsageError,
)
from nerv_jax.train.run_folder import open_run
from tests.support import assert_close, contents

KEY = jax.random.key(0)
NETWORK = nj.language_model(9, 5, 1, dropout=0.2)
TRAIN = list(nj.chunk_stream(np.arange(100) % 5, 3, 4))
# Its tokens never occur in training, so each epoch makes it less likely.
UNSEEN = nj.chunk_stream(5 + np.arange(20) % 4, 3, 4)


@pytest.fixture(scope="module")
def trainer():
    return nj.Trainer(NETWORK, nj.optim.adam(0.05), progress=False)


def signalling(number, after):
    for index, batch in enumerate(TRAIN):
        if index == after:
            os.kill(os.getpid(), number)
        yield batch


def test_early_stopping_keeps_the_best_epoch_and_writes_the_folder(trainer, tmp_path):
    states = []
    _, history = trainer.fit(
        trainer.init(KEY), TRAIN, UNSEEN, epochs=9, patience=2, run=tmp_path, tensorboard=True,
        callback=lambda state, report: states.append(state),
    )  # fmt: skip
    assert len(history) == 3
    assert nj.load_model(tmp_path).params == states[0].params == nj.load_params(tmp_path)
    lines = (tmp_path / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["valid_perplexity"] for line in lines] == [
        r.valid_perplexity for r in history
    ]
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert any(b"valid_loss" in log.read_bytes() for log in (tmp_path / "tensorboard").iterdir())


@pytest.mark.parametrize(
    ("number", "stop"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_saves_and_the_resumed_run_ends_bit_for_bit(trainer, tmp_path, number, stop):
    first, handler = trainer.init(KEY), signal.getsignal(number)
    with pytest.raises(stop), pytest.warns(NervWarning, match="Interrupted"):
        trainer.fit(first, signalling(number, 0), epochs=2, run=tmp_path)
    assert signal.getsignal(number) == handler
    with pytest.raises(DataError, match="Resume with the same data"):
        trainer.fit(first, list(UNSEEN) * 9, epochs=2, run=tmp_path, resume=True)
    other_start = trainer.init(jax.random.key(1))
    resumed, history = trainer.fit(other_start, TRAIN, epochs=2, run=tmp_path, resume=True)
    unbroken, expected = trainer.fit(first, TRAIN, epochs=2)
    assert resumed.params == unbroken.params
    assert [report.train_loss for report in history] == [report.train_loss for report in expected]


def test_a_run_is_protected_from_other_runs(trainer, tmp_path):
    state, run = trainer.init(KEY), tmp_path / "run"
    trainer.fit(state, TRAIN, epochs=1, run=run)
    with pytest.raises(TargetExistsError, match="already holds a run"):
        trainer.fit(state, TRAIN, epochs=1, run=run)
    with pytest.raises(TargetExistsError, match="is no run folder"):
        trainer.fit(state, TRAIN, epochs=1, run=tmp_path, resume=True)
    with open_run(run, resume=True), pytest.raises(FileError, match="Another process"):
        trainer.fit(state, TRAIN, epochs=2, run=run, resume=True)
    for other, message in (
        (nj.Trainer(nj.language_model(9, 5, 1, "gru"), nj.optim.adam(0.05)), "another model"),
        (nj.Trainer(NETWORK, nj.optim.sgd(0.05)), "another optimiser"),
    ):
        with pytest.raises(UsageError, match=message):
            other.fit(other.init(KEY), TRAIN, epochs=2, run=run, resume=True)


def test_the_best_epoch_is_the_best_that_the_folder_saw(trainer, tmp_path):
    state, _ = trainer.epoch(trainer.init(KEY), TRAIN, TRAIN)
    second, _ = trainer.epoch(state, TRAIN)
    _, history = trainer.fit(
        state, TRAIN, UNSEEN, epochs=9, run=tmp_path, callback=lambda s, _: np.int32(s.epoch) == 3
    )
    assert len(history) == 3 and nj.load_params(tmp_path) == second.params


def test_optimisers_of_one_shape_are_told_apart(tmp_path):
    first, second = (nj.Trainer(NETWORK, o) for o in (optax.sgd(0.1, 0.9), optax.rmsprop(0.1)))
    first.fit(first.init(KEY), TRAIN, epochs=1, run=tmp_path)
    with pytest.raises(UsageError, match="another optimiser"):
        second.fit(second.init(KEY), TRAIN, epochs=2, run=tmp_path, resume=True)


def test_divergence_keeps_the_last_good_checkpoint(tmp_path):
    def rate(step):
        return jnp.where(step < len(TRAIN) + 2, 0.1, jnp.inf)

    trainer, states = nj.Trainer(NETWORK, optax.sgd(rate), progress=False), []
    with pytest.raises(DivergedError):
        trainer.fit(
            trainer.init(KEY), TRAIN, epochs=3, run=tmp_path, checkpoint_minutes=0,
            callback=lambda state, report: states.append(state),
        )  # fmt: skip
    assert nj.load_model(tmp_path).params == states[0].params
    assert all(np.isfinite(x).all() for x in nj.load_params(tmp_path / "checkpoints/last").values())


def test_the_schedule_scales_steps_and_starts_averaging_which_survives_resuming(tmp_path):
    schedule = nj.optim.EpochSchedule(plateau_divisor=2, average_patience=0)
    trainer = nj.Trainer(NETWORK, nj.optim.sgd(0.4), schedule=schedule, progress=False)
    state, _ = trainer.fit(trainer.init(KEY), TRAIN, UNSEEN, epochs=2, run=tmp_path)
    last, history = trainer.fit(state, TRAIN, UNSEEN, epochs=3, run=tmp_path, resume=True)
    assert [report.learning_rate for report in history] == pytest.approx([0.4, 0.4, 0.2])
    halved, visited = nj.Trainer(NETWORK, nj.optim.sgd(0.2)), []
    for batch in TRAIN:
        state, _ = halved.step(state, batch)
        visited.append(state.params)
    assert_close(last.params, visited[-1])
    assert_close(trainer.model(last).params, jax.tree.map(lambda *xs: np.mean(xs, 0), *visited))


def test_a_network_with_a_function_still_keeps_its_parameters(tmp_path):
    network = nj.language_model(9, 5, 1, nj.layers.Lambda(jnp.sin), dropout=0.0)
    trainer = nj.Trainer(network, nj.optim.sgd(0.1), progress=False)
    trainer.fit(trainer.init(KEY), TRAIN, epochs=1, run=tmp_path)
    state, _ = trainer.fit(trainer.init(KEY), TRAIN, epochs=2, run=tmp_path, resume=True)
    assert nj.load_params(tmp_path) == state.params


def test_a_state_that_has_had_its_epochs_is_refused(trainer, tmp_path):
    state, _ = trainer.fit(trainer.init(KEY), TRAIN, epochs=1)
    for options in ({}, {"run": tmp_path / "run", "resume": True}):
        with pytest.raises(UsageError, match=r"no step.*trainer\.init\(key, state\.params\)"):
            trainer.fit(state, UNSEEN, epochs=1, **options)
    assert not (tmp_path / "run").exists()


def test_a_run_resumes_only_where_its_best_epoch_can_be_compared(tmp_path):
    network, x = nj.sequential(bias=nj.layers.Bias(1)), np.zeros((4, 2, 1))

    def resume(epochs, wanted, batch_size=4, power=2, monitor="loss"):
        trainer = nj.Trainer(
            network, optax.sgd(0.01), loss=lambda y, t, _: abs(y - t) ** power, monitor=monitor,
            metrics={"level": lambda y, t, _: y},
        )  # fmt: skip
        valid = iter(nj.batch_sequences(x, x + wanted, batch_size))
        options = {"epochs": epochs, "run": tmp_path, "resume": True}
        return trainer.fit(trainer.init(KEY), nj.batch_sequences(x, x + 2), valid, **options)[0]

    resume(2, 2)
    before = contents(tmp_path)
    for change in ({"wanted": 3}, {"power": 4}, {"monitor": "min level"}):
        with pytest.raises(UsageError, match=r"data or the loss is another|another monitor"):
            resume(3, **{"wanted": 2} | change)
    assert contents(tmp_path) == before
    assert resume(3, 2, batch_size=3).params == nj.load_params(tmp_path)
