from itertools import permutations

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st

from npm_toolkit import sparse_codes
from npm_toolkit.datasets import union_of_subspaces
from npm_toolkit.diagnostics.clustering import (
    accuracy,
    detects_subspaces,
    distortion,
    relative_violation,
    spikiness,
)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1, max_size=20))
def test_accuracy_is_the_best_of_all_matchings(pairs):
    truth, labels = np.array(pairs).T
    best = max(np.mean(np.array(matching)[labels] == truth) for matching in permutations(range(4)))
    assert accuracy(truth, labels) == pytest.approx(best)


def test_independent_subspaces_are_detected_and_intersecting_ones_are_not():
    for d, detected in [(50, True), (5, False)]:
        X, truth = union_of_subspaces(90, d, 3, 3, seed=0)
        codes = sparse_codes(X, 0.05)
        dense, same = abs(codes.toarray()), truth[:, None] == truth
        assert detects_subspaces(codes, truth) == detected
        assert relative_violation(codes, truth) == pytest.approx(dense[~same].sum() / dense[same].sum())


def test_a_trivial_solution_detects_nothing():
    assert not detects_subspaces(np.zeros((2, 2)), [0, 0])
    assert relative_violation(np.zeros((2, 2)), [0, 0]) == np.inf


@pytest.mark.parametrize("form", [np.asarray, sp.csr_array])
def test_spikiness_ignores_scale_and_zero_rows(form):
    assert spikiness(form(np.array([[3e8, -4e8], [0, 0], [1, 1]]))) == pytest.approx(2 * 16 / 25)


def test_distortion_falls_with_the_dimension_and_vanishes_on_the_span():
    X, _ = union_of_subspaces(60, 800, 2, 3, seed=0)
    assert distortion(X, "gaussian", 400, seed=1) < distortion(X, "gaussian", 25, seed=1) / 2
    assert distortion(X, np.linalg.svd(X, full_matrices=False).Vh[:6]) < 1e-12


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: accuracy([0, 1], [0]), "1 labels for 2 points"),
        (lambda: accuracy([], []), "one label per point"),
        (lambda: accuracy([0, np.nan], [0, 1]), "NaN"),
        (lambda: relative_violation(np.ones((2, 3)), [0, 1]), "a row and a column"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
