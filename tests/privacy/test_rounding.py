import math
from fractions import Fraction

import numpy as np
import pytest

import npm_toolkit as nt
from npm_toolkit.data.executor import CHAIN, add_up
from npm_toolkit.data.matrix.passes import Extent
from npm_toolkit.privacy import rounding


class Depth:
    """A term that counts the most additions that any of its parts has passed through."""

    def __init__(self, depth=0):
        self.depth = depth

    def __add__(self, other):
        return Depth(max(self.depth, other.depth) + 1)


@pytest.mark.parametrize("count", [1, CHAIN, CHAIN + 1, CHAIN**2, 40_000])
def test_a_term_passes_through_few_additions(count):
    levels = math.floor(math.log(count, CHAIN)) + 1
    assert add_up(Depth() for _ in range(count)).depth <= levels * CHAIN


@pytest.mark.parametrize("n_users", [0, 1, 10**6, 10**9, 2**31])
def test_blocks_are_short_enough_for_the_margin(n_users):
    additions = min(rounding.block_height(n_users, "users"), n_users) + 16 * CHAIN
    assert 2 * additions * n_users * Fraction(1, 2**53) < (rounding.MARGIN - 1) / 2


def test_too_many_users_are_refused():
    with pytest.raises(ValueError, match="random sample"):
        rounding.block_height(2**31 + 1, "users")


@pytest.mark.parametrize("unit", [nt.Entry(1), nt.Spectral(1)])
def test_entries_that_would_round_a_change_away_are_refused_and_cost_nothing(unit):
    ledger = nt.Ledger(1, 1e-6)
    with pytest.raises(ValueError, match="too large beside max_change"):
        nt.private_svd(np.full((5, 4), 1e15), 1, unit=unit, epsilon=1, delta=1e-6, ledger=ledger)
    assert ledger.spent == 0


def test_large_entries_get_shorter_blocks_before_they_are_refused():
    def height(entry):
        extent = Extent(2600, 100, 2_000_000, 20_000, sparse=False)
        return rounding.unclipped_height(extent, 2e6**0.5 * entry, (20_000, 100), 1, pure=False)

    assert (height(1), height(50_000)) == (2600, CHAIN)


def test_too_many_rows_are_refused_and_cost_nothing(monkeypatch):
    monkeypatch.setattr("npm_toolkit.privacy.rows._MOST_ROWS", 99)
    ledger = nt.Ledger(1, 1e-6)
    pca = nt.PrivatePCA(1, bounds=(0, 1), epsilon=1, delta=1e-6, ledger=ledger)
    with pytest.raises(ValueError, match="100 rows, and the limit is 99"):
        pca.fit(np.ones((100, 3)))
    assert ledger.spent == 0
