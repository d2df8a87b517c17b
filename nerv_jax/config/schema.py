"""The message classes of `schema.proto`, and the checks that every spelling shares."""

from collections.abc import Iterator
from functools import cache
from importlib import resources
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.descriptor import FieldDescriptor

from nerv_jax import errors
from nerv_jax.errors import ConfigError, listing

Message = Any  # the classes are made at run time, so no checker knows their fields
Field = Any

FORMAT_VERSION = 1
MAX_BYTES = 64 << 20
MAX_DEPTH = 32
FIRST_OLD_FIELD = 900
FIRST_OWN_FIELD = 1000


@cache
def message_class(kind: str, *, raw: bool = False) -> Any:
    """The class of the message named `kind`. A `raw` one has bytes in place of strings.

    Paddle never checked its strings for UTF-8, and only the raw twin can be given the others.
    """
    return message_factory.GetMessageClass(_pool(raw).FindMessageTypeByName(f"paddle.{kind}"))


@cache
def _pool(raw: bool) -> Any:
    compiled = resources.files(__package__).joinpath("schema.desc").read_bytes()
    (file,) = descriptor_pb2.FileDescriptorSet.FromString(compiled).file
    for message in file.message_type if raw else ():
        for field in message.field:
            if field.type == field.TYPE_STRING:
                field.type = field.TYPE_BYTES
    pool = descriptor_pool.DescriptorPool()  # private, so an installed Paddle does not clash
    pool.AddSerializedFile(file.SerializeToString())
    return pool


def recast(message: Message, *, raw: bool) -> Message:
    """A copy of `message` in the raw or the ordinary class."""
    copy = message_class(message.DESCRIPTOR.name, raw=raw)()
    copy.MergeFromString(message.SerializePartialToString())
    return copy


def is_repeated(field: Field) -> bool:
    """Whether `field` is a list. Protobuf 7 dropped `label`; early 6 has nothing else."""
    if hasattr(field, "is_repeated"):
        return field.is_repeated
    return field.label == FieldDescriptor.LABEL_REPEATED


def is_required(field: Field) -> bool:
    """Whether a message is incomplete without `field`."""
    if hasattr(field, "is_required"):
        return field.is_required
    return field.label == FieldDescriptor.LABEL_REQUIRED


def join(path: str, name: str) -> str:
    """The dotted path of field `name` in the message at `path`."""
    return f"{path}.{name}" if path else name


def walk(message: Message, path: str = "") -> Iterator[tuple[str, Message]]:
    """`message` and every message in it, with their paths."""
    yield path, message
    for field, value in message.ListFields():
        if field.message_type and is_repeated(field):
            for index, item in enumerate(value):
                yield from walk(item, f"{join(path, field.name)}[{index}]")
        elif field.message_type:
            yield from walk(value, join(path, field.name))


def has_old_form(message: Message) -> bool:
    """Whether `message` has a field of 2016 whose number was later reused."""
    return any(FIRST_OLD_FIELD <= f.number < FIRST_OWN_FIELD for f, _ in message.ListFields())


def fill_required_defaults(message: Message) -> None:
    """Spell out, in place, the required fields that have a default."""
    for _, part in walk(message):
        for field in part.DESCRIPTOR.fields:
            if is_required(field) and field.has_default_value and not part.HasField(field.name):
                setattr(part, field.name, field.default_value)


def check_version(version: object, source: str) -> None:
    """Refuse a config that a later release wrote."""
    if isinstance(version, int):  # anything else is the schema's to refuse
        errors.check_version(source, version, FORMAT_VERSION, ConfigError, "says format_version is")


def check_size(size: int, source: str) -> None:
    """Refuse a config of more than `MAX_BYTES`."""
    if size > MAX_BYTES:
        raise ConfigError(
            f"{source}: more than {MAX_BYTES >> 20} MiB, the limit for a config. "
            "If it is a model with its parameters, open it with load_model."
        )


def check_depth(depth: int, source: str) -> None:
    """Refuse messages nested more than `MAX_DEPTH` deep."""
    if depth > MAX_DEPTH:
        raise ConfigError(
            f"{source}: messages are nested more than {MAX_DEPTH} deep, the limit for a config."
        )


def check_message(message: Message, source: str) -> None:
    """Refuse a message that is too new or too deep, or that lacks required fields."""
    check_version(getattr(message, "format_version", None), source)
    missing = []
    for path, part in walk(message):
        check_depth(path.count(".") + 1, source)
        missing += [
            join(path, field.name)
            for field in part.DESCRIPTOR.fields
            if is_required(field)
            and not part.HasField(field.name)
            and not (field.name == "image_conf" and has_old_form(part))
        ]
    if missing:
        raise ConfigError(
            f"{source}: this {message.DESCRIPTOR.name} lacks the required "
            f"field{'s' * (len(missing) > 1)} {listing(missing, limit=20)}."
        )
