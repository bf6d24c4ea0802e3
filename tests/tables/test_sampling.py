"""A large table is prepared from a sample of its people."""

import dask.array
import numpy as np
import pytest
import torch
from scipy import sparse

import npm_toolkit as nt
from npm_toolkit.audit.tape import Tape
from npm_toolkit.data.matrix.passes import Rows
from npm_toolkit.privacy.handle import PrivacyParameters
from npm_toolkit.privacy.rows import ProtectedRows


def sampled_total(X, groups=None, seed=0):
    tape = Tape(seed)
    rows = ProtectedRows(X, nt.Row(10), PrivacyParameters(1, 1e-6, seed=tape), groups=groups)
    rows.sample(0.25).total(1.0)
    # A row is rounded to a millionth of the radius.
    return tape.draws[0].exact.numpy().round(4)


@pytest.mark.parametrize("stored", [sparse.csr_array, torch.tensor])
def test_each_row_is_taken_whole_or_not_at_all_however_it_is_stored(stored):
    taken = sampled_total(np.eye(400))
    assert set(taken) == {0, 1}
    assert 70 < taken.sum() < 130
    np.testing.assert_array_equal(sampled_total(stored(np.eye(400))), taken)


def test_a_person_is_taken_with_all_their_rows_and_counts_once():
    people = np.random.default_rng(0).integers(100, size=400)
    taken = np.bincount(people, sampled_total(np.eye(400), people))
    assert set(taken.round(3)) == {0, 1}


def test_a_sample_too_large_to_keep_is_read_again_and_gives_the_same(monkeypatch):
    people = np.random.default_rng(0).integers(100, size=400)
    X = np.eye(400)
    kept = sampled_total(X, people)
    monkeypatch.setattr("npm_toolkit.data.matrix.passes.free_bytes", lambda device: 0)
    np.testing.assert_array_equal(sampled_total(X, people), kept)


def test_dask_rows_are_not_sampled_by_position():
    rows = ProtectedRows(dask.array.eye(400, chunks=100), nt.Row(1), PrivacyParameters(1, 1e-6))
    assert not rows.can_sample
    with pytest.raises(RuntimeError, match="no fixed places"):
        rows.sample(0.5)


def test_the_coins_are_fresh_and_not_from_the_public_stream():
    rows = ProtectedRows(np.eye(400), nt.Row(1), PrivacyParameters(1, 1e-6))
    before = rows.rng.bit_generator.state
    assert (rows._coins(400, 0.5) != rows._coins(400, 0.5)).mean() > 0.3
    assert rows.rng.bit_generator.state == before


@pytest.mark.parametrize("standardize", [False, True])
def test_a_large_table_is_read_in_few_passes_and_loses_nothing(standardize, monkeypatch):
    rng = np.random.default_rng(0)
    X = 9 + rng.normal(size=(400_000, 1)) + rng.normal(size=(400_000, 4)) * [0.2, 0.6, 1, 0.4]
    # Sorted rows would mislead a sample that went by position.
    X = X[X[:, 0].argsort()]
    heights = []
    whole_sum = Rows.sum
    monkeypatch.setattr(
        Rows, "sum", lambda rows, *a, **k: heights.append(rows.n_rows) or whole_sum(rows, *a, **k)
    )
    pca = nt.PrivatePCA(2, epsilon=1, delta=1e-6, standardize=standardize, random_state=0).fit(X)
    assert heights.count(len(X)) == 2
    values, axes = np.linalg.eigh(np.corrcoef(X.T) if standardize else np.cov(X.T))
    assert pca.explained_variance_ == pytest.approx(values[:1:-1], rel=0.02)
    assert abs(pca.components_ @ axes[:, :1:-1]).diagonal() == pytest.approx(1, abs=1e-3)
    assert pca.mean_ == pytest.approx(X.mean(axis=0), abs=0.01)


def test_a_rare_column_is_measured_on_everybody():
    rng = np.random.default_rng(0)
    X = np.c_[rng.normal(size=(400_000, 2)), rng.random(400_000) < 0.002]
    pca = nt.PrivatePCA(1, epsilon=1, delta=1e-6, standardize=True, random_state=0).fit(X)
    assert pca.scale_ == pytest.approx(X.std(axis=0), rel=0.1)
