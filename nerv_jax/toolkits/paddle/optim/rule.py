"""Paddle v1's updater as an Optax transformation. It takes the gradient of the batch's sum."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from nerv_jax.errors import UsageError
from nerv_jax.optim.rule import Rule
from nerv_jax.toolkits.paddle.optim import methods
from nerv_jax.toolkits.paddle.optim.methods import Clock, Method, Own, Slots
from nerv_jax.toolkits.paddle.optim.schedules import Average, Averaging, Schedule


class PaddleState(NamedTuple):
    """The counts so far, and the `slots` of each parameter in the order of the leaves."""

    clock: Clock
    samples: Array
    epoch: Array
    slots: list[Slots]
    average: Average | None


def paddle_rule(
    method: Method,
    schedule: Schedule,
    settings_of: Callable[[str | None], Own],
    batch_size: int,
    averaging: Averaging | None = None,
) -> Rule:
    """The rule. `settings_of` gets a parameter's id, or None for a bare array.

    `update` counts `num_sequences` samples towards the schedule, or else `batch_size`.
    """

    def leaves(params: Any) -> list[tuple[Own, Array]]:
        pairs = jax.tree.leaves_with_path(params)
        return [(settings_of(_id_of(path)), jnp.asarray(leaf)) for path, leaf in pairs]

    def like(params: Any, values: list[Array]) -> Any:
        return jax.tree.unflatten(jax.tree.structure(params), values)

    def init(params: Any) -> PaddleState:
        samples, epoch = jnp.zeros((), jnp.uint32), jnp.zeros((), jnp.int32)
        clock = Clock(jnp.copy(epoch), jnp.copy(epoch), schedule(samples, epoch))
        slots = [methods.init_slots(method, own, weight) for own, weight in leaves(params)]
        return PaddleState(clock, samples, epoch, slots, averaging and averaging.init(params))

    def update(
        gradients: Any,
        state: PaddleState,
        params: Any = None,
        *,
        num_sequences: Any = None,
        epoch: Any = None,
        **_: Any,
    ) -> tuple[Any, PaddleState]:
        if params is None:
            raise UsageError("Paddle's optimisers read the weights: update(grads, state, params).")
        seen = jnp.asarray(batch_size if num_sequences is None else num_sequences, jnp.uint32)
        samples = jnp.maximum(state.samples + seen, state.samples)  # stops short of wrapping round
        epoch = state.epoch if epoch is None else jnp.asarray(epoch, jnp.int32)
        clock = Clock(state.clock.step + 1, state.clock.step_in_pass + 1, schedule(samples, epoch))
        results = [
            methods.step(method, own, clock, weight, jnp.asarray(gradient), slots)
            for (own, weight), gradient, slots in zip(
                leaves(params), jax.tree.leaves(gradients), state.slots, strict=True
            )
        ]
        changes, average = like(params, [change for change, _ in results]), state.average
        if averaging and average:
            average = averaging.add(average, optax.apply_updates(params, changes), clock.step)
        return changes, PaddleState(clock, samples, epoch, [slots for _, slots in results], average)

    def end_epoch(state: PaddleState, params: Any) -> tuple[PaddleState, Any]:
        clock, average = state.clock, state.average
        results = [
            methods.catch_up(method, own, clock, weight, slots)
            for (own, weight), slots in zip(leaves(params), state.slots, strict=True)
        ]
        if averaging and average:
            average = averaging.end_pass(average, clock.step, clock.step_in_pass)
        clock = clock._replace(step_in_pass=jnp.zeros_like(clock.step))
        slots = [slots for _, slots in results]
        state = PaddleState(clock, state.samples, state.epoch + 1, slots, average)
        return state, like(params, [weight for weight, _ in results])

    def averaged(state: PaddleState, params: Any) -> Any:
        assert averaging and state.average
        means = jax.tree.leaves(averaging.mean(state.average, params))
        pairs = zip(leaves(params), means, strict=True)
        return like(params, [weight if own.is_static else mean for (own, weight), mean in pairs])

    def learning_rate(state: PaddleState) -> Any:
        return method.base_rate if method.name in methods.UNSCHEDULED else state.clock.rate

    return Rule(
        init,
        update,
        reduction="sum",
        learning_rate=learning_rate,
        end_epoch=end_epoch,
        averaged=averaged if averaging else None,
    )


def _id_of(path: tuple[Any, ...]) -> str | None:
    return jax.tree_util.keystr(path[-1:], simple=True) if path else None
