import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csgraph, csr_array

from nerv_jax.compiler.keeping import _behind_least_cut

NODES = st.integers(0, 7)


@given(st.dictionaries(st.tuples(NODES, NODES), st.integers(1, 5), min_size=8, max_size=40))
def test_the_cut_is_scipys(edges):
    edges = {(tail, head): size for (tail, head), size in edges.items() if tail != head}
    sizes = np.zeros((8, 8), np.int32)
    for place, size in edges.items():
        sizes[place] = size
    spare = (csr_array(sizes) - csgraph.maximum_flow(csr_array(sizes), 0, 1).flow) > 0
    late = csgraph.breadth_first_order(spare.T, 1, return_predecessors=False)
    assert _behind_least_cut(edges) == set(late)
