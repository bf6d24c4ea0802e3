"""PrivatePCA on tables as people have them: unlike units, holes, categories, and several rows each."""

import warnings

import dask.dataframe
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.decomposition import PCA

import npm_toolkit as nt
from npm_toolkit.diagnostics.clustering import accuracy
from npm_toolkit.notices import ClippingWarning, MostlyNoiseWarning, UnlikeUnitsWarning

BOUNDS = {"income": (0, 1e7), "age": (0, 120), "height": (0, 3)}
LEVELS = {"region": ["south", "north"]}


def survey(n=4000):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, n))
    frame = pd.DataFrame(
        {
            "note": "free text",
            "age": 45 + 10 * a + rng.normal(0, 4, n),
            "region": np.where(b > 0.3, "north", np.where(b > -1, "south", "abroad")),
            "height": 1.7 + 0.08 * b + rng.normal(0, 0.04, n),
            "income": 5e4 + 1e4 * a + rng.normal(0, 5e3, n),
        }
    )
    return frame.assign(age=frame["age"].mask(rng.random(n) < 0.2))


TABLE = survey()
ENCODED = TABLE[list(BOUNDS)].assign(
    **{
        level: (1.0 * (TABLE["region"] == level)).mask(TABLE["region"] == "abroad")
        for level in LEVELS["region"]
    }
)
# Factor analysis of mixed data divides a level by the root of its frequency.
SCALES = pd.concat([ENCODED[list(BOUNDS)].std(), ENCODED[LEVELS["region"]].mean() ** 0.5])
SCORES = (ENCODED - ENCODED.mean()) / SCALES
STANDARD = SCORES.fillna(0)


def pca(k=2, **options):
    table = {"bounds": BOUNDS, "categories": LEVELS, "standardize": True, "missing": "mean"}
    return nt.PrivatePCA(k, **{"epsilon": 1e4, "delta": 1e-6, "random_state": 0} | table | options)


def plain(k=2, **options):
    return pca(k, **{"categories": None, "standardize": False, "missing": None} | options)


@pytest.mark.parametrize("options", [{}, {"method": "power"}, {"delta": 0, "epsilon": 1e6}, {"whiten": True}])
def test_a_large_budget_gives_the_pca_of_the_prepared_table(options, device):
    ours = clone(pca(device=device, **options)).fit(TABLE)
    # Only a released covariance has the pairs of values.
    values, axes = np.linalg.eigh(STANDARD.cov() if ours.release_ is None else SCORES.cov())
    exact = STANDARD.to_numpy() @ axes[:, :-3:-1]
    np.testing.assert_allclose(ours.mean_, ENCODED.mean(), rtol=0.01)
    np.testing.assert_allclose(ours.scale_, SCALES, rtol=0.01)
    np.testing.assert_allclose(ours.explained_variance_ratio_, values[:-3:-1] / values.sum(), rtol=0.02)
    coordinates = ours.transform(TABLE.iloc[:, ::-1])
    np.testing.assert_allclose(
        abs(coordinates), abs(exact) / (values[:-3:-1] ** 0.5 if ours.whiten else 1), atol=0.1
    )
    restored = (ours.inverse_transform(coordinates) - ours.mean_) / ours.scale_
    np.testing.assert_allclose(restored, exact @ axes[:, :-3:-1].T, atol=0.1)
    assert list(ours.loadings().index) == ["income", "age", "height", "region=south", "region=north"]


@pytest.mark.parametrize("form", ["parquet", "dask", "nullable"])
def test_every_form_of_a_table_gives_one_result(form, tmp_path):
    TABLE.to_parquet(tmp_path / "t.parquet")
    forms = {"dask": lambda: dask.dataframe.from_pandas(TABLE, 3), "nullable": TABLE.convert_dtypes}
    X = forms[form]() if form in forms else tmp_path / "t.parquet"
    np.testing.assert_allclose(pca().fit_transform(X), pca().fit_transform(TABLE), atol=1e-5)


def test_sparse_input_with_holes_gives_the_dense_result_and_stays_sparse():
    rng = np.random.default_rng(0)
    dense = rng.normal(3, 1, (3000, 6)) * (rng.random((3000, 6)) < 0.2) * [1, 10, 100, 1, 1, 1]
    dense[:, 3], dense[::7, 0] = dense[:, 1] / 9 + dense[:, 4], np.nan
    fit = pca(1, bounds=(-1000, 1000), categories=None).fit_transform
    np.testing.assert_allclose(fit(sparse.csr_array(dense)), fit(dense), atol=1e-4)
    wide = pca(1, bounds=(0, 1), categories=None, epsilon=1).fit(sparse.eye_array(500_000, 2000))
    assert wide.scale_.shape == (2000,)


def test_holes_are_filled_without_standardizing_too():
    with pytest.warns(UnlikeUnitsWarning, match="'income'"):
        fitted = pca(standardize=False).fit(TABLE)
    assert fitted.mean_[1] == pytest.approx(TABLE["age"].mean(), rel=0.05)
    assert (fitted.scale_ == 1).all()


def test_like_units_give_no_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UnlikeUnitsWarning)
        warnings.simplefilter("error", ClippingWarning)
        assert plain(bounds=(-9, 9), epsilon=1).fit(STANDARD).clipped_share_ < 0.05


def test_heavy_clipping_is_reported():
    X = np.random.default_rng(0).normal(size=(5000, 4))
    truth = 1 - np.minimum((X**2).sum(axis=1), 1).sum() / (X**2).sum()
    with pytest.warns(ClippingWarning):
        assert plain(bounds=None, max_norm=1, epsilon=1).fit(X).clipped_share_ == pytest.approx(
            truth, abs=0.08
        )


def test_a_rare_column_keeps_its_component():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(30_000, 8))
    X[:, 0] = X[:, 1] = rng.random(len(X)) < 0.01
    fitted = pca(1, bounds=(-10, 10), categories=None, epsilon=2).fit(X)
    assert (fitted.components_[0, :2] ** 2).sum() > 0.9


def test_a_constant_column_is_not_blown_up():
    fitted = pca(bounds=BOUNDS | {"one": (0, 5)}, epsilon=4).fit(TABLE.assign(one=1))
    assert abs(fitted.loadings().loc["one"]).max() < 0.1


@pytest.mark.parametrize("share", [0.5, 0.9])
def test_a_share_of_the_variance_chooses_the_count(share):
    assert pca(share).fit(TABLE).n_components_ == PCA(share).fit(STANDARD).n_components_


def test_a_share_is_not_made_up_with_noise():
    with pytest.warns(MostlyNoiseWarning, match="stand out from the noise"):
        assert (
            plain(0.99, epsilon=0.3, bounds=(-1, 1))
            .fit(nt.datasets.spiked(4000, 60, 3, seed=0))
            .n_components_
            < 30
        )


def test_series_of_bounds_go_by_their_labels():
    frame = TABLE[["height", "income"]]
    low, high = pd.Series({"income": 0, "height": 0}), pd.Series({"height": 3, "income": 1e5, "other": 1})
    with pytest.warns(UnlikeUnitsWarning):
        by_label, in_order = (plain(bounds=ends).fit(frame) for ends in ((low, high), ([0, 0], [3, 1e5])))
    np.testing.assert_array_equal(by_label.mean_, in_order.mean_)


def test_levels_are_matched_as_text_and_others_count_as_missing():
    frame = pd.DataFrame({"kind": [1, 2.0, "2", None, np.inf, "x"] * 500})
    fitted = pca(1, bounds=None, categories={"kind": [2, "1"]}).fit(frame)
    np.testing.assert_allclose(fitted.mean_, [2 / 3, 1 / 3], atol=0.01)


def test_the_names_of_parquet_columns_are_checked(tmp_path):
    STANDARD.iloc[:, ::-1].to_parquet(tmp_path / "t.parquet")
    with pytest.raises(ValueError, match="feature names"):
        plain(bounds=(-9, 9)).fit(STANDARD).transform(tmp_path / "t.parquet")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bounds": (0, 1e6)}, "'note' does not hold numbers"),
        ({"bounds": {"agee": (0, 1)}}, "no single column 'agee'"),
        ({"bounds": {"age": (9, 1)}}, r"bounds\['age'\]"),
        ({"bounds": {"region": (0, 1)}}, "both bounds and categories"),
        ({"categories": {"region": "north"}}, "list of distinct levels"),
        ({"missing": None}, 'missing="(mean|pairwise)"'),
        ({"k": 1.5}, "share between 0 and 1"),
    ],
)
def test_mistakes_are_named_and_cost_nothing(options, message):
    ledger = nt.Ledger(1e4, 1e-6)
    with pytest.raises(ValueError, match=message):
        pca(ledger=ledger, random_state=None, **options).fit(TABLE)
    assert ledger.spent == 0


def test_a_table_is_clustered_through_its_pca():
    fitted = pca(3, bounds={"age": (0, 120)}, categories={"region": ["north", "south", "abroad"]}).fit(TABLE)
    result = nt.private_cluster(TABLE, 3, unit=nt.Row(120), epsilon=4, delta=1e-6, projection=fitted, seed=0)
    assert accuracy(TABLE["region"], result.predict(TABLE)) > 0.95
