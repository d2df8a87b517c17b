import numpy as np
import pytest

import nerv_jax as nj
from nerv_jax.graph.padding import sequence_flags
from nerv_jax.layers.attention import Attention
from tests.support import assert_close, normal, outputs_and_gradients, random_params

LENGTHS = [4, 1, 0]


@pytest.mark.parametrize("score", ["additive", "dot"])
@pytest.mark.parametrize("query_axis", ["time", None])
def test_attention_is_a_softmax_over_the_real_frames(score, query_axis):
    network = nj.Network(
        {"attend": Attention(3, 2, score)},
        [(f"<input>[{k}]", f"attend[{k}]") for k in (1, 2, 3)]
        + [("attend.context", "<output>[1]"), ("attend.weights", "<output>[2]")],
        axes={"<input>[1]": query_axis, "<input>[2]": "source", "<input>[3]": "source"},
    )
    params = random_params(network)
    queries, keys, values = normal(0, 2, 3, 3), normal(1, 5, 3, 3), normal(2, 5, 3, 2)
    keys[4:], values[4:] = np.nan, np.nan
    flags = {"source": sequence_flags(LENGTHS, 5, 3), "time": None}
    given = queries if query_axis else queries[-1]
    outputs, _ = network.apply(params, [given, keys, values], flags=flags)
    context, weights = (np.asarray(y[-1] if query_axis else y) for y in outputs)
    for slot, length in enumerate(LENGTHS):
        own, query = keys[:length, slot], queries[-1, slot]
        if score == "dot":
            expected = np.exp(own @ query / 3**0.5)
        else:
            expected = np.exp(np.tanh(own + query) @ params["attend.weight"])
        expected /= expected.sum()
        assert_close(weights[slot], np.pad(expected, (0, 5 - length)))
        assert_close(context[slot], expected @ values[:length, slot])


def test_attention_in_a_cycle_agrees_with_the_interpreter_and_can_be_saved():
    network = nj.Network(
        {"attend": Attention(3, 3), "mix": nj.layers.Affine((2, 3), 3), "tanh": nj.layers.Tanh()},
        [
            ("tanh", "attend.query", 1),
            ("<input>[1]", "attend.keys"),
            ("<input>[1]", "attend.values"),
            ("<input>[2]", "mix[1]"),
            ("attend", "mix[2]"),
            ("mix", "tanh"),
            ("tanh", "<output>[1]"),
            ("attend.weights", "<output>[2]"),
        ],
        axes={"<input>[1]": "source"},
    )
    flags = {"source": sequence_flags(LENGTHS, 5, 3), "time": sequence_flags([2, 4, 3], 4, 3)}
    arguments = network, random_params(network), [normal(0, 5, 3, 3), normal(1, 4, 3, 2)], flags
    assert_close(
        outputs_and_gradients(*arguments),
        outputs_and_gradients(*arguments, tuning=nj.Tuning(reference=True)),
    )
    assert nj.Network.from_dict(network.to_dict()) == network


def test_an_unknown_score_is_refused():
    with pytest.raises(nj.NervError, match="Did you mean 'additive'"):
        Attention(3, 3, "addition")
