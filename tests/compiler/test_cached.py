"""The library's programs and kernels on disk. A new `CachedJit` stands for a new process."""

import gc
import os
import subprocess
import sys
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nerv_jax as nj
from nerv_jax.compiler import cached
from nerv_jax.compiler.cached import CachedJit
from nerv_jax.files import cache
from tests.support import compilations

X = np.arange(4, dtype=np.float32)


@pytest.fixture(autouse=True)
def place(tmp_path, monkeypatch):
    """Our cache is in use, as when JAX's is not set."""
    monkeypatch.setenv(cache.VARIABLE, str(tmp_path))
    theirs = jax.config.jax_compilation_cache_dir
    set_jax_cache(None)
    yield tmp_path / "nerv-jax"
    set_jax_cache(theirs)


def set_jax_cache(folder):
    from jax.experimental.compilation_cache import compilation_cache

    compilation_cache.set_cache_dir(folder)
    compilation_cache.reset_cache()


def anew(function, *arguments, **options):
    """The result, and how many programs it took to compile."""
    with compilations() as names:
        return CachedJit(lambda *given: function(*given), **options)(*arguments), len(names)


def test_a_program_is_compiled_once_and_again_if_it_is_damaged(place):
    def run():
        found, count = anew(lambda n, x: {"y": x * n}, 3, X, static=1)
        np.testing.assert_array_equal(found["y"], 3 * X)
        assert jax.typeof(found["y"]) == jax.typeof(X)
        return count

    assert [run(), run()] == [1, 0]
    (entry,) = place.iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert [run(), run()] == [1, 0]
    cache.write(entry.name, b'["cpu", [0]]\nwhole, but not a program')
    assert [run(), run()] == [1, 0]


def test_programs_that_look_alike_are_told_apart():
    assert anew(lambda a, b: a + 1, X, -X)[0][1] == 2
    assert anew(lambda a, b: b + 1, X, -X)[0][1] == 0
    for value in (1, 2):
        table = np.zeros(100_000, np.float32)
        table[54_321] = value
        key = jax.random.key(value)

        def look(n, table=table):
            return jnp.asarray(table)[n]

        def nested(n, look=look):
            return jax.lax.cond(n > 0, jax.jit(look), lambda _: 0.0, n)

        def looped(n, look=look):
            return nj.scan(lambda total, _: (total + look(n) / 2, None), 0.0, length=2)[0]

        assert [anew(function, 54_321)[0] for function in (look, nested, looped)] == [value] * 3
        assert anew(lambda n, key=key: jax.random.key_data(key)[n], 1)[0] == value
        counter = jax.new_ref(jnp.float32(value))
        assert anew(lambda counter=counter: counter[...])[0] == value
    assert [anew(lambda x: x, x)[0].weak_type for x in (1.0, np.float32(1))] == [True, False]


def test_a_kept_program_runs_where_its_arguments_lie():
    devices = jax.devices()
    places = [devices[0], devices[-1]] + [
        jax.NamedSharding(jax.sharding.Mesh(np.array(order), "a"), jax.P("a"))
        for order in (devices, devices[::-1])
    ]
    shared = CachedJit(lambda x: x + 1)
    for wanted in (1, 0):
        found, count = anew(lambda x: x + 1, X)
        assert (found.committed, count) == (False, wanted)
        with jax.default_device(devices[1]):
            assert anew(lambda x: x + 1, X)[0].devices() == shared(X).devices() == {devices[1]}
        for x in (jax.device_put(X, where) for where in places):
            found, count = anew(lambda x: x + 1, x)
            assert (found.sharding, found.committed, count) == (x.sharding, True, wanted)
            assert shared(x).sharding == x.sharding
            np.testing.assert_array_equal(found, X + 1)


def test_a_kept_program_takes_and_gives_keys():
    key = jax.random.key(3)
    (first, _), (second, count) = (anew(jax.random.fold_in, key, 1) for _ in range(2))
    assert count == 0 and jax.typeof(second) == jax.typeof(key) and first == second


def test_another_processor_version_or_flag_compiles_again(monkeypatch):
    assert [anew(jnp.negative, X)[1] for _ in range(2)] == [1, 0]
    for change in (
        lambda: monkeypatch.setattr(cached, "_processor", lambda: "another"),
        lambda: monkeypatch.setattr(cached.jaxlib, "__version__", "99"),
        lambda: monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=true"),
    ):
        change()
        assert anew(jnp.negative, X)[1] == 1


def test_the_users_own_settings_win(place, tmp_path):
    set_jax_cache(str(tmp_path / "theirs"))
    anew(jnp.negative, X)
    assert any((tmp_path / "theirs").iterdir())
    set_jax_cache(None)
    jax.config.update("jax_enable_compilation_cache", False)
    try:
        anew(jnp.negative, X)
    finally:
        jax.config.update("jax_enable_compilation_cache", True)
    assert not place.exists()


def test_a_program_that_calls_python_is_not_kept(place):
    for function in (np.negative, np.square):
        found, _ = anew(lambda x, own=function: jax.pure_callback(own, jax.typeof(x), x), X)
        np.testing.assert_array_equal(found, function(X))
    assert not place.exists()


def test_it_is_jit_under_transformations_and_for_debugging():
    root = CachedJit(jnp.sqrt)
    assert jax.grad(root)(4.0) == 0.25
    assert "sqrt" in str(jax.make_jaxpr(lambda: root(X))())
    with jax.debug_nans(), pytest.raises(FloatingPointError):
        root(-X)
    product = CachedJit(lambda x: x * 2.0)
    with jax.enable_x64():
        assert product(X.astype(float)).dtype == np.float64
    assert product(X.astype(float)).dtype == np.float32


def test_a_program_is_freed_with_jaxs_caches():
    function = CachedJit(lambda x: x + 1)
    function(X)
    (programs,) = function._programs.values()
    (compiled,) = [weakref.ref(future.result()) for future in programs.values()]
    del programs
    function._jitted.clear_cache()
    jax.clear_caches()
    gc.collect()
    assert compiled() is None


JOB = """
import jax, numpy as np, nerv_jax as nj
from nerv_jax.native import machine
from tests.support import compilations
key, kernels, make = jax.random.key(0), [], machine.object_code
machine.object_code = lambda *given, **more: kernels.append(1) or make(*given, **more)
xs = [np.sin(np.arange(3 * n, dtype="f4")).reshape(n, 3) for n in range(5, 30, 3)]
network = nj.sequential(gru=nj.layers.GRU(3, 8), out=nj.layers.Affine(8, 3))
with compilations() as programs:
    trainer = nj.Trainer(network, nj.optim.adam(0.01), loss=lambda y, x, _: ((y - x) ** 2).sum(-1))
    data = nj.batch_sequences(xs, xs, 4)
    model = trainer.model(trainer.fit(trainer.init(key), data, data, epochs=2)[0])
    print(model(xs[0]).sum(), model.predict(xs, batch_size=4)[-1].sum())
print(len(programs), len(kernels))
"""


@pytest.mark.slow
def test_processes_share_the_cache_and_a_later_one_compiles_nothing(place):
    settings = {name: value for name, value in os.environ.items() if "COMPILATION" not in name}

    def at_once(count):
        command, pipe = [sys.executable, "-W", "error", "-c", JOB], subprocess.PIPE
        jobs = [
            subprocess.Popen(command, env=settings, stdout=pipe, text=True) for _ in range(count)
        ]
        return [job.communicate()[0].splitlines() for job in jobs]

    (result, counts), (other, _) = at_once(2)
    assert other == result and counts != "0 0" and at_once(1) == [[result, "0 0"]]
    for entry in place.iterdir():
        entry.write_bytes(entry.read_bytes()[::-1])
    assert at_once(1)[0][0] == result


def test_a_thread_that_outlives_the_main_one_still_compiles():
    script = """
import threading
from nerv_jax.compiler.cached import CachedJit

def serve():
    threading.main_thread().join()
    print(CachedJit(lambda x: x + 1)(2))

threading.Thread(target=serve).start()
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert done.stdout == "3\n", done.stderr
