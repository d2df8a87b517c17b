"""A program as text, for those who work on the passes."""

from collections import Counter
from collections.abc import Iterator, Sequence

from nerv_jax.native.program import (
    Assign,
    Item,
    Nest,
    Product,
    Program,
    While,
    arrays_used,
    assigns,
)
from nerv_jax.native.terms import Apply, Array, Axis, Index, Indices, Number, Position, Read, Term


def text(program: Program) -> str:
    """The arrays, and then each stage. A star marks the axis of the rows."""
    arrays = dict.fromkeys([*program.arguments, *program.results, *arrays_used(*program.items)])
    names = {array: f"{array.home.name.lower()}{n}" for n, array in enumerate(arrays)}
    lines = []
    for array, name in names.items():
        row = program.row_axes.get(array)
        sizes = (f"{size}{'*' * (axis == row)}" for axis, size in enumerate(array.shape))
        lines.append(f"{name}: {array.dtype}[{', '.join(sizes)}]")
    parts = [(("block", "loop")[number % 2], part) for number, part in enumerate(program.parts)]
    for stage, items in [("start", program.start), *parts, ("finish", program.finish)]:
        lines += [f"{stage}:", *_indented(_Printer(names).lines(items))] if items else []
    return "\n".join(lines)


class _Printer:
    def __init__(self, names: dict[Array, str]) -> None:
        self._names = names
        self._texts: dict[Term, str] = {}

    def lines(self, items: Sequence[Item]) -> Iterator[str]:
        for item in items:
            if isinstance(item, While):
                yield f"while {self._names[item.flag]}:"
                yield from _indented(self.lines(item.body))
                continue
            own = assigns([item])
            order = item.order if isinstance(item, Nest) else own[0].axes
            axes = ", ".join(f"{_name(a)} < {a.size}{'*' * (a == own[0].row)}" for a in order)
            if isinstance(item, Product):
                axes += f", in tiles along {_name(item.width)}"
            elif isinstance(item, Nest) and item.vector:
                axes += f", in vectors along {_name(item.vector)}"
            yield f"for {axes}:" if axes else "once:"
            yield from _indented(self._body(own))

    def _body(self, own: list[Assign]) -> Iterator[str]:
        terms = list(dict.fromkeys(term for assign in own for term in assign.terms))
        uses = Counter([*(a.value for a in own), *(x for term in terms for x in term.arguments)])
        for number, term in enumerate(terms):
            self._texts[term] = self._term(term)
            if isinstance(term, Apply) and uses[term] > 1:
                yield f"t{number} = {self._texts[term]}"
                self._texts[term] = f"t{number}"
        for assign in own:
            place, value = self._element(assign.array, assign.indices), self._texts[assign.value]
            if assign.how:
                value = f"{assign.how} of {f'{place} and ' * assign.adds}all {value}"
            guard = "" if assign.guard is None else f" if {self._texts[assign.guard]}"
            yield f"{place} = {value}{guard}"

    def _term(self, term: Term) -> str:
        if isinstance(term, Number):
            return f"{term.value:g}"
        if isinstance(term, Position):
            return self._index(term.index)
        if isinstance(term, Read):
            return self._element(term.array, term.indices)
        assert isinstance(term, Apply)
        name = term.dtype.name if term.function == "convert" else term.function
        return f"{name}({', '.join(self._texts[x] for x in term.arguments)})"

    def _element(self, array: Array, indices: Indices) -> str:
        return f"{self._names[array]}[{', '.join(map(self._index, indices))}]"

    def _index(self, index: Index) -> str:
        words = [
            f"{factor} " * (factor != 1)
            + (_name(c) if isinstance(c, Axis) else f"clamp({self._texts[c.term]}, {c.size})")
            for c, factor in index.parts
        ]
        return " + ".join(words + [str(index.offset)] * bool(index.offset or not words))


def _name(axis: Axis) -> str:
    return f"i{axis.number}"


def _indented(lines: Iterator[str]) -> list[str]:
    return [f"  {line}" for line in lines]
