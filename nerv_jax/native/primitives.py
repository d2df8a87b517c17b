"""What each JAX primitive is in terms of `arithmetic`'s functions, or of NumPy's layout."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax

from nerv_jax.compiler.safety import LAYOUT, REDUCTIONS
from nerv_jax.compiler.step import Operation
from nerv_jax.native.description import BOOLEAN, FLOAT, FROM_LIBRARY, INTEGER, Term
from nerv_jax.native.terms import Terms

_UNCHANGED = {"copy", "name", "pvary", "stop_gradient"}
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
_LOGIC = {"and", "or", "xor", "not"}
_ARITHMETIC = {
    "add",
    "add_any",
    "sub",
    "mul",
    "neg",
    "abs",
    "max",
    "min",
    "clamp",
    "sign",
    "square",
}
_ON_FLOATS = {
    "div", "sqrt", "rsqrt", "floor", "ceil", "round", "exp", "expm1", "log", "log1p", "logistic",
    "tanh", "erf", "erfc", "integer_pow", "is_finite", "one_minus_square", "reduce_precision",
    "fmuladd", "log2", "polynomial",
}  # fmt: skip
_ON_ANY = (
    _UNCHANGED | LAYOUT | {"select_n", "convert_element_type", "bitcast_convert_type", "eq", "ne"}
)
_BY_TYPE = {
    FLOAT: _ON_ANY
    | _COMPARISONS
    | _ARITHMETIC
    | _ON_FLOATS
    | REDUCTIONS
    | {*FROM_LIBRARY, "dot_general"},
    INTEGER: _ON_ANY
    | _COMPARISONS
    | _ARITHMETIC
    | _LOGIC
    | {"reduce_sum", "reduce_max", "reduce_min"},
    BOOLEAN: _ON_ANY | _LOGIC | {"reduce_and", "reduce_or"},
}


def refusal(operation: Operation) -> str | None:
    """Why the native loop cannot hold the operation; None if it can."""
    name, options = operation.name, operation.options
    if all(name not in names for names in _BY_TYPE.values()):
        return f"it has no {name}"
    for value in (*operation.inputs, *operation.outputs):
        if value.dtype not in _BY_TYPE:
            return f"it has no {value.dtype} values"
    if name == "bitcast_convert_type":  # between FLOAT and INTEGER, as JAX takes no booleans
        return None
    types = {value.dtype for value in operation.inputs[name == "select_n" :]}
    if name not in _COMPARISONS | {"convert_element_type", "is_finite"}:
        types.add(operation.outputs[0].dtype)
    if len(types) > 1 or name not in _BY_TYPE[types.pop()]:
        return f"it has no {name} of {' and '.join(str(v.dtype) for v in operation.inputs)}"
    if name == "reduce_precision" and (options["exponent_bits"], options["mantissa_bits"]) != (
        8,
        7,
    ):
        return "it rounds only to bfloat16"
    # The gradient of erfc asks for the best exp, and ours is within a few units in the last place.
    if name == "exp" and options["accuracy"] is lax.AccuracyMode.HIGHEST:
        return None
    if options.get("accuracy") or (name == "reshape" and options["dimensions"] is not None):
        return f"it has no {name} with these options"
    if name == "dot_general" and not isinstance(options["precision"], tuple | None):
        return (
            None if options["precision"].name == "F32_F32_F32" else "a product names its algorithm"
        )
    return None


def elementwise(terms: Terms, operation: Operation, *x: Term) -> Term:
    """The operation on one element of each input."""
    name, options, dtype = operation.name, operation.options, operation.outputs[0].dtype

    def do(function: str, *arguments: Term | float) -> Term:
        given = [a if isinstance(a, Term) else terms.number(a, x[0].dtype) for a in arguments]
        return terms.apply(function, BOOLEAN if function in _COMPARISONS else dtype, *given)

    match name:
        case "convert_element_type" if x[0].dtype != dtype:
            return do("ne", x[0], 0) if dtype == BOOLEAN else do("convert", *x)
        case _ if name in _UNCHANGED or name == "convert_element_type":
            return x[0]
        case "add_any":
            return do("add", *x)
        case "square":
            return do("mul", *x, *x)
        case "one_minus_square":
            return do("mul", do("add", 1, *x), do("sub", 1, *x))
        case "log2":
            return do("div", do("log", *x), np.log(2))
        case "fmuladd":
            return do("add", do("mul", x[0], x[1]), x[2])
        case "polynomial":
            return functools.reduce(lambda y, c: do("add", do("mul", y, x[0]), c), x[:0:-1])
        case "rsqrt":
            return do("div", 1, do("sqrt", *x))
        case "clamp":
            return do("min", do("max", x[1], x[0]), x[2])
        case "sign":
            return do("select", do("gt", *x, 0), 1, do("select", do("lt", *x, 0), -1, *x))
        case "is_finite":
            return do("lt", terms.apply("abs", FLOAT, *x), np.inf)
        case "round":
            return do("roundeven" if options["rounding_method"] else "round", *x)
        case "reduce_precision":
            return do("bfloat16", *x)
        case "integer_pow":
            power = _power(do, x[0], abs(options["y"])) if options["y"] else terms.number(1, dtype)
            return do("div", 1, power) if options["y"] < 0 else power
        case "select_n":
            result = x[1]
            for number, case in enumerate(x[2:], start=1):
                chosen = x[0] if x[0].dtype == BOOLEAN else do("ge", x[0], number)
                result = do("select", chosen, case, result)
            return result
    return do(FROM_LIBRARY.get(name, name), *x)


def _power(do: Callable[..., Term], x: Term, exponent: int) -> Term:
    if exponent == 1:
        return x
    half = _power(do, x, exponent // 2)
    return functools.reduce(functools.partial(do, "mul"), [half, half] + [x] * (exponent % 2))


def rearranged(
    operation: Operation, arrays: Sequence[np.ndarray], shapes: Sequence[tuple[int, ...]]
) -> list[np.ndarray]:
    """A layout operation on one row of each input, giving one row of each of `shapes`."""
    options, x = operation.options, arrays[0]
    result: Any
    match operation.name:
        case "reshape" | "squeeze":
            result = x.reshape(shapes[0])
        case "transpose":
            result = x.transpose(options["permutation"])
        case "rev":
            result = np.flip(x, tuple(options["dimensions"]))
        case "broadcast_in_dim":
            places = list(options["broadcast_dimensions"])
            new = tuple(axis for axis in range(len(shapes[0])) if axis not in places)
            result = np.broadcast_to(
                np.expand_dims(x.transpose(np.argsort(places)), new), shapes[0]
            )
        case "slice":
            strides = options["strides"] or [1] * x.ndim
            result = x[
                tuple(map(slice, options["start_indices"], options["limit_indices"], strides))
            ]
        case "concatenate":
            result = np.concatenate(arrays, options["dimension"])
        case "stack":
            result = np.stack(arrays, options["axis"])
        case "tile":
            result = np.tile(x, options["reps"])
        case "split":
            return list(np.split(x, np.cumsum(options["sizes"])[:-1], options["axis"]))
        case "unstack":
            return list(map(np.asarray, np.moveaxis(x, options["axis"], 0)))
        case _:
            result = _padded(x, arrays[1], options["padding_config"], shapes[0])
    return [np.asarray(result)]


def _padded(x: np.ndarray, filling: np.ndarray, config: Any, shape: tuple[int, ...]) -> np.ndarray:
    for axis, (low, _, between) in enumerate(config):
        places = low + np.arange(x.shape[axis]) * (between + 1)
        inside = (places >= 0) & (places < shape[axis])
        old = np.moveaxis(x, axis, 0)
        new = np.full((shape[axis], *old.shape[1:]), filling)
        new[places[inside]] = old[inside]
        x = np.moveaxis(new, 0, axis)
    return x
