"""`NpzConverter`: Amun's view of an `.npz` as float32 matrices."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Self

import numpy as np

from nerv_jax.errors import FormatError, MissingKeyError, NervWarning, UsageError, nearest
from nerv_jax.files.paths import PathLike
from nerv_jax.formats import registry
from nerv_jax.formats.arrays import Arrays
from nerv_jax.params.blocks import count_finite
from nerv_jax.params.dtypes import is_number

if TYPE_CHECKING:
    from nerv_jax.params.repo import ParamRepo


class NpzConverter:
    """The members of an `.npz` as float32 matrices `[rows, columns]`, each read when asked for.

    A vector comes back as `[n, 1]`, and a scalar as `[1, 1]`. A missing key is a `MissingKeyError`,
    but `converter[key]` gives a `[0, 0]` matrix for an optional gain, whose key has "gamma" in it.
    With `strict=True` that is an error too. With `strict=False` any missing key gives that matrix,
    as in Amun, and a warning. Pickled members are skipped with a warning, and count as missing. Use
    it in a `with` block, or call `close`.
    """

    def __init__(self, path: PathLike, *, strict: bool | None = None) -> None:
        self._path, self._strict = path, strict
        self._stack = ExitStack()
        self._open: Arrays | None = self._stack.enter_context(registry.open_arrays(path))

    def has(self, key: str) -> bool:
        """Whether there is an array named `key`; the same as `key in converter`."""
        return key in self._arrays.entries

    __contains__ = has

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays.entries)

    def __getitem__(self, key: str) -> np.ndarray:
        """As `get`, but a missing key with "gamma" in it, an optional gain, is empty."""
        if not self.has(key) and "gamma" in key and not self._strict:
            return np.empty((0, 0), np.float32)
        return self._first([(key, False)])

    def get(self, key: str, transpose: bool = False) -> np.ndarray:
        """The matrix `key`, or its transpose, as a new array in C order."""
        return self._first([(key, transpose)])

    def first_of(self, candidates: Iterable[tuple[str, bool]]) -> np.ndarray:
        """`get(key, transpose)` for the first of the pairs whose key is there."""
        pairs = list(candidates)
        if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
            raise UsageError("first_of takes (key, transpose) pairs, such as [('W', False)].")
        return self._first(pairs)

    def to_repo(self) -> "ParamRepo":
        """Every array with the shape and dtype that it has in the file, as by `load_params`."""
        return self._arrays.to_repo()

    def close(self) -> None:
        """Release the file. Matrices that were read stay valid."""
        self._open = None
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "closed" if self._open is None else f"{len(self._open.entries)} arrays"
        return f"<NpzConverter {self._path}: {state}>"

    @property
    def _arrays(self) -> Arrays:
        if self._open is None:
            raise UsageError(f"The NpzConverter of {self._path} is closed. Open a new one.")
        return self._open

    def _first(self, candidates: list[tuple[str, bool]]) -> np.ndarray:
        for key, transpose in candidates:
            if self.has(key):
                return self._matrix(key, transpose)
        keys = [key for key, _ in candidates]
        message = f"{self._path} has no array {' or '.join(map(repr, keys)) or 'of no name'}."
        message += nearest(keys[0], self._arrays.entries) if keys else ""
        if self._strict or self._strict is None:
            raise MissingKeyError(message)
        warnings.warn(f"{message} An empty matrix is returned.", NervWarning, stacklevel=3)
        return np.empty((0, 0), np.float32)

    def _matrix(self, key: str, transpose: bool) -> np.ndarray:
        entry, repair = self._arrays.entries[key], "Read it as it is with to_repo()."
        if len(entry.shape) > 2 or entry.dtype.kind == "c" or not is_number(entry.dtype):
            raise FormatError(f"{self._path}: {key!r} is {entry}, no matrix of reals. {repair}")
        (array,) = self._arrays.read([key])
        array = array.reshape((*array.shape, 1, 1)[:2])
        array = array.T if transpose else array
        with np.errstate(over="ignore"):
            matrix = np.require(array, np.float32, ["C", "W"])
        if array.dtype.kind in "iu":
            with np.errstate(invalid="ignore"):
                fits = np.array_equal(matrix.astype(array.dtype), array)
        else:
            fits = array.itemsize <= 4 or count_finite(matrix) == count_finite(array)
        if not fits:
            raise FormatError(
                f"{self._path}: {key!r} holds {array.dtype} values that float32 cannot. {repair}"
            )
        return matrix
