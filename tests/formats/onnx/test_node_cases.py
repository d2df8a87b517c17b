"""ONNX's own node tests: each case gives the right values, or is refused by name.

`python -m tests.formats.onnx.test_node_cases` prints the counts.
"""

import functools
import re
import warnings
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from nerv_jax.errors import FormatError
from nerv_jax.formats.onnx.replay.running import NodeError, Replay
from nerv_jax.formats.onnx.replay.table import DTYPES, OPERATORS, narrowed, refusals
from nerv_jax.formats.onnx.source import source_of

REFUSED_WHEN_RUN = r"test_(training_dropout|scan_sum$)"  # random numbers, and the Scan of opset 8


class Difference(NamedTuple):
    """Cases that may miss their own tolerance, by this `share` of their largest value."""

    names: str
    share: float
    reason: str


DIFFERENCES = [
    Difference(r"(?i)bf16|bfloat16|fp16|float64", 1e-2, "all floats are computed as float32"),
    Difference(r"_dft|small_log_probability|geglu_tanh", 1e-6, "float32's rounding near zero"),
    Difference(r"averagepool_3d.*pad_is_1_ceil_mode_is_T", 1, "ONNX Runtime's value is given"),
]


@functools.cache
def cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        return sorted(collect_testcases(None), key=lambda case: case.name)


class NotTaken(Exception):
    pass


def plain(x):
    if isinstance(x, list):
        return list(map(plain, x))
    if x is None:
        return None
    x = numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)
    number = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
    if number not in DTYPES:
        raise NotTaken("a type")
    return x.astype(DTYPES[number])


def prepared(case):
    """A function of the inputs that may come from the data, those inputs, and the results."""
    try:
        source = source_of(Path(case.name), case.model)
    except FormatError:
        raise NotTaken("an old opset") from None
    nodes = [node for graph in source.graph.walk() for node in graph.nodes]
    if any(node.operator not in OPERATORS for node in nodes):
        raise NotTaken("an operator")
    inputs, expected = map(plain, map(list, case.data_sets[0]))
    if source.refused:
        raise NotTaken("a type")
    if any(reason for node in nodes for reason in refusals(node)):
        raise NotTaken("an attribute")

    def call(free):
        given = [free.get(place, x) for place, x in enumerate(inputs)]
        return Replay(source.opset, source.arrays)(source.graph, given)

    # A small case is also run with all its inputs known, mostly in NumPy, as shapes are.
    ways = 1 + (len(nodes) == 1 and all(x.size < 200 for x in jax.tree.leaves(inputs)))
    # What gives a size must be known, so ever fewer inputs count as data.
    floats = [
        n for n, x in enumerate(inputs) if all(x.dtype.kind == "f" for x in jax.tree.leaves(x))
    ]
    for places in range(len(inputs)), floats, floats[:1], ():
        free = {place: jax.tree.map(narrowed, inputs[place]) for place in places}
        function = jax.jit(
            lambda free: jax.tree.map(narrowed, [call(own) for own in (free, {})[:ways]])
        )
        try:
            function.trace(free)
        except NodeError as error:
            failure = error
        else:
            return function, free, [expected] * ways, {node.operator for node in nodes}
    assert re.match(REFUSED_WHEN_RUN, case.name), failure
    raise NotTaken("an attribute")


def judged(case, results, expected):
    known = next((own for own in DIFFERENCES if re.search(own.names, case.name)), None)
    pairs = list(zip(*map(jax.tree.leaves, (results, expected)), strict=True))
    for got, wanted in pairs:
        assert (got.shape, narrowed(got).dtype) == (wanted.shape, narrowed(wanted).dtype), case.name
    if all(np.allclose(*pair, case.rtol, case.atol, equal_nan=True) for pair in pairs):
        return "pass"
    assert known, case.name
    for got, wanted in pairs:
        got, wanted = (x[np.isfinite(got)] for x in (got, wanted))
        assert np.all(abs(got - wanted) <= known.share * abs(wanted).max(initial=0)), case.name
    return f"differ: {known.reason}"


def outcomes(chosen):
    """How many cases end in each way, and the operators of those that pass."""
    counts, ready, operators = Counter(), [], set()
    for case in chosen:
        try:
            ready.append((case, *prepared(case)))
        except NotTaken as reason:
            counts[f"not taken: {reason}"] += 1
    for start in range(0, len(ready), 40):  # one program for many compiles much sooner
        own, functions, inputs, expected, used = zip(*ready[start : start + 40], strict=True)
        results = jax.jit(lambda xs, fs=functions: [f(x) for f, x in zip(fs, xs, strict=True)])
        for *given, names in zip(own, jax.device_get(results(inputs)), expected, used, strict=True):
            counts[outcome := judged(*given)] += 1
            operators |= names if outcome == "pass" else set()
    return counts, operators


def is_original(case):
    """The others repeat one in simpler operators, of which only those on sequences are new."""
    return "_expanded" not in case.name or "sequence" in case.name


@pytest.mark.slow
def test_each_case_passes_or_is_refused_and_each_operator_has_one():
    pytest.importorskip("onnx", "1.24")  # earlier releases expect some values that are wrong
    counts, operators = outcomes(filter(is_original, cases()))
    assert counts["pass"] > 10 * sum(n for name, n in counts.items() if name.startswith("differ"))
    tested = {node.op_type for case in cases() for node in case.model.graph.node}
    assert not tested.intersection(OPERATORS) - operators


if __name__ == "__main__":
    totals, names = outcomes(cases())
    print(f"onnx {onnx.__version__}: {len(cases())} cases; {len(names)} operators with a pass")
    for name, count in sorted(totals.items()):
        print(f"{count:5} {name}")
