"""Tuning by a scripted clock, so that each test knows which choice must win."""

import os
import signal
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import nerv_jax as nj
from nerv_jax.compiler import unrolled
from nerv_jax.errors import FormatError, NervWarning
from nerv_jax.train import trials
from nerv_jax.train.tuned import read_choices
from tests.support import L, assert_close, chain, normal

KEY = jax.random.key(0)
NETWORK = chain(L.RNN(2, 3), L.RNN(3, 1))
DATA = [nj.Batch([normal(seed, 5, 2, 2)]) for seed in range(6)]
NAME = "2 x 5 on 1 x cpu"
# Leaves only the unrolling open.
NARROW = nj.Tuning(loop="portable", pad_to=1, wavefront=False)


def made(tuning=None, network=NETWORK, **options):
    return nj.Trainer(network, nj.optim.sgd(0.1), tuning=tuning, **{"progress": False} | options)


@pytest.fixture
def later_is_faster(monkeypatch):
    seconds = iter(0.9 ** np.arange(1000))
    monkeypatch.setattr(trials._Bench, "_seconds", lambda *_: next(seconds))


def test_the_fastest_is_kept_for_its_shape_alone(later_is_faster):
    trainer = made(NARROW)
    assert trainer.tune(DATA[0]) == nj.Tuning(False, "float32", 4, 1, None, "portable", False)
    assert "4 of 5 steps" in trainer.describe(5, 2)
    assert "1 of 5 steps" in trainer.describe(5, 3)
    state = trainer.init(KEY)
    programs = [jax.jit(t.step).lower(state, DATA[0]).as_text() for t in (trainer, made(NARROW))]
    assert ["optimization_barrier" in program for program in programs] == [True, False]


def test_a_choice_that_gives_other_numbers_is_not_kept(later_is_faster, monkeypatch, capsys):
    right = unrolled.run
    monkeypatch.setattr(unrolled, "run", lambda *given: [1.001 * x for x in right(*given)])
    assert made(NARROW, chain(L.RNN(2, 2)), progress=True).tune(DATA[0]).unroll is None
    assert "unroll=4: differs from the reference" in capsys.readouterr().err


def test_on_a_cpu_each_timed_call_ends_before_the_next_begins():
    events = []

    def program():
        events.append("begin")
        return SimpleNamespace(block_until_ready=lambda: events.append("end"))

    trials._Bench._seconds(SimpleNamespace(_devices=SimpleNamespace(of_first=float)), program, 2)
    assert events[:4] == ["begin", "end"] * 2


def test_a_network_without_recurrence_has_nothing_to_tune():
    assert made(network=chain(L.Affine(2, 1))).tune(DATA[0]) == nj.Tuning(precision="float32")


@pytest.mark.slow
def test_data_that_is_not_finite_confirms_nothing():
    with pytest.warns(NervWarning, match="could not confirm the defaults"):
        assert made(NARROW).tune(nj.Batch([np.full((5, 2, 2), np.nan)])).unroll is None


@pytest.mark.slow
@pytest.mark.parametrize("data_parallel", [False, True])
def test_every_kind_of_choice_is_timed(data_parallel, capsys):
    tuning = NARROW if data_parallel else None
    made(tuning, progress=True, data_parallel=data_parallel).tune(DATA[0])
    lines = capsys.readouterr().err.splitlines()
    assert all(line.endswith(" ms") for line in lines)
    kinds = ["unroll"] if data_parallel else ["unroll", "pad_to", "wavefront", "native", "portable"]
    assert all(any(kind in line for line in lines) for kind in kinds)


@pytest.mark.slow
def test_a_resumed_run_takes_its_own_choice_and_stays_exact(later_is_faster, tmp_path):
    def interrupted():
        for number, batch in enumerate(DATA):
            if number == 2:
                os.kill(os.getpid(), signal.SIGINT)
            yield batch

    trainer = made(NARROW)
    chosen, first = trainer.tune(DATA[0]), trainer.init(KEY)
    whole, _ = trainer.fit(first, DATA, epochs=1)
    with pytest.raises(KeyboardInterrupt), pytest.warns(NervWarning):
        trainer.fit(first, interrupted(), epochs=1, run=tmp_path)
    assert read_choices(tmp_path / "tuning.json") == {NAME: {"unroll": 4}}
    other = made(NARROW)
    resumed, _ = other.fit(first, DATA, epochs=1, run=tmp_path, resume=True)
    assert "4 of 5 steps" in other.describe(5, 2)
    assert other.tune(DATA[0]) == chosen
    assert_close(resumed.params, whole.params, 0)


@pytest.mark.slow
def test_the_command_tunes_once_for_a_run(cli, tmp_path, monkeypatch):
    tried = [trials.Trial({}, 2.0), trials.Trial({"loop": "portable"}, 1.0)]
    monkeypatch.setattr(trials, "_trials", lambda *_: tried)
    text, run = tmp_path / "text", tmp_path / "run"
    text.write_text("a b c\n" * 40)
    small = [f"--set={s}" for s in ("hidden=4", "num_layers=1", "batch_size=2", "chunk_size=5")]
    first = cli("train", "--train", text, "--out", run, "--epochs=1", "--tune", *small)
    again = cli("train", "--train", text, "--out", run, "--epochs=2", "--tune", "--resume")
    assert (first.status, again.status) == (0, 0)
    assert ["Keeping loop='portable'" in result.err for result in (first, again)] == [True, False]
    assert read_choices(run / "tuning.json") == {NAME: {"loop": "portable"}}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "damaged"),
        ("[]", "damaged"),
        ('{"version": 1}', "lacks 'choices'"),
        ('{"version": 2}', "Upgrade"),
        ('{"version": 1, "choices": {"a": 3}}', "must be an object"),
        ('{"version": 1, "choices": {"a": {"unroll": 0}}}', "unroll"),
        ('{"version": 1, "choices": {"a": {"wavefront": "no"}}}', "True or False"),
        ('{"version": 1, "choices": {"a": {"precision": "bfloat16"}}}', "'precision' is none"),
    ],
)
def test_a_damaged_record_is_named(text, cause, tmp_path):
    (tmp_path / "tuning.json").write_text(text)
    with pytest.raises(FormatError, match=f"tuning.json.*{cause}"):
        read_choices(tmp_path / "tuning.json")
