"""The cap on a user's items. Selecting items privately relies on it."""

import numpy as np
import pandas as pd

from npm_toolkit.data.ratings.ids import Ids
from npm_toolkit.data.ratings.triples import Ratings


def capped(ratings: Ratings, max_items: int) -> Ratings:
    """Keep at most `max_items` ratings of each user: those whose (user, item) texts have the lowest hash.

    The choice depends on that user's id and items alone, and favours no item.
    """
    counts = np.bincount(ratings.users)
    over = np.flatnonzero(counts[ratings.users] > max_items)
    if not len(over):
        return ratings
    users, items = ratings.users[over], ratings.items[over]
    hashes = pd.util.hash_array(3 * _hashes(ratings.user_ids)[users] + _hashes(ratings.item_ids)[items])
    place = np.arange(len(over)) - np.searchsorted(users, users)
    kept = np.ones(len(ratings), dtype=bool)
    kept[over[np.lexsort((hashes, users))][place >= max_items]] = False
    return ratings.take(kept)


def _hashes(ids: Ids) -> np.ndarray:
    return pd.util.hash_array(ids.text.to_numpy(dtype=object), categorize=False)
