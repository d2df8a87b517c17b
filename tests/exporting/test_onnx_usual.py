"""The branch of a streaming ONNX file for its usual call, against the general one."""

import numpy as np
import pytest

import nerv_jax as nj
from tests.exporting.runtimes import as_arrays
from tests.serve.networks import STREAMING, model_of, sequence
from tests.support import L, chain, random_params

onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")


class Branches:
    """A streaming file that tells which branch it takes, and its twin with only the general one."""

    def __init__(self, model, folder, batch):
        nj.export(folder / "model.onnx", model, streaming=True)
        proto, self.state = onnx.load(folder / "model.onnx"), model.stream(batch).state
        (self.choice,) = (node for node in proto.graph.node if node.op_type == "If")
        proto.graph.output.add(name=self.choice.input[0])
        self._sessions = [runtime.InferenceSession(proto.SerializeToString())]
        proto.graph.initializer.append(onnx.numpy_helper.from_array(np.array(False), "never"))
        self.choice.input[0] = "never"
        self._sessions.append(runtime.InferenceSession(proto.SerializeToString()))

    def is_usual(self, *arrays, final=False):
        """Makes a call, on which the two must agree."""
        names = [given.name for given in self._sessions[0].get_inputs()]
        feed = dict(zip(names, arrays, strict=False)) | self.state
        if "final" in names:
            feed["final"] = np.full(arrays[-1].shape, final)
        got, wanted = (session.run(None, feed) for session in self._sessions)
        for pair in zip(got, wanted, strict=True):
            np.testing.assert_allclose(*pair, atol=1e-5, rtol=1e-5, strict=True)
        named = dict(zip((own.name for own in self._sessions[0].get_outputs()), got, strict=True))
        self.state = {name: named[f"next_{name}"] for name in self.state}
        return bool(got[-1])


def made(*layers):
    network = chain(*layers)
    return nj.Model(network, random_params(network))


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.slow] * (n not in ("cells", "delays"))) for n in STREAMING],
)
def test_full_rows_under_way_take_the_short_branch(name, tmp_path):
    model = model_of(name)
    file = Branches(model, tmp_path, 2)

    def is_usual(*counts, final=False):
        rows = [sequence(model, 7 * row + sum(counts), n) for row, n in enumerate(counts)]
        return file.is_usual(*as_arrays(model, rows), final=final)

    for count in 1, 2, 1, 9:
        is_usual(count, count)
    turns = [(1, 1), (3, 3), (2, 1), (1, 1), (0, 0), (12, 12)]
    assert [is_usual(*counts) for counts in turns] == [True, True, False, True, False, True]
    assert is_usual(1, 1, final=True) == (not model.stream().look_ahead)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf, 3e38])
@pytest.mark.parametrize(
    "before",
    [[], [L.Splice(3, [-1])], [L.Lambda(lambda x: (x + 2) ** 0.5, 3, 3)]],
    ids=["input", "splice", "root"],
)
def test_what_is_not_finite_passes_as_in_the_general_branch(before, bad, tmp_path):
    file = Branches(made(*before, L.LSTM(3, 4), L.Tanh(), L.GRU(4, 4), L.RNN(4, 2)), tmp_path, 2)
    taken = []
    for first in 1, 1, 1, bad, 1, 1:
        taken.append(file.is_usual(np.float32([[[first] * 3, [1] * 3]]), np.int32([1, 1])))
    assert taken[2:] == [True, False, True, True]


def test_a_nan_that_a_layer_makes_reaches_the_state(tmp_path):
    file = Branches(made(L.Lambda(lambda x: x**0.5, 1, 1), L.LSTM(1, 2), L.GRU(2, 2)), tmp_path, 2)
    assert file.is_usual(np.float32([[[-1], [1]]]), np.int32([1, 1]))
    assert np.isnan(file.state["state.layers.layer3"]).all(-1).tolist() == [True, False]


def test_bad_ids_and_spoilt_rows_take_the_general_branch(tmp_path):
    model = made(L.Embedding(6, 3), L.GRU(3, 2))
    for bad in -1, 6:
        file = Branches(model, tmp_path / str(bad), 2)
        taken = [file.is_usual(np.int32([[id, 0]]), np.int32([1, 1])) for id in (5, bad, 5)]
        assert taken == [True, False, False]


def test_the_short_branch_is_cells_and_products_and_shares_their_weights(tmp_path):
    model = made(L.Embedding(50, 32), L.LSTM(32, 64), L.GRU(64, 64), L.Affine(64, 50))
    file = Branches(model, tmp_path, 1)
    (usual,) = (branch.g for branch in file.choice.attribute if branch.name == "then_branch")
    work = [n.op_type for n in usual.node if n.op_type not in ("Identity", "Squeeze", "Unsqueeze")]
    assert sorted(work) == ["Add", "Clip", "GRU", "Gather", "LSTM", "MatMul"]
    weights = sum(np.asarray(value).nbytes for value in model.params.values())
    assert (tmp_path / "model.onnx").stat().st_size < 1.2 * weights
