"""A model of ratings: predictions with error bars, and folding in new users."""

from dataclasses import replace
from statistics import NormalDist
from typing import Any, Self

import numpy as np
import pandas as pd
import scipy.sparse
import torch
from torch import Tensor

from npm_toolkit.completion.model.base import Model, dots, find
from npm_toolkit.completion.model.rating_file import read_model, write_model
from npm_toolkit.completion.model.state import Fit, KnownUsers, to_device
from npm_toolkit.data.ratings.observed import Observed
from npm_toolkit.data.ratings.triples import Ratings, as_ratings
from npm_toolkit.engine.half_step import Side
from npm_toolkit.engine.systems import packed_indices
from npm_toolkit.releases.archive import Archive
from npm_toolkit.runtime.devices import Device, require_memory, resolve_device
from npm_toolkit.runtime.types import Columns, Id, IdList, PathLike, RatingData

CPU = torch.device("cpu")
INTERVAL_HALF_WIDTH = NormalDist().inv_cdf(0.95)


class RatingModel(Model):
    """A completed matrix, as returned by `complete` and `private_complete`. It predicts ratings.

    An unknown user or item is treated as a typical one with few ratings.
    """

    _fit: Fit
    _users: KnownUsers

    def __init__(self, fit: Fit, users: KnownUsers | None = None) -> None:
        self._fit = to_device(fit, CPU)
        self._users = users or KnownUsers.nobody(self._fit)

    @property
    def converged(self) -> bool | None:
        """Whether AltMin recovered the matrix. None for other methods."""
        return self._fit.converged

    def summary(self) -> dict[str, Any]:
        scale = self._fit.scale
        if self._fit.item_scales:
            # No one range or noise level is in every column's unit.
            unitless = {"rating_range": None, "rating_noise": None, "standardized": True}
            return super().summary() | unitless | {"converged": self.converged}
        return super().summary() | {
            "rating_range": [scale.low, scale.high] if np.isfinite(scale.low) else None,
            "rating_noise": scale.unit * self._fit.noise**0.5,
            "converged": self.converged,
        }

    def predict_interval(self, users: Id | IdList, items: Id | IdList) -> pd.DataFrame:
        """Return a row for each (user, item) pair, with its error bar.

        The columns are ``prediction``; ``std``, its expected error; ``low`` and ``high``, a 90% interval
        for the rating; and the flags ``unknown_user`` and ``unknown_item``.
        """
        rows, columns = self._positions(users, items)
        values, fit = self._values(rows, columns), self._fit
        variances = _variances(self._users.side, self._fit.items, rows, columns)
        deviations = np.sqrt(variances.astype(np.float64).clip(min=0) + self._fit.noise)
        units = fit.scale.unit * (fit.item_scales.units[columns] if fit.item_scales else 1)
        return pd.DataFrame(
            {
                "prediction": fit.to_ratings(values, columns),
                "std": units * deviations,
                "low": fit.to_ratings(values - INTERVAL_HALF_WIDTH * deviations, columns),
                "high": fit.to_ratings(values + INTERVAL_HALF_WIDTH * deviations, columns),
                "unknown_user": rows < 0,
                "unknown_item": columns < 0,
            }
        )

    def mean_rating(self, users: Id | IdList) -> np.ndarray:
        """Return each user's own mean rating: the baseline that predictions should beat."""
        return self._users.mean_ratings[find(self._users.ids, users, "users")]

    def fold_in(
        self, ratings: RatingData | Ratings, *, columns: Columns = None, device: Device = None
    ) -> Self:
        """Return a new model that also knows the users in `ratings`. The items stay as they are.

        Each user is solved from their own ratings alone. A user who is already known is replaced, so pass
        their whole history. What a private model then predicts for a user is for that user only.
        """
        return self._with_users(as_ratings(ratings, columns), resolve_device(device, ratings))

    def _with_users(self, ratings: Ratings, device: torch.device) -> Self:
        fit, known = to_device(self._fit, device), self._users
        n_users, n_items = len(ratings.user_ids), len(fit.item_ids)
        n_bytes = 2 * n_users * fit.unknown_user.covariances.nbytes
        require_memory(n_bytes, f"Folding in {n_users:,} users", "Fold in fewer at a time.", device)

        used = listed = ratings.within(fit.item_ids)
        items = fit.items
        if fit.receipt is not None:
            used = _with_unknown_items(ratings, fit)
            items = items[
                torch.arange(int(used.items.max(initial=n_items)) + 1, device=device).clamp(max=n_items)
            ]
        values = fit.to_values(used.values, used.items).astype(self._fit.items.means.numpy().dtype)
        observed = replace(Observed.by_user(used, values, device), n_columns=len(items.means))
        side = fit.prior.posterior(observed, fit.prior.features(observed), items, fit.noise)
        if not side.means.isfinite().all():
            raise ValueError("ratings holds values far beyond the model's own scale. Check their units.")
        cells = np.ones(len(listed), dtype=bool), (listed.users, listed.items)
        rated = scipy.sparse.csr_array(cells, shape=(n_users, n_items))
        mean_ratings = np.bincount(ratings.users, ratings.values) / np.bincount(ratings.users)

        others = np.flatnonzero(ratings.user_ids.find(known.ids) < 0)
        kept = np.append(others, -1)
        users = KnownUsers(
            ratings.user_ids.followed_by(known.ids.take(others)),
            to_device(side, CPU).followed_by(known.side[torch.from_numpy(kept)]),
            scipy.sparse.vstack([rated, known.rated[kept]], format="csr"),
            np.append(mean_ratings, known.mean_ratings[kept]),
        )
        return type(self)(self._fit, users)

    @property
    def _item_vectors(self) -> Tensor:
        return self._fit.items.factors[:-1]

    @property
    def _item_biases(self) -> Tensor:
        return self._fit.items.biases[:-1]

    @property
    def _popularity(self) -> Tensor:
        if self._fit.popularity is not None:
            return self._fit.popularity
        rated = self._users.rated
        # One folded-in user's history must not shape what a private model tells another.
        if self.receipt is not None or not rated.nnz:
            return self._item_biases
        return torch.from_numpy(np.bincount(rated.indices, minlength=rated.shape[1]))

    def _predictions(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return self._fit.to_ratings(self._values(rows, columns), columns)

    def _scores(self, rows: Tensor) -> Tensor:
        users = self._users.side
        scores = torch.addmm(self._item_biases, users.factors[rows], self._item_vectors.T)
        if not self._fit.item_scales:
            return scores
        values = (scores + users.biases[rows, None]).numpy()
        return torch.from_numpy(self._fit.to_ratings(values, np.arange(values.shape[1])))

    def _write(self, path: PathLike) -> None:
        write_model(path, self._fit, self._users)

    def _values(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        users, items = self._users.side, self._fit.items
        biases = users.biases.numpy()[rows] + items.biases.numpy()[columns]
        return biases + dots(users.factors, items.factors, rows, columns)


def read_rating_model(archive: Archive) -> RatingModel:
    return RatingModel(*read_model(archive))


def _with_unknown_items(ratings: Ratings, fit: Fit) -> Ratings:
    """Number the ratings by a private model's items. It may lack most, which still show the user's bias.

    Each of a user's unknown items gets its own column past the last, as a GPU needs distinct, sorted columns.
    """
    found = fit.item_ids.find(ratings.item_ids).astype(np.int32)[ratings.items]
    order = np.lexsort((found < 0, ratings.users))
    items, unknown = found[order], found[order] < 0
    owners = ratings.users[unknown]
    items[unknown] = len(fit.item_ids) + np.arange(len(owners)) - np.searchsorted(owners, owners)
    return replace(ratings, items=items, values=ratings.values[order].clip(fit.scale.low, fit.scale.high))


def _variances(users: Side, items: Side, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return the variance of each pair's prediction, the user and the item being independent."""
    (rows, used_rows), (columns, used_columns) = pd.factorize(rows), pd.factorize(columns)
    users, items = users[torch.from_numpy(used_rows)], items[torch.from_numpy(used_columns)]
    first, second = packed_indices(users.means.shape[1], CPU)
    # A packed entry off the diagonal stands for two.
    repeats = torch.where(first == second, 1, 2)
    user_squares, item_squares = (side.design[:, first] * side.design[:, second] for side in (users, items))
    item_squares += items.covariances * (first > 0)
    from_users = dots(users.covariances * repeats, item_squares, rows, columns)
    return from_users + dots(user_squares * repeats, items.covariances, rows, columns)
