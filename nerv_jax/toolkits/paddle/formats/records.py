"""One parameter as Paddle stores it in every container: a 16-byte header, then the values."""

import struct
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from nerv_jax.config.classes import ParameterConfig
from nerv_jax.config.tables import to_table
from nerv_jax.errors import FormatError
from nerv_jax.formats.arrays import Entry, raw_bytes
from nerv_jax.toolkits.paddle.builder.shapes import Shape, parameter_shape

HEADER = struct.Struct("<iIQ")  # layout, bytes a value, number of values
_TRANSPOSED = 1  # the layout of an MKL-DNN fc weight


def has_header(head: bytes) -> bool:
    """Whether `head` begins as a parameter does."""
    return head[:8] in {HEADER.pack(layout, n, 0)[:8] for layout in (0, 1) for n in (4, 8)}


@dataclass(frozen=True)
class Record:
    """A checked header. `config` is the parameter's ParameterConfig, if it is known."""

    place: str
    config: Any
    entry: Entry
    count: int
    transposed: bool

    @classmethod
    def at(
        cls,
        file: IO[bytes],
        room: int,
        place: str,
        config: Any = None,
        shape: Shape | None = None,
        *,
        alone: bool = True,
    ) -> "Record":
        """The record that begins here and has `room` bytes, which it must fill if `alone`."""
        head = file.read(HEADER.size)
        if len(head) < HEADER.size or not has_header(head):
            raise FormatError(f"{place} has no parameter header, or is cut short. Copy it again.")
        layout, width, count = HEADER.unpack(head)
        if config and count != config.size:
            raise FormatError(
                f"{place} has {count} values, but its config has size {config.size}. "
                "Use the config that it was saved with."
            )
        shape = shape or (parameter_shape(config) if config else (count,))
        if layout == _TRANSPOSED and len(shape) != 2:
            raise FormatError(f"{place} is stored transposed. Give its config to paddle_model.")
        notes = {"paddle": to_table(config._message)} if config else {}
        entry = Entry(shape, np.dtype(f"f{width}"), notes)
        record = cls(place, config, entry, count, layout == _TRANSPOSED)
        if room < record.nbytes or (alone and room > record.nbytes):
            hint = " If it is sparse, give its config to paddle_model." * (room > record.nbytes)
            raise FormatError(
                f"{place} should have {count} values in {record.nbytes} bytes, but has room for "
                f"{(room - HEADER.size) // width} in {room}. It is damaged; copy it again.{hint}"
            )
        return record

    @property
    def nbytes(self) -> int:
        """The length of the whole record."""
        indices = 0
        if layout := _sparse_layout(self.config):
            indices = self.count + self.entry.shape[layout == "csc"] + 1
        return HEADER.size + self.count * self.entry.dtype.itemsize + 4 * indices

    def read(self, file: IO[bytes]) -> np.ndarray:
        """The dense array, from a file that stands at the record's start."""
        data, shape = file.read(self.nbytes), self.entry.shape
        if len(data) < self.nbytes:
            raise FormatError(f"{self.place} is cut short. Copy it again.")
        values = np.frombuffer(data, self.entry.dtype.newbyteorder("<"), self.count, HEADER.size)
        if layout := _sparse_layout(self.config):
            indices = np.frombuffer(data, "<i4", offset=HEADER.size + values.nbytes)
            return self._scattered(values, indices, layout)
        return values.reshape(shape[::-1]).T if self.transposed else values.reshape(shape)

    def _scattered(self, values: np.ndarray, indices: np.ndarray, layout: str) -> np.ndarray:
        dense = np.zeros(self.entry.shape, self.entry.dtype)
        if layout == "csr":
            lines, (offsets, places) = dense, np.split(indices, [len(dense) + 1])
        else:
            lines, (places, offsets) = dense.T, np.split(indices, [self.count])
        counts = np.diff(offsets)
        if (
            (offsets[0], offsets[-1]) != (0, self.count)
            or (counts < 0).any()
            or ((places < 0) | (places >= lines.shape[1])).any()
        ):
            raise FormatError(f"{self.place} has damaged {layout} indices. Copy it again.")
        np.add.at(lines, (np.repeat(np.arange(len(lines)), counts), places), values)
        return dense


def _sparse_layout(config: Any) -> str | None:
    if not config or not config.is_sparse or config.need_compact:
        return None
    if len(config.dims) != 2 or config.format not in ("", "csr", "csc"):
        raise FormatError(f"The sparse parameter {config.name!r} needs two dims, and csr or csc.")
    return config.format or "csr"


def objection(id: str, entry: Entry) -> str | None:
    """Why a record cannot hold an array, if it cannot."""
    if entry.dtype not in (np.float32, np.float64):
        return "it takes float32 or float64. Convert with dtype='float32'."
    return None


def config_for(id: str, entry: Entry) -> ParameterConfig:
    """The config that an array came with, if that still fits it, and else one of its shape."""
    config = ParameterConfig(**{"size": 0, **entry.metadata.get("paddle", {}), "name": id})
    if entry.shape == parameter_shape(config):
        return config
    dims = (1, entry.size) if len(entry.shape) < 2 else entry.shape
    return config.replace(size=entry.size, dims=dims, is_sparse=None)


def encoded(array: np.ndarray, config: Any = None) -> list[Any]:
    """The record of `array`, as buffers to write in turn."""
    array = array.astype(array.dtype.newbyteorder("<"), copy=False)
    layout = _sparse_layout(config)
    if not layout:
        return [HEADER.pack(0, array.itemsize, array.size), raw_bytes(array).data]
    lines = array if layout == "csr" else array.T
    if (count := np.count_nonzero(lines)) > config.size:
        raise FormatError(
            f"the sparse parameter {config.name!r} has room for {config.size} values, but {count} "
            "are not zero. Unset is_sparse in its config, and make its size that of its dims."
        )
    kept = np.sort(np.argsort(lines.ravel() == 0, kind="stable")[: config.size])
    line, places = np.divmod(kept, lines.shape[1])
    offsets = np.searchsorted(line, np.arange(len(lines) + 1))
    indices = np.concatenate([offsets, places] if layout == "csr" else [places, offsets])
    values = lines.ravel()[kept]
    return [HEADER.pack(0, array.itemsize, config.size), values.data, indices.astype("<i4").data]
