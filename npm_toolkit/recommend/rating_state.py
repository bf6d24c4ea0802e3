"""The two halves of a model: what a fit learns about the items, and the users that are folded in.

Both are NumPy, so that a saved model loads and predicts without torch.
"""

from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
import scipy.sparse

from npm_toolkit.data.ratings.ids import Ids
from npm_toolkit.linalg.trace import Trace
from npm_toolkit.storage.public_receipt import Receipt
from npm_toolkit.tensors import to_numpy


@dataclass(frozen=True, eq=False)
class _Arrays:
    @classmethod
    def of(cls, tensors: Any) -> Self:
        """Take the fields of these names from what a fit computed."""
        return cls(*(to_numpy(getattr(tensors, field.name)) for field in fields(cls)))


@dataclass(frozen=True, eq=False)
class Beliefs(_Arrays):
    """A `Posterior` as a model keeps it: a row [bias, factors] for each user or item, and its covariance."""

    means: np.ndarray
    covariances: np.ndarray

    def __getitem__(self, rows: np.ndarray | slice) -> "Beliefs":
        return Beliefs(self.means[rows], self.covariances[rows])

    def followed_by(self, other: "Beliefs") -> "Beliefs":
        return Beliefs(np.vstack([self.means, other.means]), np.vstack([self.covariances, other.covariances]))

    @property
    def biases(self) -> np.ndarray:
        return self.means[:, 0]

    @property
    def factors(self) -> np.ndarray:
        return self.means[:, 1:]


@dataclass(frozen=True, eq=False)
class StoredPrior(_Arrays):
    """A `Prior` as a model keeps it."""

    weights: np.ndarray
    covariance: np.ndarray
    patterns: np.ndarray
    log_count_range: np.ndarray


@dataclass(frozen=True)
class Scale:
    """A rating is ``offset + unit * value``, from `low` to `high`. Every fit works on the values."""

    offset: float
    unit: float
    low: float = -np.inf
    high: float = np.inf

    def to_values(self, ratings: np.ndarray) -> np.ndarray:
        return (ratings - self.offset) / self.unit

    def to_ratings(self, values: np.ndarray) -> np.ndarray:
        return np.clip(self.offset + self.unit * values.astype(np.float64), self.low, self.high)


@dataclass(frozen=True, eq=False)
class ItemScales:
    """A `Scale` for each item, from standard scores to its own units. The last is an unknown item's."""

    offsets: np.ndarray
    units: np.ndarray
    lows: np.ndarray
    highs: np.ndarray

    def to_standard(self, ratings: np.ndarray, items: np.ndarray) -> np.ndarray:
        return (ratings - self.offsets[items]) / self.units[items]

    def to_ratings(self, standard: np.ndarray, items: np.ndarray) -> np.ndarray:
        return (self.offsets[items] + self.units[items] * standard).clip(self.lows[items], self.highs[items])


@dataclass(frozen=True, eq=False)
class Fit:
    """Everything that is needed to predict for a user, given that user's ratings.

    `items` ends with one more row, for an unknown item: the position -1 that `Ids.find` gives it.
    With `item_scales`, `scale` leads to standard scores, and they lead on to ratings.
    `popularity` holds a private fit's released item counts, with no row for an unknown item.
    """

    method: str
    item_ids: Ids
    items: Beliefs
    unknown_user: Beliefs
    prior: StoredPrior
    noise: float
    scale: Scale
    trace: Trace
    receipt: Receipt | None = None
    converged: bool | None = None
    item_scales: ItemScales | None = None
    popularity: np.ndarray | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(_without_tensors(state))

    def to_values(self, ratings: np.ndarray, items: np.ndarray) -> np.ndarray:
        if own := self.item_scales:
            items = items.clip(max=len(self.item_ids))
            # A private fit has seen no value beyond these limits, so it does not extrapolate from one.
            ratings = ratings.clip(own.lows[items], own.highs[items]) if self.receipt else ratings
            ratings = own.to_standard(ratings, items)
        return self.scale.to_values(ratings)

    def to_ratings(self, values: np.ndarray, items: np.ndarray) -> np.ndarray:
        ratings = self.scale.to_ratings(values)
        return self.item_scales.to_ratings(ratings, items) if self.item_scales else ratings


@dataclass(frozen=True, eq=False)
class KnownUsers:
    """Users, the items that they rated and their mean ratings. Each array ends with an unknown user's row."""

    ids: Ids
    side: Beliefs
    rated: scipy.sparse.csr_array
    mean_ratings: np.ndarray

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(_without_tensors(state))

    @classmethod
    def nobody(cls, fit: Fit) -> "KnownUsers":
        rated = scipy.sparse.csr_array((1, len(fit.item_ids)), dtype=bool)
        mean = fit.item_scales.offsets[-1] if fit.item_scales else fit.scale.offset
        return cls(Ids.from_text([], integer=True), fit.unknown_user, rated, np.array([mean]))


def _without_tensors(state: dict[str, Any]) -> dict[str, Any]:
    """Convert the fields that a pickle of an earlier release holds as tensors."""
    kinds: dict[str, Any] = {"items": Beliefs, "unknown_user": Beliefs, "side": Beliefs, "prior": StoredPrior}
    return {name: kinds[name].of(value) if name in kinds else value for name, value in state.items()}
