"""One id for a Keras weight, whichever layout stored it: `layer/kernel`, `layer/forward/bias`.

Keras 3 files a weight by class and number (`layers/lstm_1/cell/vars/0`), and earlier versions by
name (`encoder/encoder/lstm_cell/kernel:0`). The config, where there is one, adds the settings.
"""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from nerv_jax.formats.keras.settings import children, name_of, settings_of
from nerv_jax.formats.keras.wiring import flow_of, unwired_flow

Shapes = Mapping[str, tuple[int, ...]]

_CONTAINERS = ("layers", "_layers", "_layer_checkpoint_dependencies")
_CELL = ("kernel", "recurrent_kernel", "bias")
_SLOTS = {
    "dense": ("kernel", "bias"),
    "embedding": ("embeddings",),
    "layernormalization": ("gamma", "beta"),
    "batchnormalization": ("gamma", "beta", "moving_mean", "moving_variance"),
    "conv1d": ("kernel", "bias"),
    "depthwiseconv1d": ("depthwise_kernel", "bias"),
}


class _Weight(NamedTuple):
    stored: str
    names: list[str]  # of its layers, from the outermost
    slot: str
    layer: dict[str, Any]  # its layer's class_name and config, if known
    position: int
    layer_name: str = ""  # where `names` has an attribute of a subclassed model in its place


def named_weights(
    root: Any, shapes: Shapes, labels: Mapping[str, str], model: Any
) -> dict[str, tuple[str, dict[str, Any]]]:
    """By id, where each array is stored and its metadata. What is no weight keeps its path.

    `labels` are the layers' names that Keras 3 notes, by group. The first id carries the flow.
    """
    model = model if isinstance(model, dict) else {}
    group = root.get("model_weights", root)
    is_old = "layer_names" in group.attrs or "layer_names0" in group.attrs
    weights = list(_by_name(group, shapes, model) if is_old else _by_number(labels, shapes, model))
    version = _text(group.attrs.get("keras_version", root.attrs.get("keras_version", "")))
    uses = Counter((*weight.names, weight.slot) for weight in weights)
    found: dict[str, tuple[str, dict[str, Any]]] = {path: (path, {}) for path in shapes}
    for weight in weights:
        id = "/".join(steps := (*weight.names, weight.slot))
        if uses[steps] == 1 and id not in shapes:
            del found[weight.stored]
            found[id] = weight.stored, {"keras": _notes(weight, model, version)}
    noted = [id for id, (_, notes) in found.items() if notes]
    flow = flow_of(model) if model else unwired_flow(_weightless_classes(labels, shapes))
    if noted and flow.steps:
        steps_as_json = [[x.does, x.name, list(x.inputs), x.reverse] for x in flow.steps]
        found[min(noted)][1]["keras"]["flow"] = {"steps": steps_as_json, "outputs": flow.outputs}
    return found


def _weightless_classes(labels: Mapping[str, str], shapes: Shapes) -> dict[str, str]:
    """By name, the class that the path of a layer without weights or inner layers shows."""
    parents = {path.rsplit("/", up)[0] for path in (*labels, *shapes) for up in (1, 2)}
    return {
        label: re.sub(r"_[0-9]+$|_", "", found[1])
        for group, label in labels.items()
        if group not in parents and (found := re.search(r"(?:^|/)layers/([^/]+)$", group))
    }


def _notes(weight: _Weight, model: dict[str, Any], version: str) -> dict[str, Any]:
    notes = settings_of(weight.layer, weight.names)
    if not notes:
        notes = {
            key: own for key, own in (("version", version), ("name", weight.layer_name)) if own
        }
    names = [name for name in weight.names if name not in ("forward", "backward")]
    is_chain = model.get("class_name") == "Sequential"
    family = "" if is_chain else re.sub(r"_?[0-9]+", "", "/".join(names))
    return notes | {"family": family, "position": weight.position}


def _by_number(
    labels: Mapping[str, str], shapes: Shapes, model: dict[str, Any]
) -> Iterator[_Weight]:
    groups = defaultdict[str, list[str]](list)
    for path in sorted(shapes, key=_natural):
        if found := re.fullmatch(r"(?!optimizer)(.*)/vars/[0-9]+", path):
            groups[found[1]].append(path)
    placed = {group: _place(labels, group, model) for group in groups}
    for position, group in enumerate(sorted(groups, key=lambda own: placed[own][3])):
        names, kind, layer, _ = placed[group]
        slots = _slots(kind, [shapes[path] for path in groups[group]], layer.get("config", {}))
        for path, slot in zip(groups[group], slots, strict=False):
            yield _Weight(path, names, slot, layer, position, _outer_label(labels, group))


def _outer_label(labels: Mapping[str, str], group: str) -> str:
    wrapped = r"([/\\](cell|layer|(for|back)ward_layer|cells[/\\][^/\\]+))+$"
    return labels.get(re.sub(wrapped, "", group), "")


def _place(
    labels: Mapping[str, str], group: str, layer: dict[str, Any]
) -> tuple[list[str], str, dict[str, Any], list[int]]:
    """A group's layer names, the class that its path shows, its config and its order."""
    names, order, kind, steps = [], [], "", re.split(r"[/\\]", group)
    for depth, step in enumerate(steps):
        noted = labels.get("/".join(steps[: depth + 1]), step)
        is_stacked = kind == "cell" and steps[depth - 1] == "cells"
        if is_stacked or (depth and steps[depth - 1] in _CONTAINERS):
            kind = re.sub(r"_[0-9]+$|_", "", step)
            number = int(found[1]) if (found := re.search(r"_([0-9]+)$", step)) else 0
            alike = [
                (place, child)
                for place, child in enumerate(children(layer))
                if child.get("class_name", "").lower().replace("_", "") == kind
            ]
            place, child = alike[number] if number < len(alike) else (number, {})
            names.append(name_of(child, noted))
            order.append(place)
            kind, layer = ("cell", layer) if is_stacked else (kind, child)
        elif step in ("forward_layer", "backward_layer"):
            names.append(step.removesuffix("_layer"))
        elif step == "cell":
            kind = step
        elif step == "layer" and kind == "timedistributed":
            layer = layer.get("config", {}).get("layer", {})
            kind = layer.get("class_name", "").lower()
        elif step not in _CONTAINERS and (kind, step) != ("cell", "cells"):
            names.append(step)  # an attribute of a subclassed model
            kind = re.sub(r"_[0-9]+$|_", "", noted)  # a layer is named for its class by default
            kind, layer = kind if kind in (*_SLOTS, "timedistributed") else "", {}
    return names, kind, layer, order


def _slots(kind: str, shapes: list[tuple[int, ...]], config: dict[str, Any]) -> tuple[str, ...]:
    ranks = list(map(len, shapes))
    if kind == "cell":
        return _CELL if ranks[:2] == [2, 2] and len(ranks) <= 3 else ()
    if not kind:  # a lone matrix may be an embedding or a kernel, and a pair of vectors any norm
        return _SLOTS["dense"] if ranks == [2, 1] else ()
    slots = _SLOTS.get(kind, ())
    if kind == "layernormalization" and len(ranks) == 1 and not config.get("scale"):
        return ()
    if kind == "batchnormalization":
        has = [config.get(name, len(ranks) == 4) for name in ("scale", "center")]
        slots = (*itertools.compress(slots, has), *slots[2:])
        return slots if len(ranks) == len(slots) else ()
    return slots if len(ranks) <= len(slots) else ()


def _by_name(group: Any, shapes: Shapes, model: dict[str, Any]) -> Iterator[_Weight]:
    prefix = f"{group.name}/".lstrip("/")
    tops = {top: number for number, top in enumerate(_listed(group, "layer_names"))}
    listed = (
        f"{top}/{x}" for top in tops if top in group for x in _listed(group[top], "weight_names")
    )
    places = {prefix + path: number for number, path in enumerate(listed)}
    paths = {
        path: path.removeprefix(prefix).split("/") for path in shapes if path.startswith(prefix)
    }
    paths = {path: steps for path, steps in paths.items() if steps[0] in tops and steps[1:]}
    ordered = sorted(paths, key=lambda path: (tops[paths[path][0]], places.get(path, 0)))
    for position, path in enumerate(ordered):
        top, *inner, slot = paths[path]
        inner = inner[len(inner) - inner[::-1].index(top) :] if top in inner else inner
        names, layer, is_stacked = [top], _child(model, top), False
        for step in inner:
            own = _child(layer, step)
            if step.startswith("stacked_rnn_cells"):
                is_stacked = True
            elif way := re.match(r"(forward|backward)_", step):
                names.append(way[1])
            elif is_stacked or own.get("class_name", "").endswith("Cell"):
                names.append(step)
            elif own:
                names, layer = [*names, step], own
            elif not re.search(r"_cell(_[0-9]+)?$", step) and not _is_wrapper(layer):
                names.append(step)
        yield _Weight(path, names, re.sub(r":[0-9]+$", "", slot), layer, position)


def _is_wrapper(layer: dict[str, Any]) -> bool:
    return any(key in layer.get("config", {}) for key in ("layer", "cell"))


def _listed(group: Any, key: str) -> list[str]:
    """A list of names, which Keras spreads over numbered attributes if it is long."""
    parts = sorted((own for own in group.attrs if own.startswith(key)), key=_natural)
    return [_text(name) for own in parts for name in group.attrs[own]]


def _text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def _child(layer: dict[str, Any], name: str) -> dict[str, Any]:
    return next((own for own in children(layer) if name_of(own) == name), {})


def _natural(text: str) -> list[Any]:
    return [int(x) if k % 2 else x for k, x in enumerate(re.split(r"([0-9]{1,9})", text))]
