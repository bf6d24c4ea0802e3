"""The released locations, scales and lengths, against those of the table itself."""

import math

import numpy as np
import pytest

import npm_toolkit as nt
from npm_toolkit.data.schema import Schema
from npm_toolkit.privacy.handle import PrivacyParameters
from npm_toolkit.privacy.rows import ProtectedRows
from npm_toolkit.svd.lengths import Lengths, significant
from npm_toolkit.tables.bounds import Ranges
from npm_toolkit.tables.columns import locate_columns
from npm_toolkit.tables.preparation import prepare

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

SEEDS = range(5)


def protected(X, seed=0, epsilon=2, delta=1e-6):
    schema = Schema(allows_missing=bool(np.isnan(X).any()))
    return ProtectedRows(X, nt.Row(1), PrivacyParameters(epsilon, delta, seed=seed), schema=schema)


def unbounded(X):
    return Ranges.of_ball(X.shape[1], math.inf)


def located(X, seed=0, **budget):
    return locate_columns(protected(X, seed, **budget), unbounded(X), len(X))


SHAPES = {
    "about 0": lambda z: z,
    "narrow and far from 0": lambda z: 1990 + 20 * z,
    "negative": lambda z: -5e7 + 1e7 * z,
    "tiny": lambda z: 1e-6 * (3 + z),
    "skewed": lambda z: np.exp(5 + 0.6 * z),
    "often 0": lambda z: 300 * np.maximum(z, 0),
    "yes or no": lambda z: 1.0 * (z > 0.5),
}


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_a_column_of_any_shape_is_located_without_bounds(shape):
    X = shape(np.random.default_rng(0).normal(size=(500, 3)))
    found = [located(X, seed) for seed in SEEDS]
    assert np.median([abs(each.location - X.mean(axis=0)) / X.std(axis=0) for each in found]) < 0.3
    assert np.median([abs(np.log2(each.scale / X.std(axis=0))) for each in found]) < 0.7


def test_missing_cells_are_counted_and_do_not_pull_the_location():
    X = np.random.default_rng(0).normal(100, 10, (2000, 2))
    X[:800, 0] = np.nan
    found = [
        prepare(protected(X, seed), unbounded(X), standardize=True, method="covariance") for seed in SEEDS
    ]
    present, location, scale = np.median(
        [(each.present, each.centre, each.cells.variance**0.5) for each in found], axis=0
    )
    np.testing.assert_allclose(present, [0.6, 1], atol=0.05)
    np.testing.assert_allclose(location, 100, atol=2)
    np.testing.assert_allclose(scale, 10, rtol=0.3)


def test_many_people_show_a_tail_that_holds_most_of_the_variance():
    X = np.random.default_rng(0).normal(size=(20_000, 1))
    X[:200] += 100
    found = located(X)
    assert found.scale == pytest.approx(X.std(), rel=0.25)


@pytest.mark.parametrize("size", [1e-8, 1, 1e12])
@pytest.mark.parametrize(("n", "tolerance"), [(500, 0.35), (20_000, 0.1)])
def test_the_lengths_are_found_far_from_the_guess(size, n, tolerance):
    X = size * np.random.default_rng(0).normal(size=(n, 5))
    lengths = np.linalg.norm(X, axis=1)
    found = [Lengths.fitted(protected(X, seed), n, 0.03, math.inf, 16, 8) for seed in SEEDS]
    radius = np.median(lengths)
    assert np.median([each.mean_square() for each in found]) / np.mean(lengths**2) == pytest.approx(
        1, rel=tolerance
    )
    assert np.median([each.quantile(0.5) for each in found]) / radius == pytest.approx(1, rel=tolerance)


def test_what_clipping_removes_follows_from_the_histogram():
    lengths = Lengths(np.array([1e-9, 1, 4]), np.array([0, 0.8, 0.2]), step=2)
    assert lengths.mean_square() == pytest.approx(4)
    assert lengths.kept_fraction(2) == pytest.approx(1.6 / 4)
    assert lengths.mean_weight(2) == pytest.approx(0.85)
    # The long rows held 80% of the variance, and keep 50%.
    assert lengths.distortion(2) == pytest.approx(0.3)
    assert lengths.distortion(4) == pytest.approx(0)


def test_more_noise_asks_for_a_shorter_radius():
    X = np.random.default_rng(0).standard_t(4, size=(20_000, 5))
    lengths = Lengths.fitted(protected(X), len(X), 0.5, math.inf, 2, 2)
    exact, noisy = (lengths.radius(noise, harm=1, degree=2) for noise in (1e-9, 0.1))
    assert lengths.kept_fraction(exact) > 0.99
    assert noisy < exact / 2


@pytest.mark.parametrize("pure", [False, True])
def test_only_the_bins_that_hold_people_stand_out_of_the_noise(pure):
    rng = np.random.default_rng(0)
    counts = rng.laplace(0, 0.5**0.5, 2000) if pure else rng.normal(size=2000)
    counts[700] += 30
    assert np.flatnonzero(significant(counts, 1, 1, pure)).tolist() == [700]


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("delta", [1e-6, 0])
def test_prepared_rows_lie_about_their_centre_and_leave_budget(standardize, delta):
    X = np.random.default_rng(0).normal(100, 10, (3000, 4))
    rows = protected(X, delta=delta)
    prepared = prepare(rows, unbounded(X), standardize=standardize, method="covariance")
    assert prepared.count == pytest.approx(len(X), rel=0.05)
    np.testing.assert_allclose(prepared.centre, 100, atol=5)
    lengths = np.linalg.norm((X - prepared.centre) / prepared.scale, axis=1)
    assert np.median(lengths) < prepared.radius < 2 * lengths.max()
    assert rows.remaining > 0.3
