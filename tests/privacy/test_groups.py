"""People with many rows."""

import dask.array
import dask.dataframe
import numpy as np
import pandas as pd
import pytest

import npm_toolkit as nt
from npm_toolkit.privacy.noise import Sampler

POINTS = nt.datasets.union_of_subspaces(600, 6, 2, 2, 0.1, seed=0)[0]
# Each person's row is repeated, so that counting people equally gives the result of the rows alone.
PEOPLE = np.random.default_rng(0).permutation(np.repeat(np.arange(600), np.arange(600) % 7 + 1))
FRAME = pd.DataFrame(POINTS[PEOPLE], columns=list("abcdef")).assign(who=PEOPLE)
PRIVATE = {"epsilon": 20, "delta": 1e-6}


def svd(X, **options):
    return nt.private_svd(X, 2, **{"unit": nt.Row(1), "seed": 0} | PRIVATE | options)


def pca(X, groups=None, **options):
    return nt.PrivatePCA(2, bounds=(-1, 1), random_state=0, **PRIVATE | options).fit(X, groups=groups)


def cluster(X, **options):
    # Repeated rows round a step apart. On some seeds a row on a border then changes sides, and the runs part.
    return nt.private_cluster(X, 2, unit=nt.Row(1), seed=1, **PRIVATE | options)


CALLS = {
    "covariance": lambda X, **options: svd(X, **options).components,
    "power": lambda X, **options: svd(X, method="power", **options).components,
    "exponential": lambda X, **options: svd(X, delta=0, **options).singular_values,
    "pca": lambda X, **options: pca(X, standardize=True, **options).explained_variance_,
    "landmarks": lambda X, **options: cluster(X, **options).centres,
    "subspaces": lambda X, **options: abs(cluster(X, subspace_dim=2, **options).subspaces),
}


@pytest.mark.parametrize("name", CALLS)
def test_every_person_counts_once(name, device):
    grouped = CALLS[name](POINTS[PEOPLE], groups=PEOPLE, device=device)
    np.testing.assert_allclose(grouped, CALLS[name](POINTS), atol=1e-3)


@pytest.mark.parametrize("form", ["frame", "parquet", "dask frame", "dask index", "text"])
def test_people_are_found_in_every_form(form, tmp_path):
    FRAME.to_parquet(tmp_path / "t.parquet", row_group_size=500)
    X, groups = {
        "frame": (FRAME, "who"),
        "parquet": (tmp_path / "t.parquet", "who"),
        "dask frame": (dask.dataframe.from_pandas(FRAME, 3), "who"),
        "dask index": (dask.dataframe.from_pandas(FRAME.set_index("who"), 3), "who"),
        "text": (POINTS[PEOPLE], [str(who) if row % 2 else who for row, who in enumerate(PEOPLE)]),
    }[form]
    result = svd(X, groups=groups)
    np.testing.assert_allclose(result.components, svd(POINTS).components, atol=1e-6)
    assert "all the rows of one person" in str(result.receipt)
    assert result.receipt.protected_column == (groups if isinstance(groups, str) else None)


def test_the_person_column_is_no_data_afterwards_either():
    assert pca(FRAME, "who").transform(FRAME).shape == (len(FRAME), 2)
    assert cluster(FRAME, groups="who").predict(FRAME).shape == (len(FRAME),)


@pytest.mark.parametrize(
    ("X", "options", "message"),
    [
        (POINTS, {"groups": PEOPLE}, "for 600 rows"),
        (POINTS, {"groups": "who"}, "X has no names"),
        (POINTS, {"groups": [None] * 600}, "missing id"),
        (POINTS, {"groups": range(600), "unit": nt.Entry(1)}, "needs unit=Row"),
        (FRAME, {"groups": "whom"}, "no single column 'whom'"),
        (FRAME[["a", "b"]], {"groups": FRAME["who"][::-1]}, "another order"),
    ],
)
def test_unclear_groups_are_refused(X, options, message):
    with pytest.raises(ValueError, match=message):
        svd(X, **options)


def test_ids_that_do_not_travel_with_dask_rows_are_refused():
    frame = dask.dataframe.from_pandas(FRAME, 3)
    array = dask.array.from_array(POINTS[PEOPLE], 700)
    for X, groups in (frame, PEOPLE), (frame, frame["who"]), (array, PEOPLE), (POINTS[PEOPLE], frame["who"]):
        with pytest.raises(ValueError, match="no fixed order"):
            svd(X, groups=groups)
    with pytest.raises(ValueError, match="no fixed order"):
        svd(frame, unit=nt.Entry(1))


@pytest.mark.xdist_group("dask")
def test_people_keep_their_rows_through_a_merge_a_shuffle_and_a_lost_worker(
    dask_client, stop_a_worker, monkeypatch
):
    expected = svd(POINTS, method="power", iterations=2).components
    table = FRAME.assign(visit=range(len(FRAME)))
    visits = dask.dataframe.from_pandas(table[["visit"]], 2)
    merged = dask.dataframe.from_pandas(table, 3).merge(visits, on="visit", broadcast=False)
    frame = merged.shuffle("a").repartition(npartitions=4).drop(columns="visit")
    draws, add = [], Sampler.add

    def add_and_stop(*arguments, **options):
        draws.append(stop_a_worker() if len(draws) == 2 else None)
        return add(*arguments, **options)

    monkeypatch.setattr(Sampler, "add", add_and_stop)
    found = svd(frame, groups="who", method="power", iterations=2)
    assert draws[2] not in dask_client.has_what()
    np.testing.assert_allclose(found.components, expected, atol=1e-5)
