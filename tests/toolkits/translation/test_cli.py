import io

import numpy as np
import pytest

from nerv_jax.cli import translation
from nerv_jax.toolkits.translation.moses import n_best_lines
from nerv_jax.toolkits.translation.translator import Translation
from tests.toolkits.translation.support import (
    Plain,
    ids_of,
    make_weights,
    plain_search,
    sentences,
    text_of,
    write_model,
    write_vocabs,
)

WEIGHTS = make_weights()
LINES = [sentences(0, 1)[0], "", "zzz w3", "w4 w9"]


@pytest.fixture
def files(tmp_path):
    (tmp_path / "source").write_text("\r\n".join(LINES), encoding="utf-8-sig")
    return write_model(tmp_path, WEIGHTS), tmp_path / "source", "--vocabs", *write_vocabs(tmp_path)


def searched(line, weights=(1,)):
    return plain_search([Plain(WEIGHTS)] * len(weights), weights, ids_of(line), 4, 1.0)


def test_line_k_of_stdin_gives_line_k_even_if_empty_or_very_long(cli, files, monkeypatch):
    lines = [*LINES[:2], " ".join(sentences(1, 60)), *LINES[2:]]
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("\n".join(lines).encode())))
    result = cli(
        "translate", files[0], *files[2:], "--beam", 4, "--normalize", 1, "--batch-size", 4
    )
    assert result.status == 0
    found = result.out.split("\n")
    assert found[:-1] == [line and text_of(searched(line)[0][0]) for line in lines]


def test_an_n_best_list_of_an_ensemble_counts_on_through_the_file(cli, files, monkeypatch):
    monkeypatch.setattr(translation, "_LINES_AT_ONCE", 2)
    ensemble = "--ensemble", files[0], "--weight", 0.5, "--weight", 2
    result = cli("translate", *files, *ensemble, "--beam", 4, "--normalize", 1, "--n-best")
    rows = [line.split(" ||| ") for line in result.out.splitlines()]
    assert [row[0] for row in rows] == [*"0000", "1", *"2222", *"3333"]
    for row, (ids, score) in zip(rows[-4:], searched(LINES[3], (0.5, 2)), strict=True):
        assert (row[1], float(row[3])) == (text_of(ids), pytest.approx(score, abs=1e-4))
        assert row[2].split()[::2] == ["F0=", "F1="]


def test_alignments_pair_each_word_with_the_source_word_it_attends_to(cli, files):
    result = cli("translate", *files, "--beam", 4, "--normalize", 1, "--alignment")
    ids = searched(LINES[0])[0][0]
    attended = Plain(WEIGHTS).forced(ids_of(LINES[0]), ids)[1].argmax(axis=1)
    pairs = " ".join(f"{s}-{t}" for s, t in sorted((s, t) for t, s in enumerate(attended)))
    assert result.out.splitlines()[:2] == [f"{text_of(ids)} ||| {pairs}", " ||| 0-0"]


def test_a_word_cannot_add_a_field():
    (line,) = n_best_lines([[Translation("a ||| b", -1.5, (-3.0,), np.eye(2)[::-1])]], first=7)
    assert line == "7 ||| a &#124;&#124;&#124; b ||| 0-1 1-0 ||| F0= -3.000000 ||| -1.500000"


def test_score_prints_a_line_for_each_pair(cli, files, tmp_path):
    model, source, *vocabs = files
    (tmp_path / "target").write_text("\n".join(LINES[::-1]) + "\n")
    result = cli("score", model, tmp_path / "target", "--source", source, *vocabs)
    expected = Plain(WEIGHTS).scores(LINES, LINES[::-1])
    np.testing.assert_allclose(np.array(result.out.splitlines(), float), expected, atol=1e-4)
    (tmp_path / "target").write_text("w2\n")
    result = cli("score", model, tmp_path / "target", "--source", source, *vocabs)
    assert result.status == 2
    assert "source has 4 lines and" in result.err
