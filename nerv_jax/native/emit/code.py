"""The `Writer` of LLVM's text."""

import contextlib
import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from nerv_jax.native.emit.writer import POINTER, Count, Number, Value, Writer
from nerv_jax.native.terms import BFLOAT16, BOOL, INT32, INT64

_FLOATS = {2: "half", 4: "float", 8: "double"}
_RELATIONS = {"eq": "oeq", "ne": "une", "lt": "olt", "le": "ole", "gt": "ogt", "ge": "oge"}


def spelt(dtype: np.dtype | None, lanes: int = 1) -> str:
    if dtype is None:
        return "void"
    kind = dtype.kind
    if kind in "iu":
        element = f"i{8 * dtype.itemsize}"
    elif dtype == BFLOAT16:
        element = "bfloat"
    else:
        element = _FLOATS[dtype.itemsize] if kind == "f" else "i1" if kind == "b" else "ptr"
    return element if lanes == 1 else f"<{lanes} x {element}>"


def _suffix(x: Value) -> str:
    """How an intrinsic's name spells a type."""
    element = "p0" if x.dtype == POINTER else f"{'if'[x.dtype.kind == 'f']}{8 * x.dtype.itemsize}"
    return element if x.lanes == 1 else f"v{x.lanes}{element}"


class Module:
    """Functions under construction, by name, and the outside ones that they call."""

    def __init__(self) -> None:
        self.functions: dict[str, Code] = {}
        self.declarations: dict[str, str] = {}

    def __str__(self) -> str:
        return "\n".join([*map(str, self.functions.values()), *self.declarations.values(), ""])


class Code(Writer):
    """One function. It alone has what threads and the operating system need."""

    def __init__(
        self,
        module: Module,
        name: str,
        parameters: Sequence[np.dtype | tuple[np.dtype, int]],
        result: tuple[np.dtype, int] | None = None,
        *,
        is_exported: bool = False,
    ) -> None:
        self.module, self.name, self.result, self._is_exported = module, name, result, is_exported
        kinds = (kind if isinstance(kind, tuple) else (kind, 1) for kind in parameters)
        self.parameters = [Value(self, f"%a{n}", *kind) for n, kind in enumerate(kinds)]
        self._slots: list[str] = []
        self._lines: list[str] = []
        self._known: dict[str, Value] = {}
        self._numbers = itertools.count()
        self._block = "entry"
        module.functions[name] = self

    def __str__(self) -> str:
        linkage, result = "" if self._is_exported else "internal ", spelt(*self.result or (None,))
        head = f'define {linkage}{result} @"{self.name}"({", ".join(map(str, self.parameters))})'
        end = "unreachable" if self.result else "ret void"
        return "\n".join([f"{head} nounwind {{", "entry:", *self._slots, *self._lines, end, "}"])

    @property
    def address(self) -> Value:
        return Value(self, f'@"{self.name}"', POINTER)

    def function(
        self, name: str, parameters: Sequence[np.dtype], write: Callable[[Writer], None]
    ) -> "Code":
        if name not in self.module.functions:
            write(Code(self.module, name, parameters))
        return self.module.functions[name]

    def argument(self, x: Value) -> str:
        return f"{spelt(x.dtype, x.lanes)} {x.name}"

    def constant(self, value: Any, dtype: np.dtype, lanes: int = 1) -> Value:
        if dtype.kind == "f":
            with np.errstate(over="ignore"):
                text = "0x" + struct.pack(">d", float(dtype.type(value))).hex()
        elif dtype.kind in "iu":
            half = 1 << 8 * dtype.itemsize - 1
            text = str((int(value) + half) % (2 * half) - half)
        else:
            text = "null" if dtype == POINTER else "true" if value else "false"
        return Value(self, text if lanes == 1 else f"splat ({spelt(dtype)} {text})", dtype, lanes)

    def binary(self, instruction: str, first: Number, second: Number) -> Value:
        a, b = self.alike(first, second)
        return self.pure(f"{'f' * (a.dtype.kind == 'f')}{instruction} {a}, {b.name}", a)

    def negated(self, x: Value) -> Value:
        return self.pure(f"fneg {x}", x)

    def compare(self, first: Number, relation: str, second: Number) -> Value:
        a, b = self.alike(first, second)
        sign = "" if relation in ("eq", "ne") else "s" if a.dtype.kind == "i" else "u"
        how = f"fcmp {_RELATIONS[relation]}" if a.dtype.kind == "f" else f"icmp {sign}{relation}"
        return self.pure(f"{how} {a}, {b.name}", a, BOOL)

    def select(self, condition: Value, chosen: Number, other: Number) -> Value:
        condition, a, b = self.alike(condition, *self._typed(condition.lanes, chosen, other))
        return self.pure(f"select {condition}, {a}, {b}", a)

    def cast(self, x: Value, dtype: np.dtype) -> Value:
        old, new, grows = x.dtype.kind, dtype.kind, dtype.itemsize > x.dtype.itemsize
        if spelt(x.dtype) == spelt(dtype):
            return Value(self, x.name, dtype, x.lanes)
        if old == "f" and new != "f":
            result = Value(self, "", dtype, x.lanes)
            name = f"llvm.fpto{'s' if new == 'i' else 'u'}i.sat.{_suffix(result)}.{_suffix(x)}"
            return self.call(name, (dtype, x.lanes), x)
        if new == "f":
            how = ("fpext" if grows else "fptrunc") if old == "f" else f"{'us'[old == 'i']}itofp"
        elif x.dtype == POINTER:
            how = "ptrtoint"
        else:
            how = f"{'zs'[old == 'i']}ext" if grows or old == "b" else "trunc"
        return self.pure(f"{how} {x} to {spelt(dtype, x.lanes)}", x, dtype)

    def bitcast(self, x: Value, dtype: np.dtype) -> Value:
        lanes = x.lanes * x.dtype.itemsize // dtype.itemsize
        return self.pure(f"bitcast {x} to {spelt(dtype, lanes)}", x, dtype, lanes)

    def intrinsic(self, name: str, *xs: Number) -> Value:
        values = self.alike(*xs)
        first = values[0]
        return self.call(f"llvm.{name}.{_suffix(first)}", (first.dtype, first.lanes), *values)

    def from_library(self, name: str, *xs: Value) -> Value:
        """In a loop that all uses share."""
        dtype, lanes = kind = xs[0].dtype, xs[0].lanes
        if lanes == 1:
            return self.call(name, kind, *xs)
        if (own := f"{name}.{lanes}") not in self.module.functions:
            each = Code(self.module, own, [kind] * len(xs), kind)
            slots = list(map(each.slot, each.parameters))
            with each.loop(0, lanes * dtype.itemsize, dtype.itemsize) as offset:
                places = [each.at(slot.address, offset) for slot in slots]
                given = (each.load(place, dtype) for place in places)
                each.store(places[0], each.call(name, (dtype, 1), *given))
            each.leave(slots[0].get())
        return self.call(self.module.functions[own], kind, *xs)

    def spread(self, x: Value, lanes: int) -> Value:
        if x.lanes == lanes:
            return x
        if not x.name.startswith("%"):
            return Value(self, f"splat ({x})", x.dtype, lanes)
        return self.shuffle(x, x, [0] * lanes)

    def ramp(self, lanes: int, dtype: np.dtype, stride: int = 1) -> Value:
        numbers = ", ".join(str(self.constant(lane * stride, dtype)) for lane in range(lanes))
        return Value(self, f"<{numbers}>" if lanes > 1 else "0", dtype, lanes)

    def shuffle(self, first: Value, second: Value, lanes: Sequence[int]) -> Value:
        if len(lanes) == 1:
            source = (first, second)[lanes[0] // first.lanes]
            return self.pure(
                f"extractelement {source}, i32 {lanes[0] % first.lanes}", first, None, 1
            )
        vectors = [
            str(x) if x.lanes > 1 else f"<1 x {spelt(x.dtype)}> {self._as_vector(x)}"
            for x in (first, second)
        ]
        mask = f"{spelt(INT32, len(lanes))} <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        return self.pure(f"shufflevector {', '.join(vectors)}, {mask}", first, None, len(lanes))

    def any(self, mask: Value) -> Value:
        if mask.lanes == 1:
            return mask
        return self.call(f"llvm.vector.reduce.or.v{mask.lanes}i1", (BOOL, 1), mask)

    def room(self, size: int, dtype: np.dtype = INT64) -> Value:
        name = self._fresh("%v")
        self._slots.append(f"{name} = alloca [{size} x i8], align 16")
        return Value(self, name, POINTER)

    def slot(self, value: Value) -> "Variable":
        name = self._fresh("%v")
        self._slots.append(f"{name} = alloca {spelt(value.dtype, value.lanes)}")
        return Variable(Value(self, name, POINTER), value)

    def at(self, pointer: Value, offset: Count) -> Value:
        if isinstance(offset, int) and not offset:
            return pointer
        offset = self.value(offset)
        return self.pure(f"getelementptr i8, {pointer}, {offset}", offset, POINTER)

    def load(self, pointer: Value, dtype: np.dtype, lanes: int = 1) -> Value:
        if pointer.lanes == 1:
            return self._emit(f"load {spelt(dtype, lanes)}, {pointer}, align 1", dtype, lanes)
        nothing, every = (self.constant(n, t, pointer.lanes) for n, t in ((0, dtype), (1, BOOL)))
        name = f"llvm.masked.gather.{_suffix(nothing)}.{_suffix(pointer)}"
        arguments = pointer, self.constant(1, INT32), every, nothing
        return self.call(name, (dtype, pointer.lanes), *arguments)

    def store(self, pointer: Value, value: Value) -> None:
        if pointer.lanes == 1:
            self._lines.append(f"store {value}, {pointer}, align 1")
            return
        name = f"llvm.masked.scatter.{_suffix(value)}.{_suffix(pointer)}"
        every = self.constant(1, BOOL, value.lanes)
        self.call(name, None, value, pointer, self.constant(1, INT32), every)

    def clear(self, pointer: Value, size: Count) -> None:
        zero, no = self.constant(0, np.dtype("u1")), self.constant(0, BOOL)
        self.call("llvm.memset.p0.i64", None, pointer, zero, self.value(size), no)

    def prefetch(self, pointer: Value, *, cache: int, for_writing: bool) -> None:
        numbers = (self.constant(n, INT32) for n in (int(for_writing), 4 - cache, 1))
        self.call("llvm.prefetch.p0", None, pointer, *numbers)

    def atomic_load(self, pointer: Value, order: str) -> Value:
        return self._emit(f"load atomic i64, {pointer} {order}, align 8", INT64, 1)

    def atomic_add(self, pointer: Value, amount: int, order: str) -> Value:
        """What was there before."""
        return self._emit(f"atomicrmw add {pointer}, i64 {amount} {order}", INT64, 1)

    def atomic_exchange(self, pointer: Value, old: Value, new: Value, order: str) -> Value:
        """Whether `old` was there, and so has been replaced."""
        pair = self._emit(f"cmpxchg {pointer}, {old}, {new} {order} monotonic", BOOL, 1)
        return self._emit(f"extractvalue {{i64, i1}} {pair.name}, 1", BOOL, 1)

    def call(
        self, function: str | Writer | Value, result: tuple[np.dtype, int] | None, *arguments: Value
    ) -> Any:
        """Call an intrinsic or the C library by name, a function of the module, or a pointer."""
        kind = spelt(*result or (None,))
        if isinstance(function, str):
            kinds = ", ".join(spelt(x.dtype, x.lanes) for x in arguments)
            self.module.declarations[function] = f'declare {kind} @"{function}"({kinds})'
        name = function if isinstance(function, str) else function.name
        name = name if isinstance(function, Value) else f'@"{name}"'
        text = f"call {kind} {name}({', '.join(map(str, arguments))})"
        return self._emit(text, *result) if result else self._lines.append(text)

    def leave(self, value: Value | None = None) -> None:
        self._lines.append(f"ret {value or 'void'}")
        self._open(self._fresh("b"))

    @contextlib.contextmanager
    def when(self, condition: Value | bool) -> Iterator[None]:
        if condition is True:
            yield
            return
        body, done, known = self._fresh("b"), self._fresh("b"), dict(self._known)
        self._lines.append(f"br {self.value(condition, BOOL)}, label %{body}, label %{done}")
        self._open(body)
        yield
        self._lines.append(f"br label %{done}")
        self._open(done)
        self._known = known

    @contextlib.contextmanager
    def counted(self, start: Count, stop: Count, step: int) -> Iterator[Count]:
        is_known = isinstance(start, int) and isinstance(stop, int) and start < stop
        with self.when(is_known or self.compare(start, "lt", stop)):
            body, latch, done = (self._fresh("b") for _ in range(3))
            entry, following, known = self._block, self._fresh("%v"), dict(self._known)
            self._lines.append(f"br label %{body}")
            self._open(body)
            first = self.value(start).name
            counter = self._emit(f"phi i64 [{first}, %{entry}], [{following}, %{latch}]", INT64, 1)
            yield counter
            self._lines += [f"br label %{latch}", f"{latch}:"]
            self._lines.append(f"{following} = add nsw {counter}, {step}")
            again = Value(self, following, INT64) < stop
            self._lines.append(f"br {again}, label %{body}, label %{done}")
            self._open(done)
            self._known = known

    @contextlib.contextmanager
    def repeat(self) -> Iterator[Any]:
        body, done, known = self._fresh("b"), self._fresh("b"), dict(self._known)

        def go_on_if(condition: Value) -> None:
            rest = self._fresh("b")
            self._lines.append(f"br {condition}, label %{rest}, label %{done}")
            self._open(rest)

        self._lines.append(f"br label %{body}")
        self._open(body)
        yield go_on_if
        self._lines.append(f"br label %{body}")
        self._open(done)
        self._known = known

    def pure(
        self, text: str, like: Value, dtype: np.dtype | None = None, lanes: int | None = None
    ) -> Value:
        """An instruction without effects, whose result is `like` another value."""
        if (known := self._known.get(text)) is None:
            known = self._known[text] = self._emit(text, like.dtype, like.lanes)
        return Value(self, known.name, like.dtype if dtype is None else dtype, lanes or like.lanes)

    def _typed(self, lanes: int, *xs: Number) -> list[Value]:
        values = self.alike(*xs)
        return [self.spread(x, max(lanes, x.lanes)) for x in values]

    def _as_vector(self, x: Value) -> str:
        return self.pure(f"insertelement <1 x {spelt(x.dtype)}> poison, {x}, i32 0", x).name

    def _emit(self, text: str, dtype: np.dtype, lanes: int) -> Value:
        name = self._fresh("%v")
        self._lines.append(f"{name} = {text}")
        return Value(self, name, dtype, lanes)

    def _open(self, block: str) -> None:
        self._lines.append(f"{block}:")
        self._block = block

    def _fresh(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"


class Variable:
    """A `Slot` with an address."""

    def __init__(self, address: Value, first: Value) -> None:
        self.address, self._kind = address, (first.dtype, first.lanes)
        self.set(first)

    def get(self) -> Value:
        return self.address.code.load(self.address, *self._kind)

    def set(self, value: Value) -> None:
        self.address.code.store(self.address, value)
