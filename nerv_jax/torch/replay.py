"""A tape as a step function of JAX arrays."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from nerv_jax.errors import NervError
from nerv_jax.torch import rules
from nerv_jax.torch.tape import Backward, Entry, Name, Note, Tape, mapped, refusal


def replay(tape: Tape, entries: Sequence[Entry], known: dict[Name, Any]) -> dict[Name, Any]:
    """The `known` values, and those that the entries compute from them."""
    known = dict(known)
    for entry in entries:
        note = tape.notes[entry.results[0]]
        if entry.operation == "function":
            results = _with_backward(tape, note, known, *entry.arguments)
        else:
            results = _computed(entry, note, known)
        for name, value in zip(entry.results, results, strict=True):
            known[name] = value if entry.is_tracked else lax.stop_gradient(value)
    return known


def _computed(entry: Entry, note: Note, known: dict[Name, Any]) -> list[Any]:
    name, (shape, dtype) = entry.operation, note.results[0]
    given = mapped(known.__getitem__, entry.arguments)
    options = {key: mapped(known.__getitem__, x) for key, x in entry.keywords.items()}
    # PyTorch's promotion of types is not JAX's, and it computes half floats in float32.
    is_half = dtype in (jnp.float16, jnp.bfloat16)
    if name in rules.COMPARISONS:
        given = [jnp.asarray(x).astype(note.common) for x in given]
    elif name in rules.ARITHMETIC:
        given = [_cast(x, jnp.float32 if is_half else dtype) for x in given]
    try:
        found = rules.RULES[name](*given, **options)
        if name in rules.FILLS:
            found = jnp.broadcast_to(found, shape)
        found = found if isinstance(found, list | tuple) else [found]
        # So a rule may leave axes of size 1 in or out.
        return [
            jnp.asarray(x).astype(dtype).reshape(shape)
            for x, (shape, dtype) in zip(found, note.results, strict=True)
        ]
    except NervError:
        raise
    except (TypeError, ValueError, IndexError, NotImplementedError) as error:
        cause = f"uses aten.{name} in a form that has no rule ({str(error).splitlines()[0]})"
        raise refusal(note.line, cause, "Write it with other operations.") from error


def _cast(value: Any, dtype: Any) -> Any:
    return value.astype(dtype) if isinstance(value, jax.Array) else value


def _with_backward(
    tape: Tape,
    note: Note,
    known: dict[Name, Any],
    results: list[Name],
    inputs: list[Name],
    backward: Backward,
) -> list[Any]:
    """The results of an `autograd.Function`, whose gradient for the `inputs` is its `backward`."""
    read: list[Name] = []
    for entry in backward.entries:
        mapped(read.append, [entry.arguments, list(entry.keywords.values())])
    mapped(read.append, backward.gradients)
    made = {*backward.errors, *(name for entry in backward.entries for name in entry.results)}
    saved = [name for name in dict.fromkeys(read) if name not in made]
    if any(name not in known for name in saved):
        cause = "changes a tensor that an autograd.Function keeps"
        raise refusal(note.line, cause, "Keep a clone().")
    kinds = [jax.typeof(known[name]) for name in inputs]

    def pull_back(kept: list[Any], errors: list[Any]) -> tuple[Any, ...]:
        given = dict(zip([*saved, *backward.errors], [*kept, *errors], strict=True))
        values = replay(tape, backward.entries, given)
        pairs = zip(backward.gradients, kinds, strict=True)
        return None, [name and _summed_to(values[name], kind) for name, kind in pairs], None

    attached = jax.custom_vjp(lambda values, inputs, kept: values)
    attached.defvjp(lambda values, inputs, kept: (values, kept), pull_back)
    values = functools.partial(mapped, known.__getitem__)
    kept = lax.stop_gradient(values(saved))
    return list(attached(values(results), values(inputs), kept))


def _summed_to(gradient: Any, kind: Any) -> Any:
    """As autograd does for an input that was broadcast."""
    gradient = gradient.sum(tuple(range(gradient.ndim - kind.ndim)))
    axes = tuple(axis for axis, size in enumerate(kind.shape) if size == 1)
    return gradient.sum(axes, keepdims=True).astype(kind.dtype)
