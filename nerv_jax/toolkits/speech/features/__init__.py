"""Speech features and frame labels: HTK files, Kaldi archives, script files and MLF."""

from nerv_jax.toolkits.speech.features.labels import read_labels
from nerv_jax.toolkits.speech.features.reading import read_features
from nerv_jax.toolkits.speech.features.writing import write_features

__all__ = ["read_features", "read_labels", "write_features"]
