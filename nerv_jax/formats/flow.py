"""What a model computes from layer to layer, in words that all frameworks and we share."""

from dataclasses import dataclass, field
from typing import NamedTuple

INPUT = "input"
WEIGHTS = "weights"  # a layer with weights that acts on each frame
CELL = "cell"  # one direction of a recurrent layer
CODE = "code"  # the user's own, which may compute anything
HOOK = "hook"  # code around a module, apart from the other steps
PICKS = ("last", "first")


class Step(NamedTuple):
    """`does` is a constant above, a key of `ACTIVATIONS`, a mode of `Pool` ("sum" is "total"),
    "sum", "product", "concat", or any other words for what has no counterpart.

    `inputs` are the numbers of earlier steps. `reverse` is a cell's direction, if it is known.
    """

    does: str
    name: str
    inputs: tuple[int, ...] = ()
    reverse: bool | None = None


@dataclass
class Flow:
    """Steps in the order in which they run. There are no `outputs` if the wiring is not known."""

    steps: list[Step] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)

    def add(self, does: str, name: str, *inputs: int, reverse: bool | None = None) -> int:
        """The number of a new step."""
        if does == "identity":
            return inputs[0]
        self.steps.append(Step(does, name, inputs, reverse))
        return len(self.steps) - 1
