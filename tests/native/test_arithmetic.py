import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy import special

import nerv_jax as nj
from tests.support import normal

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
    lax.sin: np.sin, lax.cos: np.cos, lax.erf_inv: special.erfinv,
}  # fmt: skip


def each_step(function, x, **choices):
    """`function(x)`, computed inside a loop."""

    def step(x, _):
        return -x, function(x)

    found = nj.scan(step, x, length=2, tuning=nj.Tuning(**choices))[1]
    return jax.tree.map(lambda y: np.asarray(y)[0], found)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 4e-7), ("float64", 4e-15)])
def test_functions_are_right_to_a_few_units_in_the_last_place(dtype, tolerance):
    def functions(x):
        return [*(function(x) for function in EXACT), lax.pow(abs(x), x[::-1] / 4), lax.erfc(x)]

    with jax.enable_x64(dtype == "float64"):
        *found, powers, tails = each_step(functions, X.astype(dtype), loop="native")
    x = X.astype(float)
    with np.errstate(all="ignore"):
        for got, (function, exact) in zip(found, EXACT.items(), strict=True):
            np.testing.assert_allclose(got, exact(x), rtol=tolerance, err_msg=str(function))
        wanted = (abs(x) ** (x[::-1] / 4)).astype(dtype)
    np.testing.assert_allclose(powers, wanted, rtol=tolerance, atol=1e-37)
    # The rounding of x * x grows in exp(-x * x).
    np.testing.assert_allclose(tails, special.erfc(x), rtol=15 * tolerance, atol=1e-37)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 6e-7), ("float64", 4e-15)])
def test_hyperbolic_and_inverse_functions_over_their_whole_range(dtype, tolerance):
    def functions(numbers, x, y):
        names = "tan arcsin arccos arctan sinh cosh arcsinh arccosh arctanh exp2".split()  # noqa: SIM905
        return {name: getattr(numbers, name)(x) for name in names} | {"": numbers.arctan2(x, y)}

    near_one, far = 1 + np.outer([1, -1], SIZES[:1200]).ravel(), np.geomspace(1, 1e38, 300)
    pairs = np.array(list(itertools.product([*EDGES, 89.4, 127, 710], repeat=2))).T
    x = np.concatenate([X, near_one, -near_one, far, -far])
    both = np.concatenate([[x, np.roll(x, 1234)], pairs], 1).astype(dtype)
    with jax.enable_x64(dtype == "float64"):
        found = jax.device_get(each_step(lambda x: functions(jnp, *x), both, loop="native"))
    with np.errstate(all="ignore"):
        expected = {name: y.astype(dtype) for name, y in functions(np, *both.astype(float)).items()}
    for name, wanted in expected.items():
        tiny = np.finfo(dtype).tiny
        np.testing.assert_allclose(found[name], wanted, rtol=tolerance, atol=tiny, err_msg=name)
        assert (np.signbit(found[name]) == np.signbit(wanted))[wanted == 0].all(), name
    assert set(found["exp2"][both[0] == 127]) == {2.0**127}


def test_sines_of_large_angles():
    x = np.float32(np.geomspace(10, 1e30, 500))
    found = each_step(lambda x: [jnp.sin(x), jnp.cos(-x)], x, loop="native")
    np.testing.assert_allclose(found, [np.sin(x.astype(float)), np.cos(x.astype(float))], rtol=4e-7)


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int8", "uint16", "int64", "uint64"])
def test_integers_wrap_divide_and_shift_as_in_the_reference(dtype):
    limits = np.iinfo(dtype)
    edges = [limits.min, limits.max, 0, 1, 2, 7, 31, 32, 64, *[-1, -7] * (limits.min < 0)]

    def everything(n):
        a, b = jnp.broadcast_arrays(n[:, None], n[None])
        pairs = (lax.div, lax.rem, lax.mul, lax.sub, lax.max, lax.lt, lax.shift_left)
        pairs += (lax.shift_right_logical, lax.shift_right_arithmetic, lax.bitwise_xor)
        return [
            *(function(a, b) for function in pairs), lax.sign(n), ~n, n**3, n.min(), n.argmax(),
            n.astype("int16"), n.astype("f4"), (n.astype("f4") * 3).astype(dtype),
            jnp.cumsum(n), jnp.sort(n), a @ b,
        ]  # fmt: skip

    with jax.enable_x64(limits.bits == 64):
        n = np.array(edges, dtype)
        expected = each_step(everything, n, reference=True)
        for number, got in enumerate(each_step(everything, n, loop="native")):
            np.testing.assert_array_equal(got, expected[number], str(number), strict=True)


def test_random_numbers_are_jaxs_own():
    def draws(data):
        key, keys = (
            jax.random.wrap_key_data(data),
            jax.random.split(jax.random.key(data[0]), (2, 3)),
        )
        bits = [jax.random.bits(key, (3, 7), dtype) for dtype in ("uint8", "uint32", "uint64")]
        many = jax.vmap(lambda own: jax.random.randint(own, (5,), -3, 99))(keys[1])
        return [*bits, many, jax.random.key_data(jax.random.fold_in(keys[0, 2], data[1]))]

    with jax.enable_x64():
        data = np.uint32([123456789, 4000000000])
        for got, wanted in zip(each_step(draws, data, loop="native"), draws(data), strict=True):
            np.testing.assert_array_equal(got, wanted, strict=True)


@pytest.mark.parametrize("size", [1, 2, 5, 11, pytest.param(32, marks=pytest.mark.slow)])
def test_small_matrices_are_factored_as_by_lapack(size):
    def everything(a):
        square = a @ a.mT / size + jnp.eye(size)
        solve = functools.partial(lax.linalg.triangular_solve, square + a / size, a)
        sides = itertools.product([False, True], repeat=3)
        return [
            *lax.linalg.lu(a), jnp.linalg.inv(square), jnp.linalg.det(a),
            jnp.linalg.slogdet(0 * a)[1], *lax.linalg.lu(a[:, -9:]), *lax.linalg.lu(a[..., -4:]),
            solve(unit_diagonal=True),
            lax.linalg.lu_pivots_to_permutation(lax.linalg.lu(a)[1], size),
            jnp.linalg.cholesky(square), jnp.linalg.cholesky(-square),
            *(solve(left_side=a, lower=b, transpose_a=c) for a, b, c in sides),
        ]  # fmt: skip

    a = normal(0, 3, size, size)
    expected = each_step(everything, a, reference=True)
    for number, got in enumerate(each_step(everything, a, loop="native")):
        np.testing.assert_allclose(got, expected[number], rtol=1e-4, atol=1e-5, err_msg=str(number))


@pytest.mark.parametrize("size", [1, 4, 5, 17, 300])
def test_running_sums_and_sorts_of_any_length(size):
    def everything(x):
        kinds = itertools.product([lax.cumsum, lax.cummax, lax.cummin], [False, True])
        running = [function(x, 1, reverse) for function, reverse in kinds]
        running += [lax.cumlogsumexp(x, 1, reverse=size % 2 == 0)]
        return [*running, jnp.cumprod(1 + x.T / size, 0), jnp.sort(x), jnp.argsort(x.round())]

    x = normal(0, 3, size).copy()
    x[1, size // 2], x[2, size // 3] = np.inf, np.nan
    found = each_step(everything, x, loop="native")
    for got, wanted in zip(found, jax.jit(everything)(x), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_narrow_floats_are_rounded_after_each_operation(dtype):
    def everything(x):
        return [x * x[::-1] + x, jnp.tanh(x), x.astype("float32"), jnp.roll(x, 1), x.max(), x > 1]

    x = np.concatenate([X[::97], EDGES[:4]]).astype(jnp.dtype(dtype))
    x = x[abs(x) > 1e-2]
    for got, wanted in zip(
        each_step(everything, x, loop="native"), everything(jnp.asarray(x)), strict=True
    ):
        np.testing.assert_array_equal(got, wanted, strict=True)


def everything(x):
    y, n = x[::-1], jnp.clip(x, -50, 50).astype(int)
    return [
        *(function(x) for function in (*EXACT, lax.erfc, lax.sqrt, lax.sign, lax.abs, lax.floor)),
        *(function(x, y) for function in (lax.max, lax.min, lax.div, lax.pow, lax.rem, lax.atan2)),
        lax.ceil(x), lax.round(x), jnp.round(x), jnp.isfinite(x), jnp.isnan(x), x**3, x**-2, x**0,
        lax.clamp(-1.0, x, 2.0), lax.reduce_precision((x * 1.01).astype("f4"), 8, 7),
        x.astype(int), x.astype(bool),
        x.max(), x[:13].min(), x[:6].sum(), (x > 0).any(), (x != 0).all(), (x <= y) ^ ~(x >= 1),
        abs(n) * 3 - n**2, jnp.sign(n).sum(), n.max(), (n & 3 | 8).astype(float),
        (x > y).astype(float),
        lax.select_n(n & 1, x, y), jnp.tile(x[:3], 2), lax.pad(x, 7.0, [(-2, 1, 1)]), x[1::3],
        lax.pow(*jnp.broadcast_arrays(x[:, None], x)), x.argmax(), x[:9].argmin(), jnp.sort(x),
        jnp.signbit(x[:-1]), lax.cummax(x),
    ]  # fmt: skip


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_infinities_nan_and_zeros_behave_as_in_the_reference(dtype):
    x = np.array(EDGES, dtype)
    with jax.enable_x64(dtype == "float64"):
        expected = each_step(everything, x, reference=True)
        found = each_step(everything, x, loop="native")
    for number, got in enumerate(found):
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
