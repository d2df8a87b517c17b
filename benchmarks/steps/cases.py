"""Each function makes one step `(params, carry, x) -> (carry, y)` with its arguments.

A name that ends in 64 runs with 64-bit types.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.nn import logsumexp, sigmoid, softmax


class Case(NamedTuple):
    """If it `is_mapped`, the step is for one sequence, and `vmap` adds the batch."""

    step: Callable[[Any, Any, Any], tuple[Any, Any]]
    params: Any
    first: Any
    xs: Any
    is_mapped: bool = False


CASES: dict[str, Callable[[], Case]] = {}


def case(function: Callable[[], Case]) -> Callable[[], Case]:
    CASES[function.__name__] = function
    return function


def normal(*shape: int) -> Any:
    return jnp.asarray(np.random.default_rng(shape).normal(size=shape))


def weight(*shape: int) -> Any:
    return normal(*shape) / shape[-2] ** 0.5


def lstm(p: Any, carry: Any, x: Any) -> Any:
    i, f, g, o = jnp.split(jnp.concatenate([x, carry[0]], -1) @ p["w"] + p["b"], 4, -1)
    c = sigmoid(f) * carry[1] + sigmoid(i) * jnp.tanh(g)
    h = sigmoid(o) * jnp.tanh(c)
    return (h, c), h


def lstm_case(step: Any = lstm, inputs: int = 24, width: int = 48, batch: int = 12) -> Case:
    params = {"w": weight(inputs + width, 4 * width), "b": normal(4 * width)}
    return Case(step, params, (jnp.zeros((batch, width)),) * 2, normal(120, batch, inputs))


@case
def lstm_float64() -> Case:
    return lstm_case()


@case
def lstm_bfloat16() -> Case:
    own = lstm_case()
    return Case(lstm, *jax.tree.map(lambda x: x.astype(jnp.bfloat16), own[1:4]))


@case
def checkpointed_lstm() -> Case:
    return lstm_case(jax.checkpoint(lstm))


@case
def zoneout() -> Case:
    def step(p: Any, carry: Any, x: Any) -> Any:
        key, *keys = jax.random.split(carry[1], 3)
        new, h = lstm(p, carry[0], x)
        kept = [jax.random.bernoulli(own, 0.1, h.shape) for own in keys]
        return (tuple(map(jnp.where, kept, carry[0], new)), key), h

    own = lstm_case(step)
    return own._replace(first=(own.first, jax.random.key(0)))


@case
def clockwork() -> Case:
    """The cell runs at every third step."""

    def step(p: Any, carry: Any, x: Any) -> Any:
        state, time = carry
        state = lax.cond(time % 3 == 0, lambda: lstm(p, state, x)[0], lambda: state)
        return (state, time + 1), jnp.mean(state[0] ** 2)

    own = lstm_case(step)
    return own._replace(first=(own.first, jnp.int32(0)))


@case
def batch_norm_rnn() -> Case:
    def step(p: Any, h: Any, x: Any) -> Any:
        sums = h @ p["u"] + x
        h = jnp.tanh((sums - sums.mean(0)) * lax.rsqrt(sums.var(0) + 0.1) * p["gain"])
        return h, h

    params = {"u": weight(64, 64), "gain": 0.5 + 0 * normal(64)}
    return Case(step, params, normal(32, 64), normal(80, 32, 64))


@case
def sampling_decoder() -> Case:
    def step(p: Any, carry: Any, key: Any) -> Any:
        state, h = lstm(p, carry[0], p["table"][carry[1]])
        logits = h @ p["out"]
        return (state, jax.random.categorical(key, logits)), logits

    own = lstm_case(step)
    params = own.params | {"table": normal(80, 24), "out": weight(48, 80)}
    return Case(step, params, (own.first, jnp.arange(12)), jax.random.split(jax.random.key(0), 60))


@case
def additive_attention() -> Case:
    def step(p: Any, carry: Any, x: Any) -> Any:
        scores = jnp.tanh(p["keys"] + (carry[0] @ p["query"])[:, None]) @ p["score"]
        context = (softmax(scores)[..., None] * p["values"]).sum(1)
        return lstm(p, carry, x + context)

    own = lstm_case(step)
    more = {"keys": normal(12, 25, 32), "values": normal(12, 25, 24), "query": weight(48, 32)}
    return own._replace(params=own.params | more | {"score": normal(32) / 4}, xs=own.xs[:40])


@case
def addressed_memory() -> Case:
    """Each sequence reads and writes a matrix of its own, by content."""

    def step(p: Any, carry: Any, x: Any) -> Any:
        memory, read = carry
        key, erase, add = jnp.split(jnp.tanh(jnp.concatenate([x, read]) @ p), 3)
        where = softmax(memory @ key / (jnp.linalg.norm(memory, axis=1) + 1e-3))
        memory = memory * (1 - jnp.outer(where, sigmoid(erase))) + jnp.outer(where, add)
        return (memory, where @ memory), read

    first = normal(8, 32, 20), jnp.zeros((8, 20))
    return Case(step, weight(30, 60), first, normal(8, 60, 10), True)


@case
def gated_linear_attention() -> Case:
    def step(p: Any, state: Any, x: Any) -> Any:
        q, k, v, decay = jnp.moveaxis((x @ p).reshape(4, 4, 2, 32), 1, 0)
        state = sigmoid(decay)[..., None] * state + jnp.einsum("bhk,bhv->bhkv", k, v)
        return state, jnp.einsum("bhk,bhkv->bhv", q, state)

    return Case(step, weight(32, 256), jnp.zeros((4, 2, 32, 32)), normal(96, 4, 32))


@case
def complex_diagonal() -> Case:
    def step(p: Any, z: Any, x: Any) -> Any:
        z = z * jnp.exp(lax.complex(-abs(p[0]) / 10, p[1])) + x[..., None] * p[2]
        return z, (z * p[3]).real.sum(-1)

    return Case(step, normal(4, 16, 24), jnp.zeros((4, 16, 24), "c8"), normal(200, 4, 16))


@case
def delay_line() -> Case:
    def step(p: Any, carry: Any, x: Any) -> Any:
        ring, time = carry
        y = x + jnp.tanh(p * ring[(time - 37) % 256])
        return (ring.at[time % 256].set(y), time + 1), y

    return Case(step, normal(8) / 2, (jnp.zeros((256, 8)), jnp.int32(0)), normal(4000, 8))


@case
def adaptive_filter() -> Case:
    def step(rate: Any, carry: Any, x: Any) -> Any:
        taps, window = carry[0], jnp.roll(carry[1], 1).at[0].set(x[0])
        error = x[1] - taps @ window
        return (taps + rate * error * window / (1 + window @ window), window), error

    return Case(step, jnp.asarray(0.1), (jnp.zeros(32), jnp.zeros(32)), normal(4000, 2))


@case
def garch64() -> Case:
    def step(p: Any, variance: Any, x: Any) -> Any:
        variance = p[0] + p[1] * x**2 + p[2] * variance
        return variance, jnp.log(variance) + x**2 / variance

    return Case(step, jnp.array([0.1, 0.1, 0.8]), jnp.asarray(1.0), normal(10_000))


@case
def epidemic64() -> Case:
    """Euler's steps within a day."""

    def step(p: Any, y: Any, contact: Any) -> Any:
        def euler(_: Any, y: Any) -> Any:
            sick, healed = p[0] * sigmoid(contact) * y[0] * y[1], p[1] * y[1]
            return y + jnp.array([-sick, sick - healed, healed]) / 12

        y = lax.fori_loop(0, 12, euler, y)
        return y, y[1]

    return Case(step, jnp.array([0.6, 0.1]), jnp.array([0.99, 0.01, 0]), normal(365))


@case
def oscillators64() -> Case:
    def step(p: Any, phase: Any, drive: Any) -> Any:
        pull = (p * jnp.sin(phase[None] - phase[:, None])).mean(1)
        phase = phase + 0.02 * (1 + drive + pull)
        return phase, jnp.cos(phase).mean()

    return Case(step, normal(24, 24), normal(24), normal(400, 24))


@case
def heat_equation() -> Case:
    def step(rate: Any, u: Any, source: Any) -> Any:
        around = sum(jnp.roll(u, shift, axis) for shift in (-1, 1) for axis in (0, 1))
        u = (u + rate * (around - 4 * u)).at[20, 20].add(source)
        return u, u[40, 40]

    return Case(step, jnp.asarray(0.2), normal(64, 64), normal(200))


@case
def tracking_filters() -> Case:
    """An extended Kalman filter for each of many targets."""

    def step(p: Any, carry: Any, seen: Any) -> Any:
        mean = p["move"] @ carry[0]
        spread = p["move"] @ carry[1] @ p["move"].T + 0.1 * jnp.eye(6)
        look = jax.jacfwd(lambda x: jnp.tanh(p["look"] @ x))(mean)
        root = jnp.linalg.cholesky(look @ spread @ look.T + jnp.eye(3))
        gain = jax.scipy.linalg.cho_solve((root, True), look @ spread).T
        mean += gain @ (seen - jnp.tanh(p["look"] @ mean))
        return (mean, spread - gain @ look @ spread), jnp.log(jnp.diag(root)).sum()

    params = {"move": 0.6 * weight(6, 6), "look": weight(3, 6)}
    first = normal(32, 6), jnp.tile(jnp.eye(6), (32, 1, 1))
    return Case(step, params, first, normal(32, 50, 3), True)


@case
def particle_filter() -> Case:
    def step(p: Any, carry: Any, seen: Any) -> Any:
        key, now = jax.random.split(carry[2])
        places = p[0] * carry[0] + p[1] * jax.random.normal(now, (256,))
        weights = carry[1] - (seen - places) ** 2 / 8
        return (places, weights - logsumexp(weights), key), softmax(weights) @ places

    first = normal(256), jnp.zeros(256), jax.random.key(0)
    return Case(step, jnp.array([0.9, 0.3]), first, normal(200))


@case
def crf_forward() -> Case:
    def step(moves: Any, alpha: Any, x: Any) -> Any:
        return logsumexp(alpha[:, :, None] + moves, 1) + x, None

    return Case(step, normal(9, 9), jnp.zeros((32, 9)), normal(100, 32, 9))


@case
def q_learning() -> Case:
    def step(rate: Any, table: Any, x: Any) -> Any:
        state, action, reward, following = x
        error = reward + 0.9 * table[following].max() - table[state, action]
        return table.at[state, action].add(rate * error), error

    ids = np.random.default_rng(0).integers(0, [[100], [4], [100]], (3, 3000), np.int32)
    xs = jnp.asarray(ids[0]), jnp.asarray(ids[1]), normal(3000), jnp.asarray(ids[2])
    return Case(step, jnp.asarray(0.1), normal(100, 4), xs)


@case
def conv_gru() -> Case:
    def step(p: Any, h: Any, x: Any) -> Any:
        def convolved(x: Any, w: Any) -> Any:
            return lax.conv_general_dilated(x, w, [1], "SAME")

        update, reset = jnp.split(sigmoid(convolved(jnp.concatenate([x, h], 1), p[0])), 2, 1)
        h += update * (jnp.tanh(convolved(jnp.concatenate([x, reset * h], 1), p[1])) - h)
        return h, h

    params = normal(16, 10, 5) / 7, normal(8, 10, 5) / 7
    return Case(step, params, jnp.zeros((4, 8, 64)), normal(40, 4, 2, 64))
