"""The tar of Paddle's v2 API: each parameter beside its ParameterConfig, and no network."""

import gzip
import io
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from nerv_jax.config import schema
from nerv_jax.config.view import parse
from nerv_jax.errors import FormatError
from nerv_jax.formats.arrays import Arrays, Entry
from nerv_jax.formats.headers import is_utf8, reading
from nerv_jax.formats.registry import Format
from nerv_jax.toolkits.paddle.formats import records
from nerv_jax.toolkits.paddle.formats.records import Record

_SUFFIX = ".protobuf"
_DAMAGE = (tarfile.TarError, EOFError, gzip.BadGzipFile, zlib.error)


def _recognise(path: Path, head: bytes) -> bool:
    if head.startswith(b"\x1f\x8b"):
        try:
            head = zlib.decompressobj(wbits=31).decompress(head, tarfile.BLOCKSIZE)
        except zlib.error:
            return False
    return head[257:262] == b"ustar"


@contextmanager
def _open_arrays(path: Path) -> Iterator[Arrays]:
    with ExitStack() as stack:
        with reading(path, *_DAMAGE):
            tar: Any = stack.enter_context(tarfile.open(path))
            members = {m.name.removeprefix("./"): m for m in tar if m.isfile()}
            _check_end(tar)
            found = _records(tar, members, path)
            names = _ids(found, path)

        def read(id: str) -> np.ndarray:
            with reading(path, *_DAMAGE):
                return found[names[id]].read(tar.extractfile(members[names[id]]))

        yield Arrays.one_by_one({id: found[name].entry for id, name in names.items()}, read)


def _check_end(tar: Any) -> None:
    """`tarfile` takes a broken header for the end, and never reaches gzip's checksum."""
    tar.fileobj.seek(tar.offset)
    if any(tar.fileobj.read(tarfile.BLOCKSIZE)):  # Paddle writes no end mark, so none is needed
        raise EOFError("a member's header is broken")
    while tar.fileobj.read(1 << 20):
        pass


def _is_resource_fork(name: str, members: dict[str, tarfile.TarInfo]) -> bool:
    """macOS adds a member `._name` of its own beside each."""
    folder, slash, base = name.rpartition("/")
    return base.startswith("._") and folder + slash + base[2:] in members


def _ids(found: dict[str, Record], path: Path) -> dict[str, str]:
    """The members by id, without the folder that a tar gains when it is packed again."""
    names: dict[str, str] = {}
    for name, record in found.items():
        own = record.entry.metadata["paddle"]["name"]
        id = own if name.endswith(f"/{own}") else name
        if names.setdefault(id, name) != name:
            raise FormatError(
                f"{path} holds {id!r} twice, as {names[id]!r} and {name!r}. Pack one folder."
            )
    return names


def _records(tar: Any, members: dict[str, tarfile.TarInfo], path: Path) -> dict[str, Record]:
    ids = [
        name.removesuffix(_SUFFIX)
        for name in members
        if name.endswith(_SUFFIX) and not _is_resource_fork(name, members)
    ]
    if not ids:
        raise FormatError(
            f"{path} is a tar without {_SUFFIX} members, so Paddle's v2 API did not write it. "
            "Unpack it, and open what is inside."
        )
    configs = {}
    for id in ids:  # in two passes, as each step back in a gzip stream unpacks it from the start
        member, source = members[id + _SUFFIX], f"{path}, member {id + _SUFFIX!r}"
        if id not in members:
            raise FormatError(f"{source} has no values beside it. Pack the tar again.")
        schema.check_size(member.size, source)
        configs[id] = parse("binary", tar.extractfile(member).read(), "ParameterConfig", source)
    return {
        id: Record.at(
            tar.extractfile(member), member.size, f"{path}: the parameter {id!r}", configs[id]
        )
        for id, member in members.items()
        if id in configs
    }


def _objection(id: str, entry: Entry) -> str | None:
    if (
        not is_utf8(id)
        or "\0" in id
        or {"", ".", ".."} & set(id.split("/"))
        or id.endswith(_SUFFIX)
    ):
        return "an id is a member's name here. Rename it."
    return None if entry.dtype == np.float32 else "it takes float32. Convert with dtype='float32'."


def _write_arrays(path: Path, arrays: Arrays) -> None:
    arrays.check_held("a Paddle tar", _objection)
    with ExitStack() as stack:
        file: Any = stack.enter_context(path.open("wb"))
        if any(suffix in path.name.lower() for suffix in (".tar.gz", ".tgz")):
            file = stack.enter_context(gzip.GzipFile("", "wb", 1, file, mtime=0))
        tar = stack.enter_context(tarfile.open(fileobj=file, mode="w"))

        def add(name: str, data: bytes) -> None:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))

        def write(id: str, array: np.ndarray) -> None:
            config = records.config_for(id, arrays.entries[id])
            add(id, b"".join(records.encoded(array, config)))
            add(id + _SUFFIX, config.to_proto_string())

        arrays.for_each(write)


FORMAT_TAR = Format(_recognise, _open_arrays, _write_arrays)
