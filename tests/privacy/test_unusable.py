"""Plainly unusable input stops before the charge, and no such stop hangs on one person's value."""

import numpy as np
import pandas as pd
import pytest

import npm_toolkit as nt

BUDGET = {"epsilon": 1, "delta": 1e-6}


def recommend(usable, **options):
    items = np.where(np.arange(500) < usable, "rare", "other")
    return nt.private_recommender((np.arange(500), items), items=["rare", "unsold"], **BUDGET, **options)


def levels(usable, **options):
    table = pd.DataFrame({"kind": np.where(np.arange(500) < usable, "a", "other")})
    return nt.PrivatePCA(1, categories={"kind": ["a", "b"]}, **BUDGET, **options).fit(table)


def missing(usable, **options):
    table = pd.DataFrame({"x": np.where(np.arange(500) < usable, 1.0, np.nan)})
    return nt.PrivatePCA(1, missing="mean", **BUDGET, **options).fit(table)


def complete(usable, **options):
    """Half of the people have each column, and only the usable ones have both."""
    first = np.arange(500) < 250
    kind = np.where(~first | (np.arange(500) < usable), "a", "other")
    table = pd.DataFrame({"x": np.where(first, 1.0, np.nan), "kind": kind})
    options |= {"missing": "drop", "categories": {"kind": ["a", "b"]}}
    return nt.PrivateCovariance(**BUDGET, **options).fit(table)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("call", [recommend, levels, missing, complete])
def test_one_usable_person_does_not_turn_a_stop_into_a_run(call):
    ledger = nt.Ledger(9, 1e-6)
    for usable in (0, 1):
        with pytest.raises(ValueError, match="Over 99% of"):
            call(usable, ledger=ledger)
    assert ledger.spent == 0
    call(0, allow_unusable=True, ledger=ledger)
    call(10, ledger=ledger)
    assert ledger.spent > 1


def test_one_user_with_many_items_of_the_catalogue_counts_once():
    catalogue = [f"i{number}" for number in range(100)]
    events = [*range(500), *[500] * 100], ["other"] * 500 + catalogue
    with pytest.raises(ValueError, match="Over 99% of the users"):
        nt.private_recommender(events, items=catalogue, **BUDGET)


@pytest.mark.parametrize("item", ["rare", "other"])
def test_among_few_users_nobody_decides_whether_the_run_stops(item):
    events = range(50), [item] + ["other"] * 49
    assert nt.private_recommender(events, items=["rare"], **BUDGET).receipt.epsilon == 1


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_one_person_with_many_usable_rows_does_not_turn_a_stop_into_a_run():
    people = np.minimum(np.arange(560), 500)
    table = pd.DataFrame({"who": people, "x": np.where(people == 500, 1.0, np.nan)})
    with pytest.raises(ValueError, match="Over 99% of"):
        nt.PrivateCovariance(missing="mean", **BUDGET).fit(table, groups="who")
    table = table.assign(
        x=np.where(people < 250, np.nan, 1), y=np.where((people < 250) | (people == 500), 1, np.nan)
    )
    with pytest.raises(ValueError, match="leaves almost none"):
        nt.PrivateCovariance(missing="drop", **BUDGET).fit(table, groups="who")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("value", [np.nan, 1.0])
@pytest.mark.parametrize("rule", ["mean", "drop"])
def test_a_few_people_run_with_or_without_one_holder_of_a_value(value, rule):
    table = pd.DataFrame({"x": [value] + [np.nan] * 50})
    assert nt.PrivateCovariance(missing=rule, **BUDGET).fit(table).receipt_.epsilon == 1
