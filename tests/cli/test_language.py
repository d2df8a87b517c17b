"""From a text file to scores and samples, through the commands."""

import gzip
import json
import math
import random

import numpy as np
import pytest

import nerv_jax as nj
from nerv_jax.config.recipe import find_config

LINES = ["the cat sat on the mat", "a dog ate a bone", "", "birds sing"]
SMALL = ["hidden=24", "num_layers=1", "dropout=0", "batch_size=4", "chunk_size=9", "run.epochs=3"]
SMALL += ["opt_config.learning_rate=0.03"]


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text("".join(line + "\n" for line in random.Random(0).choices(LINES, k=300)))
    return path


@pytest.fixture(scope="module", params=["true", "false"], ids=["sentences", "stream"])
def run(request, text):
    out = text.parent / request.param
    settings = [*SMALL, f"independent_sentences={request.param}"]
    nj.train_language_model(text, text, out=out, settings=settings)
    return out


def test_eval_gives_the_validation_perplexity_however_the_file_is_saved(cli, run, text, tmp_path):
    lines = (run / "metrics.jsonl").read_text().splitlines()
    best = min(json.loads(line)["valid_perplexity"] for line in lines)
    (tmp_path / "t.gz").write_bytes(
        gzip.compress(text.read_text().replace("\n", "\r\n").encode("utf-16"))
    )
    result = json.loads(cli("eval", run, tmp_path / "t.gz", "--json").out)
    assert result["perplexity"] == pytest.approx(best, rel=1e-5) and best < 1.6
    assert result["tokens"] == len(text.read_text().split()) + 300


def test_scores_keep_their_lines_and_add_up_to_the_perplexity(cli, run, tmp_path):
    lines = [*LINES, "the unheard dog", "the cat " * 30]
    for name, order in (("forward", lines), ("backward", lines[::-1])):
        (tmp_path / name).write_text("\n".join(order) + "\n")
    scores, backward = (
        [float(line) for line in cli("score", run, tmp_path / name).out.splitlines()]
        for name in ("forward", "backward")
    )
    assert len(scores) == 6 and scores == pytest.approx(backward[::-1], rel=1e-5)
    tokens = [
        line.split()
        for line in cli("score", run, tmp_path / "forward", "--per-token").out.splitlines()
    ]
    assert [sum(map(float, line)) for line in tokens] == pytest.approx(scores, abs=1e-3)
    result = json.loads(cli("eval", run, tmp_path / "forward", "--json").out)
    assert (result["tokens"], result["unknown"]) == (sum(map(len, tokens)), 1)
    agrees = result["perplexity"] == pytest.approx(
        math.exp(-sum(scores) / result["tokens"]), rel=1e-5
    )
    assert agrees == (run.name == "true")


def test_token_by_token_use_gives_the_score(run):
    model, vocabulary = nj.load_model(run), nj.Vocabulary.load(run)
    total, carry, last = 0.0, None, vocabulary.eos_id
    for token in vocabulary.encode(LINES[0]):
        log_probabilities, carry = nj.next_token(model, [last], carry)
        total, last = total + float(log_probabilities[0, token]), token
    assert nj.score(model, vocabulary, LINES[0]) == pytest.approx([total], abs=1e-4)


def test_samples_follow_the_prompt_the_seed_and_the_model(cli, run):
    assert (
        cli("sample", run, "--prompt", "a dog", "--length", 3, "--top-k", 1).out
        == "a dog ate a bone\n"
    )
    model, vocabulary = nj.load_model(run), nj.Vocabulary.load(run)
    first, again, other = (
        nj.sample(model, vocabulary, length=3000, seed=seed) for seed in (1, 1, 2)
    )
    assert first == again != other and "<unk>" not in first
    shares = [np.mean([line == known for line in first.split("\n")]) for known in LINES]
    assert shares == pytest.approx([0.25] * 4, abs=0.15)


def test_rescoring_weighs_old_and_new_scores(cli, run, tmp_path):
    nbest = tmp_path / "nbest"
    nbest.write_text(
        "0 ||| a bone ate ||| F0= -1 ||| -1\n0 ||| birds sing ||| F0= -2 ||| -2\n1 |||  ||| -3\n"
    )
    lines = [line.split(" ||| ") for line in cli("rescore", run, nbest).out.splitlines()]
    assert [line[:2] for line in lines] == [["0", "birds sing"], ["0", "a bone ate"], ["1", ""]]
    assert float(lines[0][3]) == pytest.approx(-2 + float(lines[0][2].split("LM= ")[1]))
    assert cli("rescore", run, nbest, "--weight", 1000).out.startswith("0 ||| a bone ate")
    nbest.write_text("0 ||| birds ||| -1\n0 ||| birds ||| -1,5\n")
    assert "nbest, line 2: the score '-1,5' is no number" in cli("rescore", run, nbest).err


def test_resuming_with_another_vocabulary_or_model_changes_nothing(cli, run, text):
    before = (run / "config.toml").read_bytes(), (run / "vocabulary.json").read_bytes()
    command = "train", "--train", text, "--out", run, "--resume", "--epochs", 4
    assert "without validation data" in cli(*command).err
    assert "give another, Vocabulary" in cli(*command, "--unit", "char").err
    assert "another model" in cli(*command, "--set", "hidden=8").err
    assert ((run / "config.toml").read_bytes(), (run / "vocabulary.json").read_bytes()) == before


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (None, [], "no such file"),
        ("", [], "holds no text"),
        ("one line\n", [], "too short for one batch: it has 3 tokens"),
        ("a b\n" * 20, ["--set", "hiden=3"], "hidden"),
        ("a b\n" * 20, ["--unit", "letter"], "Unknown unit 'letter'"),
        ("a b\n" * 20, ["ptb-smal"], "Did you mean 'ptb-small'"),
        ("a b\n" * 20, ["--labels", "x"], "--labels needs --model"),
    ],
)
def test_train_refuses_with_one_message(cli, tmp_path, content, options, message):
    if content is not None:
        (tmp_path / "text").write_text(content)
    result = cli("train", "--train", tmp_path / "text", "--out", tmp_path / "run", *options)
    assert (result.status, result.out) == (2, "")
    assert message in result.err.splitlines()[-1]


@pytest.mark.parametrize(
    ("recipe", "millions"),
    [
        ("ptb-small", 4.65), ("ptb-medium", 19.8), ("ptb-large", 66.0), ("ptb-tied", 13.3),
        ("ptb-awd-lstm", 24.2), ("char", 9.05), ("default", 2.65), ("demo", 2.23),
    ],
)  # fmt: skip
def test_recipes_build_models_of_their_published_size(recipe, millions):
    trainer = nj.Trainer.from_config(nj.TrainerConfig.from_file(find_config(recipe)), 10_000)
    size = sum(map(math.prod, trainer.network.param_shapes.values()))
    assert size / 1e6 == pytest.approx(millions, rel=0.005)


def vocabulary_after(tmp_path, text, *settings, **options):
    (tmp_path / "train").write_text(text)
    (tmp_path / "valid").write_text("the new cat\n")
    files = tmp_path / "train", tmp_path / "valid"
    tiny = ["hidden=2", "num_layers=1", "batch_size=1", "run.epochs=1"]
    nj.train_language_model(*files, out=tmp_path / "run", settings=[*tiny, *settings], **options)
    return set(nj.Vocabulary.load(tmp_path / "run").words) - {"<eos>", "<unk>"}


@pytest.mark.filterwarnings("error::nerv_jax.errors.NervWarning")
@pytest.mark.parametrize(
    ("text", "words"),
    [("the cat\nthe cat sat\n", "the cat"), ("the <unk>\nthe cat sat\n", "the cat sat")],
    ids=["plain", "with-its-own-unk"],
)
@pytest.mark.slow
def test_the_default_recipe_meets_the_unknown_word_in_training(tmp_path, text, words):
    assert vocabulary_after(tmp_path, text) == set(words.split())


@pytest.mark.parametrize("setting", ["min_count=1", "learn_unknown=false"])
@pytest.mark.slow
def test_a_run_that_keeps_every_word_warns_and_resumes_with_them(tmp_path, setting):
    for settings in ([setting], ["run.epochs=2"]):
        with pytest.warns(nj.errors.NervWarning, match=r"unknown words \(25.00% of its tokens\)"):
            options = {"config": "default", "resume": True}
            words = vocabulary_after(tmp_path, "the cat\nthe cat sat\n", *settings, **options)
        assert words == {"the", "cat", "sat"}


def test_a_text_that_its_vocabulary_does_not_fit_is_refused(cli, run, text, tmp_path):
    (upper := tmp_path / "upper").write_text("BIRDS SING ALOUD\n" * 20)
    (listed := tmp_path / "list").write_text("birds\nsing\naloud\n")
    train = "train", "--out", tmp_path / "new", "--train"
    for command in (
        ("eval", run, upper),
        (*train, upper, "--set", f"vocabulary_file={listed}"),
        (*train, upper, "--set", "min_count=21"),
        (*train, text, "--valid", upper),
    ):
        assert "60 of its 60 tokens are not in the vocabulary" in cli(*command).err
    assert not (tmp_path / "new").exists()


@pytest.mark.filterwarnings("ignore::nerv_jax.errors.NervWarning")
@pytest.mark.slow
def test_the_default_recipe_keeps_rare_words_that_are_most_of_the_text(tmp_path):
    words = "the quick brown fox jumps over a lazy cat"
    assert vocabulary_after(tmp_path, words) == set(words.split())
