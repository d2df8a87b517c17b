"""`average`: the mean of several checkpoints."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, overload

import numpy as np

from nerv_jax.errors import ParamError, UsageError, listing
from nerv_jax.files.paths import PathLike
from nerv_jax.formats import models, registry
from nerv_jax.formats.arrays import Arrays
from nerv_jax.formats.inspection.sources import Checkpoint, is_path, name_of, opened
from nerv_jax.params.blocks import blocks, widened
from nerv_jax.params.dtypes import is_float

if TYPE_CHECKING:
    from nerv_jax.params.repo import ParamRepo

_RANDOM_STATE = re.compile(r"(^|[/._])(p?rngs?|random_state)($|[/._])|(^|/)key(/[0-9]+)?$")


@overload
def average(sources: Iterable[Checkpoint], *, progress: bool = True) -> "ParamRepo": ...
@overload
def average(
    sources: Iterable[Checkpoint],
    out: PathLike,
    format: str | None = None,
    *,
    overwrite: bool = False,
    progress: bool = True,
) -> None: ...
def average(
    sources: Iterable[Checkpoint],
    out: PathLike | None = None,
    format: str | None = None,
    *,
    overwrite: bool = False,
    progress: bool = True,
) -> "ParamRepo | None":
    """The mean of files, repos or models with equal ids, shapes and dtypes.

    It is returned as a host repo, or written to `out` an array at a time, with the network of the
    last file if it has one. Sums are in float64. Metadata, and counters such as a step, come
    from the last. Other arrays of integers or text, and 8-bit floats beside scales, must be equal
    in all.
    """
    if is_path(sources) or isinstance(sources, Mapping) or not (given := list(sources)):
        raise UsageError("Give a list of the checkpoints to average: average([first, second]).")
    names = [name_of(source, f"checkpoint {n}") for n, source in enumerate(given, start=1)]
    with ExitStack() as stack:
        parts = [stack.enter_context(opened(source)) for source in given[:-1]]
        last = stack.enter_context(models.open_source(given[-1])) if is_path(given[-1]) else None
        parts.append(last.arrays if last else stack.enter_context(opened(given[-1])))
        for name, part in zip(names, parts, strict=True):
            _check_alike(name, part, names[-1], parts[-1])
        mean = Arrays.one_by_one(parts[-1].entries, partial(_mean, parts))
        mean = stack.enter_context(mean.with_progress("average", progress))
        if out is None:
            return mean.to_repo()
        if last is None:
            registry.write_arrays(out, registry.name_for_target(out, format), mean, overwrite)
        else:
            models.write_derived(out, format, last, mean, same_values=False, overwrite=overwrite)
    return None


def _check_alike(name: str, part: Arrays, last_name: str, last: Arrays) -> None:
    part.check_readable(name, "drop them with convert's exclude= (--exclude)")
    problem = f"Cannot average {name} with {last_name}"
    if unshared := sorted((set(part.entries) ^ set(last.entries)) - _records()):
        raise ParamError(
            f"{problem}: only one has {listing(unshared)}. Average checkpoints of one model, or "
            "drop these with convert's exclude= (--exclude)."
        )
    for id in sorted(set(last.entries) - _records()):
        a, b = part.entries[id], last.entries[id]
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            raise ParamError(
                f"{problem}: {id!r} is {a} in one and {b} in the other. Average checkpoints of "
                "one model and one dtype."
            )


def _mean(parts: list[Arrays], id: str) -> np.ndarray:
    dtype = parts[-1].entries[id].dtype
    readers = [partial(_read_one, part, id) for part in parts]
    if id in _records():
        return readers[-1]()
    is_quantised = dtype.itemsize == 1 and any("scale" in own for own in parts[-1].entries)
    if (is_float(dtype) and not is_quantised) or dtype.kind == "c":
        return mean_of(readers, dtype)
    value = readers[-1]()
    is_record = not value.ndim or _RANDOM_STATE.search(id)
    if not is_record and any(read().tobytes() != value.tobytes() for read in readers[:-1]):
        raise ParamError(
            f"Cannot average {id!r}: it holds {dtype}, and differs between the checkpoints. "
            "Average weights before they are quantised, or drop it with convert's exclude= "
            "(--exclude)."
        )
    return value


def _records() -> set[str]:
    return {id for family in models.families() for id in family.records}


def _read_one(arrays: Arrays, id: str) -> np.ndarray:
    return arrays.read([id])[0]


def mean_of(readers: Sequence[Callable[[], np.ndarray]], dtype: np.dtype) -> np.ndarray:
    """The mean of the C-order arrays that `readers` give, summed in 64 bits and rounded once."""
    # Dividing by a power of two is exact, and keeps the sum of float64 values finite.
    scale = 2.0 ** len(readers).bit_length() if dtype.name in ("float64", "complex128") else 1.0
    with np.errstate(all="ignore"):
        total = widened(readers[0]())
        total /= scale
        for read in readers[1:]:
            _add(total, read(), scale)
        total /= len(readers) / scale
        return total.astype(dtype, copy=False)


def _add(total: np.ndarray, array: np.ndarray, scale: float) -> None:
    for subtotal, block in blocks(total, array):
        subtotal += widened(block) / scale
