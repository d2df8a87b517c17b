"""Rules for complex numbers, which a graph holds as floats with a last axis of 2.

Three rules take them apart and put them together. The others are written with those three.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nerv_jax.exporting.onnx import control, functions
from nerv_jax.exporting.onnx.graph import Graph, NoForm, Rule, Tensor, alike

_UNCHANGED = "copy cumprod device_put empty name optimization_barrier stop_gradient"
_ON_EACH_PART = """add add_any broadcast_in_dim concatenate cumsum dynamic_slice
    dynamic_update_slice gather neg pad reduce_sum reshape rev scatter scatter-add select_n slice
    split squeeze stack sub tile transpose unstack"""


def _part(number: int, graph: Graph, equation: Any, z: Tensor) -> Tensor:
    if z.parts:
        return z.parts[number]
    name = graph.node("Gather", z.name, graph.constant(number, np.int64), axis=-1)
    return z._replace(name=name, dtype=np.dtype(np.float32))


def _joined(graph: Graph, equation: Any, *parts: Tensor) -> Tensor:
    """The nodes are dropped if only the parts are read."""
    kind = equation.outvars[0].aval
    parts = tuple(x._replace(shape=kind.shape) for x in parts)
    columns = (graph.node("Unsqueeze", x, graph.sizes([-1])) for x in parts)
    return Tensor.of(graph.node("Concat", *columns, axis=-1), kind)._replace(parts=parts)


def _on_each_part(equation: Any, *arrays: Array) -> Any:
    def on(part: Callable[[Any], Any]) -> Any:
        options = dict(equation.params)
        if options.get("fill_value") is not None:
            options["fill_value"] = part(options["fill_value"])
        own = (part(x) if jnp.iscomplexobj(x) else x for x in arrays)
        return equation.primitive.bind(*own, **options)

    return jax.tree.map(lax.complex, on(np.real), on(np.imag))


def _product(equation: Any, *arrays: Array) -> Array:
    """Of elements, of matrices, or a convolution."""
    options = {
        name: np.dtype(np.float32) if name in ("out_dtype", "preferred_element_type") else value
        for name, value in equation.params.items()
    }
    times = functools.partial(equation.primitive.bind, **options)
    (a, b), (c, d) = ((z.real, z.imag) for z in (x.astype(np.complex64) for x in arrays))
    return lax.complex(times(a, c) - times(b, d), times(a, d) + times(b, c))


def _converted(equation: Any, x: Array) -> Array:
    dtype = equation.outvars[0].aval.dtype
    if dtype != np.complex64:
        return x.real.astype(dtype)
    return lax.complex(x.real.astype(np.float32), x.imag.astype(np.float32))


def _size(z: Array) -> Array:
    """Without a square that could overflow or vanish."""
    low, high = (alike(name, abs(z.real), abs(z.imag)) for name in ("Min", "Max"))
    size = high * lax.sqrt(1 + lax.square(low / high))
    with jax.ensure_compile_time_eval():  # NaN in older versions of JAX, infinite in newer ones
        of_infinity_and_nan = float(jnp.abs(np.complex64(complex(np.inf, np.nan))))
    is_infinite = (abs(z.real) == np.inf) | (abs(z.imag) == np.inf)
    edge = jnp.where(is_infinite & jnp.isnan(low + high), of_infinity_and_nan, low + high)
    return jnp.where(jnp.isnan(size), edge, size)


def _quotient(z: Array, w: Array) -> Array:
    """Smith's method, which divides by the larger part of `w`."""
    is_flat = abs(w.real) >= abs(w.imag)
    pairs = (z.real, z.imag), (z.imag, -z.real), (w.real, w.imag), (w.imag, -w.real)
    a, b, c, d = (jnp.where(is_flat, *pair) for pair in pairs)
    slope = jnp.where(d == 0, 0, d / c)
    return lax.complex((a + b * slope) / (c + d * slope), (b - a * slope) / (c + d * slope))


def _turned(size: Array, angle: Array) -> Array:
    return lax.complex(size * jnp.cos(angle), jnp.where(angle == 0, angle, size * jnp.sin(angle)))


def _expm1(z: Array) -> Array:
    real = jnp.expm1(z.real) * jnp.cos(z.imag) - 2 * lax.square(jnp.sin(z.imag / 2))
    return lax.complex(real, jnp.exp(z).imag)


def _log1p(z: Array) -> Array:
    near = jnp.log1p(z.real * (2 + z.real) + z.imag * z.imag) / 2
    far = jnp.log(lax.complex(1 + z.real, z.imag))
    return lax.complex(jnp.where(abs(z) < 0.5, near, far.real), far.imag)


def _root(z: Array) -> Array:
    large = lax.sqrt(abs(z.real) / 2 + abs(z) / 2)
    small = jnp.where(large == 0, 0, abs(z.imag) / large / 2)
    real, imag = jnp.where(z.real < 0, small, large), jnp.where(z.real < 0, large, small)
    return lax.complex(real, jnp.where(z.imag < 0, -imag, imag))


def _power(z: Array, w: Array) -> Array:
    w = w.astype(z.dtype)
    vanishes = (z == 0) & (w.real > 0) & (w.imag == 0)
    return jnp.where(w == 0, 1, jnp.where(vanishes, 0, jnp.exp(w * jnp.log(z))))


def _sign(z: Array) -> Array:
    return jnp.where(z == 0, 0, lax.complex(z.real / abs(z), z.imag / abs(z)))


def _tanh(z: Array) -> Array:
    a, b = jnp.tanh(z.real), jnp.tan(z.imag)
    return lax.complex(a, b) / lax.complex(jnp.ones_like(a), a * b)


def _sinh(z: Array) -> Array:
    return lax.complex(jnp.sinh(z.real) * jnp.cos(z.imag), jnp.cosh(z.real) * jnp.sin(z.imag))


def _cosh(z: Array) -> Array:
    return lax.complex(jnp.cosh(z.real) * jnp.cos(z.imag), jnp.sinh(z.real) * jnp.sin(z.imag))


def _swapped(z: Array) -> Array:
    return lax.complex(z.imag, z.real)


_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "abs": _size,
    "cos": lambda z: jnp.conj(_cosh(_swapped(z))),
    "cosh": _cosh,
    "div": _quotient,
    "eq": lambda z, w: (z.real == w.real) & (z.imag == w.imag),
    "exp": lambda z: _turned(jnp.exp(z.real), z.imag),
    "expm1": _expm1,
    "log": lambda z: lax.complex(jnp.log(abs(z)), jnp.arctan2(z.imag, z.real)),
    "log1p": _log1p,
    "logistic": lambda z: (1 + _tanh(z / 2)) / 2,
    "ne": lambda z, w: ~(z == w),
    "pow": _power,
    "rsqrt": lambda z: 1 / _root(z),
    "sign": _sign,
    "sin": lambda z: _swapped(_sinh(_swapped(z))),
    "sinh": _sinh,
    "sqrt": _root,
    "square": lambda z: z * z,
    "tan": lambda z: _swapped(_tanh(_swapped(z))),
    "tanh": _tanh,
}
# These also take the equation.
_FORMS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_ON_EACH_PART.split(), _on_each_part),
    **dict.fromkeys(("conv_general_dilated", "dot_general", "mul"), _product),
    "convert_element_type": _converted,
    "integer_pow": lambda equation, z: functions.integer_pow(z, equation.params["y"]),
}


def _either_kind(rule: Rule, graph: Graph, equation: Any, *inputs: Tensor) -> Any:
    name, atoms = equation.primitive.name, (*equation.invars, *equation.outvars)
    is_real = all(atom.aval.dtype != np.complex64 for atom in atoms)
    if is_real or name in control.RULES or name in _UNCHANGED.split():
        return rule(graph, equation, *inputs)
    if name in _FORMS:
        return control.as_function(
            functools.partial(_FORMS[name], equation), graph, equation, inputs
        )
    if name in _FUNCTIONS:
        return control.as_function(_FUNCTIONS[name], graph, equation, inputs)
    raise NoForm(f"{name!r} on complex64")


def also_complex(rules: Mapping[str, Rule]) -> dict[str, Rule]:
    """These rules for real numbers, which now take complex ones too, or refuse them."""
    return {name: functools.partial(_either_kind, rule) for name, rule in rules.items()}


def _conjugate(graph: Graph, equation: Any, z: Tensor) -> list[Tensor]:
    return graph.traced(lambda z: lax.complex(z.real, -z.imag), z)


RULES: dict[str, Rule] = {
    "complex": _joined,
    "conj": _conjugate,
    "imag": functools.partial(_part, 1),
    "real": functools.partial(_part, 0),
}
