"""Letters to sounds by CTC, with PyTorch."""

import itertools
import random

import torch
from torch import nn

from benchmarks.pronunciation.pytorch_loop import fit, predict
from benchmarks.pronunciation.task import EMBED, HIDDEN, LETTERS, SOUNDS


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(LETTERS, EMBED)
        self.lstm = nn.LSTM(EMBED, HIDDEN, bidirectional=True)
        self.out = nn.Linear(2 * HIDDEN, SOUNDS)

    def logits(self, words):
        return self.out(self.lstm(self.embed(words))[0])

    def forward(self, words, sounds):
        scores = self.logits(words).log_softmax(-1)
        lengths = [len(words)] * len(sounds), list(map(len, sounds))
        return nn.functional.ctc_loss(scores, torch.cat(sounds), *lengths, reduction="sum")

    def decode(self, words):
        paths = self.logits(words).argmax(-1).T.tolist()
        return [[id for id, _ in itertools.groupby(path) if id] for path in paths]


def run(words, sounds, test_words, epochs, seed):
    torch.manual_seed(seed)
    random.seed(seed)
    model = Model()
    fit(model, words, sounds, epochs)
    return predict(model, test_words)
