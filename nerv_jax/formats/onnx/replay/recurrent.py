"""`RNN`, `GRU` and `LSTM`, over the steps that one call of the graph holds."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nerv_jax.formats.onnx.replay.indexing import reversed_within
from nerv_jax.formats.onnx.replay.table import OPERATORS, is_known, operator

_USUAL = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_OWN_ACTIVATIONS = {
    "Affine": lambda x, alpha=1.0, beta=0.0: alpha * x + beta,
    "ScaledTanh": lambda x, alpha=1.0, beta=1.0: alpha * jnp.tanh(beta * x),
}
# How many of alpha and beta each takes.
_ACTIVATIONS = {"Affine": 2, "ScaledTanh": 2, "HardSigmoid": 2, "LeakyRelu": 1, "Elu": 1}
_ACTIVATIONS |= {"ThresholdedRelu": 1, "Relu": 0, "Tanh": 0, "Sigmoid": 0, "Softsign": 0}
_ACTIVATIONS |= {"Softplus": 0}
_NAMES = {spelling: name for name in _ACTIVATIONS for spelling in (name, name.lower())}
_DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
Function = Callable[[Any], Any]


def _activations(names: Sequence[str], alphas: Any, betas: Any) -> list[Function]:
    left, found = {"alpha": list(alphas), "beta": list(betas)}, list[Function]()
    for name in map(_NAMES.__getitem__, names):
        options = {key: left[key].pop(0) for key in list(left)[: _ACTIVATIONS[name]] if left[key]}
        function: Any = _OWN_ACTIVATIONS.get(name) or OPERATORS[name].rule
        found.append(functools.partial(function, **options))
    return found


def _times(x: Any, weight: Any) -> Any:
    return lax.dot_general(x, weight, (((x.ndim - 1,), (1,)), ((), ())))


def _recur(
    kind: str,
    x: Any,
    input_weight: Any,
    weight: Any,
    bias: Any = None,
    lengths: Any = None,
    first_h: Any = None,
    first_c: Any = None,
    peepholes: Any = None,
    /,
    *,
    activation_alpha: Any = (),
    activation_beta: Any = (),
    activations: Any = None,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    input_forget: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> tuple[Any, ...]:
    ways, hidden, count = _DIRECTIONS[direction], weight.shape[-1], len(_USUAL[kind])
    x = x.swapaxes(0, 1) if layout else x
    steps, rows = x.shape[:2]
    names = activations or _USUAL[kind] * len(ways)
    functions = _activations(names, activation_alpha, activation_beta)
    firsts = [
        jnp.zeros((len(ways), rows, hidden)) if own is None else own.swapaxes(0, layout)
        for own in [first_h, first_c][: 1 + (kind == "LSTM")]
    ]
    if lengths is None or (is_known(lengths) and np.all(lengths == steps)):
        lengths, is_real = np.full(rows, steps), None
    else:
        is_real = (np.arange(steps, dtype=np.int32)[:, None] < lengths)[..., None]

    def limited(y: Any) -> Any:
        return y if clip is None else jnp.clip(y, -clip, clip)

    def step(way: int, sums: Any, h: Any, c: Any = None) -> list[Any]:
        f, *others = functions[way * count : (way + 1) * count]
        own = weight[way]
        if kind == "RNN":
            return [f(limited(sums + _times(h, own)))]
        if kind == "GRU":
            fed = _times(h, own if linear_before_reset else own[: 2 * hidden])
            z, r = jnp.split(f(limited(sums[:, : 2 * hidden] + fed[:, : 2 * hidden])), 2, 1)
            late = 0 if bias is None else bias[way, 5 * hidden :]
            if linear_before_reset:
                term = r * (fed[:, 2 * hidden :] + late)
            else:
                term = _times(r * h, own[2 * hidden :]) + late
            return [(1 - z) * others[0](limited(sums[:, 2 * hidden :] + term)) + z * h]
        i, o, forget, new = jnp.split(sums + _times(h, own), 4, 1)
        if peepholes is not None:
            to_i, to_o, to_forget = jnp.split(peepholes[way], 3)
            i, forget = i + to_i * c, forget + to_forget * c
        i = f(limited(i))
        c = (1 - i if input_forget else f(limited(forget))) * c + i * others[0](limited(new))
        return [f(limited(o if peepholes is None else o + to_o * c)) * others[1](c), c]

    def input_sums(way: int) -> Any:
        sums = _times(x, input_weight[way])
        if bias is not None:
            early, late = jnp.split(bias[way], 2)
            sums += early + (late * (np.arange(3 * hidden) < 2 * hidden) if kind == "GRU" else late)
        return reversed_within(sums, lengths) if ways[way] else sums

    def advance(states: Any, frame: Any) -> tuple[Any, Any]:
        """Both directions in one loop, where each fills the other's waits."""
        sums, counts = frame
        new = [step(way, sums[way], *own) for way, own in enumerate(states)]
        if counts is None:
            return new, [own[0] for own in new]
        kept = jax.tree.map(functools.partial(jnp.where, counts), new, states)
        return kept, [jnp.where(counts, own[0], 0) for own in new]

    states = [[jnp.asarray(own[way]) for own in firsts] for way in range(len(ways))]
    frames = list(map(input_sums, range(len(ways)))), is_real
    if steps == 1:
        states, ys = advance(states, jax.tree.map(lambda own: own[0], frames))
        ys = [y[None] for y in ys]
    else:
        states, ys = lax.scan(advance, states, frames)
    ys = [reversed_within(y, lengths) if back else y for y, back in zip(ys, ways, strict=True)]
    y, lasts = jnp.stack(ys, 1), [jnp.stack(own) for own in zip(*states, strict=True)]
    if is_real is not None:
        lasts = [jnp.where(is_real[0], own, 0) for own in lasts]
    return y.transpose(2, 0, 1, 3) if layout else y, *(own.swapaxes(0, layout) for own in lasts)


for _kind in _USUAL:
    operator(
        _kind, 2 + (_kind == "LSTM"), direction=_DIRECTIONS, activations=_NAMES, layout=(0, 1)
    )(functools.partial(_recur, _kind))
