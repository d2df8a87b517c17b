"""Their arrays by id, from a live model, a nested checkpoint or a file."""

import os
import re
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nerv_jax.formats.api import load_params
from nerv_jax.formats.frameworks.layouts import Settings, Weights
from nerv_jax.params.dtypes import NUMBERS
from nerv_jax.params.trees import tree_to_repo


class Source(NamedTuple):
    """`settings` are, by id, what is known of an array's module beyond its weights."""

    arrays: Weights
    settings: Settings


def read_source(source: Any) -> Source:
    """Anything that `import_weights` takes."""
    keras = sys.modules.get("keras")
    if keras and isinstance(source, keras.Model):
        with tempfile.TemporaryDirectory() as folder:
            source.save(path := Path(folder, "model.keras"))
            return read_source(path)
    if isinstance(source, str | os.PathLike):
        source = load_params(source)
    if (tensors := torch_tensors(source)) is not None:
        arrays = {id: _from_torch(tensor) for id, tensor in tensors.items()}
        return Source(arrays, dict(_torch_settings(source)))
    arrays = {id: np.asarray(value) for id, value in tree_to_repo(pytree(source)).items()}
    notes = getattr(source, "metadata", None)
    notes = notes if isinstance(notes, Mapping) else {}
    return Source(arrays, {id: own["keras"] for id, own in notes.items() if "keras" in own})


def weight_dropped(arrays: Weights) -> dict[str, str]:
    """Under the id that a weight-dropped matrix has in a plain module, the id of its `_raw` form.

    The array of the plain id, if there is one, is only the last batch's masked copy.
    """
    plain = {}
    for id in arrays:
        if found := re.fullmatch(r"(|.*[./])(weight\w*)_raw", id):
            wrapped = f"{found[1]}module."  # fastai keeps the matrix beside the module
            is_beside = f"{wrapped}weight_ih_l0" in arrays or wrapped + found[2] in arrays
            plain[(wrapped if is_beside else found[1]) + found[2]] = id
    return plain


def torch_tensors(source: Any) -> dict[str, Any] | None:
    """The tensors of a module, or at any depth of dicts and lists; None if there are none."""
    if (torch := sys.modules.get("torch")) is None:
        return None

    def walk(value: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
        value = value.state_dict() if isinstance(value, torch.nn.Module) else value
        if isinstance(value, torch.Tensor):
            name = str(value.dtype).removeprefix("torch.")
            if value.layout == torch.strided and not value.is_meta and name in NUMBERS:
                yield "/".join(path), value
        elif isinstance(value, Mapping | list | tuple):
            for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                yield from walk(item, (*path, str(key)))

    return dict(walk(source, ())) or None


def pytree(source: Any) -> Any:
    """An NNX module's parameters, or else `source` itself."""
    nnx = sys.modules.get("flax.nnx")
    return nnx.state(source, nnx.Param) if nnx and isinstance(source, nnx.Module) else source


def _from_torch(tensor: Any) -> np.ndarray:
    plain = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    data = plain.reshape(-1).view(sys.modules["torch"].uint8).numpy()
    return data.view(NUMBERS[str(tensor.dtype).removeprefix("torch.")]).reshape(tensor.shape)


def _torch_settings(source: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    nn = sys.modules["torch"].nn
    for path, module in source.named_modules() if isinstance(source, nn.Module) else ():
        own: dict[str, Any] = {"class": type(module).__name__}
        if isinstance(module, nn.RNN | nn.RNNCell):
            own["activation"] = module.nonlinearity
        elif isinstance(module, nn.LayerNorm):
            own = {"class": "LayerNorm", "epsilon": module.eps}
        for id, _ in module.named_parameters(path, recurse=False):
            yield id, own
