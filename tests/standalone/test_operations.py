"""All that the native loop holds, in C."""

import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import nerv_jax as nj
from nerv_jax.compiler.rules.angles import FORMULAS
from tests.compiler.generated_steps import NATIVE
from tests.native.test_arithmetic import EDGES, EXACT, X, everything
from tests.standalone.machines import HOSTS, results_on
from tests.support import L, chain, normal

pytestmark = pytest.mark.slow
NAMES = list(NATIVE)
ALL = [*HOSTS, "aarch64", "wasm"]


def assert_agree(machines, folder, function, frames, **limits):
    """`function` takes one frame and gives a list of arrays."""

    def flat(x):
        return jnp.concatenate([jnp.ravel(y).astype(float) for y in function(x)])

    expected = np.array(list(map(jax.jit(flat), frames)))
    layer = L.Lambda(
        lambda x: flat(x.ravel()).reshape(*x.shape[:-1], -1), len(frames[0]), len(expected[0])
    )
    model = nj.Model(chain(layer), nj.ParamRepo({}))
    for (found,) in results_on(machines, folder, model, [np.array(frames)]):
        np.testing.assert_allclose(found, expected, **limits)


def weight(*shape):
    return normal(zlib.crc32(str(shape).encode()), *shape) / max((1, *shape[-2:-1])) ** 0.5 / 2


@pytest.mark.parametrize("part", range(len(ALL)))
def test_each_operation_of_the_generated_steps(part, tmp_path):
    def operations(x):
        return [NATIVE[name](weight, *x.reshape(2, 3, 18)) for name in NAMES[part :: len(ALL)]]

    assert_agree([ALL[part]], tmp_path, operations, normal(part, 4, 108), rtol=3e-5, atol=3e-5)


def test_infinities_nan_and_zeros(tmp_path):
    assert_agree(
        ["plain", HOSTS[-1], "aarch64", "wasm"],
        tmp_path,
        everything,
        np.float32([EDGES]),
        rtol=2e-6,
        atol=1e-37,
    )


def test_functions_are_as_exact_without_fused_multiply_adds(tmp_path):
    def functions(x):
        rare = [getattr(lax, name) for name in (*FORMULAS, "cbrt") if name != "atan2"]
        return [function(x) for function in (*EXACT, *rare)] + [lax.nextafter(x, 1 - x)]

    frames = X[abs(X) < 9][::4][:1200].reshape(-1, 12)
    assert_agree(["sse2", "wasm"], tmp_path, functions, frames, rtol=2e-6)


def test_integers_and_narrow_floats(tmp_path):
    def conversions(x):
        found = [x.astype(dtype) for dtype in (jnp.float16, jnp.bfloat16)]
        found.append(jnp.roll(found[0], 1) @ np.eye(len(x), dtype=np.float16)[:, :1])
        for dtype in (np.int8, np.uint16, np.int32, np.uint32):
            a, b = x.astype(dtype), x[::-1].astype(dtype)
            pairs = (lax.div, lax.rem, lax.mul, lax.sub, lax.max, lax.lt, lax.shift_left)
            found += [function(a, b) for function in (*pairs, lax.shift_right_arithmetic)]
        return found

    edges = [0, 1, -1, 7, 31, 32, -128, 65504, 65519, 65520, 2049, 2051, 6e-8, 2.9e-8, 6.1e-5]
    frames = np.float32([[*edges, 2.0**31, -(2.0**31), 2.0**32, -1e30], np.arange(19) - 9.5])
    assert_agree(["plain", "avx2", "wasm"], tmp_path, conversions, frames, rtol=1e-7)
