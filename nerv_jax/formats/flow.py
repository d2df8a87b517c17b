"""What a model computes from layer to layer, in words that all frameworks and we share."""

from dataclasses import dataclass, field
from typing import NamedTuple

INPUT = "input"
WEIGHTS = "weights"  # a layer with weights that is no cell
CELL = "cell"  # one direction of a recurrent layer
CODE = "code"  # the user's own, which may compute anything
HOOK = "hook"  # code around a module, apart from the other steps
PADDING = "padding"  # frames of zeros around a sequence
PICKS = ("last", "first")


class Step(NamedTuple):
    """`does` is a constant above, a key of `ACTIVATIONS`, a mode of `Pool` ("sum" is "total"),
    "sum", "product", "concat", or any other words for what has no counterpart.

    `inputs` are the numbers of earlier steps. `reverse` is a cell's direction, if it is known.
    `padding` is the frames that it or a convolution adds at each end, if that is known. None at the
    second stands for as many as keep the length.
    """

    does: str
    name: str
    inputs: tuple[int, ...] = ()
    reverse: bool | None = None
    padding: tuple[int, int | None] | None = None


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

    def add_padding(self, name: str, given: int, before: int, after: int) -> int:
        """The number of a new step that pads."""
        self.steps.append(Step(PADDING, name, (given,), padding=(before, after)))
        return len(self.steps) - 1

    def add_convolution(self, name: str, given: int, before: int, after: int) -> int:
        """The same for a convolution, which takes in the padding before it."""
        while (step := self.steps[given]).does == PADDING and step.padding:
            before, after = before + step.padding[0], after + (step.padding[1] or 0)
            given = step.inputs[0]
        is_known = before or after or step.does != CODE  # which may pad
        padding = (before, after) if is_known else None
        self.steps.append(Step(WEIGHTS, name, (given,), padding=padding))
        return len(self.steps) - 1

    def cut(self, number: int, count: int | None) -> bool:
        """Whether a convolution before this step has padding to lose as its last frames go."""
        while len((step := self.steps[number]).inputs) == 1 and step.does not in (CODE, PADDING):
            if step.padding and step.padding[1]:
                after = None if count is None else step.padding[1] - count
                self.steps[number] = step._replace(padding=(step.padding[0], after))
                return True
            number = step.inputs[0]
        return False
