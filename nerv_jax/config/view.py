"""An immutable view of one message: what all the config classes have in common."""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, ClassVar, Self

from nerv_jax.config import kinds, schema, spellings, tables, wire
from nerv_jax.config.schema import Field, Message
from nerv_jax.config.wire import Era
from nerv_jax.errors import ConfigError, UsageError, check_choice, nearest
from nerv_jax.files.paths import PathLike

_CLASSES: dict[str, type["ConfigView"]] = {}
_GUESSED = "# A guess (delete this line if it is right): "


class ConfigView:
    """A message whose fields are attributes. An unset field gives its default.

    A message field gives another view, which shares this one's data; a repeated field gives a
    tuple. Nothing can be assigned: `replace` returns a changed copy.
    """

    __slots__ = ("_bytes", "_era", "_guess", "_message", "_root")
    _kind: ClassVar[str]
    _message: Message
    _root: Message  # the outermost message that this one came from
    _era: Era
    _bytes: bytes | None  # as they were read, in whatever order and packing
    _guess: str  # what the script that made it left open, for which Paddle's bytes have no room

    def __init_subclass__(cls) -> None:
        cls._kind = cls.__name__
        _CLASSES.setdefault(cls._kind, cls)

    def __new__(cls, **fields: Any) -> Self:
        """A config of `fields`, in the values that `replace` takes."""
        message = tables.updated(schema.message_class(cls._kind)(), fields, cls._kind)
        return view_of(message, guess=_guess_in(fields.values()))

    @classmethod
    def from_proto_string(cls, data: bytes) -> Self:
        """Read binary protobuf of either era. Bytes that do not parse raise `ConfigError`."""
        if not isinstance(data, bytes | bytearray | memoryview):
            raise UsageError(
                f"from_proto_string takes bytes, not {type(data).__name__}. "
                "Use from_file for a path, and from_text or from_toml for text."
            )
        return parse("binary", bytes(data), cls._kind, "The proto string")

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Read protobuf text, which is how Paddle printed its configs."""
        return parse("text", text, cls._kind, "The text")

    @classmethod
    def from_toml(cls, text: str) -> Self:
        """Read TOML. A required field that has a default may be left out."""
        return parse("toml", text, cls._kind, "The TOML")

    @classmethod
    def from_file(cls, path: PathLike) -> Self:
        """Read a file of TOML, protobuf text or binary protobuf, told apart by content."""
        return parse(*spellings.read_source(path), cls._kind, str(path))

    @property
    def era(self) -> Era:
        """Either "float", for binary that Paddle wrote before December 2016, or "double"."""
        return self._era

    def to_proto_string(self, era: Era | None = None) -> bytes:
        """Binary protobuf, for readers of `era` (by default the one that it was read from)."""
        check_choice("era", era or self._era, ("float", "double"))
        if self._bytes is not None and era is None:
            return self._bytes
        return wire.encode(self._message, era or self._era)

    def to_text(self) -> str:
        """Protobuf text. Refuses a config with unknown fields, which it would lose."""
        return spellings.to_text(self._message, self._era)

    def to_toml(self) -> str:
        """TOML. Refuses a config with unknown fields, which it would lose."""
        note = f"\n{_GUESSED}{self._guess}\n" if self._guess else ""
        return spellings.to_toml(self._message, self._era) + note

    def has(self, name: str) -> bool:
        """Whether the field was set, even if to its default; for a list, whether it has items."""
        if schema.is_repeated(self._field(name, ConfigError)):
            return len(getattr(self._message, name)) > 0
        return self._message.HasField(name)

    def replace(self, **changes: Any) -> Self:
        """A copy with other values. A message field takes a view or a dict; None unsets."""
        message = tables.updated(self._message, changes, f"{self._name}.replace")
        return self._with(message, _guess_in(changes.values()))

    def without_unknown_fields(self) -> Self:
        """A copy without the fields that the schema lacks, which only binary can hold."""
        message = schema.recast(self._message, raw=False)
        message.DiscardUnknownFields()
        return self._with(message)

    def _with(self, message: Message, guess: str = "") -> Self:
        root = None if self._root is self._message else self._root
        return view_of(message, self._era, root, guess=guess or self._guess)

    @property
    def _name(self) -> str:
        return self._message.DESCRIPTOR.name

    def _field(self, name: str, error: type[Exception]) -> Field:
        fields = self._message.DESCRIPTOR.fields_by_name
        if name not in fields:
            raise error(f"{self._name} has no field {name!r}.{nearest(name, fields)}")
        return fields[name]

    def _get(self, name: str) -> Any:
        field = self._field(name, AttributeError)
        value = getattr(self._message, name)
        if schema.is_repeated(field):
            return tuple(self._wrapped(item, field) for item in value)
        return self._wrapped(value, field)

    def _wrapped(self, value: Any, field: Field) -> Any:
        if field.message_type:
            return view_of(value, self._era, self._root, guess=self._guess)
        return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._get(name)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"A {self._name} is immutable. Use replace({name}=...).")

    def __delattr__(self, name: str) -> None:
        raise AttributeError(f"A {self._name} is immutable. Use replace({name}=None).")

    def __dir__(self) -> Iterable[str]:
        return [*super().__dir__(), *self._message.DESCRIPTOR.fields_by_name]

    def _identity(self) -> tuple[str, bytes]:
        return self._name, self._message.SerializePartialToString(deterministic=True)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ConfigView) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __reduce__(self) -> tuple[Any, ...]:
        root = view_of(self._root)._identity()
        return _restored, (self._identity(), root, self._era, self._bytes, self._guess)

    def __repr__(self) -> str:
        fields = ", ".join(f"{k}={v!r}" for k, v in tables.to_table(self._message).items())
        return f"{self._name}({fields if len(fields) < 400 else fields[:400] + '...'})"

    def __str__(self) -> str:
        lost = spellings.unknown_field_paths(self._message)
        note = f"# Unknown fields, not shown: {', '.join(lost)}\n" if lost else ""
        return note + self.without_unknown_fields().to_text()


def view_of(
    message: Message,
    era: Era = "double",
    root: Message = None,
    data: bytes | None = None,
    guess: str = "",
) -> Any:
    """A view of `message`, which nothing may change afterwards."""
    view = object.__new__(_CLASSES.get(message.DESCRIPTOR.name, ConfigView))
    root = message if root is None else root
    slots = {"_message": message, "_era": era, "_root": root, "_bytes": data, "_guess": guess}
    for slot, value in slots.items():
        object.__setattr__(view, slot, value)
    return view


def _guess_in(values: Iterable[Any]) -> str:
    parts = (x for value in values for x in (value if isinstance(value, list | tuple) else [value]))
    return max((part._guess for part in parts if isinstance(part, ConfigView)), default="")


def parse(spelling: str, content: Any, kind: str, source: str) -> Any:
    """A view of the message named `kind` in `content`. Errors begin with `source`."""
    if spelling == "script":
        raise ConfigError(
            f"{source} is a Python script, and reading it means running it. If you trust it, "
            "pass allow_script=True to TrainerConfig.from_file (--allow-script on the command "
            "line)."
        )
    try:
        return _parse(spelling, content, kind, source)
    except ConfigError:
        if what := _other_kind(spelling, content, kind):
            raise ConfigError(f"{source} is no {spelling} {kind}, but {what}.") from None
        raise


def _other_kind(spelling: str, content: Any, kind: str) -> str | None:
    """What `content` is instead, and how to read it."""
    for other in {"TrainerConfig", "ModelConfig"} - {kind}:
        with suppress(ConfigError):
            view = _parse(spelling, content, other, "")
            model = view.model_config if other == "TrainerConfig" else view
            if model.has("layers") or model.has("graph") or model.has("language_model"):
                return f"a {other}. Read it with nj.{other}, or give it to paddle_model"
    if spelling != "binary":
        return None
    if kinds.MERGED.match(content):
        return "a merged model. Give its path to load_model, or to TrainerConfig.from_file"
    if re.match(rb"\s*[#\[\w].*\n", content) and not spellings.looks_binary(content):
        return "text. Read it with from_text, from_toml or TrainerConfig.from_file"
    return kinds.other_file(content[:512])


def _parse(spelling: str, content: Any, kind: str, source: str) -> Any:
    if spelling == "binary":
        return view_of(*wire.decode(content, kind, source), data=content)
    if not isinstance(content, str):
        raise UsageError(f"{source} must be a str, not {type(content).__name__}.")
    read = spellings.from_toml if spelling == "toml" else spellings.from_text
    guess = re.search(f"^{re.escape(_GUESSED)}(.*)", content, re.MULTILINE)
    # A string that the caller read as plain UTF-8 may still have its byte-order mark.
    return view_of(
        *read(content.removeprefix("\ufeff"), kind, source), guess=guess[1].strip() if guess else ""
    )


def _restored(
    own: tuple[str, bytes], root: tuple[str, bytes], era: Era, data: bytes | None, guess: str
) -> Any:
    message, outer = (schema.message_class(kind).FromString(raw) for kind, raw in (own, root))
    return view_of(message, era, None if own == root else outer, data, guess)
