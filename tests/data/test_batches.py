import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nerv_jax as nj
from nerv_jax.errors import DataError
from tests.support import sequences_in

SIZES = st.integers(1, 6)


def recovered(batches):
    """The `(input, target)` sequences that the flags describe, over all the chunks."""
    parts = [(batch.inputs[0], batch.targets[0], batch.flags) for batch in batches]
    assert len({part[0].shape for part in parts}) == 1
    inputs, targets, flags = map(np.concatenate, zip(*parts, strict=True))
    places = sequences_in(flags)
    assert all(
        flags[s[0], slot] & nj.SEQ_START and flags[s[-1], slot] & nj.SEQ_END for slot, s in places
    )
    return [(inputs[steps, slot].tolist(), targets[steps, slot].tolist()) for slot, steps in places]


@given(st.integers(7, 80), SIZES, SIZES, st.sampled_from([0, 2]))
def test_a_stream_drops_no_token(length, batch_size, chunk_size, jitter):
    data = nj.chunk_stream(np.arange(length), batch_size, chunk_size, jitter=jitter)
    assert len(data) == len(list(data))
    inputs, targets = (np.concatenate(part) for part in zip(*recovered(data.epoch(1)), strict=True))
    assert inputs.tolist() == list(range(length - 1)) == (targets - 1).tolist()


@given(st.lists(st.integers(0, 12), max_size=15), SIZES, SIZES, st.booleans())
def test_packing_keeps_every_sequence_whole(lengths, batch_size, chunk_size, shuffle):
    sentences = [list(range(100 * k, 100 * k + n)) for k, n in enumerate([2, *lengths])]
    data = nj.pack_sequences(sentences, batch_size, chunk_size, shuffle=shuffle)
    assert sorted(recovered(data)) == [(s[:-1], s[1:]) for s in sentences if len(s) > 1]
    assert len(data) == len(list(data))


def test_shuffling_depends_on_the_seed_and_the_epoch_alone():
    def order(seed, epoch):
        data = nj.pack_sequences([[k, k] for k in range(30)], 2, 4, shuffle=True, seed=seed)
        return recovered(data.epoch(epoch))

    assert order(1, 1) == order(1, 1) != order(1, 2) != order(2, 2)


@given(st.lists(st.integers(0, 40), min_size=1, max_size=15), SIZES)
def test_whole_sequences_keep_their_labels(lengths, batch_size):
    inputs = [np.full((n, 2), k, np.float32) for k, n in enumerate(lengths)]
    found = {}
    for batch in nj.batch_sequences(inputs, range(len(lengths)), batch_size):
        for slot in np.flatnonzero(batch.present):
            found[batch.targets[0][slot]] = batch.inputs[0][batch.mask[:, slot], slot].tolist()
    assert found == {k: x.tolist() for k, x in enumerate(inputs)}


def test_free_labels_are_padded_with_minus_one():
    (batch,) = nj.batch_sequences([[1, 2, 3], [4]], [[5], [6, 7]], labels="free", shuffle=False)
    assert batch.targets[0].tolist() == [[5, -1], [6, 7]]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nj.chunk_stream([], 2, 2), "too short for one batch: it gives 0 frames"),
        (lambda: nj.chunk_stream([1, 2, 3], 3, 2), "too short.*batch_size is 3"),
        (lambda: nj.chunk_stream("some text", 1, 2), "Encode text with a Vocabulary"),
        (lambda: nj.pack_sequences([[1]], 1, 2), "nothing to predict"),
        (
            lambda: nj.batch_sequences([[1, 2], [3]], [[1, 2], [3, 4]]),
            "Sequence 1 has 1 frames but 2",
        ),
        (lambda: nj.batch_sequences([[1, 2], [3]], [1]), "2 sequences but 1 targets"),
        (lambda: nj.batch_sequences([np.ones((2, 3)), np.ones((2, 4))]), r"inputs\[1\] has frames"),
    ],
)
def test_unusable_data_is_explained(make, message):
    with pytest.raises(DataError, match=message):
        make()
