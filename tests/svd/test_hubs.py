import re

import numpy as np
import pytest
import torch
from scipy import sparse
from scipy.sparse.linalg import eigsh

import npm_toolkit as nt
from npm_toolkit.audit.cases import all_cases
from npm_toolkit.diagnostics.svd import captured_variance
from npm_toolkit.privacy.accounting import Cost, gaussian_mu
from npm_toolkit.privacy.edges import ProtectedEdges
from npm_toolkit.privacy.handle import PrivacyParameters


def power_law(n, exponent):
    chances = np.arange(1, n + 1) ** -exponent
    rng = np.random.default_rng(0)
    ends = rng.permutation(n)[rng.choice(n, (2, 10 * n), p=chances / chances.sum())]
    half = sparse.csr_array((np.ones(10 * n), ends), shape=(n, n))
    upper = sparse.triu(half + half.T, 1, format="csr").sign()
    return upper + upper.T


GRAPH = power_law(4000, 0.8)
LEADING = eigsh(GRAPH, 3, v0=np.ones(4000))[1]


def svd(A=GRAPH, k=3, **options):
    defaults = {"unit": nt.Edge(), "epsilon": 4, "delta": 1e-6, "seed": 0, "method": "power"}
    return nt.private_svd(A, k, **defaults | options)


def mechanisms(result):
    return list(dict.fromkeys(release.mechanism for release in result.receipt.releases))


@pytest.mark.parametrize(("epsilon", "least"), [(4, 0.92), (8, 0.98), (100, 0.999)])
def test_the_split_finds_the_vectors_of_hubs_and_knows_its_errors(epsilon, least, device):
    result = svd(epsilon=epsilon, device=device)
    vectors = result.components.T
    assert captured_variance(GRAPH, result.components) > least
    assert (result.alignment - np.square(LEADING.T @ vectors).sum(axis=0)).max() < 0.2
    np.testing.assert_allclose(result.singular_values, np.linalg.norm(GRAPH @ vectors, axis=0), rtol=0.1)
    assert (np.sum(result.left_vectors * (GRAPH @ vectors), axis=0) > 0).all()


@pytest.mark.parametrize("epsilon", [8, 30])
def test_flattened_steps_own_up_to_the_hubs_that_they_miss(epsilon):
    result = svd(unit=nt.Entry(1, symmetric=True), epsilon=epsilon)
    vectors = result.components.T
    assert (result.alignment - np.square(LEADING.T @ vectors).sum(axis=0)).max() < 0.35
    assert (result.singular_values < 1.15 * np.linalg.norm(GRAPH @ vectors, axis=0)).all()


def test_the_flattening_relaxes_as_the_noise_falls():
    results = (svd(unit=nt.Entry(1, symmetric=True), epsilon=epsilon) for epsilon in (8, 100, 1000))
    assert (
        np.array([captured_variance(GRAPH, each.components) for each in results]) > [0.8, 0.9, 0.98]
    ).all()


def test_a_split_is_charged_as_pure_and_as_gaussian_and_states_no_mu():
    ledger = nt.Ledger(9, 1e-6, pure_epsilon=4)
    result = svd(ledger=ledger, seed=None)
    assert mechanisms(result) == ["laplace", "randomized response", "gaussian"]
    assert result.receipt.cost == Cost(4, gaussian_mu(0.97 * 4, 1e-6))
    assert (result.receipt.mu, ledger.spent) == (None, pytest.approx(7.88))


@pytest.mark.parametrize("method", ["auto", "power"])
def test_without_a_pure_reserve_the_steps_are_gaussian_and_say_so(method):
    with pytest.warns(UserWarning, match="pure reserve"):
        result = svd(ledger=nt.Ledger(4, 1e-6), seed=None, method=method)
    assert (mechanisms(result), result.method) == (["gaussian"], "power")
    assert result.receipt.mu
    assert "pure reserve" in str(result.receipt)


def test_the_other_options_still_apply():
    assert len(svd(iterations=3).trace) == 3
    assert mechanisms(svd(refine=False)) == mechanisms(svd(epsilon=1)) == ["gaussian"]
    pure = svd(delta=0, epsilon=8)
    assert (mechanisms(pure), pure.receipt.cost) == (["laplace", "randomized response"], Cost(8))
    assert captured_variance(GRAPH, pure.components) > 0.9


def test_auto_goes_by_k_and_by_the_released_degrees():
    graph = power_law(2000, 0.3)
    few, many = (svd(graph, k, method="auto", epsilon=3) for k in (1, 6))
    assert (few.method, mechanisms(many)) == ("power", ["randomized response"])
    clique = sparse.block_diag([np.ones((300, 300)), sparse.csr_array((1700, 1700))])
    cored = svd(graph + clique, 1, method="auto", epsilon=3)
    assert (cored.method, mechanisms(cored)) == ("randomized-response", ["laplace", "randomized response"])


def test_the_noise_of_the_other_rows_does_not_erase_the_hubs():
    graph = power_law(500, 0.3)
    assert captured_variance(graph, svd(graph, 24, epsilon=6).components) > 0.6


@pytest.mark.filterwarnings("ignore::npm_toolkit.notices.MostlyNoiseWarning")
@pytest.mark.parametrize(("n", "k"), [(1, 1), (2, 1), (4, 1), (6, 6), (12, 2)])
@pytest.mark.parametrize("fill", [0, 1])
def test_tiny_empty_and_complete_graphs_run(n, k, fill):
    result = svd(np.full((n, n), fill), k, epsilon=20)
    np.testing.assert_allclose(result.components @ result.components.T, np.eye(k), atol=1e-8)
    assert np.isfinite([result.singular_values, result.singular_value_noise, result.alignment]).all()


def test_after_the_degrees_no_pair_can_be_read_twice():
    def after_degrees():
        edges = ProtectedEdges(np.ones((9, 9)), nt.Edge(), PrivacyParameters(4, 1e-6, seed=0))
        edges.degrees(0.05)
        return edges

    edges = after_degrees()
    with pytest.raises(RuntimeError, match="is left"):
        edges.product(torch.ones(9, 1, dtype=torch.float64), 0.01, "the whole graph")
    with pytest.raises(RuntimeError, match="every node once"):
        edges.split(np.zeros(9, int), 2)
    _, others = edges.split(np.arange(9), 2)
    responded = after_degrees()
    responded.respond()
    for handle in (edges, others, responded):
        with pytest.raises(RuntimeError, match="charged"):
            handle.split(np.arange(handle.n_rows), 1)
        with pytest.raises(RuntimeError, match="charged"):
            handle.respond()


@pytest.mark.filterwarnings("ignore::npm_toolkit.notices.MostlyNoiseWarning")
@pytest.mark.parametrize(("name", "shown"), [("no", "0"), ("some", r"[1-9]\d*"), ("all", "many")])
def test_the_audit_reaches_every_choice_and_the_receipt_names_it(name, shown):
    (case,) = (case for case in all_cases() if case.name == f"SVD, Edge, auto, {name} hubs")
    graph, _ = case.pairs["an edge from a hub"]
    result = case.function(graph, epsilon=case.epsilon, delta=case.delta, seed=0)
    assert re.search(f"showed {shown} hubs", str(result.receipt))
