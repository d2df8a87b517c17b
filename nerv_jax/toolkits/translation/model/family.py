"""How `load_model`, `convert` and `average` find a translation model among bare arrays."""

from pathlib import Path
from typing import TYPE_CHECKING

from nerv_jax.errors import FormatError
from nerv_jax.files.paths import PathLike
from nerv_jax.formats.arrays import Arrays
from nerv_jax.formats.models import Family, Source
from nerv_jax.formats.orbax.structure import Structure

if TYPE_CHECKING:
    from nerv_jax.model import Model
    from nerv_jax.params.repo import ParamRepo

_FORMATS = ("npz", "marian")
_OPTIONS = "special:model.yml"


def _read_model(path: Path) -> "Model":
    from nerv_jax.toolkits.translation.model.archive import read_model

    return read_model(path)


def _model_arrays(model: "Model") -> "ParamRepo":
    from nerv_jax.toolkits.translation.model.archive import model_arrays

    return model_arrays(model)


class _Needed(Structure):
    """A structure without which the arrays would be another model."""

    def fits(self, arrays: Arrays, *, same_values: bool) -> bool:
        fits = super().fits(arrays, same_values=same_values)
        if not (fits or same_values):
            raise FormatError(
                "The options beside the model change its weights, and would be lost. Convert it "
                "unchanged to a new .npz first, which needs none, and go on from that."
            )
        return fits


def _to_rebuild(path: PathLike, name: str, source: Source) -> Structure | None:
    """The structure of a model that lacks its file's other members, or needs those beside it."""
    beside = (source.path.with_name(source.path.name + suffix) for suffix in (".json", ".yml"))
    has_options = _OPTIONS in source.arrays.entries  # these come before those beside the file
    may_matter = source.format == "orbax" or (not has_options and any(map(Path.exists, beside)))
    structure = source.structure() if may_matter else None
    if structure is None or "translation" not in structure.metadata:
        return None
    from nerv_jax.toolkits.translation.model.network import RIGHT_LEFT

    is_rescaled = structure.beside_whole_file and structure.metadata["translation"].get("rescaled")
    is_reversed = RIGHT_LEFT in structure.network["layers"] and not has_options
    if not (is_rescaled or is_reversed):
        return structure if name in _FORMATS and not structure.beside_whole_file else None
    if name not in _FORMATS:
        does = "scales its weights when it runs" if is_rescaled else "reads from right to left"
        raise FormatError(
            f"Cannot write {path}: {source.path} {does}, which its arrays do not tell. Convert it "
            "to a new .npz first, whose arrays are the whole model, and go on from that."
        )
    return _Needed(**vars(structure))


FAMILY = Family(
    formats=_FORMATS,
    signs=frozenset({"ff_state_W", "decoder_ff_state_W"}),
    records=frozenset({"history_errs", "uidx", _OPTIONS}),
    pickles=frozenset({"history_errs", "zipped_params"}),
    read_model=_read_model,
    model_arrays=_model_arrays,
    to_rebuild=_to_rebuild,
)
