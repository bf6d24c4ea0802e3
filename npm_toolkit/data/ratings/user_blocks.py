"""Ratings split into blocks of whole users, in memory or on a Dask cluster."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from npm_toolkit.data.ratings.ids import TEXT, Ids
from npm_toolkit.data.ratings.triples import (
    Ratings,
    as_ratings,
    checked_triples,
    frame_triples,
    rating_columns,
)
from npm_toolkit.runtime.distributed import collect, sum_over
from npm_toolkit.runtime.threads import map_on_threads

# A CPU block is small enough to stay in cache, yet large beside its result, which has a row for each item.
BLOCK_RATINGS, BLOCK_RATINGS_PER_ITEM = 2**17, 16
# On a GPU, a block is large enough to fill it.
GPU_BLOCK_RATINGS = 2**24


@dataclass(frozen=True)
class UserBlocks:
    """At least one block. A function may run on any worker and more than once, so it draws no noise."""

    blocks: Sequence[Any]
    device: torch.device
    distributed: bool = False

    @classmethod
    def split(cls, ratings: Ratings, device: torch.device) -> "UserBlocks":
        size = BLOCK_RATINGS if device.type == "cpu" else GPU_BLOCK_RATINGS
        size = max(size, BLOCK_RATINGS_PER_ITEM * len(ratings.item_ids))
        firsts = [0, *np.unique(ratings.users[size::size]), len(ratings.user_ids)]
        return cls([ratings.of_users(first, last) for first, last in pairwise(firsts)], device)

    @classmethod
    def shuffle(cls, frame: Any, device: torch.device) -> "UserBlocks":
        """Bring each user's rows of a Dask data frame into one partition, and make that a block."""
        if not hasattr(frame, "map_partitions") or frame.ndim != 2:
            raise TypeError("A Dask collection of ratings must be a data frame of user, item and rating.")
        rating_columns(frame.columns)
        meta = {"user": TEXT, "item": TEXT, "rating": np.float64}
        # The task-based shuffle recomputes just what a lost worker held.
        shuffled = frame.map_partitions(_with_text_ids, meta=meta).shuffle("user", shuffle_method="tasks")
        return cls(shuffled.to_delayed(), device, distributed=True).map(as_ratings)

    def map(self, function: Callable[[Any], Any]) -> "UserBlocks":
        """Return the blocks that `function` makes of these, computed once and kept where they are."""
        if not self.distributed:
            return replace(self, blocks=list(map_on_threads(function, self.blocks, self.device)))
        import dask

        return replace(self, blocks=dask.persist(*map(dask.delayed(function, pure=False), self.blocks)))

    def sum(self, function: Callable[[Any], Tensor]) -> Tensor:
        if self.distributed:
            return sum_over(self.blocks, function)
        return reduce(operator.add, map_on_threads(function, self.blocks, self.device))

    def item_ids(self) -> Ids:
        """Return every item id in these blocks of `Ratings`. The list is not private."""
        of_block = operator.attrgetter("item_ids.text")
        lists = collect(self.blocks, of_block) if self.distributed else [of_block(self.blocks[0])]
        return Ids(lists[0].append(lists[1:]).unique().sort_values())


def _with_text_ids(partition: pd.DataFrame) -> pd.DataFrame:
    """Spell ids as text, so that 7 and "7" meet in the shuffle. Repeated pairs are merged after it."""
    user_ids, users, item_ids, items, values = checked_triples(*frame_triples(partition))
    return pd.DataFrame({"user": user_ids.text[users], "item": item_ids.text[items], "rating": values})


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
