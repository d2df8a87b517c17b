"""Imports of convolutions and batch norms give the source's outputs, or name what differs."""

import ast
import os
import re

import jax
import numpy as np
import pytest
from flax import linen, nnx

import nerv_jax as nj
from nerv_jax import errors
from nerv_jax.layers import GRU, Affine, Bidirectional, CausalConv, Conv1d, Pool, ReLU
from tests.support import assert_close, chain, normal, random_params

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
pytestmark = [
    pytest.mark.filterwarnings("error::nerv_jax.errors.NervWarning"),
    pytest.mark.filterwarnings("ignore:Using padding='same'"),
]
X = normal(0, 7, 4)
CAUSAL, CENTRED = Conv1d(4, 4, 3), Conv1d(4, 4, 3, causal=False)
NORM = Conv1d(4, 4, 1, groups=4)


class Net(nn.Module):
    """`function(self, x[batch, features, time])`, with parameters and statistics drawn anew."""

    def __init__(self, function, **modules):
        super().__init__()
        self.function = function
        for name, module in modules.items():
            self.add_module(name, module)
        for number, (id, x) in enumerate(self.state_dict().items()):
            values = torch.tensor(normal(number, *x.shape)) / 2 if x.ndim else x
            x.copy_(values.abs() + 0.01 if id.endswith("var") else values)
        self.eval()

    def forward(self, x):
        return self.function(self, x)


def in_turn(*modules):
    return Net(lambda m, x: m.all(x), all=nn.Sequential(*modules))


def outputs(module):
    return module(torch.tensor(X.T[None]))[0].detach().numpy().T


def imported(network, source, **options):
    params, report = nj.import_weights(network, source, **options)
    assert not report.missing and not report.unused
    return nj.Model(network, params).predict([X])[0]


class Padded(nn.Conv1d):
    def forward(self, x):
        return super().forward(F.pad(x, (2, 0)))


class Rectified(nn.Conv1d):
    def forward(self, x):
        return super().forward(F.pad(x, (2, 0))).relu()


def conv(**options):
    return nn.Conv1d(4, 4, 3, **{"padding": 1} | options)


# Their model; our layers that agree, if any; ours that do not; the message.
CASES = {
    "same": (
        lambda: in_turn(nn.Conv1d(4, 6, 4, padding="same", dilation=3, groups=2)),
        [Conv1d(4, 6, 4, dilation=3, groups=2, causal=False)],
        [Conv1d(4, 6, 4, groups=2, causal=False)],
        "dilation=3",
    ),
    "padded by a call": (
        lambda: Net(lambda m, x: m.c(F.pad(x, (2, 0))), c=conv(padding=0)),
        [CAUSAL],
        [CENTRED],
        "Give it causal=True",
    ),
    "padded by a module": (
        lambda: in_turn(nn.ConstantPad1d(1, 0), conv(padding=0)),
        [CENTRED],
        [CAUSAL],
        "Give it causal=False",
    ),
    "padded by a subclass": (lambda: in_turn(Padded(4, 4, 3)), [CAUSAL], [CENTRED], "causal=True"),
    "another subclass": (lambda: in_turn(Rectified(4, 4, 3)), None, [CAUSAL], "class Rectified"),
    "cut": (
        lambda: Net(
            lambda m, x: m.n(m.c(x)[:, :, :-2]), c=conv(padding=2, groups=4), n=nn.BatchNorm1d(4)
        ),
        [CausalConv(4, 3)],
        [CausalConv(4, 3, bias=False)],
        r"'c' is Conv1d\(4, 4, 3, groups=4\) with a bias, once 'n' is folded in",
    ),
    "cut to the length": (
        lambda: Net(lambda m, x: m.c(x).relu()[..., : x.size(2)], c=conv(padding=2)),
        [CAUSAL, ReLU()],
        [CAUSAL],
        "relu",
    ),
    "not cut": (lambda: in_turn(conv(padding=2)), None, [CAUSAL], r"padding \(2, 2\)"),
    "not padded": (lambda: in_turn(conv(padding=0)), None, [CAUSAL], r"\(0, 0\).*strict=False"),
    "reflected": (lambda: in_turn(conv(padding_mode="reflect")), None, [CENTRED], "reflect"),
    "padded with ones": (
        lambda: Net(lambda m, x: m.c(F.pad(x, (2, 0), value=1)), c=conv(padding=0)),
        None,
        [CAUSAL],
        "padding",
    ),
    "flipped": (
        lambda: Net(lambda m, x: m.c(F.pad(x.flip(2), (2, 0))).flip(2), c=conv(padding=0)),
        None,
        [CAUSAL],
        "frames in reverse order",
    ),
    "flipped back": (
        lambda: Net(lambda m, x: m.c(m.p(x.flip(2)).flip(2)), p=nn.Conv1d(4, 4, 1), c=conv()),
        [Conv1d(4, 4, 1), CENTRED],
        [Conv1d(4, 4, 1), CAUSAL],
        "Give it causal=False",
    ),
    "stride": (lambda: in_turn(conv(stride=2)), None, [CENTRED], "stride=2"),
    "transposed": (
        lambda: in_turn(nn.ConvTranspose1d(4, 4, 3, 1, 1)),
        None,
        [CENTRED],
        "No weight",
    ),
    "weight norm": (
        lambda: in_turn(nn.utils.parametrizations.weight_norm(conv(dilation=2, padding=2))),
        [Conv1d(4, 4, 3, dilation=2, causal=False)],
        [CENTRED],
        "dilation=2",
    ),
    "norm after": (
        lambda: in_turn(
            conv(bias=False), nn.BatchNorm1d(4, eps=0.1), nn.ReLU(), nn.AdaptiveAvgPool1d(1)
        ),
        [CENTRED, ReLU(), Pool("mean")],
        [CENTRED, ReLU(), Pool("max")],
        "mean.*max",
    ),
    "norm before cells": (
        lambda: Net(
            lambda m, x: m.g(m.n(x).permute(2, 0, 1))[0].permute(1, 2, 0),
            n=nn.BatchNorm1d(4, affine=False),
            g=nn.GRU(4, 2, bidirectional=True),
        ),
        [Bidirectional(GRU(4, 2))],
        [ReLU(), Bidirectional(GRU(4, 2))],
        "relu",
    ),
    "norm apart": (
        lambda: in_turn(conv(), nn.ReLU(), nn.BatchNorm1d(4), conv()),
        [CENTRED, ReLU(), NORM, CENTRED],
        [CENTRED, ReLU(), CENTRED],
        r"'all.2' is a batch norm that no layer .* Conv1d\(4, 4, 1, groups=4\)",
    ),
    "norm of what another reads": (
        lambda: Net(lambda m, x: (y := m.c(x)) + m.n(y), c=conv(), n=nn.BatchNorm1d(4)),
        None,
        [CENTRED],
        "'n' is a batch norm",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_pytorch(name):
    make, right, wrong, message = CASES[name]
    theirs = make()
    if right:
        assert_close(imported(chain(*right), theirs), np.squeeze(outputs(theirs)), 1e-4)
    with pytest.raises(errors.ParamError, match=message):
        nj.import_weights(chain(*wrong), theirs)


def proposed(network, weights, **options):
    with pytest.raises(errors.ParamError, match="does not tell where its batch norms") as caught:
        nj.import_weights(network, weights, **options)
    return ast.literal_eval(re.search(r"names=({.*})", str(caught.value))[1])


def test_a_list_of_bare_weights_may_hide_an_activation_before_its_norm():
    modules = nn.ModuleList([conv(), nn.BatchNorm1d(4)])
    theirs = Net(lambda m, x: m.all[1](m.all[0](x).relu()), all=modules)
    network, weights = nj.sequential(it=CENTRED, relu=ReLU()), theirs.state_dict()
    assert proposed(network, weights, strict=False) == {"it": "all.0+all.1"}
    network = nj.sequential(it=CENTRED, relu=ReLU(), norm=NORM)
    assert_close(imported(network, weights, names={"norm": "all.1"}), outputs(theirs), 1e-4)


def test_a_proposal_for_norms_before_cells_is_taken():
    theirs = Net(
        lambda m, x: m.all[1](m.all[0](x).permute(2, 0, 1))[0].permute(1, 2, 0),
        all=nn.ModuleList([nn.BatchNorm1d(4), nn.GRU(4, 2, 2, bidirectional=True)]),
    )
    network, weights = chain(*[Bidirectional(GRU(4, 2))] * 2), theirs.state_dict()
    names = proposed(network, weights)
    assert_close(imported(network, weights, names=names), outputs(theirs), 1e-4)


def test_bare_weights_are_folded_only_as_told():
    listed = in_turn(conv(), nn.BatchNorm1d(4), nn.ReLU(), nn.BatchNorm1d(4), nn.Conv1d(4, 4, 1))
    network = chain(CENTRED, ReLU(), Conv1d(4, 4, 1))
    names = proposed(network, listed.state_dict())
    assert names == {"layer1": "all.0+all.1", "layer3": "all.3+all.4"}
    assert proposed(network, listed.state_dict(), names={"layer1": names["layer1"]}) == names
    assert_close(imported(network, listed.state_dict(), names=names), outputs(listed), 1e-4)

    named = Net(lambda m, x: m.bn1(m.conv1(x)), conv1=conv(), bn1=nn.BatchNorm1d(4))
    network, weights = nj.sequential(it=CENTRED), named.state_dict()
    assert proposed(network, weights) == {"it": "conv1+bn1"}
    assert_close(imported(network, weights, names={"it": "conv1+bn1"}), outputs(named), 1e-4)
    with pytest.raises(errors.ParamError, match="'bn1' cannot be folded into 'conv1'"):
        nj.import_weights(network, weights, names={"it": "bn1+conv1"})
    # A layer of its name takes it whole.
    assert_close(imported(nj.sequential(conv1=CENTRED, bn1=NORM), weights), outputs(named), 1e-4)
    params, report = nj.import_weights(network, weights, exclude="bn1")
    assert_close(params["it.weight"], weights["conv1.weight"].numpy().T)
    assert "bn1.running_var" in report.unused


def test_a_lone_convolution_may_be_padded_by_its_caller_and_takes_our_weights():
    theirs, network = conv(padding=0), chain(CAUSAL)
    params = random_params(network)
    arrays = nj.export_weights(network, params, like=theirs)
    theirs.load_state_dict({id: torch.tensor(x) for id, x in arrays.items()})
    expected = outputs(lambda x: theirs(F.pad(x, (2, 0))))
    assert_close(imported(network, theirs), expected)
    assert_close(nj.import_weights(network, theirs)[0], params)


def shaken(tree):
    return jax.tree.map(lambda x: abs(normal(x.size, *x.shape)) + 0.01, tree)


def test_nnx():
    rngs = nnx.Rngs(0)
    theirs = nnx.Sequential(
        nnx.Conv(4, 4, 3, padding="CAUSAL", kernel_dilation=2, feature_group_count=2, rngs=rngs),
        nnx.BatchNorm(4, use_running_average=True, epsilon=0.1, rngs=rngs),
        nnx.Conv(4, 4, 3, padding=1, rngs=rngs),
    )
    nnx.update(theirs, shaken(nnx.state(theirs)))
    first = Conv1d(4, 4, 3, dilation=2, groups=2)
    assert_close(imported(chain(first, CENTRED), theirs), theirs(X[None])[0], 1e-4)
    with pytest.raises(errors.ParamError, match="Give it causal=False"):
        nj.import_weights(chain(first, CAUSAL), theirs)


def test_linen():
    theirs = linen.Sequential([linen.Dense(4), linen.BatchNorm(True), linen.Conv(4, 3)])
    variables = shaken(jax.eval_shape(theirs.init, jax.random.key(0), X[None]))
    names = {"fc": "params/layers_0+params/layers_1"}
    found = imported(nj.sequential(fc=Affine(4, 4), conv=CENTRED), variables, names=names)
    assert_close(found, theirs.apply(variables, X[None])[0], 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".keras", ".h5"])
def test_keras(suffix, tmp_path):
    pytest.importorskip("h5py")
    os.environ.setdefault("KERAS_BACKEND", "jax")
    keras = pytest.importorskip("keras")
    k = keras.layers
    theirs = keras.Sequential(
        [
            keras.Input((None, 4)),
            k.Conv1D(4, 3, padding="causal", dilation_rate=2, use_bias=False),
            k.BatchNormalization(scale=False),
            k.DepthwiseConv1D(2, padding="same", depth_multiplier=2, activation="relu"),
            k.BatchNormalization(),
            k.Dense(2),
        ]
    )
    theirs.set_weights(shaken(theirs.get_weights()))
    theirs.save(path := tmp_path / f"model{suffix}")
    rest = Conv1d(4, 8, 2, groups=4, causal=False), ReLU(), Affine(8, 2)
    found = imported(chain(Conv1d(4, 4, 3, dilation=2), *rest), path)
    assert_close(found, np.asarray(theirs(X[None]))[0], 1e-4)
    with pytest.raises(errors.ParamError, match="dilation=2"):
        nj.import_weights(chain(CAUSAL, *rest), path)
