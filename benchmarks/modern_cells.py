"""Times sLSTM, mLSTM, minGRU and RG-LRU, forward and backward, and prints Markdown tables.

The mLSTM also races its authors' plain PyTorch forms, from their package `mlstm_kernels`.
"""

import argparse
import functools
from typing import Any

import jax
import numpy as np

import nerv_jax as nj
from benchmarks.loops import compiled, drawn, race, row, summary
from benchmarks.peer import prepare_pytorch

HEADS = 4
# Width, batch and steps.
SHAPES = [(128, 32, 100), (512, 16, 128)]
# A head's width, batch and steps. The authors' chunks need a multiple of 64 steps.
MLSTM_SHAPES = [(16, 32, 64), (32, 16, 256), (64, 8, 512), (128, 4, 256), (64, 1, 2048)]
CELLS = {
    "LSTM": lambda width: nj.layers.LSTM(width, width),
    "SLSTM": lambda width: nj.layers.SLSTM(width, width, HEADS),
    "MLSTM": lambda width: nj.layers.MLSTM(width, width, HEADS),
    "MinGRU": lambda width: nj.layers.MinGRU(width, width),
    "RGLRU": lambda width: nj.layers.RGLRU(width, HEADS),
    "CausalConv": nj.layers.CausalConv,
}
PEERS = [
    f"{form}--native_{way}" for form in ("chunkwise", "parallel") for way in ("autograd", "custbw")
]


def outputs(network: nj.Network, reference: bool, params: Any, *inputs: Any) -> Any:
    return network.apply(params, inputs, tuning=nj.Tuning(reference=reference))[0][0]


def cells(turns: int) -> None:
    """Against the same step in `lax.scan`."""
    row("cell", "width", "batch", "steps", "ours, ms", "lax.scan, ms", "ratio", heading=True)
    for name, make in CELLS.items():
        for width, batch, steps in SHAPES:
            network = nj.sequential(cell=make(width))
            given = network.init(jax.random.key(0)), drawn(steps, batch, width)
            runs = {
                reference: compiled(functools.partial(outputs, network, reference), *given)[0]
                for reference in (False, True)
            }
            ours, plain = race(runs, turns).values()
            row(name, width, batch, steps, ours, plain, plain / ours)


def mlstm(turns: int) -> None:
    """From the same queries, keys, values and gates, against the fastest of `PEERS`."""
    import torch
    from mlstm_kernels.torch import get_mlstm_kernel

    prepare_pytorch()
    names = "ours, ms", "authors', ms", "their fastest form", "ratio"
    row("head width", "batch", "steps", *names, heading=True)
    ratios = []
    for width, batch, steps in MLSTM_SHAPES:
        network = nj.sequential(cell=nj.layers.MLSTM(None, HEADS * width, HEADS))
        params = network.init(jax.random.key(0))
        inputs = [*drawn(3, steps, batch, HEADS * width), drawn(steps, batch, 2 * HEADS)]
        ours = functools.partial(outputs, network, False, params)
        arrays = [x.reshape(steps, batch, HEADS, width) for x in inputs[:3]]
        arrays += np.split(inputs[3] + params["cell.gate_bias"], 2, -1)
        tensors = [torch.tensor(np.moveaxis(x, 0, 2).copy(), requires_grad=True) for x in arrays]

        def theirs(kernel: Any, tensors: Any = tensors) -> object:
            return torch.autograd.grad((kernel(*tensors) ** 2).sum(), tensors)

        kernels = {name: get_mlstm_kernel(name) for name in PEERS}
        expected = kernels[PEERS[0]](*tensors).detach().permute(2, 0, 1, 3).flatten(2)
        np.testing.assert_allclose(ours(*inputs), expected, rtol=2e-3, atol=2e-3)
        if steps > 512:  # the forms that are quadratic in the steps lose, and slowly
            kernels = {name: kernels[name] for name in PEERS[:2]}
        runs = {name: functools.partial(theirs, kernel) for name, kernel in kernels.items()}
        ms = race({"ours": compiled(ours, *inputs)[0], **runs}, turns)
        best = min(runs, key=ms.__getitem__)
        ratios.append(ms[best] / ms["ours"])
        row(width, batch, steps, ms["ours"], ms[best], best, ratios[-1])
    summary(ratios, "All")


def main() -> None:
    sections = {"cells": cells, "mlstm": mlstm}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=sections)
    parser.add_argument("--turns", type=int, default=5)
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    for name in [options.only] if options.only else sections:
        print(f"\n## {name}\n")
        sections[name](options.turns)


if __name__ == "__main__":
    main()
