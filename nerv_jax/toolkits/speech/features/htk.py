"""HTK feature files."""

import struct
from typing import IO, Any, NamedTuple

import numpy as np

from nerv_jax.errors import FormatError
from nerv_jax.toolkits.speech.features.streams import Utterance

_HEADER_BYTES = 12
_BASE_KIND, _COMPRESSED, _USER = 0x3F, 0x400, 9
_KINDS = 13
_INTEGER_KINDS = {0: "WAVEFORM", 5: "IREFC", 10: "DISCRETE"}
_CHECKSUM_BYTES = 2
_SCALE_FRAMES = 4  # a compressed file's two float32 vectors count as four frames
_WIDEST = 32767 // 4
_MOST_OVERRUN = 1000  # frames by which a range may pass the end of its file


class _Header(NamedTuple):
    order: str
    frames: int
    period: int
    frame_bytes: int
    kind: int

    @property
    def size(self) -> int:
        return _HEADER_BYTES + self.frames * self.frame_bytes

    @property
    def is_possible(self) -> bool:
        compressed = bool(self.kind & _COMPRESSED)
        unit = 2 if compressed or self.kind & _BASE_KIND in _INTEGER_KINDS else 4
        has_sizes = self.frames >= compressed * _SCALE_FRAMES and self.frame_bytes > 0
        is_known = self.kind & _BASE_KIND < _KINDS and self.period >= 0
        return has_sizes and is_known and self.frame_bytes % unit == 0


def _header(data: Any, name: str) -> _Header:
    """The header, in the byte order in which it agrees with the file's size."""
    headers = []
    if len(data) >= _HEADER_BYTES:
        both = (_Header(order, *struct.unpack_from(f"{order}iihH", data)) for order in "><")
        headers = sorted((h for h in both if h.is_possible), key=lambda h: abs(len(data) - h.size))
    if not headers:
        raise FormatError(
            f"{name} is no HTK feature file, Kaldi archive, script file or .npy array. If it was "
            "cut short or damaged, copy it again."
        )
    header = headers[0]
    if len(data) - header.size not in (0, _CHECKSUM_BYTES):
        raise FormatError(
            f"{name}: its HTK header gives {header.frames} frames of {header.frame_bytes} bytes, "
            f"so {header.size} bytes in all, but it has {len(data)}. Copy it again."
        )
    if kind := _INTEGER_KINDS.get(header.kind & _BASE_KIND):
        raise FormatError(f"{name} holds {kind} data, and no features. Convert it with HCopy.")
    return header


def read(
    data: Any, name: str, key: str, span: tuple[int, int] | None, context: tuple[int, int]
) -> Utterance:
    """The frames `span` (inclusive) of a file's bytes, and `context` more before and after them.

    Beyond the file, its first or last frame is repeated.
    """
    header = _header(data, name)
    compressed = bool(header.kind & _COMPRESSED)
    dtype = np.dtype(header.order + ("i2" if compressed else "f4"))
    width = header.frame_bytes // dtype.itemsize
    stored = np.frombuffer(data, dtype, header.frames * width, _HEADER_BYTES).reshape(-1, width)
    stored = stored[_SCALE_FRAMES * compressed :]
    first, last = span or (0, len(stored) - 1)
    if span and (first > last or first >= len(stored) or last >= len(stored) + _MOST_OVERRUN):
        raise FormatError(
            f"{name} has frames 0 to {len(stored) - 1}, so [{first},{last}] is no range of it. "
            "Give the first and the last frame, counted from 0."
        )
    if len(stored):
        stored = stored.take(np.arange(first - context[0], last + 1 + context[1]), 0, mode="clip")
    frames = stored.astype(np.float32)
    if compressed:
        scales = np.frombuffer(data, f"{header.order}f4", 2 * width, _HEADER_BYTES).reshape(2, -1)
        with np.errstate(divide="ignore", invalid="ignore"):
            frames = (frames + scales[1]) / scales[0]
    return Utterance(key, frames, header.period, extended=True)


def write(file: IO[bytes], utterance: Utterance) -> None:
    """A big-endian file of the kind USER."""
    frames = np.atleast_2d(utterance.frames)
    if not 0 < frames.shape[1] <= _WIDEST:
        raise FormatError(
            f"An HTK frame holds 1 to {_WIDEST} values, and {utterance.key!r} has "
            f"{frames.shape[1]}. Write an ark or an .npy file."
        )
    file.write(struct.pack(">iihH", len(frames), utterance.period, 4 * frames.shape[1], _USER))
    file.write(frames.astype(">f4").tobytes())
