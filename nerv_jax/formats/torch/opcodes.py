"""Plain data out of a PyTorch pickle, by walking its opcodes. Nothing is imported or called."""

import pickletools
from dataclasses import dataclass
from typing import Any

import numpy as np

from nerv_jax.formats.arrays import Entry
from nerv_jax.formats.headers import checked_shape
from nerv_jax.params.dtypes import NUMBERS

_STORAGES = {
    "Bool": "bool", "Byte": "uint8", "Char": "int8", "Short": "int16", "Int": "int32",
    "Long": "int64", "Half": "float16", "BFloat16": "bfloat16", "Float": "float32",
    "Double": "float64", "ComplexFloat": "complex64", "ComplexDouble": "complex128",
}  # fmt: skip
_DTYPES = {
    **{f"torch.{name}": dtype for name, dtype in NUMBERS.items()},
    **{f"torch.{kind}Storage": NUMBERS[name] for kind, name in _STORAGES.items()},
    **{f"torch.cuda.{kind}Storage": NUMBERS[name] for kind, name in _STORAGES.items()},
    "torch.storage.UntypedStorage": NUMBERS["uint8"],
}
_LITERALS = {
    "INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT",
    "UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8", "STRING", "BINSTRING",
    "SHORT_BINSTRING", "BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "NONE",
}  # fmt: skip
_FRESH: dict[str, Any] = {
    "EMPTY_DICT": dict,
    "EMPTY_LIST": list,
    "EMPTY_TUPLE": tuple,
    "NEWTRUE": lambda: True,
    "NEWFALSE": lambda: False,
}


class NotPlainData(Exception):
    """The pickle asks for something that is no tensor and no plain container."""


@dataclass(frozen=True)
class Storage:
    key: str
    dtype: np.dtype
    nbytes: int


@dataclass(frozen=True)
class Tensor:
    """A view of a storage. The offset and the strides count elements."""

    storage: Storage
    offset: int
    strides: tuple[int, ...]
    entry: Entry


@dataclass(frozen=True)
class _Builder:
    name: str


def load(stream: Any) -> tuple[Any, list[Storage]]:
    """The value of the next pickle in `stream`, and every storage that it names."""
    machine = _Machine()
    for opcode, argument, _ in pickletools.genops(stream):
        machine.step(opcode.name, argument)
    (value,) = machine.stack
    return value, machine.storages


class _Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self.storages: list[Storage] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def step(self, name: str, argument: Any) -> None:
        stack = self.stack
        if name in _LITERALS:
            stack.append(argument)
        elif name in _FRESH:
            stack.append(_FRESH[name]())
        elif name == "MARK":
            self._marks.append(len(stack))
        elif name in ("BINPUT", "LONG_BINPUT", "MEMOIZE"):
            self._memo[len(self._memo) if argument is None else argument] = stack[-1]
        elif name in ("BINGET", "LONG_BINGET"):
            stack.append(self._memo[argument])
        elif name in ("TUPLE", "TUPLE1", "TUPLE2", "TUPLE3"):
            stack.append(tuple(self._pop(int(name[5:]) if name[5:] else None)))
        elif name in ("APPEND", "APPENDS"):
            items = self._pop(1 if name == "APPEND" else None)
            list.extend(stack[-1], items)
        elif name in ("SETITEM", "SETITEMS"):
            items = self._pop(2 if name == "SETITEM" else None)
            dict.update(stack[-1], _mapping(zip(items[::2], items[1::2], strict=True)))
        elif name == "GLOBAL":
            stack.append(_global(argument.replace(" ", ".")))
        elif name == "STACK_GLOBAL":
            stack.append(_global(".".join(self._pop(2))))
        elif name == "REDUCE":
            builder, arguments = self._pop(2)
            stack.append(_BUILDERS[builder.name](*arguments))
        elif name == "BUILD" and isinstance(stack[-2], dict):
            stack.pop()  # a state dict's table of module versions
        elif name == "BINPERSID":
            self.storages.append(_storage(*stack.pop()))
            stack.append(self.storages[-1])
        elif name not in ("PROTO", "FRAME", "STOP"):
            raise NotPlainData(f"the pickle instruction {name}")

    def _pop(self, count: int | None) -> list[Any]:
        """The last `count` values, or those since the last mark."""
        start = self._marks.pop() if count is None else len(self.stack) - count
        if start < 0:
            raise ValueError("the pickle takes a value that it never gave")
        items = self.stack[start:]
        del self.stack[start:]
        return items


def _global(name: str) -> Any:
    if name in _DTYPES:
        return _DTYPES[name]
    if name not in _BUILDERS:
        raise NotPlainData(f"{name:.100}")
    return _Builder(name)


def _mapping(pairs: Any = ()) -> dict[Any, Any]:
    result = {}
    for key, value in pairs:
        if not isinstance(key, str | int | float):
            raise NotPlainData(f"a {type(key).__name__} as the key of a dict")
        result[key] = value
    return result


def _storage(kind: Any, dtype: Any, key: Any, _: Any, count: Any, view: Any = None) -> Storage:
    if view is not None:
        raise NotPlainData("a view of a storage, as PyTorch wrote before 0.4")
    if kind != "storage" or not isinstance(dtype, np.dtype) or not isinstance(key, str):
        raise ValueError("a storage is described wrongly")
    return Storage(key, dtype, Entry(checked_shape([count]), dtype).nbytes)


def _tensor(storage: Any, offset: Any, shape: Any, strides: Any, dtype: Any, bits: Any) -> Tensor:
    if bits:
        raise NotPlainData("a lazily negated or conjugated tensor")
    if not isinstance(storage, Storage) or not isinstance(dtype, np.dtype):
        raise ValueError("a tensor has no storage")
    offset, *strides = (checked_shape([number])[0] for number in (offset, *strides))
    if len(strides) != len(shape):
        raise ValueError("the strides of a tensor do not fit its shape")
    return Tensor(storage, offset, tuple(strides), Entry(checked_shape(shape), dtype))


def _typed_tensor(storage: Any, offset: Any, shape: Any, strides: Any, *rest: Any) -> Tensor:
    return _tensor(storage, offset, shape, strides, storage.dtype, any(rest[2:]))


def _untyped_tensor(storage: Any, offset: Any, shape: Any, strides: Any, *rest: Any) -> Tensor:
    return _tensor(storage, offset, shape, strides, rest[2], any(rest[3:]))


_BUILDERS: dict[str, Any] = {
    "collections.OrderedDict": _mapping,
    "torch.Size": checked_shape,
    "torch._utils._rebuild_tensor": _typed_tensor,
    "torch._utils._rebuild_tensor_v2": _typed_tensor,
    "torch._utils._rebuild_tensor_v3": _untyped_tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
}
