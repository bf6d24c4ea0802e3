import copy
import multiprocessing
import os
import pickle

import dp_accounting
import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

import npm_toolkit as nt

X = np.random.default_rng(0).random((200, 3))
ROW = nt.Row(2)


class Untouchable:
    def __getattribute__(self, name):
        raise AssertionError("The data was touched.")


def call(ledger, epsilon=1, delta=1e-6, unit=ROW, data=X, **options):
    return nt.private_svd(data, 1, unit=unit, epsilon=epsilon, delta=delta, ledger=ledger, **options)


def test_gaussian_calls_compose_exactly_and_the_refusal_comes_before_the_data():
    ledger = nt.Ledger(2, 1e-6)
    for _ in range(3):
        call(ledger)
    sigma = dp_accounting.get_sigma_gaussian(1, 1e-6) / np.sqrt(3)
    assert ledger.spent == pytest.approx(dp_accounting.get_epsilon_gaussian(sigma, 1e-6), rel=1e-6)
    with pytest.raises(ValueError, match="cap"):
        call(ledger, data=Untouchable())


def test_pure_calls_add_up_to_the_last_bit():
    ledger = nt.Ledger(0.3, 0)
    for _ in range(3):
        call(ledger, 0.1, 0)
    with pytest.raises(ValueError, match="cap"):
        call(ledger, 1e-4, 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"unit": nt.Entry(1)}, "one unit"),
        ({"delta": 0}, "not both"),
        ({"seed": 0}, "seeded"),
        ({"data": X * np.nan}, "NaN"),
        ({"device": "cuda:99"}, "not there"),
        ({"method": "exponential"}, "delta=0"),
    ],
)
def test_a_refused_call_costs_nothing(options, message):
    ledger = nt.Ledger(10, 1e-6)
    call(ledger, unit=nt.Row(5))
    with pytest.raises(ValueError, match=message):
        call(ledger, **options)
    assert ledger.spent == pytest.approx(1)


def test_selecting_items_needs_delta_set_aside():
    ratings = nt.datasets.ratings(300, 10, 1000, seed=0)
    options = {"rating_range": (1, 5), "epsilon": 1, "delta": 1e-6, "rank": 0}
    ledger = nt.Ledger(10, 1e-5, selection_delta=5e-7)
    nt.private_complete(ratings, ledger=ledger, **options)
    with pytest.raises(ValueError, match="selection_delta"):
        nt.private_complete(ratings, ledger=ledger, **options)


def test_copies_share_the_count_and_pickling_fails():
    ledger = nt.Ledger(1, 1e-6)
    assert copy.copy(ledger) is ledger is copy.deepcopy(ledger)
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(ledger)


def test_a_grid_search_cannot_reset_it():
    pca = nt.PrivatePCA(1, epsilon=1, delta=1e-6, bounds=(0, 1), ledger=nt.Ledger(2, 1e-6))
    search = GridSearchCV(make_pipeline(pca, Ridge()), {"ridge__alpha": [1, 2]}, cv=2, error_score="raise")
    with pytest.raises(ValueError, match="cap"):
        search.fit(X, X[:, 0])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_process_is_refused():
    ledger = nt.Ledger(2, 1e-6)

    def child():
        with pytest.raises(RuntimeError, match="another process"):
            call(ledger, data=Untouchable())

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(30)
    assert process.exitcode == 0
