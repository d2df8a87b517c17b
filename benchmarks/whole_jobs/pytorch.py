"""One job with PyTorch. It prints the last validation loss, and a first prediction.

Batches are padded once, from sorted sequences. They are not packed, which is slower on a CPU, so a
backward layer also reads the little padding that is left.
"""

import sys

import torch
from torch import nn

from benchmarks.peer import prepare_pytorch
from benchmarks.whole_jobs.jobs import JOBS, RATE, data

prepare_pytorch()
torch.manual_seed(0)
job = JOBS[sys.argv[1]]
xs, ys = ([torch.tensor(one) for one in column] for column in data(job))
cells = getattr(nn, job.cell)(job.inputs, job.width, job.layers, bidirectional=job.classes)
head = nn.Linear(job.width * (1 + job.classes), job.outputs)


def batch(numbers):
    pad = nn.utils.rnn.pad_sequence
    targets = (torch.stack if job.classes else pad)([ys[n] for n in numbers])
    return pad([xs[n] for n in numbers]), pad([torch.ones(len(xs[n]), 1) for n in numbers]), targets


def predict(x, mask):
    frames = cells(x)[0]
    return head((frames * mask).sum(0) / mask.sum(0) if job.classes else frames)


def loss(x, mask, targets):
    if job.classes:
        return nn.functional.cross_entropy(predict(x, mask), targets)
    return ((predict(x, mask) - targets) ** 2 * mask).sum() / (job.outputs * mask.sum())


order = sorted(range(job.batch, job.sequences), key=lambda n: len(xs[n]))
train = [batch(order[first : first + job.batch]) for first in range(0, len(order), job.batch)]
valid = batch(range(job.batch))
optimizer = torch.optim.Adam([*cells.parameters(), *head.parameters()], RATE, fused=True)
for _ in range(job.epochs):
    for number in torch.randperm(len(train)):
        optimizer.zero_grad()
        loss(*train[number]).backward()
        optimizer.step()
    with torch.inference_mode():
        valid_loss = float(loss(*valid))
with torch.inference_mode():
    print(valid_loss, float(predict(*batch([0])[:2]).sum()))
