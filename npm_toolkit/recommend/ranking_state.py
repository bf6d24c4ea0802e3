"""The two halves of a ranking model: what a fit learns about the items, and what each user has chosen."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse

from npm_toolkit.data.ratings.ids import Ids
from npm_toolkit.linalg.trace import Trace
from npm_toolkit.reading.event_log import EventLog
from npm_toolkit.recommend.popularity import ItemCounts
from npm_toolkit.storage.public_receipt import Receipt


@dataclass(frozen=True, eq=False)
class RankingFit:
    """Item j scores biasⱼ + u·factorsⱼ, where u = Σ cᵢwᵢ²·factorsᵢ / √(Σ cᵢ²wᵢ²) over the user's items.

    cᵢ is the user's `damped` count if the fit `uses_counts`, and otherwise 1. A private fit keeps the
    `counts` that it released, and in `sources` a hash of each release inside it.
    """

    method: str
    item_ids: Ids
    factors: np.ndarray
    weights: np.ndarray
    biases: np.ndarray
    trace: Trace
    receipt: Receipt | None = None
    counts: ItemCounts | None = None
    sources: tuple[str, ...] = ()
    uses_counts: bool = False

    @classmethod
    def of_popularity(cls, item_ids: Ids, counts: ItemCounts, sources: tuple[str, ...]) -> "RankingFit":
        """Return a private fit without factors, which lists items by their released counts."""
        biases = (counts.shrunk / counts.shrunk.max(initial=1)).astype(np.float32)
        factors = np.zeros((len(biases), 0), np.float32)
        return cls("popularity", item_ids, factors, np.zeros_like(biases), biases, (), None, counts, sources)

    def no_users(self) -> "Histories":
        vectors = np.zeros((1, self.factors.shape[1]), self.factors.dtype)
        rated = scipy.sparse.csr_array((1, len(self.item_ids)), dtype=bool)
        return Histories.uncounted(Ids.from_text([], integer=True), vectors, rated)


@dataclass(frozen=True, eq=False)
class Histories:
    """Users, their vectors and their items. Each array ends with an unknown user's empty row.

    `counts` have decayed with age. Their columns are the model's items and then `other_items`, which only
    these users' own events name. Those are sorted, so one user's do not depend on another's for their order.
    """

    ids: Ids
    vectors: np.ndarray
    rated: scipy.sparse.csr_array
    counts: scipy.sparse.csr_array
    other_items: Ids

    @classmethod
    def uncounted(cls, ids: Ids, vectors: np.ndarray, rated: scipy.sparse.csr_array) -> "Histories":
        """Return users who chose each of their items once."""
        return cls(ids, vectors, rated, rated.astype(float), Ids.from_text([]))

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A pickle from before version 0.3 has no counts.
        vars(self).update(state if "counts" in state else vars(self.uncounted(**state)))


def joined_counts(
    known: Histories, kept: np.ndarray, log: EventLog, item_ids: Ids
) -> tuple[scipy.sparse.csr_array, Ids]:
    """Return the `counts` and `other_items` of the log's users, followed by the `kept` rows of `known`."""
    new = log.pairs
    outside = new.item_ids.take(np.flatnonzero(item_ids.find(new.item_ids) < 0))
    others = Ids(known.other_items.text.union(outside.text).sort_values())
    every = Ids(item_ids.text.append(others.text))
    columns = every.find(new.item_ids)[new.items]
    first = scipy.sparse.csr_array((log.decayed, (new.users, columns)), shape=(len(new.user_ids), len(every)))
    old = known.counts[kept]
    moved = np.append(np.arange(len(item_ids)), len(item_ids) + others.find(known.other_items))
    rest = scipy.sparse.csr_array((old.data, moved[old.indices], old.indptr), shape=(len(kept), len(every)))
    return scipy.sparse.vstack([first, rest], format="csr"), others
