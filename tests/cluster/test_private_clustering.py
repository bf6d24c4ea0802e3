from unittest.mock import Mock

import numpy as np
import pytest
import torch
from scipy import sparse

import npm_toolkit as nt
from npm_toolkit.cluster import lasso
from npm_toolkit.cluster.private_points import choose_projection
from npm_toolkit.diagnostics.clustering import accuracy
from npm_toolkit.notices import MostlyNoiseWarning
from npm_toolkit.privacy.accounting import gaussian_epsilon, gaussian_mu
from npm_toolkit.privacy.entries import ProtectedCells
from npm_toolkit.privacy.handle import PrivacyParameters

WIDE, WIDE_LABELS = nt.datasets.union_of_subspaces(600, 600, 3, 3, seed=0)
TALL, TALL_LABELS = nt.datasets.union_of_subspaces(9000, 40, 3, 4, 0.3, seed=0)


def by_entry(X=WIDE, n_clusters=3, **options):
    defaults = {"unit": nt.Entry(0.16), "epsilon": 2, "delta": 1e-6, "n_components": 9, "seed": 0}
    return nt.private_cluster(X, n_clusters, **defaults | options)


def by_row(X=TALL, **options):
    defaults = {"unit": nt.Row(1), "epsilon": 1, "delta": 1e-6, "subspace_dim": 4, "seed": 0}
    return nt.private_cluster(X, 3, **defaults | options)


def test_a_private_subspace_clusters_where_signs_cannot(device):
    result = by_entry(device=device)
    assert result.projection == "subspace"
    assert accuracy(WIDE_LABELS, result.labels) > 0.95
    assert accuracy(WIDE_LABELS, by_entry(projection="sign").labels) < 0.8
    assert [*dict.fromkeys(record.stage for record in result.trace)] == ["power", "spectral"]
    assert "not a person" in str(result.receipt)


@pytest.mark.parametrize("projection", ["sign", "subspace"])
@pytest.mark.parametrize("delta", [1e-6, 0])
def test_the_release_can_be_clustered_again(projection, delta):
    result = by_entry(sparse.csr_array(WIDE), epsilon=60, delta=delta, projection=projection)
    assert result.release.shape == (600, 9)
    assert accuracy(WIDE_LABELS, nt.SubspaceClustering(3, random_state=0).fit_predict(result.release)) > 0.95


@pytest.mark.parametrize(
    ("shape", "expected"),
    [((500, 100, 50), "sign"), ((4000, 4000, 20), "subspace"), ((100, 10_000, 100), "sign")],
)
def test_the_projection_follows_the_shape(shape, expected):
    assert choose_projection(*shape) == expected


@pytest.mark.parametrize(("epsilon", "delta"), [(1, 1e-6), (300, 0)])
def test_rows_label_themselves_by_the_released_subspaces(epsilon, delta, device):
    result = by_row(epsilon=epsilon, delta=delta, device=device)
    assert accuracy(TALL_LABELS, result.predict(TALL)) > 0.98
    np.testing.assert_allclose(result.subspaces @ result.subspaces.mT, [np.eye(4)] * 3, atol=1e-10)
    assert not hasattr(result, "labels")
    with pytest.raises(ValueError, match="39 columns"):
        result.predict(TALL[:, 1:])


def test_subspaces_that_cross_are_untangled():
    points, truth = nt.datasets.union_of_subspaces(9000, 7, 3, 4, 0.03, seed=0)
    assert accuracy(truth, by_row(points).predict(points)) > 0.98


@pytest.mark.parametrize(("n_columns", "dimension"), [(40, 4), (90, 24)])
def test_the_released_subspaces_hold_their_rows(n_columns, dimension):
    points, truth = nt.datasets.union_of_subspaces(6000, n_columns, 3, dimension, seed=0)
    result = by_row(points, subspace_dim=dimension, epsilon=200)
    labels = result.predict(points)
    assert accuracy(truth, labels) > 0.99
    inside = np.linalg.norm(points @ result.subspaces.mT, axis=2).max(axis=0)
    assert inside.mean() > 0.98


def test_torch_in_gives_torch_out():
    points = torch.tensor(TALL[:200])
    assert isinstance(by_row(points).predict(points), torch.Tensor)
    assert isinstance(by_entry(points).labels, torch.Tensor)


def test_noise_is_announced_and_no_rows_still_run():
    with pytest.warns(MostlyNoiseWarning):
        assert np.isfinite(by_row(TALL[:0]).subspaces).all()
    with pytest.warns(MostlyNoiseWarning):
        assert len(by_entry(np.zeros((200, 12))).labels) == 200


@pytest.mark.parametrize("projection", ["sign", "subspace"])
def test_fewer_rows_than_components(projection):
    assert len(by_entry(WIDE[:4], 2, projection=projection).labels) == 4


def test_normalizing_before_the_release_would_break_the_guarantee():
    """The counter-example to Theorem 21: flat neighbours on either side of the projection's null space."""
    d, p, rng = 10_000, 50, np.random.default_rng(0)
    projection = rng.standard_normal((p, d)) / np.sqrt(p)
    point = rng.choice([-1, 1], d) / np.sqrt(d)
    point -= np.linalg.lstsq(projection, projection @ point)[0]
    nudge = np.eye(1, d)[0] / np.sqrt(d)
    first, second = projection @ (point + nudge), projection @ (point - nudge)

    distortion = 1 / np.sqrt(2 * p)
    claimed = 4 * abs(point + nudge).max() * (1 + distortion) / (1 - distortion)
    apart = np.linalg.norm(first / np.linalg.norm(first) - second / np.linalg.norm(second))
    assert claimed < 0.1
    assert apart == pytest.approx(2)
    assert gaussian_epsilon(gaussian_mu(1, 1e-6) * apart / claimed, 1e-6) > 20
    cells = ProtectedCells(point[None], nt.Entry(2 / np.sqrt(d)), PrivacyParameters(1, 1e-6))
    cells.product(torch.tensor(projection.T), 1, "points")
    assert np.linalg.norm(first - second) <= cells.claim().releases[0].sensitivity


@pytest.mark.parametrize(
    ("call", "options", "message"),
    [
        (by_row, {"subspace_dim": None, "projection": "sign"}, "apply to Entry"),
        (by_row, {"subspace_dim": 40}, "subspace_dim must be"),
        (by_row, {"n_components": 5}, "sets the compression"),
        (by_entry, {"n_clusters": 601}, "number of rows"),
        (by_entry, {"n_components": 601}, "number of columns"),
        (by_entry, {"projection": "gaussian"}, "projection must be"),
        (by_entry, {"unit": nt.Entry(1, symmetric=True)}, "without symmetric"),
    ],
)
def test_bad_arguments_cost_nothing(call, options, message):
    ledger = nt.Ledger(5, 1e-6)
    with pytest.raises(ValueError, match=message):
        call(ledger=ledger, seed=None, **options)
    assert ledger.spent == 0


def test_a_solver_that_does_not_compile_costs_nothing(monkeypatch):
    monkeypatch.setattr(lasso, "solve_on_candidates", Mock(side_effect=OSError("no compiler")))
    ledger = nt.Ledger(5, 1e-6)
    with pytest.raises(OSError, match="no compiler"):
        by_entry(ledger=ledger, seed=None)
    assert ledger.spent == 0


def test_a_pca_of_logarithms_is_refused_as_a_projection():
    X = np.random.default_rng(0).lognormal(size=(2000, 3))
    pca = nt.PrivatePCA(2, epsilon=5, delta=1e-6, log=[0], standardize=True, random_state=0).fit(X)
    with pytest.raises(ValueError, match="Take the logarithms first"):
        nt.private_cluster(X, 2, unit=nt.Row(1), projection=pca, epsilon=5, delta=1e-6, seed=0)
