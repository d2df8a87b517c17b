"""Letters to sounds by an encoder-decoder with attention, with PyTorch."""

import itertools
import random

import torch
from torch import nn

from benchmarks.pronunciation.pytorch_loop import fit, predict
from benchmarks.pronunciation.task import EMBED, HIDDEN, LETTERS, LONGEST, SOUNDS


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.letters = nn.Embedding(LETTERS, EMBED)
        self.encoder = nn.LSTM(EMBED, HIDDEN // 2, bidirectional=True)
        self.sounds = nn.Embedding(SOUNDS, EMBED)
        self.decoder = nn.LSTM(EMBED, HIDDEN)
        self.head = nn.Sequential(
            nn.Linear(2 * HIDDEN, HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, SOUNDS)
        )

    def encode(self, words):
        return self.encoder(self.letters(words))[0].transpose(0, 1)

    def logits(self, memory, fed, state=None):
        query, state = self.decoder(self.sounds(fed), state)
        query = query.transpose(0, 1)
        context = (query @ memory.mT * HIDDEN**-0.5).softmax(-1) @ memory
        return self.head(torch.cat([query, context], -1)), state

    def forward(self, words, sounds):
        wanted = nn.utils.rnn.pad_sequence(sounds, padding_value=-100)
        fed = nn.functional.pad(wanted[:-1].clamp(min=0), (0, 0, 1, 0))
        logits = self.logits(self.encode(words), fed)[0].flatten(0, 1)
        return nn.functional.cross_entropy(logits, wanted.T.flatten(), reduction="sum")

    def decode(self, words):
        memory, state, ids = self.encode(words), None, [torch.zeros_like(words[:1])]
        ended = torch.zeros_like(ids[0], dtype=torch.bool)
        while len(ids) <= LONGEST and not ended.all():
            logits, state = self.logits(memory, ids[-1], state)
            ids.append(logits.argmax(-1).T)
            ended |= ids[-1] == 0
        return [list(itertools.takewhile(bool, own)) for own in torch.cat(ids[1:]).T.tolist()]


def run(words, sounds, test_words, epochs, seed):
    torch.manual_seed(seed)
    random.seed(seed)
    model = Model()
    fit(model, words, [[*ids, 0] for ids in sounds], epochs)
    return predict(model, test_words)
