import doctest
import importlib.util
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from benchmarks import picture
from tests import manual_values

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# The other pages show calls on the reader's own files.
SELF_CONTAINED = ["README", "concepts", "layers", "scan", "training", "language-models"]
SELF_CONTAINED += ["sequences", "standalone", "serving"]
SELF_CONTAINED += ["guests"] * bool(importlib.util.find_spec("torch"))


@pytest.mark.slow
@pytest.mark.filterwarnings("error::nerv_jax.errors.NervWarning")
@pytest.mark.parametrize(
    "page", [p for p in PAGES if p.stem in SELF_CONTAINED], ids=lambda p: p.stem
)
def test_the_python_blocks_of_a_page_give_the_right_values(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    names, results = {"__name__": "__main__"}, []
    for block in blocks:
        exec(compile(block, page.name, "exec"), names)
        results.append((block, SimpleNamespace(**names, printed=capsys.readouterr().out)))

    def after(words):
        return next(result for block, result in results if words in block)

    getattr(manual_values, page.stem.lower().replace("-", "_"))(after)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if b">>> " in p.read_bytes()], ids=lambda p: p.stem
)
def test_the_sessions_of_a_page_give_what_it_shows(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert not doctest.testfile(str(page), module_relative=False, encoding="utf-8").failed


def test_the_examples_in_docstrings_hold():
    sources = [p for p in ROOT.glob("nerv_jax/**/*.py") if b">>> " in p.read_bytes()]
    names = [".".join(p.relative_to(ROOT).with_suffix("").parts) for p in sources]
    results = [doctest.testmod(importlib.import_module(name)) for name in names]
    assert results and not any(result.failed for result in results)


def test_the_picture_shows_the_present_figures():
    drawn = picture.draw(picture.PAGE.read_text(encoding="utf-8"))
    assert picture.FILE.read_text(encoding="utf-8") == drawn, "run python -m benchmarks.picture"


def test_the_picture_takes_the_ratios_of_a_section():
    page = (
        "## One\n\n| Job | Layers | ms | Ratio |\n|---|---|---|---|\n| `a` | GRU 8 | 9 | 0.5 |\n\n"
        "## Two\n\nText.\n\n| Step | Forward | Ratio |\n|---|---|---|\n| b | 2 | 8 |\n"
    )
    assert picture.ratios(page, "One") == {"a: GRU 8": 0.5}
    assert picture.ratios(page, "Two") == {"b": 8}
