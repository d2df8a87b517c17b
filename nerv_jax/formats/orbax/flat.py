"""Reads the arrays of our own checkpoints by TensorStore, in which Orbax has put them.

Importing Orbax would be a quarter of the time of a process that only loads a model and runs it.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import tensorstore

from nerv_jax.formats.headers import damaged


def restore(folder: Path, keys: Sequence[str]) -> list[np.ndarray]:
    """The leaves of a flat tree."""
    context = tensorstore.Context()
    base = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{folder.resolve()}/"}}
    specs = ({"driver": "zarr", "kvstore": base | {"path": key}} for key in keys)
    try:
        opening = [tensorstore.open(spec, read=True, context=context) for spec in specs]
        reading = [array.result().read() for array in opening]
        return [values.result() for values in reading]
    except (ValueError, IndexError, MemoryError) as error:
        cause = str(error).split(" [")[0]
        raise damaged(folder, f"TensorStore cannot read it ({cause:.300})") from error
