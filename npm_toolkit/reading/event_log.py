"""Read events without privacy, and keep how often and how lately each user chose each item."""

from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from npm_toolkit.data.frames import as_frame
from npm_toolkit.data.ratings.triples import Ratings, checked_triples
from npm_toolkit.reading.rating_input import event_format
from npm_toolkit.reading.roles import event_roles, names_count
from npm_toolkit.reading.times import DAY, to_seconds
from npm_toolkit.types import Columns

# In days. A season's purchases outweigh those of the one before.
HALF_LIFE = 90.0


@dataclass(frozen=True, eq=False)
class EventLog:
    """Distinct (user, item) pairs with their counts as values, and each count after its decay with age."""

    pairs: Ratings
    decayed: np.ndarray


def read_log(
    events: Any,
    columns: Columns = None,
    min_rating: float | None = None,
    time: Any = None,
    time_format: str | None = None,
    now: Any = None,
    half_life: float | None = None,
) -> EventLog:
    """Read events in any accepted form. The arguments are those of `RankingModel.fold_in`."""
    events = as_frame(events)
    if time is None:
        if any(each is not None for each in (time_format, now, half_life)):
            raise ValueError("time_format, now and half_life need the events' times. Pass time= too.")
    else:
        events, time = _split_times(events, time, columns)
    if isinstance(events, pd.DataFrame) and columns is None:
        events = _with_counts(events)
    form = event_format(events, columns, min_rating)
    rows = replace(form, events=False).triples(events)
    user_ids, users, item_ids, items, values = checked_triples(
        *(rows if len(rows) == 3 else form.triples(rows))
    )
    kept = form.are_events(values)
    counts = values[kept] if min_rating is None else np.ones(kept.sum())
    present_users, users = np.unique(users[kept], return_inverse=True)
    present_items, items = np.unique(items[kept], return_inverse=True)
    decayed = counts
    if time is not None:
        seconds = to_seconds(time, time_format)
        if len(seconds) != len(kept):
            raise ValueError(
                f"There are {len(kept)} rows and {len(seconds)} times. Give one time for each row."
            )
        decayed = counts * _decay(users, seconds[kept], now, time_format, half_life)
    cells, pair = np.unique(users * len(present_items) + items, return_inverse=True)
    users, items = np.array(np.divmod(cells, len(present_items)), dtype=np.int32)
    ids = user_ids.take(present_users), item_ids.take(present_items)
    return EventLog(Ratings(*ids, users, items, np.bincount(pair, counts)), np.bincount(pair, decayed))


def _split_times(events: Any, time: Any, columns: Columns) -> tuple[Any, Any]:
    """Return the events and their times. A column of times is kept out of the search for the other roles."""
    if not isinstance(events, tuple | pd.DataFrame):
        raise TypeError(f"time= is for a tuple or a data frame of events, not a {type(events).__name__}.")
    if pd.api.types.is_list_like(time):
        return events, time
    if isinstance(events, tuple) or list(events.columns).count(time) != 1:
        raise ValueError(f"events has no single column {time!r}. Give time= a label, or a time for each row.")
    return events.drop(columns=[time]) if columns is None else events, events[time]


def _with_counts(frame: pd.DataFrame) -> pd.DataFrame:
    """Return the user and the item, and the column of counts however many others stand beside it."""
    pair = list(event_roles(frame.columns).positions[:2])
    counts = [at for at, name in enumerate(frame.columns) if at not in pair and names_count(str(name))]
    return frame.iloc[:, pair + counts] if len(counts) == 1 else frame


def _decay(
    users: np.ndarray, seconds: np.ndarray, now: Any, form: str | None, half_life: float | None
) -> np.ndarray:
    """Return the part of each event that its age leaves. No other user's times have a say."""
    half_life = HALF_LIFE if half_life is None else half_life
    if not (isinstance(half_life, Real) and half_life > 0):
        raise ValueError(f"half_life must be a number of days above 0, not {half_life!r}.")
    if now is None:
        present = pd.Series(seconds).groupby(users).transform("max").to_numpy()
    else:
        present = to_seconds([now], form, "now")
    return np.exp2(-(present - seconds).clip(min=0) / (DAY * half_life))
