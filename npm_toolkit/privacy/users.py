"""The handle for `User`, with the queries that ask only who has which item.

Every query is a clipped sum from `user_sums`, of a term that reads one user and public values alone.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from npm_toolkit.data.checks import check_count
from npm_toolkit.data.executor import Executor
from npm_toolkit.data.limits import LEAST_USABLE
from npm_toolkit.data.ratings import user_blocks
from npm_toolkit.data.ratings.ids import Ids
from npm_toolkit.data.ratings.observed import Observed
from npm_toolkit.data.ratings.triples import RatingFormat, Ratings
from npm_toolkit.privacy import rounding, user_sums
from npm_toolkit.privacy.handle import Handle, PrivacyParameters
from npm_toolkit.privacy.receipt import Noisy
from npm_toolkit.privacy.units import User

# Without a catalogue, selecting items takes this part of δ.
SELECTION_DELTA_PART = 0.5
# The selection threshold is computed for every number of items up to a user's cap.
LARGEST_CAP = 10**7


class ProtectedUsers(Handle[User]):
    """Users, each with at most `max_items` items. Without a `catalogue`, the items are private too."""

    def __init__(
        self,
        ratings: Any,
        form: RatingFormat,
        catalogue: Ids | None,
        max_items: int,
        parameters: PrivacyParameters,
        device: torch.device,
        rank: int = 0,
        allow_unusable: bool = False,
    ) -> None:
        self._max_items = check_count("max_items_per_user", max_items, 1, LARGEST_CAP)
        if parameters.pure:
            raise ValueError("Protecting users takes Gaussian noise, so delta must be above 0, such as 1e-6.")
        selection_delta = SELECTION_DELTA_PART * parameters.delta if catalogue is None else 0.0
        super().__init__(User(), parameters, selection_delta)
        self._whole.declare(column=form.user_column)
        self.note(f"At most {self._max_items:,} items were used for a user.")
        blocks = user_blocks.by_user(ratings, form, device)
        user_blocks.check_memory(blocks, rank)
        self.device = blocks.device
        self._catalogue = catalogue
        self._listed = user_blocks.item_ids(blocks) if catalogue is None else catalogue
        self._blocks = blocks.map(partial(_lay_out, self._listed, self._max_items, self.device))
        heights = self._blocks.collect(lambda block: block.n_rows)
        n_usable = self._blocks.sum(lambda block: int(block.counts.count_nonzero()))
        # Among few users, one holder of an item would decide whether the run stops.
        if max(n_usable, 1) < LEAST_USABLE * sum(heights) and not allow_unusable:
            raise ValueError(
                f"Over {1 - LEAST_USABLE:.0%} of the users have no item that is in the catalogue. Check that "
                "both spell ids alike. To spend the budget all the same, pass allow_unusable=True "
                "(--allow-unusable)."
            )
        if max(heights) > (most := rounding.block_height(sum(heights), "users")):
            raise ValueError(
                f"A partition holds {max(heights):,} users, and among {sum(heights):,} rounding is proved "
                f"harmless for {most:,} in each. Pass a Dask data frame in more partitions."
            )

    @property
    def catalogue(self) -> Ids:
        """The items, in the order of every release. They were given, or have been selected."""
        if self._catalogue is None:
            raise RuntimeError("The items are private until they are selected.")
        return self._catalogue

    def count(self, share: float) -> Noisy:
        """The number of users."""
        query = user_sums.user_vectors(
            self._blocks, lambda block: block.values.new_ones(block.n_rows, 1), 1.0
        )
        return self._budget.release(query, share, "user count")

    def select_items(self, share: float) -> tuple[Self, Noisy]:
        """Partition selection: return a view with the items whose noisy counts are high, and those counts."""
        query = user_sums.item_sums(self._blocks, even_weights)
        seen = self._listed.text.tolist()
        names, counts = self._whole.select(query, seen, self._max_items, share, "item selection")
        return self._only(Ids.from_text(names)), counts

    def restricted(self, positions: Tensor) -> Self:
        """Return a view with just the items at these public positions of the catalogue, in its order."""
        return self._only(self.catalogue.take(positions.unique().cpu().numpy()))

    def _only(self, selected: Ids) -> Self:
        positions = torch.as_tensor(selected.find(self._listed), dtype=torch.int32, device=self.device)

        def renumbered(block: Observed) -> Observed:
            columns = block.of_columns(positions)
            return replace(block, columns=columns, n_columns=len(selected)).take(columns >= 0)

        return self._view(_blocks=self._blocks.map(renumbered), _catalogue=selected, _listed=selected)

    def item_counts(self, share: float) -> Noisy:
        """For each item, Σ 1/√t over its users, where t is how many items the user has."""
        query = user_sums.item_sums(self._by_item, even_weights)
        return self._budget.release(query, share, "item counts")

    def weight_gram(self, item_weights: Tensor, share: float) -> Noisy:
        """Σ xxᵀ, where x holds the public weights of a user's items, scaled to length 1."""
        query = user_sums.item_gram(self._by_item, self._weights(item_weights))
        return self._budget.release(query, share, "item-item weights")

    def weight_step(self, item_weights: Tensor, basis: Tensor, share: float) -> Noisy:
        """Σ x zᵀ for the x of `weight_gram`, where z is Qᵀx scaled to length 1: a power step."""
        self._per_item(basis, None)
        query = user_sums.item_power_step(self._by_item, self._weights(item_weights), basis)
        return self._budget.release(query, share, "item factors")

    def _weights(self, item_weights: Tensor) -> Callable[[Observed], Tensor]:
        return partial(Observed.unit_weights, column_weights=self._per_item(item_weights))

    def _per_item(self, values: Tensor, *width: int | None) -> Tensor:
        """Check a public argument that has a number, or a row of this `width`, for each item."""
        return self._public(values, len(self.catalogue), *width)

    @property
    def _by_item(self) -> Executor:
        """The blocks, for a query that indexes items. It raises until the catalogue is public."""
        _ = self.catalogue
        return self._blocks


def even_weights(block: Observed) -> Tensor:
    """Return 1/√t for each of a user's t items."""
    return block.of_rows(block.counts.double().rsqrt())


def _lay_out(catalogue: Ids, max_items: int, device: torch.device, ratings: Ratings) -> Observed:
    ratings = capped(ratings.within(catalogue), max_items)
    return Observed.by_user(ratings, ratings.values, device)


def capped(ratings: Ratings, max_items: int) -> Ratings:
    """Keep at most `max_items` ratings of each user: those whose (user, item) texts have the lowest hash.

    The choice depends only on that user's id and items. Partition selection needs this cap.
    """
    counts = np.bincount(ratings.users)
    over = np.flatnonzero(counts[ratings.users] > max_items)
    if not len(over):
        return ratings
    users = ratings.users[over]
    items = ratings.items[over]
    hashes = pd.util.hash_array(3 * _hashes(ratings.user_ids)[users] + _hashes(ratings.item_ids)[items])
    place = np.arange(len(over)) - np.searchsorted(users, users)
    kept = np.ones(len(ratings), dtype=bool)
    kept[over[np.lexsort((hashes, users))][place >= max_items]] = False
    return ratings.take(kept)


def _hashes(ids: Ids) -> np.ndarray:
    return pd.util.hash_array(ids.text.to_numpy(dtype=object), categorize=False)
