"""Times `nj.accelerate` and `nj.torch.scan`, with gradients, and prints Markdown tables.

The contenders of a row take turns in one process; a time is the median of their turns.
"""

import argparse
import importlib
import os

from benchmarks.peer import prepare_pytorch

SECTIONS = {"accelerate": "libraries", "torch": "torch_cells"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=SECTIONS)
    parser.add_argument("--turns", type=int, default=7)
    options = parser.parse_args()
    prepare_pytorch()
    os.environ |= {"JAX_PLATFORMS": "cpu", "KERAS_BACKEND": "jax"}
    # Or the workers that `torch.compile` starts would take a core from the rows that follow.
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    for name in [options.only] if options.only else SECTIONS:
        print(f"\n## {name}\n")
        importlib.import_module(f"benchmarks.guests.{SECTIONS[name]}").table(options.turns)


if __name__ == "__main__":
    main()
