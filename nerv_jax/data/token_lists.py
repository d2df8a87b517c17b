"""Lists of one token a line, bare or with counts, as scripts and spreadsheets write them."""

import re
import warnings
from collections.abc import Sequence

from nerv_jax.errors import DataError, NervWarning, listing

_NUMBER = r"[-+]?[0-9]++(?:\.[0-9]++)?(?:[eE][-+]?[0-9]++)?"
_QUOTED = r'(?P<quoted>"(?:[^"]|"")++")'
_MARK = r"<[^\s<>]++>"
_NAME = r'"?[^\W\d]\w*+"?'
_HEADER = re.compile(rf"{_NAME}(?:(?:[ \t]*+[,;]|[ \t])[ \t]*+{_NAME})++[ \t,;]*+")


def _layouts(token: str, field: str, rest: str) -> dict[re.Pattern[str], bool]:
    """Each pattern of a line, and whether it is a table's. A `field` is a token without commas."""
    count = rf'[,;] ?"?{_NUMBER}"?'
    layouts = {
        rf"(?:{_QUOTED}|(?P<token>{field})){count}[,;].*": True,
        rf"(?:{_QUOTED}|(?P<token>{token})){count}[ \t]*+": True,
        rf"[0-9]++[,;](?:{_QUOTED}|(?P<token>{token}))[ \t]*+": True,
        rf"(?P<token>{token})[ \t]++{_NUMBER}{rest}": False,
        rf" *+[0-9]++[ \t](?P<token>{token})[ \t]*+": False,  # as `uniq -c` writes
    }
    return {re.compile(layout): is_table for layout, is_table in layouts.items()}


_LAYOUTS = {
    "word": _layouts(r"\S+", r"[^\s,;]++", "(?: .*)?"),
    "char": _layouts(rf"{_MARK}|.", rf"{_MARK}|[^,;]", r"[ \t]*+"),
}


def listed_tokens(lines: Sequence[str], unit: str, name: str) -> list[str]:
    """The tokens, without the counts or ids that most lines have after them or before them."""
    cleaned = (" ".join(line.split()) if unit == "word" else line for line in lines)
    rows = {number: row for number, row in enumerate(cleaned, start=1) if row}
    layout = _layout_of(list(rows.values()), unit)
    tokens = []
    for place, (number, row) in enumerate(rows.items()):
        if layout and (found := layout.fullmatch(row)):
            tokens.append(found["token"] or found["quoted"][1:-1].replace('""', '"'))
        elif layout and not place and _HEADER.fullmatch(row):
            continue
        elif not (layout and _LAYOUTS[unit][layout]) or re.fullmatch(_MARK, row):
            tokens.append(row.split()[0] if unit == "word" else row.strip(" \t") or row[0])
        elif row.strip(",; \t"):
            raise DataError(
                f"Its lines are a token and a count, but line {number} is {row!r:.60}. Remove "
                "that line, or list the tokens alone."
            )
    if unit == "char" and (long := [t for t in tokens if not re.fullmatch(f"{_MARK}|.", t)]):
        message = f"{name}: {listing(long, 3)} is not one character, so no text will match it."
        warnings.warn(f"{message} List one a line, or use unit='word'.", NervWarning, stacklevel=3)
    return tokens


def _layout_of(rows: list[str], unit: str) -> re.Pattern[str] | None:
    if unit == "word" and all(re.fullmatch(r"[0-9,.]+", row) for row in rows):
        return None  # "1,000" has no count
    rows = [row for row in rows if not re.fullmatch(rf"{_MARK}|[,;]+", row)]
    fits = {layout: sum(map(bool, map(layout.fullmatch, rows))) for layout in _LAYOUTS[unit]}
    best = max(fits, key=fits.__getitem__)
    return best if 2 * fits[best] > sum(not _HEADER.fullmatch(row) for row in rows) else None
