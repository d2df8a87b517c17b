"""Times the sensible choices of kernels on one batch, each checked against the reference."""

import dataclasses
import functools
import math
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nerv_jax.compiler.tuning import Tuning
from nerv_jax.errors import NervWarning, UsageError
from nerv_jax.graph.schedule import Cycle
from nerv_jax.layers.base import Context, SequenceLayer
from nerv_jax.train.devices import Devices
from nerv_jax.train.objective import CheckedBatch
from nerv_jax.train.passes import fitted_carry
from nerv_jax.train.update import Update

# Fields of `Tuning`, with values in place of None.
Choice = dict[str, Any]
_Fields = dict[str, list[Any]]  # the values to try

# Of each array, relative to its norm. bfloat16 has 8 significant bits.
TOLERANCES = {"float32": 1e-4, "bfloat16": 2e-2}
_LEAST_NORM = 1e-3  # of the largest, as a gradient that should be zero holds only rounding
_LEAST_GAIN = 0.03  # less than this is noise
_ROUNDS, _ROUND_SECONDS = 5, 0.05


class Trial(NamedTuple):
    """The time for a batch's gradients; infinite if the choice has a `fault`."""

    choice: Choice
    seconds: float
    fault: str | None = None

    def __str__(self) -> str:
        name = ", ".join(f"{field}={value!r}" for field, value in self.choice.items())
        return f"{name or 'the defaults'}: {self.fault or f'{1000 * self.seconds:.3g} ms'}"


def choose(update: Update, devices: Devices, data: CheckedBatch, shows: bool) -> Choice:
    """The fastest choice that agrees with the reference. With `shows`, trials go to stderr."""
    done = []
    for trial in _trials(update, devices, data):
        done.append(trial)
        if shows:
            print(f"- {trial}", file=sys.stderr)
    if not done:
        return {}
    best = functools.reduce(_faster, done)
    if done[0].fault:
        outcome = "No other choice did better." if best.fault else f"Keeping {best}."
        warnings.warn(f"Tuning could not confirm {done[0]}. {outcome}", NervWarning, stacklevel=3)
    elif shows:
        print(f"Keeping {best}", file=sys.stderr)
    return best.choice


def _faster(old: Trial, new: Trial) -> Trial:
    return new if new.seconds < (1 - _LEAST_GAIN) * old.seconds else old


def _trials(update: Update, devices: Devices, data: CheckedBatch) -> Iterator[Trial]:
    """The defaults and each loop, and for each one field after another on top of the best so far.

    Only the fields that the trainer's own tuning leaves open are tried.
    """
    objective, own = update.objective, update.tuning
    plan = objective.plan(own)
    layers = (objective.wiring.layers[name] for name in plan.layers)
    recurs = any(isinstance(part, Cycle | SequenceLayer) for part in (*plan.stages, *layers))
    if own.reference or not recurs:
        return
    steps, on_cpu = max(map(len, data.chunk.flags.values())), jax.default_backend() == "cpu"
    unrolls = {min(n, steps) for n in ((4,) if on_cpu else (16, 64))}
    stacks = objective.plan(dataclasses.replace(own, wavefront=True)) != plan
    for_any_loop: _Fields = {"wavefront": [True] if stacks else []}
    for_portable = for_any_loop | {
        "unroll": sorted(unrolls - {own.unroll_for(steps)}),
        "pad_to": [16] if on_cpu else [1, 64],
    }
    searches: list[tuple[Choice, _Fields]] = [({}, for_portable)]
    if own.expects_native_loop():
        searches = [({}, for_any_loop)]
        if own.loop is None:
            searches += [({"loop": "native"}, {}), ({"loop": "portable"}, for_portable)]
    bench = _Bench(update, devices, data)
    for start, fields in searches:
        yield (best := bench.trial(start))
        for field, values in fields.items():
            for value in values if getattr(own, field) is None else ():
                yield (trial := bench.trial(best.choice | {field: value}))
                best = _faster(best, trial)


class _Bench:
    """The optimiser is left out: it costs all choices the same, and could hide a wrong gradient."""

    def __init__(self, update: Update, devices: Devices, data: CheckedBatch) -> None:
        self._update, self._devices = update, devices
        drawn = dict(update.objective.network.init(jax.random.key(0)))
        frozen = {id: drawn.pop(id) for id in update.frozen}
        carry = fitted_carry(update.objective, None, len(data.chunk.present))
        self._given = *devices.private_copy((drawn, frozen, carry)), devices.sent(data)
        reference = dataclasses.replace(update.tuning, reference=True)
        self._expected = _on_host(self._program(reference)())

    def trial(self, choice: Choice) -> Trial:
        tuning = dataclasses.replace(self._update.tuning, **choice)
        program = self._program(tuning)
        try:
            error = _difference(_on_host(program()), self._expected)
        except (UsageError, jax.errors.JaxRuntimeError) as refusal:
            return Trial(choice, math.inf, str(refusal).splitlines()[0])
        if not self._devices.of_first(error) <= TOLERANCES[tuning.precision or "float32"]:
            return Trial(choice, math.inf, f"differs from the reference by {error:.1e}")
        calls = math.ceil(_ROUND_SECONDS / self._seconds(program, 1))
        return Trial(choice, min(self._seconds(program, calls) for _ in range(_ROUNDS)))

    def _seconds(self, program: Callable[[], Any], calls: int) -> float:
        # XLA's CPU devices deadlock on a long queue of programs that exchange values.
        may_queue = jax.default_backend() != "cpu"
        started = time.perf_counter()
        for _ in range(calls):
            results = program() if may_queue else jax.block_until_ready(program())
        jax.block_until_ready(results)
        return self._devices.of_first((time.perf_counter() - started) / calls)

    def _program(self, tuning: Tuning) -> Callable[[], Any]:
        def gradients(params: Any, frozen: Any, carry: Any, data: CheckedBatch) -> Any:
            key = jax.random.key(0)
            context = Context(tuning, key, key, clip_errors=self._update.clip_errors)

            def total(params: Any) -> Any:
                loss, (_, after) = self._update.objective(params | frozen, data, carry, context)
                return loss, after

            return tuning.compute(lambda: jax.value_and_grad(total, has_aux=True)(params))

        compiled = jax.jit(gradients, out_shardings=self._devices.everywhere)
        return lambda: compiled(*self._given)


def _on_host(results: Any) -> list[list[np.ndarray]]:
    """The loss, the carry and the gradients."""
    (loss, carry), gradients = results
    return [
        [np.asarray(x) for x in jax.tree.leaves(group) if jnp.issubdtype(x.dtype, jnp.inexact)]
        for group in (loss, carry, gradients)
    ]


def _difference(found: list[list[np.ndarray]], expected: list[list[np.ndarray]]) -> float:
    """The largest relative error, or NaN."""
    errors = []
    for ours, theirs in zip(found, expected, strict=True):
        norms = [float(np.linalg.norm(x)) for x in theirs]
        least = _LEAST_NORM * max(norms, default=0) or 1.0
        for a, b, norm in zip(ours, theirs, norms, strict=True):
            errors.append(np.linalg.norm(a - b) / max(norm, least))
    return float(np.max(errors))
