import ast
import copy
import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import npm_toolkit as nt
from npm_toolkit.data.scaling import Scaling
from npm_toolkit.notices import SeededRunWarning
from npm_toolkit.privacy.entries import ProtectedCells
from npm_toolkit.privacy.handle import PrivacyParameters
from npm_toolkit.privacy.rows import ProtectedRows
from npm_toolkit.storage.public_receipt import receipt_of

PACKAGE = Path(nt.__file__).parent
X = np.arange(12.0).reshape(4, 3)


def test_only_the_privacy_folder_makes_queries_budgets_and_claims():
    makers = {
        path.relative_to(PACKAGE).parts[0]
        for path in PACKAGE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("Sensitive", "Budget", "Claim")
    }
    assert makers - {"audit"} == {"privacy"}


def test_rows_show_no_count_and_their_unit_cannot_be_swapped():
    rows = ProtectedRows(X, nt.Row(1), PrivacyParameters(1, 1e-6))
    assert not hasattr(rows, "n_rows")
    with pytest.raises(AttributeError):
        rows.unit = nt.Row(1e-6)


def test_a_view_spends_its_parents_budget_at_its_own_sensitivity():
    rows = ProtectedRows(X, nt.Row(1), PrivacyParameters(1, 1e-6))
    rows.scaled(Scaling.about(torch.zeros(rows.n_columns).double()), 7).total(0.75)
    assert rows.remaining == 0.25
    assert rows.claim().releases[0].sensitivity == 7
    with pytest.raises(RuntimeError, match="is left"):
        rows.total(0.5)


def test_a_seeded_run_says_that_it_is_not_private():
    with pytest.warns(SeededRunWarning):
        receipt = receipt_of(ProtectedRows(X, nt.Row(1), PrivacyParameters(1, 1e-6, seed=0)))
    assert receipt.seeded
    assert str(receipt).startswith("NOT PRIVATE")


def test_a_receipt_reads_plainly_and_survives_json():
    cells = ProtectedCells(X, nt.Entry(0.5), PrivacyParameters(1, 1e-6))
    for share in (0.25, 0.75):
        cells.product(torch.eye(3, dtype=torch.float64), share, "step")
    receipt = receipt_of(cells, "A note.")
    for words in ("ε = 1, δ = 1e-06", "not a person", "step ×2 100%", "A note."):
        assert words in str(receipt)
    assert nt.Receipt.from_dict(json.loads(json.dumps(receipt.to_dict()))) == receipt


@pytest.mark.parametrize("bad", [torch.ones(1, 3, 2), torch.ones(4, 2), torch.full((3, 2), torch.nan)])
def test_an_argument_that_would_void_a_sensitivity_is_refused(bad):
    rows, cells = (
        ProtectedRows(X, nt.Row(1), PrivacyParameters(1, 1e-6)),
        ProtectedCells(X, nt.Entry(1), PrivacyParameters(1, 1e-6)),
    )
    for query in (rows.projected_squares, rows.projected_gram, partial(cells.product, name="")):
        with pytest.raises(RuntimeError, match="finite float64 values of shape"):
            query(bad.double(), 0.5)


@pytest.mark.parametrize("field", ["low", "high", "centre", "factors", "log_shifts"])
@pytest.mark.parametrize("bad", [torch.ones(2, 3), torch.tensor([1, torch.inf, torch.nan])])
def test_a_scaling_of_another_shape_or_with_nan_is_refused(field, bad):
    ones = torch.ones(3, dtype=torch.float64)
    scaling = replace(Scaling(-ones, ones, ones, ones), **{field: bad.double()})
    with pytest.raises(RuntimeError, match="finite float64 values of shape"):
        ProtectedRows(X, nt.Row(1), PrivacyParameters(1, 1e-6)).scaled(scaling, 1)


def test_a_handle_cannot_be_copied_to_spend_its_budget_twice():
    with pytest.raises(TypeError, match="spent again"):
        copy.deepcopy(ProtectedRows(X, nt.Row(1), PrivacyParameters(1, 1e-6)))


def test_a_view_that_spends_another_budget_gives_that_budgets_claim():
    with pytest.warns(SeededRunWarning):
        payer = ProtectedRows(X, nt.Row(1), PrivacyParameters(1, 1e-6, seed=0))
    view = ProtectedRows(X, nt.Row(1), PrivacyParameters(9, 1e-3)).spending(payer)
    view.count(0.75)
    view.note("A note.")
    assert view.claim() == payer.claim()
    with pytest.raises(RuntimeError, match="is left"):
        payer.count(0.5)
    with pytest.raises(RuntimeError, match="unused handle"):
        payer.spending(view)
    with pytest.raises(RuntimeError, match="same neighbours"):
        ProtectedCells(X, nt.Entry(1), PrivacyParameters(1, 1e-6)).spending(payer)
