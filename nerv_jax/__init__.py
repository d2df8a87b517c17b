"""Recurrent and block-structured networks in JAX. The public names are in `__init__.pyi`."""

from nerv_jax import late_names as _late_names

__version__ = "0.1.0"
__all__: list[str] = []

# Names load on first use, so that the command line starts without JAX.
__getattr__, __dir__ = _late_names.offering(__name__, __all__, _late_names.in_stub())
