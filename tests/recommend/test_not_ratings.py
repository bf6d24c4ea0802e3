import warnings
from functools import partial

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import npm_toolkit as nt
from npm_toolkit.notices import NotRatingsWarning
from npm_toolkit.recommend.not_ratings import check_ratings

USERS, ITEMS, STARS = nt.datasets.ratings(100, 40, 1500, seed=0)
RNG = np.random.default_rng(0)
TIMES = RNG.integers(1_400_000_000, 1_500_000_000, len(USERS))
COUNTS = np.ceil(RNG.lognormal(2, 1.5, len(USERS)))
PRIVATE = partial(nt.private_complete, rating_range=(1, 5), epsilon=4, delta=1e-6, items=range(40), rank=0)
FITS = pytest.mark.parametrize("fit", [partial(nt.complete, rank=0), PRIVATE])


def frame(**values):
    return pd.DataFrame({"user": USERS, "item": ITEMS, **values})


@FITS
@pytest.mark.parametrize(
    ("ratings", "columns"),
    [
        (frame(timestamp=TIMES), None),
        (frame(timestamp=STARS), (0, 1, 2)),
        (frame(x=pd.to_datetime(TIMES, unit="s", utc=True)), None),
        ((USERS, ITEMS, TIMES), None),
        ((USERS, ITEMS, 1000 * TIMES), None),
    ],
)
def test_times_stop_the_fit(fit, ratings, columns):
    with pytest.raises(ValueError, match=r"times.*--implicit"):
        fit(ratings, columns=columns)


@FITS
@pytest.mark.parametrize("values", [np.ones(len(USERS)), COUNTS])
def test_clicks_and_counts_warn(fit, values):
    with pytest.warns(NotRatingsWarning, match="recommender"):
        fit((USERS, ITEMS, values))


def test_a_dask_frame_is_judged_by_its_first_partition():
    parts = dd.from_pandas(frame(rating=np.where(np.arange(len(USERS)) < 1000, 1, STARS)), npartitions=3)
    with pytest.warns(NotRatingsWarning):
        check_ratings(parts, None)


@pytest.mark.parametrize(
    "values",
    [
        STARS,
        STARS + 1e9,
        RNG.uniform(-10, 10, len(USERS)),
        RNG.integers(101, size=len(USERS)) * (RNG.random(len(USERS)) < 0.3),
        STARS * np.where(ITEMS == 5, 10_000, 1),
    ],
)
def test_ratings_and_tables_raise_no_alarm(values):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        check_ratings(frame(rating=values, timestamp=TIMES), None)
    assert not caught


@pytest.mark.parametrize("rare", [3, 1e30])
def test_one_rare_value_does_not_decide_whether_times_are_refused(rare):
    ratings = np.arange(301), np.zeros(301, int), np.r_[rare, 1.7e9 + 1000 * np.arange(300)]
    with pytest.raises(ValueError, match="Unix times"):
        nt.private_complete(ratings, rating_range=(1, 5), epsilon=1, delta=1e-6, items=[0])
