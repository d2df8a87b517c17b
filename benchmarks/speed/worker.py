"""One contender in a process of its own, so that memory and threads are its own too.

It answers each line on stdin with one timing, which lets the parent take turns among contenders.
"""

import json
import resource
import sys
import time
from collections.abc import Callable

from benchmarks.speed import jobs, work


def _build(contender: str, name: str, case: str, steps: int) -> Callable[[], object]:
    library, _, form = contender.partition(":")
    if case == "job":
        job = jobs.JOBS[name]
        return jobs.ours(job, steps) if library == "nerv" else jobs.pytorch(job, steps, form)
    shape = work.SHAPES[name]
    if library == "nerv":
        from benchmarks.speed import ours

        return ours.build(shape, case, steps, form or None)
    if library == "torch":
        from benchmarks.speed import pytorch

        return pytorch.build(shape, case, steps, form)
    if library == "flax":
        from benchmarks.speed import flax_way

        return flax_way.build(shape, case, steps)
    return _products(steps)


def _products(steps: int) -> Callable[[], object]:
    """Large square products at the training precision: the rate that no step can pass."""
    import jax
    import jax.numpy as jnp

    dtype = jnp.bfloat16 if jax.default_backend() == "gpu" else jnp.float32
    size = work.product_size(jax.default_backend())
    matrix = jax.random.normal(jax.random.key(0), (size, size), dtype) / size**0.5
    chain = jax.jit(lambda m: jax.lax.fori_loop(0, steps, lambda _, x: x @ m, m))
    return lambda: chain(matrix).block_until_ready()


def _peak_bytes(contender: str) -> int:
    if contender.startswith("torch"):
        import torch

        on_device = torch.cuda.is_available() and torch.cuda.max_memory_allocated()
    else:
        import jax

        on_device = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    unit = 1 if sys.platform == "darwin" else 1024
    return on_device or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def main(contender: str, shape: str, case: str, steps: str) -> None:
    run = _build(contender, shape, case, int(steps))
    for _ in sys.stdin:
        started = time.perf_counter()
        run()
        seconds = time.perf_counter() - started
        print(json.dumps({"seconds": seconds, "bytes": _peak_bytes(contender)}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
