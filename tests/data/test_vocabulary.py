import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nerv_jax as nj
from nerv_jax.errors import DataError, FormatError

TEXT = "b a c a\n\na b d\n"


def test_tokens_are_ranked_by_count_and_limited():
    assert nj.Vocabulary.build(TEXT).words == ("<eos>", "a", "b", "c", "d", "<unk>")
    assert nj.Vocabulary.build(TEXT, min_count=2).words == ("<eos>", "a", "<unk>", "b")
    assert nj.Vocabulary.build(TEXT, max_words=3).words == ("<unk>", "<eos>", "a")


@given(st.lists(st.text(st.characters(exclude_characters="\r\n")), min_size=1))
def test_characters_survive_encoding_and_saving(tmp_path, lines):
    vocabulary = nj.Vocabulary.build(lines, "char")
    vocabulary.save(tmp_path / "v.json", overwrite=True)
    loaded = nj.Vocabulary.load(tmp_path / "v.json")
    assert loaded.decode(vocabulary.encode(lines)) == "\n".join(lines) + "\n"


def test_a_users_list_may_have_counts_and_blank_lines_but_no_repeats(tmp_path):
    (tmp_path / "v.txt").write_text("yes 10\n\nnull\t3\n")
    assert nj.Vocabulary.load(tmp_path / "v.txt").words == ("yes", "null", "<eos>", "<unk>")
    (tmp_path / "v.txt").write_text("a\nb\na\n")
    with pytest.raises(FormatError, match=r"v\.txt.*'a' twice"):
        nj.Vocabulary.load(tmp_path / "v.txt")


def test_a_corpus_is_cached_until_its_file_changes(tmp_path):
    path, vocabulary = tmp_path / "text", nj.Vocabulary(["<eos>", "a", "b"])
    path.write_text(TEXT)
    for cache in (None, tmp_path / "cache", tmp_path / "cache"):
        corpus = nj.Corpus.read(path, vocabulary, cache=cache)
        assert corpus.tokens.tolist() == [0, 2, 1, 3, 1, 0, 0, 1, 2, 3, 0]
        assert (corpus.offsets.tolist(), corpus.unknown) == ([0, 5, 6, 10], 2)
    assert isinstance(corpus.tokens, np.memmap) and len(list(cache.iterdir())) == 1
    path.write_text(" \n\n")
    with pytest.raises(DataError, match="holds no text"):
        nj.Corpus.read(path, vocabulary, cache=cache)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("text", "unit", "tokens"),
    [
        ("      5 the\n     13 7\n", "word", ["the", "7"]),
        ('word,count\nthe,5\n",",3\n1,000,2\n<s>\n', "word", ["the", ",", "1,000", "<s>"]),
        ("the;5\n;;3\n", "word", ["the", ";"]),
        ('"word","count"\n"the","5"\n,\n"a","3"\n', "word", ["the", "a"]),
        ("word, n, rank\nthe, 5, 1\ncat, 3, 2\n", "word", ["the", "cat"]),
        ("the,5,1\ncat,3,\n", "word", ["the", "cat"]),
        ("5,the\n3,cat\n", "word", ["the", "cat"]),
        ("word\tcount\n7\t5\nthe\t0.5\n", "word", ["7", "the"]),
        ("the\n1,000\ncat noun\n", "word", ["the", "1,000", "cat"]),
        ("1,000\n2,000\n", "word", ["1,000", "2,000"]),
        ('the\n","\n""""\n""\n"1,000"\n', "word", ["the", ",", '"', "1,000"]),
        ('the\n,\n"\n""\n"so"\n', "word", ["the", ",", '"', '""', '"so"']),
        ('the\t5\n""""\t3\n\t\n', "word", ["the", '"']),
        ("the;;\n;;\ncat;;\n", "word", ["the", "cat"]),
        ("a 5\n  4\n3\t3\n", "char", ["a", " ", "3"]),
        ("a \n \nb\t\n<s>\n", "char", ["a", " ", "b", "<s>"]),
        ("     12 a\n      9  \n      3 5\n", "char", ["a", " ", "5"]),
        ('a,5\n",",3\n', "char", ["a", ","]),
    ],
)
def test_counts_in_a_list_are_no_tokens(tmp_path, text, unit, tokens):
    (tmp_path / "v.txt").write_text(text)
    assert nj.Vocabulary.load(tmp_path / "v.txt", unit).words == (*tokens, "<eos>", "<unk>")


def test_words_in_a_list_of_characters_are_refused(tmp_path):
    (tmp_path / "v.txt").write_text("a\nthe\n")
    with pytest.raises(FormatError, match="'the' is not one character"):
        nj.Vocabulary.load(tmp_path / "v.txt", "char")


def test_a_line_that_does_not_fit_its_table_is_named(tmp_path):
    (tmp_path / "v.csv").write_text("the,5\n\ncat,n/a\na,1\n")
    with pytest.raises(FormatError, match=r"v\.csv: .*line 3 is 'cat,n/a'"):
        nj.Vocabulary.load(tmp_path / "v.csv")
