import itertools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nerv_jax as nj
from nerv_jax.errors import DataError
from tests.support import L, assert_close, chain, normal, random_params


def evaluation(network, data, **options):
    trainer = nj.Trainer(network, nj.optim.sgd(1.0), progress=False, **options)
    return trainer.evaluate(random_params(network), data)


def ids(seed, length):
    return np.random.default_rng(seed).integers(3, size=length)


@given(st.lists(st.tuples(st.integers(0, 90), st.integers(0, 9)), min_size=1, max_size=9))
def test_several_inputs_keep_their_own_lengths(lengths):
    items = [(np.full(a, n), np.full(b, n), n) for n, (a, b) in enumerate(lengths)]
    seen = []
    for batch in nj.batch_sequences(items, batch_size=4):
        for slot in np.flatnonzero(batch.present):
            seen.append(number := batch.inputs[2][slot])
            for port in (0, 1):
                real = batch.flags[f"<input>[{port + 1}]"][:, slot] != 0
                assert batch.inputs[port][real, slot].tolist() == items[number][port].tolist()
    assert sorted(seen) == list(range(len(items)))


def attending(axes, target="<input>[3]"):
    layers = {
        "embed": L.Embedding(3, 3),
        "look": L.Attention(3, 3),
        "loss": L.SoftmaxCrossEntropy(),
    }
    connections = [
        ("<input>[2]", "embed"), ("embed", "look.query", int(target == "<input>[2]")),
        ("<input>[1]", "look.keys"), ("<input>[1]", "look.values"),
        ("look", "loss[1]"), (target, "loss[2]"), ("loss", "<output>[1]"),
    ]  # fmt: skip
    return nj.Network(layers, connections, axes)


SOURCES, TARGETS = [normal(0, 5, 3), normal(1, 4, 3)], [ids(0, 3), ids(1, 6)]


def test_the_network_names_the_axes_of_several_inputs():
    network = attending({"<input>[1]": "any", "<input>[2]": "other"})
    data = nj.batch_sequences(list(zip(SOURCES, TARGETS, strict=True)), TARGETS)
    losses = nj.Model(network, random_params(network)).predict(SOURCES, TARGETS, TARGETS)
    assert_close(evaluation(network, data).loss, np.concatenate(losses).mean())
    with pytest.raises(DataError, match="give one an axis of its own"):
        evaluation(attending({}), data)


def test_free_labels_feed_a_decoder_that_delays_them():
    network = attending({"<input>[1]": "source"}, "<input>[2]")
    losses = nj.Model(network, random_params(network)).predict(SOURCES, TARGETS)
    found = evaluation(network, nj.batch_sequences(SOURCES, TARGETS, labels="free"))
    assert_close(found.loss, np.concatenate(losses).mean())


def test_tuples_of_one_shape_are_frames_unless_ports_are_named():
    pairs = [(np.arange(3), np.arange(3))]
    assert [x.shape for x in next(iter(nj.batch_sequences(pairs))).inputs] == [(8, 1, 3)]
    assert len(next(iter(nj.batch_sequences(pairs, ports=2))).inputs) == 2
    for ragged in ([[[1, 2], [3]]], [([1, 2], [3]), ([1],)]):
        with pytest.raises(DataError, match=r"inputs\[\d\] is no"):
            nj.batch_sequences(ragged)


def test_an_ignored_label_adds_nothing_but_its_frame_is_read():
    network = chain(L.GRU(3, 3), L.Affine(3, 3), L.SoftmaxCrossEntropy())
    labels, params = [np.array([1, -100, -100, 2, 0]), np.full(4, -100)], random_params(network)
    (batch,) = nj.batch_sequences(SOURCES, labels, ignore=-100)

    def plain(params):
        (logits,), _ = network.apply(params, [SOURCES[0][:, None]], outputs=["layer2"])
        return -jax.nn.log_softmax(logits)[[0, 3, 4], 0, [1, 2, 0]].mean()

    trainer = nj.Trainer(network, nj.optim.sgd(1.0), reduction="tokens")
    state, loss = trainer.step(trainer.init(jax.random.key(0), params), batch)
    value, gradient = jax.value_and_grad(plain)(params)
    assert_close((loss, state.params), (value, jax.tree.map(np.subtract, params, gradient)))
    (losses,), _ = network.apply(params, [*batch.inputs, *batch.targets], flags=batch.flags)
    assert np.array_equal(losses[..., 0] != 0, batch.mask) and batch.mask.sum() == 3
    found = evaluation(network, [batch], metrics={"label": lambda _, labels, mask: labels})
    assert (found.tokens, found.metrics) == (3, {"label": 1.0})
    with pytest.raises(DataError, match="ignore="):
        evaluation(network, nj.batch_sequences(SOURCES, labels))


def test_other_kinds_of_label_can_be_ignored():
    (batch,) = nj.batch_sequences(SOURCES, [-100, 2], ignore=-100)
    assert batch.targets[0].tolist() == [2] and batch.lengths.tolist() == [4]
    (batch,) = nj.batch_sequences(SOURCES[:1], [[1, 9, 2, 9]], labels="free", ignore=9)
    assert batch.targets[0].tolist() == [[1, 2]]
    with pytest.raises(DataError, match="integer ids"):
        nj.batch_sequences(SOURCES, SOURCES, ignore=0)


@pytest.mark.parametrize("count", [4, 8])  # with 8, the targets would also fit transposed
def test_a_horizon_as_long_as_the_window_is_one_target_a_sequence(count):
    network = chain(L.Pool("last"), L.Affine(1, 8), L.SquaredError())
    windows, futures = normal(0, count, 8, 1), normal(1, count, 8)
    losses = nj.Model(network, random_params(network)).predict(windows, futures)
    data = nj.batch_sequences(windows, futures, count)
    assert_close(evaluation(network, data).loss, np.mean(losses))
    own = evaluation(chain(L.Pool("last")), data, loss=lambda y, wanted, _: (y - wanted)[:, 0] ** 2)
    assert_close(own.loss, np.mean((windows[:, -1, 0] - futures[:, 0]) ** 2))


@given(st.lists(st.integers(0, 12), min_size=1, max_size=12), st.integers(1, 4))
def test_a_given_number_of_shapes_wastes_the_fewest_frames(lengths, shapes):
    data = nj.batch_sequences([ids(0, n) for n in lengths], batch_size=1, shapes=shapes)
    steps = [len(batch.inputs[0]) for batch in data]
    assert len(set(steps)) <= shapes
    assert sorted(batch.lengths[0] for batch in data) == sorted(lengths)
    assert sum(steps) == min(
        sum(min(top for top in (*tops, max(1, *lengths)) if top >= n) for n in lengths)
        for tops in itertools.combinations(range(1, 13), shapes - 1)
    )


def test_shapes_hold_for_several_inputs_of_many_lengths():
    pairs = [(ids(0, n), ids(1, 1 + n % 50)) for n in range(1500)]
    batches = list(nj.batch_sequences(pairs, batch_size=64, shapes=2))
    assert len({tuple(x.shape for x in batch.inputs) for batch in batches}) == 2
    assert sum((b.flags["<input>[1]"] != 0).sum() for b in batches) == sum(range(1500))


def test_several_inputs_in_lists_are_refused_with_the_repair():
    with pytest.raises(DataError, match="in a tuple"):
        nj.batch_sequences([[ids(0, 5), ids(0, 3)]])
