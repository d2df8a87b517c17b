"""The `Writer` of C. Its vectors are those of GCC and Clang, and its names are in `prelude.h`."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from nerv_jax.native.emit.c import conversions
from nerv_jax.native.emit.c.pieces import Lane, Piece, Pieces, bits_type, literal, type_name
from nerv_jax.native.emit.c.statements import Statements
from nerv_jax.native.emit.writer import POINTER, Count, Number, Value, Writer
from nerv_jax.native.kernel import over
from nerv_jax.native.terms import BOOL, FLOAT16, FLOAT32, INT32, INT64, UINT32

_OPERATORS = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "udiv": "/", "sdiv": "/", "urem": "%",
    "srem": "%", "and": "&", "or": "|", "xor": "^", "shl": "<<", "ashr": ">>", "lshr": ">>",
    "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=",
}  # fmt: skip
_OF_BOOLEANS = {"add": "xor", "sub": "xor", "mul": "and"}
_LEAST_WIDTH = 4


class Module:
    """The functions of one kernel, each after those that it calls.

    Attributes:
        is_split: whether nests are functions of their own, as a compiler needs for a long kernel.
    """

    def __init__(self, vector_bytes: int, is_split: bool) -> None:
        self.vector_bytes, self.is_split = vector_bytes, is_split
        self.functions: dict[str, Code] = {}
        self.nests: dict[str, str] = {}

    def __str__(self) -> str:
        texts = [f"static APART void {name}{text}" for text, name in self.nests.items()]
        how = "APART" if self.is_split else "INLINE"
        texts += [f"static {how} void {f.name}{f.definition()}" for f in self.functions.values()]
        return "\n".join(texts)


class Code(Writer):
    def __init__(self, module: Module, name: str, parameters: Sequence[np.dtype]) -> None:
        self.module, self.name, self._body = module, name, Statements()
        self.parameters = [self._variable(dtype) for dtype in parameters]

    def definition(self) -> str:
        return self._body.definition([x.name for x in self.parameters])

    def address_of(self, name: str) -> Value:
        """Of an array outside the function."""
        return self._made(POINTER, 1, [f"(u8 *){name}"])

    def function(
        self, name: str, parameters: Sequence[np.dtype], write: Callable[[Writer], None]
    ) -> "Code":
        functions = self.module.functions
        if name not in functions:
            functions[name] = Code(self.module, f"tile{len(functions)}", parameters)
            write(functions[name])
        return functions[name]

    def call(
        self, function: str | Writer, result: tuple[np.dtype, int] | None, *arguments: Value
    ) -> Any:
        """A function of the module, or a macro that the prelude has for each type of piece."""
        if isinstance(function, str):
            assert result
            pattern = f"{function}_{{type}}({', '.join('{}' for _ in arguments)})"
            return self._each(pattern, result[0], *self.alike(*arguments))
        return self._body.add(f"{function.name}({', '.join(map(str, arguments))});")

    def argument(self, x: Value) -> str:
        return x.name

    def constant(self, value: Any, dtype: np.dtype, lanes: int = 1) -> Value:
        text = literal(value, dtype)
        return self.spread(Pieces(self, [Piece(text, 1)], dtype, 1, dtype == INT64), lanes)

    def ramp(self, lanes: int, dtype: np.dtype, stride: int = 1) -> Value:
        numbers = (Piece(literal(lane * stride, dtype), 1) for lane in range(lanes))
        return Pieces(self, list(numbers), dtype, lanes)  # vectors, only if arithmetic needs them

    def binary(self, instruction: str, first: Number, second: Number) -> Value:
        a, b = map(_own, self.alike(first, second))
        dtype, is_count = a.dtype, a.is_count and b.is_count
        if dtype == BOOL:
            instruction = _OF_BOOLEANS.get(instruction, instruction)
        sign = _OPERATORS[instruction]
        if sign in ("<<", ">>") and isinstance(second, Value):
            b = _own(b & 8 * dtype.itemsize - 1)
        if dtype.kind in "fb" or is_count or sign not in ("+", "-", "*", "<<"):
            return self._each(f"{{}} {sign} {{}}", dtype, a, b, is_count=is_count)
        # Only unsigned numbers wrap round, and a narrow scalar would become a signed one.
        width = self._width(dtype, a.lanes)
        is_promoted = width == 1 and dtype.itemsize < 4
        unsigned = type_name(UINT32 if is_promoted else bits_type(dtype), width)
        return self._each(f"({{type}})(({unsigned}){{}} {sign} ({unsigned}){{}})", dtype, a, b)

    def negated(self, x: Value) -> Value:
        return self._each("-{}", x.dtype, x)

    def compare(self, first: Number, relation: str, second: Number) -> Value:
        a, b = self.alike(first, second)
        if a.dtype == BOOL:
            a, b = self.cast(a, INT32), self.cast(b, INT32)
        pattern = f"{{}} {_OPERATORS[relation]} {{}}"
        if self._width(BOOL, a.lanes) == 1:
            return self._each(pattern, BOOL, a, b)
        mask = self._each(f"({{type}})({pattern})", bits_type(a.dtype, "i"), a, b)
        return Pieces(self, self._pieces(self._converted(mask, INT32)), BOOL, a.lanes)

    def select(self, condition: Value, chosen: Number, other: Number) -> Value:
        a, b = map(_own, self.alike(chosen, other))
        lanes, dtype, is_count = max(condition.lanes, a.lanes), a.dtype, a.is_count and b.is_count
        both = [self.spread(x, lanes) for x in (a, b)]
        if condition.lanes == 1:
            pattern = f"{condition} ? {{}} : {{}}"
            return self._each(pattern, dtype, *both, is_count=is_count and lanes == 1)
        if self._width(BOOL, lanes) == 1:
            return self._each("{} ? {} : {}", dtype, condition, *both)
        bits = bits_type(dtype, "i")
        mask = self._converted(Pieces(self, self._pieces(condition), INT32, lanes), bits)
        pattern = f"SELECT({{type}}, {type_name(bits, self._width(bits, lanes))}, {{}}, {{}}, {{}})"
        return self._each(pattern, dtype, mask, *both)

    def extreme(self, relation: str, first: Number, second: Number) -> Value:
        a, b = self.alike(first, second)
        if a.dtype != FLOAT32:
            return super().extreme(relation, a, b)
        return self.call("MAX" if relation == "gt" else "MIN", (FLOAT32, a.lanes), a, b)

    def cast(self, x: Value, dtype: np.dtype) -> Value:
        if x.dtype == dtype:
            return x
        if x.dtype == FLOAT16:
            return self.cast(conversions.from_float16(x), dtype)
        if dtype == FLOAT16:
            return conversions.to_float16(self.cast(x, FLOAT32))
        if x.dtype == BOOL:
            return self.cast(Pieces(self, self._pieces(x), INT32, x.lanes) & 1, dtype)
        if x.dtype.kind == "f" and dtype.kind != "f":
            return conversions.saturated(x, dtype, self._converted)
        return self._converted(x, dtype)

    def bitcast(self, x: Value, dtype: np.dtype) -> Value:
        assert x.dtype.itemsize == dtype.itemsize
        old, new = type_name(x.dtype), type_name(dtype)
        if self._width(dtype, x.lanes) > 1 or "f" not in old + new:
            return self._each("({type}){}", dtype, x)
        function = f"({new})bits_of_{old}" if "f" in old else f"{new}_of_bits"
        return self._each(function + "({})", dtype, x)

    def intrinsic(self, name: str, *xs: Number) -> Value:
        x, *others = values = self.alike(*xs)
        if name in ("fabs", "copysign"):
            sign, bits = 1 << 8 * x.dtype.itemsize - 1, bits_type(x.dtype)
            signs = (self.bitcast(other, bits) & sign for other in others)
            return self.bitcast(sum(signs, self.bitcast(x, bits) & sign - 1), x.dtype)
        if name in ("fma", "sqrt") and x.dtype == FLOAT32:
            return self.call(name.upper(), (FLOAT32, x.lanes), *values)
        if name == "fma":
            return x * others[0] + others[1]
        name = "rint" if name == "roundeven" else name
        return self.from_library(name + "f" * (x.dtype == FLOAT32), x)

    def from_library(self, name: str, *xs: Value) -> Value:
        dtype, lanes = xs[0].dtype, zip(*(_own(x).each_lane for x in xs), strict=True)
        calls = (f"{name}({', '.join(map(str, given))})" for given in lanes)
        return self._of_scalars(dtype, [self._body.pure(type_name(dtype), c) for c in calls])

    def spread(self, x: Value, lanes: int) -> Value:
        if x.lanes == lanes:
            return x
        if (width := self._width(x.dtype, lanes)) == 1:
            return Pieces(self, [Piece(x.name, 1)] * lanes, x.dtype, lanes)
        text = f"ALL{width}({'-' * (x.dtype == BOOL)}{x})"
        return self._made(x.dtype, lanes, [text] * over(lanes, width))

    def shuffle(self, first: Value, second: Value, lanes: Sequence[int]) -> Value:
        both = [*self._lanes(first), *self._lanes(second)]
        chosen = [both[lane] for lane in lanes]
        if first.dtype == BOOL and len(chosen) == 1:
            return self._made(BOOL, 1, [f"{chosen[0]} & 1"])
        pieces = self._grouped(first.dtype, chosen, self._width(first.dtype, len(chosen)))
        return Pieces(self, pieces, first.dtype, len(chosen))

    def resized(self, x: Value, lanes: int, filling: Any = 0) -> Value:
        own, width = _own(x), self._width(x.dtype, lanes)
        is_filled = own.ends_in_zeros and filling == 0 and lanes <= len(own.pieces) * width
        if own.pieces[0].width == width and (lanes < x.lanes or is_filled):
            return Pieces(self, own.pieces[: over(lanes, width)], x.dtype, lanes)
        if x.lanes == 1 < lanes:
            is_first = self.compare(self.ramp(lanes, INT32), "eq", 0)
            return self.select(is_first, x, self.constant(filling, x.dtype))
        return super().resized(x, lanes, filling)

    def any(self, mask: Value) -> Value:
        return self._made(BOOL, 1, [f"({' | '.join(map(str, _own(mask).each_lane))}) & 1"])

    def room(self, size: int, dtype: np.dtype = INT64) -> Value:
        stored = dtype if dtype.kind in "fiu" else np.dtype(f"u{dtype.itemsize}")
        name, length = self._body.fresh(""), max(1, size // dtype.itemsize)
        self._body.add(f"{type_name(stored)} {name}[{length}] = {{0}};", name)
        return self.address_of(name)

    def slot(self, value: Value) -> "_Slot":
        return _Slot(self, self._copied(value))

    def assign(self, variable: Value, value: Value) -> None:
        for own, new in zip(self._pieces(variable), self._pieces(value), strict=True):
            self._body.add(f"{own.text} = {new.text};", own.text)

    def at(self, pointer: Value, offset: Count) -> Value:
        if isinstance(offset, int) and not offset:
            return pointer
        offsets = _own(self.value(offset)).each_lane
        return self._made(POINTER, len(offsets), [f"{pointer} + {lane}" for lane in offsets])

    def load(self, pointer: Value, dtype: np.dtype, lanes: int = 1) -> Value:
        if pointer.lanes > 1:
            places = _own(pointer).pieces
            return self._of_scalars(dtype, [self._loaded(dtype, p.text, 0, 1).text for p in places])
        width = self._width(dtype, lanes)
        pieces = [
            self._loaded_part(dtype, pointer.name, start, min(width, lanes - start), width)
            for start in range(0, lanes, width)
        ]
        value = Pieces(self, pieces, dtype, lanes)
        value.ends_in_zeros = True
        return value

    def store(self, pointer: Value, value: Value) -> None:
        dtype, lanes, start = value.dtype, _own(value).each_lane, 0
        if pointer.lanes > 1:
            for place, lane in zip(_own(pointer).pieces, lanes, strict=True):
                self._body.add(f"AT({type_name(dtype)}, {place.text}) = {lane};")
            return
        while start < len(lanes):
            fitting = 1 << (len(lanes) - start).bit_length() - 1
            width = min(self._width(dtype, len(lanes)), fitting if fitting >= _LEAST_WIDTH else 1)
            (piece,) = self._grouped(dtype, lanes[start : start + width], width)
            self._body.add(f"{_element(dtype, pointer.name, start, width)} = {piece.text};")
            start += width

    def prefetch(self, pointer: Value, *, cache: int, for_writing: bool) -> None:
        if not for_writing:  # a stream's sums are in the cache already
            self._body.add(f"PREFETCH({pointer});")

    def when(self, condition: Value | bool) -> contextlib.AbstractContextManager[None]:
        if condition is True:
            return contextlib.nullcontext()
        return self._body.block(f"if ({self.value(condition, BOOL)})")

    @contextlib.contextmanager
    def counted(self, start: Count, stop: Count, step: int) -> Iterator[Count]:
        n = self._variable(INT64)
        with self._body.block(f"for (count {n} = {start}; {n} < {stop}; {n} += {step})"):
            yield n

    @contextlib.contextmanager
    def repeat(self) -> Iterator[Callable[[Value], None]]:
        with self._body.block("for (;;)"):
            yield lambda condition: self._body.add(f"if (!{condition}) break;")

    def apart(self) -> contextlib.AbstractContextManager[None]:
        if self.module.is_split:
            return self._body.outlined(self.module.nests)
        return self._body.block("")

    def _width(self, dtype: np.dtype, lanes: int) -> int:
        """Of the pieces. Narrow integers and booleans go in step with float32."""
        most = self.module.vector_bytes // 4
        if lanes == 1 or most == 1 or dtype == POINTER:
            return 1
        enough = max(_LEAST_WIDTH, 1 << (lanes - 1).bit_length())
        return min(most // over(dtype.itemsize, 4), enough)

    def _variable(self, dtype: np.dtype) -> Value:
        name = self._body.fresh("count" if dtype == INT64 else type_name(dtype))
        return Pieces(self, [Piece(name, 1)], dtype, 1, dtype == INT64)

    def _made(self, dtype: np.dtype, lanes: int, texts: list[str], is_count: bool = False) -> Value:
        width = self._width(dtype, lanes)
        kind = "count" if is_count else type_name(dtype, width)
        pieces = [Piece(self._body.pure(kind, text), width) for text in texts]
        return Pieces(self, pieces, dtype, lanes, is_count)

    def _each(self, pattern: str, dtype: np.dtype, *xs: Value, is_count: bool = False) -> Value:
        """The pattern on each piece of the values. `{type}` is that of its result."""
        lanes = xs[0].lanes
        kind = type_name(dtype, self._width(dtype, lanes))
        groups = zip(*map(self._pieces, xs), strict=True)
        texts = [pattern.format(*(piece.text for piece in own), type=kind) for own in groups]
        return self._made(dtype, lanes, texts, is_count)

    def _copied(self, x: Value) -> Value:
        pieces = self._pieces(x)
        kind = type_name(x.dtype, pieces[0].width)
        copies = [Piece(self._body.declare(kind, piece.text), piece.width) for piece in pieces]
        return Pieces(self, copies, x.dtype, x.lanes)

    def _of_scalars(self, dtype: np.dtype, texts: list[str]) -> Value:
        value = Pieces(self, [Piece(text, 1) for text in texts], dtype, len(texts))
        return Pieces(self, self._pieces(value), dtype, len(texts))

    def _pieces(self, x: Value, width: int | None = None) -> Sequence[Piece]:
        """In the usual width, unless another is given."""
        own, width = _own(x), width or self._width(x.dtype, x.lanes)
        if own.pieces[0].width == width:
            return own.pieces
        return self._grouped(x.dtype, own.each_lane, width)

    def _lanes(self, x: Value) -> list[Lane]:
        return Pieces(self, self._pieces(x), x.dtype, x.lanes).each_lane

    def _grouped(self, dtype: np.dtype, lanes: Sequence[Lane], width: int) -> list[Piece]:
        """The lanes as pieces of the given width."""
        kind, pieces = type_name(dtype, width), []
        for start in range(0, len(lanes), width):
            own = lanes[start : start + width]
            sources = list(dict.fromkeys(lane.piece for lane in own))
            first, last = sources[0], sources[-1]
            numbers = [lane.number + first.width * (lane.piece != first) for lane in own]
            if first.width == width and numbers == list(range(len(own))):
                pieces.append(first)
                continue
            if width > 1 and first.width == last.width > 1 and len(sources) <= 2:
                spare = (n % first.width for n in range(len(own), width))
                order = ", ".join(map(str, itertools.chain(numbers, spare)))
                text = f"SHUFFLE({kind}, {first.text}, {last.text}, {order})"
            else:
                text = str(own[0]) if width == 1 else f"{{{', '.join(map(str, own))}}}"
            pieces.append(Piece(self._body.pure(kind, text), width))
        return pieces

    def _converted(self, x: Value, dtype: np.dtype) -> Value:
        """By C's own conversion."""
        if x.dtype == dtype:
            return x
        old, new = x.dtype.itemsize, dtype.itemsize
        if x.lanes > 1 and x.dtype.kind != "f" and max(old, new) > 2 * min(old, new):
            # GCC would go lane by lane, unless each step doubles or halves.
            x = self._converted(x, np.dtype(f"{x.dtype.kind}{2 * old if new > old else old // 2}"))
            return self._converted(x, dtype)
        width = min(self._width(own, x.lanes) for own in (x.dtype, dtype))
        kind = type_name(dtype, width)
        pattern = f"({kind}){{}}" if width == 1 else f"__builtin_convertvector({{}}, {kind})"
        texts = (pattern.format(piece.text) for piece in self._pieces(x, width))
        return Pieces(self, [Piece(self._body.pure(kind, t), width) for t in texts], dtype, x.lanes)

    def _loaded(self, dtype: np.dtype, pointer: str, start: int, width: int) -> Piece:
        text = _element(dtype, pointer, start, width)
        return Piece(self._body.declare(type_name(dtype, width), text), width)

    def _loaded_part(
        self, dtype: np.dtype, pointer: str, start: int, count: int, width: int
    ) -> Piece:
        """`count` elements and then zeros, in the same parts in which `store` writes them."""
        if count == width:
            return self._loaded(dtype, pointer, start, width)
        if width <= _LEAST_WIDTH or not count:
            scalars = [self._loaded(dtype, pointer, start + n, 1).text for n in range(count)]
            text = f"{{{', '.join(scalars) or 0}}}"
            return Piece(self._body.pure(type_name(dtype, width), text), width)
        half = width // 2
        low = self._loaded_part(dtype, pointer, start, min(count, half), half)
        high = self._loaded_part(dtype, pointer, start + half, max(0, count - half), half)
        return self._grouped(dtype, Pieces(self, [low, high], dtype, width).each_lane, width)[0]


class _Slot:
    def __init__(self, code: Code, variable: Value) -> None:
        self._code, self._variable = code, variable

    def get(self) -> Value:
        return self._code._copied(self._variable)

    def set(self, value: Value) -> None:
        self._code.assign(self._variable, value)


def _own(x: Value) -> Pieces:
    assert isinstance(x, Pieces)
    return x


def _element(dtype: np.dtype, pointer: str, start: int, width: int) -> str:
    place = f"{pointer} + {start * dtype.itemsize}" if start else pointer
    return f"AT({type_name(dtype, width)}, {place})"
