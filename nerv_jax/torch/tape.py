"""One step of a PyTorch cell as plain data: ATen operations on named values."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp

from nerv_jax.errors import UsageError


class Name(str):
    """Stands for a tensor, or for a number that may differ between calls."""

    __slots__ = ()


class Entry(NamedTuple):
    """An operation. `is_tracked` says whether autograd follows it."""

    operation: str
    arguments: list[Any]
    keywords: dict[str, Any]
    results: list[Name]
    is_tracked: bool


class Note(NamedTuple):
    """What only compiling needs to know of an entry. `common` is the type that it compares in."""

    line: str
    results: list[tuple[tuple[int, ...], Any]]
    common: Any = None


class Backward(NamedTuple):
    """The backward of an `autograd.Function`, from the `errors` of its results."""

    errors: list[Name]
    entries: list[Entry]
    gradients: list[Name | None]


@dataclasses.dataclass
class Tape:
    """Equal texts of two tapes mean equal functions of the values that they name.

    Attributes:
        carried: the cell's carry, and then the buffers that it writes.
        captured: what the cell reads besides its arguments, such as parameters.
        noise: the random numbers of a step: PyTorch's function that draws them, shape and type.
        kinds: the shape and type of each tensor that comes in, and whether it wants a gradient.
        differentiable: for each of the next carried values and the outputs.
        notes: by an entry's first result.
    """

    carried: list[Name] = dataclasses.field(default_factory=list)
    frames: list[Name] = dataclasses.field(default_factory=list)
    captured: list[Name] = dataclasses.field(default_factory=list)
    numbers: list[Name] = dataclasses.field(default_factory=list)
    noise: dict[Name, tuple[str, Any, Any]] = dataclasses.field(default_factory=dict)
    kinds: dict[Name, tuple[Any, Any, bool]] = dataclasses.field(default_factory=dict)
    entries: list[Entry] = dataclasses.field(default_factory=list)
    next_carried: list[Name] = dataclasses.field(default_factory=list)
    outputs: list[Name] = dataclasses.field(default_factory=list)
    differentiable: list[bool] = dataclasses.field(default_factory=list)
    notes: dict[Name, Note] = dataclasses.field(default_factory=dict, repr=False)


def mapped(function: Callable[[Name], Any], argument: Any) -> Any:
    """An entry's argument, with `function` of each name in it."""
    if isinstance(argument, list):
        return [mapped(function, item) for item in argument]
    return function(argument) if isinstance(argument, Name) else argument


def jax_type(dtype: Any) -> Any:
    return jnp.dtype(str(dtype).removeprefix("torch."))


def refusal(line: str, cause: str, repair: str) -> UsageError:
    return UsageError(f"{line}: nj.torch.scan cannot take this cell, as it {cause}. {repair}")
