import numpy as np
from scipy import sparse

from npm_toolkit.cli.scheduler import _as_collection


def test_repeated_small_integers_do_not_overflow_on_the_way_to_a_cluster():
    repeats = sparse.coo_array((np.ones(128, np.int8), np.zeros((2, 128), int)), shape=(2, 2))
    assert _as_collection(repeats).compute(scheduler="synchronous")[0, 0] == 128
