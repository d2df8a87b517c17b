"""A window of neighbouring frames as one frame."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from jax import Array

from nerv_jax.errors import UsageError
from nerv_jax.layers.base import Context, DimWide, Outputs, Params, Port, SequenceLayer
from nerv_jax.layers.registry import register
from nerv_jax.ops.shifts import neighbours


@dataclass(frozen=True)
class WindowLayer(SequenceLayer):
    """A function of the frames at `t + offset`. It streams, since its view ahead is bounded."""

    finite: ClassVar[bool] = True
    if TYPE_CHECKING:

        @property
        def offsets(self) -> Sequence[int]: ...

    @property
    def reads_future(self) -> bool:
        return True

    def join(self, params: Params, frames: Array, beyond: Array) -> Array:
        """The output from the two results of `neighbours`; by default the frames side by side."""
        return frames.reshape(*frames.shape[:2], -1)

    def scan(
        self, params: Params, inputs: Sequence[Any], state: Any, context: Context
    ) -> tuple[Outputs, Any]:
        return self.join(params, *neighbours(inputs[0], context.frames, tuple(self.offsets))), None


@register("Splice")
@dataclass(frozen=True)
class Splice(DimWide, WindowLayer):
    """The frames at `t + offset` side by side: `[time, batch, dim]` to `[..., len(offsets) dim]`.

    The first and last frames of a sequence stand for those beyond them, so sequences must come
    whole, or through `Model.stream`. This is Kaldi's `<Splice>` and TNet's `<expand>`.

    >>> Splice(40, range(-5, 6)).output_ports()[0].width
    440
    """

    dim: int
    offsets: Sequence[int]

    def __post_init__(self) -> None:
        offsets = list(self.offsets) if hasattr(self.offsets, "__iter__") else []
        if not offsets or not all(hasattr(offset, "__index__") for offset in offsets):
            raise UsageError(
                f"Splice takes whole frame offsets, such as range(-5, 6), not {self.offsets!r}."
            )
        object.__setattr__(self, "offsets", tuple(map(int, offsets)))
        super().__post_init__()

    def output_ports(self) -> Sequence[Port]:
        return [Port("output", self.dim * len(self.offsets))]
