import pickle

import numpy as np
import pytest
from sklearn.datasets import make_blobs

import npm_toolkit as nt
from npm_toolkit.diagnostics.clustering import accuracy


def cluster(X, n_clusters, **options):
    defaults = {"unit": nt.Row(1), "epsilon": 1, "delta": 1e-6, "seed": 0}
    return nt.private_cluster(X, n_clusters, **defaults | options)


def searched(result):
    return "clusters' moments" in {release.name for release in result.receipt.releases}


def test_crossing_subspaces_are_found_and_kept_with_the_result(tmp_path, device):
    points, truth = nt.datasets.union_of_subspaces(20_000, 9, 5, 4, 0.05, seed=0)
    result = cluster(points, 5, device=device)
    labels = result.predict(points)
    assert accuracy(truth, labels) > 0.98
    assert result.subspace_dims.tolist() == [4] * 5
    assert (result.predict(result.landmarks) == result.landmark_labels).mean() > 0.95
    np.testing.assert_allclose(result.sizes, np.bincount(labels), atol=200)
    assert sum(release.share for release in result.receipt.releases) == pytest.approx(1)
    result.save(tmp_path / "result.npz")
    for copy in nt.load(tmp_path / "result.npz"), pickle.loads(pickle.dumps(result)):
        np.testing.assert_array_equal(copy.predict(points), labels)
    nt.report(result, tmp_path / "page.html")
    assert "found to be subspaces" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(("epsilon", "delta"), [(2, 1e-6), (60, 0)])
def test_each_subspace_has_its_own_dimension(epsilon, delta):
    dimensions = [1, 3, 5]
    parts = [nt.datasets.union_of_subspaces(2000, 8, 1, r, 0.05, seed=r)[0] for r in dimensions]
    result = cluster(np.vstack(parts), 3, epsilon=epsilon, delta=delta)
    for part, dimension in zip(parts, dimensions, strict=True):
        assert (result.subspace_dims[result.predict(part)] == dimension).mean() > 0.97


@pytest.mark.parametrize(("n_columns", "spread", "tight"), [(2, 1, True), (20, 5, False)])
def test_opposite_blobs_lie_on_one_line_and_are_still_told_apart(n_columns, spread, tight):
    """Distance settles tight blobs. Loose ones go by direction, and the search must not join them."""
    points, truth = make_blobs(10_000, n_columns, centers=2, cluster_std=spread, random_state=1)
    points -= points.mean(axis=0)
    result = cluster(points, 2, epsilon=2)
    assert (result.by_distance, searched(result)) == (tight, not tight)
    assert result.subspace_dims is None
    assert accuracy(truth, result.predict(points)) > 0.97


@pytest.mark.parametrize("centred", [False, True])
def test_rows_that_are_not_symmetric_pay_for_no_search(centred):
    points, _ = make_blobs(6000, 8, centers=3, random_state=0)
    assert not searched(cluster(points - centred * points.mean(axis=0), 3, epsilon=4))
