"""Lua literals, read and written as data. Nothing is ever evaluated.

A table with the keys 1 to n is a list, and any other a dict. Bytes that are not UTF-8 become
lone surrogates, and are written back as they came.
"""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from nerv_jax.formats.headers import MAX_DEPTH

_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_TOKEN = re.compile(
    rf"""\s*(?:
      (?P<hex>0[xX][0-9a-fA-F]+(?:\.[0-9a-fA-F]*)?(?:[pP][-+]?\d+)?)(?![\w.])
    | (?P<number>(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?)(?![\w.])
    | (?P<string>"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')
    | \[(?P<level>=*)\[(?P<long>.*?)\](?P=level)\]
    | (?P<key>{_NAME})\s*=
    | (?P<word>{_NAME})
    | (?P<mark>\[(?!=*\[)|[-+{{}}\]=,;])
    | (?P<end>\Z)
    )""",
    re.VERBOSE | re.ASCII | re.DOTALL,
)
_ESCAPE = re.compile(r"\\(\d{1,3}|x[0-9a-fA-F]{2}|.)", re.ASCII | re.DOTALL)
_ESCAPES = dict(zip("abfnrtv\\\"'", "\a\b\f\n\r\t\v\\\"'", strict=True))
# NERV's writer spells non-finite numbers as these bare words.
_WORDS = {"true": True, "false": False, "nil": None, "inf": math.inf, "nan": math.nan}
_KEYWORDS = {
    "and", "break", "do", "else", "elseif", "end", "false", "for", "function", "goto", "if", "in",
    "local", "nil", "not", "or", "repeat", "return", "then", "true", "until", "while",
}  # fmt: skip


def loads(data: bytes) -> Any:
    """The value of one literal; a `ValueError` that gives the column for anything else."""
    parser = _Parser(data.decode("latin-1"))  # one character a byte, as Lua counts
    value = parser.value(0)
    if parser.kind != "end":
        raise parser.refusal()
    return value


def dumps(value: Any, depth: int = 0) -> bytes:
    """`value` as a literal on one line; a `ValueError` if Lua has none for it."""
    if depth > MAX_DEPTH:
        raise ValueError(f"it nests more than {MAX_DEPTH} deep")
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool):
        return {None: b"nil", True: b"true", False: b"false"}[value]
    if isinstance(value, int | float):
        return repr(value).replace("inf", "1e999").encode()
    if isinstance(value, str):
        raw = value.encode(errors="surrogateescape")
        return b'"' + re.sub(rb'["\\\x00-\x1f\x7f]', _escape, raw) + b'"'
    if isinstance(value, Mapping):
        items = [_key(key) + b"=" + dumps(item, depth + 1) for key, item in value.items()]
    elif isinstance(value, list | tuple):
        items = [dumps(item, depth + 1) for item in value]
    else:
        raise ValueError(f"Lua has no literal for {value!r:.40}")
    return b"{" + b",".join(items) + b"}"


def _escape(match: re.Match[bytes]) -> bytes:
    return b"\\" + match[0] if match[0] in b'"\\' else b"\\%03d" % match[0][0]


def _key(key: Any) -> bytes:
    if isinstance(key, str) and re.fullmatch(_NAME, key) and key not in _KEYWORDS:
        return key.encode()
    if not _is_key(key):
        raise ValueError(f"{key!r:.40} cannot be a key in a Lua table")
    return b"[" + dumps(key) + b"]"


def _is_key(key: Any) -> bool:
    return isinstance(key, str | int | float) and key == key


class _Parser:
    def __init__(self, source: str) -> None:
        self.source, self.start, self.end = source, 0, 0
        self.kind, self.text = "", ""
        self._advance()

    def value(self, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise ValueError(f"tables nest more than {MAX_DEPTH} deep")
        if self._accept("{"):
            return self._table(depth)
        if self._accept("-"):
            return -self._number()
        if self._accept("+") or self.kind in ("hex", "number"):
            return self._number()
        if self.kind == "word" and self.text in _WORDS:
            return _WORDS[self._advance()]
        if self.kind == "string":
            return _decoded(_ESCAPE.sub(_unescape, self._advance()[1:-1]))
        if self.kind == "long":
            return _decoded(self._advance())
        raise self.refusal()

    def refusal(self) -> ValueError:
        rest = self.source[self.start :].lstrip()
        if not rest:
            return ValueError("the line ends inside a table")
        column = len(self.source) - len(rest) + 1
        return ValueError(f"{rest[:30]!r} at column {column} is no literal, and code is never run")

    def _table(self, depth: int) -> Any:
        table: dict[Any, Any] = {}
        listed = []
        while not self._accept("}"):
            if self.kind == "key":
                name = self._advance()
                table[name] = self.value(depth + 1)
            elif self._accept("["):
                key = self.value(depth + 1)
                if not (_is_key(key) and self._accept("]") and self._accept("=")):
                    raise self.refusal()
                table[key] = self.value(depth + 1)
            else:
                listed.append(self.value(depth + 1))
            if not (self._accept(",") or self._accept(";") or self._at("}")):
                raise self.refusal()
        table.update(enumerate(listed, start=1))
        table = {key: item for key, item in table.items() if item is not None}
        indices = range(1, len(table) + 1)
        if table and all(type(key) is int and key in indices for key in table):
            return [table[index] for index in indices]
        return table

    def _number(self) -> int | float:
        kind, text = self.kind, self.text
        if kind not in ("hex", "number") and (kind, text) not in (("word", "inf"), ("word", "nan")):
            raise self.refusal()
        self._advance()
        if kind != "hex":
            return int(text) if text.isdigit() and len(text) < 20 else float(text)
        try:
            number = float.fromhex(text)
        except OverflowError:
            return math.inf
        return int(number) if number.is_integer() and number < 2**53 else number

    def _at(self, mark: str) -> bool:
        return self.kind == "mark" and self.text == mark

    def _accept(self, mark: str) -> bool:
        return self._at(mark) and bool(self._advance())

    def _advance(self) -> str:
        """Step to the next token, and give the text of the one that was current."""
        previous, self.start = self.text, self.end
        match = _TOKEN.match(self.source, self.start)
        if match is None or match.lastgroup is None:
            self.kind, self.text = "unknown", ""
        else:
            self.kind, self.text, self.end = match.lastgroup, match[match.lastgroup], match.end()
        return previous


def _unescape(match: re.Match[str]) -> str:
    code = match[1]
    if code[0] in "0123456789" and int(code) < 256:
        return chr(int(code))
    if code[0] == "x" and len(code) == 3:
        return chr(int(code[1:], 16))
    if code not in _ESCAPES:
        raise ValueError(f"the escape \\{code} is unknown; a backslash is written \\\\")
    return _ESCAPES[code]


def _decoded(text: str) -> str:
    return text.encode("latin-1").decode(errors="surrogateescape")
