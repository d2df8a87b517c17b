"""Kaldi's archives: a key, one space and an object, over and over."""

import io
import re
from collections.abc import Iterator

import numpy as np

from nerv_jax.errors import DataError, FormatError
from nerv_jax.toolkits.speech.kaldi import items
from nerv_jax.toolkits.speech.scanner import Scanner

_KEY = re.compile(rb"[^\s\0]{0,4096}")
_BLANKS = re.compile(rb"[ \t]*")
_LINE = re.compile(rb"[^\r\n]*")
_INTEGER = re.compile(rb"[+-]?[0-9]{1,18}")
_KEYLESS = re.compile(rb"\0B|\[[-+.0-9eE]*+\s|\[\]")
_SIZED_INTEGER = np.dtype([("size", "u1"), ("value", "<i4")])


def is_keyless(head: bytes) -> bool:
    """Whether an object stands where a key would, as in a file of global statistics."""
    return bool(_KEYLESS.match(head.lstrip()))


def read_entries(source: Scanner, own_key: str) -> Iterator[tuple[str, np.ndarray]]:
    """Each key with its object; or `own_key` with the one object of a file that has no keys."""
    source.skip_space()
    if source.peek(1) in b"\0[" and is_keyless(source.peek(32)):
        yield own_key, read_object(source, repr(own_key))
        if source.next_word():
            raise source.expected("the end of the file", repair="Put a key before each matrix.")
    while True:
        source.skip_space()
        if not source.peek(1):
            return
        key = source.read(_KEY).decode(errors="surrogateescape")
        if not key or not source.peek(1).isspace():
            raise source.expected(f"a space after the key {key[:40]!r}")
        if source.peek(1) in b" \t":
            source.take(1, "a space")
        yield key, read_object(source, repr(key))


def read_object(source: Scanner, what: str) -> np.ndarray:
    """A float32 matrix or vector, or the int32 vector of an alignment."""
    items.start_object(source)
    if not source.binary:
        source.read(_BLANKS)
        return items.array(source, what) if source.peek(1) in b"[" else _text_integers(source, what)
    if source.peek(1) != b"\4":
        return items.array(source, what)
    count = items.integer(source, f"the length of {what}", least=0)
    entries = np.frombuffer(source.take(count * _SIZED_INTEGER.itemsize, what), _SIZED_INTEGER)
    if (entries["size"] != 4).any():
        raise FormatError(
            f"{source.place}: {what} is no vector of integers. If it holds posteriors, give the "
            "alignments that they were made from."
        )
    return entries["value"].astype(np.int32)


def _text_integers(source: Scanner, what: str) -> np.ndarray:
    words = source.read(_LINE).split()
    for word in words:
        if not _INTEGER.fullmatch(word) or not -(2**31) <= int(word) < 2**31:
            found = repr(word[:40].decode(errors="replace"))
            raise source.expected(f"'[' or whole numbers that fit int32 for {what}", found)
    return np.array(list(map(int, words)), np.int32)


def as_int32(values: np.ndarray, what: str) -> np.ndarray:
    """Whole numbers as Kaldi holds them, unless that would change one."""
    narrow = values.astype(np.int32)
    if len(wrong := values[narrow != values]):
        raise DataError(f"{what} holds {wrong[0]}, which does not fit int32. Number them from 0.")
    return narrow


def key_bytes(key: str) -> bytes:
    """What stands before an entry's object."""
    data = key.encode(errors="surrogateescape")
    if not data or not _KEY.fullmatch(data):
        raise FormatError(f"A Kaldi key is one word, and {key!r} is not. Rename the utterance.")
    return data + b" "


def object_bytes(values: np.ndarray, *, binary: bool) -> memoryview:
    """A float matrix or vector as float32, or a vector of integers as an alignment."""
    file = io.BytesIO()
    file.write(items.BINARY_MARK if binary else b"")
    if values.ndim == 1 and values.dtype.kind in "iu":
        for value in [len(values)] * binary + as_int32(values, "An alignment").tolist():
            items.write(file, value, binary=binary)
        file.write(b"" if binary else b"\n")
    else:
        items.write(file, values.astype(np.float32, copy=False), binary=binary)
    return file.getbuffer()
