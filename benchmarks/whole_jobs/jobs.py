"""The jobs, and their data."""

from typing import NamedTuple

import numpy as np

RATE = 0.01


class Job(NamedTuple):
    """With `classes`, the network reads in both directions and labels each whole sequence."""

    cell: str
    inputs: int
    width: int
    layers: int
    outputs: int
    sequences: int
    lengths: tuple[int, int]
    batch: int
    epochs: int
    classes: bool = False


JOBS = {
    "glance": Job("GRU", 4, 32, 1, 1, 256, (20, 60), 32, 3),
    "sensors": Job("LSTM", 6, 64, 2, 3, 1024, (30, 300), 32, 5),
    "rivers": Job("LSTM", 12, 128, 1, 1, 1024, (365, 365), 64, 5),
    "gestures": Job("GRU", 8, 48, 1, 4, 1024, (10, 120), 32, 4, classes=True),
}


def data(job: Job):
    """Noise, with targets that need memory: a channel's recent sum, or the channel of the largest
    total. The first batch's worth is held out."""
    rng = np.random.default_rng(0)
    lengths = rng.integers(*job.lengths, job.sequences, endpoint=True)
    xs = [rng.standard_normal((length, job.inputs), np.float32) for length in lengths]
    if job.classes:
        return xs, [x[:, : job.outputs].sum(0).argmax() for x in xs]
    totals = (np.pad(x[:, : job.outputs].cumsum(0), ((4, 0), (0, 0))) for x in xs)
    return xs, [(total[4:] - total[:-4]) / 2 for total in totals]
