"""The habits of Python 2 that config scripts rely on, for code run by Python 3."""

import ast
import builtins
import functools
import itertools
import math
import numbers
import pickle
import warnings
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, SimpleNamespace
from typing import Any

import numpy as np

from nerv_jax.errors import NervWarning
from nerv_jax.toolkits.paddle.script.draft import CURRENT, HashOrdered

_DICT_METHODS = {"items", "keys", "values", "iteritems", "iterkeys", "itervalues", "has_key"}


def compiled(source: str, filename: str) -> CodeType:
    """`source`, with division and the methods of dicts as Python 2 had them."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # escapes such as "\d", which were always allowed
        tree = ast.parse(source, filename)
    futures = {
        name.name
        for node in tree.body
        if isinstance(node, ast.ImportFrom) and node.module == "__future__"
        for name in node.names
    }
    tree = _Rewriter(filename, floors="division" not in futures).visit(tree)
    return compile(ast.fix_missing_locations(tree), filename, "exec", dont_inherit=True)


class _Rewriter(ast.NodeTransformer):
    def __init__(self, filename: str, floors: bool) -> None:
        self._filename, self._floors = filename, floors

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        if self._floors and isinstance(node.op, ast.Div):
            return ast.copy_location(_call("__divide__", node.left, node.right), node)
        return node

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        self.generic_visit(node)
        if self._floors and isinstance(node.op, ast.Div):
            node.value = _call("__Divisor__", node.value)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        self.generic_visit(node)
        if node.attr in _DICT_METHODS and isinstance(node.ctx, ast.Load):
            return ast.copy_location(_call("__method__", node.value, ast.Constant(node.attr)), node)
        return node

    def visit_For(self, node: ast.For | ast.comprehension) -> ast.AST:
        place = ast.Constant(f"{self._filename}, line {node.iter.lineno}")
        self.generic_visit(node)
        node.iter = ast.copy_location(_call("__watch_order__", node.iter, place), node.iter)
        return node

    visit_comprehension = visit_For


def _call(function: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(function, ast.Load()), list(arguments), [])


def _is_whole(value: Any) -> bool:
    is_array = isinstance(value, np.ndarray)
    return value.dtype.kind in "iu" if is_array else isinstance(value, numbers.Integral)


def _divide(left: Any, right: Any) -> Any:
    return left // right if _is_whole(left) and _is_whole(right) else left / right


class _Divisor:
    """The right side of `/=`, so that the left side is still evaluated once."""

    __array_priority__ = 1000.0  # NumPy then leaves the operation to this class

    def __init__(self, value: Any) -> None:
        self._value = value

    def __rtruediv__(self, left: Any) -> Any:
        return _divide(left, self._value)


def _method(owner: Any, name: str) -> Any:
    if not isinstance(owner, Mapping) or (
        name.startswith(("iter", "has")) and hasattr(owner, name)
    ):
        return getattr(owner, name)
    if name == "has_key":
        return owner.__contains__
    kind = HashOrdered if type(owner) is dict else list
    return lambda: kind(getattr(owner, name.removeprefix("iter"))())


def _is_hash_ordered(items: Any) -> bool:
    return type(items) in (dict, set, HashOrdered) and len(items) > 1


def _watch_order(items: Any, place: str) -> Any:
    if not _is_hash_ordered(items):
        return items

    def watched() -> Iterator[Any]:
        draft, turns = CURRENT.get(), dict[str, int]()
        for turn, item in enumerate(items):
            before = len(draft.layers)
            yield item
            made = itertools.islice(reversed(draft.layers), len(draft.layers) - before)
            turns |= dict.fromkeys(made, turn)
        if len(set(turns.values())) > 1:
            draft.hash_loops.append((place, turns))
            warnings.warn(
                f"{place}: layers are made in a loop over a dict or set, which Python 2 ordered "
                "by hash, so the config may list them in another order than Paddle's.",
                NervWarning,
                stacklevel=2,
            )

    return watched()


def _listing(function: Callable[..., Any]) -> Callable[..., list[Any]]:
    def listing(*arguments: Any) -> list[Any]:
        kind = HashOrdered if any(map(_is_hash_ordered, arguments)) else list
        return kind(function(*arguments))

    return listing


def _enumerate(items: Any, start: int = 0) -> Any:
    pairs = enumerate(items, start)
    return HashOrdered(pairs) if _is_hash_ordered(items) else pairs


def _round(number: float, digits: int = 0) -> float:
    scaled = abs(number) * 10**digits
    if scaled % 1 != 0.5:
        return float(round(number, digits))
    return math.copysign(math.ceil(scaled) / 10**digits, number)  # away from zero, not to even


def _open(file: Any, mode: str = "r", *arguments: Any, **options: Any) -> Any:
    if "b" not in mode:  # text was bytes, so a word list in any encoding could be read
        options = {"encoding": "utf-8", "errors": "surrogateescape", "newline": "\n"} | options
    return builtins.open(file, mode.replace("U", "") or "r", *arguments, **options)  # noqa: PTH123


def _binary(file: Any) -> Any:
    return getattr(file, "buffer", file)


BUILTINS = vars(builtins) | {
    "__divide__": _divide,
    "__Divisor__": _Divisor,
    "__method__": _method,
    "__watch_order__": _watch_order,
    "xrange": range,
    **{function.__name__: _listing(function) for function in (range, map, filter, zip)},
    "enumerate": _enumerate,
    "reduce": functools.reduce,
    "round": _round,
    "cmp": lambda left, right: (left > right) - (left < right),
    "open": _open,
    "file": _open,
    "basestring": str,
    "unicode": str,
    "long": int,
}

_PICKLE = SimpleNamespace(
    **vars(pickle)
    | {
        "load": lambda file: pickle.load(_binary(file), encoding="latin-1"),
        "dump": lambda value, file, protocol=0: pickle.dump(value, _binary(file), protocol),
        "dumps": lambda value, protocol=0: pickle.dumps(value, protocol).decode(
            errors="surrogateescape"
        ),
        "loads": lambda text: pickle.loads(
            text.encode(errors="surrogateescape") if isinstance(text, str) else text,
            encoding="latin-1",
        ),
    }
)
MODULES = {
    "cPickle": _PICKLE,
    "pickle": _PICKLE,
    "itertools": SimpleNamespace(**vars(itertools), izip=zip, imap=map, ifilter=filter),
}
