import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_xla_with_its_optimisations_on_gives_the_same_results():
    """XLA reads its flags once, so this takes a process that `conftest.py` has not set up."""
    plain = {k: v for k, v in os.environ.items() if not k.startswith(("JAX_", "XLA_"))}
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "--noconftest", "-q", "tests/optimised.py"],
        cwd=Path(__file__).parents[1],
        env=plain | {"JAX_PLATFORMS": "cpu"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
