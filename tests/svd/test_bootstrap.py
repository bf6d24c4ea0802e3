import warnings

import numpy as np
import pytest
from scipy import sparse
from sklearn.datasets import load_digits
from sklearn.preprocessing import normalize

import npm_toolkit as nt
from npm_toolkit.notices import MostlyNoiseWarning

rng = np.random.default_rng(0)
DIGITS = normalize(load_digits().data - load_digits().data.mean(axis=0))
ends = rng.choice(400, (2, 12_000), p=normalize([np.arange(1, 401) ** -0.7], "l1")[0])
half = sparse.csr_array((np.ones(12_000), ends), shape=(400, 400))
GRAPH = (half + half.T).sign().toarray()

CASES = {
    "covariance": (DIGITS, {"unit": nt.Row(1), "method": "covariance", "delta": 1e-6}, (0.1, 0.3, 2)),
    "power": (DIGITS, {"unit": nt.Row(1), "method": "power", "delta": 1e-6}, (0.1, 0.3, 2)),
    "exponential": (DIGITS, {"unit": nt.Row(1), "method": "exponential", "delta": 0}, (0.3, 3, 20)),
    "edge": (GRAPH, {"unit": nt.Entry(1, symmetric=True), "delta": 1e-6}, (0.1, 1, 4)),
    # Its mean error is near the limit, so it takes more runs to measure.
    "entry": (GRAPH, {"unit": nt.Entry(1), "delta": 1e-6}, (0.1, 1, 4) * 5),
}


@pytest.mark.parametrize(("X", "options", "epsilons"), CASES.values(), ids=CASES)
def test_a_result_knows_its_errors_and_tells_one_story(X, options, epsilons):
    k, errors, covered, warned = 5, [], [], []
    leading = np.linalg.svd(X, full_matrices=False).Vh[:k]
    for seed, epsilon in enumerate(epsilons * 2):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", MostlyNoiseWarning)
            result = nt.private_svd(X, k, epsilon=epsilon, seed=seed, **options)
        vectors, values = result.components.T, result.singular_values
        errors.append(abs(result.alignment - ((leading @ vectors) ** 2).sum(axis=0)))
        covered.append(abs(values - np.linalg.norm(X @ vectors, axis=0)) <= 2 * result.singular_value_noise)
        under = values < result.noise_floor
        warned.append(any(warning.category is MostlyNoiseWarning for warning in caught))
        assert warned[-1] == (2 * under.sum() > k)
        assert (result.alignment[under] <= 0.5).all()
        assert (np.diff(values) <= 0).all()
    # On inputs this small the truth itself varies by about 0.1 from run to run.
    assert np.mean(errors) < 0.15
    assert np.mean(covered) >= 0.85
    assert any(warned)


def test_choosing_vectors_in_a_noisy_covariance_does_not_inflate_their_values():
    result = nt.private_svd(np.zeros((10, 200)), 5, unit=nt.Row(1), epsilon=1, delta=1e-6, seed=0)
    assert np.mean(result.singular_values <= 2 * result.singular_value_noise) >= 0.8
    assert result.alignment.max() < 0.2
