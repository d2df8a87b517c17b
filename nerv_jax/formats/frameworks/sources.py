"""Their arrays by id, from a live model, a nested checkpoint or a file."""

import os
import re
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nerv_jax.files.atomic import steadily
from nerv_jax.files.paths import PathLike
from nerv_jax.formats import registry
from nerv_jax.formats.flow import Flow
from nerv_jax.formats.frameworks import keras_models, nnx_modules, onnx_files, torch_modules
from nerv_jax.formats.frameworks.layouts import Module, Settings, Weights
from nerv_jax.params.dtypes import NUMBERS
from nerv_jax.params.trees import tree_to_repo


class Source(NamedTuple):
    """`settings` are, by id, what is known of an array's module beyond its weights.

    `unread` are the ids of sparse, quantised and other tensors that are no plain arrays.
    `modules` are given where the ids of the arrays do not tell them.
    """

    arrays: Weights
    settings: Settings
    flow: Flow
    unread: tuple[str, ...] = ()
    modules: list[Module] | None = None


def read_source(source: Any) -> Source:
    """Anything that `import_weights` takes."""
    keras, nnx = sys.modules.get("keras"), sys.modules.get("flax.nnx")
    if keras and isinstance(source, keras.Model):
        with tempfile.TemporaryDirectory() as folder:
            source.save(path := Path(folder, "model.keras"))
            found = read_source(path)
        settings, flow = keras_models.completed(source, found.settings, found.flow)
        return found._replace(settings=settings, flow=flow)
    if isinstance(source, str | os.PathLike):
        return steadily([source], lambda: _read_file(source))
    if (tensors := torch_tensors(source)) is not None:
        arrays = {id: _from_torch(tensor) for id, tensor in tensors.items() if _is_plain(tensor)}
        unread = tuple(id for id in tensors if id not in arrays)
        modules = dict(_torch_leaves(source, "Module"))
        settings = dict(torch_modules.settings_of(modules))
        return Source(arrays, settings, torch_modules.flow_of(modules), unread)
    arrays = {id: np.asarray(value) for id, value in tree_to_repo(pytree(source)).items()}
    if nnx and isinstance(source, nnx.Module):
        settings = dict(nnx_modules.settings_of(source, arrays))
        return Source(arrays, settings, nnx_modules.flow_of(source))
    notes = getattr(source, "metadata", None)
    notes = notes if isinstance(notes, Mapping) else {}
    settings = {id: own["keras"] for id, own in notes.items() if "keras" in own}
    return Source(arrays, settings, keras_models.noted_flow(settings))


def _read_file(path: PathLike) -> Source:
    found, format = registry.identify(path)
    if format == "onnx":
        weights, flow, unread, modules = onnx_files.read_layers(found)
        return Source(weights, {}, flow, unread, modules)
    with registry.open_arrays(path) as arrays:
        return read_source(arrays.to_repo())._replace(unread=arrays.unread)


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


def without_weight_norm(arrays: Weights) -> Weights:
    """With one array for each weight that PyTorch keeps as lengths and directions."""
    plain = dict(arrays)
    for id, lengths in arrays.items():
        found = re.fullmatch(r"(|.*[./])(weight_g|parametrizations\.weight\.original0)", id)
        other = id[:-1] + ("v" if id.endswith("g") else "1")
        if found and other in arrays and lengths.ndim in (0, arrays[other].ndim):
            directions = arrays[other].astype(np.promote_types(arrays[other].dtype, np.float32))
            axes = tuple(k for k, size in enumerate(lengths.shape) if size == 1) or None
            norms = np.sqrt(np.square(directions).sum(axes, keepdims=True))
            plain[f"{found[1]}weight"] = directions * (lengths.astype(norms.dtype) / norms)
            del plain[id], plain[other]
    return plain


def torch_tensors(source: Any) -> dict[str, Any] | None:
    """The tensors of a module, or at any depth of dicts and lists; None if there are none."""
    return (dict(_torch_leaves(source, "Tensor")) or None) if "torch" in sys.modules else None


def _torch_leaves(value: Any, kind: str, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    torch = sys.modules["torch"]
    if isinstance(value, torch.nn.Module if kind == "Module" else torch.Tensor):
        yield "/".join(path), value
    elif isinstance(value, torch.nn.Module):
        yield from _torch_leaves(value.state_dict(), kind, path)
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _torch_leaves(item, kind, (*path, str(key)))


def tied(source: Any) -> dict[str, str]:
    """For each id of a PyTorch tensor that an earlier id names too, that earlier one."""
    tensors = {id: x for id, x in (torch_tensors(source) or {}).items() if _is_plain(x)}
    places = {id: (x.data_ptr(), x.shape, x.stride()) for id, x in tensors.items()}
    firsts = {place: id for id, place in reversed(places.items())}
    return {id: firsts[place] for id, place in places.items() if firsts[place] != id}


def pytree(source: Any) -> Any:
    """An NNX module's parameters and running statistics, or else `source` itself."""
    nnx = sys.modules.get("flax.nnx")
    if nnx and isinstance(source, nnx.Module):
        return nnx.state(source, nnx.Any(nnx.Param, nnx.BatchStat))
    return source


def _from_torch(tensor: Any) -> np.ndarray:
    plain = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    data = plain.reshape(-1).view(sys.modules["torch"].uint8).numpy()
    return data.view(NUMBERS[str(tensor.dtype).removeprefix("torch.")]).reshape(tensor.shape)


def _is_plain(tensor: Any) -> bool:
    is_dense = tensor.layout == sys.modules["torch"].strided and not tensor.is_meta
    return is_dense and str(tensor.dtype).removeprefix("torch.") in NUMBERS
