"""A config and parameters that were kept apart, as one model."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from nerv_jax.config import spellings
from nerv_jax.config.conversion import parse_any
from nerv_jax.files.paths import PathLike, existing, os_errors
from nerv_jax.formats import registry
from nerv_jax.formats.arrays import Arrays
from nerv_jax.toolkits.paddle import years
from nerv_jax.toolkits.paddle.formats import directory, models

if TYPE_CHECKING:
    from nerv_jax.model import Model


def paddle_model(config: models.Config | PathLike, params: Mapping[str, Any] | PathLike) -> "Model":
    """A Paddle model from its config and its parameters. `save_model` can write it back.

    Args:
        config: a `TrainerConfig`, a `ModelConfig`, or a file of either that is not a script.
        params: a `ParamRepo`, a pass directory, a v2 tar or any other file of parameters. They are
            given the shapes of the config, and those that it does not name are passed over.
    """
    from nerv_jax.params.repo import ParamRepo

    if not isinstance(config, models.Config):
        config = parse_any(*spellings.read_source(config), str(config), models.KINDS)
    assert isinstance(config, models.Config)
    if config._guess:
        years.refuse_guess(config._guess, params, models.model_config(config).build().param_shapes)
        config = type(config).from_proto_string(config.to_proto_string())  # weights made for it
    if isinstance(params, Mapping):
        return models.assemble(config, Arrays.of(ParamRepo(params)), "The repo")
    path, names = existing(params), models.model_config(config).parameters
    with os_errors(path, "read"):
        if path.is_dir() and not {file.name for file in path.iterdir()}.isdisjoint(names):
            return models.assemble(config, directory.arrays_in(path, config), path)
    with registry.open_arrays(path) as arrays:
        return models.assemble(config, arrays, path)
