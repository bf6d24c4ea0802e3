import numpy as np
import pytest
from scipy.spatial import ConvexHull

from npm_toolkit import sparse_codes
from npm_toolkit.datasets import union_of_subspaces
from npm_toolkit.diagnostics import geometry
from npm_toolkit.diagnostics.clustering import detects_subspaces
from npm_toolkit.diagnostics.geometry import subspace_margin


@pytest.mark.parametrize("dimension", [2, 3, 5])
def test_inradius_matches_hulls_built_in_full_and_the_search_bounds_it(dimension, monkeypatch):
    X, truth = union_of_subspaces(30, dimension, 1, dimension, seed=0)
    rests = [np.delete(X, i, axis=0) for i in range(30)]
    expected = min(-ConvexHull(np.vstack([rest, -rest])).equations[:, -1].max() for rest in rests)
    assert subspace_margin(X, truth, 0.1).inradius[0] == pytest.approx(expected, abs=1e-8)
    monkeypatch.setattr(geometry, "_MAX_EXACT_DIMENSION", 0)
    searched = subspace_margin(X, truth, 0.1, seed=0)
    assert not searched.exact
    assert expected - 1e-9 <= searched.inradius[0] < 1.05 * expected


def test_a_positive_margin_implies_subspace_detection():
    X, truth = union_of_subspaces(120, 60, 3, 3, seed=0)
    found = subspace_margin(X, truth, 0.1)
    assert found.margin > 0
    assert found.inradius.min() > 0.1
    assert detects_subspaces(sparse_codes(X, 0.1), truth)


def test_incoherence_of_two_lines_is_their_cosine():
    found = subspace_margin([[1, 0], [2, 0], [3, 4], [-3, -4]], list("aabb"), 0.1)
    np.testing.assert_allclose(found.incoherence, [0.6, 0.6])
    assert found.margin == pytest.approx(0.4)


def test_a_subspace_that_rests_on_one_point_has_no_inradius():
    assert subspace_margin([[1, 0], [-1, 0], [0, 1]], [0, 0, 0], 0.1).inradius[0] == 0
