import os
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings

# Tolerances here are those of float32; `make bench` checks the kernels on a GPU.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
# Several simulated devices let sharding be tested anywhere. JAX reads this when it starts.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
# Tiny test models spend their time compiling, and gain nothing from optimised code.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
# Commands would otherwise fill the user's own cache, and the tests would depend on what is there.
os.environ["JAX_COMPILATION_CACHE_DIR"] = ""

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=25,
    database=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("quick")


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, and gives its `status`, `out` and `err`."""
    from nerv_jax.cli.app import main

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=stop.value.code or 0, out=out, err=err)

    return run
