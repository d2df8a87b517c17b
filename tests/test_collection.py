import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_two_processes_collect_the_same_tests_as_parallel_workers_must():
    def collected(seed):
        command = [sys.executable, "-m", "pytest", "--collect-only", "-q", "-p", "no:cacheprovider"]
        environment = os.environ | {"PYTHONHASHSEED": seed}
        listing = subprocess.check_output(command, cwd=Path(__file__).parents[1], env=environment)
        return [line for line in listing.splitlines() if b"::" in line]

    first = collected("1")
    assert first and first == collected("2")
