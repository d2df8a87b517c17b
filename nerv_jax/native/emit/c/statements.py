"""The text of C functions: blocks, names, and no variable that nothing reads."""

import contextlib
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_VARIABLE = re.compile(r"\bv\d+\b")


class _Line(NamedTuple):
    depth: int
    text: str
    sets: str | None  # the variable for whose sake alone it is there


class Statements:
    """One function's body."""

    def __init__(self) -> None:
        self._lines: list[_Line] = []
        self._known: dict[tuple[str, str], str] = {}
        self._types: dict[str, str] = {}
        self._numbers = itertools.count()
        self._depth = 1

    def fresh(self, kind: str) -> str:
        name = f"v{next(self._numbers)}"
        self._types[name] = kind
        return name

    def add(self, text: str, sets: str | None = None) -> None:
        self._lines.append(_Line(self._depth, text, sets))

    def declare(self, kind: str, expression: str) -> str:
        name = self.fresh(kind)
        self.add(f"{_declared(kind, name)} = {expression};", name)
        return name

    def pure(self, kind: str, expression: str) -> str:
        """A variable with the value of an expression that has no effect, and reads no memory."""
        if (kind, expression) not in self._known:
            self._known[kind, expression] = self.declare(kind, expression)
        return self._known[kind, expression]

    @contextlib.contextmanager
    def block(self, head: str) -> Iterator[None]:
        known = dict(self._known)
        self.add(f"{head} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.add("}")
        self._known = known

    @contextlib.contextmanager
    def outlined(self, functions: dict[str, str]) -> Iterator[None]:
        """What is written within becomes a call. `functions` has the name of each text."""
        outer, outside = (self._lines, self._known, self._depth), len(self._types)
        self._lines, self._known, self._depth = [], {}, 1
        yield
        body = self._live_text()
        self._lines, self._known, self._depth = outer
        names = list(dict.fromkeys(_VARIABLE.findall(body)))
        given = [name for name in names if int(name[1:]) < outside]
        # Numbered anew, equal work on other arrays has the same text.
        numbers = {name: f"v{n}" for n, name in enumerate(dict.fromkeys(given + names))}
        text = _VARIABLE.sub(lambda found: numbers[found[0]], self._definition(given, body))
        self.add(f"{functions.setdefault(text, f'nest{len(functions)}')}({', '.join(given)});")

    def definition(self, parameters: Sequence[str]) -> str:
        """All that follows a function's name."""
        return self._definition(parameters, self._live_text())

    def _definition(self, parameters: Sequence[str], body: str) -> str:
        read = set(_VARIABLE.findall(body))
        unused = "".join(f"  (void){name};\n" for name in parameters if name not in read)
        head = ", ".join(_declared(self._types[name], name) for name in parameters)
        return f"({head or 'void'}) {{\n{unused}{body}}}\n"

    def _live_text(self) -> str:
        needs: dict[str | None, list[str]] = defaultdict(list)
        for line in self._lines:
            needs[line.sets] += _VARIABLE.findall(line.text)
        live: set[str | None] = set()
        pending: list[str | None] = [None]
        while pending:
            if (name := pending.pop()) not in live:
                live.add(name)
                pending += needs[name]
        return "".join(f"{'  ' * x.depth}{x.text}\n" for x in self._lines if x.sets in live)


def _declared(kind: str, name: str) -> str:
    return kind + " " * (not kind.endswith("*")) + name
