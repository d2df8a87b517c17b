"""A spiking network in PyTorch, whose time loop is `nj.torch.scan`. It needs the extra `torch`.

It learns which of four patterns of firing rates made a spike train, of any length.
"""

import torch
from torch import nn

import nerv_jax as nj

INPUTS, NEURONS, CLASSES = 20, 64, 4


class Spike(torch.autograd.Function):
    """A step, with the gradient of a smooth one."""

    @staticmethod
    def forward(ctx, voltage):
        ctx.save_for_backward(voltage)
        return (voltage > 0).float()

    @staticmethod
    def backward(ctx, error):
        return error / (1 + 5 * ctx.saved_tensors[0].abs()) ** 2


class LeakyNeurons(nn.Module):
    def __init__(self):
        super().__init__()
        self.input, self.recurrent = nn.Linear(INPUTS, NEURONS), nn.Linear(NEURONS, NEURONS)

    def forward(self, carry, x):
        voltage, spikes = carry
        voltage = 0.9 * voltage * (1 - spikes.detach()) + self.input(x) + self.recurrent(spikes)
        spikes = Spike.apply(voltage - 1)
        return (voltage, spikes), spikes


torch.manual_seed(0)
rates = 0.1 + 0.2 * torch.rand(CLASSES, INPUTS)
neurons, readout = LeakyNeurons(), nn.Linear(NEURONS, CLASSES)
optimizer = torch.optim.Adam([*neurons.parameters(), *readout.parameters()], 0.005)
accuracies = []
for _ in range(120):
    labels, steps = torch.randint(CLASSES, (32,)), int(torch.randint(40, 80, ()))
    trains = torch.bernoulli(rates[labels].expand(steps, -1, -1))  # [time, batch, inputs]
    rest = torch.zeros(len(labels), NEURONS)
    _, spikes = nj.torch.scan(neurons, (rest, rest), trains)
    scores = readout(spikes.mean(0))
    optimizer.zero_grad()
    nn.functional.cross_entropy(scores, labels).backward()
    optimizer.step()
    accuracies.append((scores.argmax(1) == labels).float().mean())
accuracy = torch.stack(accuracies[-10:]).mean()
print(f"accuracy {accuracy:.2f}")
assert accuracy > 0.9
