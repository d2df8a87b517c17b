"""PaddlePaddle v1: its layers, config scripts, optimisers and model files."""
