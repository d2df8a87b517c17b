"""Lists of one token a line, bare or with counts, as scripts and spreadsheets write them."""

import re
import warnings
from collections.abc import Sequence

from nerv_jax.errors import NervWarning, listing

_NUMBER = r"[-+]?[0-9]++(?:\.[0-9]++)?(?:[eE][-+]?[0-9]++)?"
_QUOTED = r'"(?:[^"]|"")++"'
_MARK = r"<[^\s<>]++>"
_HEADER = re.compile(r'\s*+"?[^\W\d]++"?(?:[ \t]++|[,;] ?)"?[^\W\d]++"?\s*+')


def _layouts(token: str, rest: str) -> list[re.Pattern[str]]:
    return [
        re.compile(layout)
        for layout in (
            rf"(?P<token>{token})[ \t]++{_NUMBER}{rest}",
            rf" *+[0-9]++[ \t](?P<token>{token})[ \t]*+",  # as `uniq -c` writes
            rf"(?:(?P<quoted>{_QUOTED})|(?P<token>{token}))[,;] ?{_NUMBER}[ \t]*+",
            rf"[0-9]++[,;](?:(?P<quoted>{_QUOTED})|(?P<token>{token}))[ \t]*+",
        )
    ]


_LAYOUTS = {"word": _layouts(r"\S+", "(?: .*)?"), "char": _layouts(rf"{_MARK}|.", r"[ \t]*+")}


def listed_tokens(lines: Sequence[str], unit: str, name: str) -> list[str]:
    """The tokens, without the counts or ids that most lines have after them or before them."""
    rows = [" ".join(line.split()) for line in lines] if unit == "word" else lines
    rows = [row for row in rows if row]
    matches = max(
        ([layout.fullmatch(row) for row in rows] for layout in _LAYOUTS[unit]),
        key=lambda found: len(found) - found.count(None),
    )
    counted = list(filter(None, matches))
    numerals = all(re.fullmatch(r"[0-9,.]+", row) for row in rows)  # "1,000" has no count
    plain = sum(not re.fullmatch(_MARK, row) and not _HEADER.fullmatch(row) for row in rows)
    if 2 * len(counted) <= plain or (numerals and unit == "word"):
        matches = [None] * len(rows)
    elif not matches[0] and _HEADER.fullmatch(rows[0]):
        rows, matches = rows[1:], matches[1:]
    tokens = [
        _token(found) if found else _bare(row, unit)
        for row, found in zip(rows, matches, strict=True)
    ]
    if unit == "char" and (long := [t for t in tokens if not re.fullmatch(f"{_MARK}|.", t)]):
        message = f"{name}: {listing(long, 3)} is not one character, so no text will match it."
        warnings.warn(f"{message} List one a line, or use unit='word'.", NervWarning, stacklevel=3)
    return tokens


def _token(found: re.Match[str]) -> str:
    return found["token"] or found["quoted"][1:-1].replace('""', '"')


def _bare(row: str, unit: str) -> str:
    return row.split()[0] if unit == "word" else row.strip(" \t") or row[0]
