"""Three laws for a table's answers: exact in the limit, never behind the plain mechanism, and honest."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression

import npm_toolkit as nt
from npm_toolkit.notices import UnmeasuredColumnWarning

pytestmark = pytest.mark.filterwarnings("ignore::npm_toolkit.notices.UnmeasuredColumnWarning")

SEEDS = range(12)


def trial(rng):
    arm = rng.integers(2, size=602)
    table = {
        "arm": arm,
        "age": rng.normal(45, 13, 602).clip(18, 90),
        "y": rng.random(602) < 0.17 - 0.08 * arm,
    }
    return table, {"bounds": {"arm": (0, 1), "age": (18, 90), "y": (0, 1)}}


def skewed(rng):
    x, z, error = rng.normal(size=(3, 5000))
    table = {"cost": np.exp(6 + x).clip(max=1e5), "visits": rng.poisson(np.exp(z)), "y": x + z + error}
    return table, {"bounds": {"cost": (0, 1e5), "visits": (0, 365), "y": (-20, 20)}}


def half_missing(rng):
    x, z, error = rng.normal(size=(3, 8000))
    return pd.DataFrame({"x": x, "z": z, "y": x - z / 2 + error}).mask(rng.random((8000, 3)) < 0.5), {}


def age_and_its_square(rng):
    age = rng.uniform(18, 80, 5000)
    return {"age": age, "square": age**2, "y": 0.2 * age - 0.002 * age**2 + rng.normal(size=5000)}, {}


def times_and_years(rng):
    x, z, error = rng.normal(size=(3, 5000))
    return {"time": 1.7e9 + 2e6 * x, "year": np.round(2010 + 4 * z), "y": x + z + error}, {}


CASES = pytest.mark.parametrize("case", [trial, skewed, half_missing, age_and_its_square, times_and_years])


@cache
def generated(case):
    table, options = case(np.random.default_rng(0))
    table = pd.DataFrame(table).astype(float)
    return table, options | {"missing": "pairwise" if table.isna().any(axis=None) else None}


def release(table, seed=0, epsilon=1, **options):
    return nt.PrivateCovariance(epsilon=epsilon, delta=1e-6, random_state=seed, **options).fit(table)


@cache
def releases(case, epsilon=1):
    table, options = generated(case)
    return [release(table, seed, epsilon, **options) for seed in range(60 if epsilon == 1 else 3)]


def standard_slopes(table):
    """Return least squares from the pairwise covariances, and the factors that make it unitless."""
    spread = table.std()
    matrix = table.cov() / np.outer(spread, spread)
    cross = matrix["y"].drop("y")
    return np.linalg.solve(matrix.loc[cross.index, cross.index], cross), spread.drop("y") / spread["y"]


def largest_error(found, table):
    described = found.describe()
    slopes, factors = standard_slopes(table)
    errors = [
        (described["mean"] - table.mean()) / table.std(),
        described["std"] / table.std() - 1,
        found.correlation() - table.cov() / np.outer(table.std(), table.std()),
        found.regression("y").coef_ * factors - slopes,
    ]
    return max(np.max(np.abs(np.asarray(error))) for error in errors)


def holds(frame, exact):
    return (frame["low"] <= exact) & (exact <= frame["high"])


@CASES
def test_answers_approach_the_exact_ones(case):
    table, _ = generated(case)
    errors = [
        np.median([largest_error(each, table) for each in releases(case, epsilon)[:12]])
        for epsilon in (1, 30, 1e5)
    ]
    assert errors[0] > errors[1] > errors[2]
    assert errors[2] < 0.02


@pytest.mark.parametrize(("case", "share"), [(trial, 0.15), (skewed, 1)])
def test_no_answer_is_behind_the_plain_mechanism(case, share):
    """That one scales the bounds to ±1, and spends a `share` of the budget on the moments of (1, row).

    With few people in tight bounds, it wins if it has the whole budget, as the manual says.
    """
    table, options = generated(case)
    low, high = np.transpose(list(options["bounds"].values()))
    rows = np.c_[np.ones(len(table)), (2 * table - low - high) / (high - low)]
    # This multiplier gives ε = 1 at δ = 10⁻⁶, and averaging with the transpose is free.
    width = rows.shape[1]
    noise = np.random.default_rng(0).normal(0, 4.225 * width / share**0.5, (200, width, width))
    sums = rows.T @ rows + (noise + noise.transpose(0, 2, 1)) / 2
    means = sums[:, 0, 1:] / sums[:, :1, 0]
    covariances = sums[:, 1:, 1:] / sums[:, :1, :1] - means[:, :, None] * means[:, None]
    half = (high - low) / 2
    plain = means * half + low + half, covariances * np.outer(half, half)
    ours = ([getattr(each, name) for each in releases(case)] for name in ("location_", "covariance_"))
    spread = table.std().to_numpy()
    truths = (table.mean().to_numpy(), spread), (table.cov().to_numpy(), np.outer(spread, spread))
    for found, rival, (exact, unit) in zip(ours, plain, truths, strict=True):
        assert np.mean(abs(found - exact) / unit) < np.mean(abs(rival - exact) / unit)


@CASES
def test_intervals_hold_the_tables_own_answers(case):
    table, _ = generated(case)
    slopes, factors = standard_slopes(table)
    found = releases(case)
    assert np.mean([holds(each.describe(sampling=False), table.mean()) for each in found]) >= 0.85
    summaries = [each.regression("y").summary(sampling=False) for each in found]
    assert np.mean([holds(each, slopes / factors) for each in summaries]) >= 0.85


@pytest.mark.parametrize("case", [trial, skewed, half_missing, times_and_years])
def test_means_are_found_without_bias(case):
    table, _ = generated(case)
    described = [each.describe(sampling=False) for each in releases(case)]
    assert (
        abs(np.mean([each["mean"] for each in described], axis=0) - table.mean()) < 0.05 * table.std()
    ).all()
    assert (np.median([each["high"] - each["low"] for each in described], axis=0) < 0.6 * table.std()).all()


def test_half_of_the_values_missing_do_not_halve_a_slope():
    slopes = np.mean([each.regression("y").coef_ for each in releases(half_missing)], axis=0)
    np.testing.assert_allclose(slopes, [1, -0.5], atol=0.1)


@cache
def with_two_levels(epsilon):
    table, options = generated(trial)
    table = table.assign(smokes=np.random.default_rng(1).choice(["no", "yes", None], len(table)))
    return [release(table, seed, epsilon, categories={"smokes": ["no", "yes"]}, **options) for seed in SEEDS]


@pytest.mark.parametrize("epsilon", [0.1, 1])
def test_values_are_possible_ones(epsilon):
    for found in with_two_levels(epsilon):
        shares = found.describe().drop("age")
        assert shares["std"].max() <= 0.5
        assert shares.stack().between(0, 1).all()
        assert shares["mean"][-2:].sum() == pytest.approx(1)
        assert found.describe(by="smokes").drop("age", level="column").stack().between(0, 1).all()


@pytest.mark.parametrize("epsilon", [0.1, 1])
def test_two_levels_are_mirror_images(epsilon):
    for found in with_two_levels(epsilon):
        no, yes = (found.describe().loc[name] for name in ("smokes=no", "smokes=yes"))
        np.testing.assert_allclose(no[["mean", "low", "high"]], 1 - yes[["mean", "high", "low"]], atol=1e-9)
        correlation = found.correlation()
        np.testing.assert_allclose(correlation["smokes=no"], -correlation["smokes=yes"], atol=0.01)


def test_the_first_level_is_the_reference_and_holds_nobody_who_did_not_answer():
    rng = np.random.default_rng(0)
    home = rng.choice(4, 8000, p=[0.15, 0.3, 0.3, 0.25])
    table = pd.DataFrame({"y": np.take([0, 1, 2, 5], home) + rng.normal(size=8000)})
    table["home"] = np.take(["rented", "owned", "other", "refused"], home)
    for seed in SEEDS[:4]:
        found = release(table, seed, 4, categories={"home": ["rented", "owned", "other"]})
        summary = found.regression("y").summary()
        assert list(summary.index) == ["home=owned", "home=other"]
        np.testing.assert_allclose(summary["coef"], [1, 2], atol=0.25)


def test_a_coin_toss_is_seldom_significant():
    significant = []
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        table = pd.DataFrame(rng.integers(2, size=(3000, 6))).assign(y=rng.normal(size=3000))
        summary = release(table, seed, 30).regression("y").summary()
        significant.extend(~holds(summary, 0))
        # With so little noise, the intervals are the usual ones.
        np.testing.assert_allclose(summary["high"] - summary["low"], 2 * 1.96 / (0.5 * 3000**0.5), rtol=0.15)
    assert np.mean(significant) <= 0.1


def test_a_hundred_sites_keep_the_mean_of_a_skewed_cost():
    costs = np.exp(np.random.default_rng(0).normal(7, 1, (100, 500, 1))).clip(max=1e5)
    means = []
    for first in range(0, 400, 100):
        sites = [release(cost, seed, bounds=(0, 1e5)) for seed, cost in enumerate(costs, first)]
        described = nt.combine(sites, same_people=False).describe(sampling=False)
        assert holds(described, costs.mean()).all()
        means.append(described["mean"].item())
    assert np.mean(means) == pytest.approx(costs.mean(), rel=0.08)


@pytest.mark.parametrize("epsilon", [1, 1e5])
def test_a_constant_predictor_is_left_out_by_name(epsilon):
    table, _ = generated(times_and_years)
    with pytest.warns(UnmeasuredColumnWarning, match="left out.*'wave'"):
        fit = release(table.assign(wave=3.0), epsilon=epsilon).regression("y")
    assert fit.left_out_ == ["wave"]
    assert fit.summary().loc["wave"].tolist() == [0, -np.inf, np.inf]
    slopes, factors = standard_slopes(table)
    np.testing.assert_allclose(fit.coef_[:2] * factors, slopes, atol=0.06)


def test_a_category_as_the_target_gives_differences_in_shares():
    rng = np.random.default_rng(0)
    exposed = rng.integers(2, size=(5000, 1))
    ill = rng.random(5000) < 0.1 + 0.75 * exposed[:, 0]
    table = pd.DataFrame({"exposed": exposed[:, 0], "ill": np.where(ill, "yes", "no")})
    summary = release(table, epsilon=1e5, categories={"ill": ["no", "yes"]}).regression("ill").summary()
    (exact,) = LinearRegression().fit(exposed, ill).coef_
    np.testing.assert_allclose(summary["coef"], [-exact, exact], atol=0.005)


@pytest.mark.parametrize("epsilon", [2, 8])
def test_a_column_that_spreads_over_many_octaves_has_no_narrow_interval(epsilon):
    rng = np.random.default_rng(0)
    # Half are percentages, and half are counts of up to a billion.
    X = np.where(
        rng.random((1000, 8)) < 0.5, rng.uniform(0, 100, (1000, 8)), 10 ** rng.uniform(3, 9, (1000, 8))
    )
    described = release(X, epsilon=epsilon, bounds=(0, 1e9)).describe(sampling=False)
    assert holds(described, X.mean(axis=0)).mean() > 0.8
