"""Streams, and exported files opened without the library, behind one calling convention."""

import jax
import numpy as np
import pytest

import nerv_jax as nj
from nerv_jax.errors import UsageError
from nerv_jax.graph import padding
from nerv_jax.serve.outline import Outline
from nerv_jax.serve.windows import Retiming
from tests.serve.networks import as_tuple


def opened(path, model, **options):
    """`run(*arrays, state=None, final=None)`, which gives a list with the state as a dict in it."""
    if path.suffix == ".onnx":
        onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    nj.export(path, model, **options)
    if path.suffix == ".jax":
        call = jax.export.deserialize(bytearray(path.read_bytes())).call
        return lambda *arrays, **more: list(jax.device_get(call(*arrays, *more.values())))
    onnx.checker.check_model(path, full_check=True)
    settings = runtime.SessionOptions()
    settings.intra_op_num_threads = 1
    session = runtime.InferenceSession(path, settings)
    names = [given.name for given in session.get_inputs()]

    def run(*arrays, state=None, **final):
        results = session.run(None, dict(zip(names, arrays, strict=False)) | (state or {}) | final)
        named = dict(zip((own.name for own in session.get_outputs()), results, strict=True))
        outputs = [y for name, y in named.items() if name.startswith("output")]
        after = [{name: named[f"next_{name}"] for name in state}] if state else []
        return outputs + after + [named["ready"] for _ in final]

    return run


def as_arrays(model, sequences, steps=0, outputs=None):
    """Each sequence's inputs as an exported file's arguments, with rubbish for padding."""
    arrays, lengths = [], {}
    columns = zip(*sequences, strict=True)
    for given, column in zip(Outline(model.network, outputs).inputs, columns, strict=True):
        if given.axis is None:
            arrays.append(np.stack(column))
            continue
        own = lengths[given.axis] = np.array(list(map(len, column)), np.int32)
        arrays.append(padding.pad_sequences(column, max(*own, steps, 1), len(column)))
        arrays[-1][np.arange(len(arrays[-1]))[:, None] >= own] = np.nan if given.width else -5
    return arrays + list(lengths.values())


def as_given(inputs, given):
    """One of the inputs of `Network.apply`, as a stream or a file takes it."""
    x = np.array(inputs[given.port], given.dtype)
    return x.reshape(*x.shape[: 1 + bool(given.axis)], *given.frame)


def refusal(network, port):
    """Why a port cannot stream, if it cannot. Nothing is compiled."""
    try:
        Retiming(Outline(network, [port]), streaming=True)
    except UsageError as error:
        return str(error)
    return None


def frame_by_frame(stream, arrays, lengths):
    """The outputs `[time, batch, dim]` of a batched stream, for arrays by `Input`."""
    parts = []
    for t in range(lengths.max()):
        piece = {given.port: x[t : t + 1] if given.axis else x for given, x in arrays.items()}
        outputs = stream(*map(piece.get, range(max(piece) + 1)), lengths=t < lengths)
        parts.append((as_tuple(outputs), stream.ready))
    parts.append((as_tuple(stream.flush()), stream.ready))

    def joined(k):
        rows = [np.concatenate([ys[k][: n[b], b] for ys, n in parts]) for b in range(len(lengths))]
        return padding.pad_sequences(rows, lengths.max(), len(lengths))

    return list(map(joined, range(len(parts[0][0]))))
