"""The four public config classes."""

from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Self

from nerv_jax.config import overrides, spellings
from nerv_jax.config.view import ConfigView, parse, view_of
from nerv_jax.errors import ConfigError, MissingKeyError, nearest
from nerv_jax.files.paths import PathLike
from nerv_jax.late_names import function_for

if TYPE_CHECKING:
    import optax

    from nerv_jax.graph.network import Network
    from nerv_jax.params.repo import ParamRepo


class ParameterConfig(ConfigView):
    """One parameter of a Paddle model: its size, initial values and own training settings."""

    __slots__ = ()

    @classmethod
    def of(cls, params: "ParamRepo", id: str) -> Self:
        """The config of one parameter of a loaded Paddle model, as in `of(model.params, id)`."""
        if (fields := params.metadata[id].get("paddle")) is None:
            raise MissingKeyError(
                f"The parameter {id!r} came without a Paddle config. Load it with paddle_model."
            )
        return cls(**fields)


class _ParametersByName(dict[str, ParameterConfig]):
    def __missing__(self, name: str) -> ParameterConfig:
        raise MissingKeyError(f"The model has no parameter {name!r}.{nearest(name, self)}")


class ModelConfig(ConfigView):
    """A network: a `language_model`, a `graph` of our layers, or Paddle's `layers`."""

    __slots__ = ()

    @property
    def parameters(self) -> Mapping[str, ParameterConfig]:
        """The configs of a Paddle model's parameters by name, in the order of the file."""
        return MappingProxyType(_ParametersByName({p.name: p for p in self._get("parameters")}))

    def replace(self, **changes: Any) -> Self:
        """A copy with other values. `parameters` takes a list, or a mapping by name."""
        if isinstance(changes.get("parameters"), Mapping):
            changes["parameters"] = list(changes["parameters"].values())
        return super().replace(**changes)

    def build(self, vocab_size: int | None = None) -> "Network":
        """The `Network`. `vocab_size` takes the place of a `language_model`'s own."""
        given = [name for name in ("language_model", "graph", "layers") if self.has(name)]
        if len(given) != 1:
            raise ConfigError(
                "model_config needs exactly one of language_model, graph and layers; "
                f"it has {' and '.join(given) or 'none'}."
            )
        if self.has("layers"):
            return function_for("model_config.layers")(self)
        from nerv_jax.config import recipe

        if self.has("graph"):
            return recipe.build_graph(self.graph)
        return recipe.build_language_model(self.language_model, vocab_size)


class OptimizationConfig(ConfigView):
    """How to train: one of our optimisers if `method` is set, and otherwise Paddle's."""

    __slots__ = ()

    def build(
        self, parameters: Mapping[str, ParameterConfig] | None = None
    ) -> "optax.GradientTransformationExtraArgs":
        """The Optax transformation.

        Paddle's optimisers read each parameter's own settings from `parameters`, by default
        those of the `TrainerConfig` that this view came from.
        """
        if self.method:
            from nerv_jax.config.recipe import build_optimizer

            return build_optimizer(self)
        root = view_of(self._root)
        if parameters is None:
            parameters = root.model_config.parameters if isinstance(root, TrainerConfig) else {}
        return function_for("opt_config without a method")(self, parameters)


class TrainerConfig(ConfigView):
    """The recipe: `model_config`, `optimization_config`, and the data and run settings.

    >>> config = TrainerConfig.from_toml("opt_config.learning_rate = 1.0")
    >>> config.override(["hidden=300"]).model_config.language_model.hidden
    300
    """

    __slots__ = ()

    @classmethod
    def from_file(
        cls,
        path: PathLike,
        allow_script: bool = False,
        config_args: str | Mapping[str, Any] | None = "",
    ) -> Self:
        """Read TOML, protobuf text, binary protobuf or, if allowed, a Paddle config script.

        A script is a Python program and can do anything, so it runs only with
        `allow_script=True`. `config_args` are its arguments: `"k=v,k=v"` or a mapping.
        """
        spelling, content = spellings.read_source(path)
        if spelling == "script" and allow_script is True:
            return function_for("a config script")(content, path, config_args or "")
        if config_args and spelling != "script":
            raise ConfigError(f"{path} is no script, so it takes no config_args. Leave them out.")
        return parse(spelling, content, cls._kind, str(path))

    @property
    def model_config(self) -> ModelConfig:
        """The model, as a view that shares this config's data."""
        return self._get("model_config")

    @property
    def optimization_config(self) -> OptimizationConfig:
        """The field `opt_config`, as a view that shares this config's data."""
        return self._get("opt_config")

    def has(self, name: str) -> bool:
        """Whether the field was set, even if to its default; for a list, whether it has items."""
        return super().has(_field_name(name))

    def replace(self, **changes: Any) -> Self:
        """A copy with other values. A message field takes a view or a dict; None unsets."""
        return super().replace(**{_field_name(name): value for name, value in changes.items()})

    def override(self, settings: Iterable[str]) -> Self:
        """A copy with each `KEY=VALUE` applied. A key may be the unambiguous end of its path."""
        listed = [settings] if isinstance(settings, str) else settings
        return self._with(overrides.overridden(self._message, listed))


def _field_name(name: str) -> str:
    return "opt_config" if name == "optimization_config" else name
