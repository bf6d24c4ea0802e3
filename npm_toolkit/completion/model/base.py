"""What every model does: score items for users, rank them, fold users in, and save."""

from abc import ABC, abstractmethod
from typing import Any, Protocol, Self, overload

import numpy as np
import pandas as pd
import scipy.sparse
import torch
from torch import Tensor

from npm_toolkit.data.ratings.ids import Ids, encode
from npm_toolkit.engine.loop import Trace
from npm_toolkit.privacy.receipt import Receipt
from npm_toolkit.runtime.checks import check_count
from npm_toolkit.runtime.devices import Device, like_input
from npm_toolkit.runtime.types import Array, Columns, Id, IdList, PathLike, RatingData

# Predictions are made in batches of about this many numbers.
BATCH_CELLS = 2**19


class ItemSide(Protocol):
    @property
    def method(self) -> str: ...
    @property
    def item_ids(self) -> Ids: ...
    @property
    def trace(self) -> Trace: ...
    @property
    def receipt(self) -> Receipt | None: ...


class UserSide(Protocol):
    """`rated` ends with an empty row, for an unknown user: the position -1 that `Ids.find` gives one."""

    @property
    def ids(self) -> Ids: ...
    @property
    def rated(self) -> scipy.sparse.csr_array: ...


class Model(ABC):
    """Scores and lists of items for users. `RatingModel` adds error bars.

    Ids are matched as text, so 7 and "7" are one id. A model never changes: `fold_in` returns a new one.
    """

    _fit: ItemSide
    _users: UserSide

    @property
    def method(self) -> str:
        """How it was fitted: "bayes" or "altmin"; if private, "biases", "power" or "item-item"."""
        return self._fit.method

    @property
    def rank(self) -> int:
        return self._item_vectors.shape[1]

    @property
    def trace(self) -> Trace:
        """One record for each iteration, with the coherence of the item side."""
        return self._fit.trace

    @property
    def receipt(self) -> Receipt | None:
        """The privacy guarantee, or None if the model is not private."""
        return self._fit.receipt

    @property
    def user_ids(self) -> np.ndarray:
        return self._users.ids.to_numpy()

    @property
    def item_ids(self) -> np.ndarray:
        return self._fit.item_ids.to_numpy()

    @property
    def item_factors(self) -> np.ndarray:
        """A row of factors for each of `item_ids`."""
        return self._item_vectors.numpy().copy()

    def summary(self) -> dict[str, Any]:
        """Return a short description as plain data."""
        return {
            "method": self.method,
            "private": self.receipt is not None and not self.receipt.seeded,
            "rank": self.rank,
            "users": len(self._users.ids),
            "items": len(self._fit.item_ids),
            "iterations": len(self.trace),
            "coherence": self.trace[-1].coherence if self.trace else None,
        }

    def __repr__(self) -> str:
        return "<Model: {method}, rank {rank}, {users} users, {items} items>".format(**self.summary())

    @overload
    def predict(self, users: Tensor, items: Id | IdList) -> Tensor: ...
    @overload
    def predict(self, users: Id | IdList, items: Id | IdList) -> Array: ...
    def predict(self, users: Id | IdList, items: Id | IdList) -> Any:
        """Return the prediction for each (user, item) pair. A single user or item pairs with all."""
        return like_input(torch.from_numpy(self._predictions(*self._positions(users, items))), users)

    @overload
    def recommend(self, users: Id, n: int = 10) -> Array: ...
    @overload
    def recommend(self, users: IdList, n: int = 10) -> list[Array]: ...
    def recommend(self, users: Id | IdList, n: int = 10) -> Any:
        """Return the ids of the `n` best items that a user has not rated, best first.

        The result is an array for a single user, and a list of arrays for a sequence of users. An array is
        shorter than `n` when fewer items are left.
        """
        n = min(check_count("n", n), len(self._fit.item_ids))
        rows = torch.from_numpy(find(self._users.ids, users, "users"))
        item_ids = self.item_ids
        lists = []
        for batch in rows.split(1 + BATCH_CELLS // (1 + len(item_ids))):
            scores = self._scores(batch)
            scores.numpy()[self._users.rated[batch.numpy()].nonzero()] = -np.inf
            best, positions = (tensor.numpy() for tensor in scores.topk(n))
            lists += [item_ids[at[score > -np.inf]] for score, at in zip(best, positions, strict=True)]
        single = not pd.api.types.is_list_like(users) or getattr(users, "ndim", 1) == 0
        return lists[0] if single else lists

    @abstractmethod
    def fold_in(self, ratings: RatingData, *, columns: Columns = None, device: Device = None) -> Self:
        """Return a new model that also knows the users in `ratings`. The items stay as they are."""

    def save(self, path: PathLike) -> None:
        """Write the model to a file, for `load_model`. A private model is saved only without users."""
        if self.receipt is not None and len(self._users.ids):
            raise ValueError(
                "This private model has users folded in, and they are not private. Save the model that "
                "private_complete returned, and call fold_in after loading it."
            )
        self._write(path)

    def _positions(self, users: Any, items: Any) -> tuple[np.ndarray, np.ndarray]:
        rows, columns = find(self._users.ids, users, "users"), find(self._fit.item_ids, items, "items")
        if len(rows) != len(columns) and 1 not in (len(rows), len(columns)):
            raise ValueError(
                f"There are {len(rows)} users and {len(columns)} items. Give one of each per pair."
            )
        rows, columns = np.broadcast_arrays(rows, columns)
        return rows, columns

    @property
    @abstractmethod
    def _item_vectors(self) -> Tensor:
        """A row for each item."""

    @abstractmethod
    def _predictions(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return the prediction for each pair of positions, where -1 stands for an unknown id."""

    @abstractmethod
    def _scores(self, rows: Tensor) -> Tensor:
        """Return, for each user at these positions, a new row that puts all items in order."""

    @abstractmethod
    def _write(self, path: PathLike) -> None: ...


def find(known: Ids, wanted: Any, name: str) -> np.ndarray:
    distinct, positions = encode(wanted, name)
    return known.find(distinct)[positions]


def dots(left: Tensor, right: Tensor, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return ``left[row] · right[column]`` for each pair."""
    size = 1 + BATCH_CELLS // (1 + left.shape[1])
    batches = zip(torch.tensor(rows).split(size), torch.tensor(columns).split(size), strict=True)
    return torch.cat([left[some].mul_(right[others]).sum(dim=1) for some, others in batches]).numpy()
