import dataclasses
import os
import shutil
import subprocess

import jax
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nerv_jax as nj
from nerv_jax.decode.choice import largest
from nerv_jax.errors import DataError, NervWarning, UsageError
from nerv_jax.toolkits.translation.translator import Translator
from nerv_jax.train.trainer import Trainer
from tests.support import assert_close, random_params
from tests.toolkits.translation.support import (
    EOS,
    TARGET_WORDS,
    UNK,
    Plain,
    ids_of,
    make_weights,
    plain_search,
    sentences,
    text_of,
    without,
    write_model,
    write_vocabs,
)

PYMARIAN = shutil.which(os.environ.get("NERV_JAX_PYMARIAN", "pymarian"))
WEIGHTS = make_weights()
SOURCES, TARGETS = sentences(0, 12, longest=14), sentences(1, 12)


@pytest.fixture(scope="module")
def vocabs(tmp_path_factory):
    return write_vocabs(tmp_path_factory.mktemp("vocabs"))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return nj.load_model(write_model(tmp_path_factory.mktemp("model"), WEIGHTS))


@pytest.fixture(scope="module")
def translator(model, vocabs):
    return Translator(model, vocabs)


def assert_hypotheses(found, expected):
    assert [item.text for item in found] == [text_of(ids) for ids, _ in expected]
    assert_close([item.score for item in found], [score for _, score in expected], 1e-4)


def test_scores_do_not_depend_on_batching(translator):
    sources, targets = [*SOURCES[:5], "", "zzz w2"], [*TARGETS[:5], "w3 zzz", ""]
    for batch_size in (4, 8):
        found = translator.score(sources, targets, batch_size=batch_size)
        assert_close(found, Plain(WEIGHTS).scores(sources, targets))
    assert translator.score([], []).shape == (0,)
    assert translator.translate([]) == []


@pytest.mark.parametrize("batch_size", [4, 16])  # 16 shrinks to 4 as sentences finish
@pytest.mark.parametrize("normalize", [0.0, 1.0])
def test_the_search_agrees_with_the_plain_one(translator, batch_size, normalize):
    options = {"beam": 4, "normalize": normalize, "batch_size": batch_size}
    plain = Plain(WEIGHTS)
    expected = [plain_search([plain], [1], ids_of(line), 4, normalize) for line in SOURCES]
    assert {ids[-1] == EOS for beam in expected for ids, _ in beam} == {True, False}
    found = translator.n_best(SOURCES, alignments=True, **options)
    for line, translations, beam in zip(SOURCES, found, expected, strict=True):
        assert_hypotheses(translations, beam)
        for translation, (ids, _) in zip(translations, beam, strict=True):
            total, alignment = plain.forced(ids_of(line), ids)
            assert_close(
                (translation.model_scores, translation.alignment), ((total,), alignment), 1e-4
            )


@given(st.integers(0, 1000), st.sampled_from([0.0, 0.6, 1.0, 2.0]))
def test_stopping_early_keeps_the_best_translation(translator, seed, normalize):
    lines, options = sentences(seed, 4), {"beam": 4, "normalize": normalize, "batch_size": 4}
    whole = translator.n_best(lines, alignments=True, **options)
    assert translator.translate(lines, **options) == [beam[0].text for beam in whole]


def test_an_empty_sentence_has_one_empty_translation(translator):
    found = translator.n_best(["", "w2", "  "], beam=4, alignments=True)
    assert [len(beam) for beam in found] == [1, 4, 1]
    assert_hypotheses(found[2], [([], Plain(WEIGHTS).forced([EOS], [EOS])[0])])


def test_an_ensemble_adds_weighted_scores_in_a_beam_wider_than_the_vocabulary(
    tmp_path, model, vocabs
):
    other = make_weights(seed=1)
    other["ff_logit_b"][UNK] = 4
    ensemble = Translator([model, write_model(tmp_path, other)], vocabs, weights=[0.7, 2])
    plains, beam = [Plain(WEIGHTS), Plain(other)], TARGET_WORDS + 2
    expected = plain_search(plains, [0.7, 2], ids_of("w5 w2"), beam, 1.0, allow_unk=True)
    (found,) = ensemble.n_best(["w5 w2"], beam=beam, normalize=1.0, allow_unk=True)
    assert any("<unk>" in item.text for item in found)
    assert_hypotheses(found, expected)
    own = tuple(plain.forced(ids_of("w5 w2"), expected[0][0])[0] for plain in plains)
    assert_close(found[0].model_scores, own, 1e-4)
    scores = [plain.scores(["w5"], ["w3 w4"]) for plain in plains]
    assert_close(ensemble.score(["w5"], ["w3 w4"]), 0.7 * scores[0] + 2 * scores[1])


def test_a_right_to_left_model_turns_both_sides(tmp_path, translator, vocabs):
    def turned(lines):
        return [" ".join(line.split()[::-1]) for line in lines]

    path = write_model(tmp_path, WEIGHTS, marian="{type: amun, right-left: true}")
    mirror, options = Translator(path, vocabs), {"beam": 4, "normalize": 2, "alignments": True}
    found = mirror.n_best(turned(SOURCES[:4]), **options)[2][0]
    straight = translator.n_best(SOURCES[:4], **options)[2][0]
    assert [found.text] == turned([straight.text]) != [straight.text]
    count = len(found.text.split())
    assert_close(found.alignment[:count, :-1], straight.alignment[:count, :-1][::-1, ::-1])
    (batch,) = mirror.batches(["w2 w3"], ["w4 w5"])
    assert (batch.inputs[0][:3, 0].tolist(), batch.targets[0][:3, 0].tolist()) == (
        [3, 2, 0],
        [5, 4, 0],
    )
    with pytest.raises(UsageError, match=r"Model 2 .* right to left"):
        Translator([translator.models[0], path], vocabs)


@given(st.integers(0, 1000), st.sampled_from([3, 10_000]))
def test_the_blockwise_top_is_the_plain_top(seed, levels):
    values = np.random.default_rng(seed).integers(0, levels, (2, 3, 1500)).astype(np.float32)
    assert_close(jax.jit(largest, static_argnums=1)(values, 4), tuple(jax.lax.top_k(values, 4)), 0)


def test_a_vocabulary_that_does_not_fit_is_reported(tmp_path, model, vocabs):
    with pytest.raises(UsageError, match="swapped"):
        Translator(model, vocabs[::-1])
    for size, message in ((20, "count as unknown"), (10, "no spelling")):
        with pytest.warns(NervWarning, match=f"source.yml has {size} ids.* 11 source.*{message}"):
            Translator(model, write_vocabs(tmp_path, size))
    with pytest.raises(DataError, match="lacks 6 of the model's 11 source words"):
        Translator(model, write_vocabs(tmp_path, 5))
    (tmp_path / "gaps.yml").write_text("</s>: 0\n<unk>: 1\nlast: 12\n")
    with pytest.raises(DataError, match="lacks 10 of the model's 13 target words"):
        Translator(model, [write_vocabs(tmp_path)[0], tmp_path / "gaps.yml"])
    (tmp_path / "late.txt").write_text("\n".join([*map(str, range(20)), "</s>", "<unk>"]))
    with pytest.raises(DataError, match=r"late\.txt .* without its EOS"):
        Translator(model, [vocabs[0], tmp_path / "late.txt"])


def test_bad_arguments_are_refused(translator, model, vocabs):
    other = nj.sequential(affine=nj.layers.Affine(2, 2))
    refusals = {
        "list of sentences": lambda: translator.translate("w2 w3"),
        "2 source sentences and 1 target": lambda: translator.score(["w2", "w3"], ["w2"]),
        "beam must be": lambda: translator.translate(["w2"], beam=0),
        "normalize must be": lambda: translator.translate(["w2"], normalize=float("nan")),
        "max_length_factor must be": lambda: translator.translate(["w2"], max_length_factor=0),
        "no sentence pairs": lambda: translator.batches([], []),
        "two files": lambda: Translator(model, vocabs[0]),
        "1 models and 2 weights": lambda: Translator(model, vocabs, weights=[1, 1]),
        "no translation model": lambda: Translator(nj.Model(other, random_params(other)), vocabs),
    }
    for message, call in refusals.items():
        with pytest.raises(nj.NervError, match=message):
            call()


def test_a_diverged_model_is_an_error_and_no_translation(model, vocabs):
    params = model.params.replace({"ff_state_b": WEIGHTS["ff_state_b"] * np.nan})
    broken = Translator(dataclasses.replace(model, params=params), vocabs)
    with pytest.raises(DataError, match="gives NaN"):
        broken.translate(SOURCES[:4], beam=4)


def test_fine_tuning_lowers_the_loss_and_is_saved(tmp_path, translator, model, vocabs):
    sources, targets = sentences(2, 7, longest=7), sentences(3, 7, longest=7)
    data, plain = translator.batches(sources, targets, 4), Plain(WEIGHTS).scores(sources, targets)
    trainer = Trainer(model.network, optax.adam(0.05), progress=False)
    state = trainer.init(jax.random.key(0), model.params)
    words = sum(len(ids_of(line)) for line in targets)
    for _ in range(3):
        state, _ = trainer.epoch(state, data)
    nj.save_model(tmp_path / "tuned.npz", dataclasses.replace(model, params=state.params))
    with np.load(tmp_path / "tuned.npz") as saved:
        tuned = Plain(saved).scores(sources, targets)
    assert tuned.sum() > 0.8 * plain.sum()
    assert_close(trainer.evaluate(state.params, data).loss, -tuned.sum() / words)


@pytest.mark.skipif(PYMARIAN is None, reason="pymarian is not installed")
@pytest.mark.parametrize(
    ("norm", "transitions", "tied"),
    [("amun", 0, ["Wemb_dec", "ff_logit_W"]), ("nematus", 1, ["Wemb_dec"])],
)
def test_marian_scores_a_fine_tuned_model_as_we_do(tmp_path, norm, transitions, tied):
    weights = without(make_weights(norm, transitions, source_words=TARGET_WORDS), *tied)
    vocabs = write_vocabs(tmp_path, TARGET_WORDS)
    translator = Translator(write_model(tmp_path, weights), vocabs)
    (model,), (batch,) = translator.models, translator.batches(SOURCES, TARGETS)
    trainer = Trainer(model.network, optax.adam(0.05), progress=False)
    state, _ = trainer.step(trainer.init(jax.random.key(0), model.params), batch)
    tuned = dataclasses.replace(model, params=state.params)
    nj.save_model(tmp_path / "tuned.npz", tuned)
    for name, lines in (("source", SOURCES), ("target", TARGETS)):
        (tmp_path / name).write_text("".join(f"{line}\n" for line in lines))
    arguments = "score -m tuned.npz -v source.yml target.yml -t source target --cpu-threads 1 -w 64"
    done = subprocess.run([PYMARIAN, *arguments.split()], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    ours = Translator(tuned, vocabs).score(SOURCES, TARGETS)
    assert np.abs(ours - Plain(weights).scores(SOURCES, TARGETS)).max() > 1
    np.testing.assert_allclose(np.array(done.stdout.split(), float), ours, rtol=0, atol=1e-3)
