"""The binary spelling, in both of Paddle's eras.

Until December 2016 most real numbers were `float`, and four messages had other field numbers.
A stock reader would take those for unknown fields, so bytes are rewritten to the one schema on
the way in, and back on the way out. The protobuf library does the rest.
"""

import struct
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError

from nerv_jax.config import schema
from nerv_jax.config.schema import Field, Message
from nerv_jax.errors import ConfigError

Era = Literal["float", "double"]

_VARINT, _EIGHT, _SIZED, _GROUP, _GROUP_END, _FOUR = range(6)
_WIDTHS = {_EIGHT: 8, _FOUR: 4}
_WIRE_TYPES = {
    FieldDescriptor.TYPE_DOUBLE: _EIGHT,
    FieldDescriptor.TYPE_FLOAT: _FOUR,
    FieldDescriptor.TYPE_STRING: _SIZED,
    FieldDescriptor.TYPE_MESSAGE: _SIZED,
}
_ALWAYS_DOUBLE = {
    "paddle.OptimizationConfig.average_window",
    "paddle.OptimizationConfig.gradient_clipping_threshold",
    "paddle.ParameterUpdaterHookConfig.sparsity_ratio",
    "paddle.LayerConfig.delta",
    "paddle.LayerConfig.epsilon",
    "paddle.EvaluatorConfig.overlap_threshold",
}
_MESSAGES_WITHOUT_ERAS = {"ClipConfig", "RunConfig", "LanguageModelConfig"}


class _OldForm(NamedTuple):
    sign: tuple[int, int]  # a field number and wire type that only the old form has
    numbers: dict[int, int]  # the file's field number -> the schema's


_OLD_FORMS = {
    "ParameterUpdaterHookConfig": _OldForm((2, _SIZED), {2: 902}),
    "BilinearInterpConfig": _OldForm((5, _VARINT), {1: 901, 2: 902, 3: 2, 4: 3, 5: 905}),
    "MaxOutConfig": _OldForm((1, _VARINT), {1: 901, 3: 903, 4: 904}),
    "SppConfig": _OldForm((4, _VARINT), {1: 2, 2: 3, 3: 903, 4: 904, 5: 905}),
}


class _Record(NamedTuple):
    number: int
    wire_type: int
    payload: bytes
    offset: int = 0  # of the payload, in the whole input


class _Damage(Exception):
    """Bytes that are no message: the cause, and the offset."""


def decode(data: bytes, kind: str, source: str) -> tuple[Message, Era]:
    """The message named `kind` in `data`, and the era that wrote it."""
    schema.check_size(len(data), source)
    message = schema.message_class(kind)()
    try:
        era = _era_of(list(_real_records(data, message.DESCRIPTOR, 0, 1, source)))
        message.MergeFromString(_widened(data, message.DESCRIPTOR, 0, era))
    except (_Damage, DecodeError) as error:
        cause = "{} at byte {}".format(*error.args) if isinstance(error, _Damage) else error
        raise ConfigError(
            f"{source}: not a binary {kind}: {cause}. "
            "It is damaged, cut short or another kind of message."
        ) from None
    schema.check_message(message, source)
    return message, era


def encode(message: Message, era: Era) -> bytes:
    """The bytes that Paddle of `era` would write for `message`."""
    return _narrowed(message.SerializePartialToString(), message.DESCRIPTOR, era)


def shortest_float(value: float) -> float:
    """The shortest decimal that rounds to the float32 `value`: 0.1, not 0.10000000149."""
    short = float(str(np.float32(value)))
    return short if np.float32(short) == np.float32(value) else float(value)


def _changed_width(field: Field | None) -> bool:
    return (
        field is not None
        and field.type == FieldDescriptor.TYPE_DOUBLE
        and field.number < schema.FIRST_OLD_FIELD
        and field.full_name not in _ALWAYS_DOUBLE
        and field.containing_type.name not in _MESSAGES_WITHOUT_ERAS
    )


def _real_records(
    data: bytes, descriptor: Any, base: int, depth: int, source: str
) -> Iterator[_Record]:
    schema.check_depth(depth - 1, source)
    for record, field in _fields(data, descriptor, base):
        if _changed_width(field):
            yield record
        elif field and field.message_type:
            yield from _real_records(
                record.payload, field.message_type, record.offset, depth + 1, source
            )


def _era_of(records: list[_Record]) -> Era:
    wire_types = {record.wire_type for record in records}
    if _EIGHT in wire_types:
        return "double"
    odd_list = any(len(record.payload) % 8 for record in records)
    return "float" if _FOUR in wire_types or odd_list else "double"


def _fields(data: bytes, descriptor: Any, base: int) -> Iterator[tuple[_Record, Field]]:
    """The records of one message under the schema's numbers, each with its field or None."""
    records = list(_records(data, base))
    old = _OLD_FORMS.get(descriptor.name)
    numbers = old.numbers if old and any(record[:2] == old.sign for record in records) else {}
    for record in records:
        record = record._replace(number=numbers.get(record.number, record.number))
        field = descriptor.fields_by_number.get(record.number)
        if field and not (
            record.wire_type == _WIRE_TYPES.get(field.type, _VARINT)
            or (record.wire_type == _SIZED and schema.is_repeated(field))
            or (record.wire_type == _FOUR and _changed_width(field))
        ):
            cause = f"{descriptor.name}.{field.name} has the wrong wire type"
            raise _Damage(cause, record.offset)
        yield record, field


def _widened(data: bytes, descriptor: Any, base: int, era: Era) -> bytes:
    records = []
    for record, field in _fields(data, descriptor, base):
        number, wire_type, payload, offset = record
        if field and field.message_type:
            payload = _widened(payload, field.message_type, offset, era)
        elif _changed_width(field) and (wire_type == _FOUR or era == "float"):
            if len(payload) % 4:
                raise _Damage(f"{field.name} is not a whole number of floats", offset)
            values = [shortest_float(value) for value in np.frombuffer(payload, "<f4")]
            payload = struct.pack(f"<{len(values)}d", *values)
            wire_type = _EIGHT if wire_type == _FOUR else wire_type
        records.append(_Record(number, wire_type, payload))
    return _joined(records)


def _narrowed(data: bytes, descriptor: Any, era: Era) -> bytes:
    records = []
    for number, wire_type, payload, _ in _records(data, 0):
        field = descriptor.fields_by_number.get(number)
        if field and field.message_type:
            payload = _narrowed(payload, field.message_type, era)
        elif era == "float" and _changed_width(field):
            payload = _as_floats(payload, field)
            wire_type = _FOUR if wire_type == _EIGHT else wire_type
        records.append(_Record(number, wire_type, payload))
    if old := _OLD_FORMS.get(descriptor.name):
        numbers = {ours: theirs for theirs, ours in old.numbers.items()}
        if any(r.number in numbers and r.number >= schema.FIRST_OLD_FIELD for r in records):
            records = [r._replace(number=numbers.get(r.number, r.number)) for r in records]
    return _joined(sorted(records, key=lambda record: record.number))


def _as_floats(payload: bytes, field: Field) -> bytes:
    values = struct.unpack(f"<{len(payload) // 8}d", payload)
    try:
        return struct.pack(f"<{len(values)}f", *values)
    except OverflowError:
        raise ConfigError(
            f"{field.containing_type.name}.{field.name} is too large for the float era. "
            "Write the config with era='double'."
        ) from None


def _records(data: bytes, base: int) -> Iterator[_Record]:
    position = 0
    while position < len(data):
        record, position = _record_at(data, position, base, 0)
        if record.wire_type == _GROUP_END:
            raise _Damage("a group ends that never began", record.offset)
        yield record


def _record_at(data: bytes, position: int, base: int, depth: int) -> tuple[_Record, int]:
    tag, start = _read_varint(data, position, base)
    number, wire_type = divmod(tag, 8)
    if not 0 < number < 1 << 29 or wire_type > _FOUR or depth > schema.MAX_DEPTH:
        raise _Damage("an impossible field tag", base + position)
    end = start + _WIDTHS.get(wire_type, 0)
    if wire_type == _VARINT:
        end = _read_varint(data, start, base)[1]
    elif wire_type == _SIZED:
        size, start = _read_varint(data, start, base)
        end = start + size
    elif wire_type == _GROUP:
        inner = None
        while inner is None or inner.wire_type != _GROUP_END:
            inner, end = _record_at(data, end, base, depth + 1)
    if end > len(data):
        raise _Damage(f"field {number} runs past the end", base + position)
    return _Record(number, wire_type, data[start:end], base + start), end


def _read_varint(data: bytes, position: int, base: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    raise _Damage("a number does not end", base + position)


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)


def _joined(records: list[_Record]) -> bytes:
    return b"".join(
        _varint(number * 8 + wire_type)
        + (_varint(len(payload)) if wire_type == _SIZED else b"")
        + payload
        for number, wire_type, payload, _ in records
    )
