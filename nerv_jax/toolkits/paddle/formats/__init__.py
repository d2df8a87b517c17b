"""PaddlePaddle v1: pass directories, v2 tars and merged models."""
