"""Every refusal of the library. A message names the place, the cause and the repair."""

import difflib
import math
from collections.abc import Iterable
from typing import Any


class NervError(Exception):
    """Base of every refusal. The command line prints it as one message and exits with 2."""


class NervWarning(UserWarning):
    """Something was skipped, ignored or narrowed, and the work went on."""


class UsageError(NervError, ValueError):
    """An argument that cannot be used."""


class ParamError(NervError, ValueError):
    """A parameter is duplicated, misplaced, misshapen or no array."""


class MissingKeyError(NervError, KeyError):
    """An id, layer or word that is not there."""

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would quote the whole message


class WiringError(NervError, ValueError):
    """Layers and connections that do not form a network."""


class DataError(NervError, ValueError):
    """Inputs, targets or flags that do not fit each other or the network."""


class ConfigError(NervError, ValueError):
    """A configuration that cannot be read or built."""


class FormatError(NervError, ValueError):
    """A file that is damaged or of an unsupported kind, or a value its format cannot hold."""


class FileError(NervError, OSError):
    """A file that cannot be opened or written."""


class MissingFileError(FileError, FileNotFoundError):
    """A path that does not exist."""


class TargetExistsError(FileError, FileExistsError):
    """A write that would replace something without having been asked to."""


class DivergedError(NervError, FloatingPointError):
    """The training loss stopped being finite."""


def nearest(name: object, known: Iterable[str]) -> str:
    """A sentence that offers the closest of `known`, or lists them; empty if there are none."""
    names = list(known)
    if close := difflib.get_close_matches(str(name), names, n=1, cutoff=0.5):
        return f" Did you mean {close[0]!r}?"
    return f" Choose from {listing(names)}." if names else ""


def listing(names: Iterable[object], limit: int = 8) -> str:
    """Quoted names for a message, cut short after `limit`."""
    quoted = [repr(name) for name in names]
    rest = f" and {len(quoted) - limit} more" if len(quoted) > limit else ""
    return ", ".join(quoted[:limit]) + rest


def check_choice(what: str, value: object, choices: Iterable[str]) -> None:
    """Refuse a `value` that is not one of `choices`."""
    names = list(choices)
    if value not in names:
        raise UsageError(f"Unknown {what} {value!r}.{nearest(value, names)}")


def check_kind(what: str, value: object, kind: Any, wanted: str) -> None:
    """Refuse a `value` that is no instance of `kind`; `wanted` says what to give."""
    if not isinstance(value, kind):
        raise UsageError(f"{what} must be {wanted}, not {type(value).__name__}.")


def check_count(what: str, value: object, least: int = 1) -> None:
    """Refuse a `value` that is not a whole number of at least `least`."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < least:
        raise UsageError(f"{what} must be a whole number of at least {least}, not {value!r}.")


def check_amount(what: str, value: Any, *, may_be_zero: bool = True) -> None:
    """Refuse a `value` that is not a finite number of at least 0, or above 0."""
    try:
        fits = bool(0 <= value < math.inf and (value or may_be_zero))
    except (TypeError, ValueError):
        fits = False
    if not fits:
        wanted = "of at least 0" if may_be_zero else "above 0"
        raise UsageError(f"{what} must be a finite number {wanted}, not {value!r}.")


def check_version(
    where: object,
    version: object,
    newest: int,
    error: type[NervError] = FormatError,
    says: str = "has format version",
) -> None:
    """Refuse what a later release stored. Every version up to `newest` passes."""
    found = f"{where} {says} {version!r}"
    if not isinstance(version, int | float) or not version >= 0:
        raise error(f"{found}, which is no version number. Correct it, or copy the file again.")
    if version > newest:
        raise error(f"{found}, and this release reads up to {newest}. Upgrade nerv-jax.")
