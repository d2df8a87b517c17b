import itertools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax, logsumexp

import nerv_jax as nj
from nerv_jax.errors import DataError, UsageError
from nerv_jax.graph.padding import pad_batch
from tests.support import L, assert_close, normal, outputs_and_gradients

CTC, CRF = nj.sequential(ctc=L.CTC(4)), nj.sequential(crf=L.CRF(3))
LABELS = [[1, 1, 2, 2, 2], [], [3], [1, 2, 1], []]
FRAMES = [8, 4, 1, 7, 0]


def padded(columns, axes):
    return pad_batch(columns, axes, range(len(columns[0])), len(columns[0]))


def ctc_batch(scale=1.0):
    logits = [scale * normal(n, frames, 4) for n, frames in enumerate(FRAMES)]
    return padded([logits, [np.array(ids, np.int32) for ids in LABELS]], ["time", "labels"])


@given(st.integers(0, 99), st.integers(1, 5), st.lists(st.integers(1, 3), max_size=3))
def test_ctc_sums_every_path_or_refuses(seed, frames, labels):
    logits = normal(seed, frames, 4)
    scores = [
        log_softmax(logits, axis=1)[range(frames), path].sum()
        for path in itertools.product(range(4), repeat=frames)
        if [k for k, _ in itertools.groupby(path) if k] == labels
    ]
    if scores:
        assert_close(nj.Model(CTC, {})(logits, labels)[0], -logsumexp(scores))
    else:
        with pytest.raises(DataError, match=r"'ctc': the \d labels in slot 0 cannot fit"):
            nj.Model(CTC, {})(logits, labels)


@pytest.mark.parametrize("scale", [1.0, 40.0])
def test_ctc_equals_pytorchs(scale):
    torch = pytest.importorskip("torch")
    (logits, labels), flags = ctc_batch(scale)
    own = torch.tensor(logits, dtype=torch.float64, requires_grad=True)
    lengths = FRAMES, list(map(len, LABELS))
    expected = torch.nn.functional.ctc_loss(
        own.log_softmax(-1), torch.tensor(labels.T), *lengths, reduction="none"
    )
    expected.sum().backward()

    def total(logits):
        (losses,), _ = CTC.apply({}, [logits, labels], flags=flags)
        return losses.sum(), losses[:, 0]

    gradient, losses = jax.grad(total, has_aux=True)(logits)
    assert_close((losses, gradient), (expected.detach().numpy(), own.grad.numpy()), 2e-5)


def test_ctc_agrees_with_its_reference_with_padding_anywhere():
    (logits, labels), flags = ctc_batch()
    expected = outputs_and_gradients(
        CTC, {}, [logits, labels], flags, tuning=nj.Tuning(reference=True)
    )
    gap = {axis: np.insert(marks, 1, 0, axis=0) for axis, marks in flags.items()}
    inputs = [np.insert(logits, 1, np.nan, axis=0), np.insert(labels, 1, 99, axis=0)]
    outputs, _, gradient = outputs_and_gradients(CTC, {}, inputs, gap)
    assert_close((outputs, gradient), (expected[0], np.insert(expected[2], 1, 0, axis=0)))


@pytest.mark.parametrize("labels", [[[1], [1]], [[1], [2], [3]]])
def test_under_jit_labels_that_cannot_fit_cost_infinity_and_have_no_gradient(labels):
    def total(logits, labels):
        return CTC.apply({}, [logits, labels])[0][0].sum()

    loss, gradient = jax.jit(jax.value_and_grad(total))(normal(0, 2, 1, 4), np.array(labels))
    assert loss == np.inf and not gradient.any()


def test_ctc_takes_masked_classes_and_another_blank():
    logits = normal(0, 5, 4)
    masked = np.insert(np.roll(logits, -1, axis=1), 3, -np.inf, axis=1)
    last = nj.Model(nj.sequential(ctc=L.CTC(5, blank=4)), {})
    assert_close(last(masked, [0, 0, 2]), nj.Model(CTC, {})(logits, [1, 1, 3]))


def test_bad_labels_are_named():
    for labels, message in ([1, 0], "which is the blank"), ([4], r"4 at \[0, 0\] is out of range"):
        with pytest.raises(DataError, match=message):
            nj.Model(CTC, {})(normal(0, 5, 4), labels)
    with pytest.raises(DataError, match="'crf': the tag 3 at"):
        nj.Model(CRF, CRF.init(jax.random.key(0)))(normal(0, 2, 3), [0, 3])
    with pytest.raises(UsageError, match="blank is one of 4"):
        L.CTC(4, blank=4)


def test_the_trainer_takes_free_labels():
    logits = [normal(n, frames, 4) for n, frames in enumerate(FRAMES)]
    data = nj.batch_sequences(logits, LABELS, 4, labels="free")
    result = nj.Trainer(CTC, nj.optim.sgd(1.0), progress=False).evaluate({}, data)
    assert result.tokens == 5
    assert_close(result.loss, np.mean(nj.Model(CTC, {}).predict(logits, LABELS)))


def path_scores(scores, weight):
    paths = list(itertools.product(range(3), repeat=len(scores)))
    return {
        p: scores[range(len(p)), p].sum()
        + weight[[0, 1], [p[0], p[-1]]].sum()
        + sum(weight[2 + a, b] for a, b in itertools.pairwise(p))
        for p in paths
    }


@given(st.integers(0, 99), st.lists(st.integers(-1, 2), min_size=1, max_size=5), st.booleans())
def test_the_crf_and_its_best_path_against_enumeration(seed, tags, forbids):
    scores, weight = normal(seed, len(tags), 3), normal(seed + 1, 5, 3)
    weight[2, 1] = -np.inf if forbids else weight[2, 1]
    paths, model = path_scores(scores, weight), nj.Model(CRF, {"crf.weight": weight})
    fitting = [
        s for p, s in paths.items() if all(t in (-1, k) for t, k in zip(tags, p, strict=True))
    ]
    assert_close(model(scores, tags)[0], logsumexp(list(paths.values())) - logsumexp(fitting))
    assert tuple(nj.predict_labels(model, [scores])[0]) == max(paths, key=paths.get)


@pytest.mark.parametrize("unknown", [0, -1])
def test_the_crfs_gradients_agree_with_the_reference_and_with_differences(unknown):
    tags = [np.array(ids, np.int32) for ids in ([0, 2, unknown, 1], [], [1])]
    inputs, flags = padded([[normal(1, len(t), 3) for t in tags], tags], ["time", "time"])
    inputs = [np.insert(x, 1, 2, axis=0) for x in inputs]
    flags, params = np.insert(flags["time"], 1, 0, axis=0), {"crf.weight": normal(0, 5, 3)}
    found = outputs_and_gradients(CRF, params, inputs, flags)
    assert_close(
        found, outputs_and_gradients(CRF, params, inputs, flags, tuning=nj.Tuning(reference=True))
    )
    nudge = 0.01 * normal(2, 5, 3)
    sides = [
        np.sin(CRF.apply({"crf.weight": w}, inputs, flags=flags)[0][0] + 1).sum()
        for w in (params["crf.weight"] + nudge, params["crf.weight"] - nudge)
    ]
    assert_close((sides[0] - sides[1]) / 2, (found[1]["crf.weight"] * nudge).sum(), 1e-4)
    assert found[0][0][1] == 0
