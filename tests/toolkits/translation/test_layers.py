import pytest

import nerv_jax as nj
from nerv_jax.toolkits.translation.layers import NematusGRU
from tests.support import assert_close, normal, outputs_and_gradients, random_flags, random_params


@pytest.mark.parametrize(
    "cell", [NematusGRU(3, 4, "amun", conditional=True), NematusGRU(3, 4, "nematus")]
)
def test_the_scan_agrees_with_the_interpreter(cell):
    network = nj.Network(
        {"cell": cell}, [("<input>[1]", "cell"), ("cell", "cell.state", 1), ("cell", "<output>[1]")]
    )
    arguments = network, random_params(network), [normal(0, 5, 2, 3)], random_flags(0, 5, 2)
    assert_close(
        outputs_and_gradients(*arguments),
        outputs_and_gradients(*arguments, tuning=nj.Tuning(reference=True)),
        1e-4,
    )


def test_amuns_normalisation_has_no_deep_transition():
    with pytest.raises(nj.NervError, match="Deep transition"):
        NematusGRU(3, 4, "amun", transitions=1)
