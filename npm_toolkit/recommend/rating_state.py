"""The two halves of a model: what a fit learns about the items, and the users that are folded in.

A model holds them as NumPy arrays, so that a saved model loads and predicts without torch.
"""

from collections.abc import Callable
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
    """Its fields are tensors during a fit, and NumPy arrays in a model."""

    def map(self, convert: Callable[[Any], Any]) -> Self:
        return type(self)(*(convert(getattr(self, field.name)) for field in fields(self)))

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A pickle of an earlier release holds tensors.
        vars(self).update({field.name: to_numpy(state[field.name]) for field in fields(self)})


@dataclass(frozen=True, eq=False)
class Posterior(_Arrays):
    """A row [bias, factors] for each user or item, and the upper triangle of its covariance."""

    means: Any
    covariances: Any

    def __getitem__(self, rows: np.ndarray | slice) -> "Posterior":
        return Posterior(self.means[rows], self.covariances[rows])

    def followed_by(self, other: "Posterior") -> "Posterior":
        return Posterior(
            np.vstack([self.means, other.means]), np.vstack([self.covariances, other.covariances])
        )

    @property
    def biases(self) -> Any:
        return self.means[:, 0]

    @property
    def factors(self) -> Any:
        return self.means[:, 1:]


@dataclass(frozen=True, eq=False)
class Prior(_Arrays):
    """A Gaussian over a row's [bias, factors], whose mean is `weights` applied to the row's features."""

    weights: Any
    covariance: Any
    patterns: Any
    log_count_range: Any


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
    items: Posterior
    unknown_user: Posterior
    prior: Prior
    noise: float
    scale: Scale
    trace: Trace
    receipt: Receipt | None = None
    converged: bool | None = None
    item_scales: ItemScales | None = None
    popularity: np.ndarray | None = None

    @property
    def factors(self) -> np.ndarray:
        return self.items.factors[:-1]

    @property
    def biases(self) -> np.ndarray:
        return self.items.biases[:-1]

    def no_users(self) -> "KnownUsers":
        rated = scipy.sparse.csr_array((1, len(self.item_ids)), dtype=bool)
        mean = self.item_scales.offsets[-1] if self.item_scales else self.scale.offset
        return KnownUsers(Ids.from_text([], integer=True), self.unknown_user, rated, np.array([mean]))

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
    side: Posterior
    rated: scipy.sparse.csr_array
    mean_ratings: np.ndarray

    @property
    def vectors(self) -> np.ndarray:
        return self.side.factors
