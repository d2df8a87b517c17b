"""The work that every contender does: one step of a two-layer recurrent language model."""

from typing import NamedTuple

import numpy as np

DROPOUT = 0.5
CLIP_NORM = 5.0
LEARNING_RATE = 0.1
LAYERS = 2
SAMPLES = 1024
SENTENCE_LENGTHS = (5, 40)


class Shape(NamedTuple):
    hidden: int
    vocabulary: int
    batch: int
    chunk: int

    @property
    def frames(self) -> int:
        return self.batch * self.chunk


SHAPES = {
    "small": Shape(200, 10_000, 20, 20),
    "medium": Shape(650, 10_000, 20, 35),
    "large": Shape(1_500, 10_000, 20, 35),
    "wide": Shape(1_024, 32_768, 128, 128),
    "char": Shape(512, 128, 64, 256),
    "small-chunk-x10": Shape(200, 10_000, 20, 200),
    "small-vocabulary-x10": Shape(200, 100_000, 20, 20),
    "250k-words": Shape(512, 250_000, 128, 128),
    "tiny": Shape(16, 50, 4, 5),
}


def flops(shape: Shape, case: str) -> float:
    """Of the matrix products in one step; the backward pass has two for each forward one."""
    gates = 3 if case == "gru" else 4
    words = SAMPLES if case == "sampled" else shape.vocabulary
    weights = LAYERS * 2 * gates * shape.hidden**2 + shape.hidden * words
    return 2.0 * shape.frames * weights * (1 if case == "evaluation" else 3)


def tokens(shape: Shape, steps: int) -> np.ndarray:
    """Ids for `steps` chunks, by Zipf's law like words."""
    uniform = np.random.default_rng(0).random(steps * shape.frames + 1)
    return np.expm1(uniform * np.log1p(shape.vocabulary - 1)).astype(np.int32)


def chunks(shape: Shape, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """Inputs and targets `[steps, chunk, batch]`, as `chunk_stream` cuts them."""
    ids = tokens(shape, steps)
    inputs, targets = (
        part.reshape(shape.batch, steps, shape.chunk).transpose(1, 2, 0)
        for part in (ids[:-1], ids[1:])
    )
    return inputs, targets


def product_size(backend: str) -> int:
    """The side of the square matrices that measure the machine's rate."""
    return 8192 if backend == "gpu" else 1536
