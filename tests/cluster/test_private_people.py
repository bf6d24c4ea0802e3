import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from sklearn.cluster import KMeans
from sklearn.datasets import make_blobs, make_moons

import npm_toolkit as nt
from npm_toolkit.diagnostics.clustering import accuracy
from npm_toolkit.notices import MostlyNoiseWarning

pytestmark = pytest.mark.filterwarnings("error::npm_toolkit.notices.MostlyNoiseWarning")

N = 6000
RANDOM = np.random.default_rng(0)
TRUTH = RANDOM.choice(3, N, p=[0.5, 0.3, 0.2])
PEOPLE = pd.DataFrame(
    {
        "age": RANDOM.normal(np.array([25, 45, 70])[TRUTH], 4),
        "income": RANDOM.normal(np.array([30e3, 90e3, 50e3])[TRUTH], 6e3),
        "share": RANDOM.normal(np.array([0.6, 0.2, 0.9])[TRUTH], 0.05),
    }
)
BOUNDS = {"age": (18, 75), "income": (0, None), "share": (0, 1)}
HOMES = np.where(RANDOM.random(N) < np.array([0.1, 0.9, 0.9])[TRUTH], "own", "rent")
HOLES = PEOPLE.mask(RANDOM.random(PEOPLE.shape) < 0.08)


def cluster(X=PEOPLE, n_clusters=3, **options):
    return nt.private_cluster(X, n_clusters, **{"epsilon": 2, "delta": 1e-6, "seed": 0} | options)


def assert_means(result, table, labels):
    """The centres are pandas' means within their stated noise, which is small against each column."""
    exact = table.groupby(labels).mean().to_numpy()
    spreads = table.std().to_numpy()
    assert (result.centre_noise < 0.1 * spreads).all()
    assert (abs(result.centres - exact) < 4 * result.centre_noise + 0.02 * spreads).all()


@pytest.mark.parametrize(("epsilon", "delta"), [(1, 1e-6), (4, 0)])
def test_columns_in_unlike_units_need_no_bounds(epsilon, delta, device):
    result = cluster(epsilon=epsilon, delta=delta, device=device)
    labels = result.predict(PEOPLE)
    assert accuracy(TRUTH, labels) > 0.99
    assert_means(result, PEOPLE, labels)
    assert (abs(result.sizes - np.bincount(labels)) < 4 * result.size_noise).all()
    assert result.size_noise < 50
    assert not result.mostly_noise
    assert sum(release.share for release in result.receipt.releases) == pytest.approx(1)


@pytest.mark.parametrize("options", [{}, {"standardize": False}, {"unit": nt.Row(500)}])
def test_tiers_that_differ_only_in_length_are_found(options):
    X = np.array([10, 50, 120])[TRUTH, None] * np.random.default_rng(1).normal(1, 0.1, (N, 4))
    assert accuracy(TRUTH, cluster(X, **options).predict(X)) > 0.99


def test_without_standardizing_the_widest_column_decides_as_in_kmeans():
    table = PEOPLE.assign(income=np.random.default_rng(1).normal(np.arange(N) % 3 * 5e4, 5e3))
    exact = KMeans(3, random_state=0, n_init=3).fit_predict(table)
    assert accuracy(exact, cluster(table, standardize=False).predict(table)) > 0.99
    assert accuracy(exact, TRUTH) < 0.4


def test_bounds_clamp_and_categories_become_shares():
    table = PEOPLE.assign(home=HOMES, name="someone")
    result = cluster(table, bounds=BOUNDS, categories={"home": ["own", "rent"]})
    assert result.schema.encoded_names == ["age", "income", "share", "home=own", "home=rent"]
    low, high = [18, 0, 0, 0, 0], [75, np.inf, 1, 1, 1]
    clamped = PEOPLE.assign(own=HOMES == "own", rent=HOMES == "rent").astype(float).clip(low, high)
    labels = result.predict(table)
    assert_means(result, clamped, labels)
    assert ((low <= result.centres) & (result.centres <= high)).all()
    scaled = (clamped - clamped.mean()) / clamped.std()
    loss = np.square(scaled - scaled.groupby(labels).transform("mean")).to_numpy().sum()
    assert loss < 1.1 * KMeans(3, random_state=0, n_init=3).fit(scaled).inertia_


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("value", [0, 3])
def test_a_column_with_equal_bounds_is_constant(value):
    result = cluster(bounds=BOUNDS | {"age": (value, value)})
    assert accuracy(TRUTH, result.predict(PEOPLE)) > 0.98
    assert result.centres[:, 0].tolist() == [value] * 3


def test_a_logged_column_has_its_geometric_mean():
    table = PEOPLE.assign(income=np.random.default_rng(1).lognormal(np.array([4, 8, 12])[TRUTH], 0.5))
    result = cluster(table, bounds={"age": None, "income": (1, None)}, log=["income"])
    labels = result.predict(table)
    assert accuracy(TRUTH, labels) > 0.99
    exact = np.exp(np.log(table["income"]).groupby(labels).mean())
    assert (abs(result.centres[:, 1] - exact) < 4 * result.centre_noise[:, 1]).all()
    assert (result.centre_noise[:, 1] < 0.1 * exact).all()


@pytest.mark.parametrize("missing", ["pairwise", "mean", "drop"])
def test_missing_values_are_left_out_of_the_centres(missing):
    result = cluster(HOLES, missing=missing)
    assert accuracy(TRUTH, result.predict(HOLES)) > 0.95
    used = HOLES.dropna() if missing == "drop" else HOLES
    assert_means(result, used, result.predict(used))
    assert result.sizes.sum() == pytest.approx(len(used), abs=100)


def test_a_person_with_several_rows_counts_once():
    table = pd.concat([PEOPLE.assign(who=range(N))] * 2)
    result = cluster(table, groups="who")
    labels = result.predict(table)[:N]
    assert accuracy(TRUTH, labels) > 0.99
    assert_means(result, PEOPLE, labels)
    assert result.sizes.sum() == pytest.approx(N, abs=100)
    assert result.receipt.protected_column == "who"


def test_a_wide_table_is_compressed_and_its_centres_are_whole():
    X, truth = make_blobs(N, 70, centers=3, random_state=0)
    result = cluster(X, epsilon=4)
    assert result.axes.shape[1] < 70
    assert accuracy(truth, result.predict(X)) > 0.99
    assert_means(result, pd.DataFrame(X), result.predict(X))


@pytest.mark.parametrize("form", [sparse.csr_array, torch.tensor])
def test_sparse_rows_and_tensors(form):
    table = PEOPLE.assign(share=PEOPLE["share"] * (TRUTH > 0))
    X = form(table.to_numpy())
    result = cluster(X, bounds=(0, None))
    labels = result.predict(X)
    assert {isinstance(each, torch.Tensor) for each in (X, labels, result.centre_noise)} == {
        torch.is_tensor(X)
    }
    assert accuracy(TRUTH, labels) > 0.99
    exact = table.groupby(np.asarray(labels)).mean()
    assert (abs(np.asarray(result.centres) - exact) < 0.1 * table.std()).all(axis=None)


def test_a_stored_result_labels_and_reports_alike(tmp_path):
    table = HOLES.assign(home=HOMES)
    declared = {"bounds": BOUNDS, "categories": {"home": ["own", "rent"]}, "log": ["income"]}
    result = cluster(table, missing="pairwise", **declared)
    result.save(tmp_path / "result.npz")
    nt.report(result, tmp_path / "first.html")
    for copy in nt.load(tmp_path / "result.npz"), pickle.loads(pickle.dumps(result)):
        np.testing.assert_array_equal(copy.predict(table.iloc[:, ::-1]), result.predict(table))
        nt.report(copy, tmp_path / "copy.html")
        assert (tmp_path / "copy.html").read_bytes() == (tmp_path / "first.html").read_bytes()


def test_further_columns_of_a_table_are_profiled():
    table = PEOPLE.assign(visits=2.0 * TRUTH, home=HOMES)
    result = cluster(table, means_of={"visits": (0, 5)}, shares_of={"home": ["own", "rent"]})
    labels = result.predict(table)
    assert_means(result, PEOPLE, labels)
    exact = table[["visits"]].assign(own=HOMES == "own", rent=HOMES == "rent").groupby(labels).mean()
    assert (abs(result.profiles - exact) < 4 * result.profile_noise).all(axis=None)
    assert result.profile_noise.max() < 0.1


@pytest.mark.parametrize("unit", [None, nt.Row(1)])
def test_an_earlier_pca_gives_centres_within_its_bounds(unit):
    pca = nt.PrivatePCA(2, epsilon=2, delta=1e-6, bounds=BOUNDS, standardize=True, random_state=0).fit(PEOPLE)
    result = cluster(projection=pca, unit=unit)
    labels = result.predict(PEOPLE)
    assert accuracy(TRUTH, labels) > 0.99
    low, high = [18, 0, 0], [75, np.inf, 1]
    assert_means(result, PEOPLE.clip(low, high), labels)
    with pytest.warns(MostlyNoiseWarning):
        noisy = cluster(PEOPLE[:30], projection=pca, unit=unit, epsilon=0.1)
    assert ((low <= noisy.centres) & (noisy.centres <= high)).all()


@pytest.mark.parametrize(
    ("X", "truth"),
    [
        (PEOPLE, TRUTH),
        (np.random.default_rng(1).normal(size=(N, 4)), np.zeros(N)),
        make_moons(20_000, noise=0.05, random_state=0),
    ],
    ids=["three groups", "one cloud", "two moons"],
)
def test_the_number_of_clusters_is_found(X, truth):
    result = cluster(X, "auto")
    assert len(result.centres) == len(set(truth))
    assert accuracy(truth, result.predict(X)) > 0.98


@pytest.mark.parametrize("epsilon", [1, 100, 10_000])
def test_groups_whose_tails_touch_are_counted_at_any_budget(epsilon):
    centres = [(0, 0), (7, 0), (0, 9), (10, 10)]
    X, truth = make_blobs(
        [3000, 1000, 2500, 1500], 2, centers=centres, cluster_std=[1, 1, 1.5, 1.5], random_state=0
    )
    result = cluster(X, "auto", epsilon=epsilon)
    assert len(result.centres) == 4
    assert accuracy(truth, result.predict(X)) > 0.99


def test_a_few_people_in_a_long_tail_are_no_cluster():
    cloud = np.random.default_rng(0).lognormal(size=(2000, 2))
    assert len(cluster(cloud, "auto", epsilon=10_000).centres) == 1


def test_a_small_table_keeps_all_of_its_groups():
    X, truth = make_blobs(800, centers=8 * np.eye(4), random_state=0)
    assert min(accuracy(truth, cluster(X, 4, epsilon=1.2, seed=seed).predict(X)) for seed in range(4)) > 0.98


@pytest.mark.parametrize(("n_columns", "epsilon"), [(1, 100), (2, 100), (6, 100), (2, 1), (4, 1)])
def test_chance_gaps_are_not_taken_for_clusters(n_columns, epsilon):
    cloud = np.random.default_rng(0).normal(size=(1000, n_columns))
    assert len(cluster(cloud, "auto", epsilon=epsilon).centres) == 1


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("n_columns", [2, 3])
def test_people_who_are_all_alike_are_their_own_centre(n_columns):
    kinds = PEOPLE.to_numpy()[:2, :n_columns]
    result = cluster(kinds[np.arange(N) % 2], "auto", epsilon=50)
    np.testing.assert_allclose(result.centres[result.predict(kinds)], kinds, rtol=1e-3)


@pytest.mark.parametrize("delta", [1e-6, 0])
@pytest.mark.parametrize(("n", "count"), [(0, 3), (0, "auto"), (1, 1), (5, 12), (150, 3)])
@pytest.mark.parametrize("bounds", [None, BOUNDS])
def test_too_few_people_still_run_and_are_announced(n, count, bounds, delta, tmp_path):
    with pytest.warns(MostlyNoiseWarning, match="too few people"):
        result = cluster(PEOPLE[:n], count, epsilon=0.2, delta=delta, bounds=bounds, log=["income"])
    assert count in ("auto", len(result.centres))
    assert np.isfinite([result.centres, result.centre_noise]).all()
    assert set(result.predict(PEOPLE)) <= set(range(len(result.centres)))
    result.save(tmp_path / "result.npz")
    nt.report(nt.load(tmp_path / "result.npz"), tmp_path / "report.html")
    assert "This result is mostly noise" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.parametrize("size", [1e-100, 1e100])
def test_an_absurd_max_norm_is_refused_before_the_charge(size):
    ledger = nt.Ledger(2, 1e-5)
    with pytest.raises(ValueError, match="Rescale"):
        nt.private_cluster(size * np.eye(70), 2, unit=nt.Row(size), epsilon=1, delta=1e-6, ledger=ledger)
    assert ledger.spent == 0


def test_landmarks_from_a_sample_find_a_small_cluster_and_count_everybody():
    rng = np.random.default_rng(0)
    truth = rng.choice(3, 120_000, p=[0.7, 0.29, 0.01])
    X = 12 * np.eye(3)[truth] + rng.normal(size=(len(truth), 3))
    found = nt.private_cluster(X, 3, epsilon=1, delta=1e-6, seed=0)
    assert accuracy(truth, found.predict(X)) > 0.999
    np.testing.assert_allclose(np.sort(found.sizes), np.sort(np.bincount(truth)), atol=5 * found.size_noise)
