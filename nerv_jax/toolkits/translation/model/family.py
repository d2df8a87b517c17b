"""How `load_model`, `convert` and `average` find a translation model among bare arrays."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from nerv_jax.errors import NervWarning
from nerv_jax.files.paths import PathLike
from nerv_jax.formats.models import Family, Source
from nerv_jax.formats.orbax.structure import Structure

if TYPE_CHECKING:
    from nerv_jax.graph.model import Model
    from nerv_jax.params.repo import ParamRepo

_FORMATS = ("npz", "marian")


def _read_model(path: Path) -> "Model":
    from nerv_jax.toolkits.translation.model.archive import read_model

    return read_model(path)


def _model_arrays(model: "Model") -> "ParamRepo":
    from nerv_jax.toolkits.translation.model.archive import model_arrays

    return model_arrays(model)


def _to_rebuild(path: PathLike, name: str, source: Source) -> Structure | None:
    """The structure of a model that lacks its file's other members, or was rescaled by them."""
    has_options_file = source.path.with_name(f"{source.path.name}.json").exists()
    structure = source.structure() if source.format == "orbax" or has_options_file else None
    if structure is None or "translation" not in structure.metadata:
        return None
    if not structure.beside_whole_file:
        return structure if name in _FORMATS else None
    if structure.metadata["translation"].get("rescaled"):
        if name in _FORMATS:
            return structure
        warnings.warn(
            f"{path} gets the weights as stored, but {source.path} scales them when it runs. For "
            "a file that needs no options beside it, use save_model(target, load_model(source)).",
            NervWarning,
            stacklevel=5,
        )
    return None


FAMILY = Family(
    formats=_FORMATS,
    signs=frozenset({"ff_state_W", "decoder_ff_state_W"}),
    records=frozenset({"history_errs", "uidx", "special:model.yml"}),
    read_model=_read_model,
    model_arrays=_model_arrays,
    to_rebuild=_to_rebuild,
)
