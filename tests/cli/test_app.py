import os
import subprocess
import sys

import numpy as np
import pytest

import nerv_jax as nj


def test_version(cli):
    assert cli("--version").out == f"nerv-jax {nj.__version__}\n"


@pytest.mark.slow
def test_results_are_utf8_in_any_locale(tmp_path):
    np.savez(tmp_path / "a.npz", größe=np.ones(1))
    command = [sys.executable, "-m", "nerv_jax", "inspect", tmp_path / "a.npz"]
    output = subprocess.check_output(command, env={**os.environ, "PYTHONIOENCODING": "ascii"})
    assert "größe".encode() in output
