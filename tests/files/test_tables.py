import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nerv_jax.errors import FormatError
from nerv_jax.files import tables

WORDS = st.lists(st.text('ab,;"1', min_size=1, max_size=3), unique=True, max_size=5).map(
    lambda some: ["the", "of", "cat", "dog", "to", "it", '"', *some]
)
QUOTING = st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC])


def saved(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue().splitlines()


@given(WORDS, st.sampled_from(",;\t"), QUOTING, st.booleans(), st.booleans())
def test_a_saved_table_gives_its_words(words, separator, quoting, has_header, is_swapped):
    rows = [["word", "id"]] * has_header + [[word, id] for id, word in enumerate(words)]
    rows = [row[::-1] if is_swapped else row for row in rows]
    lines = saved([*rows[:3], ["", ""], *rows[3:], []], delimiter=separator, quoting=quoting)
    assert tables.in_order_of_ids(tables.entries(lines, "t")) == words


@given(WORDS, st.sampled_from(",;"), QUOTING)
def test_a_column_gives_its_words_saved_or_plain(words, separator, quoting):
    lines = saved([[word] for word in words], delimiter=separator, quoting=quoting)
    assert tables.column(lines) == words
    assert tables.column(words) == words
    assert tables.entries(words, "t") is None


@pytest.mark.parametrize("words", [["a", '""'], ['"so"', "so"], [",", '","', "a"], [",", ";"]])
def test_quotes_that_no_writer_needed_are_part_of_a_word(words):
    assert tables.column(words) == words


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("sep=;\nMy words;\n;\nword;share\nthe;0,5\ncat;0,25", ["the", "cat"]),
        (",word,count\n0,the,5\n1,cat,3", ["the", "cat"]),
        ('the,5\n",4\n,,3\n"",2', ["the", '"', ",", '""']),
        ('"so"\t5\nso\t4\nyes 3\nno\t2', ['"so"', "so", "yes", "no"]),
    ],
)
def test_the_column_of_words_is_found(text, words):
    assert [entry.word for entry in tables.entries(text.split("\n"), "t")] == words


def test_a_bad_first_row_is_no_second_header():
    with pytest.raises(FormatError, match="line 2 is 'the,many'"):
        tables.entries(["word,count", "the,many", "a,3", "b,2"], "t")
