import math

import jax.numpy as jnp
import pytest

from nerv_jax.errors import DataError, FormatError, UsageError, check_amount, check_version
from nerv_jax.formats import notes


def test_old_files_open_after_a_version_is_raised(monkeypatch):
    stored = notes.to_json({"kept": 1})
    monkeypatch.setattr(notes, "VERSION", notes.VERSION + 1)
    assert notes.from_json(stored, "x") == {"kept": 1}


def test_a_later_or_damaged_version_is_refused_with_the_callers_class():
    with pytest.raises(DataError, match=r"x has format version 3.*up to 2.*Upgrade"):
        check_version("x", 3, 2, DataError)
    for damaged in ("1", None, -1, math.nan):
        with pytest.raises(FormatError, match="no version number"):
            check_version("x", damaged, 2)


@pytest.mark.parametrize("value", [-1, math.inf, math.nan, "1", None, jnp.ones(2)])
def test_what_is_no_amount_is_refused(value):
    with pytest.raises(UsageError, match="rate must be a finite number of at least 0"):
        check_amount("rate", value)
