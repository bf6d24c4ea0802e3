import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from sklearn.base import clone
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LinearRegression

import npm_toolkit as nt
from npm_toolkit.linalg.subspaces import varimax
from npm_toolkit.notices import MostlyNoiseWarning

pytestmark = pytest.mark.filterwarnings("ignore::npm_toolkit.notices.SeededRunWarning")


def people(n=10_000, seed=0, shift=0):
    x, z, error = np.random.default_rng(seed).normal(size=(3, n))
    x += shift
    return pd.DataFrame({"x": 5 + x, "z": 100 * z, "y": 2 * x - z + error})


def factors(strengths):
    rng = np.random.default_rng(0)
    common = np.repeat(rng.normal(size=(10_000, len(strengths))) * strengths, 3, axis=1)
    return common + rng.normal(size=common.shape)


def release(X, seed=0, groups=None, epsilon=2, **options):
    return nt.PrivateCovariance(epsilon=epsilon, delta=1e-6, random_state=seed, **options).fit(
        X, groups=groups
    )


def test_the_answers_match_the_exact_ones():
    table = people()
    found = release(table)
    np.testing.assert_allclose(found.correlation(), table.corr(), atol=0.03)
    assert np.linalg.eigvalsh(found.covariance_).min() >= 0
    np.testing.assert_allclose(found.covariance_.diagonal(), table.var(), rtol=0.1)
    for standardize, matrix in ((True, table.corr()), (False, table.cov())):
        top = np.linalg.eigh(matrix)[1][:, -1]
        assert abs(found.pca(1, standardize=standardize).components_[0] @ top) > 0.995
    exact = LinearRegression().fit(table[["x", "z"]], table["y"])
    fit = found.regression("y")
    summary = fit.summary(sampling=False)
    assert ((summary["low"] < exact.coef_) & (exact.coef_ < summary["high"])).all()
    for rows in (table, table[["z", "x"]], table.to_numpy(), table[["x", "z"]].to_numpy()):
        assert np.std(fit.predict(rows) - exact.predict(table[["x", "z"]])) < 0.1


@pytest.mark.filterwarnings("ignore::npm_toolkit.notices.UnmeasuredColumnWarning")
@pytest.mark.parametrize("seed", range(4))
def test_a_constant_column_leaves_the_others_correlations(seed):
    table = people().assign(kind=np.arange(10_000) % 3, wave=0.0)
    table.loc[::3, "z"] = np.nan
    found = release(table, seed, categories={"kind": range(3)}, missing="pairwise")
    np.testing.assert_allclose(found.correlation().iloc[:3, :3], table.corr().iloc[:3, :3], atol=0.05)


@pytest.mark.filterwarnings("ignore::npm_toolkit.notices.UnmeasuredColumnWarning")
def test_a_constant_column_leaves_the_variances_errors_small():
    assert release(people().assign(wave=0.0)).pca(4).explained_variance_noise_.max() < 1


def test_a_release_of_an_array_predicts_from_all_columns_or_the_predictors():
    X = people().to_numpy()
    fit = release(X).regression(0, [2, 1])
    exact = LinearRegression().fit(X[:, 1:], X[:, 0]).predict(X[:, 1:])
    for rows in (X, X[:, 1:], scipy.sparse.csr_array(X), torch.tensor(X)):
        np.testing.assert_allclose(fit.predict(rows), exact, atol=0.2)


def test_a_stored_covariance_still_opens():
    stored = nt.load(Path(__file__).parents[1] / "storage" / "covariance-1.npz")
    np.testing.assert_allclose(stored.correlation(), people().corr(), atol=0.03)
    np.testing.assert_allclose(stored.regression("y").coef_, [2, -0.01], rtol=0.1)


def test_a_category_gives_discriminant_analysis():
    table = people().assign(y=lambda table: np.where(table["y"] > 1, "high", "low"))
    fit = release(table, categories={"y": ["low", "high"]}).regression("y")
    rows = table[["x", "z"]]
    assert (
        np.mean(fit.predict(rows) == LinearDiscriminantAnalysis().fit(rows, table["y"]).predict(rows)) > 0.97
    )


def test_groups_logarithms_and_missing_values_reach_the_regression():
    plain = people()
    table = plain.assign(x=np.exp(plain["x"]), person=np.arange(len(plain)) // 2)
    table.loc[::20, "z"] = np.nan
    bounds = {"x": (0.01, None), "z": None, "y": None}
    fit = release(table, groups="person", bounds=bounds, log=["x"], missing="mean").regression("y")
    np.testing.assert_allclose(fit.coef_, [2, -0.01], rtol=0.1)
    assert np.std(fit.predict(table[["x", "z"]]) - plain["y"]) < 1.1


@pytest.mark.parametrize("form", ["array", "sparse", "tensor", "parquet", "dask"])
def test_every_form_gives_the_correlations(form, tmp_path):
    table = people()
    table.to_parquet(tmp_path / "table.parquet")
    forms = {
        "array": table.to_numpy,
        "sparse": lambda: scipy.sparse.csr_array(table.to_numpy()),
        "tensor": lambda: torch.tensor(table.to_numpy()),
        "parquet": lambda: tmp_path / "table.parquet",
        "dask": lambda: pytest.importorskip("dask.dataframe").from_pandas(table, npartitions=2),
    }
    np.testing.assert_allclose(release(forms[form]()).correlation(), table.corr(), atol=0.04)


def test_auto_finds_planted_factors_and_none_in_noise():
    assert release(factors([2, 1, 0])).pca("auto", standardize=True).n_components_ == 2
    with pytest.warns(MostlyNoiseWarning, match="No component"):
        release(factors([0, 0, 0])).pca("auto", standardize=True)


def test_intervals_cover_and_widen_where_components_mix():
    widths = []
    for X in (factors([2, 0.8]), factors([1, 1])):
        exact = np.linalg.eigh(np.corrcoef(X.T))[1][:, :-3:-1]
        covered = []
        for seed in range(5):
            pca = release(X, seed, epsilon=1).pca(2, standardize=True)
            low, high = (side.to_numpy() for side in pca.loading_intervals(sampling=False))
            signed = exact * np.sign((exact * pca.components_.T).sum(axis=0))
            covered.append((low <= signed) & (signed <= high))
        assert np.mean(covered) > 0.8
        widths.append(np.median(high - low))
    assert widths[1] > 3 * widths[0]


def test_varimax_separates_factors_of_equal_strength():
    rotated = release(factors([1, 1])).pca(2, standardize=True, rotation="varimax").components_
    np.testing.assert_allclose(np.sort(abs(rotated)), [[0, 0, 0, *[3**-0.5] * 3]] * 2, atol=0.05)


@pytest.mark.parametrize(("d", "k"), [(2, 2), (5, 5), (12, 3), (200, 50)])
def test_varimax_keeps_the_span_and_raises_its_criterion(d, k):
    bases = np.linalg.qr(np.random.default_rng(0).normal(size=(4, d, k))).Q
    for dtype in np.float32, np.float64:
        turned = varimax(bases.astype(dtype))
        np.testing.assert_allclose(turned @ turned.mT, bases @ bases.mT, atol=1e-3)
        assert (np.sum(turned**4, axis=(1, 2)) > np.sum(bases**4, axis=(1, 2))).all()


def test_components_are_standardized_as_the_release_was():
    for standardize in True, False:
        found = release(people(), standardize=standardize)
        assert (found.pca(1).scale_ != 1).any() == standardize
        assert (found.pca(1, standardize=not standardize).scale_ != 1).any() != standardize


def test_a_category_of_too_many_levels_is_refused_before_the_charge():
    ledger = nt.Ledger(2, 1e-6)
    with pytest.raises(ValueError, match="10,000 levels, and the limit is 2,000"):
        release(people().assign(zip=1), None, categories={"zip": range(10_000)}, ledger=ledger)
    assert ledger.spent == 0


def test_a_stored_release_gives_the_same_answers(tmp_path):
    table = people()
    found = release(table)
    found.save(tmp_path / "covariance.npz")
    found.pca(1).save(tmp_path / "pca.npz")
    copies = nt.load(tmp_path / "covariance.npz"), nt.load(tmp_path / "pca.npz").release_
    for other in (*copies, pickle.loads(pickle.dumps(found)), clone(found).fit(table)):
        pd.testing.assert_frame_equal(other.regression("y").summary(), found.regression("y").summary())
        with pytest.raises(ValueError, match="twice"):
            nt.combine([found, other], same_people=True)


def test_unlike_sites_give_the_pooled_table_nested_or_not():
    tables = [people(3000 * (1 + site), site, shift=2 * site) for site in range(3)]
    sites = [release(table, seed, epsilon=1 + seed) for seed, table in enumerate(tables)]
    nested = nt.combine([nt.combine(sites[:2], same_people=False), sites[2]], same_people=False)
    for joined in (nested, nt.combine(sites, same_people=False)):
        np.testing.assert_allclose(joined.correlation(), pd.concat(tables).corr(), atol=0.03)
        assert joined.n_samples_ == pytest.approx(18_000, rel=0.03)
        assert joined.receipt_.epsilon == 3
    with pytest.raises(ValueError, match="twice"):
        nt.combine([nested, sites[0]], same_people=False)


def test_the_same_people_compose_and_a_seed_carries_over():
    table = people()
    joined = nt.combine([release(table, None), release(table, 1)], same_people=True)
    assert 2.8 < joined.receipt_.epsilon < 4
    assert joined.receipt_.seeded
    assert joined.n_samples_ == pytest.approx(len(table), rel=0.1)


@pytest.mark.filterwarnings("ignore::npm_toolkit.notices.UnmeasuredColumnWarning")
def test_a_column_that_is_constant_at_one_site_does_not_swamp_the_others():
    tables = [people(), people(3000, 1).assign(z=0.0)]
    joined = nt.combine([release(table, seed) for seed, table in enumerate(tables)], same_people=False)
    np.testing.assert_allclose(joined.correlation(), pd.concat(tables).corr(), atol=0.07)


def test_releases_that_differ_are_refused():
    table = people(3000)
    first = release(table)
    others = {
        "columns": release(table[["x", "y"]]),
        "bounds": release(table, bounds=(-500, 500)),
        "missing values": release(table, 1, missing="mean"),
        "units": release(table, 1, groups=np.arange(3000) // 2),
    }
    for cause, other in others.items():
        with pytest.raises(ValueError, match=cause):
            nt.combine([first, other], same_people=False)
    with pytest.raises(TypeError, match="same_people"):
        nt.combine([first], same_people=None)
