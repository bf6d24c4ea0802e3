"""PrivatePCA from hundreds of people and loose bounds or none, against the exact PCA of the same table."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.decomposition import PCA

import npm_toolkit as nt
from npm_toolkit.diagnostics.svd import captured_variance
from npm_toolkit.notices import UnmeasuredColumnWarning

pytestmark = pytest.mark.filterwarnings(
    "error::RuntimeWarning",
    "ignore::npm_toolkit.notices.UnmeasuredColumnWarning",
    "ignore::npm_toolkit.notices.UnlikeUnitsWarning",
)

MEANS = np.array([45, 170, 5e4, 3, 120, 0.5])
SCALES = np.array([12, 10, 1.5e4, 1, 20, 0.1])
FAIR = (0, np.array([100, 250, 2e5, 10, 300, 1]))
BOUNDS = {"fair": FAIR, "1,000 times too wide": (0, 1000 * FAIR[1]), "none": None}
BOUNDS["all floats"] = (np.finfo(float).min, np.finfo(float).max)
SEEDS = range(5)


def scores(n=500):
    """Six columns of variance 1. Four follow one factor, and two another."""
    rng = np.random.default_rng(0)
    loadings = 0.9 * np.array([[1, -1, 1, -1, 0, 0], [0, 0, 0, 0, 1, 1]])
    return rng.normal(size=(n, 2)) @ loadings + rng.normal(0, 0.19**0.5, (n, 6))


TABLE = MEANS + SCALES * scores()


def pca(k=2, seed=0, **options):
    return nt.PrivatePCA(k, random_state=seed, **{"epsilon": 2, "delta": 1e-6, "standardize": True} | options)


def fits(X, k=2, groups=None, seeds=SEEDS, **options):
    return [pca(k, seed, **options).fit(X, groups=groups) for seed in seeds]


def standardized(X):
    return np.nan_to_num((X - np.nanmean(X, axis=0)) / np.nanstd(X, axis=0))


def assert_usually_close(models, X, captured=0.9):
    """In the median fit: the components, the mean in units of the scale, and the scale."""
    mean, scale = np.nanmean(X, axis=0), np.nanstd(X, axis=0)
    assert np.median([captured_variance(standardized(X), each.components_) for each in models]) > captured
    assert np.median([abs((each.mean_ - mean) / scale).max() for each in models]) < 0.25
    assert np.median([abs(np.log(each.scale_ / scale)).max() for each in models]) < 0.3


@pytest.mark.parametrize("bounds", BOUNDS.values(), ids=BOUNDS)
def test_500_people_give_the_components_means_and_scales(bounds):
    assert_usually_close(fits(TABLE, bounds=bounds), TABLE)


@pytest.mark.parametrize("factors", [-1, 1e12, 1e-9, [-1e9, 1, -1e-6, 1e6, -1, 1]], ids=str)
def test_negative_huge_and_tiny_values_need_no_bounds(factors):
    X = (MEANS + SCALES * scores(1000)) * factors
    assert_usually_close(fits(X), X)


def test_pure_privacy_needs_no_bounds():
    X = MEANS + SCALES * scores(3000)
    models = fits(X, delta=0)
    assert_usually_close(models, X)
    assert models[0].receipt_.delta == 0


def test_missing_values_leave_the_components_means_and_scales():
    X = MEANS + SCALES * scores(1500)
    X[np.random.default_rng(1).random(X.shape) < [0.3, 0, 0.1, 0, 0.2, 0]] = np.nan
    assert_usually_close(fits(X, missing="mean"), X)


def test_each_person_counts_once_however_many_rows_they_have():
    # A tenth of the people have the highest first scores, and 30 rows each.
    people = np.repeat(np.argsort(TABLE[:, 0]), [1] * 450 + [30] * 50)
    assert_usually_close(fits(TABLE[people], groups=people), TABLE)


@pytest.mark.parametrize("standardize", [False, True])
def test_sparse_rows_give_the_dense_result_without_bounds(standardize):
    X = TABLE * (scores() > 0)
    dense, stored = (
        pca(standardize=standardize, log=[2]).fit_transform(form) for form in (X, sparse.csr_array(X))
    )
    np.testing.assert_allclose(stored, dense, atol=1e-4 * abs(dense).max())


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("bounds", [(-1, 0.5), (None, 0.5), (-1, np.inf)], ids=str)
def test_cells_are_clamped_to_the_bounds(bounds, standardize):
    X = scores()
    X[:5] *= 1e6
    fitted, clamped = (pca(bounds=bounds, standardize=standardize).fit(form) for form in (X, X.clip(*bounds)))
    np.testing.assert_array_equal(fitted.components_, clamped.components_)
    np.testing.assert_array_equal(fitted.mean_, clamped.mean_)


@pytest.mark.parametrize("bounds", [(0, 200), (-1e5, 1e5), None], ids=str)
def test_the_error_of_the_mean_is_not_the_first_component(bounds):
    X = 50 + 5 * scores()
    exact = PCA(1).fit(X)
    models = fits(X, 1, bounds=bounds, standardize=False)
    assert np.median([(each.components_[0] @ exact.components_[0]) ** 2 for each in models]) > 0.9
    assert np.median([each.explained_variance_[0] for each in models]) == pytest.approx(
        exact.explained_variance_[0], rel=0.25
    )


@pytest.mark.parametrize("n_levels", [2, 50])
def test_a_category_counts_as_one_variable(n_levels):
    # Two numbers share a variance of 1.8. Scaled like numbers, yes and no would share one of 2.
    numbers = scores(4000)[:, 4:]
    kinds = np.random.default_rng(1).integers(n_levels, size=len(numbers))
    frame = pd.DataFrame(numbers).assign(kind=kinds)
    fitted = pca(categories={"kind": range(n_levels)}).fit(frame)
    assert (fitted.components_[0, :2] ** 2).sum() > 0.9
    np.testing.assert_allclose(fitted.explained_variance_, [1.81, 1], rtol=0.25)


def test_the_noise_of_rare_levels_does_not_drown_the_numbers():
    numbers = scores(2000)
    weights = 1 / np.arange(3, 53)
    kinds = np.random.default_rng(1).choice(50, len(numbers), p=weights / weights.sum())
    levels = np.eye(50)[kinds]
    exact = PCA(3).fit(np.c_[standardized(numbers), levels / levels.mean(axis=0) ** 0.5])
    models = fits(pd.DataFrame(numbers).assign(kind=kinds), 3, categories={"kind": range(50)})
    variances = np.median([each.explained_variance_ for each in models], axis=0)
    np.testing.assert_allclose(variances, exact.explained_variance_, rtol=0.3)
    alignment = np.median([each.alignment_ for each in models], axis=0)
    assert alignment[0] > 0.9
    assert alignment[2] < 0.6


@pytest.mark.parametrize(("low", "shift"), [(None, 1), (0, 1), (1e-3, 0), (-4, 5)])
def test_log_gives_the_pca_of_the_logarithm(low, shift):
    X = scores(2000)
    X[:, 0] = np.exp(6 + 1.5 * X[:, 0])
    logged = np.c_[np.log(X[:, 0] + shift), X[:, 1:]]
    fitted = pca(6, bounds=([low, *[None] * 5], None), log=[0], epsilon=1e4).fit(X)
    exact = PCA(6).fit(standardized(logged))
    np.testing.assert_allclose(fitted.mean_, logged.mean(axis=0), atol=0.02)
    np.testing.assert_allclose(fitted.scale_, logged.std(axis=0), rtol=0.02)
    coordinates = fitted.transform(X)
    np.testing.assert_allclose(
        abs(coordinates[:, :2]), abs(exact.transform(standardized(logged))[:, :2]), atol=0.1
    )
    np.testing.assert_allclose(fitted.inverse_transform(coordinates), X, atol=1e-6)


def test_a_column_whose_scale_was_not_found_is_named():
    frame = pd.DataFrame(TABLE).assign(rare=np.r_[1e6, np.zeros(499)])
    with pytest.warns(UnmeasuredColumnWarning, match="'rare'"):
        models = fits(frame)
    assert sum(each.unmeasured_ == ["rare"] for each in models) >= len(SEEDS) - 1


@pytest.mark.parametrize("standardize", [False, True])
def test_the_error_estimates_cover_the_whole_fit(standardize):
    stated, true, covered = [], [], []
    for n, epsilon in (100, 0.5), (500, 1), (2000, 1):
        X = 50 + 5 * scores(n)
        exact = PCA(2).fit(standardized(X) if standardize else X)
        for bounds in (0, 100), (0, 1e5), None:
            for fitted in fits(X, seeds=range(20), epsilon=epsilon, bounds=bounds, standardize=standardize):
                stated.extend(fitted.alignment_)
                true.extend(np.square(fitted.components_ @ exact.components_.T).sum(axis=1))
                error = abs(fitted.explained_variance_[0] - exact.explained_variance_[0])
                covered.append(error < 2 * fitted.explained_variance_noise_[0])
    stated, true = np.array(stated), np.array(true)
    # The grid has both wrong components and right ones.
    assert min((true < 0.6).mean(), (stated > 0.9).mean()) > 0.1
    assert ((stated > 0.9) & (true < 0.6)).mean() <= 0.02
    assert abs(stated - true).mean() < 0.12
    assert np.mean(covered) >= 0.85


def test_tied_neighbours_lower_each_others_alignment_though_all_components_are_asked_for():
    white = PCA(whiten=True).fit_transform(np.random.default_rng(0).normal(size=(2000, 4)))
    models = fits(white * [4, 2, 2, 1], 4, bounds=(-20, 20), standardize=False, epsilon=1)
    np.testing.assert_allclose([each.alignment_ for each in models], 1, atol=1e-4)
    own = np.median([each.component_alignment_ for each in models], axis=0)
    assert own[0] > 0.95
    assert own[1:3].max() < 0.9
