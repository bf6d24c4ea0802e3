"""Public rows spare a table's preparation, as far as released values agree with them."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import npm_toolkit as nt

PRIVATE = {"epsilon": 1, "delta": 1e-6, "random_state": 0}


def table(n, seed):
    rng = np.random.default_rng(seed)
    age, health, wealth = rng.normal(size=(3, n))
    frame = pd.DataFrame(
        {
            "year": 1970 - 10 * age,
            "pressure": 120 + 8 * (age - health) + 5 * rng.normal(size=n),
            "income": np.exp(10 + (wealth + age) / 3),
            "steps": np.where(rng.random(n) < 0.2, np.nan, 6000 + 1500 * (health + rng.normal(size=n) / 2)),
        }
    )
    return frame.assign(home=np.where(wealth + age > 0, "owned", "rented"))


TABLE = table(2000, 0)
DECLARED = {"categories": {"home": ["owned", "rented"]}, "missing": "pairwise"}


def share_of_the_covariance(release):
    return sum(each.share for each in release.receipt_.releases if each.name == "covariance")


def assert_is_right(release):
    numbers = TABLE.drop(columns="home")
    described = release.describe(sampling=False).loc[numbers.columns]
    assert ((described["low"] <= numbers.mean()) & (numbers.mean() <= described["high"])).all()
    np.testing.assert_allclose(described["std"], numbers.std(), rtol=0.2)
    np.testing.assert_allclose(release.correlation().iloc[:4, :4], numbers.corr(), atol=0.15)


def test_rows_that_are_alike_spare_the_search_and_survive_saving(tmp_path):
    public = table(200, 1).iloc[:, ::-1].assign(other=1)
    alone, both = (
        nt.PrivateCovariance(**DECLARED, **PRIVATE).fit(TABLE, public=each) for each in (None, public)
    )
    assert_is_right(both)
    assert share_of_the_covariance(both) > share_of_the_covariance(alone) + 0.2
    both.save(tmp_path / "release.npz")
    loaded = nt.load(tmp_path / "release.npz")
    np.testing.assert_array_equal(loaded.pca(2).components_, both.pca(2).components_)
    assert "200 public rows were used" in str(loaded.receipt_)


@pytest.mark.parametrize("change", [{"year": 1}, {"income": np.nan}, {"pressure": np.arange(200) * 1e6}])
def test_a_column_that_differs_is_searched_for(change):
    assert_is_right(
        nt.PrivateCovariance(**DECLARED, **PRIVATE).fit(TABLE, public=table(200, 1).assign(**change))
    )


def pixels(n, seed, d=70):
    axes = np.linalg.qr(np.random.default_rng(0).normal(size=(d, d))).Q
    return 5 + np.random.default_rng(seed).normal(size=(n, d)) / np.arange(2, d + 2) @ axes


def captured(X, pca):
    covariance = np.cov(X.T)
    best = np.linalg.eigvalsh(covariance)[-pca.n_components_ :].sum()
    return np.trace(pca.components_ @ covariance @ pca.components_.T) / best


@pytest.mark.parametrize("method", ["covariance", "power"])
def test_a_pca_gains_from_rows_that_are_alike_and_survives_a_wrong_centre(method, device):
    X = pixels(800, 1)
    pca = nt.PrivatePCA(3, method=method, device=device, **PRIVATE)
    alone = captured(X, pca.fit(X))
    assert captured(X, pca.fit(X, public=sparse.csr_array(pixels(100, 2)))) > max(alone, 0.95)
    X = pixels(5000, 1)
    assert captured(X, pca.fit(X, public=np.random.default_rng(0).normal(size=(100, 70)))) > 0.95


@pytest.mark.filterwarnings("ignore::npm_toolkit.notices.UnlikeUnitsWarning")
@pytest.mark.parametrize("form", [np.asarray, lambda X: pd.DataFrame(X, columns=list("abc"))])
def test_an_array_has_the_columns_in_the_order_of_the_table_and_not_of_the_bounds(form):
    X, public = form(pixels(300, 1, 3) + np.arange(3)), pixels(50, 2, 3) + np.arange(3)
    names = pd.DataFrame(X).columns
    for used in names[::-1], names[:0:-1]:
        pca = nt.PrivatePCA(1, bounds=dict.fromkeys(used, (0, 99)), **PRIVATE)
        named = pca.fit(X, public=pd.DataFrame(public, columns=names)).mean_
        np.testing.assert_allclose(pca.fit(X, public=public).mean_, named)


@pytest.mark.parametrize("factor", [1e110, 1e-120])
def test_rows_of_an_unworkable_size_are_refused_before_the_charge(factor):
    ledger = nt.Ledger(2, 1e-6)
    with pytest.raises(ValueError, match="public rows must lie within"):
        nt.PrivatePCA(1, epsilon=1, delta=1e-6, ledger=ledger).fit(pixels(9, 1), public=factor * pixels(9, 2))
    assert ledger.spent == 0


def test_sites_that_share_a_sample_spend_on_the_covariance_and_keep_their_mean():
    # The sites' first column differs from the sample's by too little for one site to notice.
    X = pixels(3000, 1) + 0.15 * np.eye(70)[0]
    public = pixels(100, 2)
    sites = [
        nt.PrivateCovariance(standardize=False, **PRIVATE | {"random_state": seed}).fit(part, public=public)
        for seed, part in enumerate(np.array_split(X, 10))
    ]
    assert min(map(share_of_the_covariance, sites)) > 0.85
    joined = nt.combine(sites, same_people=False)
    described = joined.describe(sampling=False)
    is_inside = (described["low"] <= X.mean(axis=0)) & (X.mean(axis=0) <= described["high"])
    assert is_inside[0]
    assert is_inside.mean() > 0.9
    assert captured(X, joined.pca(3)) > 0.95
    assert "public rows were used" in str(joined.receipt_)
