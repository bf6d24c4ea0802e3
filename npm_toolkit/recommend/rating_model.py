"""A model of ratings: predictions with error bars, and folding in new users."""

from statistics import NormalDist
from typing import Any, Self

import numpy as np
import pandas as pd

from npm_toolkit.recommend.model import Model, find
from npm_toolkit.recommend.rating_file import contents, read_sides
from npm_toolkit.recommend.rating_state import Fit, KnownUsers
from npm_toolkit.recommend.scoring import dots, variances
from npm_toolkit.types import Columns, Device, Id, IdList, RatingData

INTERVAL_HALF_WIDTH = NormalDist().inv_cdf(0.95)
# A table's errors have heavier tails. This is the same point of Student's t₅, scaled to variance 1.
TABLE_HALF_WIDTH = 1.561


class RatingModel(Model):
    """A completed matrix, as returned by `complete` and `private_complete`. It predicts ratings.

    An unknown user or item is treated as a typical one with few ratings.
    """

    _KIND = "rating model"
    _fit: Fit
    _users: KnownUsers
    _contents = staticmethod(contents)
    _read_sides = staticmethod(read_sides)

    @property
    def converged(self) -> bool | None:
        """Whether AltMin recovered the matrix. None for other methods."""
        return self._fit.converged

    def summary(self) -> dict[str, Any]:
        """Return a short description as plain data.

        Returns
        -------
        dict
            That of `Model.summary`, with ``rating_range``, ``rating_noise`` and ``converged``.
        """
        scale = self._fit.scale
        units: dict[str, Any] = {
            "rating_range": [scale.low, scale.high] if np.isfinite(scale.low) else None,
            "rating_noise": scale.unit * self._fit.noise**0.5,
        }
        if self._fit.item_scales:
            # No one range or noise level is in every column's unit.
            units = dict.fromkeys(units) | {"standardized": True}
        return super().summary() | units | {"converged": self.converged}

    def predict_interval(self, users: Id | IdList, items: Id | IdList) -> pd.DataFrame:
        """Return the prediction for each (user, item) pair, with its error bar.

        Parameters
        ----------
        users, items : id or sequence of ids
            One of each for every pair. A single user or item pairs with all.

        Returns
        -------
        DataFrame
            A row for each pair: ``prediction``; ``std``, its expected error; ``low`` and ``high``, a 90%
            interval for the rating; and the flags ``unknown_user`` and ``unknown_item``.
        """
        rows, columns = self._positions(users, items)
        values = self._values(rows, columns)
        fit = self._fit
        spread = variances(self._users.side, fit.items, rows, columns)
        deviations = np.sqrt(spread.astype(np.float64).clip(min=0) + fit.noise)
        units = fit.scale.unit * (fit.item_scales.units[columns] if fit.item_scales else 1)
        half_widths = deviations * (TABLE_HALF_WIDTH if self.method == "covariance" else INTERVAL_HALF_WIDTH)
        return pd.DataFrame(
            {
                "prediction": fit.to_ratings(values, columns),
                "std": units * deviations,
                "low": fit.to_ratings(values - half_widths, columns),
                "high": fit.to_ratings(values + half_widths, columns),
                "unknown_user": rows < 0,
                "unknown_item": columns < 0,
            }
        )

    def mean_rating(self, users: Id | IdList) -> np.ndarray:
        """Return each user's own mean rating: the baseline that predictions should beat.

        Parameters
        ----------
        users : id or sequence of ids

        Returns
        -------
        ndarray
            An unknown user gets the mean of all ratings.
        """
        return self._users.mean_ratings[find(self._users.ids, users, "users")]

    def fold_in(self, ratings: RatingData, *, columns: Columns = None, device: Device = None) -> Self:
        """Return a new model that also knows the users in `ratings`. The items stay as they are.

        Each user is solved from their own ratings alone. A user who is already known is replaced, so pass
        their whole history. What a private model then predicts for a user is for that user only.

        Parameters
        ----------
        ratings : tuple, DataFrame, sparse matrix, ndarray or Tensor
            In any form that the fit takes.
        columns : (user, item, rating), optional
            A data frame's columns for these roles.
        device : str or torch.device, optional
            ``"cpu"`` or ``"cuda"``.

        Returns
        -------
        RatingModel
        """
        from npm_toolkit.data.devices import resolve_device
        from npm_toolkit.reading.rating_input import as_ratings
        from npm_toolkit.recommend.prior import with_users

        users = with_users(
            self._fit, self._users, as_ratings(ratings, columns), resolve_device(device, ratings)
        )
        return type(self)(self._fit, users)

    @property
    def _popularity(self) -> np.ndarray:
        if self._fit.popularity is not None:
            return self._fit.popularity
        rated = self._users.rated
        # One folded-in user's history must not shape what a private model tells another.
        if self.receipt is not None or not rated.nnz:
            return self._fit.biases
        return np.bincount(rated.indices, minlength=rated.shape[1])

    def _predictions(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return self._fit.to_ratings(self._values(rows, columns), columns)

    def _scores(self, rows: np.ndarray) -> np.ndarray:
        scores = super()._scores(rows)
        if not self._fit.item_scales:
            return scores
        return self._fit.to_ratings(scores + self._users.side.biases[rows, None], np.arange(scores.shape[1]))

    def _values(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        users = self._users.side
        items = self._fit.items
        biases = users.biases[rows] + items.biases[columns]
        return biases + dots(users.factors, items.factors, rows, columns)
