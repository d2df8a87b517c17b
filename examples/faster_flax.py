"""Flax's own RNN, with our loop in place of its scan. Only the line with `accelerate` is new."""

import flax.linen as nn
import jax
import optax

import nerv_jax as nj

model = nn.Sequential([nn.RNN(nn.OptimizedLSTMCell(16)), nn.Dense(1)])
optimizer = optax.adam(0.03)


@nj.accelerate
def error(params, x):  # x is [batch, time, 1]; the target is its running sum
    return ((model.apply(params, x) - x.cumsum(axis=1)) ** 2).mean()


@jax.jit
def train_step(params, state, x):
    loss, gradients = jax.value_and_grad(error)(params, x)
    updates, state = optimizer.update(gradients, state)
    return optax.apply_updates(params, updates), state, loss


batches = 0.3 * jax.random.normal(jax.random.key(0), (150, 16, 10, 1))
params = model.init(jax.random.key(1), batches[0])
print(nj.describe(error, params, batches[0]))
state, losses = optimizer.init(params), []
for x in batches:
    params, state, loss = train_step(params, state, x)
    losses.append(loss)
print(losses[0], losses[-1])
assert losses[-1] < losses[0] / 20
