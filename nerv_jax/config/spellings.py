"""The two spellings that people read, TOML and protobuf text, and telling spellings apart."""

import io
import re
import tomllib
from pathlib import Path
from typing import Any, cast

import tomli_w
from google.protobuf import text_format, unknown_fields

from nerv_jax.config import kinds, schema, tables
from nerv_jax.config.schema import Message
from nerv_jax.config.wire import Era
from nerv_jax.errors import ConfigError, listing, nearest
from nerv_jax.files.paths import PathLike, existing, os_errors
from nerv_jax.files.text import is_marked, open_bytes, read_lines

# A comment, so that other readers of both spellings pass over it.
_FLOAT_ERA = "# era: float"
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x1f]")
_PYTHON_LINE = re.compile(r"^[ \t]*(from\s+[\w.]+\s+import\b|import\s+\w|\w+\()", re.MULTILINE)
_FIRST_LINE = re.compile(r"^[ \t]*[^#\s].*", re.MULTILINE)


def read_source(path: PathLike) -> tuple[str, Any]:
    """The spelling of a file ("binary", "toml", "text" or "script") and its bytes or text.

    Of a merged model, it is the config that is read.
    """
    file = existing(path)
    with os_errors(path, "read"), file.open("rb") as stream:
        data = stream.read(schema.MAX_BYTES + 1)
    if kinds.MERGED.match(data):
        schema.check_size(length := int.from_bytes(data[:8], "little"), f"{path}, its config")
        with os_errors(path, "read"), file.open("rb") as stream:
            return "binary", stream.read(8 + length)[8:]
    with open_bytes(file) if data.startswith(b"\x1f\x8b") else io.BytesIO(data[:512]) as start:
        if what := kinds.other_file(start.read(512)):
            raise ConfigError(f"{path} is {what}.")
    schema.check_size(len(data), str(path))
    named_as_text = file.suffix.lower() in (".toml", ".py")
    if not is_marked(data) and not named_as_text and looks_binary(data):
        return "binary", data
    lines, size = [], 0
    for line in read_lines(file):
        size += len(line) + 1
        schema.check_size(size, str(path))
        lines.append(line + "\n")
    text = "".join(lines)
    return _spelling_of(text, file), text


def looks_binary(data: bytes) -> bool:
    """Whether `data` is binary protobuf, rather than one of the spellings that people read."""
    # The tags and lengths of the commonest fields are control characters, but for these.
    return bool(_CONTROL_BYTE.search(data)) or data.startswith((b'"\tasync', b"\n\x0crecurrent"))


def _spelling_of(text: str, file: Path) -> str:
    if file.suffix.lower() == ".toml":
        return "toml"
    if file.suffix.lower() == ".py" or _PYTHON_LINE.search(text):
        return "script"
    first = _FIRST_LINE.search(text)
    return "toml" if first and re.match(r"""\s*(\[|[\w."' -]+=)""", first[0]) else "text"


def from_toml(text: str, kind: str, source: str) -> tuple[Message, Era]:
    """The message named `kind` that TOML `text` spells, and its era."""
    schema.check_size(len(text), source)
    try:
        table = tomllib.loads(text)
    except ValueError as error:
        raise ConfigError(f"{source}: not valid TOML: {error}.") from None
    except RecursionError:
        schema.check_depth(schema.MAX_DEPTH + 1, source)
    schema.check_version(table.get("format_version"), source)
    return tables.updated(schema.message_class(kind)(), table, source), _era_of(text)


def from_text(text: str, kind: str, source: str) -> tuple[Message, Era]:
    """The message named `kind` that protobuf `text` spells, and its era."""
    schema.check_size(len(text), source)
    if version := re.search(r"^[ \t]*format_version\s*:\s*(\d{1,9})\b", text, re.MULTILINE):
        schema.check_version(int(version[1]), source)
    raw = schema.message_class(kind, raw=True)()
    try:
        text_format.Parse(text, raw)
        too_deep = any(path.count(".") >= schema.MAX_DEPTH for path, _ in schema.walk(raw))
    except text_format.ParseError as error:
        raise ConfigError(_text_error(error, text, source)) from None
    except RecursionError:
        too_deep = True
    schema.check_depth(schema.MAX_DEPTH + too_deep, source)
    message = schema.recast(raw, raw=False)
    schema.check_message(message, source)
    return message, _era_of(text)


def _text_error(error: Any, text: str, source: str) -> str:
    cause = re.sub(r"^\d+(:\d+)? : ('.*': )?", "", str(error)).rstrip(".")
    hint = ""
    if unknown := re.search(r'"paddle\.(\w+)" has no field named "(.*)"', cause):
        hint = nearest(unknown[2], schema.message_class(unknown[1]).DESCRIPTOR.fields_by_name)
    line = error.GetLine() or len(text.splitlines())
    return f"{source}, line {line}: {cause:.300}.{hint}"


def _era_of(text: str) -> Era:
    return "float" if re.search(rf"^{_FLOAT_ERA}\s*$", text, re.MULTILINE) else "double"


def to_toml(message: Message, era: Era) -> str:
    """`message` as TOML."""
    _refuse_unknown_fields(message, "TOML")
    return _header(era) + tomli_w.dumps(tables.to_table(message))


def to_text(message: Message, era: Era) -> str:
    """`message` as protobuf text."""
    _refuse_unknown_fields(message, "text")
    return _header(era) + text_format.MessageToString(message, as_utf8=True)


def _header(era: Era) -> str:
    return f"{_FLOAT_ERA}\n" if era == "float" else ""


def unknown_field_paths(message: Message) -> list[str]:
    """Where `message` holds fields that the schema lacks, each ending in its number."""
    return [
        schema.join(path, str(field.field_number))
        for path, part in schema.walk(message)
        for field in cast(Any, unknown_fields.UnknownFieldSet(part))
    ]


def _refuse_unknown_fields(message: Message, spelling: str) -> None:
    if paths := unknown_field_paths(message):
        raise ConfigError(
            f"This {message.DESCRIPTOR.name} has unknown fields ({listing(paths)}), which "
            f"{spelling} would lose. Keep it binary, or drop them with without_unknown_fields() "
            "(--drop-unknown on the command line)."
        )
