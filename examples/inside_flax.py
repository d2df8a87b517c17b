"""Only the fast LSTM, inside a Flax model with a loop of its own."""

import jax
import optax
from flax import nnx

import nerv_jax as nj


class Adder(nnx.Module):
    def __init__(self, rngs):
        self.lstm, self.out = nj.nnx.LSTM(1, 16, rngs=rngs), nnx.Linear(16, 1, rngs=rngs)


@nnx.jit
def train_step(model, optimizer, x):  # x is [batch, time, 1]; the target is its running sum
    def error(model):
        return ((model.out(model.lstm(x)[0]) - x.cumsum(axis=1)) ** 2).mean()

    loss, gradients = nnx.value_and_grad(error)(model)
    optimizer.update(model, gradients)
    return loss


model = Adder(nnx.Rngs(0))
optimizer = nnx.Optimizer(model, optax.adam(0.03), wrt=nnx.Param)
batches = 0.3 * jax.random.normal(jax.random.key(0), (150, 16, 10, 1))
losses = [train_step(model, optimizer, x) for x in batches]
print(losses[0], losses[-1])
assert losses[-1] < losses[0] / 20
