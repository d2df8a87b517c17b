"""Checks and times nerv_jax on a GPU within ten minutes, and writes each result as it comes."""

import argparse
import os
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import TextIO

# Seconds for each section, which also gets what those before it left over.
SECTIONS = {"devices": 30, "checks": 90, "shapes": 190, "tuning": 110, "cell": 70, "recipe": 90}


def run_section(command: list[str], seconds: float, file: TextIO) -> str | None:
    """Copy a process's lines to `file` and to the screen; say why, if it did not finish."""
    # JAX and PyTorch share the card, and nothing may profit from compilations of an earlier run.
    changes = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "JAX_COMPILATION_CACHE_DIR": ""}
    environment = os.environ | changes | {"PYTHONUNBUFFERED": "1"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        copier = threading.Thread(target=lambda: [_write(line, file) for line in process.stdout])
        copier.start()
        try:
            return "It failed." if process.wait(max(seconds, 0)) else None
        except subprocess.TimeoutExpired:
            return "It ran out of time."
        finally:
            process.kill()
            copier.join()


def _write(text: str, file: TextIO) -> None:
    for place in (file, sys.stdout):
        print(text, end="", file=place, flush=True)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = list(SECTIONS)[1:]
    parser.add_argument("--sections", nargs="+", choices=names, default=names)
    parser.add_argument("--ptb", type=Path, help="a folder with ptb.train.txt and ptb.valid.txt")
    parser.add_argument("--out", type=Path, default=Path("build/gpu-report.md"), help="appended to")
    parser.add_argument("--rehearse", action="store_true", help="at tiny sizes, on any device")
    options = parser.parse_args(arguments)
    chosen = [name for name in SECTIONS if name in ("devices", *options.sections)]
    for name in ("ptb.train.txt", "ptb.valid.txt") if "recipe" in chosen else ():
        if not options.ptb or not (options.ptb / name).is_file():
            parser.error(f"the recipe needs {name}. Give its folder as --ptb, or other --sections.")
    passed = ["--rehearse"] * options.rehearse + [f"--ptb={options.ptb}"]
    stretch = sum(SECTIONS.values()) / sum(SECTIONS[name] for name in chosen)
    stretch *= 10 if options.rehearse else 1  # which may run on a slow and busy machine
    options.out.parent.mkdir(parents=True, exist_ok=True)
    deadline, unfinished = time.monotonic(), []
    with options.out.open("a", encoding="utf-8") as file:
        for name in chosen:
            deadline += stretch * SECTIONS[name]
            command = [sys.executable, "-m", "benchmarks.gpu.sections", name, *passed]
            if fault := run_section(command, deadline - time.monotonic(), file):
                if name == "devices":
                    sys.exit("Nothing was measured.")
                _write(f"\n**The section {name!r} is incomplete. {fault}**\n", file)
                unfinished.append(name)
    if unfinished:
        sys.exit(f"Incomplete: {', '.join(unfinished)}. Any errors are above.")


if __name__ == "__main__":
    main()
