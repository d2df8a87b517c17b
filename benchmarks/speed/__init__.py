"""Step times of nerv_jax beside PyTorch and Flax. Run `python -m benchmarks.speed --help`."""
