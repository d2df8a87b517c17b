import re
import runpy
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

FOLDER = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize(
    "path", sorted(set(FOLDER.glob("*.py")) - {FOLDER / "demo.py"}), ids=lambda path: path.stem
)
def test_an_examples_own_check_of_learning_passes(path):
    if "torch" in path.stem:
        pytest.importorskip("torch")
    runpy.run_path(str(path))


def test_the_demo_learns_and_prints_a_sample(capsys):
    runpy.run_path(str(FOLDER / "demo.py"))
    report, sample = capsys.readouterr().out.split("A sample:\n")
    first, *_, last = map(float, re.findall(r"validation perplexity (\S+)", report))
    assert last < 0.7 * first
    assert sample.startswith("the ") and len(set(sample.split())) > 20
