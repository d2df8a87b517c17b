"""The optional tokens that steer a component's training.

Each is kept with the arrays that it governs, as `params.metadata[id]["kaldi"][key]`.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from nerv_jax.toolkits.speech.chain import Part

_RATE = "learn_rate_coef"
_BIASES = ("bias", "peepholes")


class Setting(NamedTuple):
    """A token, and the slots that it governs: "weights", "biases", "all" or one by name."""

    token: str
    key: str
    default: float
    governs: str = "all"

    def slots(self, slots: Iterable[str]) -> list[str]:
        """Those of `slots` that it governs."""
        return [slot for slot in slots if self.governs in ("all", slot, _kind(slot))]


def _kind(slot: str) -> str:
    return "biases" if slot.endswith(_BIASES) else "weights"


ONE_RATE = (Setting("<LearnRateCoef>", _RATE, 1.0),)
_RATES = (
    Setting("<LearnRateCoef>", _RATE, 1.0, "weights"),
    Setting("<BiasLearnRateCoef>", _RATE, 1.0, "biases"),
)
AFFINE = (*_RATES, Setting("<MaxNorm>", "max_norm", 0.0, "weights"))
PARAMETRIC_RELU = (
    Setting("<AlphaLearnRateCoef>", _RATE, 0.0, "alpha"),
    Setting("<BetaLearnRateCoef>", _RATE, 0.0, "beta"),
)
RECURRENT = (
    Setting("<GradClip>", "grad_clip", 0.0),
    Setting("<DiffClip>", "diff_clip", 0.0),
    *_RATES,
)
LSTM = (
    *_RATES,
    Setting("<DiffClip>", "diff_clip", 1.0),
    Setting("<CellDiffClip>", "cell_diff_clip", 0.0),
    Setting("<GradClip>", "grad_clip", 250.0),
)


def defaults(settings: Sequence[Setting]) -> dict[str, Any]:
    """Token to default value."""
    return {setting.token: setting.default for setting in settings}


def as_notes(
    settings: Sequence[Setting], values: Mapping[str, float], slots: Iterable[str]
) -> dict[str, Any]:
    """The metadata by slot, from the `values` by token."""
    return {
        slot: {"kaldi": {s.key: values[s.token] for s in settings if s.slots([slot])}}
        for slot in slots
    }


def as_items(settings: Sequence[Setting], part: Part) -> list[Any]:
    """Tokens and values to write. An array that does not train has a coefficient of 0."""
    items: list[Any] = []
    specs = part.layer.param_specs()
    for setting in settings:
        slot = setting.slots(specs)[0]
        value = part.notes.get(slot, {}).get("kaldi", {}).get(setting.key, setting.default)
        is_fixed = setting.key == _RATE and (part.frozen or not specs[slot].trainable)
        items += [setting.token, 0.0 if is_fixed else float(value)]
    return items
