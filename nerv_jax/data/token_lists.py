"""Lists of one token a line, bare or with counts, as scripts and spreadsheets write them."""

import re
from collections.abc import Sequence

from nerv_jax.errors import DataError, listing
from nerv_jax.files import tables

_NUMBER = r"[-+]?[0-9]++(?:\.[0-9]++)?(?:[eE][-+]?[0-9]++)?"
_MARK = r"<[^\s<>]++>"
_HEADER = re.compile(r'"?[^\W\d]\w*+"?(?:[ \t]++"?[^\W\d]\w*+"?)++[ \t]*+')
_TOKENS = {"word": r"\S+", "char": rf"{_MARK}|."}
_AFTER_COUNT = {"word": "(?: .*)?", "char": r"[ \t]*+"}


def listed_tokens(lines: Sequence[str], unit: str, name: str) -> list[str]:
    """The tokens, without the counts or ids that most lines have after them or before them."""
    are_numbers = unit == "word" and all(re.fullmatch(r"[0-9,. ]*+", line) for line in lines)
    found = None if are_numbers else tables.entries(lines, name)  # "1,000" has no count
    tokens = [entry.word for entry in found] if found else _between_spaces(lines, unit)
    if unfit := [token for token in tokens if not re.fullmatch(_TOKENS[unit], token)]:
        kind, repair = ("word", "") if unit == "word" else ("character", ", or use unit='word'")
        raise DataError(
            f"{listing(unfit, 3)} is not one {kind}, so no text would match it. List one "
            f"{kind} a line{repair}."
        )
    return tokens


def _between_spaces(lines: Sequence[str], unit: str) -> list[str]:
    cleaned = (" ".join(line.split()) if unit == "word" else line for line in tables.column(lines))
    rows = [row for row in cleaned if row]
    layout = _layout_of(rows, unit)
    tokens = []
    for place, row in enumerate(rows):
        if layout and (found := layout.fullmatch(row)):
            tokens.append(found["token"])
        elif not (layout and not place and _HEADER.fullmatch(row)):
            tokens.append(row.split()[0] if unit == "word" else row.strip(" \t") or row[0])
    return list(filter(None, tables.column(tokens))) if layout else tokens


def _layout_of(rows: list[str], unit: str) -> re.Pattern[str] | None:
    token = rf"(?P<token>{_TOKENS[unit]})"
    layouts = [
        re.compile(rf"{token}[ \t]++{_NUMBER}{_AFTER_COUNT[unit]}"),
        re.compile(rf" *+[0-9]++[ \t]{token}[ \t]*+"),  # as `uniq -c` writes
    ]
    rows = [row for row in rows if not re.fullmatch(rf"{_MARK}|[,;]+", row)]
    fits = {layout: sum(map(bool, map(layout.fullmatch, rows))) for layout in layouts}
    best = max(fits, key=fits.__getitem__)
    return best if 2 * fits[best] > sum(not _HEADER.fullmatch(row) for row in rows) else None
