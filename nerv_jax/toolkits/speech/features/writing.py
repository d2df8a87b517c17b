"""Features out: Kaldi archives, NumPy files and HTK files."""

import itertools
import os
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from nerv_jax.errors import DataError, UsageError
from nerv_jax.files.atomic import Drafts, drafting
from nerv_jax.files.paths import PathLike, expanded, local, os_errors
from nerv_jax.toolkits.speech.features import ark, htk, reading, streams
from nerv_jax.toolkits.speech.features.streams import Location, Specifier, Utterance


def write_features(
    path: PathLike,
    features: Mapping[str, Any] | Iterable[tuple[str, Any]],
    *,
    overwrite: bool = False,
    allow_commands: bool = False,
) -> None:
    """Write arrays `[time, dim]` by key, one at a time, as float32.

    `path` is a Kaldi specifier (`ark:out.ark`, `ark,t:-`, `ark,scp:out.ark,out.scp`), which
    replaces its files as Kaldi does; an `.ark` or `.npz` file; a folder, for an HTK file a key;
    or an `.npy` or (by any other suffix) HTK file of one utterance. Integers `[time]` go into an
    archive as alignments. A shell command (`ark:| gzip -c > out.gz`) needs `allow_commands`.
    """
    pairs = features.items() if isinstance(features, Mapping) else features
    utterances = (_checked(*pair) for pair in pairs)
    write_utterances(path, utterances, overwrite=overwrite, allow_commands=allow_commands)


def _checked(key: str, values: Any) -> Utterance:
    array = np.asarray(values)
    if array.ndim not in (1, 2) or array.dtype.kind not in "fiu":
        raise DataError(f"{key!r} is {array.dtype}{list(array.shape)}. Give numbers [time, dim].")
    return Utterance(str(key), array.astype(np.float32) if array.ndim == 2 else array)


def write_utterances(
    target: PathLike, utterances: Iterable[Utterance], *, overwrite: bool, allow_commands: bool
) -> None:
    """See `write_features`. No file appears or changes before all utterances are written."""
    specifier = Specifier.parse(target, allow_commands)
    with drafting() as drafts:
        if "scp" in specifier.flags and "ark" not in specifier.flags:
            _write_listed(drafts, specifier, utterances, allow_commands)
        else:
            _write(drafts, specifier, utterances, overwrite)


def _write(
    drafts: Drafts, target: Specifier, utterances: Iterable[Utterance], overwrite: bool
) -> None:
    flags, path, _ = target
    suffix = Path(path).suffix.lower()
    with os_errors(path, "write"):
        is_folder = not flags and (path.endswith(("/", os.sep)) or local(path).is_dir())
    if flags or re.fullmatch(r"\.ark(:[0-9]+(\[.*)?)?", suffix) or path == "-":
        _write_archive(drafts, target, utterances, overwrite or bool(flags))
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
    drafts: Drafts, target: Specifier, utterances: Iterable[Utterance], overwrite: bool
) -> None:
    path, index = _archive_and_index(target)
    if streams.is_command(path):  # its `> out.gz` must not empty a file for input that is bad
        rest = iter(utterances)
        utterances = itertools.chain(list(itertools.islice(rest, 1)), rest)
    options = {"overwrite": overwrite, "may_run": target.may_run}
    with ExitStack() as stack:
        listing = index and stack.enter_context(streams.created(drafts, index, **options))
        file, size = stack.enter_context(streams.created(drafts, path, **options)), 0
        for one in utterances:
            key = ark.key_bytes(one.key)
            size += file.write(key)
            if listing:
                listing.write(b"%s%s:%d\n" % (key, os.fsencode(path), size))
            size += file.write(ark.object_bytes(one.frames, binary=target.is_binary))
            file.flush()  # a decoder at the other end of a pipe is waiting


def _archive_and_index(target: Specifier) -> tuple[str, str]:
    flags, path, index = target.flags, target.path, ""
    if "scp" in flags:
        path, _, index = map(str.strip, path.partition(","))
        is_file = path not in ("", "-") and not streams.is_command(path)
        if flags.index("scp") < flags.index("ark") or not index or not is_file:
            raise UsageError(
                f"{','.join(flags)}:{target.path}: write both as ark,scp:FILE.ark,FILE.scp."
            )
        if expanded(index).absolute() == local(path).absolute():
            raise UsageError(f"{path} cannot be both the archive and its list. Name two files.")
    for name in (path, index) if flags else ():
        streams.check_command(name, target.may_run)
    _check_whole_file(path)
    _check_whole_file(index)
    return path, index


def _check_whole_file(path: str, place: str = "") -> None:
    location = Location.parse(path)
    is_part = location.offset is not None or re.fullmatch(r"[0-9:, ]+", location.range or "")
    if is_part and not streams.is_command(path):
        raise UsageError(
            f"{place}{path} is a part of a file, and as in Kaldi only whole files are written. "
            "To make an archive with its list, give ark,scp:FILE.ark,FILE.scp."
        )


def _write_listed(
    drafts: Drafts, target: Specifier, utterances: Iterable[Utterance], allow_commands: bool
) -> None:
    """Kaldi's `scp:` target: an existing list says in which file each key goes."""
    files, taken = _listed_files(target, allow_commands), dict[str, str]()
    for one in utterances:
        if (path := files.get(one.key)) is None:
            if target.is_permissive:
                continue
            raise DataError(
                f"{target.path} names no file for {one.key!r}. To make an archive with its list, "
                "give ark,scp:FILE.ark,FILE.scp."
            )
        if path != "-" and not streams.is_command(path):
            if (real := os.path.realpath(local(path))) in taken:
                raise DataError(
                    f"{target.path}: {one.key!r} would replace {taken[real]!r} in {path}. Give "
                    "each utterance a key and a file of its own."
                )
            taken[real] = one.key
        with streams.created(drafts, path, overwrite=True, may_run=allow_commands) as file:
            file.write(ark.object_bytes(one.frames, binary=target.is_binary))


def _listed_files(target: Specifier, allow_commands: bool) -> dict[str, str]:
    files: dict[str, str] = {}
    with streams.opened(Location.of_argument(target.path), target.may_run) as file:
        for number, line in enumerate(reading.text_lines(file), start=1):
            place, (key, *path) = f"{target.path}, line {number}: ", streams.split_key(line)
            if not key:
                continue
            if not path or key in files:
                fault = "is listed twice" if path else "has no file"
                raise DataError(f"{place}{key!r:.80} {fault}. Give each key one file.")
            streams.check_command(path[0], allow_commands)
            _check_whole_file(path[0], place)
            files[key] = path[0]
    return files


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
