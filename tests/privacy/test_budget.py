import json
import math

import pytest
import torch

import npm_toolkit as nt
from npm_toolkit.notices import SeededRunWarning
from npm_toolkit.privacy.accounting import gaussian_epsilon
from npm_toolkit.privacy.budget import Budget
from npm_toolkit.privacy.receipt import Receipt
from npm_toolkit.privacy.sensitive import Sensitive
from npm_toolkit.privacy.units import User

QUERY = Sensitive(torch.zeros(50_000, dtype=torch.float64), l2=2, l1=5)


@pytest.mark.parametrize("delta", [1e-6, 0])
def test_shares_add_up_to_the_claim_and_no_further(delta):
    budget = Budget(nt.Row(1), 1.5, delta, seed=0)
    for share in (0.2, 0.5, 0.3):
        value, scale = budget.release(QUERY, share, "sum")
        assert value.std() == pytest.approx(scale, rel=0.02)
    costs = [release.sensitivity / release.scale for release in budget.receipt().releases]
    spent = gaussian_epsilon(math.hypot(*costs), delta) if delta else sum(costs)
    assert 1.5 - 1e-6 < spent <= 1.5
    with pytest.raises(RuntimeError, match="is left"):
        budget.release(QUERY, 1e-9, "sum")


def test_a_float32_sum_is_refused():
    with pytest.raises(RuntimeError, match="float64"):
        Budget(nt.Row(1), 1, 1e-6).release(Sensitive(torch.zeros(1), l2=1), 1, "sum")


def test_a_sensitive_value_does_not_print():
    assert "1234" not in repr(Sensitive(torch.tensor(1234.0), l2=1))


def test_selection_keeps_popular_keys_sorted_and_runs_once():
    budget = Budget(User(), 1, 1e-6, seed=0, selection_delta=5e-7)
    counts = Sensitive(torch.tensor([500.0, 1.0, 900.0], dtype=torch.float64), l2=1)
    keys, noisy = budget.select(counts, ["z", "rare", "a"], 10, 0.5, "items")
    assert keys == ["a", "z"]
    assert noisy.value.tolist() == pytest.approx([900, 500], abs=5 * noisy.scale)
    with pytest.raises(RuntimeError, match="no δ left"):
        budget.select(counts, ["z", "rare", "a"], 10, 0.5, "items")


def test_a_seeded_run_says_that_it_is_not_private():
    with pytest.warns(SeededRunWarning):
        receipt = Budget(nt.Row(1), 1, 1e-6, seed=0).receipt()
    assert receipt.seeded
    assert str(receipt).startswith("NOT PRIVATE")


def test_a_receipt_reads_plainly_and_survives_json():
    budget = Budget(nt.Entry(0.5), 1, 1e-6)
    budget.release(QUERY, 0.25, "step")
    budget.release(QUERY, 0.75, "step")
    receipt = budget.receipt("A note.")
    for words in ("ε = 1, δ = 1e-06", "not a person", "step ×2 100%", "A note."):
        assert words in str(receipt)
    assert Receipt.from_dict(json.loads(json.dumps(receipt.to_dict()))) == receipt


@pytest.mark.parametrize(
    ("epsilon", "delta", "name"),
    [
        (0, 0, "epsilon"),
        (-1, 0, "epsilon"),
        (math.inf, 0, "epsilon"),
        (1, 1, "delta"),
        (1, math.nan, "delta"),
    ],
)
def test_a_bad_budget_is_named(epsilon, delta, name):
    with pytest.raises(ValueError, match=name):
        Budget(nt.Row(1), epsilon, delta)


@pytest.mark.parametrize("unit", [nt.Row, nt.Entry, nt.Spectral])
@pytest.mark.parametrize("bound", [0, -1, math.nan, math.inf, None])
def test_a_bad_bound_is_named(unit, bound):
    with pytest.raises((TypeError, ValueError), match="max_"):
        unit(bound)
