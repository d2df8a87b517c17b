"""What a live NNX module tells beyond its weights: its settings, and its `Sequential`s."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from nerv_jax.formats.flow import CELL, CODE, INPUT, WEIGHTS, Flow
from nerv_jax.layers.activations import ACTIVATIONS

_CELLS = ("LSTMCell", "OptimizedLSTMCell", "GRUCell", "SimpleCell")
_COVERED = (*_CELLS, "Linear", "Embed", "LayerNorm", "Conv", "BatchNorm")
_WIRED = ("Sequential", "RNN", "Bidirectional")
_PROBE = np.array([[[-20, -2, -0.5, 0], [0.25, 1, 3, 20]], [[7, -1, 2, 0.5], [-3, 1, 0, 4]]], "f")


def settings_of(model: Any, ids: Iterable[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """By id, the settings of a parameter's module; a cell's count for the layers inside it."""
    modules = _modules(model)
    for id in ids:
        steps = id.split("/")
        paths = ("/".join(steps[:count]) for count in range(len(steps)))
        owners = [modules[path] for path in paths if path in modules]
        yield id, _settings(next((own for own in owners if _class(own) in _CELLS), owners[-1]))


def flow_of(model: Any) -> Flow:
    """The whole of a `Sequential`; of any other module, the pieces whose wiring Flax defines."""
    flow = Flow()
    if _class(model) == "Sequential":
        flow.outputs = [_add(flow, model, "", flow.add(INPUT, ""))]
        return flow
    done: list[str] = []
    for path, module in sorted(_modules(model).items()):
        is_inside = any(not outer or path.startswith(f"{outer}/") for outer in done)
        if _class(module) in _WIRED and not is_inside:
            flow.add(CODE, "", _add(flow, module, path, flow.add(CODE, ""), may_turn=bool(path)))
            done.append(path)
    return flow


def _modules(model: Any) -> dict[str, Any]:
    nnx = sys.modules["flax.nnx"]
    nodes = nnx.iter_graph(model)
    return {"/".join(map(str, path)): own for path, own in nodes if isinstance(own, nnx.Module)}


def _class(module: Any) -> str:
    """The class of NNX that it computes as."""
    nnx = sys.modules["flax.nnx"]
    for name in (*_COVERED, *_WIRED, "Dropout"):
        stock = getattr(nnx, name)
        if isinstance(module, stock) and type(module).__call__ is stock.__call__:
            return name
    return ""


def _settings(module: Any) -> dict[str, Any]:
    kind = _class(module)
    own: dict[str, Any] = {"class": kind or type(module).__name__}
    unknown = [] if kind else [f"the class {type(module).__name__}"]
    if kind in _CELLS:
        own["activation"] = _function(module.activation_fn)
        if kind != "SimpleCell":
            own["recurrent_activation"] = _function(module.gate_fn)
        elif module.residual:
            unknown.append("residual=True")
    elif kind == "LayerNorm":
        own["epsilon"] = module.epsilon
        axes = {name: getattr(module, name) for name in ("reduction_axes", "feature_axes")}
        unknown += [f"{name}={x}" for name, x in axes.items() if x not in (-1, (-1,), [-1])]
    elif kind == "BatchNorm":
        own["epsilon"] = module.epsilon
        unknown += [f"axis={module.axis}"] * (module.axis != -1)
    elif kind == "Conv":
        sizes = {"stride": module.strides, "dilation": module.kernel_dilation}
        own |= {name: int(np.max(size or 1)) for name, size in sizes.items()}
        own |= {"groups": module.feature_group_count, "padding": _padding(module.padding)}
        unknown += ["input_dilation"] * bool(np.max(module.input_dilation or 1) > 1)
        unknown += ["a mask"] * (module.mask is not None)
    return own | {"unknown": unknown}


def _padding(padding: Any) -> str | tuple[int, int]:
    if isinstance(padding, str):
        return padding.lower()
    ends = np.ravel(padding if isinstance(padding, int) else padding[0]).tolist()
    return ends[0], ends[-1]


def _function(function: Any) -> str:
    """Our name for an activation, told by its values."""
    for name, ours in ACTIVATIONS.items():
        if _gives(function, [_PROBE], ours(jnp.asarray(_PROBE))):
            return name
    return f"the function {getattr(function, '__name__', type(function).__name__)}"


def _gives(function: Any, inputs: list[np.ndarray], expected: Any) -> bool:
    try:
        result = function(*map(jnp.asarray, inputs))
        return result.shape == expected.shape and np.allclose(result, expected, 1e-6, 1e-6)
    except Exception:  # the user's function, which may need other shapes
        return False


def _add(flow: Flow, module: Any, path: str, step: int, *, may_turn: bool = False) -> int:
    kind, inside = _class(module), path and f"{path}/"
    if kind == "Sequential":
        for number, layer in enumerate(module.layers):
            step = _add(flow, layer, f"{inside}layers/{number}", step)
        return step
    if kind == "RNN":  # a caller may give `reverse=True`
        reverse = module.reverse or (None if may_turn else False)
        step = flow.add(CELL, f"{inside}cell", step, reverse=reverse)
        is_flipped = module.reverse and not module.keep_order and not may_turn and path
        return (
            flow.add("frames in reverse order", f"{inside}keep_order", step) if is_flipped else step
        )
    if kind == "Bidirectional":
        ways = [flow.add(CELL, f"{inside}{way}_rnn/cell", step) for way in ("forward", "backward")]
        return flow.add(_merge(module.merge_fn), f"{inside}merge_fn", *ways)
    if kind == "Dropout":
        return step
    if isinstance(module, sys.modules["flax.nnx"].Module):
        return flow.add(WEIGHTS if kind else CODE, path, step)
    return flow.add(_function(module), path, step)


def _merge(function: Any) -> str:
    a, b = _PROBE, _PROBE[::-1] + 1
    results = {"concat": np.concatenate([a, b], -1), "sum": a + b, "product": a * b}
    results["average"] = (a + b) / 2
    return next((name for name, x in results.items() if _gives(function, [a, b], x)), "a merge")
