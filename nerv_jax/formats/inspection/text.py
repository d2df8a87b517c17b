"""Reports as text for people and as JSON for programs."""

import math
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any


def shown(id: str) -> str:
    """An id as it is, or quoted if it would not show or could steer a terminal."""
    return id if id and id.isprintable() and id == id.strip() else repr(id)


def table(rows: Sequence[Sequence[str]], left: int) -> list[str]:
    """Lines whose first `left` columns are set to the left, and the others to the right."""
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]

    def padded(column: int, cell: str) -> str:
        padding = " " * (widths[column] - _width(cell))
        return cell + padding if column < left else padding + cell

    return ["  ".join(padded(*cell) for cell in enumerate(row)).rstrip() for row in rows]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def strict_json(value: Any) -> Any:
    """`value` with text for keys, and for the numbers that JSON lacks: "inf", "-inf", "nan"."""
    if isinstance(value, Mapping):
        return {str(key): strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict_json(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _width(cell: str) -> int:
    wide = sum(unicodedata.east_asian_width(character) in "WF" for character in cell)
    return len(cell) + wide
