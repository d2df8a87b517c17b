"""The sections of the GPU report. Each runs in a process of its own, and prints Markdown."""

import argparse
import contextlib
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import jax

import nerv_jax as nj
from benchmarks import device_checks
from benchmarks.speed import ours, work
from nerv_jax.train.trials import TOLERANCES


class Sizes(NamedTuple):
    """The first of the `shapes` also serves for the tuning choices and for the new cell."""

    shapes: tuple[str, ...] = ("medium", "small", "large", "wide", "char")
    steps: int = 200
    settings: tuple[str, ...] = ()
    torch_compiler: str = "inductor"
    is_rehearsal: bool = False
    ptb: Path = Path()


REHEARSAL = Sizes(("tiny",), 2, ("hidden=8", "num_layers=1"), "aot_eager", True)
_MOST_FLOPS = 1e14  # in one timing, which is under a second on a recent card


def devices(sizes: Sizes) -> None:
    import torch

    on_card = {"JAX": jax.default_backend() == "gpu", "PyTorch": torch.cuda.is_available()}
    if not sizes.is_rehearsal and (on_cpu := [name for name in on_card if not on_card[name]]):
        sys.exit(
            f"No GPU is seen by {' or by '.join(on_cpu)}, so the figures would mislead. Install "
            "CUDA builds of both: pip install '.[cuda13,peer]'."
        )
    title = "A rehearsal, whose figures mean nothing," if sizes.is_rehearsal else "nerv_jax"
    print(f"# {title} on {jax.devices()[0].device_kind}\n")
    versions = ", ".join(f"{name} {version(name)}" for name in ("nerv-jax", "jax", "torch"))
    print(f"{time.strftime('%Y-%m-%d %H:%M')}; {versions}")


def checks(sizes: Sizes) -> None:
    print("\n## Values and gradients against the reference\n")
    if not device_checks.steps_agree():
        sys.exit("A check failed.")


def shapes(sizes: Sizes) -> None:
    from benchmarks.speed import pytorch

    print("\n## A training step against PyTorch, in ms\n")
    print(
        "| shape | nerv_jax | PyTorch, usual | ratio | PyTorch, best | ratio |\n" + "|---" * 6 + "|"
    )
    best_forms = ["tuned"]
    if pytorch.DEVICE == "cuda":
        best_forms = ["float16", *device_checks.precisions()[1:]]
    ratios = []
    for name in sizes.shapes:
        shape = work.SHAPES[name]
        steps = min(sizes.steps, round(_MOST_FLOPS / work.flops(shape, "lstm")))
        own = _ms(ours.build(shape, "lstm", steps, None), steps)
        peer_steps = -(-steps // 4)  # it has no cost for each epoch that more steps would hide
        usual, *others = (
            _ms(pytorch.build(shape, "lstm", peer_steps, form), peer_steps)
            for form in ("usual", *best_forms)
        )
        best = min(usual, *others)
        ratios.append(best / own)
        figures = own, usual, usual / own, best, best / own
        print(f"| {name} |", " | ".join(f"{figure:.3g}" for figure in figures), "|")
    mean = statistics.geometric_mean(ratios)
    print(f"\nAgainst the best form: {mean:.2f} (geometric mean), and {min(ratios):.2f} at worst.")


def tuning(sizes: Sizes) -> None:
    shape = work.SHAPES[sizes.shapes[0]]
    print(f"\n## The gradients of the {sizes.shapes[0]} shape with each choice\n")
    network = nj.language_model(shape.vocabulary, shape.hidden, work.LAYERS, dropout=work.DROPOUT)
    batch = next(iter(nj.chunk_stream(work.tokens(shape, 1), shape.batch, shape.chunk)))
    with contextlib.redirect_stderr(sys.stdout):
        nj.Trainer(network, nj.optim.sgd(work.LEARNING_RATE)).tune(batch)


def cell(sizes: Sizes) -> None:
    from benchmarks.gpu import new_cell

    print("\n## A multiplicative LSTM, forward and backward, in ms\n")
    shape, precision = work.SHAPES[sizes.shapes[0]], device_checks.precisions()[-1]
    precision = "float32" if sizes.is_rehearsal else precision
    steps = -(-sizes.steps // 4)
    run, expected = new_cell.ours(shape, steps, precision)
    print(f"- nerv_jax, {precision}: {(own := _ms(run, steps)):.3g}")
    for name, run, found in new_cell.peers(shape, steps, precision, sizes.torch_compiler):
        error = device_checks.difference(found, expected)
        ms = _ms(run, steps)
        print(f"- {name}: {ms:.3g}, a ratio of {ms / own:.2f}; gradients differ by {error:.1e}")
        if not error <= TOLERANCES[precision]:
            sys.exit("The two sides do not compute the same cell.")


def recipe(sizes: Sizes) -> None:
    print("\n## One epoch of ptb-medium\n")
    perplexities = {}
    for precision in reversed(device_checks.precisions()):
        with tempfile.TemporaryDirectory() as scratch:
            (epoch,) = nj.train_language_model(
                sizes.ptb / "ptb.train.txt", sizes.ptb / "ptb.valid.txt",
                out=Path(scratch, "run"), config="ptb-medium",
                settings=["run.epochs=1", f"precision={precision}", *sizes.settings],
            )  # fmt: skip
        perplexities[precision] = epoch.valid_perplexity
        print(
            f"- {precision}: validation perplexity {epoch.valid_perplexity:.1f}, "
            f"{epoch.tokens_per_second:,.0f} tokens a second with compilation"
        )
    if "bfloat16" in perplexities:
        change = perplexities["bfloat16"] / perplexities["float32"] - 1
        print(f"- bfloat16 against float32: {change:+.2%}")


def _ms(run: Callable[[], object], steps: int) -> float:
    """The median of three timings, after one that compiles."""
    seconds = []
    for _ in range(4):
        started = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - started)
    return 1000 * statistics.median(seconds[1:]) / steps


if __name__ == "__main__":
    sections = {f.__name__: f for f in (devices, checks, shapes, tuning, cell, recipe)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("section", choices=sections)
    parser.add_argument("--ptb", type=Path, default=Path())
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args()
    sections[options.section](
        (REHEARSAL if options.rehearse else Sizes())._replace(ptb=options.ptb)
    )
