import signal

import jax
import numpy as np
import pytest

import nerv_jax as nj
from nerv_jax.errors import NervWarning, UsageError
from nerv_jax.train.monitor import Monitor
from tests.support import L, assert_close, chain

NETWORK = chain(L.Embedding(40, 3), L.SoftmaxCrossEntropy(3))
IDS = [np.arange(n, n + 4) % 3 for n in range(10)]
DATA = nj.batch_sequences(IDS, IDS, 2)


def started(**options):
    trainer = nj.Trainer(NETWORK, nj.optim.sgd(0.1), progress=False, **options)
    return trainer, trainer.init(jax.random.key(0))


def test_the_monitor_picks_the_best_epoch_lowers_the_rate_and_stops_across_a_resume(tmp_path):
    figures, params = iter([0.1, 0.5, 0.4, 0.3, 0.9]), []
    trainer, state = started(
        metrics={"f1": nj.SequenceMetric(lambda *_: next(figures))},
        monitor="max f1",
        schedule=nj.optim.EpochSchedule(plateau_divisor=2),
    )
    options = {"run": tmp_path, "patience": 2, "callback": lambda s, _: params.append(s.params)}
    trainer.fit(state, DATA, DATA, epochs=2, **options)
    _, history = trainer.fit(state, DATA, DATA, epochs=9, resume=True, **options)
    assert Monitor().epochs_since_best(history) == 0  # the loss went on falling
    assert_close([report.learning_rate for report in history], [0.1, 0.1, 0.1, 0.05])
    assert_close(dict(nj.load_model(tmp_path).params), dict(params[1]), 0)
    assert '"valid_f1": 0.3' in (tmp_path / "metrics.jsonl").read_text()


def test_a_monitor_that_cannot_work_is_refused():
    metrics = {"accuracy": lambda y, labels, _: y.argmax(-1) == labels, "wer": nj.ErrorRate()}
    for monitor, message in {"accuracy": "max accuracy", "min wre": "Did you mean 'wer'"}.items():
        with pytest.raises(UsageError, match=message):
            started(metrics=metrics, monitor=monitor)
    trainer, state = started(metrics=metrics, monitor="wer")
    with pytest.raises(UsageError, match="needs validation data"):
        trainer.fit(state, DATA, epochs=1)


def test_calls_come_at_their_steps_with_states_that_stay_good():
    calls = []
    trainer, state = started(on_step=lambda *call: calls.append(call), every=3)
    trainer.fit(state, DATA, epochs=2)
    states, losses = [state], []
    for batch in [*DATA.epoch(0), *DATA.epoch(1)]:
        state, loss = trainer.step(state, batch)
        states, losses = [*states, state], [*losses, loss]
    assert [int(seen.step) for seen, _ in calls] == [3, 6, 9]
    assert_close([seen.params for seen, _ in calls], [states[n].params for n in (3, 6, 9)])
    expected = [np.mean(losses[:3]), losses[5], np.mean(losses[6:9])]
    assert_close([means["loss"] for _, means in calls], expected)


def test_a_loss_can_read_the_parameters_of_an_embedding_too():
    def size(outputs, targets, mask, params):
        return 0.5 * sum((x**2).sum() for x in params.select("*.weight").values()) * mask

    trainer, state = started(loss=size, reduction="tokens")
    moved, _ = trainer.step(state, next(iter(DATA)))
    assert_close(moved.params["layer1.weight"], 0.9 * state.params["layer1.weight"])


@pytest.mark.slow
def test_a_ctc_run_with_a_function_in_it_resumes_in_mid_epoch(tmp_path):
    network = chain(L.Embedding(3, 3), L.Lambda(jax.nn.silu, 3, 3), L.CTC(3))
    data = nj.batch_sequences(IDS, [[1, 2, 2][: n % 4] for n in range(10)], 2, labels="free")

    def fitted(on_step=None, **options):
        control = {"metrics": {"errors": nj.ErrorRate()}, "monitor": "errors", "on_step": on_step}
        trainer = nj.Trainer(network, nj.optim.adam(0.1), progress=False, every=7, **control)
        return trainer.fit(trainer.init(jax.random.key(0)), data, data, epochs=3, **options)

    with pytest.raises(KeyboardInterrupt), pytest.warns(NervWarning, match="Interrupted"):
        fitted(lambda *_: signal.raise_signal(signal.SIGINT), run=tmp_path)
    (resumed, history), (unbroken, expected) = fitted(run=tmp_path, resume=True), fitted()
    assert resumed.params == unbroken.params
    assert [x.valid_metrics for x in history] == [x.valid_metrics for x in expected]
