"""What the tests of checkpoint formats share."""

import numpy as np

import nerv_jax as nj

SUFFIXES = [".orbax", ".npz", ".safetensors", ".msgpack", ".bin", ".nerv"]


def bits(repo):
    return {id: (value.shape, value.dtype, value.tobytes()) for id, value in repo.items()}


def ramp(*shape, dtype=np.float32):
    return (np.arange(np.prod(shape, dtype=int)) / 4).astype(dtype).reshape(shape)


def sample():
    """A repo that every format can hold."""
    return nj.ParamRepo({"w": ramp(3, 4), "layer/b": ramp(4) - 2, "none": ramp(1, 0)})


def chunk(metadata, payload="1 1\n1\n"):
    """One chunk of a NERV file."""
    body = f"{metadata}\n{payload}".encode(errors="surrogateescape")
    return b"[%013d]\n" % (16 + len(body)) + body
