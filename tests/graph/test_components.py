import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csgraph

from nerv_jax.graph.components import component_numbers


@given(st.lists(st.lists(st.integers(0, 8), max_size=3), min_size=9, max_size=9))
def test_the_components_are_scipys(sources):
    found = component_numbers({str(n): list(map(str, own)) for n, own in enumerate(sources)})
    own = np.array([found[str(n)] for n in range(9)])
    edges = np.array([np.isin(np.arange(9), row) for row in sources])
    theirs = csgraph.connected_components(edges, connection="strong")[1]
    np.testing.assert_array_equal(own[:, None] == own, theirs[:, None] == theirs)


def test_a_long_cycle_needs_no_recursion():
    ring = {str(n): [str((n + 1) % 5000)] for n in range(5000)}
    assert len(set(component_numbers(ring).values())) == 1
