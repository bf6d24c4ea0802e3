import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.preprocessing import normalize

import npm_toolkit as nt
from npm_toolkit.diagnostics.svd import captured_variance

METHODS = [(100, 1e-6, "covariance"), (100_000, 1e-6, "power"), (100, 0, "exponential"), (6000, 0, "power")]


def plan(n_rows=5000, n_columns=100, k=3, **options):
    return nt.forecast(n_rows, n_columns, k, **{"epsilon": 1, "delta": 1e-6, **options})


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("epsilon", "delta"), [(0.25, 1e-6), (1, 1e-6), (4, 0)])
def test_is_near_real_runs_on_digits(epsilon, delta):
    pixels = load_digits().data
    X = normalize(pixels - pixels.mean(axis=0))
    shares = np.linalg.svd(X, compute_uv=False)[:5] ** 2 / len(X)
    budget = {"epsilon": epsilon, "delta": delta}
    runs = [nt.private_svd(X, 5, unit=nt.Row(1), seed=seed, **budget) for seed in range(5)]
    real = np.mean([captured_variance(X, run.components) for run in runs])
    expected = nt.forecast(*X.shape, 5, variance_shares=shares, **budget)
    assert -0.08 <= expected.captured_variance - real <= 0.03
    assert expected.method == runs[0].method


@pytest.mark.parametrize(("n_columns", "delta", "method"), METHODS)
def test_rises_from_chance_to_one(n_columns, delta, method):
    found = plan(1000, n_columns, epsilon=np.geomspace(1e-4, 1e9, 60), delta=delta)
    assert found.method == method
    assert np.diff(found.captured_variance).min() > -1e-12
    assert found.captured_variance[0] == pytest.approx(3 / n_columns / sum(found.variance_shares), abs=0.01)
    assert found.captured_variance[-1] == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(("n_columns", "delta", "_"), METHODS)
def test_what_a_target_needs_just_reaches_it(n_columns, delta, _):
    found = plan(n_columns=n_columns, delta=delta)
    epsilon, n = found.epsilon_for(0.9), found.rows_for(0.9)
    assert plan(5000, n_columns, epsilon=epsilon, delta=delta).captured_variance == pytest.approx(0.9)
    fewer, enough = (plan(rows, n_columns, delta=delta).captured_variance for rows in (n - 1, n))
    assert fewer < 0.9 <= enough


def test_a_billion_rows():
    assert 0.999 < plan(10**9, 100_000, 50).captured_variance <= 1


def test_centring_standardizing_and_even_columns_cost_accuracy():
    svd, pca, standard, even = (
        plan(**options).captured_variance
        for options in ({}, {"pca": True}, {"standardize": True}, {"spread": "even"})
    )
    assert svd > pca > standard
    assert svd > even


def test_missing_shares_are_filled_in_below_the_given_ones():
    shares = plan(k=5, variance_shares=[0.02, 0.3]).variance_shares
    assert shares[:2] == (0.3, 0.02)
    assert len(shares) == 5
    assert list(shares) == sorted(shares, reverse=True)


def test_all_components_or_no_variance_left():
    assert plan(k=100).captured_variance == 1
    assert 0.9 < plan(n_columns=2000, variance_shares=[1]).captured_variance <= 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"variance_shares": [30, 20]}, "0.3 for 30%"),
        ({"variance_shares": [0.3, -0.1]}, "at least 0"),
        ({"variance_shares": [float("nan")]}, "at least 0"),
        ({"variance_shares": [0.001]}, "largest shares"),
        ({"epsilon": []}, "empty"),
        ({"epsilon": [1, 0]}, "epsilon"),
        ({"k": 101}, "number of columns"),
        ({"spread": "flat"}, "spread"),
    ],
)
def test_refuses_bad_assumptions(options, message):
    with pytest.raises(ValueError, match=message):
        plan(**options)


def test_refuses_an_unclear_target():
    with pytest.raises(ValueError, match="below 1"):
        plan().epsilon_for(95)
    with pytest.raises(ValueError, match="Say which"):
        plan(epsilon=[1, 2]).rows_for(0.9)


def test_a_strong_direction_in_a_wide_table_is_taken_to_be_spread():
    options = {"n_columns": 2000, "variance_shares": [0.3, 0.1, 0.05]}
    assert plan(**options).captured_variance == plan(**options, spread="even").captured_variance
