"""Which module reads and writes which file.

A format is a module that exposes a `Format`, and one line in `late_names.FORMATS`. Its functions
are plain:

- `recognise(path, head)` says whether the file or folder is of this kind. `head` is the first
  4096 bytes of a file, and empty for a folder. It never raises, and it says yes to a damaged
  file of its kind, so that the reader can tell what is wrong.
- Readers get a path that exists. A format that holds structure needs only `read_model`; its
  parameters are then the model's. One that holds bare arrays gives `open_arrays`, a context
  manager of `Arrays` (for a repo in memory, `nullcontext(Arrays.of(repo))`).
- Writers get an unused path and make the file or folder there. The caller renames it into
  place, and sees to `overwrite` and to system errors. What the format cannot hold is refused
  with a `FormatError`, to which the caller adds the target's name.
- What a format needs to write a model back goes in `model.metadata[<its name>]`, as JSON data.
"""

import difflib
import threading
from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from nerv_jax import late_names
from nerv_jax.errors import FormatError, UsageError, check_choice
from nerv_jax.files.atomic import atomic_target
from nerv_jax.files.paths import PathLike, existing, expanded, local, os_errors
from nerv_jax.files.replacing import OwnFiles, standing
from nerv_jax.formats.arrays import Arrays
from nerv_jax.formats.downloads import weights_file
from nerv_jax.late_names import FORMATS

if TYPE_CHECKING:
    from nerv_jax.model import Model


@dataclass(frozen=True)
class Format:
    """What a format can do; the module's docstring has the rules. Leave out what it cannot."""

    recognise: Callable[[Path, bytes], bool]
    open_arrays: Callable[[Path], AbstractContextManager[Arrays]] | None = None
    write_arrays: Callable[[Path, Arrays], None] | None = None
    read_model: Callable[[Path], "Model"] | None = None
    write_model: Callable[[Path, "Model"], None] | None = None
    own_files: OwnFiles | None = None  # of a folder that it recognises: what `overwrite` deletes
    holds_any_metadata: bool = True  # or else at most that of its own reader
    # Whether metadata from its reader decides how a parameter trains, or what it computes.
    is_vital: Callable[[Mapping[str, Any]], bool] = lambda metadata: False


class NetworkElsewhere(FormatError):
    """From `read_model`: files of this format may hold a network, but this one does not."""


# Whoever types one of these does not expect an Orbax folder.
_FOREIGN_SUFFIXES = {".gz", ".h5", ".json", ".keras", ".npy", ".pkl", ".txt", ".zip"}
_LOOKALIKES = {
    (b"version https://git-lfs",): "a Git LFS pointer, not the model. Run `git lfs pull`",
    (b"<!DOCTYPE", b"<!doctype", b"<html"): "a web page, not the model. Download it again",
    (b"\x80\2", b"\x80\3", b"\x80\4", b"\x80\5"): (
        "a pickle, which is never loaded, or a PyTorch file cut short. Save the arrays as .npz"
    ),
    (b"\x93NUMPY",): "a single array without an id. Read it with np.load",
    (b"\x1f\x8b",): "packed with gzip. Unpack it first",
}
_HEAD_BYTES = 4096


def named(name: str) -> Format:
    """The format called `name`; its module is imported now."""
    check_choice("format", name, FORMATS)
    return late_names.load(FORMATS[name][0])


def identify(path: PathLike) -> tuple[Path, str]:
    """The path as readers take it, and the name of the format that its content is in."""
    with os_errors(path, "read"):
        found = existing(standing(expanded(path)))
        if name := _recognised(found):
            return found, name
        if found.is_dir() and (inner := weights_file(found)):
            return identify(inner)
        head = head_of(found)
    if found.is_file() and not head:
        raise FormatError(f"{found} is empty. Copy or write it again.")
    for signs, what in _LOOKALIKES.items():
        if head.startswith(signs):
            raise FormatError(f"{found} is {what}.")
    if found.is_dir() and (found / "saved_model.pb").exists():
        raise FormatError(f"{found} is a TensorFlow SavedModel. Save it from Keras as .keras.")
    raise FormatError(
        f"{found}: its content is in no format that is known here. If it was cut short or "
        f"damaged, copy it again. The formats are {', '.join(FORMATS)}."
    )


@contextmanager
def open_arrays(path: PathLike) -> Iterator[Arrays]:
    """The parameters of a file in any format, read as lazily as the format allows."""
    found, name = identify(path)
    format = named(name)
    if format.open_arrays is None:
        assert format.read_model is not None
        with os_errors(found, "read"):
            params = format.read_model(found).params
        yield Arrays.of(params)
        return
    with ExitStack() as stack:
        with os_errors(found, "read"):
            arrays = stack.enter_context(format.open_arrays(found))
        yield guarded(arrays, found)


def guarded(arrays: Arrays, path: Path) -> Arrays:
    """The arrays of an open file, safe for threads and with the system's errors explained."""
    one_reader = threading.Lock()  # they would share one position in the file

    def read(ids: Sequence[str]) -> list[np.ndarray]:
        with one_reader, os_errors(path, "read"):
            return arrays.read(ids)

    return Arrays(arrays.entries, read, arrays.unread)


def name_for_target(path: PathLike, format: str | None, metadata: Container[str] = ()) -> str:
    """The format to write: `format`, else the one that the suffix names, else Orbax.

    A suffix that formats share is the first one's, unless the model's `metadata` names another.
    """
    if format is not None:
        check_choice("format", format, FORMATS)
        return format
    file_name, suffix = local(path).name.lower(), Path(path).suffix.lower()
    suffixes: dict[str, str] = {}
    for name, (_, *own) in FORMATS.items():
        suffixes |= {known: name for known in own if known not in suffixes or name in metadata}
    for known, name in suffixes.items():
        if file_name.endswith(known):
            return name
    if suffix == ".onnx":
        raise UsageError(
            f"{path}: an ONNX file is a program. nj.export (nerv-jax export) writes one."
        )
    if suffix in _FOREIGN_SUFFIXES or difflib.get_close_matches(suffix, suffixes, cutoff=0.8):
        raise UsageError(
            f"{path}: no format has the suffix {suffix!r}. Use one of {', '.join(suffixes)}, or "
            "name the format with format= (--to on the command line)."
        )
    return "orbax"


def write_arrays(path: PathLike, name: str, arrays: Arrays, overwrite: bool) -> None:
    """Write bare arrays atomically in the format `name`."""
    format = named(name)
    if format.write_arrays is None:
        cause = "needs a network, not bare parameters" if format.write_model else "is only read"
        raise FormatError(
            f"Cannot write {path}: the format {name!r} {cause}. Write .safetensors, which PyTorch "
            "opens too, .npz or an Orbax folder."
        )
    with new_target(path, overwrite=overwrite) as draft:
        format.write_arrays(draft, arrays)


@contextmanager
def new_target(path: PathLike, *, overwrite: bool) -> Iterator[Path]:
    """`atomic_target` for a writer. It replaces no folder but an empty one or a checkpoint."""
    with atomic_target(path, overwrite=overwrite, own_files=_own_files) as draft:
        try:
            yield draft
        except FormatError as error:
            raise FormatError(f"Cannot write {local(path)}: {error}") from error


def _own_files(folder: Path) -> Collection[Path] | None:
    name = _recognised(folder)
    own_files = named(name).own_files if name else None
    return own_files(folder) if own_files else None


def head_of(path: Path) -> bytes:
    """What `recognise` is given."""
    if path.is_dir():
        return b""
    if not path.is_file():
        raise FormatError(f"{path} is a pipe or a device. Save it to a file first.")
    with path.open("rb") as file:
        return file.read(_HEAD_BYTES)


def _recognised(path: Path) -> str | None:
    head = head_of(path)
    return next((name for name in FORMATS if named(name).recognise(path, head)), None)


def no_network(path: Path) -> FormatError:
    """The refusal to make a model of a file of bare parameters."""
    return FormatError(
        f"{path} holds parameters but no network. Read them with load_params, and pair them with "
        "a network: Model(network, params)."
    )
