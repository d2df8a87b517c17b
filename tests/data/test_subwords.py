"""Vocabularies and language models on the files of `tokenizers` and SentencePiece."""

import gzip
import io
import json
import math
import shutil
import sys

import jax
import numpy as np
import pytest
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st

import nerv_jax as nj
from nerv_jax.errors import DataError, FormatError, MissingFileError, UsageError

TEXT = "the cats sat on the mats\nthe dogs ate the bones\n" * 60
# In a byte-level vocabulary, these stand for the 256 bytes.
BYTES = [chr(c) for c in (*range(33, 127), *range(161, 173), *range(174, 324))]
MERGES = ["t h", "th e", "a t", "Ġ the", "o n"]


def bpe(alphabet=BYTES, added=("<|endoftext|>",), model=(), **settings):
    """A `tokenizer.json`, written out because the library has had no trainers since 1.0."""
    tokens = [*alphabet, *(merge.replace(" ", "") for merge in MERGES)]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    vocab = {token: id for id, token in enumerate(tokens)}
    spec = {
        "version": "1.0",
        "added_tokens": [
            {"id": id, "content": token, "special": True} | flags
            for id, token in enumerate(added, start=len(tokens))
        ],
        "pre_tokenizer": level,
        "decoder": level,
        "model": {"type": "BPE", "vocab": vocab, "merges": MERGES} | dict(model),
    }
    return json.dumps(spec | settings, indent=1, ensure_ascii=False).encode()


def pieces(**options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT.splitlines()), model_writer=model, vocab_size=24,
        model_type="bpe", normalization_rule_name="identity", minloglevel=2, **options,
    )  # fmt: skip
    return model.getvalue()


@pytest.fixture
def load(tmp_path):
    def load(content, name="tokenizer.json", unit="word"):
        (tmp_path / name).write_bytes(content)
        return nj.Vocabulary.load(tmp_path / name, unit)

    return load


def test_sentencepiece_keeps_its_ids_and_marks(load):
    content = pieces()
    vocabulary, own = (
        load(content, "any"),
        sentencepiece.SentencePieceProcessor(model_proto=content),
    )
    assert (len(vocabulary), vocabulary.unit) == (24, "subword")
    assert list(vocabulary.encode("the mast\n\n")) == [*own.encode("the mast"), *[own.eos_id()] * 2]
    assert vocabulary.split("the mast") == own.encode("the mast", out_type=str)
    assert vocabulary.decode(vocabulary.encode(TEXT)) == TEXT
    assert nj.Corpus.from_lines("the q cat x", vocabulary).unknown == 2


def test_a_tokenizer_keeps_its_ids_and_gets_the_marks_that_it_lacks(load):
    vocabulary = load(bpe())
    assert list(vocabulary.encode("the the")) == [257, 259, 261]
    assert vocabulary.words[261:] == ("<|endoftext|>", "<unk>")
    assert load(bpe(added=["<pad>"])).words[261:] == ("<pad>", "<unk>", "<eos>")
    assert load(pieces(eos_id=-1)).eos_id == 24


@given(st.text(st.characters(codec="utf-8", exclude_characters="\r\n")), st.integers(0, 9))
def test_bytes_spell_any_text_and_go_on_from_any_prompt(load, line, cut):
    vocabulary = load(bpe())
    assert vocabulary.decode(vocabulary.encode([line])) == line + "\n"
    assert vocabulary.continued(line[:cut], vocabulary.encode([line[cut:]])) == line + "\n"


@pytest.mark.parametrize("prompt", ["the", "the ", "a\nthe"])
def test_one_space_follows_a_prompt_before_a_new_word(load, prompt):
    vocabulary = load(pieces())
    assert vocabulary.continued(prompt, vocabulary.encode("cats")) == f"{prompt.strip()} cats\n"


def test_a_tokenizers_settings_do_not_cut_pad_wrap_or_vary_a_line(load):
    padding = {"strategy": {"Fixed": 50}, "direction": "Right", "pad_id": 0, "pad_type_id": 0}
    set_up = bpe(
        model={"dropout": 0.9},
        truncation={"max_length": 3, "strategy": "LongestFirst", "stride": 0},
        padding=padding | {"pad_token": "!"},
        post_processor={"type": "BertProcessing", "sep": ["!", 0], "cls": ["#", 2]},
    )
    assert list(load(set_up).encode(TEXT)) == list(load(bpe()).encode(TEXT))


def test_characters_that_a_tokenizer_would_drop_count_as_unknown(load):
    vocabulary = load(bpe("theaonĠ", pre_tokenizer=None, decoder=None))
    assert vocabulary.split("thexat<|endoftext|>") == ["the", "<unk>", "at", "<|endoftext|>"]
    assert vocabulary.eos_id == 12


def test_a_tokenizer_is_the_same_however_it_is_saved(load, tmp_path):
    windows = bpe().decode().replace("\n", "\r\n").encode("utf-16")
    assert load(gzip.compress(windows), "T.JSON.gz") == load(bpe()) != load(bpe(decoder=None))
    for vocabulary in (load(bpe()), load(gzip.compress(pieces()))):
        vocabulary.save(tmp_path / "saved.json", overwrite=True)
        assert {nj.Vocabulary.load(tmp_path / "saved.json")} == {vocabulary}


def test_the_cache_tells_apart_tokenizers_with_the_same_tokens(load, tmp_path):
    (tmp_path / "text").write_text("THE\n")
    sizes = [
        nj.Corpus.read(tmp_path / "text", load(content), cache=tmp_path / "cache").size
        for content in (bpe(), bpe(normalizer={"type": "Lowercase"}))
    ]
    assert sizes == [4, 2]


def test_a_sentencepiece_model_that_is_cut_among_its_pieces_is_refused(load):
    content = pieces()
    for size in range(20, 80):
        with pytest.raises(FormatError, match="SentencePiece model is damaged or cut"):
            load(content[:size], "m.model")


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (bpe()[:99], "t.json", "no saved vocabulary or tokenizer .*line"),
        (b'{"the": 0, "model": 1}', "vocab.json", "name the tokenizer.json"),
        (b"<unk>\t0\n", "m.vocab", "the .model file of SentencePiece"),
        (bpe(decoder={"type": "Later"}), "t.json", "tokenizers .* cannot read it"),
        (bpe(added=[], model={"vocab": {"a": 10**6}, "merges": []}), "t.json", "cannot read it"),
    ],
)
def test_what_is_no_tokenizer_is_refused(load, content, name, message):
    with pytest.raises(FormatError, match=f"{name}: .*{message}"):
        load(content, name, "subword")


def test_a_line_that_a_tokenizer_cannot_encode_is_named(load):
    model = {"type": "Unigram", "vocab": [["a", -1.0]], "unk_id": None}
    vocabulary = load(json.dumps({"version": "1.0", "added_tokens": [], "model": model}).encode())
    with pytest.raises(DataError, match="cannot encode 'ab'"):
        vocabulary.encode("ab")


def test_a_missing_file_or_library_is_named(load, monkeypatch):
    with pytest.raises(UsageError, match="Subwords come from a file"):
        nj.Vocabulary.build(TEXT, "subword")
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(UsageError, match=r"nerv-jax\[subwords\]"):
        load(bpe())


def test_letters_are_not_fused_with_a_model_of_subwords(load):
    vocabulary, network = load(pieces()), nj.language_model(24, 2, 1)
    model = nj.Model(network, network.init(jax.random.key(0)))
    with pytest.raises(UsageError, match="Letters cannot spell"):
        nj.ctc_decode(
            np.zeros((2, 3)), beam=2, language_model=model, vocabulary=vocabulary, symbols="_a "
        )


@pytest.mark.slow
@pytest.mark.parametrize(("name", "make"), [("tokenizer.json", bpe), ("tokenizer.model", pieces)])
def test_a_run_trains_scores_samples_and_resumes_with_its_own_copy(cli, tmp_path, name, make):
    file, text, run = tmp_path / name, tmp_path / "text", tmp_path / "first"
    file.write_bytes(make())
    text.write_text(TEXT)
    vocabulary = nj.Vocabulary.load(file)
    settings = "hidden=32 num_layers=1 dropout=0 batch_size=4 opt_config.learning_rate=0.02"
    options = [f"--set={s}" for s in (*settings.split(), "independent_sentences=true")]
    train = "train", "--train", text, "--out"
    assert cli(*train, run, "--tokenizer", file, "--unit", "char").status == 2
    assert (
        cli(*train, run, "--tokenizer", file, "--epochs", 7, "--set=chunk_size=9", *options).status
        == 0
    )
    file.unlink()
    run = shutil.move(run, tmp_path / "moved")

    assert "epoch 8" in cli(*train, run, "--resume", "--epochs", 8).out
    assert nj.Vocabulary.load(run) == nj.Vocabulary.load(run / name) == vocabulary
    result = json.loads(cli("eval", run, text, "--json").out)
    assert result["tokens"] == len(vocabulary.encode(TEXT)) and result["perplexity"] < 1.2
    total = sum(map(float, cli("score", run, text).out.split()))
    assert math.exp(-total / result["tokens"]) == pytest.approx(result["perplexity"], rel=1e-4)
    for prompt in ("the dogs", "the dogs ate the b"):
        drawn = cli("sample", run, "--prompt", prompt, "--temperature", 0).out
        assert drawn.startswith("the dogs ate the bones\nthe ")

    with pytest.raises(MissingFileError):
        nj.train_language_model(text, out=run, resume=True, settings=["vocabulary_file=other"])
