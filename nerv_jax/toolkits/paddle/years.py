"""Defaults that changed between 2016 and 2018. Neither a script nor its weights tell their year."""

from collections.abc import Mapping
from typing import Any

from nerv_jax.errors import ConfigError, NervWarning

ARGUMENT = "paddle_year"
YEARS = ("2016", "2018")

# A config has Paddle's bytes, with no room for a note, so the note is kept by its identity.
_GUESSES: dict[int, tuple[Any, str]] = {}


class GuessedDefault(NervWarning):
    """A script of no given year got a default of 2018."""


def record_guess(message: Any, guess: str) -> None:
    """Note that the config `message` rests on `guess`, which also says how to settle it."""
    _GUESSES[id(message)] = message, guess


def refuse_guess(config: Any, params: object) -> None:
    """Refuse to pair a config that rests on a guess with weights that Paddle may have trained."""
    if isinstance(params, Mapping):
        # Those of a pass directory are flat, and those of other files have their configs.
        notes = getattr(params, "metadata", {}).values()
        are_flat = all(getattr(value, "ndim", 1) == 1 for value in params.values())
        if not are_flat and not any("paddle" in own for own in notes):
            return
    if id(config._root) in _GUESSES:
        raise ConfigError(f"The config may not fit these weights. {_GUESSES[id(config._root)][1]}")
