import numpy as np
import optax
import pytest

import nerv_jax as nj
from nerv_jax.errors import UsageError
from nerv_jax.toolkits.nerv.layers import NervSoftmaxCE


def test_a_log_likelihood_is_maximised_or_else_refused():
    inner, data = nj.sequential(ce=NervSoftmaxCE(2)), [(np.zeros((1, 1, 2)), np.zeros((1, 1), int))]
    result = nj.Trainer(nj.sequential(inner=inner), optax.sgd(1.0)).evaluate({}, data)
    assert result.perplexity == pytest.approx(2)
    with pytest.raises(UsageError, match="not known what to minimise"):
        nj.Trainer(nj.sequential(inner=inner, copy=nj.layers.Identity()), optax.sgd(1.0))
