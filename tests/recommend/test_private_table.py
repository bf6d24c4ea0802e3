import re
from dataclasses import replace
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import npm_toolkit as nt
from npm_toolkit.data import devices
from npm_toolkit.data.ratings import user_blocks
from npm_toolkit.notices import MostlyNoiseWarning, UnmeasuredColumnWarning
from npm_toolkit.privacy import user_table
from npm_toolkit.tables import preparation

FIXTURE = Path(__file__).parent / "fixtures" / "version-4-table.npz"


def table(n_rows, n_columns, seed=0):
    """Return a table with a skewed column, a rare flag and a year, and a copy that lacks a fifth of it."""
    rng = np.random.default_rng(seed)
    whole = rng.normal(size=(n_rows, 2)) @ rng.normal(size=(2, n_columns))
    whole += 0.7 * rng.normal(size=whole.shape)
    whole[:, 0] = 3e4 * np.exp(whole[:, 0] / whole[:, 0].std() / 2)
    whole[:, 1] = whole[:, 1] > np.quantile(whole[:, 1], 0.9)
    whole[:, 2] += 2000
    whole[:, 3:] *= 10 ** rng.uniform(-2, 2, n_columns - 3)
    return whole, np.where(rng.random(whole.shape) < 0.2, np.nan, whole)


WHOLE, TABLE = table(4000, 7)


def fit(X, epsilon=1, **options):
    return nt.private_complete(X, epsilon=epsilon, delta=1e-6, seed=0, **{"standardize": True} | options)


def error(model, whole=WHOLE, X=TABLE):
    """The columns' means score 1."""
    at = np.nonzero(np.isnan(X))
    return np.sqrt(np.mean(((model.fold_in(X).predict(*at) - whole[at]) / whole.std(0)[at[1]]) ** 2))


@pytest.fixture(scope="module")
def model():
    return fit(TABLE)


@pytest.fixture(scope="module")
def exact():
    """The error of the conditional mean under the whole table's own moments."""
    scores = (WHOLE - WHOLE.mean(0)) / WHOLE.std(0)
    correlation = np.corrcoef(scores.T)
    errors = [
        row[gaps] - correlation[gaps][:, ~gaps] @ np.linalg.solve(correlation[~gaps][:, ~gaps], row[~gaps])
        for row, gaps in zip(scores, np.isnan(TABLE), strict=True)
    ]
    return np.sqrt(np.mean(np.concatenate(errors) ** 2))


def test_it_nears_the_exact_conditional_mean(model, exact):
    assert error(model) < exact + 0.04 < 0.9
    assert error(fit(TABLE, 1e4)) < exact + 0.01


def test_intervals_cover_nine_cells_in_ten(model):
    at = np.nonzero(np.isnan(TABLE))
    found = model.fold_in(TABLE).predict_interval(*at)
    assert 0.87 < ((found["low"] <= WHOLE[at]) & (WHOLE[at] <= found["high"])).mean() < 0.93


def test_one_range_for_unlike_columns_does_no_harm(exact, device):
    found = fit(TABLE, standardize=None, rating_range=(-1e3, 1e6), device=device)
    assert error(found) < exact + 0.06
    assert sum(release.share for release in found.receipt.releases) == pytest.approx(1)


def test_a_few_narrow_columns_among_wide_ones_make_a_table():
    rng = np.random.default_rng(0)
    X = np.c_[rng.uniform(0, 100, (5000, 8)), rng.integers(2, size=5000)]
    assert fit(X, 3, standardize=None, rating_range=(0, 100)).method == "covariance"


@pytest.mark.parametrize(("n_users", "epsilon"), [(50, 1), (2000, 1000)])
def test_ratings_on_one_scale_stay_ratings(n_users, epsilon):
    ratings = nt.datasets.ratings(n_users, 20, 10 * n_users, seed=0)
    found = fit(ratings, epsilon, standardize=None, rating_range=(1, 5), items=range(20), rank=0)
    assert found.method == "biases"


def test_a_wide_table_keeps_few_factors(device):
    whole, X = table(3000, 60)
    found = fit(X, 4, device=device)
    assert found.rank < 30
    assert error(found, whole[:300], X[:300]) < 0.7


def test_a_large_table_is_prepared_from_a_sample_of_all_its_blocks(exact, monkeypatch):
    settings = replace(preparation.SETTINGS, sample_signal=0, least_sample=250)
    monkeypatch.setattr(preparation, "SETTINGS", settings)
    monkeypatch.setattr(user_blocks, "BLOCK_USERS", 500)
    found = fit(TABLE, 10)
    assert [release.name for release in found.receipt.releases].count("radius") == 2
    assert error(found) < exact + 0.04


def test_few_rows_are_made_dense_at_once(model, monkeypatch):
    with_gaps, heights = user_table._with_gaps, []
    monkeypatch.setattr(user_table, "SMALL_BYTES", TABLE[:1500].nbytes)
    monkeypatch.setattr(user_table, "_with_gaps", lambda rows: heights.append(rows.height) or with_gaps(rows))
    pd.testing.assert_frame_equal(fit(TABLE).item_table(), model.item_table())
    assert max(heights) == 1500


def test_every_form_of_a_table_gives_one_model():
    X = TABLE[:600]
    rows, columns = np.nonzero(~np.isnan(X))
    frame = pd.DataFrame({"user": rows, "item": columns, "rating": X[rows, columns]})
    forms = sparse.coo_array((frame["rating"], (rows, columns))), frame, dd.from_pandas(frame, 2)
    expected = fit(X, 10).item_table()
    for form in forms:
        pd.testing.assert_frame_equal(fit(form, 10, items=range(7)).item_table(), expected, atol=0.02)
    assert error(fit((rows, columns, X[rows, columns]), 50), WHOLE[:600], X) < 0.9


def test_constant_and_empty_columns_are_named_and_harm_no_other(exact):
    X = np.c_[TABLE, np.full((len(TABLE), 2), [2020, np.nan])]
    with pytest.warns(UnmeasuredColumnWarning, match="7, 8"):
        found = fit(X, 3)
    assert error(found) < exact + 0.04
    assert found.predict("anybody", 7) == pytest.approx(2020, abs=1)


@pytest.mark.filterwarnings("ignore::npm_toolkit.notices.UnmeasuredColumnWarning")
@pytest.mark.parametrize("n_rows", [0, 20])
def test_too_few_rows_run_and_say_so(n_rows):
    with pytest.warns(MostlyNoiseWarning, match="More rows"):
        found = fit(TABLE[:n_rows])
    assert np.isfinite(found.fold_in(TABLE[:2]).predict(0, range(7))).all()


@pytest.mark.parametrize("rating_range", [None, (1, 5)])
def test_a_selection_that_keeps_no_column_gives_a_model_and_a_warning(rating_range, tmp_path):
    with pytest.warns(MostlyNoiseWarning, match="No item had enough users"):
        fit(([1, 2], ["a", "b"], [3, 4]), rating_range=rating_range).save(tmp_path / "m.npz")
    found = nt.load_model(tmp_path / "m.npz")
    assert [release.name for release in found.receipt.releases] == ["item selection"]
    assert not len(found.item_ids)
    assert np.isfinite(found.fold_in((["me"], ["a"], [4])).predict("me", "b")).all()


def test_a_wild_or_unknown_cell_moves_a_prediction_little(model):
    usual = model.fold_in((["me"], [2], [2001])).predict("me", range(7))
    other = model.fold_in((["me"] * 3, [2, "new", "newer"], [2001, 1e30, 5])).predict("me", range(7))
    np.testing.assert_allclose(other, usual, rtol=1e-6)
    wild = model.fold_in((["me"], [0], [1e30])).predict("me", range(7))
    assert (abs(wild - WHOLE.mean(0)) < 20 * WHOLE.std(0)).all()


def test_it_is_charged_once_and_saved_without_rows(tmp_path):
    ledger = nt.Ledger(epsilon=1.5, delta=2e-6)
    found = nt.private_complete(TABLE, standardize=True, epsilon=1, delta=1e-6, ledger=ledger)
    assert (found.receipt.charge_number, found.receipt.seeded) == (1, False)
    found.save(tmp_path / "m.npz")
    assert error(nt.load_model(tmp_path / "m.npz")) == error(found)
    with pytest.raises(ValueError, match="users folded in"):
        found.fold_in(TABLE).save(tmp_path / "m.npz")


def test_a_saved_file_still_predicts_the_same():
    found = nt.load_model(FIXTURE).fold_in((["me", "me"], [0, 2], [4e4, 1999])).predict_interval("me", [1, 3])
    expected = [[0.075739, -0.0607658, 0.555921], [-0.100468, -1.12637, 0.925438]]
    np.testing.assert_allclose(found[["prediction", "low", "high"]], expected, rtol=1e-4)


def test_the_receipt_states_the_cap_on_items(model):
    assert re.search(r"At most [\d,]+ items were used for a user", str(model.receipt))


def test_a_table_too_wide_for_memory_gets_advice_that_applies(monkeypatch):
    monkeypatch.setattr(devices, "free_bytes", lambda device: 10**8)
    with pytest.raises(MemoryError, match=r"covariance of 2,000 columns.*List fewer items"):
        fit(np.ones((3, 2000)), rank=1)
