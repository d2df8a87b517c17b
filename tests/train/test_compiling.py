"""What a job compiles and imports, and that lengths which share a program change no result."""

import itertools
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nerv_jax as nj
from nerv_jax.graph import lengths
from nerv_jax.graph.lengths import shared_lengths
from nerv_jax.graph.padding import are_whole, sequence_flags
from nerv_jax.ops.borders import UNLABELLED, Borders
from nerv_jax.train.filling import filled_or_compiled
from tests.support import L, assert_close, chain, compilations, normal, sequences_in

XS = [normal(n, n, 3) for n in (1, 3, 8, 8, 9, 11, 14, 15, 16)]
DATA = nj.batch_sequences(XS, XS, batch_size=2)
NETWORK = chain(L.Bidirectional(L.RNN(3, 4)), L.Dropout(0.2), L.Affine(8, 3))
KEY = jax.random.key(0)
BOTH_BORDERS = jax.jit(lambda *given: (Borders.of_whole(*given), Borders.from_flags(*given)))
needs_native = pytest.mark.skipif(not nj.Tuning().stops_loops_early, reason="needs the native loop")


def made():
    def loss(outputs, targets, _):
        return ((outputs - targets) ** 2).sum(-1)

    return nj.Trainer(
        NETWORK, nj.optim.sgd(optax.cosine_decay_schedule(0.01, 20)), loss=loss, progress=False
    )


@needs_native
def test_ragged_data_takes_one_program_for_each_use_and_gives_the_same_numbers():
    trainer = made()
    with compilations() as programs:
        first = trainer.init(KEY)
        assert not programs
        state, report = trainer.epoch(first, DATA, DATA)
        predictions = trainer.model(state).predict(XS, batch_size=2)
    assert len(DATA.counts) == 3 and len(programs) == 4  # with one for the rate that is reported
    # A plain list is never padded further.
    apart, expected = trainer.epoch(first, list(DATA), list(DATA))
    assert_close(state.params, apart.params)
    assert_close((report.train_loss, report.valid_loss), (expected.train_loss, expected.valid_loss))
    assert_close(predictions[:2], trainer.model(state).predict(XS[:2]))


@needs_native
def test_a_run_that_gains_shapes_resumes_bit_for_bit(monkeypatch, tmp_path):
    monkeypatch.setattr(lengths, "_COMPILING", 1e-6)
    chosen = [shared_lengths(NETWORK.wiring, DATA.counts, 2, passes) for passes in (1, 2)]
    assert [len(set(own.values())) for own in chosen] == [1, 2]
    trainer, states = made(), []
    trainer._on_step, trainer._every = lambda state, _: states.append(state), 1
    whole, _ = trainer.fit(trainer.init(KEY), DATA, epochs=2)
    for middle in (states[2], states[len(DATA) + 2]):
        assert_close(trainer.fit(middle, DATA, epochs=2)[0].params, whole.params, 0)


@given(st.dictionaries(st.integers(1, 4000), st.integers(1, 1000), min_size=1, max_size=8))
def test_more_passes_only_add_lengths(counts):
    chosen = [shared_lengths(NETWORK.wiring, counts, 32, passes) for passes in (0, 1, 9, 10**9)]
    assert set(chosen[0].values()) == {max(counts)} and chosen[-1] == {n: n for n in counts}
    for fewer, more in itertools.pairwise(chosen):
        assert set(fewer.values()) <= set(more.values())
        assert all(length <= more[length] <= fewer[length] for length in counts)


def test_padding_is_dearer_where_the_loop_is_not_all():
    counts = {16: 100, 256: 1}
    for words, wanted in ((30, 256), (30_000, 16)):
        assert shared_lengths(nj.language_model(words, 64).wiring, counts, 32, 1)[16] == wanted


def test_an_epoch_has_the_shapes_that_its_data_announces():
    for number in range(3):
        found = [len(batch.flags) for batch in DATA.epoch(number)]
        assert {length: found.count(length) for length in found} == DATA.counts
    assert [len(DATA.sample(length).flags) for length in DATA.counts] == list(DATA.counts)


@given(st.lists(st.integers(0, 5), min_size=4, max_size=4), st.integers(0, 99))
def test_the_borders_of_whole_sequences_need_no_scan(sizes, seed):
    flags, is_open = sequence_flags(sizes, 5, 4), normal(seed, 4) > 0
    assert [len(steps) for _, steps in sequences_in(flags)] == list(filter(None, sizes))
    assert are_whole(flags) and are_whole(flags | UNLABELLED * (flags > 0))
    changed = flags.copy()
    changed.flat[seed % 20] ^= 1 << seed % 4
    assert not are_whole(changed)
    for own, general in zip(*map(jax.tree.leaves, BOTH_BORDERS(flags, is_open)), strict=True):
        np.testing.assert_array_equal(own, general)


def test_only_an_unchanged_batch_of_ours_is_taken_for_whole():
    prepare, (batch,) = made()._objective.prepare, nj.batch_sequences(XS[2:4], XS[2:4])
    assert prepare(batch).layout.is_whole
    assert not prepare(nj.Batch(batch.inputs, batch.targets, batch.flags)).layout.is_whole
    batch.flags[3] = 0
    assert not prepare(batch).layout.is_whole


def test_an_optimisers_state_is_its_own_with_or_without_a_program():
    params = NETWORK.init(KEY)
    for optimizer, wanted in ((optax.adam(0.1), 0), (optax.contrib.schedule_free_sgd(), 1)):
        with compilations() as programs:
            state = filled_or_compiled(optimizer.init, params)
        assert len(programs) == wanted
        expected = jax.jit(optimizer.init)(params)
        assert_close(state, expected, 0)
        assert all(jax.tree.leaves(jax.tree.map(lambda a, b: a.dtype == b.dtype, state, expected)))


def test_validation_data_is_checked_before_the_first_epoch_and_not_used_up():
    trainer, wide = made(), [np.zeros((4, 5), np.float32)]
    trainer._on_step, trainer._every = lambda *_: pytest.fail("it has trained"), 1
    with pytest.raises(nj.errors.DataError, match="Batch 1 of evaluation"):
        trainer.epoch(trainer.init(KEY), DATA, nj.batch_sequences(wide, wide))
    trainer._on_step, batches = None, [DATA.sample(16)] * 2
    state, report = trainer.epoch(trainer.init(KEY), DATA, valid := iter(batches))
    assert report.valid_loss == trainer.evaluate(state.params, batches).loss and not list(valid)


@pytest.mark.slow
def test_a_job_imports_only_what_it_uses():
    program = (
        "import sys, jax, numpy as np, nerv_jax as nj\n"
        "trainer = nj.Trainer(nj.language_model(9, 4, 1), nj.optim.sgd(1.0))\n"
        "data = nj.chunk_stream(np.arange(99) % 9, 2, 4)\n"
        "state, _ = trainer.fit(trainer.init(jax.random.key(0)), data, data, epochs=1)\n"
        "trainer.model(state)(np.arange(3))\n"
        "print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    heavy = {"scipy", "flax", "orbax.checkpoint", "matplotlib", "google.protobuf", "typer"}
    assert "nerv_jax.train.trainer" in modules and not heavy.intersection(modules)
