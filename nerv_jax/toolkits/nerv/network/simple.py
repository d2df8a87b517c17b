"""NERV's classes that are one layer each."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

from nerv_jax import layers
from nerv_jax.errors import nearest
from nerv_jax.toolkits.nerv.layers import (
    NervAffineRecurrent,
    NervBias,
    NervMSE,
    NervSoftmaxCE,
    NervWindow,
)
from nerv_jax.toolkits.nerv.network.specs import Spec

Slots = dict[str, tuple[str, ...]]  # our slot, and NERV's names for it


@dataclass(frozen=True)
class Globals:
    """What NERV takes from its global configuration."""

    dropout_rate: float
    params: Mapping[str, Any]


def _ids(spec: Spec, slots: Slots, known: Container[str]) -> dict[str, str]:
    """An explicit binding wins; then `<layer>_<slot>` under whichever name the file has."""
    names = [name for aliases in slots.values() for name in aliases]
    for name in spec.bound:
        if name not in names:
            raise spec.refusal(f"has no parameter {name!r}.{nearest(name, names)}".rstrip("."))
    ids = {}
    for slot, aliases in slots.items():
        defaults = [f"{spec.id}_{name}" for name in aliases]
        bound = [spec.bound[name] for name in aliases if name in spec.bound]
        ids[slot] = (bound + [id for id in defaults if id in known] + defaults)[0]
    return ids


def _affine(bias: bool) -> Callable[[Spec, Globals], layers.Layer]:
    def build(spec: Spec, given: Globals) -> layers.Layer:
        spec.expect(spec.dim_in, spec.dim_out[:1])
        slots: Slots = {"weight": ("ltp", "ltp1")}
        if (count := len(spec.dim_in)) > 1:
            slots = {f"weight{n}": (f"ltp{n}",) for n in range(1, count + 1)}
            slots["weight1"] += ("ltp",)
        ids = _ids(spec, slots | ({"bias": ("bp",)} if bias else {}), given.params)
        dim_in = spec.dim_in if count > 1 else spec.dim_in[0]
        return layers.Affine(dim_in, spec.dim_out[0], bias, ids=ids)

    return build


def _width(spec: Spec, inputs: int = 1, outputs: int = 1) -> int:
    """The width of a layer whose ports are all equally wide."""
    spec.expect(spec.dim_in[:1] * inputs, spec.dim_in[:1] * outputs)
    return spec.dim_in[0]


def _combiner(spec: Spec, _: Globals) -> layers.Layer:
    count, weights = len(spec.dim_in), spec.settings.get("lambda")
    if (
        not isinstance(weights, list | tuple)
        or [isinstance(w, Real) for w in weights] != [True] * count
    ):
        raise spec.refusal(f"needs lambda, a list of one number an input, such as {[1] * count}")
    return layers.Sum(_width(spec, count, len(spec.dim_out)), count, weights)


def _select_linear(spec: Spec, given: Globals) -> layers.Layer:
    spec.expect([1], spec.dim_out[:1])
    ids = _ids(spec, {"weight": ("ltp", "ltp1")}, given.params)
    vocab = spec.settings.get("vocab", given.params.get(ids["weight"]))
    if vocab is None:
        raise spec.refusal(
            f"has as many rows as {ids['weight']!r}. Pass the parameters as params=, or give "
            "the layer a vocab, the number of words"
        )
    return layers.Embedding(
        vocab if isinstance(vocab, int) else len(vocab), spec.dim_out[0], ids=ids
    )


def _softmax_ce(spec: Spec, _: Globals) -> layers.Layer:
    classes = spec.dim_in[0]
    spec.expect([classes, 1 if spec.settings.get("compressed") else classes], [1])
    return NervSoftmaxCE(classes)


def _mse(spec: Spec, _: Globals) -> layers.Layer:
    spec.expect(spec.dim_in[:1] * 2, [1])
    return NervMSE(spec.dim_in[0])


def _affine_recurrent(spec: Spec, given: Globals) -> layers.Layer:
    ids = _ids(spec, {"weight": ("ltp_hh",), "bias": ("bp",)}, given.params)
    return NervAffineRecurrent(_width(spec, 2), spec.settings.get("clip"), ids=ids)


def _bias(spec: Spec, given: Globals) -> layers.Layer:
    ids = _ids(spec, {"bias": ("bias",)}, given.params)
    return NervBias(_width(spec), trainable=False, ids=ids)


def _window(spec: Spec, given: Globals) -> layers.Layer:
    ids = _ids(spec, {"scale": ("window",)}, given.params)
    return NervWindow(_width(spec), trainable=False, ids=ids)


def _dropout(spec: Spec, given: Globals) -> layers.Layer:
    _width(spec)
    return layers.Dropout(given.dropout_rate)


# A class with several outputs gives the same value on each, so ours has one that fans out.
BUILDERS: dict[str, Callable[[Spec, Globals], layers.Layer]] = {
    "nerv.AffineLayer": _affine(bias=True),
    "nerv.ProjectionLayer": _affine(bias=False),
    "nerv.AffineRecurrentLayer": _affine_recurrent,
    "nerv.SelectLinearLayer": _select_linear,
    "nerv.BiasLayer": _bias,
    "nerv.WindowLayer": _window,
    "nerv.CombinerLayer": _combiner,
    "nerv.SoftmaxCELayer": _softmax_ce,
    "nerv.MSELayer": _mse,
    "nerv.DropoutLayer": _dropout,
    "nerv.SigmoidLayer": lambda spec, _: layers.Sigmoid(_width(spec)),
    "nerv.SoftmaxLayer": lambda spec, _: layers.Softmax(_width(spec)),
    "nerv.TanhLayer": lambda spec, _: layers.Tanh(_width(spec)),
    "nerv.ReluLayer": lambda spec, _: layers.ReLU(_width(spec)),
    "nerv.IdentityLayer": lambda spec, _: layers.Identity(_width(spec)),
    "nerv.DuplicateLayer": lambda spec, _: layers.Identity(_width(spec, 1, len(spec.dim_out))),
    "nerv.ElemMulLayer": lambda spec, _: layers.Product(_width(spec, 2)),
}
