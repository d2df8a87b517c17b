"""`KEY=VALUE` settings from the command line."""

import tomllib
from collections.abc import Iterable
from typing import Any

from google.protobuf.descriptor import FieldDescriptor

from nerv_jax.config import schema, tables
from nerv_jax.config.schema import Field, Message
from nerv_jax.errors import ConfigError, listing, nearest


def overridden(message: Message, settings: Iterable[str]) -> Message:
    """A copy of a TrainerConfig with each `KEY=VALUE` of `settings` applied in turn."""
    fields = tables.leaf_paths(message.DESCRIPTOR)
    raw = schema.recast(message, raw=True)
    for setting in settings:
        source = f"Setting {setting!r}"
        key, equals, text = (part.strip() for part in setting.partition("="))
        if not equals:
            raise ConfigError(f"{source} has no '='. Write KEY=VALUE, as in learning_rate=0.5.")
        path = _full_path(key, fields, source)
        *parents, name = path.split(".")
        part = raw
        for parent in parents:
            part = getattr(part, parent)
        tables.fill(part, {name: _value(text, fields[path])}, ".".join(parents), source)
    return tables.updated(raw, {}, "The settings")


def sets(path: str, settings: Iterable[str]) -> bool:
    """Whether one of `settings` is for the field of a TrainerConfig with this full `path`."""
    fields = tables.leaf_paths(schema.message_class("TrainerConfig").DESCRIPTOR)
    keys = (setting.partition("=")[0].strip() for setting in settings)
    return any(_full_path(key, fields, "The settings") == path for key in keys)


def _full_path(key: str, fields: dict[str, Field], source: str) -> str:
    key = key.replace("optimization_config.", "opt_config.").replace("-", "_")
    if key in fields:
        return key
    matches = [path for path in fields if path.endswith(f".{key}")]
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise ConfigError(f"{source}: {key!r} could be {listing(matches)}. Write one in full.")
    known = fields if "." in key else [path.rpartition(".")[2] for path in fields]
    raise ConfigError(f"{source}: unknown key {key!r}.{nearest(key, known)}")


def _value(text: str, field: Field) -> Any:
    """`text` as TOML reads it, but a shell has usually taken the quotes off."""
    is_string = field.type == FieldDescriptor.TYPE_STRING
    if schema.is_repeated(field) and not text.startswith("["):
        return [_scalar(item.strip(), is_string) for item in text.split(",") if item.strip()]
    return _scalar(text, is_string and not schema.is_repeated(field))


def _scalar(text: str, is_string: bool) -> Any:
    if is_string and not text.startswith(("'", '"')):
        return text
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except ValueError:
        try:
            return float(text)  # TOML has no ".5" or "1."
        except ValueError:
            return text
