import gzip
import json
import pickle

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from nerv_jax.errors import FormatError, NervWarning
from nerv_jax.toolkits.translation.model.vocabulary import WordIds

TYPED = ["null", "yes", "no", "on", "true", "1", "1.0", "007", "1e3", "<<", "2016-08-11", "=", "-"]


def load(folder, name, text, encoding="utf-8"):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode(encoding))
    return WordIds(folder / name)


def assert_words(vocabulary, words):
    assert vocabulary.size == len(words)
    assert vocabulary.encode(" ".join(words), len(words)).tolist()[:-1] == list(range(len(words)))
    assert vocabulary.decode(range(len(words))) == " ".join(words)


@pytest.mark.parametrize(
    ("end", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-16"), ("\r", "utf-8")]
)
def test_unquoted_words_stay_text(tmp_path, end, encoding):
    words = ["</s>", "<unk>", *TYPED, "a\x85b", "\u2028", "\xa0", "x" * 2000, "a:b", "c#", "日本"]
    lines = [f"{word}: {id}" for id, word in enumerate(words)]
    assert_words(load(tmp_path, "v.yml", end.join(lines), encoding), words)
    assert_words(load(tmp_path, "v.txt", end.join(words) + end, encoding), words)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("v.txt", "</s>\n<unk>\nü\n"),
        ("v.txt.gz", "</s>\n<unk>\nü\n"),
        ("v.YML.gz", "ü: 2\n</s>: 0\n<unk>: 1"),
        ("v.json.gz", '{"ü": 2, "</s>": 0, "<unk>": 1}'),
    ],
)
def test_a_gzipped_vocabulary_reads_as_the_plain_one(tmp_path, name, text):
    assert_words(load(tmp_path, name, gzip.compress(text.encode())), ["</s>", "<unk>", "ü"])


def test_quotes_escapes_explicit_keys_and_comments(tmp_path):
    text = '---\n# words\n</s>: 0  # end\n<unk>: 1\n"\\x84\\"": 2\n\'it\'\'s\': 3\n? "#"\n: 4\n'
    assert_words(load(tmp_path, "v.yaml", text), ["</s>", "<unk>", '\x84"', "it's", "#"])


WORDS = st.text(st.characters(codec="utf-8", exclude_characters=" \r\n\0"), min_size=1, max_size=4)


@given(st.lists(WORDS | st.sampled_from([*TYPED, *"?:#{[,'\"%@`|>~!&*"]), unique=True))
def test_what_other_writers_wrote_is_read_back(tmp_path, some):
    words = ["eos", "UNK", *(word for word in some if word not in ("eos", "UNK"))]
    ids = {word: id for id, word in enumerate(words)}
    assert_words(load(tmp_path, "v.json", json.dumps(ids)), words)
    for flow in (False, True):
        assert_words(load(tmp_path, "v.yml", yaml.safe_dump(ids, default_flow_style=flow)), words)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("v.json", '{"eos": 0, "UNK": 1, "</s>": 2, "<unk>": 3}', (0, 1)),
        ("v.json", '{"<EOS>": 0, "<UNK>": 1}', (0, 1)),
        ("v.json", '{"<eos>": 0, "[UNK]": 1}', (0, 1)),
        ("v.yml", "a: 2\n</s>: 3", (0, 1)),
        ("v.yml", "a: 0\nb: 1\n<unk>: 2\n</s>: 3", (3, 2)),
        ("v.vocab", "<unk>\n<s>\n</s>\n", (2, 0)),
    ],
)
def test_the_ids_of_eos_and_unk(tmp_path, name, text, expected):
    vocabulary = load(tmp_path, name, text)
    assert (vocabulary.eos, vocabulary.unk) == expected


def test_only_spaces_split_and_ids_beyond_the_model_are_unknown(tmp_path):
    vocabulary = load(tmp_path, "v.json", '{"eos": 0, "UNK": 1, "a": 2, "x\\ny": 3, "rare": 5}')
    assert vocabulary.encode("  a a\xa0a rare  a\r\n", 5).tolist() == [2, 1, 1, 2, 0]
    assert vocabulary.decode([2, 4, 3]) == "a UNK x y"


def test_a_word_that_is_not_utf8_is_kept_and_reported(tmp_path):
    with pytest.warns(NervWarning, match="line 3: a word is not UTF-8"):
        vocabulary = load(tmp_path, "v.yml", b"</s>: 0\n<unk>: 1\n\xe4: 2\nb: 3\n\xc3\xbc: 4\n")
    assert vocabulary.decode([2, 3]).encode(errors="surrogateescape") == b"\xe4 b"


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("v.pkl", pickle.dumps({"eos": 0}), "pickles are never loaded"),
        ("v.txt", b"</s>\n<unk>\nf\xfcr\nb\n", "line 3: .* Latin-1"),
        ("v.json", '{"eos": 0, "the": 1}', "id 1 belongs to the word 'the'"),
        ("v.json", '{"the": 0, "UNK": 1}', "id 0 belongs to the word 'the'"),
        ("v.csv", "</s>,9\n<unk>,4\n", "not the ids 0 to 1"),
        ("v.csv", "word\n</s>\n<unk>\na\n", "'word' looks like a heading"),
        ("v.txt", "</s>\n \n<unk>\n", "line 2 is empty"),
        ("v.txt", "</s>\n<unk>\na\na\n", "line 4: 'a' has the ids 2 and 3"),
        ("v.txt", "</s>: 0\n<unk>: 1\n", "no line '</s>'"),
        ("v.txt", b"a\0b\0", "binary data"),
        ("v.yml", "</s>: 0\nword: two\n", "line 2: the id of 'word' is 'two'"),
        ("v.yml", "</s>: 0\nword\n", "line 2: this is no word with an id"),
        ("v.yml", '</s>: 0\n"word: 1\n', "not valid YAML.*line 2"),
        ("v.yml", "", "holds no words"),
        ("v.json", '{"a": -1}', "the id of 'a' is -1"),
        ("v.json", '["a"]', "one object from word to id"),
        ("v.json", '{"a": 1', "not valid JSON"),
    ],
)
def test_a_bad_vocabulary_is_refused(tmp_path, name, text, message):
    with pytest.raises(FormatError, match=f"{name}.*{message}"):
        load(tmp_path, name, text)


def test_later_nematus_has_its_unknown_word_after_go(tmp_path):
    words = ["<EOS>", "<GO>", "<UNK>", "a", "<unk>", "</s>"]
    as_json = json.dumps({word: id for id, word in enumerate(words)})
    for name, text in (("v.json", as_json), ("v.txt", "\n".join(words))):
        vocabulary = load(tmp_path, name, text)
        assert vocabulary.encode("a zebra <unk>", 4).tolist() == [3, 2, 2, 0]
        assert vocabulary.decode([9]) == "<UNK>"


@pytest.mark.parametrize(
    "text",
    [
        '</s>\n<unk>\n,\n"\n',
        '</s>\n<unk>\n","\n""""\n',
        'word;id\n"""";3\n</s>;0\n;\n<unk>;1\n,;2\n',
    ],
)
def test_a_list_reads_alike_from_a_spreadsheet(tmp_path, text):
    assert_words(load(tmp_path, "v.csv", text), ["</s>", "<unk>", ",", '"'])


@pytest.mark.parametrize("line", ["the 5", "the\t-3.5", "   5 the"])
def test_a_list_with_counts_is_refused(tmp_path, line):
    with pytest.raises(FormatError, match=r"line 3: .* a word with a number"):
        load(tmp_path, "v.txt", f"</s>\n<unk>\n{line}\n")
