"""Loops, indices and memory access on top of llvmlite's builder."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

BIT, BYTE, INT, LONG = (ir.IntType(bits) for bits in (1, 8, 32, 64))
REAL, POINTER, VOID = ir.FloatType(), ir.PointerType(), ir.VoidType()


@dataclass(frozen=True)
class Variable:
    """A 64-bit integer that is known only at run time. It mixes with Python's own."""

    builder: Any
    value: Any

    def _with(self, instruction: str, other: "Index") -> "Variable":
        return Variable(self.builder, getattr(self.builder, instruction)(self.value, long(other)))

    def __add__(self, other: "Index") -> "Variable":
        return self if other == 0 else self._with("add", other)

    def __sub__(self, other: "Index") -> "Variable":
        return self._with("sub", other)

    def __rsub__(self, other: int) -> "Variable":
        return Variable(self.builder, self.builder.sub(long(other), self.value))

    def __mul__(self, other: "Index") -> "Index":
        return 0 if other == 0 else self if other == 1 else self._with("mul", other)

    def __floordiv__(self, other: "Index") -> "Variable":
        return self if other == 1 else self._with("udiv", other)

    def __rfloordiv__(self, other: int) -> "Variable":
        return Variable(self.builder, self.builder.udiv(long(other), self.value))

    def __mod__(self, other: int) -> "Index":
        return 0 if other == 1 else self._with("urem", other)

    __radd__, __rmul__ = __add__, __mul__


Index = int | Variable


def long(index: Index) -> Any:
    return index.value if isinstance(index, Variable) else LONG(index)


class Code:
    """One function under construction."""

    def __init__(self, module: Any, name: str, result: Any, parameters: Sequence[Any]) -> None:
        self.module = module
        self.function = ir.Function(module, ir.FunctionType(result, parameters), name)
        self.function.attributes.add("nounwind")
        self._entry = ir.IRBuilder(self.function.append_basic_block())
        self.builder = ir.IRBuilder(self.function.append_basic_block())
        self._entry.position_before(self._entry.branch(self.builder.block))

    @property
    def parameters(self) -> list[Any]:
        return [self.variable(p) if p.type == LONG else p for p in self.function.args]

    def variable(self, value: Any) -> Variable:
        return Variable(self.builder, value)

    def slot(self, value: Any) -> Any:
        """A place for a value that changes, which LLVM turns into a register."""
        place = self._entry.alloca(value.type)
        self.builder.store(value, place)
        return place

    def room(self, words: int) -> Any:
        """Stack memory, as a pointer without a type."""
        return self.builder.inttoptr(
            self.builder.ptrtoint(self._entry.alloca(LONG, words), LONG), POINTER
        )

    def at(self, pointer: Any, offset: Index) -> Any:
        """The address `offset` bytes on."""
        return (
            pointer if offset == 0 else self.builder.gep(pointer, [long(offset)], source_etype=BYTE)
        )

    def load(self, pointer: Any, offset: Index, kind: Any, align: int = 1) -> Any:
        return self.builder.load(self.at(pointer, offset), typ=kind, align=align)

    def store(self, pointer: Any, offset: Index, value: Any, align: int = 1) -> None:
        self.builder.store(value, self.at(pointer, offset), align=align)

    def compare(self, first: Index, relation: str, second: Index) -> Any:
        return self.builder.icmp_signed(relation, long(first), long(second))

    def minimum(self, first: Index, second: Index) -> Index:
        if isinstance(first, int) and isinstance(second, int):
            return min(first, second)
        less = self.compare(first, "<", second)
        return self.variable(self.builder.select(less, long(first), long(second)))

    def call(self, name: str, result: Any, *arguments: Any) -> Any:
        """Call an intrinsic, or a function of the C library."""
        if name not in self.module.globals:
            ir.Function(self.module, ir.FunctionType(result, [a.type for a in arguments]), name)
        return self.builder.call(self.module.globals[name], arguments)

    def when(self, condition: Any) -> Any:
        return self.builder.if_then(condition)

    @contextlib.contextmanager
    def loop(self, start: Index, stop: Index, step: int = 1) -> Iterator[Index]:
        """`for i in range(start, stop, step)`."""
        if isinstance(start, int) and isinstance(stop, int) and start < stop <= start + step:
            yield start
            return
        builder = self.builder
        entry, body, done = (
            builder.block,
            builder.append_basic_block(),
            builder.append_basic_block(),
        )
        builder.cbranch(self.compare(start, "<", stop), body, done)
        builder.position_at_end(body)
        counter = builder.phi(LONG)
        counter.add_incoming(long(start), entry)
        yield self.variable(counter)
        following = builder.add(counter, LONG(step), flags=["nsw"])
        counter.add_incoming(following, builder.block)
        builder.cbranch(builder.icmp_signed("<", following, long(stop)), body, done)
        builder.position_at_end(done)

    def spread(self, value: Any, lanes: int) -> Any:
        """A scalar, or the first lane of a vector, in every lane."""
        if not isinstance(value.type, ir.VectorType):
            value = self.builder.insert_element(
                ir.VectorType(value.type, 1)(ir.Undefined), value, INT(0)
            )
        return self.shuffle(value, value, [0] * lanes)

    def resized(self, vector: Any, lanes: int, filling: Any = None) -> Any:
        """The first `lanes` of a vector, lengthened with `filling` or with zeros."""
        own = vector.type.count
        if own == lanes:
            return vector
        other = vector.type([filling] * own if filling is not None else None)
        return self.shuffle(vector, other, [min(lane, own) for lane in range(lanes)])

    def shuffle(self, first: Any, second: Any, lanes: Sequence[int]) -> Any:
        return self.builder.shuffle_vector(
            first, second, ir.VectorType(INT, len(lanes))(list(lanes))
        )


def share(count: Index, part: Index, parts: Index) -> tuple[Index, Index]:
    """The range that one of `parts` equal parts takes of `count` things."""
    return count * part // parts, count * (part + 1) // parts
