import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from nerv_jax.ops import shifts
from nerv_jax.ops.borders import Borders
from tests.support import normal, random_flags, sequences_in

OFFSETS = (-3, 0, 2)
X = normal(0, 10, 3, 2)


@jax.jit
def shifted(flags):
    borders, is_open = Borders.from_flags(flags, np.zeros(3, bool))
    delayed, _ = shifts.delay(X, np.zeros((3, 2, 2)), np.full((3, 2), 7.0), borders)
    return delayed, *shifts.neighbours(X, borders, OFFSETS), is_open


@given(st.integers(0, 10**6))
def test_offsets_count_real_frames_within_a_sequence(seed):
    flags = random_flags(seed, 10, 3)
    delayed, near, overshoot, is_open = map(np.asarray, shifted(flags))
    expected_open = np.zeros(3, bool)
    for slot, steps in sequences_in(flags):
        frames = X[steps, slot]
        expected = np.concatenate([np.full((2, 2), 7.0), frames])[: len(steps)]
        np.testing.assert_array_equal(delayed[steps, slot], expected)
        wanted = np.arange(len(steps))[:, None] + OFFSETS
        inside = wanted.clip(0, len(steps) - 1)
        np.testing.assert_array_equal(near[steps, slot], frames[inside])
        np.testing.assert_array_equal(overshoot[steps, slot], wanted - inside)
        expected_open[slot] = not flags[steps[-1], slot] & 8
    np.testing.assert_array_equal(is_open, expected_open)
