"""Notice times, clicks and counts given as ratings. This reads raw data: what it says is for the curator."""

import contextlib
import math
import warnings
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from npm_toolkit.data.executor import is_dask
from npm_toolkit.data.frames import as_frame
from npm_toolkit.data.limits import LEAST_USABLE
from npm_toolkit.notices import NotRatingsWarning
from npm_toolkit.reading.roles import rating_roles, says_time
from npm_toolkit.reading.times import UNIX_SECONDS
from npm_toolkit.types import Columns

ADVICE = "For clicks, plays or purchases, use recommender or private_recommender (complete --implicit)."
# Fewer values, or items, than this can look like anything by chance.
MIN_VALUES = 20
EARLIEST, LATEST = UNIX_SECONDS
# A log spans more than a minute. Ratings that merely have a large offset do not.
MIN_SECONDS = 60
# Values have a long tail if their 99th percentile is this many times their median, and twice their 90th.
TAIL_RATIO = 10


def check_ratings(ratings: Any, columns: Columns, *, warn: bool = True, highest: float = -math.inf) -> None:
    """Refuse times, and `warn` of clicks and counts. Values up to `highest` are declared to be ratings.

    Malformed input passes, for the reader of ratings to name its fault.
    """
    items, values = _items_and_values(ratings, columns)
    if getattr(getattr(values, "dtype", None), "kind", "") == "M":
        raise ValueError(f"The values are dates or times, not ratings. {ADVICE}")
    try:
        values = np.asarray(values.cpu() if hasattr(values, "cpu") else values, dtype=np.float64)
    except (TypeError, ValueError, RuntimeError):
        return
    if values.ndim != 1 or len(values) < MIN_VALUES or not np.isfinite(values).all():
        return
    if values.max() >= EARLIEST and _are_unix_times(values, highest):
        raise ValueError(
            f"The values look like Unix times, not ratings. {ADVICE} If they are measurements, rescale them."
        )
    if warn and values.min() == values.max():
        message = "The values are all the same, so a rating model ranks items no better than chance."
    elif warn and _are_counts(items, values):
        message = "The values look like counts with a long tail, which a rating model fits badly."
    else:
        return
    warnings.warn(f"{message} {ADVICE}", NotRatingsWarning, stacklevel=3)


def _items_and_values(ratings: Any, columns: Columns) -> tuple[Any, Any]:
    """Return no values for a dense matrix, which is a table of measurements."""
    ratings = as_frame(ratings)
    if isinstance(ratings, pd.DataFrame) or (is_dask(ratings) and hasattr(ratings, "columns")):
        _, item, value = _positions(ratings, columns)
        pair = ratings.iloc[:, [item, value]]
        # A Dask data frame's first partition stands for all of it.
        pair = pair.partitions[0].compute() if is_dask(pair) else pair
        return pair.iloc[:, 0], pair.iloc[:, 1]
    if isinstance(ratings, tuple) and len(ratings) == 3:
        return ratings[1:]
    if scipy.sparse.issparse(ratings):
        cells = ratings.tocoo()
        return cells.col, cells.data.real
    return (), ()


def _positions(frame: Any, columns: Columns) -> tuple[int, ...]:
    """Return the positions of the user, item and rating, unless the rating's name is that of a time."""
    names = [str(name) for name in frame.columns]
    try:
        positions = rating_roles(frame.columns, columns).positions
    except ValueError as error:
        if columns is None and (len(names) == 2 or any(map(says_time, names))):
            raise ValueError(f"{error} A column of times is not a rating. {ADVICE}") from None
        raise
    if says_time(name := names[positions[2]]):
        raise ValueError(
            f'Column "{name}" holds times, not ratings. {ADVICE} If it holds ratings, rename it.'
        )
    return positions


def _are_unix_times(values: np.ndarray, highest: float) -> bool:
    # The extremes are left out, or a private call that runs would show that somebody holds a rare value.
    low, high = np.quantile(values, [LEAST_USABLE, 1 - LEAST_USABLE], method="nearest")
    if low < EARLIEST or low <= highest:
        return False
    # Logs count in seconds, or in milli-, micro- or nanoseconds.
    ticks = 1000.0 ** min(int(math.log(low / EARLIEST, 1000)), 3)
    return low + MIN_SECONDS * ticks < high <= LATEST * ticks and len(pd.unique(values)) >= MIN_VALUES


def _are_counts(items: Any, values: np.ndarray) -> bool:
    if values.min() < 0 or values.max() <= TAIL_RATIO or (values % 1).any() or not _has_long_tail(values):
        return False
    with contextlib.suppress(TypeError, ValueError):
        # Columns in unlike units make a long tail too, but not once each is divided by its own median.
        by_item = pd.Series(values).groupby(np.asarray(items))
        medians = by_item.transform("median").to_numpy()
        return by_item.ngroups >= MIN_VALUES and _has_long_tail(values / medians.clip(min=1))
    return False


def _has_long_tail(values: np.ndarray) -> bool:
    usual, tenth, hundredth = np.quantile(values, [0.5, 0.9, 0.99])
    return bool(hundredth > max(TAIL_RATIO * max(usual, 1), 2 * tenth))
