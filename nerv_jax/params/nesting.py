"""Ids as paths in nested dicts."""

from collections.abc import Mapping
from typing import Any

SEPARATOR = "/"
_MAX_SPLITS = 32


def nest(values: Mapping[str, Any]) -> dict[str, Any]:
    """Nested dicts whose keys, joined with `/`, are the ids.

    >>> nest({"a/x": 1, "b": 2, "b/y": 3})  # "b" is a leaf, so "b/y" is not split
    {'a': {'x': 1}, 'b': 2, 'b/y': 3}
    """
    tree: dict[str, Any] = {}
    for id, value in values.items():
        parts = id.split(SEPARATOR, _MAX_SPLITS)
        node, start = tree, 0
        for end in range(1, len(parts)):
            if SEPARATOR.join(parts[:end]) not in values:
                node, start = node.setdefault(SEPARATOR.join(parts[start:end]), {}), end
        node[SEPARATOR.join(parts[start:])] = value
    return tree
