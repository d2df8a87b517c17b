"""The one place where lists that a spreadsheet or a script saved are cut into cells.

Their words may be commas and quotes, so a separator or quoting counts only where the file as a
whole bears it out. A cell never spans lines.
"""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from nerv_jax.errors import FormatError

_SEPARATORS = "\t;|,"  # a comma comes last, as numbers hold it
_NUMBER = re.compile(r" *+[-+]?[0-9]++(?:[.,' \xa0\u202f][0-9]++)*+(?:[eE][-+]?[0-9]++)? *+%? *+")
_ID = re.compile(r"[0-9]++([.,]0{1,2}|(\.[0-9]++)?[eE]\+?[0-9]{1,2})?")
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')
_MARK = re.compile(r"<[^\s<>]++>")
_HEADING = re.compile(r"(?!(n/?a|nan|null|none|inf)$)[^\W\d].*", re.IGNORECASE)
_SAMPLE = 1000


class Entry(NamedTuple):
    """A row of a table: its line from 1, its word, and the count or id beside it, or ""."""

    line: int
    word: str
    number: str


class _Layout(NamedTuple):
    separator: str
    quoted: bool
    width: int
    word: int
    number: int

    def read(self, line: str) -> tuple[str, str]:
        """The word and what stands in the place of its number."""
        cells = _cells(line, self.separator, quoted=self.quoted)
        # A script leaves a word that holds the separator unquoted.
        end = self.word + max(len(cells) - self.width, 0) + 1
        joined = [*cells[: self.word], self.separator.join(cells[self.word : end]), *cells[end:]]
        for row in (joined, cells):
            word, number = ("".join(row[k : k + 1]) for k in (self.word, self.number))
            if _NUMBER.fullmatch(number):
                break
        if not word and '""' in line.split(self.separator) and _NUMBER.fullmatch(number):
            word = '""'  # an empty cell has no count
        return word.strip(" ") or word[:1], number.strip()

    def fits(self, line: str) -> bool:
        word, number = self.read(line)
        return bool(word and _NUMBER.fullmatch(number)) and len(word.split()) < 2

    def is_header(self, line: str) -> bool:
        word, number = self.read(line)
        is_named = bool(_HEADING.fullmatch(number)) or (not number and self.number < self.word)
        return is_named and bool(_HEADING.fullmatch(word))


def entries(lines: Sequence[str], name: object) -> list[Entry] | None:
    """The rows under the header of a table of words and numbers; None if it is no such table."""
    rows = [(place, line) for place, line in enumerate(lines, start=1) if not _is_empty(line)]
    layout = _layout_of([line for _, line in rows if not _MARK.fullmatch(line)])
    if layout is None:
        return None
    first = next(k for k, (_, line) in enumerate(rows) if layout.fits(line))
    start = next((k + 1 for k in range(first) if layout.is_header(rows[k][1])), 0)
    found = []
    for place, line in rows[start:]:
        word, number = layout.read(line)
        # Scripts list a few words without a number, and do so between tabs.
        may_be_bare = _MARK.fullmatch(word) or layout.separator == "\t"
        if not word or not (_NUMBER.fullmatch(number) or may_be_bare):
            raise FormatError(
                f"{name}: its lines are a word and a number, but line {place} is {line!r:.60}. "
                "Remove that line, or list the words alone."
            )
        found.append(Entry(place, word if number else word.partition(" ")[0] or word, number))
    return found


def in_order_of_ids(found: Sequence[Entry]) -> list[str] | None:
    """The words by their numbers, if those are the ids from 0, each once."""
    whole = (entry for entry in found if _ID.fullmatch(entry.number))
    by_id = {float(entry.number.replace(",", ".")): entry.word for entry in whole}
    ids = range(len(found))
    return [by_id[id] for id in ids] if by_id.keys() == set(ids) else None


def column(lines: Sequence[str]) -> list[str]:
    """The cell of each line, if they are one column of a spreadsheet; or else the lines."""
    filled = [line for line in lines if line]
    for separator in _SEPARATORS:
        if len(filled) > 1 and all(line.endswith(separator) for line in filled):
            rows = [_cells(line, separator) for line in lines]
            if not any(any(row[1:]) for row in rows):
                return ["".join(row[:1]) for row in rows]
    if not _are_quoted(filled):
        return list(lines)
    return ["\t".join(_cells(line, "\t")) for line in lines]


def grid(lines: Sequence[str]) -> list[tuple[int, list[str]]]:
    """The line and the filled cells of each row of a table of numbers, from its first number on."""
    rows = [(place, line) for place, line in enumerate(lines, start=1) if not _is_empty(line)]
    last = rows[-1][1].strip() if rows else ""
    separator = next((s for s in _SEPARATORS if len(_cells(last, s)) > 1), " ")
    cut = [(n, [x.strip() for x in _cells(line, separator) if x.strip()]) for n, line in rows]
    numeric = (k for k, (_, cells) in enumerate(cut) if any(map(_NUMBER.fullmatch, cells)))
    return cut[next(numeric, len(cut)) :]


def _cells(line: str, separator: str, *, quoted: bool = True) -> list[str]:
    if quoted:
        try:
            return next(csv.reader([line], delimiter=separator, strict=True), [])
        except csv.Error:  # the quote is a word
            pass
    return line.split(separator)


def _is_empty(line: str) -> bool:
    return not line.replace('""', "").strip(f" {_SEPARATORS}")


def _are_quoted(cells: Sequence[str]) -> bool:
    """Whether a CSV writer made these: it quotes all text, or just what needs it."""
    quoted = [cell[1:-1] for cell in cells if cell != '""' and _QUOTED.fullmatch(cell)]
    bare = [cell for cell in cells if not _QUOTED.fullmatch(cell)]
    if not quoted or any('"' in cell for cell in bare):
        return False
    if len(quoted) > len(bare) and all(map(_NUMBER.fullmatch, bare)):
        return len(quoted) > 1 or '"' in quoted[0]
    marks = {'"', *_SEPARATORS} - set("".join(bare))
    return not any(map(marks.isdisjoint, quoted))


def _layout_of(lines: Sequence[str]) -> _Layout | None:
    sample = lines[:: len(lines) // _SAMPLE + 1]
    layouts = [x for separator in _SEPARATORS if (x := _layout_by(separator, sample, lines))]
    fits = {layout: sum(map(layout.fits, sample)) for layout in layouts}
    best = max(fits, key=fits.__getitem__, default=None)
    if best is None:
        return None
    headers = [k for k, line in enumerate(sample) if best.is_header(line)]
    titles = headers[0] if headers and not any(map(best.fits, sample[: headers[0]])) else 0
    rows = len(sample) - titles - sum(best.separator in sample[k] for k in headers)
    return best if 2 * fits[best] > rows else None


def _layout_by(separator: str, sample: Sequence[str], lines: Sequence[str]) -> _Layout | None:
    rows = [row for line in sample if len(row := _cells(line, separator)) > 1]
    rows = [row for row in rows if any(map(_NUMBER.fullmatch, row))]
    if not rows:
        return None
    widths = Counter(map(len, rows))
    width = max(sorted(widths), key=widths.__getitem__)
    columns = list(zip(*(row for row in rows if len(row) == width), strict=True))
    shares = {
        k: sum(bool(_NUMBER.fullmatch(cell)) for cell in cells) / sum(map(bool, cells))
        for k, cells in enumerate(columns)
        if any(cells)
    }
    word = next((k for k, share in shares.items() if share < 0.5), min(shares, default=0))
    numbers = [k for k, share in shares.items() if share >= 0.5 and k != word]
    if not numbers:
        return None
    number = next((k for k in numbers if k > word), numbers[-1])
    # Between tabs, scripts write a word such as "this" as it is.
    words = [cell for line in lines for cell in line.split(separator)[word : word + 1]]
    return _Layout(separator, separator != "\t" or _are_quoted(words), width, word, number)
