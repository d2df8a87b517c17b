"""Times `nj.accelerate` and `nj.torch.scan`, with gradients, and prints Markdown tables.

The contenders of a row take turns in one process; a time is the median of their turns.
"""

import argparse
import importlib
import os
import sys

SECTIONS = {"accelerate": "libraries", "torch": "torch_cells"}
# These spare PyTorch page faults. The C library reads them when a process starts.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=SECTIONS)
    parser.add_argument("--turns", type=int, default=7)
    options = parser.parse_args()
    if not ALLOCATOR.keys() <= os.environ.keys():
        os.execve(sys.executable, sys.orig_argv, ALLOCATOR | dict(os.environ))
    os.environ |= {"JAX_PLATFORMS": "cpu", "KERAS_BACKEND": "jax"}
    for name in [options.only] if options.only else SECTIONS:
        print(f"\n## {name}\n")
        importlib.import_module(f"benchmarks.guests.{SECTIONS[name]}").table(options.turns)


if __name__ == "__main__":
    main()
