"""`onnx_model`: the graph of an ONNX file as a `Model`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from nerv_jax.compose.sequential import sequential
from nerv_jax.errors import FormatError, NervError, UsageError, check_kind, listing, nearest
from nerv_jax.files.paths import PathLike
from nerv_jax.formats.onnx import guessing
from nerv_jax.formats.onnx.layer import VERSION, Frame, Input, OnnxGraph, Weight
from nerv_jax.formats.onnx.replay.graph import Graph
from nerv_jax.formats.onnx.replay.running import NodeError, Replay
from nerv_jax.formats.onnx.replay.table import narrowed, refusals, within_limit
from nerv_jax.formats.onnx.roles import Role, classes_of, roles_of
from nerv_jax.formats.onnx.source import Source, read_source
from nerv_jax.formats.registry import NetworkElsewhere
from nerv_jax.model import Model
from nerv_jax.params.ids import Patterns, match_ids
from nerv_jax.params.repo import ParamRepo


def onnx_model(
    path: PathLike,
    state: Mapping[str, str] | None = None,
    fixed: Mapping[str, Any] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    *,
    trainable: Patterns | None = None,
) -> Model:
    """The graph of an ONNX file as a model, of which one frame is one call of the graph.

    Each input and output that is not named in `state` or `fixed` is a port, in the file's order,
    with its frame flattened. The parameters have the ids that `load_params` gives them.

    Args:
        state: for each state input, the output that feeds it. A state starts at zero.
        fixed: inputs that are constant, with their values.
        shapes: of the inputs whose sizes the file leaves free or declares wrongly.
        trainable: ids or globs of the parameters that train. By default all do but fixed
            transforms, running statistics and quantised weights.
    """
    for name, value in {"state": state, "fixed": fixed, "shapes": shapes}.items():
        check_kind(name, value, Mapping | None, "a dict with the names of the graph's inputs")
    return model_of(read_source(path), state or {}, fixed or {}, shapes or {}, trainable)


def guessed_model(path: Path) -> Model:
    """The model, if the file leaves no doubt. Its weights can be converted in any case."""
    try:
        source = read_source(path)
        _refuse_operators(source, source.graph.nodes)
        state = guessing.state_pairs(source)
        doubtful = guessing.doubtful_pairs(source, state)
        if doubtful or guessing.fixed_inputs(source).keys() - state.keys():
            raise _open_question(source, state | doubtful, {}, {}, list(doubtful))
        return model_of(source, state, {}, {})
    except NervError as error:
        raise NetworkElsewhere(str(error)) from None


def model_of(
    source: Source,
    state: Mapping[str, str],
    fixed: Mapping[str, Any],
    shapes: Mapping[str, Sequence[int]],
    trainable: Patterns | None = None,
) -> Model:
    _check_names(source, state, fixed, shapes)
    given = {name: _checked_shape(name, shape) for name, shape in shapes.items()}
    constants = {name: _fixed_value(source, name, x, given.get(name)) for name, x in fixed.items()}
    ports = [name for name in source.graph.inputs if name not in state and name not in fixed]
    outputs = [name for name in source.graph.outputs if name not in state.values()]
    outputs = outputs or list(source.graph.outputs)
    if not ports or not outputs:
        raise UsageError(f"{source.path} is left without an input or an output that is a port.")
    whole = source.graph
    graph = Graph(
        [*ports, *state],
        whole.outputs,
        whole.nodes,
        {**whole.constants, **constants},
        {name: id for name, id in whole.weights.items() if name not in fixed},
    ).giving([*outputs, *state.values()])
    _refuse_operators(source, graph.nodes)
    sizes = guessing.shapes_of(source, graph.inputs, list(state), given)
    if not all(map(guessing.is_whole, sizes.values())):
        raise _open_question(source, state, fixed, given, [])

    roles = roles_of(graph, source.arrays)
    graph = graph.holding({id: source.arrays[id] for id in roles if roles[id] is Role.CONSTANT})
    inputs = [_input(source, name, sizes[name], name in ports) for name in graph.inputs]
    frame = Frame(source.opset, graph, inputs[: len(ports)], inputs[len(ports) :])
    frame, ids = _tried(source, frame, state, given)
    arrays = {id: source.arrays[id] for id in ids}
    floats = [id for id in ids if arrays[id].dtype.kind == "f"]
    learnt = {id for id in floats if roles[id] is Role.LEARNT}
    if trainable is not None:
        learnt = set(match_ids(trainable, floats, f"the floats of {source.path}"))
    frame = frame._replace(weights=[Weight(id, arrays[id].shape, id in learnt) for id in ids])
    layer = OnnxGraph(VERSION, frame.to_text(), arrays, ids={id: id for id in ids})
    return Model(sequential(graph=layer), ParamRepo(arrays))


def _check_names(source: Source, state: Mapping[str, str], *others: Mapping[str, Any]) -> None:
    graph = source.graph
    options = dict(zip(("state", "fixed", "shapes"), (state, *others), strict=True))
    for option, names in options.items():
        for name in names:
            if name not in graph.inputs and not (option == "fixed" and name in graph.weights):
                hint = nearest(name, graph.inputs)
                if name in graph.outputs and option == "state":
                    hint = " Give the input first, and then the output that feeds it."
                raise UsageError(f"{option}: {source.path} has no input {name!r}.{hint}")
    for name, output in state.items():
        if output not in graph.outputs:
            hint = nearest(output, graph.outputs)
            raise UsageError(f"state: {source.path} has no output {output!r}.{hint}")
        if name in options["fixed"]:
            raise UsageError(f"{name!r} is both a state and fixed. Name it once.")


def _checked_shape(name: str, shape: Any) -> tuple[int, ...]:
    sizes = np.asarray(shape, object).ravel()
    if not all(isinstance(size, int | np.integer) and size > 0 for size in sizes):
        raise UsageError(
            f"shapes: {name!r} needs sizes of at least 1, such as (1, 80), not {shape}."
        )
    try:
        return within_limit(sizes)
    except ValueError as error:
        raise UsageError(f"shapes: for {name!r}, {error}.") from None


def _dtype(source: Source, name: str) -> np.dtype:
    if name in source.graph.weights:
        return source.arrays[source.graph.weights[name]].dtype
    if (dtype := source.declared[name].dtype) is None:
        raise FormatError(
            f"The input {name!r} of {source.path} is no tensor of booleans, integers or floats. "
            "Export the model with plain tensors as its inputs."
        )
    return dtype


def _fixed_value(source: Source, name: str, value: Any, shape: Any) -> np.ndarray:
    """A single number fills the input."""
    dtype, declared = _dtype(source, name), source.declared.get(name)
    try:
        if (x := np.asarray(value)).dtype.kind not in "biuf":
            raise ValueError
        with np.errstate(all="raise", under="ignore"):
            own = x.astype(dtype)
        if dtype.kind != "f" and not np.array_equal(own, x):
            raise ValueError
    except (ValueError, TypeError, ArithmeticError):
        raise UsageError(f"fixed: {name!r} takes {dtype}, and {value!r:.100} is none.") from None
    if shape is None and declared and declared.shape is not None:
        shape = [size if isinstance(size, int) else 1 for size in declared.shape]
    if shape is not None and own.size == 1:
        return np.full(_checked_shape(name, shape), own.item(), dtype)
    return own.reshape(shape) if shape is not None and own.size == np.prod(shape) else own


def _input(source: Source, name: str, shape: Any, is_port: bool) -> Input:
    dtype, shape = narrowed(np.zeros((), _dtype(source, name))).dtype, _checked_shape(name, shape)
    is_id = is_port and dtype.kind in "iu" and np.prod(shape) == 1
    classes = classes_of(source.graph, source.arrays, name) if is_id else None
    return Input(name, shape, dtype.name, classes)


def _refuse_operators(source: Source, nodes: Sequence[Any]) -> None:
    """If one of `nodes` is not taken, this names all that is not, in any branch."""
    if source.refused or any(reason for node in nodes for reason in refusals(node)):
        every = (node for graph in source.graph.walk() for node in graph.nodes)
        reasons = {*source.refused, *(reason for node in every for reason in refusals(node))}
        raise FormatError(
            f"{source.path} has what does not run here: {'; '.join(sorted(reasons))}. Export the "
            "model with other operators, or take its weights with import_weights or load_params."
        )


def _tried(
    source: Source, frame: Frame, state: Mapping[str, str], given: Mapping[str, Any]
) -> tuple[Frame, list[str]]:
    """The frame with the true widths of its outputs, and the ids of the weights that it reads."""
    graph, inputs, used = frame.graph, [*frame.inputs, *frame.states], set[str]()

    def call(arrays: Any, values: Any) -> Any:
        return list(map(narrowed, Replay(frame.opset, arrays, used)(graph, values)))

    ids = {id for own in graph.walk() for id in own.weights.values()}
    kinds = [jax.ShapeDtypeStruct(own.shape, own.dtype) for own in inputs]
    try:
        results = jax.eval_shape(call, {id: source.arrays[id] for id in ids}, kinds)
    except NodeError as error:
        _refuse_operators(source, [node for own in graph.walk() for node in own.nodes])
        taken = ", ".join(f"{own.name!r} {list(own.shape)}" for own in inputs)
        raise FormatError(
            f"Cannot run {source.path} on {taken:.500}: {error}. Give other sizes with shapes=, "
            "and inputs that choose a size or a branch with fixed=."
        ) from None
    for name, y in zip(graph.outputs, results, strict=True):
        if not getattr(y, "size", 0):
            raise FormatError(f"The output {name!r} of {source.path} is empty, or is no tensor.")
    count = len(results) - len(state)
    for own, y in zip(frame.states, results[count:], strict=True):
        if [n for n in y.shape if n > 1] != [n for n in own.shape if n > 1]:
            raise UsageError(
                f"In {source.path}, the state {own.name!r} is {list(own.shape)}, but "
                f"{state[own.name]!r} is {list(y.shape)}. Name the output that feeds it in state=, "
                "or give its size in shapes=. A state cannot grow from call to call."
            )
    return frame._replace(widths=[y.size for y in results[:count]]), sorted(used)


def _open_question(
    source: Source,
    state: Mapping[str, str],
    fixed: Mapping[str, Any],
    given: Mapping[str, Any],
    doubtful: list[str],
) -> UsageError:
    found = guessing.fixed_inputs(source).items()
    unknown = {name: x for name, x in found if name not in fixed and name not in state}
    fixed = {**fixed, **unknown}
    names = [name for name in source.graph.inputs if name not in fixed]
    shapes = guessing.shapes_of(source, names, list(state), given)
    free = {name: shape for name, shape in shapes.items() if not guessing.is_whole(shape)}
    doubts = {
        "which output, if any, feeds": doubtful,
        "the value of": list(unknown),
        "the size in one call of": list(free),
    }
    unsaid = ", nor ".join(f"{what} {listing(own)}" for what, own in doubts.items() if own)
    call = guessing.spelt_call(
        source, {"state": state, "fixed": fixed, "shapes": {**given, **free}}
    )
    verb = "Check and call" if doubtful else "Call"
    return UsageError(
        f"{source.path} does not say {unsaid}. {verb} {call}. Its outputs are "
        f"{listing(source.graph.outputs, 40)}."
    )
