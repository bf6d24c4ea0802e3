import warnings

import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.preprocessing import StandardScaler, normalize

import npm_toolkit as nt
from npm_toolkit.diagnostics.svd import captured_variance
from npm_toolkit.tables.forecast import _curve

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
    assert -0.12 <= expected.captured_variance - real <= 0.03
    assert expected.method == runs[0].method


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("standardize", "bounds"), [(False, (0, 16)), (True, None)])
def test_is_near_real_fits_of_a_pca(standardize, bounds):
    pixels = load_digits().data
    truth = np.cov(StandardScaler(with_std=standardize).fit_transform(pixels).T)
    best = np.linalg.eigvalsh(truth)[-5:]
    options = {"epsilon": 1, "delta": 1e-6, "standardize": standardize}
    fits = [nt.PrivatePCA(5, bounds=bounds, random_state=seed, **options).fit(pixels) for seed in range(3)]
    real = np.mean([np.trace(fit.components_ @ truth @ fit.components_.T) for fit in fits]) / best.sum()
    options |= {"pca": True, "bounded": bounds is not None, "variance_shares": best / truth.trace()}
    assert -0.25 <= nt.forecast(*pixels.shape, 5, **options).captured_variance - real <= 0.03


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("n_columns", "k", "epsilon"), [(300, 3, 1), (1200, 3, 2), (120, 50, 4)])
def test_a_smaller_table_stands_for_a_wide_one_or_for_many_components(n_columns, k, epsilon):
    variances = np.r_[np.linspace(20, 10, k), np.ones(n_columns - k)]
    rng = np.random.default_rng(0)
    axes = np.linalg.qr(rng.standard_normal((n_columns, n_columns))).Q
    X = normalize(rng.standard_normal((3000, n_columns)) * np.sqrt(variances) @ axes)
    best = np.linalg.eigvalsh(X.T @ X)[-k:]
    found = nt.private_svd(X, k, unit=nt.Row(1), epsilon=epsilon, delta=1e-6, seed=0).components
    real = np.square(X @ found.T).sum() / best.sum()
    expected = plan(*X.shape, k, epsilon=epsilon, variance_shares=best / len(X))
    assert -0.25 <= expected.captured_variance - real <= 0.03


@pytest.mark.parametrize(("n_columns", "delta", "method"), METHODS)
def test_rises_from_chance_to_one(n_columns, delta, method):
    found = plan(1000, n_columns, epsilon=np.geomspace(1e-4, 1e9, 60), delta=delta)
    assert found.method == method
    assert np.diff(found.captured_variance).min() > -1e-12
    assert found.captured_variance[0] == pytest.approx(3 / n_columns / sum(found.variance_shares), abs=0.01)
    assert found.captured_variance[-1] == pytest.approx(1, abs=2e-3)


@pytest.mark.parametrize(("n_columns", "delta", "_"), METHODS)
def test_what_a_target_needs_just_reaches_it(n_columns, delta, _):
    found = plan(n_columns=n_columns, delta=delta)
    epsilon, n = found.epsilon_for(0.9), found.rows_for(0.9)
    assert plan(5000, n_columns, epsilon=epsilon, delta=delta).captured_variance == pytest.approx(0.9)
    fewer, enough = (plan(rows, n_columns, delta=delta).captured_variance for rows in (n - 1, n))
    assert fewer < 0.9 <= enough


def test_repeats_itself_whatever_was_asked_before_and_warns_of_nothing():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        among_others = plan(epsilon=[8, 0.01, 1]).captured_variance[-1]
        _curve.cache_clear()
        assert plan().captured_variance == among_others


def test_a_pca_is_forecast_with_its_own_method():
    assert plan(n_columns=3, delta=0, pca=True).method == "covariance"
    assert plan(n_columns=3, delta=0).method == "exponential"


def test_heavy_tails_and_even_columns_cost_accuracy():
    typical, even, light, heavy = (
        plan(2000, **options).captured_variance
        for options in ({"spread": "typical"}, {}, {"pca": True, "heavy_tails": False}, {"pca": True})
    )
    assert typical > even > light > heavy


def test_missing_shares_are_filled_in_below_the_given_ones():
    shares = plan(k=5, variance_shares=[0.02, 0.3]).variance_shares
    assert shares[:2] == (0.3, 0.02)
    assert len(shares) == 5
    assert list(shares) == sorted(shares, reverse=True)


def test_all_components_or_no_variance_left():
    assert plan(k=100).captured_variance == pytest.approx(1)
    assert 0.9 < plan(variance_shares=[1]).captured_variance <= 1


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
