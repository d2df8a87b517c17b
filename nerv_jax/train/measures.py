"""A user's loss or metric: whether it gives a value a frame or a value a sequence.

The shape of one result cannot tell, as time, batch and width may be equal, or 1. So the function
is traced on sizes that differ from all others, where a mistaken axis shows.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nerv_jax.errors import DataError
from nerv_jax.ops.borders import zero_padding

Measure = Callable[..., Array]
# What the leading axes of an array are: "t" the mask's time, "b" the batch, "." anything else.
Axes = str
# The arguments that a value depends on, each whole or through a cut (axis, operation).
_Reads = set[tuple[int, Any]]
_FAILURES = (TypeError, ValueError, IndexError)
_LEAST_PROBE = 11
_SOME_PADDING = np.arange(5)[:, None] < np.array([5, 1, 3, 5, 0, 2])
# Operations after which one place along an axis can speak for all of them.
_ACCUMULATING = ("scan", "while", "cum", "sort", "top_k", "conv_", "fft", "reduce_window")
_WHOLE, _ACCUMULATED = (), ("", -1)


def summed(
    name: str,
    measure: Measure,
    outputs: Sequence[tuple[Array, Axes]],
    targets: Sequence[tuple[Array, Sequence[Axes]]],
    mask: Array,
    present: Array,
    is_unpadded: bool,
) -> tuple[Array, Array]:
    """The sum of a function's values over real frames or sequences, and the number of those.

    Each target comes with the axes that it may have.
    """

    def call(mask: Array, *arrays: Array) -> Array:
        parts = arrays[: len(outputs)], arrays[len(outputs) :]
        return jnp.asarray(measure(*(x[0] if len(x) == 1 else x for x in parts), mask), float)

    def refusal(fault: str) -> DataError:
        return DataError(
            f"The function for {name!r} {fault} It got outputs {_shapes(outputs)}, targets "
            f"{_shapes(targets)} and the mask {list(mask.shape)}; one array comes bare, and "
            "several as a tuple."
        )

    arrays = [mask, *(x for x, _ in outputs), *(_without_nan_padding(y, mask) for y, _ in targets)]
    try:
        result = call(*arrays)
    except _FAILURES as error:
        raise refusal(f"failed: {str(error).rstrip('.')}.") from error
    known = ["tb"[-mask.ndim :], *(axes for _, axes in outputs)]
    readings = [[*known, *rest] for rest in itertools.product(*(own for _, own in targets))]
    if result.ndim == 0:
        if _is_masked_sum(call, arrays, readings[0]):
            return result, mask.sum()
        raise refusal(
            "returns one number, which is not seen to be a masked sum. Return a value a frame or a "
            "value a sequence, without .sum() or .mean() over them; the trainer leaves padding out."
        )
    faults = []
    for axes, sizes in _probes(arrays, readings, present.shape[0]):
        shaped = [_resized(x, own, sizes) for x, own in zip(arrays, axes, strict=True)]
        try:
            program = jax.make_jaxpr(call)(*shaped)
        except _FAILURES:  # it may hold an array of the real length, which a later probe keeps
            continue
        endings = [(), (1,), *(x.shape[-1:] for x in shaped[1 : len(known)])]
        kinds = [(mask, shaped[0].shape), (present, (sizes["b"],))]
        # Beside a value a frame, a target of the mask's shape is one a frame.
        pairs = zip(axes[len(known) :], targets, strict=True)
        is_turned = any(own != "tb" and "tb" in possible for own, (_, possible) in pairs)
        for counted, lead in kinds[is_turned:]:
            fits = any(program.out_avals[0].shape == lead + ending for ending in endings)
            if fits and result.shape[: counted.ndim] == counted.shape:
                pools = counted.ndim < mask.ndim
                if fault := _misreading(program.jaxpr, axes, sizes, pools, pools and is_unpadded):
                    raise refusal(fault)
                return zero_padding(counted, result).sum(), counted.sum()
        if is_turned:
            continue
        names = {sizes.get("t"): "time", sizes["b"]: "batch"}
        form = ", ".join(names.get(n, str(n)) for n in program.out_avals[0].shape)
        faults.append(
            f"returned shape {list(result.shape)}, which is [{form}]. Return a value a frame, "
            "[time, batch], or a value a sequence, [batch]."
        )
    faults.append(
        "works only because two axes happen to have one size, or size 1. Make the shapes of "
        "outputs and targets agree, with time first and then the batch."
    )
    raise refusal(faults[0])


def _is_masked_sum(call: Measure, arrays: list[Array], axes: list[Axes]) -> bool:
    """Whether, on made-up data, its value is the sum of those of the real frames taken alone."""
    rng = np.random.default_rng(0)
    mask = _SOME_PADDING if arrays[0].ndim == 2 else _SOME_PADDING[-1]
    sizes = dict(zip("tb", _SOME_PADDING.shape, strict=True))
    made = [
        rng.uniform(0.1, 0.9, like.shape)
        if jnp.issubdtype(like.dtype, jnp.floating)
        else rng.integers(2, size=like.shape)
        for like in map(_resized, arrays, axes, itertools.repeat(sizes))
    ]

    def value(**cuts: slice) -> float:
        parts = zip([mask, *made[1:]], arrays, axes, strict=True)
        cut = (
            jnp.asarray(x[tuple(cuts.get(axis, slice(None)) for axis in own)], like.dtype)
            for x, like, own in parts
        )
        return float(call(*cut))

    try:
        with jax.ensure_compile_time_eval():
            alone = [
                value(**{axis: slice(n, n + 1) for axis, n in zip(axes[0], place, strict=True)})
                for place in np.argwhere(mask)
            ]
            # With fewer terms a maximum would pass too.
            return sum(map(bool, alone)) > 1 and math.isclose(value(), sum(alone), rel_tol=1e-4)
    except _FAILURES:
        return False


def _probes(
    arrays: list[Array], readings: list[list[Axes]], batch: int
) -> Iterator[tuple[list[Axes], dict[str, int]]]:
    """Sizes for time and batch that nothing else has: new ones, and then the real ones."""
    real = {"b": batch} | ({"t": len(arrays[0])} if arrays[0].ndim == 2 else {})
    used = {n for x in arrays for n in x.shape}
    free = (n for n in itertools.count(_LEAST_PROBE, 2) if n not in used)
    for chosen in itertools.product(*((next(free), size) for size in real.values())):
        for axes in readings:
            others = {
                size
                for x, own in zip(arrays, axes, strict=True)
                for size, axis in zip(x.shape, own.ljust(x.ndim, "."), strict=True)
                if axis == "."
            }
            if len(set(chosen) - others - {1}) == len(chosen):
                yield axes, dict(zip(real, chosen, strict=True))


def _resized(array: Array, axes: Axes, sizes: dict[str, int]) -> jax.ShapeDtypeStruct:
    lead = [sizes.get(axis, size) for axis, size in zip(axes, array.shape, strict=False)]
    return jax.ShapeDtypeStruct((*lead, *array.shape[len(axes) :]), array.dtype)


def _misreading(
    jaxpr: Any, axes: list[Axes], sizes: dict[str, int], pools: bool, is_unpadded: bool
) -> str | None:
    """What is wrong with the parts of its arguments that a result depends on, if anything."""
    given = [{(number, _WHOLE)} for number in range(len(axes))]
    result = _reads(jaxpr, given, sizes, is_unpadded, itertools.count())[0]
    for number in range(1, len(axes)):
        cuts = {cut for own, cut in result if own == number}
        if not cuts or cuts & {_WHOLE, _ACCUMULATED}:
            continue
        if len(cuts) < min(sizes[axis] for axis, _ in cuts):
            part = "frame" if min(cuts)[0] == "t" else "sequence"
            return (
                f"reads a fixed {part} of an array and ignores the others, as outputs[0] and "
                "targets[0] do. Leave the index out. For the last real frame, end the network in "
                'Pool("last").'
            )
    used = {number for number, _ in result}
    if pools and not is_unpadded and 0 not in used and any("t" in axes[number] for number in used):
        return (
            "makes a value a sequence of frames without reading the mask, so padding would count. "
            "Return a value a frame, or multiply by the mask before you sum over time."
        )
    return None


def _reads(
    jaxpr: Any, given: list[_Reads], sizes: dict[str, int], is_unpadded: bool, places: Iterator[int]
) -> list[_Reads]:
    """What each result reads, if the arguments read `given`."""
    reads: dict[int, _Reads] = defaultdict(set, zip(map(id, jaxpr.invars), given, strict=True))
    for equation in jaxpr.eqns:
        inputs = [reads[id(var)] for var in equation.invars]
        inner: Any = equation.params.get("jaxpr", equation.params.get("call_jaxpr"))
        inner = getattr(inner, "jaxpr", inner)
        is_call = inner is not None and equation.primitive.name != "scan"
        if is_call and len(inner.invars) == len(inputs):
            outputs = _reads(inner, inputs, sizes, is_unpadded, places)
            reads.update(zip(map(id, equation.outvars), outputs, strict=False))
            continue
        found, place = set().union(*inputs), next(places)
        if _accumulates(equation):
            found = {(number, cut or _ACCUMULATED) for number, cut in found}
        elif not any(inputs[1:]):
            # Without padding, the last step is each sequence's last frame.
            is_end = is_unpadded and sizes["t"] - 1 in equation.params.get("start_indices", ())[:1]
            for axis in _axes_cut(equation, sizes):
                if not (is_end and axis == "t"):
                    found = {(number, cut or (axis, place)) for number, cut in found}
        reads.update((id(var), found) for var in equation.outvars)
    return [reads[id(var)] for var in jaxpr.outvars]


def _accumulates(equation: Any) -> bool:
    inner = (one for value in equation.params.values() for one in getattr(value, "eqns", ()))
    return equation.primitive.name.startswith(_ACCUMULATING) or any(map(_accumulates, inner))


def _axes_cut(equation: Any, sizes: dict[str, int]) -> list[str]:
    """Those of time and batch from which an operation takes a single place."""
    kind = equation.primitive.name
    if kind in ("slice", "dynamic_slice"):
        kept = equation.outvars[0].aval.shape
    elif kind == "gather" and equation.invars[1].aval.ndim == 1:
        kept = equation.params["slice_sizes"]
    else:
        return []
    changes = set(zip(equation.invars[0].aval.shape, kept, strict=True))
    return [axis for axis, size in sizes.items() if (size, 1) in changes]


def _without_nan_padding(target: Array, mask: Array) -> Array:
    if target.shape[: mask.ndim] != mask.shape or not jnp.issubdtype(target.dtype, jnp.floating):
        return target
    return jnp.where(jnp.isfinite(target), target, zero_padding(mask, target))


def _shapes(arrays: Sequence[tuple[Array, Any]]) -> str:
    return ", ".join(str(list(array.shape)) for array, _ in arrays) or "(none)"
