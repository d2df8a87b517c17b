"""Metadata as JSON text, for the formats that have room for text beside the arrays."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from nerv_jax.errors import FormatError, check_version

VERSION = 1
# JSON would turn the key 7 of a NERV info table into "7", so such a mapping is stored as pairs.
_PAIRS = "__pairs__"


def to_json(data: Mapping[str, Any]) -> str:
    """`data` and a version as ASCII text, or a refusal that names the value."""
    return json.dumps({"version": VERSION, **_plain(data)})


def from_json(text: str | bytes, where: object) -> dict[str, Any]:
    """What `to_json` was given. Damaged text is a `ValueError`."""
    try:
        data = json.loads(text, object_hook=lambda d: dict(d[_PAIRS]) if _PAIRS in d else d)
        version = data.pop("version")
    except (KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"its metadata cannot be read ({error!r})") from None
    check_version(where, version, VERSION)
    return data


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        if _PAIRS not in value and all(isinstance(key, str) for key in value):
            return {key: _plain(item) for key, item in value.items()}
        return {_PAIRS: [[_scalar(key), _plain(item)] for key, item in value.items()]}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else _scalar(value)


def _scalar(value: Any) -> Any:
    if isinstance(value, np.generic) and value.dtype.kind in "biuf":
        return value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    raise FormatError(
        f"metadata must be JSON data, and {value!r:.60} is a {type(value).__name__}. "
        "Use text, numbers, lists and dicts."
    )
