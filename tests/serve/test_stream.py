import copy
import functools
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nerv_jax as nj
from nerv_jax.errors import DataError, UsageError
from nerv_jax.native import machine
from tests.serve import networks
from tests.serve.networks import STREAMING, as_tuple, on_road, sequence
from tests.support import L, assert_close, chain, normal, random_params

model_of = functools.cache(networks.model_of)
QUICK = ("cells", "splices")


def families(names):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in names]


def in_pieces(stream, inputs, sizes):
    """The stream's results for consecutive pieces and `flush()`, joined."""
    results, done = [], 0
    for size in sizes:
        piece = [inputs[0][done : done + size], *inputs[1:]]  # the others are per sequence
        results.append(as_tuple(stream(*piece)))
        done += size
        assert sum(len(result[0]) for result in results) == max(done - stream.look_ahead, 0)
    results.append(as_tuple(stream.flush()))
    return tuple(map(np.concatenate, zip(*results, strict=True)))


@functools.cache
def stream_of(name, road, batch_size=None):
    return on_road(model_of(name), road, batch_size)


@pytest.mark.parametrize("road", ["native", "xla"])
@pytest.mark.parametrize("name", families(STREAMING))
@settings(max_examples=10)
@given(sizes=st.lists(st.integers(0, 5), max_size=5), seed=st.integers(0, 9))
def test_the_pieces_equal_the_whole_sequence(name, road, sizes, seed):
    model = model_of(name)
    stream, inputs = stream_of(name, road).copy(), sequence(model, seed, sum(sizes))
    # One long companion, so that all examples are padded alike and compile once.
    columns = zip(inputs, sequence(model, 0, 32), strict=True)
    expected = as_tuple(model.predict(*columns)[0])
    for _ in range(2):  # a flush starts the next sequence
        assert_close(in_pieces(stream, inputs, sizes), expected)


@pytest.mark.slow
@pytest.mark.parametrize("road", ["native", "xla"])
@pytest.mark.parametrize("name", ["splices", "context", "cycle", "language", "own cell"])
@settings(max_examples=8)
@given(seed=st.integers(0, 1000))
def test_rows_start_pause_and_end_on_their_own(name, road, seed):
    model, rng = model_of(name), np.random.default_rng(seed)
    stream = stream_of(name, road, 3).copy()
    sources = [sequence(model, seed + row, 32) for row in range(3)]
    taken, given_back = [0] * 3, [[] for _ in range(3)]

    def collect(out):
        assert len(out) == stream.ready.max()
        for row, count in enumerate(stream.ready):
            given_back[row].append(out[:count, row])
            assert not out[count:, row].any()

    for turn in range(6):
        lengths = rng.integers(0, 6, 3) * (rng.random(3) < 0.7)
        piece = np.stack([s[0][n : n + 5] for s, n in zip(sources, taken, strict=True)], axis=1)
        piece[np.arange(5)[:, None] >= lengths] = np.nan if piece.dtype.kind == "f" else -7
        others = [np.stack(values) for values in list(zip(*sources, strict=True))[1:]]
        collect(stream(piece, *others, lengths=lengths))
        taken += lengths
        ending = np.flatnonzero((rng.random(3) < 0.3) | (turn == 5))
        collect(stream.flush(ending))
        for row in ending:
            own = [sources[row][0][: taken[row]], *sources[row][1:]]
            expected = model.predict(*zip(own, sources[row], strict=True))[0]
            assert_close(np.concatenate(given_back[row]), expected)
            taken[row], given_back[row] = 0, []
            sources[row] = sequence(model, seed + 10 * turn + row, 32)


@pytest.mark.parametrize("name", QUICK)
def test_the_state_is_plain_arrays(name, tmp_path):
    model = model_of(name)
    stream, (x,) = model.stream(), sequence(model, 0, 8)
    assert not any(array.any() for array in stream.state.values())
    first = stream(x[:4])
    np.savez(tmp_path / "state.npz", **stream.state)
    twins = [stream.copy(), copy.copy(stream), copy.deepcopy(stream), model.stream()]
    with np.load(tmp_path / "state.npz") as saved:
        twins[-1].state = saved
    twins.append(pickle.loads(pickle.dumps(stream)))
    for array in stream.state.values():
        array[...] = 9  # only a copy
    expected = [stream(x[k : k + 1]) for k in range(4, 8)]
    for twin in twins:
        assert_close([twin(x[k : k + 1]) for k in range(4, 8)], expected, 0)
    stream.reset()
    assert_close(stream(x[:4]), first, 0)


def test_a_first_state_of_ones_own_is_used_or_refused():
    network = chain(L.GRU(3, 2))
    model, x, h = nj.Model(network, random_params(network)), normal(0, 1, 1, 3), normal(1, 1, 2)
    carry = network.apply(model.params, [x])[1]._replace(layers={"layer1": h})
    stream = model.stream(1)
    stream.state |= {"state.layers.layer1": h}
    assert_close(stream(x), network.apply(model.params, [x], carry)[0][0])
    stream = model_of("splices").stream()
    with pytest.raises(DataError, match="Row 0 of the state has seen no frame"):
        stream.state |= {"state.layers.layer2.0": np.ones((1, 3))}


def test_bad_frames_and_states_are_refused_and_change_nothing():
    stream = model_of("cells").stream()
    stream(normal(0, 1, 3))
    before = stream.state
    for inputs, lengths, message in [
        ([np.ones((1, 4))], None, r"shape \[1, 4\], but the stream takes \[frames, 3\]"),
        ([np.ones(3)], None, r"For one frame, give x\[None\]"),
        ([np.ones((1, 1, 3))], None, r"takes \[frames, 3\]"),
        ([[["a", "b", "c"]]], None, "Give real numbers"),
        ([np.ones((1, 3), complex)], None, "Give real numbers"),
        ([[[1, 2, 3], [1]]], None, "ragged"),
        ([np.ones((1, 3))] * 2, None, "takes 1 input"),
        ([np.ones((1, 3))], [2], r"lengths\[0\] is 2"),
        ([np.ones((1, 3))], [0.5], "whole number"),
    ]:
        with pytest.raises(DataError, match=message):
            stream(*inputs, lengths=lengths)
    with pytest.raises(DataError, match="rows are numbers from 0 to 0"):
        stream.flush([1])
    with pytest.raises(DataError, match="The state has 'h'"):
        stream.state = {"h": np.zeros(3)}
    with pytest.raises(DataError, match=r"'state.seen' is int64\[2\]"):
        stream.state = before | {"state.seen": np.zeros(2, np.int64)}
    with pytest.raises(UsageError, match="cannot run under jit"):
        jax.jit(stream)(np.ones((1, 3)))
    assert stream([]).shape == (0, 2)
    assert_close(stream.state, before, 0)


@pytest.mark.parametrize("token", [-1, 7, 0.5, 2**32 + 1, np.nan])
def test_an_id_out_of_range_is_refused(token):
    with pytest.raises(DataError, match="whole numbers from 0 to 6"):
        model_of("delayed ids").stream()([token])


@pytest.mark.parametrize(
    ("network", "name"),
    [
        (chain(L.Tanh(3), L.Bidirectional(L.GRU(3, 2))), "layer2"),
        (chain(L.LSTM(3, 2, reverse=True)), "layer1"),
        (chain(L.GRU(3, 2), L.Pool(), L.Tanh()), "layer2"),
        (
            chain(nj.BlockArray([chain(L.Tanh(1), L.GRU(1, 1, reverse=True))])),
            "layer1/block1/layer2",
        ),
        (networks.attention(), "attend"),
        (
            nj.Network(
                {"s": L.Sum(2)}, [("<input>", "s[1]"), ("s", "s[2]", -1), ("s", "<output>")]
            ),
            "s",
        ),
    ],
)
def test_a_layer_that_needs_the_whole_sequence_is_refused_by_name(network, name):
    with pytest.raises(UsageError, match=f"Layer '{name}' .* cannot stream"):
        nj.Model(network, random_params(network)).stream()


def test_the_ports_before_such_a_layer_stream():
    network = chain(L.Affine(3, 2), L.Pool())
    model, x = nj.Model(network, random_params(network)), normal(0, 1, 3)
    assert_close(model.stream(outputs=["layer1"])(x), model.predict([x], outputs=["layer1"])[0])


@pytest.mark.slow
@pytest.mark.parametrize("road", ["native", "xla"])
def test_no_new_length_compiles_and_memory_is_flat(caplog, monkeypatch, road):
    model = model_of("splices")
    stream, (x,) = on_road(model, road), sequence(model, 0, 700)
    assert_close(in_pieces(stream, [x], [1, 4, 16, 64, 256, 359]), (model.predict([x])[0],))
    monkeypatch.setattr(machine, "object_code", None)
    tracemalloc.start()
    with jax.log_compiles():
        for size in range(700):
            stream(x[:size])
            if size == 100:
                early, arrays = tracemalloc.get_traced_memory()[0], len(jax.live_arrays())
        on_road(nj.Model(model.network, random_params(model.network, 1)), road)(x)
    grown = tracemalloc.get_traced_memory()[0] - early
    tracemalloc.stop()
    assert "Compiling" not in caplog.text
    assert grown < 300_000 and len(jax.live_arrays()) < arrays + 20
    assert stream.state["state.seen"] < 20  # the count of frames cannot overflow


@pytest.mark.parametrize("name", QUICK)
def test_streams_run_in_threads(name):
    model = model_of(name)

    def work(seed):
        return in_pieces(on_road(model, "native"), sequence(model, seed, 200), [1] * 200)

    expected = list(map(work, range(4)))
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(work, range(4))), expected, 0)
