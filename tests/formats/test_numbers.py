import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nerv_jax.formats.numbers import as_numbers


def read(text):
    return as_numbers(text.split(), text)


@given(
    st.lists(st.floats(width=32, allow_nan=False)), st.sampled_from(["{:.9g}".format, float.hex])
)
def test_decimal_and_hexadecimal_give_back_every_bit(values, spell):
    assert read(" ".join(map(spell, values)).encode()).tobytes() == np.float32(values).tobytes()


def test_the_spellings_of_c():
    found = read(b"0x10 -0X1p-1 +.5 1. 1e99 -INF nan(1)")
    np.testing.assert_array_equal(found, [16, -0.5, 0.5, 1, np.inf, -np.inf, np.nan])


@pytest.mark.parametrize("word", [b"1_0", b"1,5", b"0x", b"one", "٣".encode(), b"\xff"])
def test_reading_stops_at_the_first_word_that_is_no_number(word):
    assert read(b"1 2 " + word + b" 3").tolist() == [1, 2]
