import runpy
from pathlib import Path

import pytest

EXAMPLES = sorted(Path(__file__).parents[1].glob("examples/*.py"))


@pytest.mark.parametrize("path", [p for p in EXAMPLES if p.stem != "demo"], ids=lambda p: p.stem)
def test_an_example_is_short_and_its_own_check_of_learning_passes(path):
    source = path.read_text()
    assert len(source.splitlines()) <= 30 and "\nassert " in source
    runpy.run_path(str(path))
