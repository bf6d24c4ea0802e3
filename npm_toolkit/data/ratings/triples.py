"""Ratings in any accepted form, checked and brought to one form."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from npm_toolkit.data.cells import to_numbers
from npm_toolkit.data.checks import is_tensor
from npm_toolkit.data.frames import as_frame
from npm_toolkit.data.matrix.sparse_checks import checked_sparse
from npm_toolkit.data.ratings.ids import Ids, encode

# Sums of ratings this large still fit a float64.
LARGEST_RATING = 1e250


@dataclass(frozen=True, eq=False)
class Ratings:
    """Distinct (user, item) pairs, sorted by user and then item, as positions in the two lists of ids.

    The value of a repeated pair is the mean of its rows.
    """

    user_ids: Ids
    item_ids: Ids
    users: np.ndarray
    items: np.ndarray
    values: np.ndarray

    def __len__(self) -> int:
        return len(self.values)

    def take(self, kept: np.ndarray) -> "Ratings":
        """Return the ratings that a mask keeps, with the same ids."""
        return Ratings(self.user_ids, self.item_ids, self.users[kept], self.items[kept], self.values[kept])

    def of_users(self, first: int, last: int) -> "Ratings":
        """Return the ratings of the users from position `first` up to `last`."""
        rows = slice(*self.users.searchsorted(np.array([first, last], dtype=self.users.dtype)))
        user_ids = self.user_ids.take(slice(first, last))
        return Ratings(user_ids, self.item_ids, self.users[rows] - first, self.items[rows], self.values[rows])

    def within(self, catalogue: Ids) -> "Ratings":
        """Return the ratings of the catalogue's items, numbered as in the catalogue."""
        items = catalogue.find(self.item_ids).astype(np.int32)[self.items]
        return Ratings(self.user_ids, catalogue, self.users, items, self.values).take(items >= 0)


@dataclass(frozen=True)
class RatingFormat:
    """How to read a caller's data. It comes from arguments and column labels, and never from a cell.

    `positions` are those of a frame's user, item and value columns. With `events`, a row counts as a rating
    of 1 if it has no value, a value above 0, or one of at least `min_rating`. Other rows are dropped.
    """

    positions: tuple[int, ...] = ()
    user_column: str | None = None
    events: bool = False
    min_rating: float | None = None

    def read(self, data: Any) -> Ratings:
        """Read (users, items, values), a long frame, a sparse matrix, or an array with NaN for missing."""
        return _merged(*self.triples(data))

    def triples(self, data: Any) -> tuple[Any, Any, Any]:
        """Return the user, the item and the value of each row that counts."""
        if isinstance(data := as_frame(data), pd.DataFrame):
            data = tuple(data.iloc[:, at] for at in self.positions)
        elif not isinstance(data, tuple):
            data = _matrix_cells(data)
        return self._as_events(*data) if self.events else data

    def _as_events(self, users: Any, items: Any, values: Any = None) -> tuple[Any, Any, Any]:
        if values is None:
            if self.min_rating is not None:
                raise ValueError("min_rating needs a column of ratings, and these events have none.")
            users = users if hasattr(users, "__len__") else list(users)
            return users, items, np.ones(1 if isinstance(users, str) else len(users))
        user_ids, users, item_ids, items, values = checked_triples(users, items, values)
        kept = self.are_events(values)
        users = pd.Categorical.from_codes(users[kept], user_ids.to_numpy())
        items = pd.Categorical.from_codes(items[kept], item_ids.to_numpy())
        return users, items, np.ones(kept.sum())

    def are_events(self, values: np.ndarray) -> np.ndarray:
        if self.min_rating is None and (values < 0).any():
            raise ValueError(
                f"The events hold the value {values.min():g}, which is no count. If these are ratings, pass "
                "min_rating (--min-rating): the least that counts as an event."
            )
        return values > 0 if self.min_rating is None else values >= self.min_rating


def _matrix_cells(matrix: Any) -> tuple[Any, Any, Any]:
    """Return the row, the column and the value of each cell that is stored and not missing."""
    if scipy.sparse.issparse(matrix) or (is_tensor(matrix) and str(matrix.layout) != "torch.strided"):
        cells = checked_sparse(matrix).tocoo()
        return cells.row, cells.col, cells.data
    dense = _as_numbers(matrix)
    users, items = np.nonzero(~np.isnan(dense))
    return users, items, dense[users, items]


def checked_triples(
    users: Any, items: Any, values: Any
) -> tuple[Ids, np.ndarray, Ids, np.ndarray, np.ndarray]:
    """Return the user ids and each row's position in them, the same for items, and the finite values."""
    user_ids, users = encode(users, "users")
    item_ids, items = encode(items, "items")
    values = np.atleast_1d(_as_numbers(values))
    if not users.shape == items.shape == values.shape:
        raise ValueError(
            f"ratings has {len(users)} users, {len(items)} items and values of shape {values.shape}. "
            "Give one of each for every rating."
        )
    if not (usable := np.abs(values) <= LARGEST_RATING).all():
        at = usable.argmin()
        raise ValueError(
            f"The rating by user {user_ids.text[users[at]]!r} of item {item_ids.text[items[at]]!r} is "
            f"{values[at]}. Ratings must be finite, up to {LARGEST_RATING:g}: correct it or leave it out."
        )
    return user_ids, users, item_ids, items, values


def _merged(users: Any, items: Any, values: Any) -> Ratings:
    """Sort the pairs, and merge each repeated one to the mean of its values."""
    user_ids, users, item_ids, items, values = checked_triples(users, items, values)
    shape = len(user_ids), len(item_ids)
    # SciPy sorts the pairs and adds up repeats. The imaginary parts count them.
    sums = scipy.sparse.csr_array((values + 1j, (users, items)), shape=shape).tocoo()
    means = sums.data.real.copy()
    counts = sums.data.imag
    if len(repeated := np.flatnonzero(counts > 1)):
        # Add repeats again in order of size, so that no other row's place can change how they round.
        keys = np.ravel_multi_index((sums.row[repeated], sums.col[repeated]), shape)
        pairs = pd.Index(keys).get_indexer(np.ravel_multi_index((users, items), shape))
        rows = np.flatnonzero(pairs >= 0)
        rows = rows[values[rows].argsort()]
        means[repeated] = np.bincount(pairs[rows], values[rows]) / counts[repeated]
    return Ratings(user_ids, item_ids, sums.row, sums.col, means)


def _as_numbers(values: Any) -> np.ndarray:
    if is_tensor(values):
        values = values.detach().cpu()
        values = values.cdouble() if values.is_complex() else values.double()
    if np.iscomplexobj(values):
        raise ValueError("ratings holds complex values. Pass real numbers.")
    try:
        if isinstance(values, np.ma.MaskedArray):
            return np.where(np.ma.getmaskarray(values), np.nan, values.data).astype(np.float64)
        array = np.asarray(values)
        if array.dtype.kind in "biuf":
            return array.astype(np.float64, copy=False)
        return to_numbers(array.ravel()).reshape(array.shape)
    except (TypeError, ValueError) as error:
        raise ValueError(f"ratings holds a value that is not a number ({error}). Correct it.") from None
