import dask.dataframe
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.datasets import make_blobs

import npm_toolkit as nt
from npm_toolkit.audit.tape import Tape

POINTS, TRUTH = make_blobs([1500, 1000, 500], 3, center_box=(-5, 10), cluster_std=0.3, random_state=0)
RNG = np.random.default_rng(0)
AGES = np.where(RNG.random(3000) < 0.3, np.nan, RNG.normal(30 + 25 * TRUTH, 10))
REGIONS = np.where(RNG.random(3000) < 0.2 + 0.3 * TRUTH, "north", RNG.choice(["south", "abroad"], 3000))
TABLE = pd.DataFrame(
    {"age": AGES, "a": POINTS[:, 0], "region": REGIONS, "b": POINTS[:, 1], "c": POINTS[:, 2]}
)
FURTHER = {"means_of": {"age": (18, 90)}, "shares_of": {"region": ["north", "south"]}}


def cluster(X=TABLE, **options):
    defaults = {"unit": nt.Row(20), "epsilon": 4, "delta": 1e-6, "seed": 0}
    return nt.private_cluster(X, 3, **defaults | FURTHER | options)


def errors(result):
    exact = pd.DataFrame({"age": AGES.clip(18, 90), "north": REGIONS == "north", "south": REGIONS == "south"})
    return (result.profiles - exact.groupby(result.predict(TABLE)).mean().to_numpy()) / result.profile_noise


@pytest.mark.parametrize(("epsilon", "delta"), [(4, 1e-6), (20, 0)])
def test_the_stated_noise_is_that_of_the_error_against_the_raw_table(epsilon, delta):
    scores = [errors(cluster(epsilon=epsilon, delta=delta, seed=seed)) for seed in range(20)]
    assert np.sqrt(np.square(scores).mean()) == pytest.approx(1, abs=0.25)


def test_further_columns_take_no_part_and_are_saved(tmp_path, device):
    result = cluster(device=device)
    assert result.profile_columns == ("age", "region=north", "region=south")
    assert sum(release.share for release in result.receipt.releases) == pytest.approx(1)
    np.testing.assert_array_equal(result.centres, cluster(TABLE.assign(age=1e9), device=device).centres)
    result.save(tmp_path / "result.npz")
    loaded = nt.load(tmp_path / "result.npz")
    assert loaded.profile_columns == result.profile_columns
    np.testing.assert_array_equal(loaded.profiles, result.profiles)
    np.testing.assert_array_equal(loaded.predict(TABLE[["c", "b", "a"]]), result.predict(TABLE))


def test_an_earlier_pca_says_which_columns_are_clustered():
    table = TABLE.assign(a=TABLE["a"].mask(np.arange(3000) % 50 == 0), kind=np.where(TRUTH, "x", "y"))
    declared = {"bounds": dict.fromkeys("abc", (-20, 20)), "categories": {"kind": ["x", "y"]}}
    pca = nt.PrivatePCA(
        3, epsilon=4, delta=1e-6, missing="mean", random_state=0, standardize=True, **declared
    ).fit(table)
    result = cluster(table, projection=pca)
    exact = table["age"].clip(18, 90).groupby(result.predict(table)).mean()
    assert (abs(result.profiles[:, 0] - exact) < 4 * result.profile_noise[:, 0]).all()
    with pytest.raises(ValueError, match="'a' is in the projection"):
        cluster(table, projection=pca, means_of={"a": (0, 1)})


@pytest.mark.parametrize(
    "form", [np.array, sparse.csr_array, lambda X: dask.dataframe.from_pandas(pd.DataFrame(X), 3)]
)
def test_every_form_gives_the_same_sums(form):
    """Sparse rows are rounded a step apart, which later rounds magnify. So both see the same releases."""
    X = np.c_[AGES, POINTS]
    options = {"means_of": {0: (0, 90)}, "shares_of": None}
    recorded = Tape(0)
    cluster(pd.DataFrame(X), seed=recorded, **options)
    replayed = Tape(0, recorded.draws)
    result = cluster(form(X), seed=replayed, **options)
    (place,) = (i for i, line in enumerate(result.receipt.releases) if line.name == "further columns")
    assert replayed.draws[place].exact.equal(recorded.draws[place].exact)
    assert len(result.predict(form(X))) == len(X)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"means_of": {"age": (0, np.inf)}}, "two finite bounds"),
        ({"means_of": {"age": None}}, "two finite bounds"),
        ({"means_of": {"height": (0, 1)}}, "no single column 'height'"),
        ({"means_of": {"region": (0, 1)}}, "both means_of and shares_of"),
        ({"means_of": dict.fromkeys(["age", *"abc"], (0, 1))}, "none to cluster"),
        ({"shares_of": {"region": "north"}}, "distinct levels"),
        ({"shares_of": {"region": ["N", "S"]}}, "none of its levels"),
        ({"X": TABLE.assign(a=AGES)}, "NaN|missing"),
        ({"groups": "region"}, "stands for the person"),
        ({"subspace_dim": 1}, "do not go with subspace_dim"),
        ({"unit": nt.Entry(1)}, "need the unit Row"),
    ],
)
def test_bad_declarations_cost_nothing(options, message):
    ledger = nt.Ledger(5, 1e-6)
    with pytest.raises(ValueError, match=message):
        cluster(ledger=ledger, seed=None, **options)
    assert ledger.spent == 0


def test_levels_that_nobody_has_run_on_request():
    result = cluster(shares_of={"region": ["N", "S"]}, allow_unusable=True)
    assert result.profiles.shape == cluster(shares_of={"region": ["north", "south"]}).profiles.shape


def test_an_array_that_lacks_the_projections_names_costs_nothing():
    pca = nt.PrivatePCA(2, epsilon=4, delta=1e-6, max_norm=20).fit(TABLE[["a", "b", "c"]])
    ledger = nt.Ledger(5, 1e-6)
    with pytest.raises(ValueError, match="no single column 'a'"):
        cluster(POINTS, projection=pca, means_of={0: (0, 1)}, shares_of=None, ledger=ledger, seed=None)
    assert ledger.spent == 0
