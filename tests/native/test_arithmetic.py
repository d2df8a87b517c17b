import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy import special

import nerv_jax as nj

EDGES = [
    0,
    -0.0,
    1,
    -1,
    0.5,
    -2.5,
    1e-20,
    88.7,
    89,
    -87,
    -200,
    1e30,
    -1e30,
    np.inf,
    -np.inf,
    np.nan,
]
SIZES = np.geomspace(1e-8, 87, 2000)
X = np.concatenate([SIZES, -SIZES, np.linspace(-10, 10, 2001)]).astype(np.float32)
EXACT = {
    lax.exp: np.exp, lax.expm1: np.expm1, lax.log: np.log, lax.log1p: np.log1p, lax.tanh: np.tanh,
    lax.logistic: special.expit, lax.erf: special.erf, lax.rsqrt: lambda x: x**-0.5,
    lax.sin: np.sin,
}  # fmt: skip


def each_step(function, x, **choices):
    """`function(x)`, computed inside a loop."""

    def step(x, _):
        return x, function(x)

    return jax.tree.map(lambda y: y[1], nj.scan(step, x, length=2, tuning=nj.Tuning(**choices))[1])


def test_functions_are_right_to_a_few_units_in_the_last_place():
    found = each_step(lambda x: [function(x) for function in (*EXACT, lax.erfc)], X, loop="native")
    with np.errstate(all="ignore"):
        for got, exact in zip(found, EXACT.values(), strict=False):
            np.testing.assert_allclose(got, exact(X.astype(float)), rtol=4e-7)
    # The rounding of x * x grows in exp(-x * x).
    np.testing.assert_allclose(found[-1], special.erfc(X.astype(float)), rtol=6e-6, atol=1e-37)


def everything(x):
    y, n = x[::-1], jnp.clip(x, -50, 50).astype(int)
    return [
        *(function(x) for function in (*EXACT, lax.erfc, lax.sqrt, lax.sign, lax.abs, lax.floor)),
        *(function(x, y) for function in (lax.max, lax.min, lax.div, lax.pow, lax.rem, lax.atan2)),
        lax.ceil(x), lax.round(x), jnp.round(x), jnp.isfinite(x), jnp.isnan(x), x**3, x**-2, x**0,
        lax.clamp(-1.0, x, 2.0), lax.reduce_precision(x * 1.01, 8, 7),
        x.astype(int), x.astype(bool),
        x.max(), x[:13].min(), x[:6].sum(), (x > 0).any(), (x != 0).all(), (x <= y) ^ ~(x >= 1),
        abs(n) * 3 - n**2, jnp.sign(n).sum(), n.max(), (n & 3 | 8).astype(float),
        (x > y).astype(float),
        lax.select_n(n & 1, x, y), jnp.tile(x[:3], 2), lax.pad(x, 7.0, [(-2, 1, 1)]), x[1::3],
    ]  # fmt: skip


def test_infinities_nan_and_zeros_behave_as_in_the_reference():
    x = np.array(EDGES, np.float32)
    expected = each_step(everything, x, reference=True)
    for number, got in enumerate(each_step(everything, x, loop="native")):
        assert got.dtype == expected[number].dtype
        np.testing.assert_allclose(got, expected[number], rtol=2e-6, err_msg=str(number))


def test_functions_that_newer_jax_writes_with_other_primitives_stay_native():
    def functions(x):
        bits = lax.bitcast_convert_type(x, np.int32)
        return [
            jnp.log2(abs(x)),
            jax.vmap(jax.grad(lambda x: jax.nn.gelu(x, approximate=False)))(x),
            jax.scipy.special.ndtr(x),
            jax.scipy.special.kl_div(abs(x), 20 + x),
            lax.bitcast_convert_type(bits & -4096, np.float32),
        ]

    x = np.linspace(-6, 6, 40, dtype=np.float32)
    for got, expected in zip(each_step(functions, x, loop="native"), functions(x), strict=True):
        np.testing.assert_allclose(got, expected, rtol=2e-5)


@pytest.mark.parametrize("value", [1e4, -1e4, np.inf, np.nan])
def test_saturated_gates_and_nan_stay_in_their_own_row(value):
    network = nj.sequential(cell=nj.layers.LSTM(2, 3))
    params, x = network.init(jax.random.key(0)), np.ones((4, 3, 2), np.float32)
    x[1, 1, 0] = value

    def results(reference):
        def total(x):
            (y,), _ = network.apply(params, [x], tuning=nj.Tuning(reference=reference))
            return y.sum(), y

        return jax.grad(total, has_aux=True)(x)

    for got, expected in zip(results(False), results(True), strict=True):
        assert np.isfinite(got[:, ::2]).all()
        np.testing.assert_allclose(got, expected, atol=1e-6)
