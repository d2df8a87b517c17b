"""PaddlePaddle v1: pass directories, v2 tars and merged models."""

from nerv_jax.toolkits.paddle.formats.archive import FORMAT_TAR
from nerv_jax.toolkits.paddle.formats.directory import FORMAT
from nerv_jax.toolkits.paddle.formats.merged import FORMAT_MERGED
from nerv_jax.toolkits.paddle.formats.pairing import paddle_model

__all__ = ["FORMAT", "FORMAT_MERGED", "FORMAT_TAR", "paddle_model"]
