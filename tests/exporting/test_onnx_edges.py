"""Every ONNX rule against JAX, on one table of special values in every type."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ad_checkpoint, lax
from jax.extend import core, linear_util

import nerv_jax as nj
from nerv_jax.errors import UsageError

onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
writer = pytest.importorskip("nerv_jax.exporting.onnx.writer")
graph = pytest.importorskip("nerv_jax.exporting.onnx.graph")

SIZES = [0, 1e-30, 1e-6, 0.09, 0.3, 0.5, 1, 1.5, 2, 2.5, 3, 4.5, 8, 9, 20, 87, 89, 127.5, 300, 6e4]
SIZES += [2**23 + 1, 2**31, 3e9, 2**32, 1e20, 3e38, np.inf]
REALS = [np.nan, *SIZES, *(-float(size) for size in SIZES)]
COUNTS = [0, 1, 2, 3, 7, 8, 15, 16, 31, 32, 33, 127, 128, 255, 2**15, 2**24 + 1, 2**31 - 1, 2**31]
INTEGERS = [*COUNTS, *(-count for count in COUNTS)]
FLOATS, BOOLS = ("float32", "float16", "bfloat16"), ("bool",)
SIGNED, UNSIGNED = ("int32", "int16", "int8"), ("uint32", "uint16", "uint8")
WHOLE = SIGNED + UNSIGNED
NUMBERS, BITS, ALL = FLOATS + WHOLE, WHOLE + BOOLS, FLOATS + WHOLE + BOOLS
CALL = core.primitives.closed_call_p  # JAX 0.12 calls it eval_jaxpr


def special(dtype):
    """`x` and `y`, square, which pair each special value with each."""
    with np.errstate(over="ignore"):
        values = np.array(REALS if dtype in FLOATS else INTEGERS).astype(jnp.dtype(dtype))
    if dtype == "float16":  # XLA reads its subnormal numbers as zero in some operations only
        values = values[~((values != 0) & (abs(values) < 1e-4))]
    return [np.array(x) for x in np.meshgrid(values, values)]


def each(names, types, count=1):
    """Rows for functions of `lax`. A newer JAX has more of them."""
    return {
        name: (types, lambda *xs, name=name: getattr(lax, name)(*xs[:count]))
        for name in names.split()
        if hasattr(lax, name)
    }


def bound(name, *arrays):
    """The primitive itself, where `lax` has no function or hides it."""
    return getattr(lax, f"{name}_p").bind(*arrays)


def pairs(x, y):
    return jnp.stack([x, y], -1)


def in_parts(z):
    return z.real, z.imag


def places(x, dtype="int32"):
    """Special indices, which the graph cannot take for constants."""
    return (x[0, : len(INTEGERS)] != x[0, 0]) * np.array(INTEGERS[: x.shape[1]]).astype(dtype)


def scattered(method, x, y):
    rows = [x.ravel(), jnp.arange(x.size), y.ravel()]
    some = [x[0], places(x)[:12] - 2, y[:12, 0]]
    return [
        getattr(table.at[indices], method)(new, mode=mode)
        for table, indices, new, mode in [(*rows, "clip"), (*some, "drop")]
        if method != "set" or mode == "clip"
    ] + [getattr(x[0].at[np.array([-99, 1, 99])], method)(y[:3, 0])]


def halved(x):
    return lax.while_loop(
        lambda c: (abs(c[0]) > 1) & (c[1] < 9), lambda c: (c[0] / 2, c[1] + 1), (x, 0)
    )


def scans(x, y):
    def step(last, frame):
        return frame, last

    return [lax.scan(step, y[0], x[:count], reverse=back) for count in (0, 3) for back in (0, 1)]


def reduced(function):
    return lambda x, y: [function(pairs(x, y), (2,)), function(x[:0], (0,)), function(x, ())]


def extreme(function):
    return lambda x, y: [*reduced(function)(x, y), function(x, (1,)), function(y, (0, 1))]


def pooled(x, first, how):
    plain = lax.reduce_window(x, first, how, (1, 2), (2, 1), "SAME")
    return [plain, lax.reduce_window(x, first, how, (2, 1), (1, 1), "VALID", (1, 2), (3, 1))]


def running(function):
    return lambda x, y: [function(pairs(x, y), 2, reverse=back) for back in (False, True)]


def called(x, y):
    closed = jax.make_jaxpr(lambda x: x.T)(x)
    if CALL.name == "eval_jaxpr":
        return CALL.bind(x, call_jaxpr=closed)
    return CALL.bind(
        x,
        subfuns=[
            linear_util.wrap_init(core.jaxpr_as_fun(closed), debug_info=closed.jaxpr.debug_info)
        ],
    )


def spectra(x, y):
    """Of frames with two special values, in units of the larger. Transforms differ in which bins
    an infinity turns to NaN, and in whether a sum of the largest numbers overflows."""
    frames = pairs(x, y).reshape(-1, 2)
    frames = jnp.where(abs(frames) == 3e38, 1e30, frames)
    unit = jnp.maximum(abs(frames).max(-1, keepdims=True), 1e-20)
    transforms = jnp.fft.fft, jnp.fft.ifft, jnp.fft.rfft, jnp.fft.irfft
    results = (transform(frames, size) for transform in transforms for size in (3, 4))
    parts = (jnp.concatenate([z.real, z.imag], -1) for z in results)
    return [jnp.where(jnp.isfinite(v).all(-1, keepdims=True), 9 + v / unit, np.nan) for v in parts]


@jax.custom_vjp
def own_gradient(x):
    return x


own_gradient.defvjp(lambda x: (x, None), lambda _, slope: (slope,))

# By the name of a rule: its types, and a function of two arrays of such a type that needs it.
TABLE = {
    **each("acos acosh asin asinh atan atanh atanpi cbrt ceil cos cosh cospi erf erfc", FLOATS),
    **each("exp expm1 floor is_finite log log1p log2 logistic rsqrt sin sinh sinpi", FLOATS),
    **each("sqrt tan tanh", FLOATS),
    **each("exp2", FLOATS[:1]),  # JAX 0.10 rounds x * log(2) to the narrow type
    **each("abs", FLOATS + SIGNED),
    **each("neg sign square", NUMBERS),
    **each("stop_gradient optimization_barrier", ALL),
    **each("atan2", FLOATS, 2),
    **each("add div mul rem sub", NUMBERS, 2),
    **each("eq ge gt le lt max min ne", ALL, 2),
    **each("shift_left shift_right_arithmetic shift_right_logical", WHOLE, 2),
    "add_any": (FLOATS, lambda x, y: jax.vjp(lambda v: (v, v), x)[1]((x, y))),
    "and": (BITS, lambda x, y: x & y),
    "or": (BITS, lambda x, y: x | y),
    "xor": (BITS, lambda x, y: x ^ y),
    "not": (BITS, lambda x, y: ~x),
    "pow": (FLOATS, lambda x, y: [x**y, x**0.5, lax.pow(x[0, :9], places(x)[:9])]),
    "integer_pow": (NUMBERS, lambda x, y: [
        x**n for n in (0, 2, 3, -1, -2) if n >= 0 or x.dtype == np.float32
    ]),
    "round": (FLOATS, lambda x, y: [lax.round(x), jnp.round(x)]),
    "clamp": (NUMBERS, lambda x, y: [
        lax.clamp(y, x, y[::-1]), jax.nn.relu(x), jnp.minimum(x, 0),
        lax.clamp(y[2, 0], x, y[9, 0]), lax.clamp(y[9, 0], x, y[2, 0]),
    ]),
    "select_n": (ALL, lambda x, y: [
        jnp.where(x < y, x, y), jnp.where(x != y, x, 0), jnp.where(x != y, 1, x),
        jnp.where(y[:, :1] > 0, x, 0), jnp.where(y[:, :1] > 0, x[:, 28:29], 0),
        jnp.where(y[0, 0] == y[0, 1], 0, x), jnp.where(y[0, 0] != y[1, 0], x, 0),
        lax.select_n((x > 0).astype(int) + (y > 0), x, y, x[::-1]),
    ]),
    "convert_element_type": (ALL, lambda x, y: [x[0].astype(dtype) for dtype in ALL]),
    "bitcast_convert_type": (NUMBERS, lambda x, y: [
        lax.bitcast_convert_type(x[0], dtype) for dtype in NUMBERS
        if jnp.dtype(dtype).itemsize == x.dtype.itemsize
    ]),
    "complex": (FLOATS[:1], lambda x, y: in_parts(lax.complex(x, y).T)),
    "real": (FLOATS[:1], lambda x, y: lax.cond(x[0, 1] == 0, lax.complex, lax.complex, x, y).real),
    "imag": (FLOATS[:1], lambda x, y: lax.cond(x[0, 1] == 0, lax.complex, lax.complex, x, y).imag),
    "conj": (FLOATS[:1], lambda x, y: in_parts(lax.conj(lax.complex(x, y)))),
    "fft": (FLOATS[:1], spectra),
    "le_to": (FLOATS, lambda x, y: bound("le_to", x, y)),
    "lt_to": (FLOATS, lambda x, y: bound("lt_to", x, y)),
    "reduce_sum": (NUMBERS, reduced(lax.reduce_sum)),
    "reduce_prod": (NUMBERS, reduced(lax.reduce_prod)),
    "reduce_max": (ALL, extreme(lax.reduce_max)),
    "reduce_min": (ALL, extreme(lax.reduce_min)),
    "reduce_and": (BOOLS, extreme(lax.reduce_and)),
    "reduce_or": (BOOLS, extreme(lax.reduce_or)),
    "argmax": (ALL, lambda x, y: [pairs(x, y).argmax(2), x[:, ::-1].argmax(1), y.argmax(1)]),
    "argmin": (ALL, lambda x, y: [pairs(x, y).argmin(2), x[:, ::-1].argmin(1), y.argmin(1)]),
    "reduce_window_sum": (FLOATS[:1], lambda x, y: pooled(x, 0.0, lax.add)),
    "reduce_window_max": (FLOATS, lambda x, y: pooled(x, -np.inf, lax.max)),
    "reduce_window_min": (FLOATS, lambda x, y: pooled(x, np.inf, lax.min)),
    "cumsum": (NUMBERS, running(lax.cumsum)),
    "cumprod": (NUMBERS, running(lax.cumprod)),
    "cummax": (NUMBERS, running(lax.cummax)),
    "cummin": (NUMBERS, running(lax.cummin)),
    "cumlogsumexp": (FLOATS[:1], running(lax.cumlogsumexp)),
    "dot_general": (ALL, lambda x, y: [
        x[:1].T @ x[:1], x[:, :0] @ y[:0], pairs(x, y) @ jnp.ones(2, x.dtype)
    ]),
    "conv_general_dilated": (FLOATS, lambda x, y: lax.conv(
        pairs(x, y).reshape(-1, 1, 2), jnp.ones((1, 1, 2), x.dtype), [1], "SAME"
    )),
    "sort": (ALL, lambda x, y: [
        jnp.sort(x[0]), jnp.argsort(x[0]), lax.sort((y[::-1].ravel(), x.ravel()), num_keys=2)
    ]),
    "top_k": (ALL, lambda x, y: [lax.top_k(x[0], x.shape[1]), lax.top_k(pairs(x, y), 1)]),
    "gather": (ALL, lambda x, y: [
        x[0].at[places(x, dtype)].get(mode=mode)
        for mode in ("fill", "clip") for dtype in ("int32", "uint32")
    ]),
    "scatter": (ALL, functools.partial(scattered, "set")),
    "scatter-add": (NUMBERS, functools.partial(scattered, "add")),
    "scatter-mul": (NUMBERS, functools.partial(scattered, "multiply")),
    "scatter-max": (FLOATS + SIGNED + BOOLS, functools.partial(scattered, "max")),
    "scatter-min": (FLOATS + SIGNED + BOOLS, functools.partial(scattered, "min")),
    "dynamic_slice": (ALL, lambda x, y: [
        lax.dynamic_slice(x[0], [places(x)[k]], [n]) for k in (2, 16, 17, 20) for n in (0, 30)
    ]),
    "dynamic_update_slice": (ALL, lambda x, y: [
        lax.dynamic_update_slice(x[0], y[:n, 0], [places(y.T)[k]])
        for k in (2, 16, 17) for n in (0, 30)
    ]),
    "broadcast_in_dim": (ALL, lambda x, y: [jnp.broadcast_to(x[0], (n, *x.shape)) for n in (0, 2)]),
    "concatenate": (ALL, lambda x, y: jnp.concatenate([x, x[:0], y])),
    "copy": (ALL, lambda x, y: jnp.copy(x)),
    "device_put": (ALL, lambda x, y: jax.device_put(x)),
    "name": (FLOATS, lambda x, y: ad_checkpoint.checkpoint_name(x, "x")),
    "iota": (NUMBERS, lambda x, y: [lax.iota(x.dtype, n) for n in (0, 200)]),
    "pad": (ALL, lambda x, y: [
        lax.pad(x[0, :n], value, [config])
        for n in (0, 30) for value in (y[28, 0], jnp.ones((), x.dtype))
        for config in [(1, 2, 0), (-1, 3, 0), (2, -1, 2)]
    ]),
    "reshape": (ALL, lambda x, y: [x.ravel(), lax.reshape(x, (x.size,), (1, 0)), x[:0].ravel()]),
    "rev": (ALL, lambda x, y: lax.rev(x, (0, 1))),
    "slice": (ALL, lambda x, y: [
        lax.slice(x, (1, 0), (9, 30), (3, 2)), lax.slice(x, (2, 0), (2, 3))
    ]),
    "split": (ALL, lambda x, y: jnp.split(x, [0, 3, 3], axis=1)),
    "squeeze": (ALL, lambda x, y: x[:1].squeeze(0)),
    "stack": (ALL, pairs),
    "tile": (ALL, lambda x, y: [jnp.tile(x[0], (2, n)) for n in (0, 2)]),
    "transpose": (ALL, lambda x, y: x.T),
    "unstack": (ALL, lambda x, y: jnp.unstack(x[:2])),
    "jit": (ALL, jax.jit(lambda x, y: y)),
    CALL.name: (ALL, called),
    "remat2": (ALL, jax.checkpoint(lambda x, y: y.T)),
    "custom_jvp_call": (FLOATS, lambda x, y: jax.nn.relu(x)),
    "custom_vjp_call": (FLOATS, lambda x, y: own_gradient(x)),
    "cond": (ALL, lambda x, y: [
        lax.switch(places(x)[k], [lambda: x, lambda: y, lambda: x[::-1]]) for k in (0, 1, 16, 20)
    ]),
    "scan": (ALL, scans),
    "while": (FLOATS, lambda x, y: [jax.vmap(halved)(x[0]), halved(x[0, 0]), halved(x[0, 15])]),
    "nerv_loop": (FLOATS[:1], lambda x, y: nj.scan(lambda h, v: (h - v, h), y[0], x[:2])),
    # Only newer releases of JAX have these as primitives.
    "call_hi_primitive": (FLOATS[:1], lambda x, y: [
        jnp.searchsorted(jnp.sort(x[0]), x[0]), jnp.frexp(x[0])
    ]),
    "empty": (ALL, lambda x, y: jnp.empty_like(x).at[:].set(y)),
    "polynomial": (FLOATS[:1], lambda x, y: [
        jnp.polyval(jnp.float32([0, 2, 3]), x), jnp.sinc(x[0, :8])
    ]),
    "one_minus_square": (FLOATS[:1], lambda x, y: jax.vmap(jax.grad(jnp.arctanh))(x[0])),
}  # fmt: skip
if hasattr(lax, "fmuladd"):
    TABLE["fmuladd"] = FLOATS[:1], lambda x, y: lax.fmuladd(x, jnp.ones_like(x), y)
NEWER = {"atanpi", "cospi", "fmuladd", "log2", "sinpi"}
NEWER |= {"call_hi_primitive", "empty", "one_minus_square", "polynomial"}
# These need a whole model: see the tests of the export.
OF_MODELS = {"dim_as_value", "onnx_operator"}
# The order of a sum or of a search is open, and with it the sign of a zero.
EITHER_ZERO = {"reduce_sum", "reduce_max", "reduce_min", "cumsum", "cumlogsumexp", "dot_general"}
EITHER_ZERO |= {"reduce_window_sum", "reduce_window_max", "reduce_window_min"}
EITHER_ZERO |= {"conv_general_dilated", "scatter-max", "scatter-min", "cummax", "cummin", "cumprod"}


def in_onnx(function, *arrays):
    """The results of the function's ONNX form, and the primitives that it has."""
    closed = jax.make_jaxpr(function)(*arrays)
    names = [f"x{number}" for number in range(len(arrays))]
    data = writer.model_bytes(closed, names, [f"y{n}" for n in range(len(closed.out_avals))])
    settings = runtime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 3
    results = runtime.InferenceSession(data, settings).run(
        None, dict(zip(names, arrays, strict=True))
    )
    return results, primitives(closed.jaxpr)


def primitives(jaxpr):
    inner = itertools.chain(*(core.jaxprs_in_params(equation.params) for equation in jaxpr.eqns))
    return {equation.primitive.name for equation in jaxpr.eqns}.union(*map(primitives, inner))


def widened(x):
    """ONNX Runtime neither takes nor gives bfloat16 arrays."""
    return x.astype(np.float32) if x.dtype == jnp.bfloat16 else x


def assert_same(got, wanted, dtype, signs, label):
    assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), label
    if wanted.dtype.kind != "f":
        np.testing.assert_array_equal(got, wanted, label)
        return
    got, wanted = got.astype(float), wanted.astype(float)
    error = {"float16": 2e-3, "bfloat16": 2e-2}.get(dtype, 1e-5)
    # XLA flushes subnormal results to zero.
    np.testing.assert_allclose(
        got, wanted, error, 1e-7 if dtype == "float16" else 2e-38, err_msg=label
    )
    zeros = (wanted == 0) & (got == 0) & signs
    np.testing.assert_array_equal(np.signbit(got) & zeros, np.signbit(wanted) & zeros, label)


QUICK = ("float32", "int32", "bool")
# XLA gives a minimum of bfloat16 to this library, which loses NaN. It refuses unknown options.
WITHOUT_YNNPACK = (
    {"xla_cpu_experimental_ynn_fusion_type": ""} if jax.__version__.startswith("0.10.") else None
)


@pytest.mark.parametrize(
    "dtype", [pytest.param(t, marks=[pytest.mark.slow] * (t not in QUICK)) for t in ALL]
)
def test_every_rule_gives_the_values_of_jax(dtype):
    arrays, faults = list(map(widened, special(dtype))), []

    def flat(function, x, y):
        return list(map(widened, jax.tree.leaves(function(x.astype(dtype), y.astype(dtype)))))

    rows = {
        name: functools.partial(flat, f) for name, (types, f) in TABLE.items() if dtype in types
    }
    # One program for all rows compiles much sooner than one for each.
    wanted = jax.jit(
        lambda *given: {name: row(*given) for name, row in rows.items()},
        compiler_options=WITHOUT_YNNPACK if dtype == "bfloat16" else None,
    )(*arrays)
    for name, row in rows.items():
        try:
            results, used = in_onnx(row, *arrays)
            assert name in used | NEWER, "The row does not reach its rule."
            for k, pair in enumerate(zip(results, jax.device_get(wanted[name]), strict=True)):
                assert_same(*pair, dtype, name not in EITHER_ZERO, f"result {k}")
        except Exception as error:
            faults.append(f"{name}: {type(error).__name__} {' '.join(str(error).split())[:430]}")
    assert not faults, "\n".join(faults)


def twisted(z, w):
    return lax.scan(lambda h, frame: (h * frame[0] + frame[1], h), w[0], (z / 9, w))


AS_FOR_REALS = """add_any broadcast_in_dim concatenate cond copy cumprod cumsum device_put
    dynamic_slice empty gather jit name pad reduce_sum reshape rev scatter scatter-add slice split
    squeeze stack tile transpose unstack"""
# In these, terms may cancel.
SUMS = {"conv_general_dilated", "dot_general", "scan"}
# Functions of two complex arrays, by the rule that they need.
COMPLEX = {
    **{
        name: row[1]
        for name, row in (
            each("abs cos cosh exp expm1 log log1p logistic neg rsqrt sign sin", ())
            | each("sqrt square stop_gradient tan tanh", ())
            | each("add div eq mul ne pow sub", (), 2)
        ).items()
    },
    **{name: TABLE[name][1] for name in AS_FOR_REALS.split()},
    "convert_element_type": lambda z, w: [z.real.astype(int) + w, z * 2j, z.astype(bool)],
    "integer_pow": lambda z, w: [z**n for n in (0, 3, -2)],
    "select_n": lambda z, w: [jnp.where(z.real > w.imag, z, w), jnp.where(z == w, 1j, z)],
    "dot_general": lambda z, w: [z[:, :3] @ w[:3], z.real[:, :3] @ w[:3]],
    "conv_general_dilated": lambda z, w: jnp.convolve(z[1], w[:3, 1]),
    "dynamic_update_slice": lambda z, w: lax.dynamic_update_slice(
        z[0], np.complex64([2j, 3]), [z[0].real.argmax()]
    ),
    "scan": twisted,
    "sinh": lambda z, w: lax.sinh(z + 0.5),  # XLA's own loses its digits near 0
    "atan2": lambda z, w: jnp.angle(z),
}  # fmt: skip


def test_every_rule_for_complex_numbers_gives_the_values_of_jax():
    """Each part is right to a fraction of the whole number's size."""
    parts = np.float32([0, 1e-6, -0.3, 1, -1, 2.5])
    arrays, faults = [np.tile(x.ravel(), (36, 1)) for x in np.meshgrid(parts, parts)], []
    for name, function in COMPLEX.items():

        def flat(x, y, function=function):
            results = jax.tree.leaves(function(lax.complex(x, y), lax.complex(x, y).T))
            return [jnp.stack(in_parts(z.astype(np.complex64)), -1) for z in results]

        try:
            results, used = in_onnx(flat, *arrays)
            assert name in used | NEWER, "The row does not reach its rule."
            for pair in zip(results, jax.device_get(jax.jit(flat)(*arrays)), strict=True):
                got, wanted = (np.ascontiguousarray(z).view(np.complex64) for z in pair)
                got, wanted = (np.where(np.isfinite(z), z, np.nan) for z in (got, wanted))
                np.testing.assert_allclose(got, wanted, 1e-5, 1e-6 * (name in SUMS))
        except Exception as error:
            faults.append(f"{name}: {type(error).__name__} {' '.join(str(error).split())[:430]}")
    assert not faults, "\n".join(faults)


def test_a_complex_size_and_angle_hold_at_special_values():
    def polar(x, y):
        return [abs(lax.complex(x, y)), jnp.angle(lax.complex(x, y))]

    arrays = special("float32")
    for pair in zip(in_onnx(polar, *arrays)[0], jax.device_get(polar(*arrays)), strict=True):
        assert_same(*pair, "float32", True, "polar")


def test_no_rule_is_missing_from_the_table():
    absent = {name for name in NEWER if not hasattr(lax, name)}
    assert set(writer.RULES) == set(TABLE) | OF_MODELS | absent | {"closed_call", "eval_jaxpr"}


def test_a_limit_that_no_rule_foresees_is_still_a_refusal():
    with pytest.raises(UsageError, match=r"breaks a limit of its ONNX operator: .*Sin.*\.jax file"):
        in_onnx(lambda x: graph.alike("Sin", x), np.int32([1]))
