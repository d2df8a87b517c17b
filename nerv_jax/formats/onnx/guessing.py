"""What an ONNX file leaves unsaid: its free sizes, its state and its fixed inputs."""

import re
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from nerv_jax.formats.onnx.roles import classes_of
from nerv_jax.formats.onnx.source import Source

Shape = tuple[int | str, ...]
_BATCH = re.compile(r"batch.*|bs?|n|num_?(streams|rows)", re.IGNORECASE)
_TIME = re.compile(
    r"t|l|.*(time|seq|frame|step|len|sample|past|context|cache_?(t|size)$).*", re.IGNORECASE
)
_DIRECTIONS = ("in", "input", "out", "output", "new", "next", "prev", "old", "past", "present")


def shapes_of(
    source: Source, names: Sequence[str], states: Sequence[str], given: Mapping[str, Any]
) -> dict[str, Shape | None]:
    """A size that stays free is its name. One call has one sequence, and with a state one frame."""
    named = {
        free: size
        for name, shape in given.items()
        if len(own := source.declared[name].shape or ()) == len(shape)
        for free, size in zip(own, shape, strict=True)
        if isinstance(free, str) and free not in ("", "?")
    }

    def shape(name: str) -> Shape | None:
        if name in given or (own := source.declared[name].shape) is None:
            return given.get(name)

        def size(axis: int, free: str) -> int | str:
            is_alone = name in states and sum(isinstance(x, str) for x in own) == 1
            is_batch = (is_alone or (not axis and len(own) > 1)) and not _TIME.fullmatch(free)
            is_one = is_batch or bool(_BATCH.fullmatch(free))
            if states and name not in states:
                is_id = len(own) < 3 and classes_of(source.graph, source.arrays, name)
                is_one |= axis < len(own) - 1 or bool(is_id)
            return named.get(free, 1 if is_one else free or "?")

        return tuple(size(axis, x) if isinstance(x, str) else x for axis, x in enumerate(own))

    return {name: shape(name) for name in names}


def is_whole(shape: Shape | None) -> bool:
    return shape is not None and not any(isinstance(size, str) for size in shape)


def fixed_inputs(source: Source) -> dict[str, Any]:
    """Single integers that are no ids, each with a number that it is compared with, or `...`."""
    found = {}
    for name in source.graph.inputs:
        dtype, shape = source.declared[name]
        if not dtype or dtype.kind == "f" or shape is None or shape[1:]:
            continue
        is_single = all(size == 1 or isinstance(size, str) for size in shape)
        if is_single and not classes_of(source.graph, source.arrays, name):
            found[name] = _compared_with(source, name)
    return found


def _compared_with(source: Source, name: str) -> Any:
    graph = source.graph
    stored = {**graph.constants, **{own: source.arrays[id] for own, id in graph.weights.items()}}
    tests = (node for node in graph.nodes if node.operator == "Equal" and name in node.inputs)
    values = (stored[other] for node in tests for other in node.inputs if other in stored)
    return next((value.item() for value in values if value.size == 1), ...)


def state_pairs(source: Source) -> dict[str, str]:
    """Inputs with the output that feeds each: by their names, or by a shape that only they have."""
    inputs, outputs = source.graph.inputs, source.graph.outputs
    # `audio_in` and `audio_out` are a pair too, so the first input needs more of a sign.
    candidates = [name for name in inputs if name != inputs[0] or _is_state(name)]
    stems = {name: _stem(name) for name in (*inputs, *outputs)}

    def by_name(name: str, output: str) -> bool:
        return bool(stems[name]) and stems[name] == stems[output]

    def by_ending(name: str, output: str) -> bool:
        stem = stems[name].removesuffix("0")
        return bool(stem) and stems[output] in (f"{stem}n", f"{stem}t")

    def by_shape(name: str, output: str) -> bool:
        """A second signal, such as the far end of a call, has the first one's shape."""
        is_own = source.declared[name].shape != source.declared[inputs[0]].shape
        return is_own and output != outputs[0] and _fits(source, name, output)

    pairs: dict[str, str] = {}
    for test in by_name, by_ending, by_shape:
        left = set(outputs).difference(pairs.values())
        links = [(a, b) for a in candidates if a not in pairs for b in left if test(a, b)]
        counts = Counter(end for link in links for end in enumerate(link))
        pairs |= {a: b for a, b in links if counts[0, a] == counts[1, b] == 1}
    return {name: pairs[name] for name in inputs if name in pairs}


def doubtful_pairs(source: Source, pairs: Mapping[str, str]) -> dict[str, str]:
    """The other inputs that an output might feed, each with the first such that is left."""
    left, found = [name for name in source.graph.outputs if name not in pairs.values()], {}
    for name in (name for name in source.graph.inputs[1:] if name not in pairs):
        fitting = [output for output in (*left[1:], *left[:1]) if _fits(source, name, output)]
        if fitting and left[1:]:  # one output stays a port
            found[name] = fitting[0]
            left.remove(fitting[0])
    return found


def _fits(source: Source, name: str, output: str) -> bool:
    (dtype, shape), (other_dtype, other) = source.declared[name], source.declared[output]
    if shape is None or other is None or len(shape) != len(other):
        return dtype == other_dtype and (shape is None or other is None)
    sizes = zip(shape, other, strict=True)
    return dtype == other_dtype and all(a == b or str in (type(a), type(b)) for a, b in sizes)


def _is_state(name: str) -> bool:
    return bool(re.search(r"state|cache|hidden|memory|^[hc]\d?$", _stem(name)))


def _stem(name: str) -> str:
    """`h` for `h_in`, `new_h` and `hOut`."""
    words = re.findall(r"[a-z]+|[0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
    stem = "".join(word for word in words if word not in _DIRECTIONS)
    return "" if stem.isdigit() else stem


def spelt_call(source: Source, options: Mapping[str, Mapping[str, Any]]) -> str:
    """The call, and its options on the command line. What is unknown is `...`."""
    arguments, flags = [repr(str(source.path))], []
    for option, values in options.items():
        pairs = ", ".join(f"{name!r}: {_in_python(value)}" for name, value in values.items())
        arguments += [f"{option}={{{pairs}}}"] * bool(values)
        for name, value in values.items():
            text = value if isinstance(value, str) else re.sub(r"[() ]|,\)", "", _in_python(value))
            flags += [f"--{option}", f"{name}={text}"]
    return f"nj.onnx_model({', '.join(arguments)}) (for convert or export: {shlex.join(flags)})"


def _in_python(value: Any) -> str:
    if isinstance(value, tuple):
        value = tuple(... if isinstance(size, str) else size for size in value)
    if isinstance(value, str):
        return repr(value)
    return f"{... if value is None else value!r:.200}".replace("Ellipsis", "...")
