"""Defaults that changed between 2016 and 2018. Neither a script nor its weights tell their year."""

from collections.abc import Mapping, Sequence

import numpy as np

from nerv_jax.errors import ConfigError, NervWarning

ARGUMENT = "paddle_year"
YEARS = ("2016", "2018")


class GuessedDefault(NervWarning):
    """A script of no given year got a default of 2018."""


def refuse_guess(guess: str, params: object, shapes: Mapping[str, Sequence[int]]) -> None:
    """Refuse to pair a `guess` with a file, or with weights that Paddle may have trained."""
    if isinstance(params, Mapping):
        # Those of a pass directory are flat, and those of other files have their configs.
        notes = getattr(params, "metadata", {})
        given = [id for id in shapes if id in params]
        if not any(
            "paddle" in notes.get(id, {}) or np.ndim(params[id]) < len(shapes[id]) for id in given
        ):
            return
    raise ConfigError(f"The config may not fit these weights. {guess}")
