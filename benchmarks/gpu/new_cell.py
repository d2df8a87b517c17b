"""A cell that neither library ships, the multiplicative LSTM (Krause and others, 2016), in both."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

import nerv_jax as nj
from benchmarks.speed import pytorch, work

Gradients = dict[str, np.ndarray]


def _arrays(shape: work.Shape) -> dict[str, np.ndarray]:
    rng, width = np.random.default_rng(0), shape.hidden
    columns = {"mx": width, "mh": width, "gx": 4 * width, "gm": 4 * width}
    arrays = {name: rng.normal(0, width**-0.5, (width, n)) for name, n in columns.items()}
    arrays["x"] = rng.normal(size=(shape.chunk, shape.batch, width))
    return {name: array.astype(np.float32) for name, array in arrays.items()}


def ours(shape: work.Shape, steps: int, precision: str) -> tuple[Callable[[], object], Gradients]:
    """A function that takes the gradients `steps` times, and their values."""

    def total(p: dict[str, Any]) -> Any:
        def step(state: Any, x: Any) -> Any:
            h, c = state
            mixed = (x @ p["mx"]) * (h @ p["mh"])
            i, f, g, o = jnp.split(x @ p["gx"] + mixed @ p["gm"], 4, -1)
            c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
            h = jax.nn.sigmoid(o) * jnp.tanh(c)
            return (h, c), h

        zeros = jnp.zeros_like(p["x"][0])
        hs = nj.scan(step, (zeros, zeros), p["x"], tuning=nj.Tuning(precision=precision))[1]
        return (hs**2).sum()

    gradients, given = jax.jit(jax.grad(total)), jax.device_put(_arrays(shape))

    def run() -> None:
        for _ in range(steps):
            results = gradients(given)
        jax.block_until_ready(results)

    return run, jax.device_get(gradients(given))


def _torch_step(h: Any, c: Any, for_mix: Any, for_gates: Any, mh: Any, gm: Any) -> Any:
    i, f, g, o = (for_gates + (for_mix * (h @ mh)) @ gm).float().chunk(4, -1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def peers(
    shape: work.Shape, steps: int, precision: str, compiler: str
) -> Iterator[tuple[str, Callable[[], object], Gradients]]:
    """The same with a name, for a compiled step whose input products are hoisted by hand.

    Compiling the unrolled chunk instead would take minutes.
    """
    device, step = pytorch.DEVICE, torch.compile(_torch_step, backend=compiler)
    p = {n: torch.tensor(x, device=device, requires_grad=True) for n, x in _arrays(shape).items()}
    narrow = precision == "bfloat16"
    found: list[Any] = []

    def gradients() -> None:
        # As later states need gradients, so must the first, or the step would compile twice.
        h, c = (torch.zeros_like(p["x"][0], requires_grad=True) for _ in range(2))
        hs, weights = [], [p[name].to(getattr(torch, precision)) for name in ("mh", "gm")]
        with torch.autocast(device, torch.bfloat16, enabled=narrow, cache_enabled=False):
            for frames in zip(p["x"] @ p["mx"], p["x"] @ p["gx"], strict=True):
                h, c = step(h, c, *frames, *weights)
                hs.append(h)
        found[:] = torch.autograd.grad((torch.stack(hs) ** 2).sum(), list(p.values()))

    def contender(name: str, once: Callable[[], None]) -> Any:
        def run() -> None:
            for _ in range(steps):
                once()
            if device == "cuda":
                torch.cuda.synchronize()

        run()
        return name, run, {id: x.cpu().numpy() for id, x in zip(p, found, strict=True)}

    yield contender("torch.compile", gradients)
    if device == "cuda":
        yield contender("torch.compile in a CUDA graph", pytorch.in_graph(gradients))
