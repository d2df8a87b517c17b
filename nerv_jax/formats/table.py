"""The formats by name. It imports none of them, so that the command line can list them."""

from nerv_jax import toolkit_tables

# A `Format` and its suffixes. Recognition goes down this list, so formats with a sure sign and a
# light import come first.
FORMATS = {
    "torch": ("torch:FORMAT", ".pt", ".pth"),
    "keras": ("keras:FORMAT",),
    "npz": ("npz:FORMAT", ".npz"),
    "safetensors": ("safetensors:FORMAT", ".safetensors"),
    "msgpack": ("msgpack:FORMAT", ".msgpack"),
    "shards": ("shards:FORMAT",),
    "orbax": ("orbax:FORMAT", ".orbax"),
    "run": ("run_folder:FORMAT",),
    **toolkit_tables.FORMATS,
}
WRITABLE = [name for name in FORMATS if name not in ("torch", "keras", "shards", "run")]
