import numpy as np
import pytest

import nerv_jax as nj
from nerv_jax.errors import DataError


def test_nervs_form_gives_flags_their_pack_and_the_mask():
    ids = np.zeros((3, 3), int)
    chunk = {"input": [ids], "output": [ids], "seq_len": [3, 2, 0]}
    (batch,) = nj.nerv_chunks([chunk | {"seq_start": [1, 0, 1], "seq_end": [0, 1, 1]}])
    assert batch.flags.tolist() == [[7, 3, 0], [3, 11, 0], [3, 0, 0]]
    assert batch.flags_pack.tolist() == [7, 11, 3]
    assert batch.mask.sum(axis=0).tolist() == [3, 2, 0]


def test_a_missing_field_is_named():
    with pytest.raises(DataError, match="Chunk 0 has no 'seq_len'"):
        nj.nerv_chunks([{"input": [[1]]}])
