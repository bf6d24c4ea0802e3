"""Generated neighbours, at any ε, exceed no sensitivity and change nothing that is published."""

import os
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import sparse

import npm_toolkit as nt
from npm_toolkit.audit import neighbours
from npm_toolkit.audit.cases import Case, all_cases
from npm_toolkit.audit.faults import find_faults
from npm_toolkit.audit.runs import run_and_replay

CASES = all_cases()
EPSILONS = st.sampled_from([0.1, 3.0, 100.0, 1e4])
SEEDS = st.integers(0, 2**32)
# Each example runs a whole mechanism twice.
FEW = settings(max_examples=int(os.environ.get("NEIGHBOURS", "8")))


def cases_on(pair_name):
    return st.sampled_from([case for case in CASES if pair_name in case.pairs])


def assert_no_fault(case, pair, epsilon, seed):
    case = replace(case, epsilon=epsilon)
    assert find_faults(case, *run_and_replay(case, *pair[:: 1 if seed % 2 else -1], seed)) == {}


@FEW
@given(
    cases_on("a zero row"),
    st.sampled_from([0, 1, 200]),
    arrays(float, 5, elements=st.floats(-1, 1)),
    st.sampled_from([1e-200, 1e-8, 0.3, 1, 1e8, 1e130]),
    EPSILONS,
    SEEDS,
)
def test_any_added_row(case, n_rows, row, length, epsilon, seed):
    rows = np.random.default_rng(seed).normal(0.2, [1, 0.3, 0.1, 0.1, 0], size=(n_rows, 5))
    pairs = {"": neighbours.with_row(rows, length * row, seed % (n_rows + 1))}
    assert_no_fault(
        case, (neighbours.as_sparse(pairs) if "sparse" in case.name else pairs)[""], epsilon, seed
    )


@FEW
@given(
    cases_on("a coherent matrix"),
    arrays(float, (6, 6), elements=st.floats(-1e4, 1e4)),
    st.tuples(st.integers(0, 5), st.integers(0, 5)),
    EPSILONS,
    SEEDS,
)
def test_any_changed_entry(case, matrix, cell, epsilon, seed):
    symmetric = "symmetric" in case.name
    pair = neighbours.with_change(matrix + symmetric * matrix.T, *cell, symmetric)
    assert_no_fault(case, pair, epsilon, seed)


@FEW
@given(cases_on("a change of full rank"), st.integers(2, 9), st.integers(2, 9), EPSILONS, SEEDS)
def test_any_change_of_spectral_norm_one(case, n_rows, n_columns, epsilon, seed):
    matrix, change = np.random.default_rng(seed).normal(size=(2, n_rows, n_columns))
    left, _, right = np.linalg.svd(change, full_matrices=False)
    assert_no_fault(case, (matrix, matrix + left @ right), epsilon, seed)


@FEW
@given(
    cases_on("repeated pairs"),
    st.sampled_from(["repeated pairs", "an empty data set"]),
    st.lists(
        st.tuples(
            st.integers(0, 45) | st.just(neighbours.CANARY), st.floats(-1e250, 1e250) | st.floats(1, 5)
        ),
        min_size=1,
        max_size=80,
    ),
    EPSILONS,
    SEEDS,
)
def test_any_added_user(case, others, ratings, epsilon, seed):
    pair = neighbours.with_user(case.pairs[others][0], *zip(*ratings, strict=True))
    assert_no_fault(case, pair, epsilon, seed)


@pytest.mark.parametrize(("offset", "delta"), [(1e6, 0.0), (1e8, 1e-6)])
def test_sparse_rows_far_from_the_origin(offset, delta):
    """Centring them after summing would cancel, and the rounding error would exceed the sensitivity."""

    def fit(X, seed, **options):
        return nt.PrivatePCA(2, bounds=(0, 2 * offset + 1), random_state=seed, **options).fit(X)

    rows = offset + np.random.default_rng(0).uniform(size=(20_000, 4))
    pair = tuple(map(sparse.csr_array, neighbours.with_row(rows, offset + 1)))
    assert_no_fault(Case("PCA", fit, delta, {}), pair, 1.0, 1)
