"""Batches and the training loop of both PyTorch programs."""

import random

import torch
from torch import nn

from benchmarks.peer import prepare_pytorch
from benchmarks.pronunciation.task import BATCH, CLIP, RATE


def groups(words):
    """Batches of equally long words: they need no packing, which is slower on a CPU."""
    by_length = {}
    for n in random.sample(range(len(words)), len(words)):
        by_length.setdefault(len(words[n]), []).append(n)
    found = [own[n : n + BATCH] for own in by_length.values() for n in range(0, len(own), BATCH)]
    return random.sample(found, len(found))


def fit(model, words, sounds, epochs):
    prepare_pytorch()
    words, sounds = list(map(torch.tensor, words)), list(map(torch.tensor, sounds))
    optimizer = torch.optim.Adam(model.parameters(), RATE, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(groups(words)))
    for _ in range(epochs):
        for group in groups(words):
            loss = model(torch.stack([words[n] for n in group], 1), [sounds[n] for n in group])
            optimizer.zero_grad()
            (loss / len(group)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), CLIP, foreach=True)
            optimizer.step()
            schedule.step()


@torch.inference_mode()
def predict(model, words):
    found = {}
    for group in groups(words):
        found |= zip(group, model.decode(torch.tensor([words[n] for n in group]).T), strict=True)
    return [found[n] for n in range(len(words))]
