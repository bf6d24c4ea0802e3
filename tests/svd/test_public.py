"""Public rows help where they are like the private ones, and do no harm where they are not."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import npm_toolkit as nt
from npm_toolkit.diagnostics.svd import captured_variance

D = 100
K = 4
PRIVATE = {"delta": 1e-6, "unit": nt.Row(1), "seed": 0}


def rows(n, seed, kind=0):
    """Unit rows whose i-th variance falls as 1/i², along axes that the `kind` chooses."""
    axes = np.linalg.qr(np.random.default_rng(kind).normal(size=(D, D))).Q
    X = np.random.default_rng(seed).normal(size=(n, D)) / np.arange(3, D + 3) @ axes
    return X / np.linalg.norm(X, axis=1, keepdims=True)


X = rows(1000, 1)
EXACT = np.linalg.svd(X, full_matrices=False).Vh[:K]
ALIKE = rows(25, 2)
UNRELATED = rows(25, 3, kind=1)
every_method = pytest.mark.parametrize("method", ["covariance", "power"])


def score(epsilon, public, **options):
    fit = nt.private_svd(X, K, epsilon=epsilon, public=public, **PRIVATE | options)
    truth = np.square(fit.components @ EXACT.T).sum(axis=1)
    assert np.mean(fit.alignment - truth) < 0.25
    assert np.mean(fit.alignment - truth) > -0.25 or epsilon < 0.1
    return captured_variance(X, fit.components)


@every_method
def test_rows_that_are_alike_are_ahead_of_either_alone(method):
    public_alone = captured_variance(X, np.linalg.svd(ALIKE).Vh[:K])
    assert score(0.5, ALIKE, method=method) > max(public_alone, score(0.5, None, method=method)) + 0.02
    assert score(0.03, ALIKE, method=method) > public_alone - 0.05


@every_method
@pytest.mark.parametrize("epsilon", [1, 1e4])
def test_unrelated_rows_do_no_harm(method, epsilon):
    assert score(epsilon, UNRELATED, method=method) > score(epsilon, None, method=method) - 0.03


@every_method
def test_unrelated_rows_are_not_vouched_for(method):
    with pytest.warns(UserWarning, match="mostly noise"):
        assert score(0.02, UNRELATED, method=method) < 0.5


@pytest.mark.parametrize(("epsilon", "public", "least"), [(1, ALIKE, 0.7), (100, UNRELATED, 0.95)])
def test_a_pure_run_keeps_the_better_directions(epsilon, public, least):
    assert score(epsilon, public, delta=0) > least


@every_method
def test_the_form_of_the_rows_makes_no_difference(method, device):
    fits = [
        nt.private_svd(X, K, epsilon=1, public=public, method=method, device=device, **PRIVATE)
        for public in (ALIKE, sparse.csr_array(ALIKE), pd.DataFrame(ALIKE))
    ]
    for fit in fits[1:]:
        np.testing.assert_allclose(fit.components, fits[0].components, atol=1e-3)
    assert "25 public rows were used" in str(fits[0].receipt)


def test_named_columns_are_matched_by_name():
    private, public = (pd.DataFrame(each).add_prefix("x") for each in (X, ALIKE))
    straight, turned = (
        nt.private_svd(private, K, epsilon=1, public=each, **PRIVATE).components
        for each in (ALIKE, public.iloc[:, ::-1].assign(other=1))
    )
    np.testing.assert_allclose(turned, straight, atol=1e-6)
    with pytest.raises(ValueError, match="no single column 'x0'"):
        nt.private_svd(private, K, epsilon=1, public=public.rename(columns={"x0": "y"}), **PRIVATE)


def test_a_slice_of_the_private_frame_is_refused():
    private = pd.DataFrame(X)
    with pytest.raises(ValueError, match="or a slice of it"):
        nt.private_svd(private, K, epsilon=1, public=private.iloc[:50], **PRIVATE)


def test_a_path_that_holds_private_rows_is_refused(tmp_path):
    file = tmp_path / "private.parquet"
    pd.DataFrame(X[:9, :K], columns=list("abcd")).to_parquet(file)
    for private, public in (file, str(file)), (file, tmp_path), (tmp_path, file):
        with pytest.raises(ValueError, match="is to be protected"):
            nt.private_svd(private, K, epsilon=1, public=public, **PRIVATE)


@every_method
@pytest.mark.parametrize("public", [np.zeros((5, D)), np.ones((2, D)), ALIKE[:3] * 1e100])
def test_useless_rows_leave_the_exact_answer(method, public):
    assert score(1e4, public, method=method) > 0.99


@pytest.mark.parametrize(
    ("public", "unit", "message"),
    [
        (ALIKE[:, 1:], nt.Row(1), "rows of 100 columns"),
        (ALIKE[:1], nt.Row(1), "two or more rows"),
        (ALIKE * np.nan, nt.Row(1), "In the public rows: Row 0"),
        (X, nt.Row(1), "public is X itself"),
        (X[:50], nt.Row(1), "or a slice of it"),
        (ALIKE, nt.Entry(1), "needs unit=Row"),
    ],
)
def test_bad_rows_are_refused_before_the_charge(public, unit, message):
    ledger = nt.Ledger(2, 1e-6)
    with pytest.raises(ValueError, match=message):
        nt.private_svd(X, K, unit=unit, epsilon=1, delta=1e-6, public=public, ledger=ledger)
    assert ledger.spent == 0


@pytest.mark.parametrize(
    "options",
    [
        {"method": "power"},
        {"method": "covariance"},
        {"delta": 0},
        {"unit": nt.Entry(0.1)},
    ],
)
def test_a_reference_adds_angles_to_the_trace_and_changes_nothing(options):
    plain, traced = (
        nt.private_svd(X, K, epsilon=1e4, reference=reference, **PRIVATE | options)
        for reference in (None, EXACT)
    )
    np.testing.assert_array_equal(plain.components, traced.components)
    assert all(record.angles is None for record in plain.trace)
    assert all(record.angles for record in traced.trace)
    assert traced.trace[-1].angles.sin < 0.1


@pytest.mark.parametrize("method", ["auto", "power", "randomized-response"])
def test_a_graph_takes_a_reference(method):
    blocks = np.arange(200) % 2
    upper = np.triu(np.random.default_rng(0).random((200, 200)) < 0.5 * np.equal.outer(blocks, blocks), 1)
    fit = nt.private_svd(
        upper | upper.T,
        2,
        unit=nt.Edge(),
        epsilon=8,
        delta=1e-6,
        method=method,
        reference=[blocks, 1 - blocks],
        seed=0,
    )
    assert fit.trace[-1].angles.sin < 0.3


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        (EXACT[:, 1:], r"shape \(4, 100\)"),
        (EXACT[0], r"shape \(1, 100\)"),
        (3, r"shape \(1, 100\)"),
        (EXACT[[0, 0]], "linearly independent"),
        (sparse.csr_array(EXACT), "dense array"),
    ],
)
def test_a_bad_reference_is_refused(reference, message):
    with pytest.raises((ValueError, TypeError), match=f"reference must.*{message}"):
        nt.private_svd(X, K, epsilon=1, reference=reference, **PRIVATE)
