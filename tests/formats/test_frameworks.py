import jax
import numpy as np
import pytest
from flax import linen, nnx

import nerv_jax as nj
from nerv_jax import errors, layers
from tests.support import assert_close, normal, random_params

pytestmark = pytest.mark.filterwarnings("error::nerv_jax.errors.NervWarning")
TOKENS = np.random.default_rng(0).integers(0, 7, (5, 2))


def chain(**named):
    names = ["<input>", *named, "<output>"]
    return nj.Network(named, list(zip(names, names[1:], strict=False)))  # noqa: RUF007


def run(network, params, x=TOKENS):
    return np.asarray(network.apply(params, [x])[0][0])


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    return torch


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("kind", "both_ways", "projection"),
    [("LSTM", False, 0), ("LSTM", True, 2), ("GRU", True, 0)],
)
def test_pytorch_in_and_out(torch, tmp_path, kind, both_ways, projection):
    from safetensors.torch import load_file

    width = (projection or 4) * (1 + both_ways)
    options = {"proj_size": projection} if projection else {}
    model = torch.nn.ModuleDict(
        {
            "encoder": torch.nn.Embedding(7, 4),
            "rnn": getattr(torch.nn, kind)(4, 4, 3, bidirectional=both_ways, **options),
            "decoder": torch.nn.Linear(width, 7),
        }
    )

    def theirs():
        return model.decoder(model.rnn(model.encoder(torch.tensor(TOKENS)))[0]).detach().numpy()

    def cell(dim_in):
        layer = getattr(layers, kind)(dim_in, 4, **({"projection": projection} if options else {}))
        return layers.Bidirectional(layer) if both_ways else layer

    cells = {"low": cell(4), "middle": cell(width), "high": cell(width)}
    network = chain(embed=layers.Embedding(7, 4), **cells, out=layers.Affine(width, 7))
    params, report = nj.import_weights(network, model)
    assert (report.missing, report.unused, report.matched["out"]) == ((), (), "decoder")
    assert_close(run(network, params), theirs())
    torch.save(model.state_dict(), tmp_path / "x.pt")
    assert nj.import_weights(network, tmp_path / "x.pt")[0] == params

    params = random_params(network)
    names = {"embed": "encoder", "out": "decoder"} | dict.fromkeys(cells, "rnn")
    exported = nj.export_weights(network, params, tmp_path / "x.safetensors", names=names)
    model.load_state_dict(load_file(tmp_path / "x.safetensors"))
    assert_close(run(network, params), theirs())
    assert nj.diff(nj.export_weights(network, params, like=model), exported).equal


def test_a_pytorch_cell_without_biases_in_bfloat16(torch):
    cell, network = torch.nn.GRUCell(3, 4, bias=False).bfloat16(), chain(gru=layers.GRU(3, 4))
    params, x = nj.import_weights(network, cell)[0], normal(0, 1, 2, 3)
    assert_close(run(network, params, x)[0], cell.float()(torch.tensor(x[0])).detach().numpy())
    with pytest.raises(errors.ParamError, match="has no 'bias_ih'"):
        nj.export_weights(network, random_params(network), like=cell)


def shaken(tree):
    """Flax starts biases at zero, where a mistake would not show."""
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, [normal(n, *x.shape) / 2 for n, x in enumerate(leaves)])


def stacked_network(kind):
    cell = getattr(layers, kind)
    return chain(
        embed=layers.Embedding(7, 4),
        both=layers.Bidirectional(cell(4, 2)),
        top=cell(4, 2),
        out=layers.Affine(2, 7),
    )


@pytest.mark.parametrize(
    ("cell", "kind"), [(linen.OptimizedLSTMCell, "LSTM"), (linen.GRUCell, "GRU")]
)
def test_linen_in_and_out(cell, kind):
    class Model(linen.Module):
        @linen.compact
        def __call__(self, tokens):
            x = linen.Embed(7, 4)(tokens)
            x = linen.Bidirectional(linen.RNN(cell(2)), linen.RNN(cell(2)))(x)
            return linen.Dense(7)(linen.RNN(cell(2))(x))

    theirs = jax.jit(lambda variables: Model().apply(variables, TOKENS.T).swapaxes(0, 1))
    variables = shaken(jax.eval_shape(Model().init, jax.random.key(0), TOKENS.T))
    network = stacked_network(kind)
    assert_close(run(network, nj.import_weights(network, variables)[0]), theirs(variables))
    params = random_params(network)
    assert_close(run(network, params), theirs(nj.export_weights(network, params, like=variables)))


@pytest.mark.parametrize(
    ("cell", "kind"),
    [(nnx.LSTMCell, "LSTM"), (nnx.OptimizedLSTMCell, "LSTM"), (nnx.GRUCell, "GRU")],
)
def test_nnx_in_and_out(cell, kind):
    class Model(nnx.Module):
        def __init__(self, rngs):
            def rnn():
                plain = linen.initializers.zeros
                return nnx.RNN(
                    cell(4, 2, kernel_init=plain, recurrent_kernel_init=plain, rngs=rngs)
                )

            self.table, self.both = nnx.Embed(7, 4, rngs=rngs), nnx.Bidirectional(rnn(), rnn())
            self.top, self.head = rnn(), nnx.Linear(2, 7, rngs=rngs)

    theirs = nnx.jit(lambda m: m.head(m.top(m.both(m.table(TOKENS.T)))).swapaxes(0, 1))
    model, network = Model(nnx.Rngs(0)), stacked_network(kind)
    nnx.update(model, shaken(nnx.state(model, nnx.Param)))
    assert_close(run(network, nj.import_weights(network, model)[0]), theirs(model))
    params = random_params(network)
    if kind == "GRU" and not getattr(model.top.cell.dense_h, "use_bias", True):
        with pytest.raises(errors.ParamError, match="dense_h/bias"):
            nj.export_weights(network, params, like=model)
        params = params.map(lambda id, value: value * (not id.endswith("candidate_bias")))
    nnx.update(model, nj.export_weights(network, params, like=model))
    assert_close(run(network, params), theirs(model))


def linear(name, seed, rows=2):
    return {f"{name}.weight": normal(seed, rows, 2), f"{name}.bias": normal(seed, rows)}


TWO_ALIKE = chain(fc1=layers.Affine(2, 2), fc2=layers.Affine(2, 2))


@pytest.mark.parametrize(
    ("theirs", "names", "matched"),
    [
        (("fc2", "fc1"), None, ["fc1", "fc2"]),
        (("net.10", "net.9"), None, ["net.9", "net.10"]),
        (("module.head", "module.fc1"), None, ["module.fc1", "module.head"]),
        (("key", "query"), {"fc1": "query"}, ["query", "key"]),
    ],
)
def test_modules_of_one_shape_are_told_apart_by_name_or_number(theirs, names, matched):
    source = linear(theirs[0], 0) | linear(theirs[1], 1)
    params, report = nj.import_weights(TWO_ALIKE, source, names)
    assert list(report.matched.values()) == matched
    np.testing.assert_array_equal(params["fc2.weight"], source[f"{matched[1]}.weight"].T)


@pytest.mark.parametrize("theirs", [("key", "query"), ("fc0", "fc1")])
def test_what_is_ambiguous_is_not_guessed(theirs):
    with pytest.raises(errors.ParamError, match=r"Cannot tell.*names="):
        nj.import_weights(TWO_ALIKE, linear(theirs[0], 0) | linear(theirs[1], 1))


@pytest.mark.parametrize("asked", [{"exclude": ["fc2", "norm.*"]}, {"strict": False}])
def test_what_is_left_over_is_refused_unless_it_is_asked_for(asked):
    source = linear("fc1", 0) | linear("fc2", 1, rows=5) | {"norm.weight": normal(0, 2)}
    with pytest.raises(errors.ParamError, match=r"our 'fc2\.bias'.*exclude=\['fc2', 'norm'\]"):
        nj.import_weights(TWO_ALIKE, source)
    with pytest.raises(errors.ParamError, match=r"leave their 'norm\.weight' unm"):
        nj.import_weights(TWO_ALIKE, source, exclude="fc2")
    with pytest.raises(KeyError, match="names no layer"):
        nj.import_weights(TWO_ALIKE, source, exclude="fc3")
    params, report = nj.import_weights(TWO_ALIKE, source, **asked)
    np.testing.assert_array_equal(params["fc1.weight"], source["fc1.weight"].T)
    assert (list(params), report.missing) == (
        ["fc1.bias", "fc1.weight"],
        ("fc2.bias", "fc2.weight"),
    )
    assert report.unused == ("fc2.bias", "fc2.weight", "norm.weight")
    with pytest.raises(errors.ParamError, match=r"\(2, 2\).*\(2, 5\)"):
        nj.import_weights(TWO_ALIKE, source, {"fc2": "fc2"})
    for names in ({"fc3": "fc2"}, {"fc2": "fc3"}):
        with pytest.raises(KeyError, match="Did you mean"):
            nj.import_weights(TWO_ALIKE, source, names)


def test_a_tied_table_must_be_tied_there_too():
    out = layers.Affine(2, 7, transposed=True, ids={"weight": "embed.weight"})
    network = chain(embed=layers.Embedding(7, 2), out=out)
    params = random_params(network)
    source = nj.export_weights(network, params)
    assert nj.import_weights(network, source)[0] == params
    with pytest.raises(errors.ParamError, match="Untie"):
        nj.import_weights(network, source | {"out.weight": normal(9, 7, 2)})


def test_a_network_inside_a_network_is_reached():
    network = chain(block=TWO_ALIKE)
    params = random_params(network)
    assert nj.import_weights(network, nj.export_weights(network, params))[0] == params


@pytest.mark.parametrize("activation", ["tanh", "relu"])
def test_pytorch_rnn_and_layer_norm_in_and_out(torch, activation):
    rnn = torch.nn.RNN(3, 2, nonlinearity=activation, bidirectional=True)
    model, x = torch.nn.ModuleList([rnn, torch.nn.LayerNorm(4)]), normal(0, 5, 2, 3)
    both = layers.Bidirectional(layers.RNN(3, 2, activation))
    network = chain(rnn=both, norm=layers.LayerNorm(4))
    params = random_params(network)
    exported = nj.export_weights(network, params, like=model)
    model.load_state_dict({id: torch.tensor(value) for id, value in exported.items()})
    assert_close(run(network, params, x), model[1](rnn(torch.tensor(x))[0]).detach().numpy())
    assert nj.import_weights(network, model, strict=True)[0] == params


@pytest.mark.parametrize("kind", ["RNN", "LSTM", "GRU"])
def test_pytorch_cell_classes(torch, kind):
    cell, x = getattr(torch.nn, f"{kind}Cell")(3, 4), normal(0, 2, 1, 3)
    network = chain(cell=getattr(layers, kind)(3, 4))
    last = cell(torch.tensor(x[1]), cell(torch.tensor(x[0])))
    expected = (last[0] if kind == "LSTM" else last).detach().numpy()
    assert_close(run(network, nj.import_weights(network, cell)[0], x)[1], expected)


def test_settings_that_differ_are_noticed(torch):
    with pytest.raises(errors.ParamError, match="activation='relu'"):
        nj.import_weights(chain(rnn=layers.RNN(3, 2)), torch.nn.RNN(3, 2, nonlinearity="relu"))
    norm = chain(norm=layers.LayerNorm(4))
    with pytest.raises(errors.ParamError, match=r"epsilon=0\.1"):
        nj.import_weights(norm, torch.nn.LayerNorm(4, eps=0.1))
    others = torch.nn.BatchNorm1d(4).state_dict(), torch.nn.GroupNorm(2, 4), torch.nn.RMSNorm(4)
    for other in others:
        with pytest.raises(errors.ParamError, match="No weight at all"):
            nj.import_weights(norm, other, strict=True)


def test_a_nested_checkpoint_is_matched_by_the_names_inside_it(torch):
    model = torch.nn.ModuleDict({name: torch.nn.Linear(2, 2) for name in ("query", "key")})
    checkpoint = {"epoch": 3, "model": model.state_dict(), "adam": [{"step": torch.ones(())}]}
    network = chain(key=layers.Affine(2, 2), query=layers.Affine(2, 2))
    params, report = nj.import_weights(network, checkpoint)
    assert (params, report.unused) == (nj.import_weights(network, model)[0], ("adam/0/step",))
    with pytest.raises(errors.ParamError, match="their 'front/bias', 'front/weight'"):
        nj.import_weights(network, checkpoint | {"front": torch.nn.Conv1d(2, 2, 3).state_dict()})


@pytest.mark.parametrize("raw", ["rnn.module.weight_hh_l0_raw", "rnn.weight_hh_l0_raw"])
@pytest.mark.parametrize("has_copy", [True, False])
def test_a_weight_dropped_matrix_is_the_trained_one(raw, has_copy):
    network = chain(rnn=layers.LSTM(3, 2))
    params = random_params(network)
    state = nj.export_weights(network, params, names={"rnn": "rnn.module"})
    state[raw] = state.pop("rnn.module.weight_hh_l0")
    state |= {"rnn.module.weight_hh_l0": 0 * state[raw]} if has_copy else {}
    assert nj.import_weights(network, state, strict=True)[0] == params
    doubled = nj.export_weights(network, params.map(lambda _, x: 2 * x), like=state)
    np.testing.assert_array_equal(doubled[raw], 2 * state[raw])


def test_an_import_of_nothing_or_with_any_gap_is_refused():
    with pytest.raises(errors.ParamError, match=r"No weight at all.*'x' is Affine\(2, 5\)"):
        nj.import_weights(TWO_ALIKE, linear("x", 0, rows=5), strict=False)
    both = linear("fc1", 0) | linear("fc2", 1)
    nested = {f"fc{n}": {"kernel": normal(n, 2, 2), "bias": normal(n, 2)} for n in (1, 2)}
    convolution = {"conv": {"kernel": normal(0, 3, 2, 2)}}
    for source in (linear("fc1", 0), both | {"gain": normal(0, 2)}, nested | convolution):
        with pytest.raises(errors.ParamError, match="unmatched"):
            nj.import_weights(TWO_ALIKE, source)


def test_a_sparse_tensor_is_not_passed_over(torch, tmp_path):
    state = torch.nn.Linear(2, 2).state_dict() | {"mix": torch.eye(2).to_sparse()}
    torch.save(state, tmp_path / "x.pt")
    network = chain(fc=layers.Affine(2, 2))
    with pytest.raises(errors.ParamError, match="their 'mix'"):
        nj.import_weights(network, state)
    with pytest.warns(errors.NervWarning), pytest.raises(errors.ParamError, match="their 'mix'"):
        nj.import_weights(network, tmp_path / "x.pt")


@pytest.mark.parametrize("make", [lambda: layers.RNN(2, 2), lambda: layers.LayerNorm(2)])
def test_rnns_and_norms_are_not_guessed_either(make):
    network = chain(a=make(), b=make())
    params = random_params(network)
    source = nj.export_weights(network, params, names={"a": "low", "b": "high"})
    with pytest.raises(errors.ParamError, match="Cannot tell"):
        nj.import_weights(network, source, strict=False)
    assert nj.import_weights(network, source, {"a": "low"})[0] == params


@pytest.mark.parametrize(
    "layer",
    [
        layers.LSTM(2, 2, peepholes=True),
        layers.GRU(2, 2, reset_after=False),
        layers.RNN(2, 2, "sigmoid"),
        layers.Scale(2),
    ],
    ids=repr,
)
def test_an_export_leaves_out_only_what_is_named(tmp_path, layer):
    network = chain(odd=layer, fc=layers.Affine(2, 2))
    params = random_params(network)
    with pytest.raises(errors.ParamError, match=r"Cannot export 'odd\."):
        nj.export_weights(network, params, tmp_path / "x.npz")
    with pytest.raises(errors.ParamError, match=r"our 'odd\."):
        nj.export_weights(network, params, tmp_path / "x.npz", like=linear("fc", 0))
    assert not list(tmp_path.iterdir())
    for like in (None, linear("fc", 0)):
        exported = nj.export_weights(network, params, like=like, exclude="odd")
        assert sorted(exported) == ["fc.bias", "fc.weight"]
        np.testing.assert_array_equal(exported["fc.weight"], params["fc.weight"].T)


def test_an_export_is_checked_against_the_module(torch):
    network = chain(rnn=layers.RNN(3, 2, "relu"))
    with pytest.raises(errors.ParamError, match="activation='tanh'"):
        nj.export_weights(network, random_params(network), like=torch.nn.RNN(3, 2))
    model = torch.nn.Sequential(torch.nn.Embedding(7, 2), torch.nn.Linear(2, 7))
    model[1].weight = model[0].weight
    network = chain(embed=layers.Embedding(7, 2), out=layers.Affine(2, 7))
    with pytest.raises(errors.ParamError, match="one tensor"):
        nj.export_weights(network, random_params(network), like=model)


def test_bare_flax_weights_mean_flaxs_epsilon():
    norm, x = linen.LayerNorm(use_fast_variance=False), normal(0, 3, 2, 4) / 300
    variables = shaken(norm.init(jax.random.key(0), x))
    with pytest.raises(errors.ParamError, match="is 1e-06"):
        nj.import_weights(chain(norm=layers.LayerNorm(4)), variables)
    network = chain(norm=layers.LayerNorm(4, 1e-6))
    assert_close(
        run(network, nj.import_weights(network, variables)[0], x), norm.apply(variables, x)
    )
