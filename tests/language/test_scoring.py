"""Language models that were built by hand rather than by `train_language_model`."""

import numpy as np
import pytest

import nerv_jax as nj
from tests.support import assert_close, random_params

TEXT = "a b c\nc a\n"
VOCABULARY = nj.Vocabulary.build(TEXT)
LM = nj.language_model(len(VOCABULARY), 4, 1, dropout=0.0)
MODEL = nj.Model(LM, random_params(LM))


@pytest.mark.parametrize("lines", [TEXT, TEXT.splitlines(keepends=True)])
def test_logits_put_out_beside_the_loss_change_no_score(lines):
    inner = [link for link in LM.connections if link.source != "loss[1]"]
    network = nj.Network(LM.layers, [*inner, ("out", "<output>[1]"), ("loss", "<output>[2]")])
    model, expected = nj.Model(network, MODEL.params), nj.score(MODEL, VOCABULARY, TEXT)
    assert_close(nj.score(model, VOCABULARY, lines), expected)
    result = nj.evaluate_text(model, nj.Corpus.from_lines(lines, VOCABULARY), independent=True)
    assert result.loss == pytest.approx(-sum(expected) / 7, rel=1e-5)


def test_a_final_softmax_is_not_applied_twice():
    body = {name: layer for name, layer in LM.layers.items() if name != "loss"}
    model = nj.Model(nj.sequential(**body, softmax=nj.layers.Softmax()), MODEL.params)
    assert_close(np.exp(nj.next_token(model, [0])[0]), model([0]))


def test_a_text_of_unknown_words_is_not_scored():
    assert nj.score(MODEL, VOCABULARY, "x y") == nj.score(MODEL, VOCABULARY, "<unk> <unk>")
    with pytest.raises(nj.errors.DataError, match="10 of its 10 tokens are not in the vocabulary"):
        nj.score(MODEL, VOCABULARY, TEXT.upper() * 2)
