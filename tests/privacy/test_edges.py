import warnings
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from scipy import sparse, stats

import npm_toolkit as nt
from npm_toolkit.diagnostics.clustering import accuracy
from npm_toolkit.diagnostics.svd import captured_variance
from npm_toolkit.notices import MostlyNoiseWarning
from npm_toolkit.privacy import entries, exact
from npm_toolkit.privacy.edges import ProtectedEdges, adjacency, from_pair_numbers, pair_numbers
from npm_toolkit.privacy.handle import PrivacyParameters
from npm_toolkit.privacy.noise import Sampler
from npm_toolkit.svd import by_edge
from npm_toolkit.svd.by_response import Response

GROUPS = np.arange(450) % 3
HUBS = np.where(np.arange(450) < 15, 3.0, 1.0)
UPPER = np.triu(
    np.random.default_rng(0).random((450, 450))
    < np.where(GROUPS[:, None] == GROUPS, 0.3, 0.02) * np.outer(HUBS, HUBS),
    1,
)
GRAPH = sparse.csr_array(UPPER | UPPER.T, dtype=float)


def svd(A=GRAPH, **options):
    return nt.private_svd(A, 3, **{"unit": nt.Edge(), "epsilon": 4, "delta": 1e-6, "seed": 0} | options)


def test_bits_are_flipped_independently_with_the_stated_chance():
    ones = np.arange(0, 400_000, 2)
    bits = np.bincount(Sampler(0).flip(ones, 400_000, 1 / 1.5), minlength=400_000)
    flipped, p = bits != (np.arange(400_000) % 2 == 0), 1 / (1 + np.exp(1.5))
    pairs = np.bincount(2 * flipped[::2] + flipped[1::2])
    assert stats.chisquare(pairs, 200_000 * np.outer([1 - p, p], [1 - p, p]).ravel()).pvalue > 1e-3


def test_the_slow_path_gives_the_same_flips(monkeypatch):
    fast = Sampler(1).flip(np.array([3]), 300, 0.5)
    monkeypatch.setattr(exact, "LIBRARY_ERROR", 1.0)
    np.testing.assert_array_equal(Sampler(1).flip(np.array([3]), 300, 0.5), fast)


def test_the_cost_follows_the_flips_and_not_the_pairs():
    assert 300 < len(Sampler(0).flip(np.zeros(0, int), 10**13, 1 / 24)) < 450


def test_pairs_are_numbered_and_found_again():
    np.testing.assert_array_equal(from_pair_numbers(pair_numbers(adjacency(GRAPH)), 450).toarray(), UPPER)


def test_a_graph_in_many_parts_keeps_its_order(monkeypatch):
    monkeypatch.setattr("npm_toolkit.data.matrix.inputs.BLOCK_BYTES", 3000)
    assert (adjacency(GRAPH) != GRAPH).nnz == 0


def test_a_response_is_unbiased():
    edges = ProtectedEdges(GRAPH, nt.Edge(), PrivacyParameters(1, 0, seed=0))
    released = Response(edges)
    error = released.times(torch.eye(450, dtype=torch.float64)).numpy() - GRAPH
    assert abs(error.mean()) < 0.015
    assert error.std() == pytest.approx(released.deviation, rel=0.01)


@pytest.mark.parametrize("method", ["power", "randomized-response"])
def test_both_mechanisms_find_the_leading_vectors(method, device):
    result = svd(method=method, device=device)
    assert result.method == method
    assert captured_variance(GRAPH, result.components) > 0.95
    true = np.linalg.norm(GRAPH @ result.components.T, axis=0)
    assert (abs(result.singular_values - true) < 4 * result.singular_value_noise).all()


def test_the_choice_follows_the_budget_the_size_and_the_ledger():
    assert (svd().method, svd(delta=0, epsilon=1).method) == ("randomized-response",) * 2
    assert svd(sparse.csr_array((30_000, 30_000)), epsilon=1, iterations=None).method == "power"
    gaussian, pure = nt.Ledger(9, 1e-6), nt.Ledger(9, 0)
    with pytest.warns(UserWarning, match="pure reserve"):
        assert svd(ledger=gaussian, seed=None).method == "power"
    with pytest.raises(ValueError, match="cannot hold"):
        svd(ledger=gaussian, seed=None, method="randomized-response")
    svd(ledger=gaussian, seed=None, unit=nt.Entry(1, symmetric=True))
    assert (svd(ledger=pure, seed=None, delta=0).method, pure.spent) == ("randomized-response", 4)


def test_the_pure_reserve_pays_for_randomized_response_while_it_lasts():
    # At first the call fits only the reserve, and then only the Gaussian part.
    ledger = nt.Ledger(9, 1e-6, pure_epsilon=6)
    first = svd(ledger=ledger, seed=None)
    assert (first.method, first.receipt.mu, ledger.spent) == ("randomized-response", None, 4)
    with pytest.warns(UserWarning, match="pure reserve"):
        second = nt.private_cluster(GRAPH, 3, unit=nt.Edge(), epsilon=3, delta=1e-6, ledger=ledger)
    assert "pure reserve" in str(second.receipt)
    assert second.receipt.mu
    with pytest.raises(ValueError, match="cap"):
        svd(ledger=ledger, seed=None, epsilon=2, method="power")
    assert ledger.spent == pytest.approx(7)


@pytest.mark.parametrize("function", [nt.private_svd, nt.private_cluster])
@pytest.mark.parametrize("epsilon", [0.5, 4, 20])
def test_the_sparse_product_is_compiled_before_the_charge(function, epsilon, monkeypatch):
    graph = sparse.csr_array((9000, 9000))
    ledger = nt.Ledger(50, 1e-6, pure_epsilon=20)
    monkeypatch.setattr(entries, "CACHED_BYTES", 0)
    monkeypatch.setattr(entries, "import_module", Mock(side_effect=ImportError("No compiler")))
    with pytest.raises(ImportError, match="No compiler"):
        function(graph, 2, unit=nt.Edge(), epsilon=epsilon, delta=1e-6, ledger=ledger)
    assert ledger.spent == 0


def test_weights_and_loops_do_not_count_and_a_directed_graph_is_refused():
    np.testing.assert_array_equal(svd(7 * GRAPH + sparse.eye_array(450)).components, svd().components)
    with pytest.raises(ValueError, match="not symmetric"):
        svd(UPPER)


@pytest.mark.parametrize("method", ["power", "randomized-response"])
def test_communities_are_found_despite_hubs_and_noise_is_announced(method, monkeypatch, device):
    monkeypatch.setattr(by_edge, "prefers_response", lambda *_: method != "power")
    options = {"unit": nt.Edge(), "delta": 1e-6, "seed": 0, "device": device}
    with warnings.catch_warnings():
        warnings.simplefilter("error", MostlyNoiseWarning)
        found = nt.private_cluster(GRAPH, 3, epsilon=3, **options)
    assert found.method == method
    assert accuracy(GROUPS, found.labels) > 0.97
    with pytest.warns(MostlyNoiseWarning):
        nt.private_cluster(sparse.csr_array((450, 450)), 3, epsilon=0.5, **options)
    for seed in range(5):
        with pytest.warns(MostlyNoiseWarning):
            nt.private_cluster(GRAPH, 3, epsilon=0.01, **options | {"seed": seed})
