"""A loss and its gradients over PyTorch cells: `nj.torch.scan`, the Python loop, `torch.compile`.

The Python loop gets the better of one thread and all. `torch.compile` takes the cell, since on the
whole loop it would write out every step, for each length anew.
"""

import functools
import shutil
import time
from typing import Any

import torch
from torch import nn

import nerv_jax as nj
from benchmarks.loops import race, row, summary

# Width, batch and steps.
SHAPES = [(32, 16, 200), (64, 16, 100), (128, 16, 100)]
INPUTS = 32


class LSTM(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.cell = nn.LSTMCell(INPUTS, width)

    def forward(self, carry: Any, x: Any) -> Any:
        carry = self.cell(x, carry)
        return carry, carry[0]


class GRU(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.cell = nn.GRUCell(INPUTS, width)

    def forward(self, carry: Any, x: Any) -> Any:
        h = self.cell(x, carry[0])
        return (h,), h


class NormedGate(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear, self.norm = nn.Linear(INPUTS + width, 2 * width), nn.LayerNorm(2 * width)

    def forward(self, carry: Any, x: Any) -> Any:
        gate, new = self.norm(self.linear(torch.cat([x, carry[0]], -1))).chunk(2, -1)
        h = torch.lerp(carry[0], new.tanh(), gate.sigmoid())
        return (h,), h


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, voltage: Any) -> Any:
        context.save_for_backward(voltage)
        return (voltage > 0).float()

    @staticmethod
    def backward(context: Any, error: Any) -> Any:
        return error / (1 + 10 * context.saved_tensors[0].abs()) ** 2


class Spiking(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.input, self.recurrent = nn.Linear(INPUTS, width), nn.Linear(width, width, bias=False)

    def forward(self, carry: Any, x: Any) -> Any:
        voltage, spikes = carry
        voltage = 0.9 * voltage + self.input(x) + self.recurrent(spikes) - spikes.detach()
        spikes = Spike.apply(voltage - 1)
        return (voltage, spikes), spikes


def python_loop(cell: Any, carry: Any, xs: Any) -> Any:
    ys = []
    for x in xs.unbind():
        carry, y = cell(carry, x)
        ys.append(y)
    return carry, torch.stack(ys)


def gradients(scan: Any, cell: Any, carry: Any, xs: Any, threads: int) -> Any:
    if threads != torch.get_num_threads():
        torch.set_num_threads(threads)
    return torch.autograd.grad(scan(cell, carry, xs)[1].square().mean(), list(cell.parameters()))


def seconds(function: Any, *arguments: Any) -> float:
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


def table(turns: int) -> None:
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    names = "ours, ms", "Python loop, ms", "ratio", "`torch.compile`, ms", "ratio"
    row(
        "cell", "width", "batch", "steps", *names, "first call, s", "a new length, ms", heading=True
    )
    ratios, threads = [], torch.get_num_threads()
    for kind, states in ((LSTM, 2), (GRU, 1), (NormedGate, 1), (Spiking, 2)):
        for width, batch, steps in SHAPES:
            cell, xs = kind(width), torch.randn(steps, batch, INPUTS)
            # With gradients, as all later carries, or the compiler would take each cell twice.
            carry = tuple(torch.zeros(batch, width, requires_grad=True) for _ in range(states))
            ways = {
                "ours": (nj.torch.scan, cell, threads),
                "all": (python_loop, cell, threads),
                "one": (python_loop, cell, 1),
            }
            if (width, batch, steps) == SHAPES[1] and shutil.which("g++"):  # it compiles slowly
                ways["compiled"] = python_loop, torch.compile(cell), threads
            runs = {
                way: functools.partial(gradients, scan, own, carry, xs, count)
                for way, (scan, own, count) in ways.items()
            }
            first = seconds(runs["ours"])
            other = 1000 * seconds(gradients, nj.torch.scan, cell, carry, xs[7:], threads)
            for ours, plain in zip(runs["ours"](), runs["all"](), strict=True):
                assert (ours - plain).norm() <= 1e-2 * plain.norm(), kind  # a spike may flip
            ms = race(runs, turns)
            loop = min(ms["all"], ms["one"])
            ratios.append(loop / ms["ours"])
            compiled = (
                (ms["compiled"], ms["compiled"] / ms["ours"]) if "compiled" in ms else ("", "")
            )
            row(
                kind.__name__,
                width,
                batch,
                steps,
                ms["ours"],
                loop,
                ratios[-1],
                *compiled,
                first,
                other,
            )
    summary(ratios, "Against the Python loop")
