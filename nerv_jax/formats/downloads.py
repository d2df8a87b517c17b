"""The weights in a downloaded model folder, as the Hugging Face Hub lays one out."""

from pathlib import Path

from nerv_jax.errors import FormatError, listing

_USUAL_NAMES = (
    *("model.safetensors", "pytorch_model.bin", "flax_model.msgpack"),
    *("model.weights.h5", "tf_model.h5"),
)
_SUFFIXES = (
    ".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".msgpack", ".npz", ".keras", ".h5", ".hdf5",
    ".onnx",
)  # fmt: skip
_INDEX = ".index.json"
INDEXES = (_INDEX, ".weights.json")


def weights_file(folder: Path) -> Path | None:
    """The file or index that holds the folder's weights; None if it has no such file."""
    if (folder / "snapshots").is_dir() and (folder / "refs/main").is_file():  # the Hub's cache
        revision = (folder / "refs/main").read_text(errors="replace").strip()
        folder = folder / "snapshots" / revision if revision.isalnum() else folder
    names = {path.name for path in folder.glob("[!.]*") if not path.is_dir()}
    for name in (usual + end for usual in _USUAL_NAMES for end in ("", _INDEX)):
        if name in names:
            return folder / name
    found = sorted(name for name in names if name.endswith(INDEXES)) or sorted(
        name for name in names - {"training_args.bin"} if name.lower().endswith(_SUFFIXES)
    )
    if found and all("-of-" in name for name in found):
        raise FormatError(
            f"{folder} has shards ({listing(found, 2)}), but no *{_INDEX} that lists them. "
            "Download it too, or give load_params a list of all the shards."
        )
    if len(found) > 1:
        raise FormatError(f"{folder} holds several files of weights: {listing(found)}. Name one.")
    return folder / found[0] if found else None
