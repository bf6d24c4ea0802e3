"""Answers from a table with holes, at a budget that leaves no noise, against pandas and the textbook."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse

import npm_toolkit as nt

RULES = "pairwise", "mean", "drop"
ARMS = ["control", "low", "high"]
NUMBERS = ["x", "z", "y"]


def people(n=6000, seed=0, shift=0.0):
    rng = np.random.default_rng(seed)
    arm = rng.choice(3, n, p=[0.5, 0.3, 0.2])
    x, z, error = rng.normal(size=(3, n))
    x += shift
    z += x + arm / 2
    table = pd.DataFrame({"x": 5 + x, "z": 100 * z, "y": 2 * x - z + arm + error, "arm": np.take(ARMS, arm)})
    holes = rng.random(table.shape) < [0.3, 0.2, 0.1, 0.15]
    # One column is missing more often where another is high.
    holes[:, 1] |= (x > 1) & (rng.random(n) < 0.3)
    return table.mask(holes)


TABLE = people()


def encoded(table):
    if "arm" not in table:
        return table
    levels = {f"arm={arm}": (table["arm"] == arm).astype(float).where(table["arm"].notna()) for arm in ARMS}
    return table.drop(columns="arm").assign(**levels)


def release(table, missing="pairwise", seed=0, **options):
    options["categories"] = {"arm": ARMS} if "arm" in getattr(table, "columns", ()) else None
    return nt.PrivateCovariance(epsilon=1e6, delta=1e-6, missing=missing, random_state=seed, **options).fit(
        table
    )


def filled(table, missing, columns=None):
    """Fill each row by its own regression of the missing columns on the others."""
    whole = encoded(table.dropna() if missing == "drop" else table)
    columns = columns or list(whole)
    mean = whole[columns].mean().to_numpy()
    covariance = whole[columns].cov().to_numpy()
    rows = encoded(table)[columns].to_numpy(copy=True)[:300]
    # The other levels settle the first.
    informs = np.array(columns) != "arm=control"
    for row in rows:
        holes = np.isnan(row)
        known = ~holes & informs & (missing != "mean")
        weights = np.linalg.solve(covariance[np.ix_(known, known)], (row - mean)[known])
        row[holes] = mean[holes] + covariance[np.ix_(holes, known)] @ weights
    return pd.DataFrame(rows, columns=columns)


def assert_described(found, table, within=None):
    exact = encoded(table)[found.index]
    spread = exact.std()
    np.testing.assert_allclose(found["missing"], exact.isna().mean(), atol=0.005)
    np.testing.assert_allclose((found["mean"] - exact.mean()) / spread, 0, atol=0.005)
    np.testing.assert_allclose(found["std"], spread if within is None else within, rtol=0.015)


@pytest.mark.parametrize("standardize", [True, False])
@pytest.mark.parametrize("missing", RULES)
def test_means_and_covariances_are_those_of_pandas(missing, standardize):
    table = TABLE.assign(z=TABLE["z"] / (1 if standardize else 100))
    found = release(table, missing, standardize=standardize)
    used = table.dropna() if missing == "drop" else table
    assert_described(found.describe(), used)
    spread = encoded(used).std()
    np.testing.assert_allclose(
        (found.covariance_ - encoded(used).cov()) / np.outer(spread, spread), 0, atol=0.015
    )
    reach = 1.96 * encoded(used).sem()
    np.testing.assert_allclose(found.describe().eval("high - low") / 2, reach, rtol=0.05)
    assert (found.describe(sampling=False).eval("high - low") / 2 < reach / 4).all()


@pytest.mark.parametrize("missing", RULES)
def test_each_level_is_described_as_pandas_does(missing):
    found = release(TABLE, missing).describe(by="arm")
    groups = (TABLE.dropna() if missing == "drop" else TABLE).groupby("arm")[NUMBERS]
    within = np.sqrt((groups.var() * groups.count()).sum() / groups.count().sum())
    assert list(found.index) == [(arm, name) for arm in ARMS for name in NUMBERS]
    for arm, group in groups:
        np.testing.assert_allclose((found.loc[arm, "mean"] - group.mean()) / within, 0, atol=0.01)
        np.testing.assert_allclose(found.loc[arm, "std"], within, rtol=0.02)


def test_a_level_has_its_own_share_of_missing_values():
    table = TABLE.assign(y=TABLE["y"].mask((TABLE["arm"] == "high") & (np.arange(len(TABLE)) % 2 == 0)))
    found = release(table).describe(by="arm")
    for arm, group in table.groupby("arm")[NUMBERS]:
        np.testing.assert_allclose(found.loc[arm, "missing"], group.isna().mean(), atol=0.01)


@pytest.mark.parametrize("by", ["x", "nothing"])
def test_only_a_category_has_levels_to_describe(by):
    with pytest.raises(ValueError, match=r"two or more levels \('arm'\)"):
        release(TABLE).describe(by=by)


@pytest.mark.parametrize("missing", RULES)
def test_sites_with_unlike_holes_give_the_pooled_table(missing):
    tables = [TABLE, people(3000, 1, shift=2), people(2000, 2, shift=-1).dropna()]
    joined = nt.combine(
        [release(table, missing, seed) for seed, table in enumerate(tables)], same_people=False
    )
    pooled = pd.concat(tables).dropna() if missing == "drop" else pd.concat(tables)
    assert_described(joined.describe(), pooled)
    spread = encoded(pooled).std()
    # A variance is from all who have the column, so the matrix need not be positive semidefinite.
    np.testing.assert_allclose(
        (joined.covariance_ - encoded(pooled).cov()) / np.outer(spread, spread), 0, atol=0.03
    )
    means = joined.describe(by="arm")["mean"].unstack()
    np.testing.assert_allclose((means - pooled.groupby("arm").mean()) / spread[NUMBERS], 0, atol=0.01)


@pytest.mark.parametrize("missing", RULES)
@pytest.mark.parametrize("form", ["frame", "array", "tensor", "sparse", "parquet", "log", "category"])
def test_new_rows_are_filled_by_the_rule(form, missing, tmp_path):
    table = TABLE if form == "category" else TABLE[NUMBERS]
    table.to_parquet(tmp_path / "table.parquet")
    X = {
        "array": table.to_numpy,
        "tensor": lambda: torch.tensor(table.to_numpy()),
        "sparse": lambda: sparse.csr_array(table.to_numpy()),
        "parquet": lambda: tmp_path / "table.parquet",
        "log": lambda: table.assign(x=np.expm1(table["x"])),
    }.get(form, table.copy)()
    found = release(X, missing, log=["x"] if form == "log" else None)
    pca = found.pca(2)
    fit = found.regression(found.column_names_[2])
    pca.save(tmp_path / "pca.npz")
    found.save(tmp_path / "covariance.npz")

    scores = (filled(table, missing) - pca.mean_) / pca.scale_ @ pca.components_.T
    for each in pca, nt.load(tmp_path / "pca.npz"), pickle.loads(pickle.dumps(pca)):
        np.testing.assert_allclose(each.transform(X)[:300], scores, atol=0.03)
    # The target is never read, even where the rows have it.
    predictors = filled(table, missing, [name for name in encoded(table) if name not in ("y", "arm=control")])
    predictions = predictors @ fit.coef_ + fit.intercept_
    for each in (
        fit,
        nt.load(tmp_path / "covariance.npz").regression(fit.target),
        pickle.loads(pickle.dumps(fit)),
    ):
        np.testing.assert_allclose(each.predict(X)[:300], predictions, atol=0.03)


@pytest.mark.parametrize("missing", RULES)
def test_a_pca_that_is_fitted_by_itself_fills_alike(missing):
    table = TABLE[NUMBERS]
    pca = nt.PrivatePCA(2, epsilon=1e6, delta=1e-6, missing=missing, standardize=True, random_state=0).fit(
        table
    )
    rows = filled(table, missing)
    np.testing.assert_allclose(pca.transform(table[:300]), pca.transform(rows), atol=0.03)
