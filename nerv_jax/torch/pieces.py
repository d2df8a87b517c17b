"""A tape compiled for a fixed number of steps. A sequence of any length is cut into such pieces.

The first piece is filled up at its front with copies of the first frame, which leave the carry as
it is. So those steps compute what the first real one does, and can make no NaN of their own.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nerv_jax.compiler.scan import scan
from nerv_jax.compiler.step import cut
from nerv_jax.torch.replay import replay
from nerv_jax.torch.tape import Name, Tape, jax_type
from nerv_jax.torch.threads import Turns

# A longer piece wastes more on a short sequence, and a shorter one more on its call.
_SHORTEST, _LONGEST = 32, 128
# The steps of a small cell cost less beside a call, so it takes up to this many values and steps.
_SMALL_VALUES, _SMALL_STEPS = 1 << 19, 1024


def _in_turn(method: Callable[..., Any]) -> Callable[..., Any]:
    """On the CPU, with PyTorch's 64-bit types, and done before PyTorch goes on."""

    @functools.wraps(method)
    def run(pieces: "Pieces", *arguments: Any) -> Any:
        with pieces.turns.next(), jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
            return jax.block_until_ready(method(pieces, *arguments))

    return run


class Pieces:
    """The programs of a tape, on NumPy's or JAX's arrays. Their length suits the first `steps`."""

    def __init__(self, tape: Tape, steps: int) -> None:
        self.tape, self.turns = tape, Turns()
        values = sum(math.prod(tape.kinds[name][0]) for name in (*tape.carried, *tape.frames))
        longest = min(max(_LONGEST, _SMALL_VALUES // max(1, values)), _SMALL_STEPS)
        self.length = max(_SHORTEST, -(-steps // -(-steps // longest)))
        self._zeros = {
            name: np.zeros(shape, jax_type(dtype))
            for name, (shape, dtype, wants_gradient) in tape.kinds.items()
            if wants_gradient
        }
        self.wanted = list(self._zeros)
        self._evaluate = jax.jit(self.piece)
        self._linearise = jax.jit(self._linearised)
        self._transpose = jax.jit(self._transposed)

    @_in_turn
    def forward(
        self, given: dict[Name, Any], numbers: np.ndarray, steps: int, keeps: bool
    ) -> tuple[list[Any], list[list[Any]], list[Any]]:
        """The last carry, each output in its pieces, and if it `keeps` them their derivatives."""
        tape, outputs, derivatives = self.tape, [], []
        carried = [given[name] for name in tape.carried]
        for start in self._starts(steps):
            own = given | dict(zip(tape.carried, carried, strict=True))
            own |= {
                name: self._cut(given[name], start, "edge") for name in (*tape.frames, *tape.noise)
            }
            is_real = np.arange(start, start + self.length) >= 0
            if keeps:
                (carried, found), derivative = self._linearise(own, numbers, is_real)
                derivatives.append(derivative)
            else:
                carried, found = self._evaluate(own, numbers, is_real)
            outputs.append(found)
        return carried, [list(own) for own in zip(*outputs, strict=True)], derivatives

    @_in_turn
    def backward(
        self, derivatives: Sequence[Any], errors: Sequence[Any], steps: int
    ) -> dict[Name, Any]:
        """The gradient of each wanted input; those of frames are lists of pieces.

        `errors` has those of the last carry and of the outputs, with None for an output's zeros.
        """
        tape = self.tape
        carried, outputs = cut(errors, len(tape.carried))
        # Zeros at first, so that all pieces are one program.
        carried = [
            self._zeros.get(name) if error is None else error
            for name, error in zip(tape.carried, carried, strict=True)
        ]
        sums = {name: self._zeros[name] for name in tape.captured if name in self.wanted}
        frames: dict[Name, list[Any]] = {name: [] for name in tape.frames if name in self.wanted}
        for start, derivative in reversed(list(zip(self._starts(steps), derivatives, strict=True))):
            own = [x if x is None else self._cut(x, start, "constant") for x in outputs]
            found = self._transpose(derivative, carried, own, sums)
            carried = [found.get(name) for name in tape.carried]
            sums = {name: found[name] for name in sums}
            for name, pieces in frames.items():
                pieces.insert(0, found[name])
        return found | frames

    def piece(self, given: dict[Name, Any], numbers: Any, is_real: Any) -> tuple[Any, Any]:
        tape = self.tape
        fixed = {name: given[name] for name in tape.captured}
        fixed |= dict(zip(tape.numbers, numbers, strict=True))

        def step(carried: list[Any], frame: Any) -> tuple[Any, Any]:
            frames, is_real = frame
            own = fixed | frames | dict(zip(tape.carried, carried, strict=True))
            known = replay(tape, tape.entries, own)
            pairs = zip(tape.next_carried, carried, strict=True)
            moved = [jnp.where(is_real, known[name], old) for name, old in pairs]
            return moved, [known[name] for name in tape.outputs]

        frames = {name: given[name] for name in (*tape.frames, *tape.noise)}
        return scan(step, [given[name] for name in tape.carried], (frames, is_real))

    def _linearised(self, given: dict[Name, Any], numbers: Any, is_real: Any) -> Any:
        wanted = {name: given[name] for name in self.wanted}
        return jax.linearize(lambda own: self.piece(given | own, numbers, is_real), wanted)

    def _transposed(self, linear: Any, carried: Any, outputs: Any, sums: Any) -> Any:
        """A result without an error takes no part, or 0 * inf would make NaN."""
        errors = [*carried, *outputs]

        def with_errors(changes: Any) -> list[Any]:
            pairs = zip(jax.tree.leaves(linear(changes)), errors, strict=True)
            return [change for change, error in pairs if error is not None]

        kinds = {
            name: jax.ShapeDtypeStruct(
                (self.length,) * (name in self.tape.frames) + x.shape, x.dtype
            )
            for name, x in self._zeros.items()
        }
        (found,) = jax.linear_transpose(with_errors, kinds)(jax.tree.leaves(errors))
        return found | {name: total + found[name] for name, total in sums.items()}

    def _starts(self, steps: int) -> range:
        return range(-(-steps % self.length), steps, self.length)

    def _cut(self, frames: np.ndarray, start: int, filling: Any) -> np.ndarray:
        if start >= 0:
            return frames[start : start + self.length]
        widths = [(-start, 0)] + [(0, 0)] * (frames.ndim - 1)
        return np.pad(frames[: start + self.length], widths, filling)
