"""An ONNX file as a source of layers: its nodes with weights, and the flow between them."""

from pathlib import Path

from nerv_jax.formats.flow import Flow
from nerv_jax.formats.frameworks.layouts import Module, Weights
from nerv_jax.formats.frameworks.onnx_files.walk import Walk
from nerv_jax.formats.headers import reading
from nerv_jax.formats.onnx.replay.running import PastLimit
from nerv_jax.formats.onnx.source import read_source


def read_layers(path: Path) -> tuple[Weights, Flow, tuple[str, ...], list[Module]]:
    """Its weights without shapes and mere numbers, its flow, what is unread, and its modules."""
    source = read_source(path)
    with reading(path, PastLimit, LookupError, TypeError):
        walk = Walk(source)
    modules = walk.modules()
    taken = {id for module in modules for id in module.ids}
    weights = {
        id: x
        for id, x in source.arrays.items()
        if id in taken
        or (id in walk.read and (x.dtype.kind == "f" or x.itemsize == 1) and x.size > 1 and x.any())
    }
    return weights, walk.flow, tuple(dict.fromkeys(source.refused)), modules
