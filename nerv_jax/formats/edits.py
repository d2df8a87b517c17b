"""The changes that `convert` can make to arrays as they pass."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nerv_jax.errors import MissingKeyError, ParamError, UsageError, nearest
from nerv_jax.formats.arrays import Arrays
from nerv_jax.params.blocks import count_finite
from nerv_jax.params.dtypes import float_type, is_float
from nerv_jax.params.ids import Patterns, match_ids


def edited(
    arrays: Arrays,
    where: str,
    *,
    select: Patterns | None = None,
    exclude: Patterns | None = None,
    rename: Mapping[str, str] | None = None,
    transpose: Patterns | None = None,
    dtype: Any = None,
) -> tuple[Arrays, set[str]]:
    """`arrays` with the options of `convert`, which all name ids as they are in `where`.

    The set has the ids of those that are renamed or transposed.
    """
    known = {*arrays.entries, *arrays.unread}
    chosen = set(known if select is None else match_ids(select, known, where))
    chosen -= set(match_ids(() if exclude is None else exclude, known, where))
    arrays.check_readable(where, "leave them out with exclude= (--exclude)", chosen)
    entries = {id: entry for id, entry in arrays.entries.items() if id in chosen}
    where = where if len(entries) == len(arrays.entries) else f"what was chosen from {where}"
    turned = set(match_ids(() if transpose is None else transpose, entries, where))
    for id in sorted(turned):
        if len(entries[id].shape) != 2:
            raise ParamError(f"Cannot transpose {id!r}, a {entries[id]}. Name only matrices.")
        entries[id] = replace(entries[id], shape=entries[id].shape[::-1])
    if dtype is not None:
        cast = float_type(dtype)
        entries |= {id: replace(e, dtype=cast) for id, e in entries.items() if is_float(e.dtype)}

    def changed(id: str, array: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            result = np.asarray(array.T if id in turned else array, entries[id].dtype, order="C")
        if result.dtype != array.dtype and count_finite(result) != count_finite(array):
            raise ParamError(f"{id!r} has values too large for {result.dtype}. Use a wider type.")
        return result

    def read(ids: Sequence[str]) -> list[np.ndarray]:
        return list(map(changed, ids, arrays.read(ids)))

    old_ids = _old_ids(rename or {}, entries, where)
    moved = turned | {old for new, old in old_ids.items() if new != old}
    return Arrays(entries, read).renamed(old_ids), moved


def _old_ids(rename: Mapping[str, str], ids: Collection[str], where: str) -> dict[str, str]:
    """New id to old. An exact id wins over a pattern, and an earlier pattern over a later."""
    new_ids = {old: new for old, new in rename.items() if old in ids}
    for old, new in rename.items():
        if old in ids:
            continue
        if "*" in old and (old.count("*"), new.count("*")) not in ((1, 0), (1, 1)):
            raise UsageError(f"Cannot rename {old!r} to {new!r}. Use one * on each side.")
        pattern = re.compile("(.*)".join(map(re.escape, old.split("*"))), re.DOTALL)
        matches = {id: match[1] for id in ids if (match := pattern.fullmatch(id))}
        if not matches:
            raise MissingKeyError(f"No parameter in {where} matches {old!r}.{nearest(old, ids)}")
        new_ids = {id: new.replace("*", part) for id, part in matches.items()} | new_ids
    old_ids: dict[str, str] = {}
    for id in ids:
        if (other := old_ids.setdefault(new_ids.get(id, id), id)) != id:
            raise ParamError(
                f"{other!r} and {id!r} would both be named {new_ids.get(id, id)!r}. Rename or "
                "leave out one of them."
            )
    return old_ids
