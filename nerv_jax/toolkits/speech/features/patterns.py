"""HTK's name patterns, with `*` and `?`, indexed so that a look-up tries few of them."""

import fnmatch
import re
from collections import Counter, defaultdict
from collections.abc import Sequence


class Patterns:
    """Finds the first of many patterns that a file's name matches."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._numbers: dict[str, int] = {}
        for number, pattern in enumerate(patterns):
            self._numbers.setdefault(pattern, number)
        # Nearly all patterns are a name after at most one star, and are found as they stand.
        wild = [p for p in self._numbers if re.search(r"[*?]", p.removeprefix("*/"))]
        # Each of the others is filed under its rarest piece of plain text.
        pieces = {p: set(re.findall(r"[^*?]+", p)) or {""} for p in wild}
        uses = Counter(piece for own in pieces.values() for piece in own)
        self._by_piece = defaultdict[str, list[str]](list)
        for pattern, own in pieces.items():
            self._by_piece[min(own, key=lambda piece: (uses[piece], -len(piece)))].append(pattern)
        self._lengths = set(map(len, self._by_piece))

    def first(self, name: str) -> int | None:
        """The number of the first pattern that matches; a leading `*/` also matches nothing."""
        rooted = f"/{name}"
        found = [name, *(f"*{rooted[k:]}" for k, letter in enumerate(rooted) if letter == "/")]
        held = {rooted[k : k + n] for n in self._lengths for k in range(len(rooted) - n + 1)}
        for piece in held:
            for pattern in self._by_piece.get(piece, ()):
                glob = pattern.replace("[", "[[]")
                if fnmatch.fnmatchcase(name, glob) or fnmatch.fnmatchcase(rooted, glob):
                    found.append(pattern)
                    break
        return min((self._numbers[p] for p in found if p in self._numbers), default=None)
