from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.decomposition import TruncatedSVD

from npm_toolkit.cluster import projections
from npm_toolkit.cluster.projections import project, sign_matrix
from npm_toolkit.datasets import union_of_subspaces

NAMES = ["gaussian", "sign", "sample", "fjlt", "sketch"]


def compress(points, projection, p):
    return project(points, projection, p, np.random.default_rng(0))


@pytest.mark.parametrize("name", NAMES)
def test_inner_products_are_nearly_kept(name):
    X, _ = union_of_subspaces(40, 1500, 2, 3, seed=1)
    Y = compress(X, name, 600)
    assert Y.shape == (40, 600)
    assert abs(Y @ Y.T - X @ X.T).max() < 0.25


@pytest.mark.parametrize("name", NAMES)
def test_one_linear_map_serves_sparse_and_dense_rows_in_every_run(name, monkeypatch):
    monkeypatch.setattr(projections, "CACHED_BYTES", 800)
    X = sp.random_array((20, 30), density=0.2, format="csr", rng=0)
    np.testing.assert_allclose(compress(X, name, 7), X @ compress(np.eye(30), name, 7), atol=1e-12)


@pytest.mark.parametrize(("name", "kept"), [("fjlt", True), ("sketch", True), ("sample", False)])
def test_only_sampling_loses_spiky_points(name, kept):
    lengths = np.linalg.norm(compress(np.eye(500), name, 100), axis=1)
    assert (abs(lengths - 1).max() < 0.3) == kept


def test_sign_matrix_is_balanced_signs(device):
    matrix = sign_matrix(200, 10, np.random.default_rng(0), device)
    assert matrix.shape == (200, 10)
    assert (matrix.abs() == 1).all()
    assert abs(matrix.mean()) < 0.1


def test_a_subspace_may_be_a_matrix_a_result_or_an_estimator():
    X, _ = union_of_subspaces(30, 10, 2, 2, seed=0)
    fitted = TruncatedSVD(4).fit(X)
    for subspace in (fitted, fitted.components_, SimpleNamespace(components=fitted.components_)):
        np.testing.assert_allclose(compress(X, subspace, None), fitted.transform(X), atol=1e-12)


@pytest.mark.parametrize(
    ("projection", "p", "message"),
    [
        ("hadamard", 2, "projection must be one of"),
        ("sign", None, "needs n_components"),
        ("sample", 6, "n_components must be from 1 to 5"),
        (np.eye(5, 2), None, "one direction per row"),
    ],
)
def test_bad_arguments_are_named(projection, p, message):
    with pytest.raises(ValueError, match=message):
        compress(np.eye(5), projection, p)
