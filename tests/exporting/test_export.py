import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nerv_jax as nj
from nerv_jax.errors import TargetExistsError, UsageError
from tests.exporting.runtimes import as_arrays, opened
from tests.serve import networks
from tests.serve.networks import STREAMING, WHOLE, as_tuple, sequence
from tests.support import L, assert_close, chain, random_params

model_of = functools.cache(networks.model_of)
# What differs for `.jax` is only the last step, so fewer families take it.
FOR_JAX = ("cells", "language", "blocks", "cycle", "both ways", "pools", "attention")


def cases(names):
    pairs = [(name, ".onnx") for name in names] + [(n, ".jax") for n in names if n in FOR_JAX]
    return [pytest.param(*pair, marks=[pytest.mark.slow] * (pair[0] != "cells")) for pair in pairs]


@functools.cache
def examples(name):
    model = model_of(name)
    sequences = [sequence(model, seed, length) for seed, length in enumerate([6, 0, 1, 4])]
    return sequences, list(map(as_tuple, model.predict(*zip(*sequences, strict=True))))


@pytest.mark.parametrize(("name", "suffix"), cases(STREAMING | WHOLE))
def test_a_file_gives_our_outputs_at_any_length_and_batch(name, suffix, tmp_path):
    run = opened(tmp_path / f"model{suffix}", model_of(name))
    sequences, expected = examples(name)
    for rows, steps in ([0, 1, 2, 3], 9), ([2], 0), ([1], 0), ([3, 0], 0):
        results = run(*as_arrays(model_of(name), [sequences[row] for row in rows], steps))
        for slot, row in enumerate(rows):
            for got, wanted in zip(results, expected[row], strict=True):
                if got.ndim == 3:
                    wanted = np.pad(wanted, [(0, len(got) - len(wanted)), (0, 0)])
                assert_close(got[..., slot, :], wanted)


@pytest.mark.parametrize(("name", "suffix"), cases(STREAMING))
def test_a_streaming_file_gives_them_in_pieces(name, suffix, tmp_path):
    model, (sequences, expected) = model_of(name), examples(name)
    run = opened(tmp_path / f"model{suffix}", model, streaming=True)
    stream = model.stream(4)
    state, taken, pieces = stream.state, np.zeros(4, int), []
    for turn, counts in enumerate([[2, 0, 1, 0], [0, 0, 0, 3], [1, 0, 0, 0], [3, 0, 0, 1]]):
        cut = zip(sequences, taken, counts, strict=True)
        arrays = as_arrays(model, [[s[0][n : n + k], *s[1:]] for s, n, k in cut], 4)
        final = {"final": np.array([turn == 3, False, turn == 1, turn == 3])}
        if stream.look_ahead:
            *outputs, state, ready = run(*arrays, state=state, **final)
        else:
            (*outputs, state), ready = run(*arrays, state=state), counts
        pieces.append([[y[: ready[row], row] for y in outputs] for row in range(4)])
        taken += counts
    joined = jax.tree.map(lambda *parts: np.concatenate(parts), *pieces)
    assert_close(list(map(tuple, joined)), expected)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n != "linear")) for n in STREAMING | WHOLE]
)
def test_onnx_takes_arrays_without_frames(name, tmp_path):
    model = model_of(name)
    first, *rest = as_arrays(model, [sequence(model, 0, 0)] * 2)
    for streaming in [False, True][: 1 + (name in STREAMING)]:
        run, more = opened(tmp_path / f"{streaming}.onnx", model, streaming=streaming), {}
        if streaming:
            stream = model.stream(2)
            stream(*as_arrays(model, [sequence(model, 0, 3)] * 2)[:-1])
            more = {"state": stream.state} | (
                {"final": np.ones(2, bool)} if stream.look_ahead else {}
            )
        padded = run(first, *rest, **more)
        expected = [y[:-1] if np.ndim(y) == 3 else y for y in padded]
        assert_close(run(first[:0], *rest, **more), expected)


def test_lengths_are_clipped_to_an_array_without_frames(tmp_path):
    model = model_of("own cell")
    run, state = opened(tmp_path / "model.onnx", model, streaming=True), model.stream().state
    y, after = run(np.zeros((0, 1, 3), np.float32), np.int32([2]), state=state)
    assert y.shape == (0, 1, 4)
    assert_close(after, state)


def blind_to_nan(*last):
    """Its comparison loses the NaN that the embedding gives for a bad id."""
    network = chain(L.Embedding(6, 3), L.Lambda(lambda x: (x > 0) * 1.0), *last)
    return nj.Model(network, random_params(network))


@pytest.mark.parametrize("suffix", [".onnx", ".jax"])
def test_an_id_out_of_range_turns_its_own_row_to_nan(suffix, tmp_path):
    model = blind_to_nan(L.GRU(3, 2), L.Pool("last"))
    ids = np.int32([[1, 1, 1, 1, 1], [-1, 6, 2**31 - 1, 5, 9]])  # the last one is padding
    (y,) = opened(tmp_path / f"model{suffix}", model)(ids, np.int32([2, 2, 2, 2, 1]))
    assert np.isnan(y[:3]).all()
    assert_close(y[3:], np.stack([model(ids[:, 3]), model(ids[:1, 4])]))


@pytest.mark.parametrize("suffix", [".onnx", ".jax"])
def test_a_streamed_row_stays_nan_until_its_sequence_ends(suffix, tmp_path):
    model = blind_to_nan(L.Splice(3, [-1, 1]))
    run, state = opened(tmp_path / f"model{suffix}", model, streaming=True), model.stream(2).state
    seen = []
    for first, final in (6, False), (1, False), (1, True), (1, True):
        ids, ends = np.int32([[first, 1]]), np.full(2, final)
        y, state, ready = run(ids, np.int32([1, 1]), state=state, final=ends)
        assert ready[0] == ready[1]
        seen.append([np.isnan(y[:, 0]).all(), np.isnan(y[:, 1]).any()])
    assert seen == [[True, False]] * 3 + [[False, False]]
    assert_close(y[0, 0], model(np.int32([1]))[0])


def test_whole_numbers_mark_a_bad_id_with_their_lowest(tmp_path):
    model = blind_to_nan(L.Lambda(lambda x: x.astype(np.int32)))
    (y,) = opened(tmp_path / "model.jax", model)(np.int32([[6, 5]]), np.int32([1, 1]))
    assert y[0].tolist() == [[-(2**31)] * 3, model(np.int32([5]))[0].tolist()]
    with pytest.raises(UsageError, match="gives bool, which has no value that could mark an id"):
        nj.export(tmp_path / "bool.jax", blind_to_nan(L.Lambda(lambda x: x > 0)))


@pytest.mark.parametrize(
    "cell",
    [L.LSTM(8, 2), L.GRU(8, 2), L.RNN(8, 2, "relu"), L.Bidirectional(L.GRU(8, 2))],
    ids=lambda cell: type(cell).__name__,
)
def test_the_operators_of_cells_pass_nan_on(cell, tmp_path):
    network = chain(cell)
    model, x = nj.Model(network, random_params(network)), np.ones((3, 3, 8), np.float32)
    x[1, 0, 0], x[1, 1] = np.nan, -np.inf
    (expected,), _ = network.apply(model.params, [x], tuning=nj.Tuning(reference=True))
    (y,) = opened(tmp_path / "model.onnx", model)(x, np.int32([3, 3, 3]))
    np.testing.assert_allclose(y, expected, atol=1e-5)
    if not isinstance(cell, L.Bidirectional):
        run, state = opened(tmp_path / "s.onnx", model, streaming=True), model.stream(3).state
        for t in range(3):
            y, state = run(x[t : t + 1], np.int32([1, 1, 1]), state=state)
            np.testing.assert_allclose(y[0], expected[t], atol=1e-5)


def test_a_state_passes_between_a_stream_and_a_file(tmp_path):
    model = model_of("cells")
    run, stream = opened(tmp_path / "model.onnx", model, streaming=True), model.stream()
    (x,) = sequence(model, 0, 2)
    stream(x[:1])
    y, state = run(x[1:, None], np.ones(1, np.int32), state=stream.state)
    assert_close((y[:, 0], state), (stream(x[1:]), stream.state))


def test_built_in_cells_become_operators_and_names_are_as_promised(tmp_path):
    onnx = pytest.importorskip("onnx")
    inner = nj.BlockArray([chain(L.GRU(2, 2)), L.RNN(2, 2, "relu")])
    network = chain(L.Embedding(5, 3), L.Bidirectional(L.LSTM(3, 2)), inner)
    nj.export(tmp_path / "model.ONNX", nj.Model(network, random_params(network)))
    graph = onnx.load(tmp_path / "model.ONNX", format="protobuf").graph
    operators = [node.op_type for node in graph.node]
    assert [operators.count(name) for name in ("LSTM", "GRU", "RNN", "Scan")] == [1, 1, 1, 0]
    assert list(map(onnx.helper.printable_value_info, [*graph.input, *graph.output])) == [
        "%input1[INT32, timexbatch]",
        "%lengths[INT32, batch]",
        "%output1[FLOAT, timexbatchx4]",
    ]


def convolved_counts(x):
    counts = x.astype(np.int32).reshape(-1, 1, 2)
    return jax.lax.conv(counts, np.ones((1, 1, 1), np.int32), [1], "VALID").reshape(x.shape)


def noisy(x):
    return x + jax.random.normal(jax.random.key(0), [2])


@pytest.mark.parametrize(
    ("layer", "name", "options", "message"),
    [
        (L.Lambda(jax.lax.lgamma), "m.onnx", {}, "Layer 'layer2' uses the operation 'lgamma'"),
        (
            chain(L.Recurrent(lambda _, h, x: (jax.lax.digamma(h + x),) * 2, 2, 2)),
            "m.onnx",
            {},
            "Layer 'layer2/layer1' uses the operation 'digamma'",
        ),
        (L.Lambda(convolved_counts), "m.onnx", {}, "'layer2' .* 'conv_general_dilated' on int32"),
        (L.Lambda(lambda x: jnp.arcsin(x + 1j).real), "m.onnx", {}, "'layer2' .* on complex64"),
        (L.Lambda(jnp.fft.fft), "m.onnx", {}, "output1 is complex"),
        (L.Lambda(noisy), "m.onnx", {}, "Layer 'layer2' uses the operation 'random_seed'"),
        (L.Lambda(lambda x: x / len(x)), "m.jax", {}, "Layer 'layer2' fails when time and batch"),
        (L.Pool(), "m.onnx", {"streaming": True}, "Layer 'layer2' .* cannot stream"),
        (L.Tanh(), "m.pt", {}, r"End its name in \.onnx, \.jax, \.c or \.wasm"),
        (L.Tanh(), "m.jax", {"streaming": ["layer1"]}, "streaming must be True or False"),
        (L.Tanh(), "m.jax", {"outputs": []}, "no output"),
    ],
)
def test_a_refusal_names_the_cause_and_leaves_no_file(layer, name, options, message, tmp_path):
    pytest.importorskip("onnx")
    network = chain(L.Affine(2, 2), layer)
    with pytest.raises(UsageError, match=message):
        nj.export(tmp_path / "new" / name, nj.Model(network, random_params(network)), **options)
    assert not list(tmp_path.iterdir())


def test_the_command_exports_and_replaces_only_when_asked(cli, tmp_path):
    model, out = model_of("cells"), tmp_path / "model.jax"
    nj.save_model(tmp_path / "model", model)
    out.write_text("mine")
    with pytest.raises(TargetExistsError):
        nj.export(out, model)
    assert cli("export", tmp_path / "model", out).status == 2
    assert out.read_text() == "mine"
    options = "--streaming", "--overwrite", "--output", "layer1", "--output", "layer2"
    assert cli("export", tmp_path / "model", out, *options).status == 0
    shapes = [kind.shape[-1] for kind in jax.export.deserialize(out.read_bytes()).out_avals]
    assert shapes[:5] == [5, 4, 5, 5, 4]  # two outputs, and then the state
