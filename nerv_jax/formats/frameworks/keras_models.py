"""The flow of a Keras source, and what a live subclassed model tells that its file does not."""

import sys
from collections.abc import Iterator
from typing import Any

from nerv_jax.formats.flow import Flow, Step
from nerv_jax.formats.frameworks.layouts import Settings
from nerv_jax.formats.keras import wiring
from nerv_jax.formats.keras.settings import Config, children, settings_of


def noted_flow(settings: Settings) -> Flow:
    """The flow that the reader noted, or else the activations of the dense layers."""
    for own in settings.values():
        if noted := own.get("flow"):
            steps = [Step(does, name, tuple(x), way) for does, name, x, way in noted["steps"]]
            return Flow(steps, list(noted["outputs"]))
    flow = Flow()
    for id, own in settings.items():
        if own.get("class") == "Dense" and id.endswith("/kernel"):
            layer = {"class_name": "Dense", "config": {"activation": own.get("activation")}}
            wiring.add_unwired(flow, layer, id.removesuffix("/kernel"))
    return flow


def completed(model: Any, settings: Settings, flow: Flow) -> tuple[Settings, Flow]:
    """With the layers of each subclassed model inside `model`, which its config leaves out."""
    unlisted = {layer.name: layer for layer in _unlisted(model)}
    configs = {name: _config(layer) for name, layer in unlisted.items()}
    paths = {name: name for name, layer in unlisted.items() if not layer.weights}
    result = dict(settings)
    for id, own in settings.items():
        if layer := configs.get(own.get("name", "")):
            *names, _ = id.split("/")
            result[id] = {**own, **settings_of(layer, names)}
            depth = (layer["class_name"] == "Bidirectional") + bool(children(layer))
            paths[own["name"]] = "/".join(names[: len(names) - depth])
    for name, path in paths.items():
        wiring.add_unwired(flow, configs[name], path)
    return result, flow


def _unlisted(layer: Any, *, is_listed: bool = True) -> Iterator[Any]:
    keras = sys.modules["keras"]
    if isinstance(layer, keras.Model):
        inner = layer.layers
    else:
        held = [] if _is_stock(layer) else vars(layer).items()
        public = (x if isinstance(x, list) else [x] for name, x in held if name[:1] != "_")
        inner = [x for own in public for x in own if isinstance(x, keras.Layer)]
    if not inner and not is_listed:
        yield layer
    for own in inner:
        yield from _unlisted(own, is_listed=is_listed and _is_stock(layer))


def _is_stock(layer: Any) -> bool:
    return type(layer).__module__.startswith("keras.")


def _config(layer: Any) -> Config:
    if _is_stock(layer):
        return sys.modules["keras"].layers.serialize(layer)
    return {"class_name": type(layer).__name__, "module": type(layer).__module__, "config": {}}
