"""Components typed in each toolkit's own spelling, against their equations in plain NumPy.

A round trip cannot see a gate order or a transpose that reader and writer both get wrong.
"""

import shutil
import subprocess

import numpy as np
import pytest
from scipy.special import expit, softmax

import nerv_jax as nj
from tests.support import assert_close, normal

X = normal(0, 5, 6).astype(float)


def drawn(seed, *shapes):
    return [normal([seed, k], *shape).astype(float).round(2) for k, shape in enumerate(shapes)]


def kaldi(*arrays):
    def one(a):
        rows = [" ".join(map(str, row)) for row in np.atleast_2d(a)]
        return f"[ {rows[0]} ]\n" if np.ndim(a) == 1 else "[\n" + "\n".join(rows) + " ]\n"

    return " ".join(map(one, arrays))


def tnet(*arrays):
    def one(a):
        return " ".join(map(str, ["vm"[np.ndim(a) - 1], *np.shape(a), *np.ravel(a)])) + "\n"

    return "".join(map(one, arrays))


def nnet(*components):
    return "<Nnet>\n" + "".join(f"{c} <!EndOfComponent>\n" for c in components) + "</Nnet>\n"


def lstm(x, arrays, clip):
    wx, wr, b, p_i, p_f, p_o, wp = arrays
    r, c, out = np.zeros(len(wp)), np.zeros(len(p_i)), []
    for frame in x:
        g, i, f, o = np.split(wx @ frame + wr @ r + b, 4)
        c = np.clip(expit(f + p_f * c) * c + expit(i + p_i * c) * np.tanh(g), -clip, clip)
        out.append(r := wp @ (expit(o + p_o * c) * np.tanh(c)))
    return np.array(out)


def recurrence(function, w, u, b):
    y = np.zeros(len(b))
    return np.array([y := function(w @ frame + u @ y + b) for frame in X])


def table(columns, value):
    return np.array([[value(x, j) for j in range(columns)] for x in X])


def kaldi_cases():
    one, other = (drawn(s, (12, 6), (12, 2), (12,), (3,), (3,), (3,), (2, 3)) for s in (1, 2))
    w, u, b, alpha, beta, filters = drawn(3, (2, 6), (2, 2), (2,), (6,), (6,), (2, 4))
    counts, posteriors = np.abs(w) + 0.25, softmax(X, axis=1)
    shares = counts / counts.sum(axis=1, keepdims=True)
    yield (
        [f"<LstmProjected> 2 6 <CellDim> 3 <CellClip> 0.5 {kaldi(*one)}"],
        lstm(X, one, 0.5),
    )
    yield (
        [f"<BlstmProjected> 4 6 <CellDim> 3 {kaldi(*one, *other)}"],
        np.hstack([lstm(X, one, 50), lstm(X[::-1], other, 50)[::-1]]),
    )
    yield [f"<RecurrentComponent> 2 6 {kaldi(w, u, b)}"], recurrence(np.tanh, w, u, b)
    yield [f"<ParametricRelu> 6 6 {kaldi(alpha, beta)}"], np.where(X >= 0, alpha, beta) * X
    yield [f"<Rbm> 2 6 gauss bern {kaldi(w, alpha, b)}"], expit(X @ w.T + b)
    yield ["<LengthNormComponent> 6 6"], X / np.sqrt((X * X).sum(axis=1, keepdims=True))
    yield ["<Splice> 12 6 [ -2 1 ]"], np.hstack([X[[0, 0, 0, 1, 2]], X[[1, 2, 3, 4, 4]]])
    yield (
        ["<BlockSoftmax> 6 6 [ 2 4 ]"],
        np.hstack([softmax(X[:, :2], axis=1), softmax(X[:, 2:], axis=1)]),
    )
    yield (
        ["<Softmax> 6 6", f"<KlHmm> 2 6 {kaldi(counts)}"],
        np.array([[-(p * np.log(p / q)).sum() for q in shares] for p in posteriors]),
    )
    patches = "<PatchDim> 2 <PatchStep> 1 <PatchStride> 3"
    yield (
        [f"<ConvolutionalComponent> 4 6 {patches} <Filters> {kaldi(filters)} <Bias> {kaldi(b)}"],
        table(4, lambda x, j: b[j % 2] + filters[j % 2] @ x[j // 2 + np.array([0, 1, 3, 4])]),
    )
    for name, pool in (("Max", np.max), ("Average", np.mean)):
        yield (
            [f"<{name}PoolingComponent> 4 6 <PoolSize> 2 <PoolStep> 1 <PoolStride> 2"],
            table(4, lambda x, j, pool=pool: pool(x[[j, j + 2]])),
        )
    options = "<FeatureDim> 2 <LearnRateCoef> 1 <Normalize> F <FrameOffset> [ 1 0 ]"
    yield (
        [f"<FramePoolingComponent> 4 6 {options} <FrameWeight> {kaldi(*u)}"],
        np.hstack(
            [u[0, 0] * X[:, 2:4] + u[0, 1] * X[:, 4:], u[1, 0] * X[:, :2] + u[1, 1] * X[:, 2:4]]
        ),
    )
    yield (
        ["<SimpleSentenceAveragingComponent> 6 6 <Shrinkage> 3"],
        np.tile(X.sum(axis=0) / 8, (5, 1)),
    )
    yield (
        [f"<SentenceAveragingComponent> 8 6 {nnet(f'<AffineTransform> 2 6 {kaldi(w, b)}')}"],
        np.hstack([np.tile((X @ w.T + b).mean(axis=0), (5, 1)), X]),
    )
    first, second = (nnet(f"<LinearTransform> 2 4 {kaldi(m)}") for m in (filters, w[:, :4]))
    bases, chosen = f"<NumBasis> 2 <Basis> 1 {first} <Basis> 2 {second}", softmax(X[:, 4:], axis=1)
    yield (
        [f"<MultiBasisComponent> 2 6 <Selector> {nnet('<Softmax> 2 2')} {bases}"],
        chosen[:, :1] * (X[:, :4] @ filters.T) + chosen[:, 1:] * (X[:, :4] @ w[:, :4].T),
    )


def tnet_cases():
    w, u, b, visible, small = drawn(4, (2, 6), (2, 2), (2,), (6,), (2, 3))
    halves = np.hstack([X[:, :3] @ small.T, X[:, 3:] @ small.T])
    yield f"<recurrent> 2 6 {tnet(np.hstack([w, u]), b)}", recurrence(expit, w, u, b)
    yield f"<sharedlinearity> 4 6 2 {tnet(small, b)}", halves + np.tile(b, 2)
    yield f"<blocklinearity> 4 6 {tnet(small)}", halves
    yield (
        f"<discretelinearity> 4 6 2 {tnet(u, w[:, :4], visible[:4])}",
        np.hstack([X[:, :2] @ u.T, X[:, 2:] @ w[:, :4].T]) + visible[:4],
    )
    yield f"<sparselinearity> 2 6 {tnet(w, b, (w > 0) * 1)}", X @ w.T + b
    yield f"<rbm> 2 6 bern gauss {tnet(w, visible, b)}", X @ w.T + b
    yield "<transpose> 6 6 2", X[:, [0, 3, 1, 4, 2, 5]]
    yield "<expand> 12 6 v 2 2 -1", np.hstack([X[[2, 3, 4, 4, 4]], X[[0, 0, 1, 2, 3]]])
    yield "<sigmoid> 6 6 <log> 6 6", np.log(expit(X))


KALDI = [pytest.param(nnet(*c), y, id=c[-1].split()[0]) for c, y in kaldi_cases()]
TNET = [pytest.param(text, y, id=text.split()[0]) for text, y in tnet_cases()]


@pytest.mark.parametrize(("text", "expected"), KALDI + TNET)
def test_a_typed_component_follows_its_equations_and_is_written_back(tmp_path, text, expected):
    (tmp_path / "typed.nnet").write_text(text)
    model = nj.load_model(tmp_path / "typed.nnet")
    assert_close(model(X.astype(np.float32)), expected)
    nj.save_model(tmp_path / "written.nnet", model)
    assert nj.load_model(tmp_path / "written.nnet").params == model.params


@pytest.mark.skipif(not shutil.which("nnet-forward"), reason="Kaldi is not on the PATH")
@pytest.mark.parametrize(("text", "expected"), KALDI)
def test_kaldi_follows_the_same_equations(tmp_path, text, expected):
    (tmp_path / "typed.nnet").write_text(text)
    command = ["nnet-forward", "typed.nnet", "ark:-", "ark:out.ark"]
    subprocess.run(command, input=f"a {kaldi(X)}", text=True, cwd=tmp_path, check=True)
    assert_close(dict(nj.read_features(tmp_path / "out.ark"))["a"], expected)
