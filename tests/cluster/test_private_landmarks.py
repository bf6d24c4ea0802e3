import pickle
import warnings

import dask.array
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from sklearn.datasets import make_blobs
from sklearn.decomposition import PCA

import npm_toolkit as nt
from npm_toolkit.audit.faults import movement
from npm_toolkit.audit.tape import Tape
from npm_toolkit.data.matrix import passes
from npm_toolkit.diagnostics.clustering import accuracy
from npm_toolkit.notices import MostlyNoiseWarning, SeededRunWarning

POINTS, TRUTH = nt.datasets.union_of_subspaces(4000, 24, 3, 3, 0.2, seed=0)
BLOBS, GROUPS = make_blobs([3000, 1500, 500], 12, random_state=0)
PRIVATE = {"epsilon": 4, "delta": 1e-6}


def cluster(X=POINTS, n_clusters=3, **options):
    return nt.private_cluster(X, n_clusters, **PRIVATE | {"unit": nt.Row(1), "seed": 0} | options)


@pytest.mark.parametrize(("epsilon", "delta"), [(4, 1e-6), (200, 0)])
def test_people_label_themselves_by_the_landmarks(epsilon, delta, device):
    with warnings.catch_warnings():
        warnings.simplefilter("error", MostlyNoiseWarning)
        result = cluster(epsilon=epsilon, delta=delta, device=device)
    assert accuracy(TRUTH, result.predict(POINTS, device=device)) > 0.98
    assert (result.predict(result.landmarks) == result.landmark_labels).mean() > 0.95
    stages = [*dict.fromkeys(record.stage for record in result.trace)]
    assert [stages[0], *stages[2:]] == ["landmarks", "codes", "spectral", "subspaces"]
    assert sum(release.share for release in result.receipt.releases) == pytest.approx(1)


def test_centres_and_sizes_are_those_of_the_clusters_in_the_inputs_units():
    result = cluster(BLOBS, unit=nt.Row(1000))
    labels = result.predict(BLOBS)
    assert accuracy(GROUPS, labels) > 0.99
    np.testing.assert_allclose(result.sizes, np.bincount(labels), atol=50)
    np.testing.assert_allclose(
        result.centres, [BLOBS[labels == label].mean(axis=0) for label in range(3)], atol=1.5
    )
    typical = np.linalg.norm(BLOBS, axis=1).mean()
    assert np.linalg.norm(result.landmarks, axis=1).mean() == pytest.approx(typical, rel=0.2)


def test_the_length_of_a_row_does_not_matter():
    lengths = 10 ** np.random.default_rng(0).uniform(-6, 6, (len(POINTS), 1))
    assert accuracy(TRUTH, cluster(POINTS * lengths).predict(POINTS)) > 0.98


@pytest.mark.parametrize(("offset", "scale", "max_norm"), [(1e9, 1, 4e9), (1e9, 1, 1), (0, 1e-30, 3e-29)])
def test_the_origin_and_the_unit_of_a_matrix_do_not_matter(offset, scale, max_norm):
    X = offset + scale * BLOBS
    assert accuracy(GROUPS, cluster(X, unit=nt.Row(max_norm)).predict(X)) > 0.99


@pytest.mark.parametrize("form", ["disk", "dask", "torch", "no room"])
def test_every_form_of_input_gives_the_same_landmarks(form, tmp_path, monkeypatch):
    expected = cluster()
    np.save(tmp_path / "x.npy", POINTS)
    if form == "no room":
        monkeypatch.setattr(passes, "free_bytes", lambda device: 0)
    forms = {"dask": lambda X: dask.array.from_array(X, 1500), "torch": torch.tensor}
    X = forms[form](POINTS) if form in forms else tmp_path / "x.npy"
    result = pickle.loads(pickle.dumps(cluster(X)))
    np.testing.assert_allclose(result.landmarks, expected.landmarks, atol=1e-9)
    np.testing.assert_array_equal(result.predict(X), expected.predict(POINTS))


def test_sparse_rows_give_the_same_answers_to_the_same_queries():
    """They are rounded a step apart, so a row on a border may change sides, which later rounds magnify."""
    dense = Tape(0)
    expected = cluster(seed=dense)
    replayed = Tape(0, dense.draws)
    X = sparse.csr_array(POINTS)
    cluster(X, seed=replayed)
    lines = zip(dense.draws, replayed.draws, expected.receipt.releases, strict=True)
    moved = np.sort([movement(draw, other) / line.sensitivity for draw, other, line in lines])
    assert moved[-1] < 3
    # An offset is in units of its radius, which is some times shorter than the grid's bound.
    assert moved[-4] < 8 * len(POINTS) * 2**-20
    np.testing.assert_array_equal(expected.predict(X), expected.predict(POINTS))
    assert accuracy(expected.predict(POINTS), cluster(X).predict(X)) > 0.99


@pytest.mark.parametrize("kind", ["pca", "svd"])
def test_an_earlier_release_is_not_paid_for_again(kind, tmp_path):
    ledger = nt.Ledger(4, 1e-6)
    if kind == "pca":
        earlier = nt.PrivatePCA(4, bounds=(-20, 20), **PRIVATE).fit(BLOBS)
    else:
        earlier = nt.private_svd(BLOBS, 4, unit=nt.Row(30), **PRIVATE)
    result = cluster(BLOBS, projection=earlier, ledger=ledger, seed=None)
    assert (result.predict(result.landmarks) == result.landmark_labels).mean() > 0.9
    assert "covariance" not in {release.name for release in result.receipt.releases}
    assert result.receipt.earlier == (earlier.receipt_ if kind == "pca" else earlier.receipt)
    assert "comes on top:\n    Differentially private with ε = 4" in str(result.receipt)
    result.save(tmp_path / "result.npz")
    assert nt.load(tmp_path / "result.npz").receipt == result.receipt
    assert ledger.spent == pytest.approx(4)
    with pytest.raises(ValueError, match="found in 12 columns"):
        cluster(projection=earlier)


def test_a_projection_that_is_not_private_is_refused_or_announced():
    with pytest.raises(ValueError, match="not PCA"):
        cluster(projection=PCA(2).fit(POINTS))
    seeded = nt.private_svd(POINTS, 9, unit=nt.Row(1), seed=0, **PRIVATE)
    with pytest.warns(SeededRunWarning, match="projection"):
        receipt = cluster(projection=seeded, seed=None).receipt
    assert receipt.seeded
    assert str(receipt).startswith("NOT PRIVATE")
    ledger = nt.Ledger(4, 1e-6)
    with pytest.raises(ValueError, match="a ledger refuses it"):
        cluster(projection=seeded, seed=None, ledger=ledger)
    assert ledger.spent == 0


@pytest.mark.parametrize(
    ("unit", "groups"), [(nt.Entry(1), None), (nt.Spectral(1), None), (nt.Row(1), np.arange(4000) // 2)]
)
def test_a_projection_that_protects_less_is_refused_before_the_charge(unit, groups):
    earlier = nt.private_svd(POINTS, 3, unit=unit, **PRIVATE)
    ledger = nt.Ledger(4, 1e-6)
    with pytest.raises(ValueError, match="protects less"):
        cluster(projection=earlier, groups=groups, seed=None, ledger=ledger)
    assert ledger.spent == 0


def test_a_projection_must_protect_the_same_column():
    frame = pd.DataFrame(POINTS[:, :2], columns=["a", "b"])
    frame = frame.assign(visit=np.arange(4000) // 2, patient=np.arange(4000) // 8)
    pca = nt.PrivatePCA(2, bounds={"a": (-1, 1), "b": (-1, 1)}, **PRIVATE)
    with pytest.raises(ValueError, match="again with groups='patient'"):
        cluster(frame, projection=pca.fit(frame, groups="visit"), groups="patient")
    result = cluster(frame, projection=pca.fit(frame, groups="patient"), groups="patient")
    assert result.receipt.earlier.protected_column == "patient"


@pytest.mark.parametrize(("X", "count"), [(POINTS[:0], 3), (POINTS[:60], 10), (np.zeros((50, 1)), 2)])
def test_too_few_people_still_run_and_are_announced(X, count):
    with pytest.warns(MostlyNoiseWarning, match=f"too few people for {count} clusters"):
        result = cluster(X, count, epsilon=0.1)
    assert np.isfinite(result.landmarks).all()
    assert np.isfinite(result.centres).all()
