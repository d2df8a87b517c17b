"""What `Trainer.tune` chose, by device and shape, and its record in a run folder."""

import dataclasses
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax

from nerv_jax.compiler.tuning import Tuning
from nerv_jax.errors import FormatError, UsageError, check_kind, check_version
from nerv_jax.files.text import read_text
from nerv_jax.train.objective import CheckedBatch, Sums
from nerv_jax.train.trials import Choice
from nerv_jax.train.update import EpochConstants, StepState, Update

_VERSION = 1
_FIELDS = ("loop", "pad_to", "unroll", "wavefront")


@dataclasses.dataclass(frozen=True, eq=False)
class TunedUpdate:
    """The training step with the choice for each batch's shape, if there is one.

    Attributes:
        choices: by a name such as "20 x 35 on 1 x cpu": slots, steps and devices.
    """

    update: Update
    devices: int
    choices: dict[str, Choice]

    def __call__(
        self, moving: StepState, fixed: EpochConstants, data: CheckedBatch
    ) -> tuple[StepState, Sums]:
        return self.at(self.name_of(data))(moving, fixed, data)

    def name(self, slots: int, steps: Iterable[int]) -> str:
        sizes = " x ".join(map(str, (slots, *steps)))
        return f"{sizes} on {self.devices} x {jax.local_devices()[0].device_kind}"

    def name_of(self, data: CheckedBatch) -> str:
        flags = data.chunk.flags
        return self.name(len(data.chunk.present), (len(flags[axis]) for axis in sorted(flags)))

    def at(self, name: str) -> Update:
        """The step for batches of this name. What the trainer was given stays as it is."""
        own, choice = self.update.tuning, self.choices.get(name, {})
        filled = {field: value for field, value in choice.items() if getattr(own, field) is None}
        return dataclasses.replace(self.update, tuning=dataclasses.replace(own, **filled))

    def adding(self, choices: dict[str, Choice]) -> "TunedUpdate":
        return dataclasses.replace(self, choices=self.choices | choices)

    def to_json(self) -> bytes:
        return json.dumps({"version": _VERSION, "choices": self.choices}, indent=2).encode()


def read_choices(path: Path) -> dict[str, Choice]:
    """What `to_json` wrote."""
    text = read_text(path)
    try:
        record: Any = json.loads(text)
        check_version(path, record["version"], _VERSION)
        for choice in record["choices"].values():
            check_kind("a choice", choice, dict, "an object")
            if unknown := choice.keys() - _FIELDS:
                raise UsageError(f"{unknown.pop()!r} is none of {', '.join(_FIELDS)}")
            Tuning(**choice)
    except (json.JSONDecodeError, UsageError, KeyError, TypeError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise FormatError(
            f"{path} is damaged: {cause}. Delete it to go on with the default kernels, which may "
            "round otherwise."
        ) from None
    return dict(record["choices"])
