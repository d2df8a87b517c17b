"""Features out: Kaldi archives, NumPy files and HTK files."""

import os
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from nerv_jax.errors import DataError, UsageError
from nerv_jax.files.atomic import Drafts, drafting
from nerv_jax.files.paths import PathLike, local, os_errors
from nerv_jax.files.text import read_lines
from nerv_jax.toolkits.speech.features import ark, htk, streams
from nerv_jax.toolkits.speech.features.streams import Utterance


def write_features(
    path: PathLike,
    features: Mapping[str, Any] | Iterable[tuple[str, Any]],
    *,
    overwrite: bool = False,
) -> None:
    """Write arrays `[time, dim]` by key, one at a time, as float32.

    `path` is a Kaldi specifier (`ark:out.ark`, `ark,t:-`, `ark,scp:out.ark,out.scp`), which
    replaces its files as Kaldi does; an `.ark` or `.npz` file; a folder, for an HTK file a key;
    or an `.npy` or (by any other suffix) HTK file of one utterance. Integers `[time]` go into an
    archive as alignments.
    """
    pairs = features.items() if isinstance(features, Mapping) else features
    write_utterances(path, (_checked(*pair) for pair in pairs), overwrite=overwrite)


def _checked(key: str, values: Any) -> Utterance:
    array = np.asarray(values)
    if array.ndim not in (1, 2) or array.dtype.kind not in "fiu":
        raise DataError(f"{key!r} is {array.dtype}{list(array.shape)}. Give numbers [time, dim].")
    return Utterance(str(key), array.astype(np.float32) if array.ndim == 2 else array)


def write_utterances(target: PathLike, utterances: Iterable[Utterance], *, overwrite: bool) -> None:
    """See `write_features`. No file appears or changes before all utterances are written."""
    with drafting() as drafts:
        _write(drafts, target, utterances, overwrite)


def _write(
    drafts: Drafts, target: PathLike, utterances: Iterable[Utterance], overwrite: bool
) -> None:
    flags, path = streams.split_specifier(target)
    suffix, binary = Path(path).suffix.lower(), "t" not in flags
    with os_errors(path, "write"):
        is_folder = not flags and (path.endswith(("/", os.sep)) or local(path).is_dir())
    if "ark" in flags and "scp" in flags:
        if flags.index("scp") < flags.index("ark") or "," not in path or path.startswith("-,"):
            raise UsageError(f"{target}: write both as ark,scp:FILE.ark,FILE.scp.")
        _write_archive(drafts, utterances, *path.split(",", 1), binary=binary, overwrite=True)
    elif "scp" in flags:
        _write_listed(drafts, path, utterances, binary)
    elif flags or suffix == ".ark" or path == "-":
        _write_archive(drafts, utterances, path, binary=binary, overwrite=overwrite or bool(flags))
    elif is_folder:
        _write_folder(drafts, Path(path), utterances, overwrite)
    elif suffix == ".scp":
        raise UsageError(f"{path}: a script file needs an archive. Give ark,scp:FILE.ark,{path}.")
    else:
        with streams.created(drafts, path, overwrite=overwrite) as file:
            if suffix == ".npz":
                _write_npz(file, _named_once(utterances))
            elif suffix == ".npy":
                np.save(file, _only(utterances, path).frames)
            else:
                htk.write(file, _only(utterances, path))


def _write_archive(
    drafts: Drafts,
    utterances: Iterable[Utterance],
    path: str,
    index: str = "",
    *,
    binary: bool,
    overwrite: bool,
) -> None:
    if index and local(index).absolute() == local(path).absolute():
        raise UsageError(f"{path} cannot be both the archive and its list. Name two files.")
    with ExitStack() as stack:
        listing = index and stack.enter_context(streams.created(drafts, index, overwrite=overwrite))
        file, size = stack.enter_context(streams.created(drafts, path, overwrite=overwrite)), 0
        for one in utterances:
            key = ark.key_bytes(one.key)
            size += file.write(key)
            if listing:
                listing.write(b"%s%s:%d\n" % (key, os.fsencode(path), size))
            size += file.write(ark.object_bytes(one.frames, binary=binary))
            file.flush()  # a decoder at the other end of a pipe is waiting


def _write_listed(drafts: Drafts, path: str, utterances: Iterable[Utterance], binary: bool) -> None:
    """Kaldi's `scp:` target: an existing list says in which file each key goes."""
    pairs = (line.strip().split(None, 1) for line in read_lines(path))
    files = {pair[0]: pair[1] for pair in pairs if len(pair) == 2}
    for one in utterances:
        if one.key not in files:
            raise DataError(
                f"{path} names no file for {one.key!r}. To make an archive with its list, give "
                "ark,scp:FILE.ark,FILE.scp."
            )
        streams.refuse_command(files[one.key], path)
        with streams.created(drafts, files[one.key], overwrite=True) as file:
            file.write(ark.object_bytes(one.frames, binary=binary))


def _write_folder(
    drafts: Drafts, folder: Path, utterances: Iterable[Utterance], overwrite: bool
) -> None:
    def named(one: Utterance) -> Utterance:
        name = PurePosixPath(one.key.replace("\\", "/")).name
        return one._replace(key=name if name.lower().endswith((".fea", ".htk")) else f"{name}.fea")

    for one in _named_once(map(named, utterances)):
        with streams.created(drafts, folder / one.key, overwrite=overwrite) as file:
            htk.write(file, one)


def _write_npz(file: Any, utterances: Iterable[Utterance]) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for one in utterances:
            with archive.open(f"{one.key}.npy", "w", force_zip64=True) as member:
                np.save(member, one.frames)


def _named_once(utterances: Iterable[Utterance]) -> Iterator[Utterance]:
    seen = set()
    for one in utterances:
        if one.key in seen:
            raise DataError(
                f"Two utterances would be called {one.key!r}. Rename one, or use an ark."
            )
        seen.add(one.key)
        yield one


def _only(utterances: Iterable[Utterance], path: str) -> Utterance:
    rest = iter(utterances)
    first = next(rest, None)
    if first is None or next(rest, None):
        raise UsageError(
            f"{path} holds one utterance, and there are {'several' if first else 'none'}. Write "
            "an .ark or .npz file, or a folder of HTK files (end its name with /)."
        )
    return first
