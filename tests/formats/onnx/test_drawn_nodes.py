"""Nodes with drawn attributes, as native kernels, against ONNX Runtime."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nerv_jax as nj
from tests.formats.onnx.graphs import in_onnx_runtime, written
from tests.support import assert_close, normal


def check(folder, nodes, shape, **arrays):
    text = f"drawn (float{list(shape)} x) => (float[] y) {{ {nodes} }}"
    path, frames = written(folder / "m.onnx", text, **arrays), normal(9, 2, np.prod(shape))
    assert_close(nj.onnx_model(path).stream()(frames), in_onnx_runtime(path, frames, shape))


@st.composite
def windows(draw, is_transposed):
    """An axis's places, taps, stride, dilation, padding at both ends, and output padding."""
    size, stride, gap = (draw(st.integers(1, most)) for most in (5, 4, 2))
    places, span = draw(st.integers(1, 5)), (size - 1) * gap + 1
    if is_transposed:
        low = draw(st.integers(0, min(3, (places - 1) * stride + span - 1)))
        high = draw(st.integers(0, min(3, (places - 1) * stride + span - 1 - low)))
    else:
        low = draw(st.integers(0, span))
        high = max(draw(st.integers(0, span)), span - places - low)
    return places, size, stride, gap, low, high, draw(st.integers(0, stride - 1))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Conv", "ConvTranspose"])
@settings(max_examples=10)
@given(data=st.data(), groups=st.integers(1, 2))
def test_convolutions(tmp_path, name, data, groups):
    axes = data.draw(st.lists(windows(name != "Conv"), min_size=1, max_size=2))
    places, sizes, strides, gaps, lows, highs, more = map(list, zip(*axes, strict=True))
    how = f"group = {groups}, strides = {strides}, dilations = {gaps}, pads = {lows + highs}"
    how += f", output_padding = {more}" * (name != "Conv")
    channels = (3 * groups, 2) if name == "Conv" else (2 * groups, 3)
    arrays = {"w": (*channels, *sizes), "b": (3 * groups,)}
    check(tmp_path, f"y = {name}<{how}>(x, w, b)", (1, 2 * groups, *places), **arrays)


@pytest.mark.slow
@settings(max_examples=8)
@given(
    st.sampled_from([("RNN", 1), ("GRU", 3), ("LSTM", 4)]),
    st.sampled_from(["forward", "reverse", "bidirectional"]),
    st.sampled_from([1, 3, 12]),
    st.booleans(),
)
def test_cells(tmp_path, kind, direction, steps, is_ragged):
    (name, gates), ways = kind, 1 + (direction == "bidirectional")
    arrays = {"w": (ways, gates * 4, 3), "r": (ways, gates * 4, 4), "b": (ways, gates * 8)}
    arrays |= {"n": np.int32([steps, max(1, steps - 2 * is_ragged)])}
    nodes = f"""all, last = {name}<hidden_size = 4, direction = "{direction}">(x, w, r, b, n)
        y = Add(all, last)"""
    check(tmp_path, nodes, (steps, 2, 3), **arrays)


@settings(max_examples=8)
@given(st.lists(st.integers(-6, 5), min_size=1, max_size=6, unique_by=lambda n: n % 6))
def test_reads_and_writes_at_known_places(tmp_path, places):
    nodes = "a = Gather(x, places) b = Neg(a) c = ScatterND(x, back, b) y = Mul(c, x)"
    check(tmp_path, nodes, (6, 2), places=places, back=np.array(places)[::-1, None])
