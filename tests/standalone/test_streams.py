"""Exported C and WebAssembly against `model(x)`."""

import pytest

import nerv_jax as nj
from tests.serve.networks import as_tuple, model_of, sequence
from tests.standalone.programs import STRICT, Header, Program, in_pieces, joined, needs
from tests.support import assert_close


@needs("gcc")
@pytest.mark.parametrize("name", ["splices"])
def test_pieces_equal_the_whole(name, tmp_path):
    model, path = model_of(name), tmp_path / "model.c"
    nj.export(path, model)
    inputs = sequence(model, 0, 300)
    calls = in_pieces(inputs, Header(path.with_suffix(".h")).moves)
    found = joined(Program([path], ["gcc", *STRICT])(path, calls))
    assert_close(tuple(found), as_tuple(model(*inputs)))
