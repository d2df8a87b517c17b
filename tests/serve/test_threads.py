"""A stream's helpers: the same results with any number, no work when idle, and none missed."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import nerv_jax as nj
from nerv_jax.native import pool
from tests.native.harness import between_guards
from tests.serve.networks import on_road
from tests.support import L, assert_close, chain, normal

X = normal(0, 40, 2, 64)


@pytest.fixture(scope="module")
def model():
    network = chain(L.GRU(64, 500), L.Affine(500, 300))
    return nj.Model(network, network.init(jax.random.key(0)))


def in_frames(stream):
    return np.concatenate([stream(X[start : start + 2]) for start in range(0, len(X), 2)])


def test_threads_change_no_result_also_beside_each_other(model):
    alone, helped = (on_road(model, "native", 2, threads=count) for count in (1, 3))
    assert "on one thread" in alone.describe() and "on 3 threads" in helped.describe()
    expected = in_frames(helped.copy())
    assert pool._pool()._words[0] >= 2
    assert_close(expected, in_frames(alone))
    with ThreadPoolExecutor(6) as callers:
        found = list(callers.map(in_frames, [helped.copy() for _ in range(12)]))
    assert_close(found, [expected] * 12, 0)


@pytest.mark.parametrize("threads", [2, 3])
def test_threads_relay_a_long_piece_through_small_layers(threads):
    network = chain(
        L.Splice(8, [-1, 1]), L.LSTM(16, 90), L.GRU(90, 100), L.LSTM(100, 90), L.Affine(90, 5)
    )
    model, x = nj.Model(network, network.init(jax.random.key(0))), normal(0, 333, 8)
    stream = on_road(model, "native", threads=threads)
    assert f"on {threads} threads that share the layers" in stream.describe()
    first, *others = (np.concatenate([stream(x), stream.flush()]) for _ in range(6))
    assert_close(first, model.predict([x])[0])
    assert_close(others, [first] * 5, 0)
    weights = stream._programs.weights
    fixed = weights.step.fixed_arguments(
        [model.params[id] for id, _ in stream._programs._recipe.kinds]
    )
    states = [np.zeros(value.shape, value.dtype) for value in weights.step.step.states]
    own = dict(zip(weights.step.step.states, states, strict=True))
    frames = x[:77, None], np.ones((77, 1), np.int32), np.zeros((77, 1), np.int32)
    own |= zip(weights.step.step.frames, frames, strict=True)
    given = [
        own.get(part.value, array) for part, array in zip(weights.step.sources, fixed, strict=True)
    ]
    assert_close(
        between_guards(weights.step.kernel, given, 77, False)[len(states)][1:, 0], first[:76]
    )


def test_idle_helpers_go_to_sleep_and_wake_again(model):
    stream, words = on_road(model, "native", 2, threads=3), pool._pool()._words
    for _ in range(2):
        in_frames(stream)
        deadline = time.monotonic() + 60
        while any(words[(1 + n) * pool._SLOT_WORDS] != pool._ASLEEP for n in range(words[0])):
            assert time.monotonic() < deadline, "a helper is still awake"
            time.sleep(0.01)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_stream_goes_on_in_a_forked_child():
    program = """
import os, jax, numpy as np, nerv_jax as nj
network = nj.sequential(cell=nj.layers.GRU(64, 500))
stream = nj.Model(network, network.init(jax.random.key(0))).stream(threads=2)
x = np.ones((1, 64), np.float32)
run = lambda: np.concatenate([stream(x) for _ in range(50)])
expected = run()
stream.reset()
if not os.fork():
    os._exit(int(not np.array_equal(run(), expected)))
assert os.wait()[1] == 0 and np.array_equal(run(), expected)
"""
    subprocess.run(
        [sys.executable, "-c", program], check=True, timeout=300, cwd=Path(__file__).parents[2]
    )


@pytest.mark.parametrize(("with_helpers", "most"), [(0.5, 0.55), (30, 1.15)])
def test_helpers_are_left_out_while_they_slow_the_calls(monkeypatch, with_helpers, most):
    """On a made-up clock, by which a call alone takes a millisecond."""
    now = [0.0]

    def run(steps, start=0, address=0):
        now[0] += 1e-3 * (with_helpers if start else 1)

    monkeypatch.setattr(pool, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    pace = pool.Pace(1, 0)
    for _ in range(10_000):
        pace.run(SimpleNamespace(run=run), 1)
    assert now[0] < 10 * most


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        ({"cpu.max": "max 100000\n"}, 8),
        ({"cpu.max": "250000 100000\n"}, 2),
        ({"cpu.max": "50000 100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 8),
        ({"cpu/cpu.cfs_quota_us": "300000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 3),
    ],
)
def test_a_containers_quota_limits_the_threads(monkeypatch, tmp_path, files, cores):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(pool, "_GROUPS", tmp_path)
    assert pool.usable_cores(8) == cores
