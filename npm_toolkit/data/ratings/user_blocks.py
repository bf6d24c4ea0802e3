"""Ratings split into blocks of whole users, in memory or on a Dask cluster."""

import operator
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
import torch

from npm_toolkit.data.devices import require_memory
from npm_toolkit.data.executor import Executor, is_dask
from npm_toolkit.data.limits import CHUNK
from npm_toolkit.data.ratings.ids import TEXT, Ids
from npm_toolkit.data.ratings.triples import RatingFormat, Ratings, checked_triples

# A CPU block of this many ratings stays in cache.
BLOCK_RATINGS = 2**17
# A block should be large beside its result, which has a row for each item.
BLOCK_RATINGS_PER_ITEM = 16
# Larger blocks would be no faster, and would lower the limit on users in `privacy/rounding.py`.
BLOCK_USERS = 2**14


def by_user(ratings: Any, form: RatingFormat, device: torch.device) -> Executor:
    """Return blocks of `Ratings`, with all of a user's in one."""
    return _shuffled(ratings, form, device) if is_dask(ratings) else _split(form.read(ratings), device)


def check_memory(blocks: Executor, rank: int) -> None:
    """Refuse blocks that would not fit their device, with what a fit of this rank makes of them."""
    if blocks.distributed:
        return
    ratings, users = np.array([(len(block), len(block.user_ids)) for block in blocks.parts]).T
    kept = 48 * ratings.sum() + 48 * (rank + 1) * users.sum()
    working = (100 * ratings + 32 * (rank + 2) ** 2 * users).max()
    at_once = min(torch.get_num_threads(), len(ratings)) if blocks.device.type == "cpu" else 1
    what = f"A private fit of {ratings.sum():,} rows"
    require_memory(
        kept + at_once * working, what, "Lower the rank, or pass a Dask data frame.", blocks.device
    )


def item_ids(blocks: Executor) -> Ids:
    """Return every item id in the blocks."""
    lists = blocks.collect(operator.attrgetter("item_ids.text"))
    # Blocks in memory share one list.
    return Ids(lists[0].append(lists[1:]).unique().sort_values() if blocks.distributed else lists[0])


def _split(ratings: Ratings, device: torch.device) -> Executor:
    n_users = len(ratings.user_ids)
    size = BLOCK_RATINGS if device.type == "cpu" else CHUNK
    size = max(size, BLOCK_RATINGS_PER_ITEM * len(ratings.item_ids))
    edges = pairwise([0, *np.unique(ratings.users[size::size]), n_users])
    firsts = [first for start, stop in edges for first in range(start, stop, BLOCK_USERS)] or [0]
    return Executor([ratings.of_users(first, last) for first, last in pairwise([*firsts, n_users])], device)


def _shuffled(frame: Any, form: RatingFormat, device: torch.device) -> Executor:
    """Bring each user's rows of a Dask data frame into one partition, and make that a block."""
    meta = {"user": TEXT, "item": TEXT, "rating": np.float64}
    spelled = frame.map_partitions(partial(_with_text_ids, form), meta=meta)
    # The task-based shuffle recomputes just what a lost worker held.
    shuffled = spelled.shuffle("user", shuffle_method="tasks")
    return Executor(shuffled.to_delayed(), device, distributed=True).map(RatingFormat((0, 1, 2)).read)


def _with_text_ids(form: RatingFormat, partition: pd.DataFrame) -> pd.DataFrame:
    """Spell ids as text, so that 7 and "7" meet in the shuffle. Repeated pairs are merged after it."""
    user_ids, users, item_ids, items, values = checked_triples(*form.triples(partition))
    return pd.DataFrame({"user": user_ids.text[users], "item": item_ids.text[items], "rating": values})
