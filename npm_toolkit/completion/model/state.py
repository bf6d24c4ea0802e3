"""The two halves of a model: what a fit learns about the items, and the users that are folded in."""

from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, TypeVar

import numpy as np
import scipy.sparse
import torch

from npm_toolkit.completion.model.prior import Prior
from npm_toolkit.data.ratings.ids import Ids
from npm_toolkit.engine.half_step import Side
from npm_toolkit.engine.loop import Trace
from npm_toolkit.privacy.receipt import Receipt

State = TypeVar("State")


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
    items: Side
    unknown_user: Side
    prior: Prior
    noise: float
    scale: Scale
    trace: Trace
    receipt: Receipt | None = None
    converged: bool | None = None
    item_scales: ItemScales | None = None
    popularity: torch.Tensor | None = None

    def to_values(self, ratings: np.ndarray, items: np.ndarray) -> np.ndarray:
        own = self.item_scales
        return self.scale.to_values(own.to_standard(ratings, items) if own else ratings)

    def to_ratings(self, values: np.ndarray, items: np.ndarray) -> np.ndarray:
        ratings = self.scale.to_ratings(values)
        return self.item_scales.to_ratings(ratings, items) if self.item_scales else ratings


@dataclass(frozen=True, eq=False)
class KnownUsers:
    """Users, the items that they rated and their mean ratings. Each array ends with an unknown user's row."""

    ids: Ids
    side: Side
    rated: scipy.sparse.csr_array
    mean_ratings: np.ndarray

    @classmethod
    def nobody(cls, fit: Fit) -> "KnownUsers":
        rated = scipy.sparse.csr_array((1, len(fit.item_ids)), dtype=bool)
        mean = fit.item_scales.offsets[-1] if fit.item_scales else fit.scale.offset
        return cls(Ids.from_text([], integer=True), fit.unknown_user, rated, np.array([mean]))


def to_device(state: State, device: torch.device) -> State:
    """Return a copy of a tensor, or of a dataclass and all the tensors in it, on `device`."""
    moved: Any = state
    if isinstance(state, torch.Tensor):
        moved = state.to(device)
    elif is_dataclass(state) and not isinstance(state, type):
        moved = replace(state, **{f.name: to_device(getattr(state, f.name), device) for f in fields(state)})
    return moved
