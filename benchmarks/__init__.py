"""Benchmarks. Their times of compiling are those of a first run."""

import os

os.environ.setdefault("NERV_JAX_CACHE", "off")
