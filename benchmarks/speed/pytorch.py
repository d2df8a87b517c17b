"""The peer: `torch.nn.LSTM` and `GRU`, on cuDNN or oneDNN."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from benchmarks.peer import prepare_pytorch
from benchmarks.speed import work

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class _Model(nn.Module):
    def __init__(self, shape: work.Shape, case: str, sparse: bool) -> None:
        super().__init__()
        self.embed = nn.Embedding(shape.vocabulary, shape.hidden, sparse=sparse)
        nn.init.uniform_(self.embed.weight, -0.1, 0.1)
        cell = nn.GRU if case == "gru" else nn.LSTM
        self.rnn = cell(shape.hidden, shape.hidden, work.LAYERS, dropout=work.DROPOUT)
        self.drop = nn.Dropout(work.DROPOUT)
        self.out = nn.Linear(shape.hidden, shape.vocabulary)

    def forward(self, inputs: Any, targets: Any, state: list[Any]) -> Any:
        hidden, new = self.rnn(self.drop(self.embed(inputs)), state if len(state) > 1 else state[0])
        logits = self.out(self.drop(hidden)).flatten(0, 1)
        loss = nn.functional.cross_entropy(logits, targets.flatten(), reduction="sum")
        return loss / inputs.shape[1], new if len(state) > 1 else [new]


def build(shape: work.Shape, case: str, steps: int, form: str) -> Callable[[], object]:
    """`form` is "usual", "tuned" (float32), "bfloat16" or "float16".

    Beyond "usual", a CPU gets sparse embedding gradients and clipping folded into the update,
    and a GPU gets fused SGD and the whole step in a CUDA graph.
    """
    prepare_pytorch()
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True
    torch.backends.cudnn.benchmark = True
    is_tuned, is_training = form != "usual", case != "evaluation"
    by_rows = is_tuned and DEVICE == "cpu" and shape.vocabulary > shape.frames
    model = _Model(shape, case, by_rows).to(DEVICE).train(is_training)
    parameters = list(model.parameters())
    optimizer = torch.optim.SGD(parameters, work.LEARNING_RATE, fused=is_tuned and not by_rows)
    data = [
        torch.tensor(part, dtype=torch.long, device=DEVICE) for part in work.chunks(shape, steps)
    ]
    inputs, targets = (part[0].clone().contiguous() for part in data)
    size = (work.LAYERS, shape.batch, shape.hidden)
    state = [torch.zeros(size, device=DEVICE) for _ in range(1 if case == "gru" else 2)]
    half = getattr(torch, form, None) if form.endswith("16") else None

    def step() -> None:
        with (
            torch.set_grad_enabled(is_training),
            torch.autocast(DEVICE, half, enabled=half is not None, cache_enabled=False),
        ):
            loss, new = model(inputs, targets, state)
        if is_training:
            optimizer.zero_grad()
            loss.backward()
            if by_rows:
                _update_by_rows(parameters)
            else:
                nn.utils.clip_grad_norm_(parameters, work.CLIP_NORM, foreach=is_tuned or None)
                optimizer.step()
        for old, value in zip(state, new, strict=True):
            old.copy_(value.detach())

    advance = in_graph(step) if is_tuned and DEVICE == "cuda" else step

    def run() -> None:
        for number in range(steps):
            inputs.copy_(data[0][number])
            targets.copy_(data[1][number])
            advance()
        if DEVICE == "cuda":
            torch.cuda.synchronize()

    return run


@torch.no_grad()
def _update_by_rows(parameters: list[Any]) -> None:
    gradients = [p.grad.coalesce() if p.grad.is_sparse else p.grad for p in parameters]
    norm = nn.utils.get_total_norm([g.values() if g.is_sparse else g for g in gradients]).item()
    rate = work.LEARNING_RATE * min(1.0, work.CLIP_NORM / norm)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.add_(gradient, alpha=-rate)


def in_graph(step: Callable[[], None]) -> Callable[[], None]:
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay
