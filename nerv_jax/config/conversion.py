"""A config file of any message, in another spelling."""

import re
from collections.abc import Mapping
from typing import Any

from nerv_jax.config import schema, spellings
from nerv_jax.config.classes import TrainerConfig
from nerv_jax.config.view import ConfigView, parse
from nerv_jax.errors import ConfigError, check_choice
from nerv_jax.files.paths import PathLike

# The messages that Paddle kept in files of their own.
_KINDS = ("TrainerConfig", "ModelConfig", "OptimizationConfig", "ParameterConfig", "DataConfig")


def convert_config(
    path: PathLike,
    to: str,
    *,
    message: str | None = None,
    era: Any = None,
    drop_unknown: bool = False,
    allow_script: bool = False,
    config_args: str | Mapping[str, Any] = "",
) -> bytes:
    """The config in `path`, spelt as "toml", "text" or "binary".

    `message` names what the file holds; by default its content decides. `era` is for binary.
    """
    check_choice("spelling", to, ("toml", "text", "binary"))
    if era is not None and to != "binary":
        raise ConfigError("Only binary is written for an era. Leave it out, or ask for binary.")
    config = read_config(path, message, allow_script, config_args)
    if drop_unknown:
        config = config.without_unknown_fields()
    if to == "binary":
        return config.to_proto_string(era)
    return (config.to_toml() if to == "toml" else config.to_text()).encode()


def read_config(
    path: PathLike,
    message: str | None = None,
    allow_script: bool = False,
    config_args: str | Mapping[str, Any] = "",
) -> ConfigView:
    """A view of the file's `message`, or of whichever message it holds."""
    spelling, content = spellings.read_source(path)
    if spelling == "script" or config_args:
        return TrainerConfig.from_file(path, allow_script, config_args)
    if message is not None:
        check_choice("message", message, _KINDS)
        return parse(spelling, content, message, str(path))
    return parse_any(spelling, content, str(path))


def parse_any(spelling: str, content: Any, source: str, kinds: tuple[str, ...] = _KINDS) -> Any:
    """`content` as the one of `kinds` that it fits best; no spelling names its message."""
    if spelling != "binary":
        keys = set(re.findall(r"^[ \t]*\[*(\w+)", content, re.MULTILINE))
        is_trainer = keys & {"model_config", "opt_config", "optimization_config", "data_config"}
        if is_trainer or not keys:
            return parse(spelling, content, kinds[0], source)
        kinds = tuple(sorted(kinds, key=lambda kind: -len(keys & _field_names(kind))))
    fits, errors = [], []
    for kind in kinds:
        try:
            view = parse(spelling, content, kind, source)
        except ConfigError as error:
            errors.append(error)
            continue
        # Any message can pass for a string in field 1, so that string has to look like one.
        label = getattr(view, "type", None) or getattr(view, "name", "")
        if spelling != "binary" or label.isprintable():
            fits.append(view)
    if not fits:
        raise errors[0]
    return min(fits, key=lambda view: view != view.without_unknown_fields())


def _field_names(kind: str) -> set[str]:
    return set(schema.message_class(kind).DESCRIPTOR.fields_by_name)
