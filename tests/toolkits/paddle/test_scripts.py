import copy
import math
import pickletools
import sys

import jax
import numpy as np
import pytest

import nerv_jax as nj
from nerv_jax.errors import ConfigError, NervWarning
from tests import conformance
from tests.support import random_params

HEADER = "from paddle.trainer_config_helpers import *\n"


@pytest.fixture
def run(tmp_path):
    def run(body, config_args=""):
        (tmp_path / "net.conf").write_text(HEADER + body)
        return nj.TrainerConfig.from_file(tmp_path / "net.conf", True, config_args)

    return run


@pytest.mark.parametrize("name", ["net.conf", "net.py", "net.toml", "net.txt"])
def test_a_script_never_runs_unless_allowed(tmp_path, name):
    (tmp_path / name).write_text(HEADER + f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    with pytest.raises(ConfigError, match="TOML" if "toml" in name else "allow_script=True"):
        nj.TrainerConfig.from_file(tmp_path / name)
    assert not (tmp_path / "ran").exists()


def test_names_defaults_and_the_order_of_inputs(run):
    config = run(
        """
settings(batch_size=8, learning_method=MomentumOptimizer(0.9), regularization=L2Regularization(.1))
label = data_layer("label", 2)
words = embedding_layer(data_layer("word", 9), get_config_arg("width", int, 2))
prob = fc_layer(last_seq(simple_lstm(words, 4)), 2, act=SoftmaxActivation())
outputs(classification_cost(prob, label))
""",
        "width=5",
    )
    model = config.model_config
    assert [layer.name for layer in model.layers][2:] == [
        *("__embedding_0__", "lstm_transform___lstm_0__", "__lstm_0__", "__last_seq_0__"),
        *("__fc_layer_0__", "__cost_0__"),
    ]
    assert model.input_layer_names == ("word", "label")
    table, bias = model.parameters["___embedding_0__.w0"], model.parameters["___lstm_0__.wbias"]
    assert (table.dims, table.initial_std) == ((9, 5), 1 / math.sqrt(9))
    assert (bias.size, bias.initial_std, bias.momentum, bias.decay_rate) == (28, 0, 0.9, 0.1)
    assert (config.opt_config.algorithm, config.opt_config.learning_rate) == ("sgd", 1e-3)


@pytest.mark.parametrize(
    ("code", "size"),
    [
        ("n = 7 / 2", 3),
        ("n = int(7.0 / 2 * 2)", 7),
        ("a = [9]\na[0] /= 2\nn = a[0]", 4),
        ("import numpy\na = numpy.array([9])\na /= 2\nn = a[0] * 2 / 3", 2),
        ("n = sum(xrange(4))", 6),
        ("n = (range(2) + map(int, '5'))[2]", 5),
        ("d = {'a': 4}\nn = d.values()[0] + sum(v for k, v in d.iteritems()) + d.has_key('a')", 9),
        ("n = int(round(2.5))", 3),
        ("import cPickle\nn = cPickle.loads(cPickle.dumps(11))", 11),
    ],
)
def test_python_2_habits(run, code, size):
    assert run(f"{code}\ndata_layer('x', n)").model_config.layers[0].size == size


def test_siblings_are_python_2_too_and_leave_no_trace(run, tmp_path, capsys):
    (tmp_path / "old_half.py").write_text(HEADER + "def half(n): return n / 2")
    (tmp_path / "new_half.py").write_text("from __future__ import division\nhalf = 1 / 2")
    (tmp_path / "part.conf").write_text("x = data_layer('x', old_half.half(9))")
    config = run(
        "import old_half, new_half\nImport('part.conf')\nsettings(1, new_half.half)\nprint(x.size)"
    )
    assert (config.model_config.layers[0].size, config.opt_config.learning_rate) == (4, 0.5)
    assert config.config_files == (str(tmp_path / "part.conf"),)
    assert not {"old_half", "paddle"} & set(sys.modules)
    assert tuple(capsys.readouterr()) == ("", "4\n")


SIZES = "x, d = data_layer('x', 2), {'a': 2, 'b': 2}\n"


def test_named_layers_may_be_made_in_hash_order(run):
    with pytest.warns(NervWarning, match="line 3: layers are made in a loop over a dict"):
        config = run(SIZES + "addto_layer([fc_layer(x, n, name=k) for k, n in d.iteritems()])")
    assert {"_a.w0", "_b.w0"} < set(config.model_config.parameters)


@pytest.mark.filterwarnings("ignore:.*loop over a dict")
@pytest.mark.parametrize(
    "body",
    [
        "for k in d: fc_layer(x, 2)",
        "for i, k in enumerate(d): fc_layer(x, 2)",
        "for k in d: x = fc_layer(x, 2, name=k)",
        "concat_layer([fc_layer(x, 2, name=k) for k in d.keys()])",
        "concat_layer({'a': x, 'b': data_layer('y', 2)}.values())",
    ],
)
def test_weights_never_depend_on_hash_order(run, body):
    with pytest.raises(ConfigError, match=r"line 3: .*ordered by hash"):
        run(SIZES + body)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("\nprint 'x'", "line 3.*print"),
        ("img_conv_layer(1)", "line 2: 'img_conv_layer' is not defined"),
        ("data_layer('x', 1)\ndata_layer('x', 1)", "line 3: There is already a layer"),
        ("data_layer('x', 2.5)", "line 2.*size must be a whole number"),
        ("lstmemory(data_layer('x', 6))", "6 wide, but must be 4 times"),
        ("fc_layer(data_layer('x', 1), 2, act='tanh')", "such as TanhActivation"),
        ("get_config_arg('n', int)", "argument n has no default"),
        ("import paddle.v2", "line 2: ImportError"),
        ("import sys\nsys.exit(3)", "line 3: SystemExit"),
        (
            "x, y = data_layer('x', 1), data_layer('y', 1)\n"
            "recurrent_group(lambda t: fc_layer([t, y], 1), x)",
            "line 3: The layer 'y' cannot be read here",
        ),
        (
            "x = data_layer('x', 1)\nfor n in (1, 2): fc_layer(x, n, param_attr=ParamAttr('w'))",
            r"shared parameter 'w' is \[1, 1\], but \[1, 2\]",
        ),
    ],
)
def test_errors_name_the_line(run, body, cause):
    with pytest.raises(ConfigError, match=f"net.conf.*{cause}"):
        run(body)


YEARLY = "x = data_layer('x', 4)\noutputs(cos_sim(x, x), lstmemory_group(x))"


@pytest.mark.parametrize(("year", "scale", "act"), [(2016, 5, "sigmoid"), (2018, 1, "tanh")])
def test_defaults_are_those_of_the_year(run, year, scale, act):
    layers = {x.type: x for x in run(YEARLY, f"paddle_year={year}").model_config.layers}
    assert (layers["cos"].cos_scale, layers["lstm_step"].active_state_type) == (scale, act)


def test_a_guessed_default_meets_no_stored_weights_and_is_not_converted(run, tmp_path, cli):
    with pytest.warns(NervWarning, match="5 in 2016|sigmoid in 2016"):
        config = run(YEARLY)
    fresh = random_params(config.model_config.build())
    nj.save_params(tmp_path / "pass", nj.paddle_model(config, fresh).params, format="paddle")
    for stored in (tmp_path / "pass", nj.load_params(tmp_path / "pass")):
        for own in (config, config.model_config):
            with pytest.raises(ConfigError, match="paddle_year=2016"):
                nj.paddle_model(own, stored)
    assert nj.paddle_model(run(YEARLY, "paddle_year=2018"), tmp_path / "pass").params == fresh
    done = cli("config", tmp_path / "net.conf", "--allow-script")
    assert done.status == 2 and "line 3: cos_sim has no scale" in done.err


def comparable(config):
    """`config` with pickled provider arguments, whose bytes vary, as the values in them."""
    for name in filter(config.has, ("data_config", "test_data_config")):
        data = getattr(config, name)
        steps = pickletools.genops(data.load_data_args.encode(errors="surrogateescape"))
        arguments = sorted(str(value) for step, value, _ in steps if step.name != "PUT")
        config = config.replace(**{name: data.replace(load_data_args=repr(arguments))})
    return config


@pytest.mark.filterwarnings("ignore:.*in 2018")
@pytest.mark.parametrize("case", conformance.cases("paddle", "scripts"))
def test_paddles_scripts(case):
    folder = conformance.folder("paddle")
    got = nj.TrainerConfig.from_file(folder / case["script"], True, case["config_args"])
    want = nj.TrainerConfig.from_file(folder / case["binary"])
    if case.get("pickled_args"):
        got, want = comparable(got), comparable(want)
    assert got.to_text() == want.to_text()
    assert got.to_proto_string() == want.to_proto_string()


@pytest.mark.filterwarnings("ignore:.*in 2018")
def test_a_guessed_default_goes_with_the_config_and_its_network(run, tmp_path):
    config = run("x = data_layer('x', 4)\noutputs(cos_sim(x, fc_layer(x, 4)))")
    network, x = config.model_config.build(), np.ones((2, 4), np.float32)
    own = nj.paddle_model(config, random_params(network))
    assert np.array_equal(own(x), nj.Model(network, random_params(network))(x))
    nj.save_params(tmp_path / "pass", own.params, format="paddle")
    stored = nj.load_params(tmp_path / "pass")
    other = nj.TrainerConfig(opt_config={"learning_rate": 1})
    nj.save_model(tmp_path / "saved", nj.Model(network, random_params(network)))
    saved, nested = nj.load_model(tmp_path / "saved"), nj.sequential(inner=network)
    assert np.array_equal(saved(x), own(x))
    for use in (
        lambda: nj.paddle_model(nj.TrainerConfig.from_toml(config.to_toml()), stored),
        lambda: nj.Model(saved.network, stored)(x),
        lambda: nj.Model(nested, {f"inner.{id}": value for id, value in stored.items()})(x),
        lambda: nj.paddle_model(config.replace(seed=2).override("batch_size=3"), stored),
        lambda: nj.paddle_model(other.replace(model_config=config.model_config), stored),
        lambda: nj.paddle_model(copy.deepcopy(config), stored),
        lambda: nj.Model(network, stored)(x),
        lambda: nj.Trainer(network, nj.optim.sgd(0.1)).init(jax.random.key(0), stored),
    ):
        with pytest.raises(ConfigError, match="paddle_year=2016"):
            use()
