"""Features from any of their files, which are told apart by content."""

import io
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from nerv_jax.errors import DataError, FormatError, NervWarning, UsageError
from nerv_jax.files import text
from nerv_jax.files.paths import PathLike
from nerv_jax.formats.zips import ERRORS, SIGNS
from nerv_jax.toolkits.speech.features import ark, htk, locations, streams
from nerv_jax.toolkits.speech.features.lists import ListReader
from nerv_jax.toolkits.speech.features.streams import Location, Specifier, Utterance
from nerv_jax.toolkits.speech.scanner import Scanner

# A path or specifier, or arrays `[time, dim]` by key.
Features = PathLike | Mapping[str, Any] | Iterable[tuple[str, Any]]

_ARCHIVE = re.compile(rb"\s*[^\s\0]+[ \t]+(\0B|\[(?![0-9 ]+,)|[-+]?[0-9]+(\s|$))")
_ONE_OBJECT = re.compile(rb"\0B([FDC][MV]|\x04)|\s*\[[-+.0-9\s]{3}|\s*\[\s")
_HEAD_BYTES = 4096


def read_features(
    path: PathLike, *, base: PathLike = ".", allow_commands: bool = False
) -> Iterator[tuple[str, np.ndarray]]:
    """Each utterance's key and float32 frames `[time, dim]`, read one at a time.

    `path` is an HTK file, a Kaldi archive, a script file of either, an `.npy` or `.npz` file, or
    a specifier such as `scp:feats.scp` or `ark:-`. The key of a file of one utterance is its name
    without the suffix. An archive's vectors come as `[dim]`, and its alignments as int32 `[time]`.
    Relative paths in a script file start from `base`. Shell commands, in a specifier
    (`ark:copy-feats ... |`) or in a script file, run only with `allow_commands`.
    """
    lists = ListReader(Path(base), allow_commands=allow_commands)
    return ((one.key, one.frames) for one in _read(path, lists))


def read_utterances(
    features: Features, context: tuple[int, int] = (0, 0), *, allow_commands: bool = False
) -> Iterator[Utterance]:
    """Finite float32 matrices, each with `context` more frames before and after it."""
    source = name_of(features)
    for one in _given(features, ListReader(context=context, allow_commands=allow_commands)):
        frames = np.asarray(one.frames)
        is_alignment = frames.ndim == 1 and frames.dtype.kind != "f"
        if frames.ndim not in (1, 2) or frames.dtype.kind not in "fiu" or is_alignment:
            raise DataError(
                f"{source}: {one.key!r} is {frames.dtype}{list(frames.shape)}, but features are "
                "numbers [time, dim]."
            )
        with np.errstate(over="ignore"):
            frames = np.atleast_2d(frames).astype(np.float32, copy=False)
        if len(bad := np.flatnonzero(~np.isfinite(frames).all(axis=1))):
            frame = max(bad[0] - context[0] * one.extended, 0)
            raise DataError(
                f"{source}: {one.key!r} holds NaN or infinity in frame {frame}. Compute its "
                "features again, or leave it out."
            )
        if any(context) and len(frames) and not one.extended:
            frames = np.pad(frames, (context, (0, 0)), mode="edge")
        yield one._replace(frames=frames)


def name_of(features: object) -> str:
    """What messages call these features."""
    return text.name_of(features) if isinstance(features, str | os.PathLike) else "The features"


def _given(features: Features, lists: ListReader) -> Iterator[Utterance]:
    if isinstance(features, str | os.PathLike):
        yield from _read(features, lists)
        return
    for item in features.items() if isinstance(features, Mapping) else features:
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise UsageError('Features in memory come with keys: {"utt1": frames}, or such pairs.')
        yield Utterance(str(item[0]), item[1])


def _read(path: PathLike, lists: ListReader) -> Iterator[Utterance]:
    with opened(path, lists.allow_commands) as source:
        yield from read_open(*source, lists)


@contextmanager
def opened(path: PathLike, allow_commands: bool) -> Iterator[tuple[Any, Specifier, Location]]:
    """The stream that a path or a specifier names, and what else it says."""
    specifier = Specifier.parse(path, allow_commands)
    if {"ark", "scp"} <= set(specifier.flags):
        raise UsageError(f"{path}: ark,scp is for writing. Read ark:FILE.ark or scp:FILE.scp.")
    location = Location.of_argument(specifier.path)
    with streams.opened(location, specifier.may_run) as file:
        yield file, specifier, location


def read_open(
    file: Any, specifier: Specifier, location: Location, lists: ListReader
) -> Iterator[Utterance]:
    """What an open stream holds. A specifier's flags or a suffix may settle its kind."""
    flags, path = specifier.flags, location.path
    name, key, suffix = text.name_of(path), Path(path).stem, Path(path).suffix.lower()
    head = file.peek(_HEAD_BYTES)[:_HEAD_BYTES]
    source = Scanner(file, name, location.offset or 0)
    is_object = bool(_ONE_OBJECT.match(head))
    is_inside = location.offset is not None
    if (is_inside and not flags) or (is_object and (is_inside or location.range is not None)):
        values = ark.read_object(source, repr(key))
        yield Utterance(key, locations.cut(values, location.range, repr(key)))
    elif location.range is not None:
        raise UsageError(
            f"{specifier.path}: a range is for one Kaldi matrix, as in FILE.ark:OFFSET[0:9]. "
            "Give other ranges in a script file."
        )
    elif "scp" in flags or (not flags and suffix == ".scp"):
        if b"\0" in head:
            raise FormatError(f"{name} is binary, so it is no script file. Name it as ark:{path}.")
        yield from lists.read(text_lines(file), name, permissive=specifier.is_permissive)
    elif flags or suffix == ".ark" or is_object or _ARCHIVE.match(head):
        yield from _archive(source, key, specifier.is_permissive)
    elif not head:
        raise FormatError(f"{name} is empty. If it was cut short, copy it again.")
    elif head.startswith((np.lib.format.MAGIC_PREFIX, *SIGNS)):
        yield from _numpy_arrays(file.read(), name, key)
    elif b"\0" in head:
        yield htk.read(file.read(), name, key, None, lists.context)
    else:
        yield from lists.read(text_lines(file), name, permissive=False)


def _archive(source: Scanner, own_key: str, permissive: bool) -> Iterator[Utterance]:
    try:
        yield from (Utterance(*entry) for entry in ark.read_entries(source, own_key))
    except FormatError as error:
        if not permissive:
            raise
        warnings.warn(f"{error} The rest of it is skipped.", NervWarning, stacklevel=2)


def text_lines(file: Any) -> Iterator[str]:
    """The lines of an open stream. Bytes that are not UTF-8 are kept, as file names may be so."""
    for chunk in file:
        yield from (line.decode(errors="surrogateescape") for line in chunk.splitlines())


def _numpy_arrays(data: bytes, name: str, key: str) -> Iterator[Utterance]:
    try:
        loaded = np.load(io.BytesIO(data), allow_pickle=False)
        for own, array in loaded.items() if isinstance(loaded, Mapping) else [(key, loaded)]:
            is_float = np.asarray(array).dtype.kind == "f"
            yield Utterance(own, array.astype(np.float32) if is_float else array)
    except (ValueError, MemoryError, *ERRORS) as error:
        raise FormatError(f"{name} is no array of numbers, or is damaged ({error}).") from None
