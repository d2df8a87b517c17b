"""Messages as plain dicts and lists: what TOML, `replace` and scripts have in common."""

import json
import numbers
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from google.protobuf.descriptor import FieldDescriptor

from nerv_jax.config import schema, wire
from nerv_jax.config.schema import Field, Message
from nerv_jax.errors import ConfigError, nearest

_RANGES = {
    FieldDescriptor.CPPTYPE_INT32: (-(2**31), 2**31 - 1),
    FieldDescriptor.CPPTYPE_INT64: (-(2**63), 2**63 - 1),
    FieldDescriptor.CPPTYPE_UINT32: (0, 2**32 - 1),
    FieldDescriptor.CPPTYPE_UINT64: (0, 2**64 - 1),
}
_JSON_FIELD = "paddle.GraphLayerConfig.arguments"


def updated(message: Message, changes: Mapping[str, Any], source: str) -> Message:
    """A checked copy of `message` in which each field of `changes` is replaced; None clears."""
    raw = schema.recast(message, raw=True)
    fill(raw, changes, "", source)
    result = schema.recast(raw, raw=False)
    schema.fill_required_defaults(result)
    schema.check_message(result, source)
    return result


def to_table(message: Message) -> dict[str, Any]:
    """The fields that are set, in values that TOML and JSON can hold."""
    return {
        field.name: [_plain(item, field) for item in value]
        if schema.is_repeated(field)
        else _plain(value, field)
        for field, value in message.ListFields()
    }


def leaf_paths(descriptor: Any, path: str = "") -> dict[str, Field]:
    """Every field that a dotted path reaches without an index."""
    found: dict[str, Field] = {}
    for field in descriptor.fields:
        if field.message_type and not schema.is_repeated(field):
            found |= leaf_paths(field.message_type, schema.join(path, field.name))
        else:
            found[schema.join(path, field.name)] = field
    return found


def _plain(value: Any, field: Field) -> Any:
    if field.message_type:
        return to_table(value)
    if field.type == FieldDescriptor.TYPE_FLOAT:
        return wire.shortest_float(value)
    if isinstance(value, bytes):  # a string that is not UTF-8
        return {"hex": value.hex()}
    return _json_table(value) if field.full_name == _JSON_FIELD else value


def _json_table(text: str) -> Any:
    """The object that `text` spells, if a table would give the very same text back."""
    try:
        table = json.loads(text)
    except (ValueError, RecursionError):
        return text
    exact = isinstance(table, dict) and set(table) != {"hex"} and _json_text(table) == text
    return table if exact and "null" not in text else text


def _json_text(table: Mapping[str, Any]) -> str:
    return json.dumps(dict(table), sort_keys=True, ensure_ascii=False)


def fill(message: Message, table: Mapping[str, Any], path: str, source: str) -> None:
    """Set the fields of `table` in the raw `message`, which lies at `path`."""
    schema.check_depth(path.count(".") + 1, source)
    message.SetInParent()
    for name, value in table.items():
        field = message.DESCRIPTOR.fields_by_name.get(name)
        place = schema.join(path, name)
        if field is None:
            hint = _hint(name, message.DESCRIPTOR, path)
            raise ConfigError(f"{source}: unknown key {place!r}.{hint}")
        message.ClearField(name)
        if value is None:
            continue
        if schema.is_repeated(field):
            _fill_list(getattr(message, name), field, value, place, source)
        elif field.message_type:
            _fill_message(getattr(message, name), value, place, source)
        else:
            setattr(message, name, _scalar(value, field, place, source))


def _hint(name: str, descriptor: Any, path: str) -> str:
    if name == "optimization_config" and "opt_config" in descriptor.fields_by_name:
        return " Did you mean 'opt_config'?"
    root = schema.message_class("TrainerConfig").DESCRIPTOR
    homes = [p for p in leaf_paths(root) if name in p.split(".") and "data_config" not in p]
    if homes and (path or descriptor.name == root.name):
        parts = homes[0].split(".")
        return f" Did you mean {'.'.join(parts[: parts.index(name) + 1])!r}?"
    return nearest(name, descriptor.fields_by_name)


def _fill_list(target: Any, field: Field, value: Any, place: str, source: str) -> None:
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        repair = f" Write [[{place}]] for each one." if field.message_type else ""
        raise ConfigError(f"{source}: {place} must be a list, not {_shown(value)}.{repair}")
    for index, item in enumerate(value):
        if field.message_type:
            _fill_message(target.add(), item, f"{place}[{index}]", source)
        else:
            target.append(_scalar(item, field, f"{place}[{index}]", source))


def _fill_message(target: Message, value: Any, place: str, source: str) -> None:
    given = getattr(value, "_message", None)  # a view, whose unknown fields come along
    if isinstance(value, Mapping):
        fill(target, value, place, source)
    elif given is not None and given.DESCRIPTOR.name == target.DESCRIPTOR.name:
        target.SetInParent()
        target.MergeFromString(given.SerializePartialToString())
    else:
        raise ConfigError(
            f"{source}: {place} must be a table of the fields of {target.DESCRIPTOR.name}, "
            f"not {_shown(value)}."
        )


def _scalar(value: Any, field: Field, place: str, source: str) -> Any:
    is_bool = isinstance(value, bool | np.bool_)
    is_number = isinstance(value, numbers.Real) and not is_bool
    try:
        if field.cpp_type == FieldDescriptor.CPPTYPE_STRING:
            wanted = "text in quotes"
            return _string(value, field)
        if field.cpp_type == FieldDescriptor.CPPTYPE_BOOL:
            wanted = "true or false"
            if is_bool:
                return bool(value)
        elif field.cpp_type in _RANGES:
            least, most = _RANGES[field.cpp_type]
            wanted = f"a whole number from {least} to {most}"
            if is_number and least <= value <= most and value == int(value):
                return int(value)
        else:
            wanted = "a number"
            if is_number:
                return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise ConfigError(f"{source}: {place} must be {wanted}, not {_shown(value)}.")


def _string(value: Any, field: Field) -> bytes:
    if isinstance(value, Mapping) and set(value) == {"hex"}:
        return bytes.fromhex(value["hex"])
    if isinstance(value, Mapping) and field.full_name == _JSON_FIELD:
        value = _json_text(value)
    value = os.fspath(value)  # a TypeError for all but text, bytes and paths
    return value if isinstance(value, bytes) else value.encode(errors="surrogateescape")


def _shown(value: Any) -> str:
    return "a table" if isinstance(value, Mapping) else f"{value!r:.60}"
