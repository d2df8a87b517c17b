"""Plain data out of a PyTorch pickle, by walking its opcodes. Nothing is imported or called."""

import pickletools
import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nerv_jax.formats.arrays import Entry
from nerv_jax.formats.headers import checked_shape
from nerv_jax.params.dtypes import NUMBERS

_STORAGES = {
    "Bool": "bool", "Byte": "uint8", "Char": "int8", "Short": "int16", "Int": "int32",
    "Long": "int64", "Half": "float16", "BFloat16": "bfloat16", "Float": "float32",
    "Double": "float64", "ComplexFloat": "complex64", "ComplexDouble": "complex128",
    "QInt8": "int8", "QUInt8": "uint8", "QInt32": "int32", "QUInt4x2": "uint8", "QUInt2x4": "uint8",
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
    "SHORT_BINSTRING", "BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8", "NONE",
}  # fmt: skip
_FRESH: dict[str, Any] = {
    "EMPTY_DICT": dict,
    "EMPTY_LIST": list,
    "EMPTY_TUPLE": tuple,
    "EMPTY_SET": lambda: Other("set", is_known=True),
    "NEWTRUE": lambda: True,
    "NEWFALSE": lambda: False,
}

# Calls that only make data. Their results are skipped, so they need not be made.
_HARMLESS = re.compile(
    r"(builtins|__builtin__)\.(set|frozenset|bytes|bytearray|complex|range|xrange|slice)"
    r"|_codecs\.encode|collections\.deque|argparse\.Namespace|types\.SimpleNamespace"
    r"|datetime\.\w+|decimal\.Decimal|fractions\.Fraction|pathlib\.(_local\.)?\w*Path"
    r"|numpy\.(dtype|ndarray|_?core\.(multiarray\.(scalar|_reconstruct)|numeric\._frombuffer))"
    r"|numpy\.random\.(_pickle\.__\w+_ctor|bit_generator\.__pyx_unpickle_SeedSequence)"
    r"|torch\.(device|serialization\._get_layout|torch_version\.TorchVersion|([\w.]+\.)?\w*Tensor)"
    r"|torch\._utils\._rebuild_\w+"
)
_ARRAY_MAKERS = re.compile(
    r"tensor|torch\.(_utils\._rebuild_\w+|([\w.]+\.)?\w*Tensor)"
    r"|numpy\.(ndarray|.*\._reconstruct|.*\._frombuffer)"
)


class NotPlainData(Exception):
    """The pickle asks for a call that may do more than make data, or hides tensors in an object."""


@dataclass(eq=False)
class Other:
    """Stands for what is no tensor and no plain container: a name, or an object with its parts."""

    name: str
    is_known: bool = False
    parts: list[Any] = field(default_factory=list)

    def __repr__(self) -> str:
        return f"<{self.name:.100}>"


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
            list.extend(getattr(stack[-1], "parts", stack[-1]), items)
        elif name in ("ADDITEMS", "FROZENSET"):
            self._pop(None)
            stack += [_FRESH["EMPTY_SET"]()] * (name == "FROZENSET")
        elif name in ("SETITEM", "SETITEMS"):
            items = self._pop(2 if name == "SETITEM" else None)
            if isinstance(stack[-1], Other):
                stack[-1].parts += items
            else:
                dict.update(stack[-1], _mapping(zip(items[::2], items[1::2], strict=True)))
        elif name == "GLOBAL":
            stack.append(_global(argument.replace(" ", ".")))
        elif name == "STACK_GLOBAL":
            stack.append(_global(".".join(self._pop(2))))
        elif name == "REDUCE":
            stack.append(_called(*self._pop(2)))
        elif name in ("NEWOBJ", "NEWOBJ_EX"):
            stack.append(_instance(*self._pop(2 + name.endswith("EX"))[:2]))
        elif name == "BUILD":
            state = stack.pop()  # of a state dict, it is only a table of module versions
            if isinstance(stack[-1], Other):
                stack[-1].parts.append(state)
        elif name in ("POP", "POP_MARK"):
            self._pop(1 if name == "POP" else None)
        elif name == "BINPERSID" and stack[-1][0] == "module":  # a class, with its source text
            stack.append(stack.pop()[1])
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
    return _DTYPES[name] if name in _DTYPES else Other(name)


def _called(function: Other, arguments: Any) -> Any:
    if function.name in _BUILDERS:
        return _BUILDERS[function.name](*arguments)
    if not _HARMLESS.fullmatch(function.name[:200]):
        raise NotPlainData(f"{function.name:.100}")
    return Other(function.name, is_known=True)


def _instance(kind: Other, arguments: Any) -> Any:
    if kind.name in _BUILDERS or _HARMLESS.fullmatch(kind.name[:200]):
        return _called(kind, arguments)
    return Other(kind.name, parts=[arguments])


def _mapping(pairs: Any = ()) -> dict[Any, Any]:
    def is_simple(key: Any) -> bool:
        return isinstance(key, str | bytes | int | float | Other | None)

    result = {}
    for key, value in pairs.items() if isinstance(pairs, dict) else pairs:
        # To hash or print a tuple of tuples may take without end.
        fits = is_simple(key) or (type(key) is tuple and len(key) < 9 and all(map(is_simple, key)))
        result[key if fits else Other(type(key).__name__, is_known=True)] = value
    return result


def is_other_array(value: Any) -> bool:
    """Whether a skipped value is an array all the same: sparse, quantised, or NumPy's."""
    is_made = isinstance(value, Other) and value.is_known
    return is_made and bool(_ARRAY_MAKERS.fullmatch(value.name[:200]))


def check_skippable(values: list[Any]) -> None:
    """Refuse an object of an unknown class that holds tensors, as a whole module does."""
    pending: list[tuple[str, Any]] = [(x.name, x) for x in values if isinstance(x, Other)]
    seen = set()
    while pending:
        owner, value = pending.pop()
        if isinstance(value, Tensor):
            raise NotPlainData(f"{owner:.100}")
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, Other) and not value.is_known:
            pending.append((owner, value.parts))
        elif isinstance(value, dict | list | tuple):
            pending += ((owner, x) for x in (value.values() if isinstance(value, dict) else value))


def _storage(kind: Any, dtype: Any, key: Any, _: Any, count: Any, view: Any = None) -> Storage:
    if view is not None:
        raise NotPlainData("a view of a storage, as PyTorch wrote before 0.4")
    if kind != "storage" or not isinstance(dtype, np.dtype) or not isinstance(key, str):
        raise ValueError("a storage is described wrongly")
    return Storage(key, dtype, Entry(checked_shape([count]), dtype).nbytes)


def _tensor(storage: Any, offset: Any, shape: Any, strides: Any, dtype: Any, bits: Any) -> Any:
    if bits or isinstance(dtype, Other):  # lazily negated or conjugated, or of a rare type
        return Other("tensor", is_known=True)
    if not isinstance(storage, Storage) or not isinstance(dtype, np.dtype):
        raise ValueError("a tensor has no storage")
    offset, *strides = (checked_shape([number])[0] for number in (offset, *strides))
    if len(strides) != len(shape):
        raise ValueError("the strides of a tensor do not fit its shape")
    return Tensor(storage, offset, tuple(strides), Entry(checked_shape(shape), dtype))


def _typed_tensor(storage: Any, offset: Any, shape: Any, strides: Any, *rest: Any) -> Any:
    return _tensor(storage, offset, shape, strides, storage.dtype, any(rest[2:]))


def _untyped_tensor(storage: Any, offset: Any, shape: Any, strides: Any, *rest: Any) -> Any:
    return _tensor(storage, offset, shape, strides, rest[2], any(rest[3:]))


_BUILDERS: dict[str, Any] = {
    "collections.OrderedDict": _mapping,
    "collections.Counter": _mapping,
    "collections.defaultdict": lambda *_: {},
    "copyreg._reconstructor": lambda kind, *parts: _instance(kind, parts),
    "copy_reg._reconstructor": lambda kind, *parts: _instance(kind, parts),
    "torch.Size": checked_shape,
    "torch.nn.parameter.Parameter": lambda tensor=None, *_: tensor,
    "torch._tensor._rebuild_from_type_v2": lambda make, _, arguments, __: _called(make, arguments),
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": lambda tensor, *_: tensor,
    "torch._utils._rebuild_tensor": _typed_tensor,
    "torch._utils._rebuild_tensor_v2": _typed_tensor,
    "torch._utils._rebuild_tensor_v3": _untyped_tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
}
