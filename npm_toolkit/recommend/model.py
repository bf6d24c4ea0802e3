"""What every model does: score items for users, rank them, fold users in, and save."""

import warnings
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, Self, overload

import numpy as np
import pandas as pd
import scipy.sparse

from npm_toolkit.data.checks import check_count
from npm_toolkit.data.limits import BLOCK_CELLS
from npm_toolkit.data.ratings.ids import Ids, encode
from npm_toolkit.linalg.trace import Trace
from npm_toolkit.notices import UnknownIdsWarning
from npm_toolkit.recommend.scoring import best_columns
from npm_toolkit.storage.archive import Archive, Saved, plain_ids
from npm_toolkit.storage.public_receipt import Receipt
from npm_toolkit.tensors import array_like_input
from npm_toolkit.types import Array, Columns, Device, Id, IdList, PathLike, RatingData

if TYPE_CHECKING:
    from torch import Tensor

    from npm_toolkit.data.ratings.triples import Ratings
    from npm_toolkit.recommend.ranking_state import Histories, RankingFit
    from npm_toolkit.recommend.rating_state import Fit, KnownUsers

# Each batch of lists reads every item's factors, which is slow unless it serves enough users.
MIN_BATCH_USERS = 64


class Model(Saved, ABC):
    """Scores and lists of items for users. `RatingModel` adds error bars.

    Ids are matched as text, so 7 and "7" are one id. A model never changes: `fold_in` returns a new one.
    """

    def __init__(self, fit: "Fit | RankingFit", users: "KnownUsers | Histories | None" = None) -> None:
        self._fit = fit
        self._users = users or fit.no_users()

    @property
    def method(self) -> str:
        """How it was fitted: "bayes" or "altmin"; if private, "biases", "power" or "item-item".

        A private model of a table has "covariance".
        A ranking model has "spectral", or "popularity" if private factors did not help.
        """
        return self._fit.method

    @property
    def rank(self) -> int:
        """The number of factors."""
        return self._fit.factors.shape[1]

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
        """The users that were fitted or folded in."""
        return self._users.ids.to_numpy()

    @property
    def item_ids(self) -> np.ndarray:
        """The items that the model can recommend."""
        return self._fit.item_ids.to_numpy()

    @property
    def item_factors(self) -> np.ndarray:
        """A row of factors for each of `item_ids`."""
        return self._fit.factors.copy()

    def summary(self) -> dict[str, Any]:
        """Return a short description as plain data.

        Returns
        -------
        dict
            ``method``, ``private``, ``rank``, the counts ``users``, ``items`` and ``iterations``, and the
            last ``coherence``.
        """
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
    def predict(self, users: "Tensor", items: Id | IdList) -> "Tensor": ...
    @overload
    def predict(self, users: Id | IdList, items: Id | IdList) -> Array: ...
    def predict(self, users: Id | IdList, items: Id | IdList) -> Any:
        """Return the prediction for each (user, item) pair.

        Parameters
        ----------
        users, items : id or sequence of ids
            One of each for every pair. A single user or item pairs with all.

        Returns
        -------
        ndarray or Tensor
            A rating or a score for each pair, as a tensor if `users` is one.
        """
        return array_like_input(self._predictions(*self._positions(users, items)), users)

    def recommend(
        self,
        users: Id | IdList,
        n: int = 10,
        *,
        among: Id | IdList | None = None,
        exclude: Id | IdList | None = None,
        repeats: bool = False,
        scores: bool = False,
    ) -> Any:
        """Return the ids of the `n` best items for a user, best first. By default all are new to the user.

        A rating model ranks by predicted rating: what the user would like, not what they will pick next.
        An unknown user gets the popular items.

        Parameters
        ----------
        users : id or sequence of ids
            Whom to recommend to.
        n : int
            The length of a list. It is shorter when fewer items are left, or stand above a private
            ranking model's noise.
        among : sequence of ids, optional
            Choose only from these items. Unknown ones are ignored.
        exclude : sequence of ids, optional
            Leave out these items too. Unknown ones are ignored.
        repeats : bool
            For a ranking model: list the user's own items too, even those that the model does not know. An
            item scores the user's count of it, decayed with age, plus the model's score scaled to at most 1.
        scores : bool
            Give ``(ids, scores)`` in place of each array of ids. Without `repeats`, `predict` gives the same.

        Returns
        -------
        ndarray, tuple or list
            One result for a single user, and a list of results for a sequence of users.
        """
        n = check_count("n", n)
        rows, n_users = _look_up(self._users.ids, users, "users")
        if n_users > 1 and (rows < 0).all():
            self._warn_unknown("users")
        candidates = self._candidates(repeats)
        # An unknown item, at position -1, marks the spare last entry.
        is_barred = np.full(len(candidates) + 1, among is not None)
        if among is not None:
            wanted = find(candidates, among, "among")
            is_barred[wanted] = False
            if len(wanted) and (wanted < 0).all():
                self._warn_unknown("items in among")
        if exclude is not None:
            is_barred[find(candidates, exclude, "exclude")] = True

        top, ranked_by = self._top(rows, n, np.flatnonzero(is_barred[:-1]), repeats)
        item_ids = self.item_ids
        filled = top >= 0
        lists: list[Any] = [
            item_ids[at] if (at < len(item_ids)).all() else self._spelled(candidates.take(at))
            for at in (row[kept] for row, kept in zip(top, filled, strict=True))
        ]
        if scores:
            owners = np.repeat(rows, filled.sum(axis=1))
            values = ranked_by[filled] if repeats else self._predictions(owners, top[filled])
            lists = list(zip(lists, np.split(values, filled.sum(axis=1).cumsum())[:-1], strict=True))
        return lists[0] if _is_single(users) else lists

    def popular_items(self, n: int = 10) -> Array:
        """Return the most popular items, which is the list that an unknown user gets.

        Parameters
        ----------
        n : int
            The length of the list. A private ranking model lists only counts that stand above their noise.

        Returns
        -------
        ndarray
            Item ids, the most popular first.
        """
        return self.item_ids[self._by_popularity()[: check_count("n", n)]]

    def similar_items(self, item: Id, n: int = 10, *, scores: bool = False) -> Any:
        """Return the other items whose factors have the largest cosine with this item's.

        Parameters
        ----------
        item : id
        n : int
            The length of the list. Items whose factors are all zero are left out.
        scores : bool
            Give the cosines too.

        Returns
        -------
        ndarray or tuple
            Item ids, the most similar first. With `scores`, ``(ids, cosines)``.
        """
        n = check_count("n", n)
        if not _is_single(item):
            raise TypeError("item must be a single id. Call similar_items once for each item.")
        if not self.rank:
            raise ValueError(
                "This model has rank 0, so no factors to compare items by. Fit a higher rank or, "
                "if it is private, with more users or a larger epsilon."
            )
        (at,) = find(self._fit.item_ids, item, "item")
        if at < 0:
            raise ValueError(f"The model does not know the item {item!r}. Pass one of its item ids.")
        vectors = self._fit.factors.astype(np.float64)
        lengths = np.linalg.norm(vectors, axis=1)
        if not lengths[at]:
            raise ValueError(
                f"The factors of item {item!r} are all zero, so nothing is like it. Try another."
            )
        others = np.setdiff1d(np.flatnonzero((lengths > 0) & self._listed), at, assume_unique=True)
        cosines = ((vectors @ vectors[at])[others] / lengths[others] / lengths[at]).clip(-1, 1)
        best = np.argsort(-cosines, kind="stable")[:n]
        ids = self._fit.item_ids.take(others[best]).to_numpy()
        return (ids, cosines[best]) if scores else ids

    def item_table(self) -> pd.DataFrame:
        """Export the item side, for a serving system.

        A user with the vector u ranks items by ``bias + u · factors``. The manual says how to get u.

        Returns
        -------
        DataFrame
            A row for each item, with the columns ``item``, ``bias`` and ``factor_1`` to ``factor_k``.
        """
        factors = {f"factor_{at}": column for at, column in enumerate(self.item_factors.T, start=1)}
        return pd.DataFrame({"item": self.item_ids, "bias": self._fit.biases, **factors})

    @abstractmethod
    def fold_in(self, ratings: RatingData, *, columns: Columns = None, device: Device = None) -> Self:
        """Return a new model that also knows the users in `ratings`. Each kind of model has the details."""

    def save(self, path: PathLike) -> None:
        """Write the model to a file, for `load_model`. A private model is saved only without users.

        Parameters
        ----------
        path : str or path
            The file, which is replaced if it exists.
        """
        if self.receipt is not None and len(self._users.ids):
            raise ValueError(
                "This private model has users folded in, and they are not private. Save the model that "
                "the private fit returned, and call fold_in after loading it."
            )
        super().save(path)

    def __getstate__(self) -> dict[str, Any]:
        others = {name: value for name, value in vars(self).items() if name not in ("_fit", "_users")}
        return others | {"_archive": vars(self._to_archive())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if stored := vars(self).pop("_archive", None):
            self._fit, self._users = self._read_sides(Archive(**stored))

    def _to_archive(self) -> Archive:
        header, arrays = self._contents(self._fit, self._users)
        header |= {
            "method": self.method,
            "items": plain_ids(self._fit.item_ids),
            "users": plain_ids(self._users.ids),
        }
        arrays |= {"rated_offsets": self._users.rated.indptr, "rated_items": self._users.rated.indices}
        return Archive.of(self._KIND, header, arrays, self.trace, self.receipt)

    @classmethod
    def _from_archive(cls, archive: Archive) -> Self:
        return cls(*cls._read_sides(archive))

    def _positions(self, users: Any, items: Any) -> tuple[np.ndarray, ...]:
        rows, n_users = _look_up(self._users.ids, users, "users")
        columns, n_items = _look_up(self._fit.item_ids, items, "items")
        if len(rows) != len(columns) and 1 not in (len(rows), len(columns)):
            raise ValueError(
                f"There are {len(rows)} users and {len(columns)} items. Give one of each per pair."
            )
        no_user, no_item = (len(at) > 0 and (at < 0).all() for at in (rows, columns))
        # One newcomer among known ids is ordinary use.
        if no_user and no_item:
            self._warn_unknown("users and items", stacklevel=4)
        elif (no_user and n_users > 1) or (no_item and n_items > 1):
            self._warn_unknown("users" if no_user else "items", stacklevel=4)
        return np.broadcast_arrays(rows, columns)

    def _warn_unknown(self, what: str, stacklevel: int = 3) -> None:
        advice = "Pass the ids as they were in the data, users before items."
        if "users" in what:
            advice = f"{advice} Add new users" if len(self._users.ids) else "It holds no users: add them"
            advice += " with fold_in."
        warnings.warn(f"The model knows none of these {what}. {advice}", UnknownIdsWarning, stacklevel)

    def _spelled(self, ids: Ids) -> np.ndarray:
        """Return one user's list, as integers if the model's items are and the user's own can be."""
        integer = self._fit.item_ids.integer and ids.text.str.fullmatch(r"0|-?[1-9][0-9]{0,17}").all()
        return Ids(ids.text, bool(integer)).to_numpy()

    def _by_popularity(self) -> np.ndarray:
        order = np.argsort(-self._popularity, kind="stable")
        return order[self._listed[order]]

    def _top(
        self, rows: np.ndarray, n: int, barred: np.ndarray, repeats: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each user's best positions in `_candidates`, then -1 if they run out, and their scores."""
        n_items = len(self._candidates(repeats))
        top = np.full((len(rows), min(n, n_items)), -1)
        values = np.zeros(top.shape)
        is_scored = (rows >= 0) | repeats
        if not is_scored.all():
            order = self._by_popularity()
            popular = order[~np.isin(order, barred)][:n]
            top[~is_scored, : len(popular)] = popular
        scored = np.flatnonzero(is_scored)
        size = max(MIN_BATCH_USERS, BLOCK_CELLS // (1 + n_items))
        for start in range(0, len(scored), size):
            batch = scored[start : start + size]
            scores = self._list_scores(rows[batch], repeats)
            scores[:, barred] = -np.inf
            top[batch] = best_columns(scores, top.shape[1])
            values[batch] = np.take_along_axis(scores, top[batch], axis=1)
        return top, values

    @property
    def _listed(self) -> np.ndarray:
        """For each item, whether it may be offered to someone who has not chosen it."""
        return np.ones(len(self._fit.item_ids), dtype=bool)

    def _candidates(self, repeats: bool) -> Ids:
        """Return the items that lists are drawn from. The model's own come first."""
        if repeats:
            raise ValueError(
                "A rating model lists no repeats. Use recommender or private_recommender (--implicit)."
            )
        return self._fit.item_ids

    def _list_scores(self, rows: np.ndarray, repeats: bool) -> np.ndarray:
        """Return these users' scores for `_candidates`, with -inf for each that may not be listed."""
        scores = self._scores(rows)
        scores[self._users.rated[rows].nonzero()] = -np.inf
        np.copyto(scores, -np.inf, where=~self._listed)
        return scores

    def _scores(self, rows: np.ndarray) -> np.ndarray:
        """Return, for each user at these positions, a new row that puts all items in order."""
        scores = self._users.vectors[rows] @ self._fit.factors.T
        scores += self._fit.biases
        return scores

    @property
    def _popularity(self) -> np.ndarray:
        """A value for each item, highest for the most popular."""
        return self._fit.biases

    @abstractmethod
    def _predictions(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return the prediction for each pair of positions, where -1 stands for an unknown id."""

    @staticmethod
    @abstractmethod
    def _contents(fit: Any, users: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the archive's header and arrays, less what every model has."""

    @staticmethod
    @abstractmethod
    def _read_sides(archive: Archive) -> tuple[Any, Any]:
        """Return the item side and the user side, checked."""


def find(known: Ids, wanted: Any, name: str) -> np.ndarray:
    return _look_up(known, wanted, name)[0]


def joined_users(
    known: "KnownUsers | Histories", new: "Ratings"
) -> tuple[Ids, scipy.sparse.csr_array, np.ndarray]:
    """Put the users of `new`, whose items are numbered as the model's, before the other known users.

    Returns all their ids, the items that each has seen, and the rows of `known` that follow the new users'.
    The last two end with the row for an unknown user.
    """
    cells = np.ones(len(new), dtype=bool), (new.users, new.items)
    rated = scipy.sparse.csr_array(cells, shape=(len(new.user_ids), len(new.item_ids)))
    others = np.flatnonzero(new.user_ids.find(known.ids) < 0)
    kept = np.append(others, -1)
    ids = new.user_ids.followed_by(known.ids.take(others))
    return ids, scipy.sparse.vstack([rated, known.rated[kept]], format="csr"), kept


def _look_up(known: Ids, wanted: Any, name: str) -> tuple[np.ndarray, int]:
    """Return each wanted id's position or -1, and the number of distinct ids."""
    distinct, positions = encode(wanted, name)
    return known.find(distinct)[positions], len(distinct)


def _is_single(ids: Any) -> bool:
    return not pd.api.types.is_list_like(ids) or getattr(ids, "ndim", 1) == 0
