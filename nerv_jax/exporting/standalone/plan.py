"""One frame of one sequence, as a kernel for each machine, and where its arrays lie."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nerv_jax.compiler.opening import all_equations, flattened
from nerv_jax.compiler.packed import PackedStep
from nerv_jax.compiler.rules.table import Refusal
from nerv_jax.compiler.step import Operation, Step, Value
from nerv_jax.compiler.tuning import Tuning
from nerv_jax.errors import UsageError
from nerv_jax.exporting.signature import SEEN, with_run
from nerv_jax.exporting.standalone.choices import without_idle_choices
from nerv_jax.graph.param_checks import needed_params
from nerv_jax.layers.base import Layer
from nerv_jax.model import Model
from nerv_jax.native.emit.c.kernels import Variant
from nerv_jax.native.kernel import whole
from nerv_jax.native.program import Unsupported
from nerv_jax.native.target import LINE, Target
from nerv_jax.serve.kernels import Recipe, step_of
from nerv_jax.serve.outline import Outline
from nerv_jax.serve.pieces import Pieces
from nerv_jax.serve.programs import blank

# The caller owns the scratch, and may have little memory. Large weights need longer blocks, in
# which to be read once for many frames.
_LEAST_BLOCK_BYTES, _WEIGHTS_A_BLOCK = 16 << 10, 8
_STAGED_BYTES, _MOST_STAGED = 2 << 10, 256
STATE, STAGE, OUTPUTS = range(3)  # the pointers that a kernel takes


class Port(NamedTuple):
    """`size` elements a frame. An input that does not `move` has one value for the sequence."""

    name: str
    dtype: np.dtype
    size: int
    moves: bool = True
    id_range: tuple[int, int] | None = None


class Plan(NamedTuple):
    """A call copies up to `capacity` frames of each input to the stage, and runs a kernel on them.

    Attributes:
        staged: where each input lies on the stage. With look-ahead one more follows them, which
            counts the frames of a flush from 1, and is 0 for a real frame.
    """

    inputs: Sequence[Port]
    outputs: Sequence[Port]
    look_ahead: int
    variants: Mapping[str, Variant]
    state_bytes: int
    capacity: int
    staged: Sequence[int]
    stage_bytes: int

    @property
    def work_bytes(self) -> int:
        """Of the stage and the scratch, wherever they begin."""
        return LINE + self.stage_bytes + max(v.scratch_bytes for v in self.variants.values())


def plan(
    model: Model, outputs: Sequence[str] | None, precision: str, machines: Mapping[str, Target]
) -> Plan:
    outline = Outline(model.network, outputs)
    stored = needed_params(model.network.wiring, outline.param_layers, model.params)
    params = {id: jax.device_put(np.asarray(x)) for id, x in stored.items()}  # at most 32 bits
    pieces, recipe = Pieces(outline, Tuning()), Recipe.of(params, precision, 1)
    step, learnt = _traced(pieces, recipe)
    block = max(_LEAST_BLOCK_BYTES, sum(x.nbytes for x in params.values()) // _WEIGHTS_A_BLOCK)
    try:
        kernels = {
            key: PackedStep(step, dataclasses.replace(own, block_bytes=block), precision, learnt)
            for key, own in machines.items()
        }
    except Unsupported as reason:
        raise UsageError(_refusal(reason, step, Outline(model.network, outputs), recipe)) from None

    block_steps = max(own.kernel.division.block_steps for own in kernels.values())
    fitting = _STAGED_BYTES // sum(value.bytes for value in step.frames)
    capacity = whole(max(1, min(_MOST_STAGED, fitting)), block_steps)
    states, state_bytes = _placed([value.bytes for value in step.states])
    staged, stage_bytes = _placed([capacity * value.bytes for value in step.frames])
    places = [(STATE, offset) for offset in states] + [(STAGE, offset) for offset in staged]
    results = places[: len(states)] + [(OUTPUTS + n, 0) for n in range(len(step.outputs))]
    given = dict(zip([*step.states, *step.frames], places, strict=True))
    return Plan(
        [
            Port(g.name, g.dtype, math.prod(g.frame), bool(g.axis), g.id_range)
            for g in pieces.inputs
        ],
        [Port(f"output{n}", y.dtype, math.prod(y.shape)) for n, y in enumerate(step.outputs, 1)],
        pieces.look_ahead,
        {key: _variant(own, [*params.values()], given, results) for key, own in kernels.items()},
        state_bytes,
        capacity,
        staged,
        whole(stage_bytes, LINE),
    )


def _traced(pieces: Pieces, recipe: Recipe) -> tuple[Step, list[Value]]:
    def step(params: Any, state: Sequence[Any], frames: Sequence[Any]) -> tuple[Any, Any]:
        inputs = [x[None] if g.axis else x for g, x in zip(pieces.inputs, frames, strict=False)]
        drained = frames[-1] if pieces.look_ahead else None
        lengths = jnp.ones(1, np.int32) if drained is None else (drained == 0).astype(np.int32)
        outputs, _, state = pieces.advance(params, state, inputs, lengths, None, drained)
        return state, [y[0] for y in outputs]

    states = pieces.state_kinds(dict(recipe.kinds), 1)
    frames = blank(pieces, (), 1) + [np.zeros(1, np.int32)] * bool(pieces.look_ahead)
    own, learnt = step_of(step, recipe, list(states.values()), frames)
    seen = own.states[list(states).index(SEEN)]
    return without_idle_choices(flattened(own), seen, pieces.most_seen), learnt


def _variant(
    step: PackedStep,
    constants: Sequence[Any],
    given: Mapping[Value, tuple[int, int]],
    results: Sequence[tuple[int, int]],
) -> Variant:
    program = step.kernel.program
    own = list(zip(program.arguments, step.sources, step.fixed_arguments(constants), strict=True))
    fixed = {array: x for array, _, x in own if x is not None}
    places = {array: given[part.value] for array, part, x in own if x is None}
    return Variant(step.kernel, fixed, places | dict(zip(program.results, results, strict=True)))


def _placed(sizes: Sequence[int]) -> tuple[list[int], int]:
    """The offsets of arrays of so many bytes, one after another, and their end."""
    offsets, end = [], 0
    for size in sizes:
        offsets.append(end)
        end += whole(size, 8)
    return offsets, end


def _refusal(reason: Unsupported, step: Step, outline: Outline, recipe: Recipe) -> str:
    effects = (operation for operation in step.operations if operation.has_effects)
    operation = reason.operation if isinstance(reason, Refusal) else next(effects, None)
    if operation is None:
        return f"The native loop cannot hold the network: {reason}. Export to .onnx or .jax."
    users: list[str] = []
    pieces = Pieces(outline, Tuning())
    for name, layer in outline.layers.items():
        outline.layers[name] = _watched(layer, operation, functools.partial(users.append, name))
    _traced(pieces, recipe)
    who = f"Layer {users[0]!r}" if users else "The network"
    return (
        f"{who} uses the operation {operation.name}, which the native loop cannot hold: {reason}. "
        "Write it with other operations, or export to .onnx or .jax."
    )


def _watched(layer: Layer, operation: Operation, tell: Callable[[], None]) -> Layer:
    """A copy that tells if it has such an operation. A traceback may end at an inner `jit`."""

    def run(*arguments: Any) -> Any:
        if _has(jax.make_jaxpr(lambda: layer.run(*arguments))().jaxpr, operation):
            tell()
        return layer.run(*arguments)

    return with_run(layer, run)


def _has(jaxpr: Any, operation: Operation) -> bool:
    shapes = [value.shape for value in operation.inputs]
    return any(
        own.primitive.name == operation.name and [x.aval.shape for x in own.invars] == shapes
        for own in all_equations(jaxpr)
    )
