"""The table of operators, and the two kinds of value that their rules take.

A value that follows from shapes and constants is a NumPy array, and any other is JAX's. A rule's
positional parameters are the node's inputs, and its attributes come by name. So one signature
serves the opsets before and after an attribute became an input.
"""

import inspect
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nerv_jax.formats.onnx.replay.graph import Node

MAX_ELEMENTS = 2**27  # of one value
# By ONNX's numbers. All floats are computed as float32.
_TYPES = "f4 u1 i1 u2 i2 i4 i8 - ? f4 f4 u4 u8 - - f4"
DTYPES = {number: np.dtype(name) for number, name in enumerate(_TYPES.split(), 1) if name != "-"}
_FROM_THE_NODE = ("opset", "results")  # which a rule gets if it names them
Rule = Callable[..., Any]


class Unknown(ValueError):
    """A size or a choice that depends on the data."""


class Counted:
    """A value of which only the shape can be read, since the data decides that."""

    def __init__(self, sizes: Any) -> None:
        self.sizes = sizes


class Operator(NamedTuple):
    """`choices` has the values that are taken, for the attributes that have others too."""

    rule: Rule
    parameters: Collection[str]
    choices: Mapping[str, Collection[Any]]
    most_outputs: float


OPERATORS: dict[str, Operator] = {}


def operator(
    names: str, outputs: float = 1, extends: str = "", **choices: Collection[Any]
) -> Callable[[Rule], Rule]:
    """A rule also takes the attributes of the operator that it `extends`."""

    def register(rule: Rule) -> Rule:
        every = inspect.signature(rule).parameters.values()
        named = [p.name for p in every if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        if extends:
            named += OPERATORS[extends].parameters
            choices.update(OPERATORS[extends].choices)
        OPERATORS.update(dict.fromkeys(names.split(), Operator(rule, named, choices, outputs)))
        return rule

    return register


def refusals(node: Node) -> Iterator[str]:
    """What no rule takes of a node."""
    if (own := OPERATORS.get(node.operator)) is None:
        yield f"the operator {node.operator:.60}"
        return
    if any(name and number >= own.most_outputs for number, name in enumerate(node.outputs)):
        yield f"{node.operator} with {len(node.outputs)} outputs"
    for name, value in node.attributes.items():
        if name not in own.parameters or name in _FROM_THE_NODE:
            yield f"the attribute {name:.60} of {node.operator}"
        elif name in own.choices:
            for each in value if isinstance(value, list) else [value]:
                if not isinstance(each, int | str) or each not in own.choices[name]:
                    yield f"{node.operator} with {name}={each!r:.60}"


def is_known(*values: Any) -> bool:
    return not any(isinstance(x, jax.Array) for x in jax.tree.leaves(values))


def library(*values: Any) -> Any:
    return np if is_known(*values) else jnp


def known(value: Any, what: str) -> np.ndarray:
    if not is_known(value):
        raise Unknown(f"its {what} would depend on the data")
    return np.asarray(value)


def numbers(value: Any, what: str) -> list[int]:
    return [int(number) for number in known(value, what).ravel()]


def number(value: Any, what: str) -> int:
    return int(known(value, what).item())


def axis_in(rank: int, axis: Any) -> int:
    return int(np.lib.array_utils.normalize_axis_index(number(axis, "axis"), rank))


def within_limit(shape: Iterable[int]) -> tuple[int, ...]:
    sizes = tuple(map(int, shape))
    if math.prod(max(1, size) for size in sizes) > MAX_ELEMENTS:
        raise ValueError(f"the shape {list(sizes)} is past the limit of {MAX_ELEMENTS:,} elements")
    return sizes


def cast(x: Any, dtype: Any) -> Any:
    """JAX's integers have at most 32 bits."""
    dtype = np.dtype(dtype)
    return x.astype(dtype if is_known(x) or dtype.itemsize < 8 else f"{dtype.kind}4")


def narrowed(x: Any) -> Any:
    """A constant that meets JAX. Huge integers mean "without end", so they saturate."""
    if not isinstance(x, np.ndarray) or x.dtype.itemsize < 8:
        return x
    dtype = np.dtype(f"{x.dtype.kind}4")
    if dtype.kind != "f":
        x = np.clip(x, np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.asarray(x, dtype)


def along(x: Any, axis: int, start: int | None, stop: int | None, step: int = 1) -> Any:
    """`x[..., start:stop:step]` on one axis, as a slice and never a gather."""
    if is_known(x):
        return x[(slice(None),) * axis + (slice(start, stop, step),)]
    places = range(x.shape[axis])[start:stop:step]
    if not places:
        return jax.lax.slice_in_dim(x, 0, 0, axis=axis)
    low, high = sorted((places[0], places[-1]))
    if len(places) < x.shape[axis]:
        x = jax.lax.slice_in_dim(x, low, high + 1, abs(step) if high > low else 1, axis)
    return jax.lax.rev(x, [axis]) if step < 0 and high > low else x
