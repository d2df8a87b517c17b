"""One id for a Keras weight, whichever layout stored it: `layer/kernel`, `layer/forward/bias`.

Keras 3 files a weight by class and number (`layers/lstm_1/cell/vars/0`), and earlier versions by
name (`encoder/encoder/lstm_cell/kernel:0`). The config, where there is one, adds the settings.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

Shapes = Mapping[str, tuple[int, ...]]

_CONTAINERS = ("layers", "_layers", "_layer_checkpoint_dependencies")
_SETTINGS = (
    "activation", "recurrent_activation", "epsilon", "go_backwards", "reset_after", "rms_scaling",
)  # fmt: skip
_CELL = ("kernel", "recurrent_kernel", "bias")
_SLOTS = {
    "dense": ("kernel", "bias"),
    "embedding": ("embeddings",),
    "layernormalization": ("gamma", "beta"),
}


class _Weight(NamedTuple):
    stored: str
    names: list[str]  # of its layers, from the outermost
    slot: str
    layer: dict[str, Any]  # its layer's class_name and config, if known
    position: int


def named_weights(root: Any, shapes: Shapes, model: Any) -> dict[str, tuple[str, dict[str, Any]]]:
    """By id, where each array is stored and its metadata. What is no weight keeps its path."""
    model = model if isinstance(model, dict) else {}
    group = root.get("model_weights", root)
    is_old = "layer_names" in group.attrs or "layer_names0" in group.attrs
    weights = list(_by_name(group, shapes, model) if is_old else _by_number(root, shapes, model))
    uses = Counter((*weight.names, weight.slot) for weight in weights)
    found: dict[str, tuple[str, dict[str, Any]]] = {path: (path, {}) for path in shapes}
    for weight in weights:
        id = "/".join(steps := (*weight.names, weight.slot))
        if uses[steps] == 1 and id not in shapes:
            del found[weight.stored]
            found[id] = weight.stored, {"keras": _notes(weight, model)}
    return found


def _notes(weight: _Weight, model: dict[str, Any]) -> dict[str, Any]:
    layer = weight.layer
    notes: dict[str, Any] = {}
    while layer:  # down through Bidirectional, TimeDistributed and RNN to the cell
        config = layer.get("config", {})
        notes |= {name: config[name] for name in _SETTINGS if name in config}
        notes["class"] = layer.get("class_name", "")
        own = config.get("backward_layer") if "backward" in weight.names else None
        layer = own or config.get("layer") or config.get("cell")
    names = [name for name in weight.names if name not in ("forward", "backward")]
    is_chain = model.get("class_name") == "Sequential" and len(names) == 1
    family = "" if is_chain else re.sub(r"_?[0-9]+", "", "/".join(names))
    return notes | {"family": family, "position": weight.position}


def _children(layer: dict[str, Any]) -> list[dict[str, Any]]:
    config = layer.get("config", {})
    return config if isinstance(config, list) else config.get("layers", [])


def _by_number(root: Any, shapes: Shapes, model: dict[str, Any]) -> Iterator[_Weight]:
    groups = defaultdict[str, list[str]](list)
    for path in sorted(shapes, key=_natural):
        if found := re.fullmatch(r"(?!optimizer)(.*)/vars/[0-9]+", path):
            groups[found[1]].append(path)
    placed = {group: _place(root, group, model) for group in groups}
    for position, group in enumerate(sorted(groups, key=lambda own: placed[own][3])):
        names, kind, layer, _ = placed[group]
        slots = _slots(kind, [shapes[path] for path in groups[group]], layer.get("config", {}))
        for path, slot in zip(groups[group], slots, strict=False):
            yield _Weight(path, names, slot, layer, position)


def _place(
    root: Any, group: str, layer: dict[str, Any]
) -> tuple[list[str], str, dict[str, Any], list[int]]:
    """A group's layer names, the class that its path shows, its config and its order."""
    names, order, kind, steps = [], [], "", re.split(r"[/\\]", group)
    for depth, step in enumerate(steps):
        own = root.get("/".join([*steps[: depth + 1], "vars"]))
        noted = step if own is None else str(own.attrs.get("name", step))
        if depth and steps[depth - 1] in _CONTAINERS:
            kind = re.sub(r"_[0-9]+$|_", "", step)
            number = int(found[1]) if (found := re.search(r"_([0-9]+)$", step)) else 0
            alike = [
                (place, child)
                for place, child in enumerate(_children(layer))
                if child.get("class_name", "").lower().replace("_", "") == kind
            ]
            place, layer = alike[number] if number < len(alike) else (number, {})
            names.append(str(layer.get("config", {}).get("name", noted)))
            order.append(place)
        elif step in ("forward_layer", "backward_layer"):
            names.append(step.removesuffix("_layer"))
        elif step == "cell":
            kind = step
        elif step == "layer" and kind == "timedistributed":
            layer = layer.get("config", {}).get("layer", {})
            kind = layer.get("class_name", "").lower()
        elif step not in _CONTAINERS:  # an attribute of a subclassed model
            names.append(step)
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
    return slots if len(ranks) <= len(slots) else ()


def _by_name(group: Any, shapes: Shapes, model: dict[str, Any]) -> Iterator[_Weight]:
    listed = sorted((key for key in group.attrs if key.startswith("layer_names")), key=_natural)
    order = [x.decode() if isinstance(x, bytes) else x for key in listed for x in group.attrs[key]]
    positions = {name: position for position, name in enumerate(order)}
    prefix = f"{group.name}/".lstrip("/")
    for path in shapes:
        top, *steps = path.removeprefix(prefix).split("/")
        if not path.startswith(prefix) or top not in positions or not steps:
            continue
        *inner, slot = steps
        inner = inner[len(inner) - inner[::-1].index(top) :] if top in inner else inner
        names, layer = [top], _child(model, top)
        for step in inner:
            if way := re.match(r"(forward|backward)_", step):
                names.append(way[1])
            elif own := _child(layer, step):
                names, layer = [*names, step], own
            elif not re.search(r"_cell(_[0-9]+)?$", step) and "layer" not in layer.get(
                "config", {}
            ):
                names.append(step)
        yield _Weight(path, names, re.sub(r":[0-9]+$", "", slot), layer, positions[top])


def _child(layer: dict[str, Any], name: str) -> dict[str, Any]:
    return next((x for x in _children(layer) if x.get("config", {}).get("name") == name), {})


def _natural(text: str) -> list[Any]:
    return [int(x) if k % 2 else x for k, x in enumerate(re.split(r"([0-9]{1,9})", text))]
