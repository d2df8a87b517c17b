"""Layers as JSON: a registered name and the dataclass's arguments."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from nerv_jax import late_names
from nerv_jax.errors import FormatError, NervError, UsageError, nearest

_Class = TypeVar("_Class", bound=type)
_CLASSES: dict[str, Any] = {}
_NAMES: dict[type, str] = {}


def register(name: str) -> Callable[[_Class], _Class]:
    """Class decorator that lets a layer be saved and loaded under `name`.

    Its fields must be numbers, strings, booleans, None, layers, networks or tuples of these.
    """

    def record(cls: _Class) -> _Class:
        earlier = _CLASSES.get(name, cls)
        # The same class again is a notebook cell that was run twice.
        if (earlier.__module__, earlier.__qualname__) != (cls.__module__, cls.__qualname__):
            raise UsageError(f"The layer name {name!r} belongs to {earlier}. Choose another.")
        _CLASSES[name], _NAMES[cls] = cls, name
        return cls

    return record


def to_json(value: Any, where: str) -> Any:
    """A layer, or one of its arguments, as JSON data. `where` is the layer's name."""
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, tuple | list):
        return [to_json(item, where) for item in value]
    if type(value) not in _NAMES:
        raise FormatError(
            f"Cannot save layer {where!r}: {type(value).__name__} is not a registered layer or "
            "plain data. Write it as a class with @nj.layers.register, or save the parameters "
            "alone with save_params."
        )
    if not dataclasses.is_dataclass(value):
        return {"type": _NAMES[type(value)], **value.to_dict()}
    arguments = {
        item.name: to_json(getattr(value, item.name), where)
        for item in dataclasses.fields(value)
        if item.init and item.name not in ("ids", "init_scale") and not item.metadata.get("unsaved")
        # An argument that came after a release is left out at its default, so files stay alike.
        if not (item.metadata.get("later") and getattr(value, item.name) == item.default)
    }
    common = {"ids": dict(vars(value)["ids"]) or None, "init_scale": vars(value)["init_scale"]}
    common = {name: setting for name, setting in common.items() if setting is not None}
    return {"type": _NAMES[type(value)], **arguments, **common}


def from_json(data: Any, where: str) -> Any:
    """The inverse of `to_json`. It builds registered classes only."""
    if isinstance(data, list):
        return tuple(from_json(item, where) for item in data)
    if not isinstance(data, Mapping):
        return data
    arguments = dict(data)
    cls = _find(str(arguments.pop("type", None)), where)
    if not dataclasses.is_dataclass(cls):
        return cls.from_dict(arguments)
    known = [item.name for item in dataclasses.fields(cls)]
    for key in arguments.keys() - set(known):
        raise FormatError(f"Layer {where!r} has no argument {key!r}.{nearest(key, known)}")
    try:
        return _CLASSES[data["type"]](
            **{k: v if k == "ids" else from_json(v, where) for k, v in arguments.items()}
        )
    except (TypeError, ValueError, NervError) as error:
        raise FormatError(f"Cannot build layer {where!r}: {error}") from error


def _find(name: str, where: str) -> Any:
    for module in late_names.LAYER_MODULES:
        if name not in _CLASSES:
            late_names.load(module)
    if name not in _CLASSES:
        raise FormatError(
            f"Layer {where!r} has the unknown type {name!r}.{nearest(name, _CLASSES)} "
            "If it is your own, import the module that registers it first."
        )
    return _CLASSES[name]
