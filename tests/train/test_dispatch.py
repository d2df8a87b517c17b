"""Batches as a GPU gets them, a launch each, tried on the CPU."""

import jax
import numpy as np
import pytest

import nerv_jax as nj
from nerv_jax.train import dispatch
from tests.support import assert_close

NETWORK = nj.language_model(20, 4, 1, cell="rnn", dropout=0.2)
DATA = list(nj.chunk_stream(np.arange(400) % 7, 4, 4))


def epoch(trainer):
    state, report = trainer.epoch(trainer.init(jax.random.key(0)), DATA)
    return state.params, report.train_loss


@pytest.mark.parametrize("data_parallel", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_launches_need_one_program_and_no_loop_over_batches(data_parallel, monkeypatch, caplog):
    def made():
        return nj.Trainer(NETWORK, nj.optim.sgd(0.5), data_parallel=data_parallel, progress=False)

    looped = epoch(made())
    monkeypatch.setattr(dispatch, "_loops_on_device", lambda: False)
    monkeypatch.setattr(dispatch.lax, "while_loop", None)
    trainer = made()
    with jax.log_compiles():
        first, again = epoch(trainer), epoch(trainer)  # by now in larger groups
    assert sum("Compiling jit(one)" in message for message in caplog.messages) == 1
    assert_close(first, looped)
    assert_close(again, first, 0)
