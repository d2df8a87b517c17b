"""A recurrence leaves out the steps after its last real frame, in every loop of its derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nerv_jax as nj
from nerv_jax.compiler import choice, fallback
from nerv_jax.graph.padding import sequence_flags
from nerv_jax.ops.borders import Borders, zero_padding
from nerv_jax.ops.recurrence import recur
from tests.support import assert_close, normal

WEIGHT, XS = normal(0, 4, 4) / 2, normal(1, 9, 3, 4)
REFERENCE = nj.Tuning(reference=True)
pytestmark = pytest.mark.skipif(not nj.Tuning().stops_loops_early, reason="needs the native loop")


def singular(weight, h, x):
    """Its derivative is NaN for the zeros that stand for a step that was left out."""
    h = jnp.log(jnp.exp(jnp.sin(h + x)) @ weight**2)
    return h, h


def with_a_late_part(weight, h, x):
    """The native loop has no `lgamma`, so that follows the loop. It is infinite at zero."""
    h = jnp.exp(jnp.tanh(h @ weight + x))
    return h, jax.lax.lgamma(h) @ weight


def flags_of(*lengths):
    return sequence_flags(lengths, *XS.shape[:2])


def results(step, weight, flags, tuning, reverse=False):
    borders = Borders.from_flags(flags, jnp.zeros(3, bool))[0]
    first = jnp.ones(XS.shape[1:])
    return recur(
        lambda h, x: step(weight, h, x), first, first, XS, borders, tuning, reverse=reverse
    )


def total(step, tuning, reverse=False):
    def run(weight, flags):
        last, ys = results(step, weight, flags, tuning, reverse)
        return jnp.sin(last).sum() + zero_padding(flags != 0, jnp.sin(ys)).sum()

    return run


@pytest.mark.parametrize("reverse", [False, True])
def test_one_program_takes_any_number_of_steps(reverse):
    own, plain = (
        jax.jit(jax.value_and_grad(total(singular, tuning, reverse)))
        for tuning in (nj.Tuning(), REFERENCE)
    )
    for flags in (flags_of(9, 2, 0), flags_of(1, 4, 3), flags_of()):
        assert_close(own(WEIGHT, flags), plain(WEIGHT, flags), 1e-4)
    ys = results(singular, WEIGHT, flags_of(1, 4, 3), nj.Tuning(), reverse)[1]
    assert np.asarray(ys)[:4].all() and not np.asarray(ys)[4:].any()


def test_what_follows_the_loop_gets_no_zeros():
    own, plain = (jax.jit(jax.grad(total(with_a_late_part, t))) for t in (nj.Tuning(), REFERENCE))
    assert_close(own(WEIGHT, flags_of(1, 4, 3)), plain(WEIGHT, flags_of(1, 4, 3)), 1e-4)


def test_a_portable_backward_loop_leaves_the_same_steps_out(monkeypatch):
    def only_forward(step, *rest, plan=choice.native_plan):
        return "a test asks" if step.sums else plan(step, *rest)

    monkeypatch.setattr(choice, "native_plan", only_forward)
    monkeypatch.setattr(fallback, "is_better_plain", lambda *_: False)
    own, plain = (jax.jit(jax.grad(total(singular, t))) for t in (nj.Tuning(), REFERENCE))
    assert own.lower(WEIGHT, flags_of()).as_text().count("@nerv_loop_") == 1
    assert_close(own(WEIGHT, flags_of(1, 4, 3)), plain(WEIGHT, flags_of(1, 4, 3)), 1e-4)


def test_vmap_takes_the_longest_and_second_derivatives_agree():
    def both(tuning):
        gradient = jax.grad(total(singular, tuning))
        curved = jax.grad(lambda weight, flags: (gradient(weight, flags) * WEIGHT).sum())
        flags = np.stack([flags_of(1, 2), flags_of(5, 3, 1)])
        return jax.jit(jax.vmap(curved, (None, 0)))(WEIGHT, flags)

    assert_close(both(nj.Tuning()), both(REFERENCE), 1e-3)
