"""A fitted model: predictions, error bars, recommendations, and folding in new users."""

import os
from dataclasses import replace
from statistics import NormalDist
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
import torch
from torch import Tensor

from npm_toolkit.completion.model.rating_file import read_model, write_model
from npm_toolkit.completion.model.state import Fit, KnownUsers, to_device
from npm_toolkit.data.matrix.inputs import like_input
from npm_toolkit.data.ratings.ids import Ids, encode
from npm_toolkit.data.ratings.observed import Observed
from npm_toolkit.data.ratings.triples import as_ratings
from npm_toolkit.engine.half_step import Side
from npm_toolkit.engine.loop import Trace
from npm_toolkit.engine.systems import packed_indices
from npm_toolkit.privacy.receipt import Receipt
from npm_toolkit.runtime.checks import check_count
from npm_toolkit.runtime.devices import Device, require_memory, resolve_device

CPU = torch.device("cpu")
INTERVAL_HALF_WIDTH = NormalDist().inv_cdf(0.95)
# Predictions are made in batches of about this many numbers.
BATCH_CELLS = 2**19


class Model:
    """A completed matrix, as returned by `complete`, `private_complete` and `load_model`.

    Ids are matched as text, so 7 and "7" are one id. An unknown user or item is treated as a typical one
    with few ratings. A model never changes: `fold_in` returns a new one.
    """

    def __init__(self, fit: Fit, users: KnownUsers | None = None) -> None:
        self._fit = to_device(fit, CPU)
        self._users = users or KnownUsers.nobody(self._fit)

    @property
    def method(self) -> str:
        """How it was fitted: "bayes" or "altmin"; if private, "biases", "power" or "item-item"."""
        return self._fit.method

    @property
    def rank(self) -> int:
        return self._fit.items.factors.shape[1]

    @property
    def trace(self) -> Trace:
        """One record for each iteration, with the coherence of the item side."""
        return self._fit.trace

    @property
    def receipt(self) -> Receipt | None:
        """The privacy guarantee, or None if the model is not private."""
        return self._fit.receipt

    @property
    def converged(self) -> bool | None:
        """Whether AltMin recovered the matrix. None for other methods."""
        return self._fit.converged

    @property
    def user_ids(self) -> np.ndarray:
        return self._users.ids.to_numpy()

    @property
    def item_ids(self) -> np.ndarray:
        return self._fit.item_ids.to_numpy()

    @property
    def item_factors(self) -> np.ndarray:
        """A row of factors for each of `item_ids`."""
        return self._fit.items.factors[:-1].numpy().copy()

    def summary(self) -> dict[str, Any]:
        """Return a short description as plain data."""
        scale = self._fit.scale
        return {
            "method": self.method,
            "private": self.receipt is not None and not self.receipt.seeded,
            "rank": self.rank,
            "users": len(self._users.ids),
            "items": len(self._fit.item_ids),
            "rating_range": [scale.low, scale.high] if np.isfinite(scale.low) else None,
            "rating_noise": scale.unit * self._fit.noise**0.5,
            "iterations": len(self.trace),
            "coherence": self.trace[-1].coherence if self.trace else None,
            "converged": self.converged,
        }

    def __repr__(self) -> str:
        return "<Model: {method}, rank {rank}, {users} users, {items} items>".format(**self.summary())

    def predict(self, users: Any, items: Any) -> Any:
        """Return the predicted rating of each (user, item) pair. A single user or item pairs with all."""
        predictions = self._fit.scale.to_ratings(self._values(*self._positions(users, items)))
        return like_input(torch.from_numpy(predictions), users)

    def predict_interval(self, users: Any, items: Any) -> pd.DataFrame:
        """Return a row for each (user, item) pair, with its error bar.

        The columns are ``prediction``; ``std``, its expected error; ``low`` and ``high``, a 90% interval
        for the rating; and the flags ``unknown_user`` and ``unknown_item``.
        """
        rows, columns = self._positions(users, items)
        values, scale = self._values(rows, columns), self._fit.scale
        variances = _variances(self._users.side, self._fit.items, rows, columns)
        deviations = np.sqrt(variances.astype(np.float64).clip(min=0) + self._fit.noise)
        return pd.DataFrame(
            {
                "prediction": scale.to_ratings(values),
                "std": scale.unit * deviations,
                "low": scale.to_ratings(values - INTERVAL_HALF_WIDTH * deviations),
                "high": scale.to_ratings(values + INTERVAL_HALF_WIDTH * deviations),
                "unknown_user": rows < 0,
                "unknown_item": columns < 0,
            }
        )

    def recommend(self, users: Any, n: int = 10) -> Any:
        """Return the ids of the `n` best items that a user has not rated, best first.

        The result is an array for a single user, and a list of arrays for a sequence of users. An array is
        shorter than `n` when fewer items are left.
        """
        n = min(check_count("n", n), len(self._fit.item_ids))
        rows = torch.from_numpy(_find(self._users.ids, users, "users"))
        items, item_ids = self._fit.items[:-1], self.item_ids
        lists = []
        for batch in rows.split(1 + BATCH_CELLS // (1 + len(item_ids))):
            scores = torch.addmm(items.biases, self._users.side.factors[batch], items.factors.T)
            scores.numpy()[self._users.rated[batch.numpy()].nonzero()] = -np.inf
            best, positions = (tensor.numpy() for tensor in scores.topk(n))
            lists += [item_ids[at[score > -np.inf]] for score, at in zip(best, positions, strict=True)]
        single = not pd.api.types.is_list_like(users) or getattr(users, "ndim", 1) == 0
        return lists[0] if single else lists

    def mean_rating(self, users: Any) -> np.ndarray:
        """Return each user's own mean rating: the baseline that predictions should beat."""
        return self._users.mean_ratings[_find(self._users.ids, users, "users")]

    def fold_in(self, ratings: Any, *, device: Device = None) -> "Model":
        """Return a new model that also knows the users in `ratings`. The items stay as they are.

        Each user is solved from their own ratings alone. A user who is already known is replaced, so pass
        their whole history. What a private model then predicts for a user is for that user only.
        """
        device = resolve_device(device, ratings)
        ratings, fit, known = as_ratings(ratings), to_device(self._fit, device), self._users
        n_users, n_items = len(ratings.user_ids), len(fit.item_ids)
        n_bytes = 2 * n_users * fit.unknown_user.covariances.nbytes
        require_memory(n_bytes, f"Folding in {n_users:,} users", "Fold in fewer at a time.", device)

        used = listed = ratings.within(fit.item_ids)
        if fit.receipt is not None:
            # A private model may lack most items. As the unknown item, they still show the user's bias.
            items = fit.item_ids.find(ratings.item_ids).astype(np.int32)[ratings.items] % (n_items + 1)
            used = replace(ratings, items=items, values=ratings.values.clip(fit.scale.low, fit.scale.high))
        values = fit.scale.to_values(used.values).astype(self._fit.items.means.numpy().dtype)
        observed = replace(Observed.by_user(used, values, device), n_columns=n_items + 1)
        side = fit.prior.posterior(observed, fit.prior.features(observed), fit.items, fit.noise)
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
        return Model(self._fit, users)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to a file, for `load_model`. A private model is saved only without users."""
        if self.receipt is not None and len(self._users.ids):
            raise ValueError(
                "This private model has users folded in, and they are not private. Save the model that "
                "private_complete returned, and call fold_in after loading it."
            )
        write_model(path, self._fit, self._users)

    def _positions(self, users: Any, items: Any) -> tuple[np.ndarray, np.ndarray]:
        rows, columns = _find(self._users.ids, users, "users"), _find(self._fit.item_ids, items, "items")
        if len(rows) != len(columns) and 1 not in (len(rows), len(columns)):
            raise ValueError(
                f"There are {len(rows)} users and {len(columns)} items. Give one of each per pair."
            )
        rows, columns = np.broadcast_arrays(rows, columns)
        return rows, columns

    def _values(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        users, items = self._users.side, self._fit.items
        biases = users.biases.numpy()[rows] + items.biases.numpy()[columns]
        return biases + _dots(users.factors, items.factors, rows, columns)


def load_model(path: str | os.PathLike[str]) -> Model:
    """Read a model that `Model.save` wrote. Loading runs no code from the file.

    Raises
    ------
    ValueError
        If the file is damaged, is not a model, or has a newer format.

    Examples
    --------
    >>> import pathlib, tempfile, npm_toolkit as nt
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "model.npz")
    ...     nt.complete((["ann", "bo"], ["007", "007"], [4, 4])).save(path)
    ...     nt.load_model(path).item_ids
    array(['007'], dtype=object)
    """
    return Model(*read_model(path))


def _find(known: Ids, wanted: Any, name: str) -> np.ndarray:
    distinct, positions = encode(wanted, name)
    return known.find(distinct)[positions]


def _dots(left: Tensor, right: Tensor, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return ``left[row] · right[column]`` for each pair."""
    size = 1 + BATCH_CELLS // (1 + left.shape[1])
    batches = zip(torch.tensor(rows).split(size), torch.tensor(columns).split(size), strict=True)
    return torch.cat([left[some].mul_(right[others]).sum(dim=1) for some, others in batches]).numpy()


def _variances(users: Side, items: Side, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return the variance of each pair's prediction, the user and the item being independent."""
    (rows, used_rows), (columns, used_columns) = pd.factorize(rows), pd.factorize(columns)
    users, items = users[torch.from_numpy(used_rows)], items[torch.from_numpy(used_columns)]
    first, second = packed_indices(users.means.shape[1], CPU)
    # A packed entry off the diagonal stands for two.
    repeats = torch.where(first == second, 1, 2)
    user_squares, item_squares = (side.design[:, first] * side.design[:, second] for side in (users, items))
    item_squares += items.covariances * (first > 0)
    from_users = _dots(users.covariances * repeats, item_squares, rows, columns)
    return from_users + _dots(user_squares * repeats, items.covariances, rows, columns)
