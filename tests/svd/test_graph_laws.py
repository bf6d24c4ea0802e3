"""What an embedding under `Edge` must keep to, for few and for many components."""

import warnings

import numpy as np
import pytest
from scipy import sparse

import npm_toolkit as nt
from npm_toolkit.notices import MostlyNoiseWarning

N = 480


def communities(degree, blocks, exponent):
    """Four edges in five stay within a block, whose i-th node has a degree in proportion to i^-exponent."""
    rng = np.random.default_rng(0)
    chances = np.arange(1, N // blocks + 1) ** -exponent
    ends = rng.choice(len(chances), (2, N * degree // 2), p=chances / chances.sum())
    block = rng.integers(blocks, size=ends.shape)
    block[1] = np.where(rng.random(ends.shape[1]) < 0.2, block[1], block[0])
    half = sparse.coo_array((np.ones(ends.shape[1]), ends * blocks + block), shape=(N, N)).toarray()
    upper = np.triu(half + half.T, 1) > 0
    return (upper | upper.T).astype(float)


def leading(matrix, k):
    values, vectors = np.linalg.eigh(matrix)
    return vectors[:, np.argsort(-abs(values))[:k]]


def plain_response(graph, k, epsilon):
    chance = 1 / (1 + np.exp(epsilon))
    flips = np.triu(np.random.default_rng(1).random(graph.shape) < chance, 1)
    return leading(abs(graph - (flips | flips.T)) - chance * (1 - np.eye(N)), k)


def embed(graph, k, epsilon, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", MostlyNoiseWarning)
        result = nt.private_svd(graph, k, unit=nt.Edge(), epsilon=epsilon, delta=1e-6, seed=0, **options)
    return result, any(warning.category is MostlyNoiseWarning for warning in caught)


@pytest.mark.parametrize(
    ("degree", "blocks", "exponent", "k"), [(60, 12, 0, 12), (20, 4, 0.7, 1), (20, 4, 0.7, 16)]
)
def test_an_embedding_gains_from_budget_keeps_up_with_plain_flips_and_is_honest(degree, blocks, exponent, k):
    graph = communities(degree, blocks, exponent)
    exact = leading(graph, k)

    def captured(vectors):
        return np.square(graph @ vectors).sum() / np.square(graph @ exact).sum()

    best, covered, excess = 0, [], []
    for epsilon in 0.3, 1.5, 3, 1e4:
        result, warned = embed(graph, k, epsilon)
        vectors = result.components.T
        rival = captured(plain_response(graph, k, min(epsilon, 30)))
        assert captured(vectors) > max(best, rival) - 0.05
        best = max(best, captured(vectors))
        alignment = np.square(exact.T @ vectors).sum(axis=0).mean()
        excess.append(result.alignment.mean() - alignment)
        assert warned or alignment > 0.25
        error = abs(result.singular_values - np.linalg.norm(graph @ vectors, axis=0))
        covered.extend(error <= 2 * result.singular_value_noise + 1e-3)
    assert best > 0.99
    assert max(excess) < 0.2
    assert np.abs(excess).mean() < 0.12
    assert np.mean(covered) > 0.85


@pytest.mark.parametrize("refine", [True, False])
def test_randomized_response_does_not_vouch_for_its_own_noise(refine):
    graph = np.kron(np.eye(2), np.ones((N // 2, N // 2)))
    result, warned = embed(graph, 10, 0.5, method="randomized-response", refine=refine)
    assert warned
    assert (result.singular_values > result.noise_floor).sum() == 2
    np.testing.assert_allclose(result.singular_values[:2], N / 2, rtol=0.05)
    # The noise's own eigenvalues are near 87.
    assert np.median(result.singular_values[2:]) < 15
    assert result.alignment[2:].max() < 0.2


def test_shrinkage_finds_hubs_that_plain_flips_miss():
    graph = communities(20, 4, 0.7)
    refined, plain = (embed(graph, 8, 1.5, method="randomized-response", refine=r)[0] for r in (True, False))
    assert np.square(graph @ refined.components.T).sum() > 1.1 * np.square(graph @ plain.components.T).sum()
