import os
import sys

import numpy as np
import pytest

import nerv_jax as nj
from nerv_jax import errors, layers
from tests.support import assert_close, normal

h5py = pytest.importorskip("h5py")
pytestmark = pytest.mark.filterwarnings("error::nerv_jax.errors.NervWarning")
TOKENS = np.random.default_rng(0).integers(0, 7, (2, 5))


@pytest.fixture(scope="module")
def keras():
    os.environ.setdefault("KERAS_BACKEND", "jax")
    return pytest.importorskip("keras")


def built(keras, *stack, shape=(5, 3), functional=False):
    start = value = keras.Input(shape)
    for layer in stack if functional else ():
        value = layer(value)
    model = keras.Model(start, value) if functional else keras.Sequential([start, *stack])
    model.set_weights([normal(n, *w.shape) / 2 for n, w in enumerate(model.get_weights())])
    return model


def run(network, params, x):
    return np.asarray(network.apply(params, [x.swapaxes(0, 1)])[0][0]).swapaxes(0, 1)


@pytest.mark.slow
@pytest.mark.parametrize("functional", [False, True])
def test_outputs_are_those_of_keras_from_each_kind_of_file(keras, tmp_path, functional):
    them = keras.layers
    plain = {"return_sequences": True, "kernel_initializer": "zeros"}
    plain["recurrent_initializer"] = "zeros"
    model = built(
        keras,
        them.Embedding(7, 4),
        them.Bidirectional(them.LSTM(2, **plain)),
        them.GRU(4, **plain),
        them.GRU(4, dropout=0.1, **plain),
        them.Bidirectional(them.GRU(2, reset_after=False, **plain), name="both"),
        them.SimpleRNN(3, activation="relu", **plain),
        them.LayerNormalization(),
        them.TimeDistributed(them.Dense(5)),
        them.Dense(7),
        shape=(5,),
        functional=functional,
    )
    network = nj.sequential(
        embed=layers.Embedding(7, 4),
        low=layers.Bidirectional(layers.LSTM(4, 2)),
        first=layers.GRU(4, 4),
        second=layers.GRU(4, 4),
        high=layers.Bidirectional(layers.GRU(4, 2, reset_after=False)),
        rnn=layers.RNN(4, 3, "relu"),
        norm=layers.LayerNorm(3, 1e-3),
        hidden=layers.Affine(3, 5),
        out=layers.Affine(5, 7),
    )
    params, _ = nj.import_weights(network, model, strict=True)
    assert_close(run(network, params, TOKENS), np.asarray(model(TOKENS)))
    model.save(tmp_path / "m.h5")
    model.save(tmp_path / "folder", zipped=False)
    model.save_weights(tmp_path / "m.weights.h5")
    nj.convert(tmp_path / "m.h5", tmp_path / "m.safetensors")
    for name in ("m.h5", "folder", "m.weights.h5", "m.safetensors"):
        assert nj.import_weights(network, tmp_path / name, strict=True)[0] == params


@pytest.mark.slow
def test_what_the_config_says_is_heeded(keras):
    them, x = keras.layers, normal(0, 2, 5, 3)
    options = {"use_bias": False, "reset_after": False, "go_backwards": True}
    model = built(keras, them.GRU(2, return_sequences=True, **options))
    network = nj.sequential(gru=layers.GRU(3, 2, reset_after=False, reverse=True))
    ours = run(network, nj.import_weights(network, model)[0], x)
    assert_close(ours[:, ::-1], np.asarray(model(x)))
    with pytest.raises(errors.ParamError, match=r"GRU\(3, 2, reset_after=False, reverse=True\)"):
        nj.import_weights(nj.sequential(gru=layers.GRU(3, 2, reverse=True)), model, strict=True)
    model = built(keras, them.LSTM(2, recurrent_activation="hard_sigmoid"))
    with pytest.raises(errors.ParamError, match="hard_sigmoid"):
        nj.import_weights(nj.sequential(lstm=layers.LSTM(3, 2)), model)


@pytest.mark.slow
def test_a_subclassed_model_with_a_cell(keras):
    class Tagger(keras.Model):
        def __init__(self):
            super().__init__()
            self.words = keras.layers.Embedding(7, 3)
            self.rnn = keras.layers.RNN(keras.layers.LSTMCell(2), return_sequences=True)
            self.head = keras.layers.Dense(4, name="tags")

        def call(self, tokens):
            return self.head(self.rnn(self.words(tokens)))

    model = Tagger()
    expected = np.asarray(model(TOKENS))
    network = nj.sequential(a=layers.Embedding(7, 3), b=layers.LSTM(3, 2), c=layers.Affine(2, 4))
    assert_close(run(network, nj.import_weights(network, model, strict=True)[0], TOKENS), expected)


def keras2_file(path):
    with h5py.File(path, "w") as file:
        file.attrs["layer_names"] = np.array([b"gru_7", b"gru_2"])
        for layer, shift in (("gru_7", 0), ("gru_2", 10)):
            cell = file.create_group(f"{layer}/{layer}/gru_cell_1")
            cell["kernel:0"] = cell["recurrent_kernel:0"] = np.array([[1, 2, 3]], "f") + shift
            cell["bias:0"] = np.array([[1, 2, 3], [10, 20, 30]], "f")
    return path


def test_the_layout_of_keras_2_in_the_order_of_its_layers(tmp_path):
    network = nj.sequential(a=layers.GRU(1, 1), b=layers.GRU(1, 1))
    params, _ = nj.import_weights(network, keras2_file(tmp_path / "w.hdf5"), strict=True)
    assert params["a.input_weight"].tolist() == [[2, 1, 3]]
    assert params["b.recurrent_weight"].tolist() == [[12, 11, 13]]
    assert (params["a.bias"].tolist(), params["a.candidate_bias"].tolist()) == ([22, 11, 3], [30])


def test_bad_files_and_a_missing_h5py_are_explained(tmp_path, monkeypatch):
    path = keras2_file(tmp_path / "w.h5")
    (tmp_path / "cut.h5").write_bytes(path.read_bytes()[:-100])
    with h5py.File(tmp_path / "huge.h5", "w") as file:
        file.create_dataset("w", (2**20, 2**20), "f4", chunks=(1, 8))
    for name in ("cut.h5", "huge.h5"):
        with pytest.raises(errors.FormatError, match=f"{name} is damaged"):
            nj.load_params(tmp_path / name)
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(errors.FormatError, match=r"nerv-jax\[keras\]"):
        nj.load_params(path)


def old_file(path, arrays, version="2.1.5"):
    with h5py.File(path, "w") as file:
        file.attrs.update(layer_names=[b"rnn"], keras_version=version)
        file.create_group("rnn").attrs["weight_names"] = [f"rnn/{x}:0".encode() for x in arrays]
        for name, value in arrays.items():
            file[f"rnn/rnn/{name}:0"] = value
    return path


@pytest.mark.parametrize(("kind", "order"), [("LSTM", [0, 1, 2, 3]), ("GRU", [1, 0, 2])])
def test_cudnn_layers_give_the_outputs_of_pytorch_which_has_their_layout(tmp_path, kind, order):
    torch = pytest.importorskip("torch")
    cell, x = getattr(torch.nn, kind)(3, 2, batch_first=True), normal(0, 2, 5, 3)
    w, u, b, c = (p.detach().numpy().reshape(len(order), 2, -1)[order] for p in cell.parameters())
    arrays = {
        "kernel": np.hstack([gate.reshape(3, 2) for gate in w]),
        "recurrent_kernel": np.hstack(list(u)),
        "bias": np.concatenate([b.ravel(), c.ravel()]),
    }
    network = nj.sequential(rnn=getattr(layers, kind)(3, 2))
    params, _ = nj.import_weights(network, old_file(tmp_path / "w.h5", arrays))
    assert_close(run(network, params, x), cell(torch.tensor(x))[0].detach().numpy())


def test_bare_gates_are_hard_sigmoids_before_keras_2_3(tmp_path):
    arrays = {"kernel": normal(0, 3, 8), "recurrent_kernel": normal(1, 2, 8), "bias": normal(2, 8)}
    network, path = nj.sequential(rnn=layers.LSTM(3, 2)), tmp_path / "w.h5"
    for version in ("2.0.8", "2.1.6-tf", "2.2.5"):
        with pytest.raises(errors.ParamError, match="hard_sigmoid"):
            nj.import_weights(network, old_file(path, arrays, version))
    for version in ("2.2.4-tf", "2.3.0", "2.15.0"):
        params, _ = nj.import_weights(network, old_file(path, arrays, version))
        np.testing.assert_array_equal(params["rnn.bias"], arrays["bias"])


def test_stacked_cells_of_keras_2_in_their_order(tmp_path):
    cells = {"lstm_cell_9": 1, "lstm_cell_10": 2}
    arrays = {
        f"stacked_rnn_cells/{cell}/{name}": np.full(shape, value, "f")
        for cell, value in cells.items()
        for name, shape in {"kernel": (1, 4), "recurrent_kernel": (1, 4), "bias": 4}.items()
    }
    network = nj.sequential(a=layers.LSTM(1, 1), b=layers.LSTM(1, 1))
    params, _ = nj.import_weights(network, old_file(tmp_path / "w.h5", arrays, "2.15.0"))
    assert (params["a.bias"][0], params["b.bias"][0]) == (1, 2)


@pytest.mark.slow
def test_stacked_cells_and_shards(keras, tmp_path):
    them, x = keras.layers, normal(0, 2, 5, 3)
    cells = [them.LSTMCell(3), them.GRUCell(3), them.LSTMCell(3)]
    model = built(keras, them.RNN(cells, return_sequences=True))
    network = nj.sequential(a=layers.LSTM(3, 3), b=layers.GRU(3, 3), c=layers.LSTM(3, 3))
    params, _ = nj.import_weights(network, model)
    assert_close(run(network, params, x), np.asarray(model(x)))
    model.save(tmp_path / "m.h5")
    (tmp_path / "shards").mkdir()
    model.save_weights(tmp_path / "shards/m.weights.json", max_shard_size=2e-7)
    assert len(list(tmp_path.glob("shards/*.h5"))) > 3
    for name in ("m.h5", "shards", "shards/m.weights.json"):
        assert nj.import_weights(network, tmp_path / name)[0] == params
