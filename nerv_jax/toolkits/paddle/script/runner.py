"""Running a Paddle config script. Nothing here is a sandbox: a script can do anything."""

import builtins
import logging
import re
import sys
import traceback
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Any

from nerv_jax.config.classes import TrainerConfig
from nerv_jax.config.view import view_of
from nerv_jax.errors import ConfigError, NervError, NervWarning, nearest
from nerv_jax.files.paths import PathLike
from nerv_jax.files.text import read_text
from nerv_jax.toolkits.paddle.script import (
    arithmetic,
    attributes,
    cells,
    costs,
    evaluators,
    generation,
    groups,
    layers,
    mixed,
    networks,
    pooling,
    python2,
    settings,
    sources,
)
from nerv_jax.toolkits.paddle.script.draft import CURRENT, Draft, LayerOutput

# What Paddle's engine passed to every script, on one machine without a GPU.
_ENGINE_ARGUMENTS = {"trainer_id": "0", "local": "1", "with_cost": "1", "cudnn_version": "0"}
_ENGINE_ARGUMENTS |= dict.fromkeys(("use_gpu", "parallel_nn", "use_mkldnn", "use_mkl_packed"), "0")
_SHARED_BY_HELPERS = {
    *("make_layer", "named", "size_of", "cell_size", "image_fields"),
    *("activation_name", "weight_settings", "bias_settings"),
}
_HELPER_MODULES = (
    *(attributes, settings, sources, layers, pooling, cells, mixed),
    *(costs, evaluators, generation, groups, networks),
)
_OF_IMAGES = re.compile(
    r"img_\w+|simple_img_conv_pool|small_vgg|vgg_16_network|conv_(operator|projection)"
    r"|(spp|maxout|bilinear_interp|block_expand|pad|crop|rotate|priorbox|multibox_loss"
    r"|detection_output|cross_channel_norm|roi_pool|switch_order|scale_sub_region)_layer"
    r"|Cudnn\w+Pooling"
)
HELPERS: dict[str, Any] = {
    name: value
    for module in _HELPER_MODULES
    for name, value in vars(module).items()
    if getattr(value, "__module__", None) == module.__name__
    and not name.startswith("_")
    and name not in _SHARED_BY_HELPERS
}
HELPERS |= attributes.ACTIVATIONS | {
    "LayerOutput": LayerOutput,
    "layer_math": arithmetic.LAYER_MATH,
}
HELPERS["logger"] = logging.getLogger("paddle")


def run_script(source: str, path: PathLike, config_args: str | Mapping[str, Any]) -> TrainerConfig:
    """The TrainerConfig that the script `source`, read from `path`, describes."""
    draft = Draft(_ENGINE_ARGUMENTS | _parsed(config_args), arithmetic)
    run = _Run(Path(path).expanduser())
    token, search_path = CURRENT.set(draft), list(sys.path)
    try:
        with redirect_stdout(sys.stderr):  # stdout is for results
            run.execute(source, run.path, run.namespace)
    except (Exception, SystemExit) as error:
        raise ConfigError(run.describe(error)) from error
    finally:
        CURRENT.reset(token)
        sys.path[:] = search_path
    return view_of(draft.finish(str(path)), guess=draft.guess)


def _parsed(config_args: str | Mapping[str, Any]) -> dict[str, str]:
    if isinstance(config_args, Mapping):
        return {name: str(value) for name, value in config_args.items()}
    pairs = [pair.partition("=") for pair in config_args.split(",") if pair.strip()]
    for name, equals, _ in pairs:
        if not equals:
            raise ConfigError(f"config_args: {name!r} has no '='. Write them as k=v,k=v.")
    return {name.strip(): value for name, _, value in pairs}


class _Run:
    """One script's names and imports, kept apart from `sys.modules`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._search_path = set(sys.path)
        self._files: set[str] = set()
        self._modules: dict[str, Any] = dict(python2.MODULES)
        self._helpers = HELPERS | {"Import": self._include}
        self._builtins = python2.BUILTINS | {"__import__": self._import}
        self.namespace = self._helpers | {"__name__": "__config__"}

    def execute(self, source: str, path: Path, namespace: dict[str, Any]) -> None:
        self._files.add(str(path))
        namespace["__builtins__"] = self._builtins
        namespace.setdefault("__file__", str(path))
        exec(python2.compiled(source, str(path)), namespace)

    def _include(self, file: str) -> None:
        """Run another script as part of this one."""
        path = self.path.parent / file
        if not Path(file).is_absolute():
            CURRENT.get().trainer["config_files"].append(str(path))
        self.execute(read_text(path), path, self.namespace)

    def _import(
        self,
        name: str,
        globals: Any = None,
        locals: Any = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> Any:
        if name.partition(".")[0] == "paddle":
            return self._paddle(name)
        if name not in self._modules:
            # What the script adds to sys.path holds more of its own Python 2 modules.
            added = ["", *(entry for entry in sys.path if entry not in self._search_path)]
            folders = (start / entry for entry in added for start in (self.path.parent, Path()))
            siblings = (folder / f"{name}.py" for folder in folders)
            sibling = next((file for file in siblings if file.is_file()), None)
            if sibling is None:
                return builtins.__import__(name, globals, locals, fromlist or (), level)
            module = self._modules[name] = ModuleType(name)
            self.execute(read_text(sibling), sibling, vars(module))
        return self._modules[name]

    def _paddle(self, name: str) -> ModuleType:
        """Every module of Paddle's config API is the one set of helpers."""
        parts = {"paddle", "trainer_config_helpers", "trainer", "config_parser", "layers"}
        parts |= {"networks", "activations", "attrs", "poolings", "optimizers", "evaluators"}
        parts |= {"data_sources"}
        if not (parts | {"layer_math"}).issuperset(name.split(".")):
            raise ImportError(f"{name} is not part of the config helpers")
        module = ModuleType("paddle")
        vars(module).update(self._helpers, __all__=list(self._helpers))
        vars(module).update(dict.fromkeys(parts, module))
        vars(module).update(vars(arithmetic.LAYER_MATH))
        return module

    def describe(self, error: BaseException) -> str:
        """The script's file and line at which `error` arose, its cause and a repair."""
        if isinstance(error, SyntaxError) and error.filename in self._files:
            return (
                f"{error.filename}, line {error.lineno}: {error.msg.rstrip('.')}. "
                "Change the line to syntax that Python 3 takes."
            )
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename in self._files]
        place = f"{frames[-1].filename}, line {frames[-1].lineno}" if frames else self.path
        if isinstance(error, NervError | NervWarning):
            return f"{place}: {error}"
        if isinstance(error, NameError) and _OF_IMAGES.fullmatch(error.name or ""):
            return (
                f"{place}: {error.name!r} is not defined here, as image layers are not supported. "
                "The model's parameters still load, with load_params."
            )
        if isinstance(error, NameError) and error.name:
            return (
                f"{place}: {error.name!r} is not defined, and is not among the helpers that "
                f"docs/paddle.md lists.{nearest(error.name, self._helpers)}"
            )
        return f"{place}: {type(error).__name__}: {error}"
