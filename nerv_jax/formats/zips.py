"""Zip archives, which hold both `.npz` and PyTorch files."""

import struct
import zipfile
import zlib
from pathlib import Path
from typing import IO

from nerv_jax.formats.headers import read_exactly, size_of

SIGNS = (b"PK\x03\x04", b"PK\x05\x06")  # a first member, or the end of an empty archive
# What zipfile raises, besides ValueError, for a damaged or encrypted archive.
ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, struct.error, OverflowError)

_EXPANSION = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: 1032}  # the most that each can unpack
_LOCAL_HEADER = struct.Struct("<4s22xHH")


def open_zip(file: IO[bytes]) -> zipfile.ZipFile:
    """The archive, once the sizes in its directory are known to fit the file."""
    try:
        archive = zipfile.ZipFile(file)
    except zipfile.BadZipFile as error:
        raise ValueError(f"the zip directory at its end cannot be read ({error})") from None
    members, size = archive.infolist(), size_of(file)
    if len({member.filename for member in members}) < len(members):
        raise ValueError("two members have the same name")
    if (claimed := sum(member.compress_size for member in members)) > size:
        raise ValueError(f"its members claim {claimed} bytes and the file has {size}")
    for member in members:
        if member.compress_type not in _EXPANSION:
            raise ValueError(f"{member.filename!r} is neither stored nor deflated")
        if member.file_size > member.compress_size * _EXPANSION[member.compress_type]:
            raise ValueError(f"{member.filename!r} claims more bytes than it can unpack to")
        if not 0 <= member.header_offset <= size - member.compress_size:
            raise ValueError(f"{member.filename!r} lies outside the file")
    _check_count(file, archive)
    return archive


def data_offset(file: IO[bytes], member: zipfile.ZipInfo) -> int:
    """Where the bytes of a member start in the file."""
    file.seek(member.header_offset)
    what = repr(member.filename)
    sign, *lengths = _LOCAL_HEADER.unpack(read_exactly(file, _LOCAL_HEADER.size, what))
    offset = file.tell() + sum(lengths)
    if sign != SIGNS[0] or offset + member.compress_size > size_of(file):
        raise ValueError(f"{what} is not where the directory says")
    return offset


def names(path: Path) -> list[str]:
    """The names of the members, or none if the archive is damaged."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.namelist()
    except (ValueError, OSError, *ERRORS):
        return []


def _check_count(file: IO[bytes], archive: zipfile.ZipFile) -> None:
    """zipfile ignores the count of members, so one wrong length could hide some of them."""
    file.seek(max(0, size_of(file) - len(archive.comment) - 22))
    end = file.read(12)
    count = int.from_bytes(end[10:], "little")
    if end.startswith(SIGNS[1]) and count not in (len(archive.infolist()) & 0xFFFF, 0xFFFF):
        raise ValueError(f"its directory lists {len(archive.infolist())} of {count} members")
