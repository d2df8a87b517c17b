"""A whole jaxpr as a checked ONNX file."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core
from onnx import checker, helper, shape_inference

from nerv_jax import __version__
from nerv_jax.compiler.opening import all_equations
from nerv_jax.errors import UsageError
from nerv_jax.exporting.onnx import (
    arithmetic,
    bits,
    complex_numbers,
    control,
    fourier,
    indexing,
    layout,
    products,
    reductions,
)
from nerv_jax.exporting.onnx.graph import Graph, Tensor, held

_OPSET, _IR_VERSION = 18, 8
_OF_REALS = {
    name: rule
    for module in (arithmetic, bits, control, indexing, layout, products, reductions)
    for name, rule in module.RULES.items()
}
RULES = complex_numbers.also_complex(_OF_REALS) | complex_numbers.RULES | fourier.RULES
_TELL_ZEROS = {"atan2", "bitcast_convert_type", "nerv_loop", "pow", "rsqrt", "top_k"}
_NEED_A_FRAME = {
    "argmax", "argmin", "conv_general_dilated", "cumlogsumexp", "cummax", "cummin", "cumprod",
    "dynamic_slice", "fft", "nerv_loop", "reduce_prod", "scan", "sort", "top_k", "while",
}  # fmt: skip


class Shortcut(NamedTuple):
    """Closed jaxprs of a file's inputs: where `fits` is true, `call` gives the results sooner."""

    fits: Any
    call: Any


def model_bytes(
    closed: Any,
    input_names: Sequence[str],
    output_names: Sequence[str],
    shortcut: Shortcut | None = None,
) -> bytes:
    """A closed jaxpr as a checked ONNX file."""
    for name, kind in zip(output_names, closed.out_avals, strict=True):
        if kind.dtype.kind == "c":
            raise UsageError(
                f"{name.removeprefix('next_')} is complex, and ONNX's runtimes take and give only "
                "real numbers. Keep its real and imaginary parts apart, or export to a .jax file."
            )
    proto = helper.make_model(
        _graph(closed, input_names, output_names, shortcut),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="nerv-jax",
        producer_version=__version__,
    )
    data = proto.SerializeToString()
    try:
        checker.check_model(data, full_check=True)
    except (checker.ValidationError, shape_inference.InferenceError) as error:
        cause = str(error).strip().splitlines()[0].rstrip(".")
        raise UsageError(
            f"An operation of the network breaks a limit of its ONNX operator: {cause}. Write it "
            "with other operations, or export to a .jax file."
        ) from error
    return bytes(data)


def _graph(
    closed: Any, input_names: Sequence[str], output_names: Sequence[str], shortcut: Shortcut | None
) -> Any:
    """The message of the outermost graph, which takes and gives arrays in their own types."""
    pairs = zip(input_names, closed.in_avals, strict=True)
    inputs = [Tensor.of(name, kind)._replace(dtype=kind.dtype) for name, kind in pairs]
    graph = Graph(RULES, inputs, any(map(_tells_zeros, all_equations(closed.jaxpr))))
    inputs = [graph.cast(x, held(x.dtype)) for x in inputs]
    if shortcut:
        results = graph.either(
            graph.convert(shortcut.fits, inputs)[0],
            lambda branch: branch.convert(shortcut.call, inputs),
            functools.partial(_for_any_length, closed, inputs),
        )
    else:
        results = _for_any_length(closed, inputs, graph)
    if graph.constant_bytes >= checker.MAXIMUM_PROTOBUF - (1 << 24):
        raise UsageError("The weights pass the 2 GiB that an ONNX file holds. Export to .jax.")
    results = [graph.cast(y, kind.dtype) for y, kind in zip(results, closed.out_avals, strict=True)]
    return graph.finish(results, output_names)


def _for_any_length(closed: Any, inputs: Sequence[Tensor], graph: Graph) -> list[Tensor]:
    """The results of a closed jaxpr, also for inputs without frames."""
    shapes = {}
    if any(equation.primitive.name in _NEED_A_FRAME for equation in all_equations(closed.jaxpr)):
        timed = ((n, kind) for n, kind in enumerate(closed.out_avals) if _is_timed(kind))
        shapes = {number: graph.sizes(kind.shape) for number, kind in timed}
        steps = {str(x.shape[0]): x.shape[0] for x in inputs if _is_timed(x)}
        inputs = [_clipped(graph, x, steps) if x.name.startswith("lengths") else x for x in inputs]
        graph.sized_by = inputs = [_with_a_frame(graph, x) if _is_timed(x) else x for x in inputs]
    results = graph.convert(closed, inputs)
    for number, shape in shapes.items():
        results[number] = _cut(graph, results[number], shape)
    return results


def _is_timed(x: Any) -> bool:
    """Whether it is `[time, batch, ...]` with a free time."""
    return len(x.shape) > 1 and all(map(jax.export.is_symbolic_dim, x.shape[:2]))


def _clipped(graph: Graph, lengths: Tensor, steps: dict[str, Any]) -> Tensor:
    """So that no length reaches into the frame that is added. `lengths2` belongs to `time2`."""
    most = graph.scalar(steps[lengths.name.replace("lengths", "time")], np.int32)
    return lengths._replace(name=graph.node("Min", lengths, most))


def _with_a_frame(graph: Graph, x: Tensor) -> Tensor:
    """An input without frames gets one of padding, which `_cut` takes off the outputs."""
    zero, steps = graph.sizes([0]), graph.sizes(x.shape[:1])
    missing = graph.node("Max", graph.node("Sub", graph.sizes([1]), steps), zero)
    return x._replace(
        name=graph.node("Pad", x, graph.node("Concat", zero, missing, axis=0), "", zero)
    )


def _cut(graph: Graph, y: Tensor, shape: str) -> Tensor:
    name = graph.node("Slice", y, graph.sizes([0] * len(y.shape)), shape)
    return Tensor.of(name, y)


def _tells_zeros(equation: Any) -> bool:
    """Whether -0 in place of 0 could change more than the sign of a zero."""
    name = equation.primitive.name
    if name == "div":
        return not isinstance(equation.invars[1], core.Literal)
    if name in ("log", "log1p"):
        return bool(equation.invars[0].aval.dtype == np.complex64)
    return name in _TELL_ZEROS or (name == "integer_pow" and equation.params["y"] < 0)
