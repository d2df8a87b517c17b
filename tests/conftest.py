import functools
import gc
import os
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings

# Tolerances here are those of float32; `make bench` checks the kernels on a GPU.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
# Several simulated devices let sharding be tested anywhere. JAX reads this when it starts.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
# Tiny test models spend their time compiling, and gain nothing from optimised code.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
# Cutting a program into parts for several threads costs a fifth of the time to compile it.
flags = "--xla_cpu_parallel_codegen_split_count=1"
if version("jaxlib").startswith("0.10."):  # XLA stops at a flag that it does not know
    flags += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", flags)
# Tests share what they compile, also with the next run, and leave the user's own cache alone.
os.environ["JAX_COMPILATION_CACHE_DIR"] = str(Path(__file__).parents[1] / ".test_cache")
os.environ["NERV_JAX_CACHE"] = os.environ["JAX_COMPILATION_CACHE_DIR"]
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
# Tracing makes many objects that live on, and the collector would go over them again and again.
gc.set_threshold(200_000, 50, 100)
# Each operation would otherwise be labelled with all of pytest's stack.
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=25,
    database=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("slow") and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip(reason="needs --slow"))


def pytest_collection_finish():
    gc.freeze()  # what is imported by now stays


def pytest_sessionfinish():
    gc.freeze()  # or pytest would go over all of JAX's caches five times


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    from nerv_jax.compiler.frames import with_room

    test, pyfuncitem.obj = pyfuncitem.obj, functools.partial(with_room, pyfuncitem.obj)
    try:
        return (yield)
    finally:
        pyfuncitem.obj = test


def pytest_make_parametrize_id(val, argname):
    """Workers must agree on ids, and bytes may differ between them: gzip's hold the time."""
    return argname if isinstance(val, bytes) else None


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
