"""The attentional GRU translation models of dl4mt, Nematus, Amun and Marian."""

from nerv_jax.formats.translation.archive import model_arrays, read_model

__all__ = ["model_arrays", "read_model"]
