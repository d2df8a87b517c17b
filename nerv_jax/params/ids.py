"""Choosing ids by name or by glob."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from nerv_jax.errors import MissingKeyError, nearest

Patterns = str | Iterable[str]


def match_ids(patterns: Patterns, ids: Collection[str], where: str = "the repo") -> list[str]:
    """The sorted `ids` that `patterns` name. Each must match; an exact id wins over a glob."""
    chosen: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        matches = [pattern] if pattern in ids else [id for id in ids if fnmatchcase(id, pattern)]
        if not matches:
            raise MissingKeyError(
                f"No parameter in {where} matches {pattern!r}.{nearest(pattern, ids)}"
            )
        chosen.update(matches)
    return sorted(chosen)
