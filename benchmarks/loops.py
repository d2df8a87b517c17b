"""Times single loops, forward and backward, and prints Markdown tables.

The contenders of a row take turns in one process; a time is the median of their turns.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import nerv_jax as nj
from benchmarks.peer import prepare_pytorch

# Width, batch and steps.
LAYERS = [
    (32, 16, 500), (64, 32, 200), (128, 1, 500), (128, 32, 100), (224, 20, 20), (320, 16, 200),
    (672, 20, 35), (512, 64, 64), (24, 4, 300), (100, 3, 100), (650, 1, 50),
]  # fmt: skip
CELL_SHAPES = [(64, 16, 200), (96, 8, 200), (128, 32, 100)]
BLOCKS = 24
# The first layer of a block, the widths of the block, and the steps and batch.
BLOCK_ARRAYS = [
    ("Affine", (16, 32, 8), (16, 1)), ("Affine", (31, 256, 40), (1024, 1)),
    ("Affine", (128, 512, 64), (1024, 1)), ("GRU", (16, 32, 16), (50, 16)),
]  # fmt: skip
TURN_SECONDS = 0.08


def light_gru(w: Any, h: Any, x: Any) -> Any:
    """Ravanelli et al. (2018), without the batch norm."""
    update, new = jnp.split(x @ w["input"] + h @ w["state"] + w["bias"], 2, -1)
    update = jax.nn.sigmoid(update)
    return update * h + (1 - update) * jax.nn.relu(new)


def two_stage(w: Any, h: Any, x: Any) -> Any:
    """The first GRU (Cho et al., 2014), whose second product waits for its reset gate."""
    reset, update = jnp.split(jax.nn.sigmoid(x @ w["input"] + h @ w["state"] + w["bias"]), 2, -1)
    new = jnp.tanh(jnp.concatenate([x, reset * h], -1) @ w["second"])
    return update * h + (1 - update) * new


def layer_norm(w: Any, h: Any, x: Any) -> Any:
    sums = x @ w["input"] + h @ w["state"]
    sums = (sums - sums.mean(-1, keepdims=True)) * lax.rsqrt(sums.var(-1, keepdims=True) + 1e-5)
    update, new = jnp.split(sums * w["gain"] + w["bias"], 2, -1)
    return h + jax.nn.sigmoid(update) * (jnp.tanh(new) - h)


def four_heads(w: Any, h: Any, x: Any) -> Any:
    """A block-diagonal recurrent weight, as in sLSTM."""
    sums = jnp.einsum("bhi,hio->bho", h.reshape(len(h), 4, -1), w["heads"])
    sums += (x @ w["input"] + w["bias"]).reshape(sums.shape)
    update, new = (part.reshape(h.shape) for part in jnp.split(sums, 2, -1))
    return h + jax.nn.sigmoid(update) * (jnp.tanh(new) - h)


def race(runs: dict[str, Callable[[], object]], turns: int) -> dict[str, float]:
    """Milliseconds a call. Each turn starts with a call that is not timed."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(turns):
        for name, run in runs.items():
            jax.block_until_ready(run())
            started, calls = time.perf_counter(), 0
            while time.perf_counter() - started < TURN_SECONDS:
                jax.block_until_ready(run())
                calls += 1
            times[name].append(1000 * (time.perf_counter() - started) / calls)
    return {name: statistics.median(own) for name, own in times.items()}


def compiled(function: Callable[..., Any], *arguments: Any) -> tuple[Callable[[], object], float]:
    """The call of `function`'s gradient for all arguments, and the seconds that compiling took."""
    gradient = jax.grad(lambda *given: (function(*given) ** 2).sum(), range(len(arguments)))
    started = time.perf_counter()
    program = jax.jit(gradient).lower(*arguments).compile()
    return lambda: program(*arguments), time.perf_counter() - started


def drawn(*shape: int) -> jax.Array:
    """A weight, or with three axes frames."""
    scale = shape[-2] ** -0.5 if len(shape) == 2 else 1
    return jnp.asarray(np.random.default_rng(shape).normal(0, scale, shape), jnp.float32)


def layers(turns: int) -> None:
    import torch

    prepare_pytorch()
    row("width", "batch", "steps", "ours, ms", "GFLOP/s", "PyTorch, ms", "ratio", heading=True)
    ratios = []
    for width, batch, steps in LAYERS:
        x, weight = drawn(steps, batch, width), drawn(width, 4 * width)
        ours, _ = compiled(lambda *given: nj.lstm(*given)[0], x, weight, weight[::-1])
        peer = torch.nn.LSTM(width, width, bias=False)
        frames = torch.tensor(np.asarray(x), requires_grad=True)

        def theirs(peer: Any = peer, frames: Any = frames) -> object:
            return torch.autograd.grad((peer(frames)[0] ** 2).sum(), [frames, *peer.parameters()])

        ms = race({"ours": ours, "torch": theirs}, turns)
        ratios.append(ms["torch"] / ms["ours"])
        rate = 48 * width**2 * batch * steps / ms["ours"] / 1e6
        row(width, batch, steps, ms["ours"], round(rate), ms["torch"], ratios[-1])
    summary(ratios[:8], "The first eight")


def cells(turns: int) -> None:
    names = "nj.scan, ms", "lax.scan, ms", "ratio", "more compile time, s"
    row("cell", "width", "batch", "steps", *names, heading=True)
    ratios = []
    for cell in (light_gru, two_stage, layer_norm, four_heads):
        for width, batch, steps in CELL_SHAPES:
            weights = {name: drawn(width, 2 * width) / 2 for name in ("input", "state")}
            weights |= {"bias": drawn(2 * width), "gain": drawn(2 * width)}
            weights |= {"second": drawn(2 * width, width)}
            weights |= {"heads": drawn(4, width // 4, width // 2) / width**0.5}
            runs, seconds = {}, {}
            for name, scan in (("ours", nj.scan), ("plain", lax.scan)):

                def outputs(w: Any, xs: Any, scan: Any = scan, cell: Any = cell) -> Any:
                    return scan(lambda h, x: (cell(w, h, x),) * 2, jnp.zeros(xs.shape[1:]), xs)[1]

                runs[name], seconds[name] = compiled(outputs, weights, drawn(steps, batch, width))
            ms = race(runs, turns)
            ratios.append(ms["plain"] / ms["ours"])
            more = round(seconds["ours"] - seconds["plain"], 2)
            row(cell.__name__, width, batch, steps, ms["ours"], ms["plain"], ratios[-1], more)
    summary(ratios, "All")


def blocks(turns: int) -> None:
    """Against blocks whose layers have different names, which makes them unequal."""
    names = "forward, ms", "ratio", "with gradients, ms", "ratio", "compile, s", "ratio"
    row("block", "frames", *names, heading=True)
    for kind, (dim_in, hidden, dim_out), frames in BLOCK_ARRAYS:
        first, last = getattr(nj.layers, kind)(dim_in, hidden), nj.layers.Affine(hidden, dim_out)
        forward, both, seconds = {}, {}, {}
        for name, numbers in (("ours", [0] * BLOCKS), ("apart", range(BLOCKS))):
            parts = ({f"a{n}": first, "b": nj.layers.Sigmoid(), "c": last} for n in numbers)
            network = nj.sequential(array=nj.BlockArray([nj.sequential(**own) for own in parts]))
            given = network.init(jax.random.key(0)), drawn(*frames, BLOCKS * dim_in)

            def outputs(params: Any, x: Any, network: Any = network) -> Any:
                return network.apply(params, [x])[0][0]

            forward[name] = functools.partial(jax.jit(outputs), *given)
            both[name], seconds[name] = compiled(outputs, *given)
        figures = (race(forward, turns), race(both, turns), seconds)
        pairs = (x for own in figures for x in (own["ours"], own["apart"] / own["ours"]))
        row(f"{kind} {dim_in}-{hidden}-{dim_out}", f"{frames[0]} × {frames[1]}", *pairs)


def row(*cells: object, heading: bool = False) -> None:
    texts = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells)
    print("|", " | ".join(texts), "|", flush=True)
    if heading:
        print("|---" * len(cells) + "|")


def summary(ratios: list[float], which: str) -> None:
    mean = statistics.geometric_mean(ratios)
    print(f"\n{which}: {mean:.2f} times as fast (geometric mean), and {min(ratios):.2f} at worst.")


def main() -> None:
    sections = {section.__name__: section for section in (layers, cells, blocks)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(sections)}; by default all")
    parser.add_argument("--turns", type=int, default=7)
    options = parser.parse_args()
    if unknown := set(options.sections) - set(sections):
        parser.error(f"no section {unknown.pop()}")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)
    for name in options.sections or sections:
        print(f"\n## {name}\n")
        sections[name](options.turns)


if __name__ == "__main__":
    main()
