"""What people train recurrent networks for today: Adam steps on a frame-wise squared error."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from benchmarks.peer import prepare_pytorch

RATE = 1e-3


class Job(NamedTuple):
    cell: str
    layers: int
    dim_in: int
    hidden: int
    dim_out: int
    batch: int
    chunk: int
    directions: int = 1

    def flops(self) -> float:
        """Of the matrix products in one step, counted as in `work.flops`."""
        wide = self.directions * self.hidden
        inputs = self.dim_in + (self.layers - 1) * wide + self.layers * self.hidden
        weights = (3 if self.cell == "GRU" else 4) * wide * inputs + wide * self.dim_out
        return 6.0 * self.batch * self.chunk * weights

    def data(self) -> list[np.ndarray]:
        rng, widths = np.random.default_rng(0), (self.dim_in, self.dim_out)
        return [rng.standard_normal((self.chunk, self.batch, n), np.float32) for n in widths]


JOBS = {
    "tiny": Job("LSTM", 1, 1, 32, 1, 16, 2048),
    "series": Job("LSTM", 2, 8, 64, 1, 32, 200),
    "agent": Job("GRU", 1, 64, 128, 8, 32, 128),
    "speech": Job("LSTM", 2, 40, 256, 40, 16, 200, directions=2),
}


def ours(job: Job, steps: int) -> Callable[[], object]:
    import jax
    import optax

    import nerv_jax as nj

    layers, width = {}, job.dim_in
    for number in range(job.layers):
        cell = getattr(nj.layers, job.cell)(width, job.hidden)
        layers[f"cell{number}"] = cell if job.directions == 1 else nj.layers.Bidirectional(cell)
        width = job.directions * job.hidden
    network = nj.sequential(**layers, out=nj.layers.Affine(width, job.dim_out))

    def loss(outputs: Any, targets: Any, _: Any) -> Any:
        return ((outputs - targets) ** 2).sum(-1)

    trainer = nj.Trainer(network, optax.adam(RATE), loss=loss, progress=False)
    state, batches = trainer.init(jax.random.key(0)), [nj.Batch(*job.data())] * steps
    return lambda: trainer.epoch(state, batches)


def pytorch(job: Job, steps: int, form: str) -> Callable[[], object]:
    """`form` is "tuned" (float32, fused Adam) or "bfloat16"."""
    import torch

    prepare_pytorch()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    kind = getattr(torch.nn, job.cell)
    cells = kind(job.dim_in, job.hidden, job.layers, bidirectional=job.directions > 1).to(device)
    out = torch.nn.Linear(job.directions * job.hidden, job.dim_out).to(device)
    rule = torch.optim.Adam([*cells.parameters(), *out.parameters()], RATE, fused=True)
    inputs, targets = (torch.from_numpy(array).to(device) for array in job.data())

    def run() -> float:
        for _ in range(steps):
            rule.zero_grad()
            with torch.autocast(device, torch.bfloat16, enabled=form == "bfloat16"):
                loss = ((out(cells(inputs)[0]) - targets) ** 2).sum()
            loss.backward()
            rule.step()
        return float(loss.detach())

    return run
