"""The arithmetic of predictions and lists."""

import math

import numpy as np
import pandas as pd

from npm_toolkit.data.limits import CACHED_CELLS
from npm_toolkit.recommend.rating_state import Posterior


def dots(left: np.ndarray, right: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return ``left[row] · right[column]`` for each pair."""
    size = 1 + CACHED_CELLS // (1 + left.shape[1])
    products = np.empty(len(rows), np.result_type(left, right))
    for start in range(0, len(rows), size):
        batch = slice(start, start + size)
        np.einsum("ij,ij->i", left[rows[batch]], right[columns[batch]], out=products[batch])
    return products


def variances(users: Posterior, items: Posterior, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return the variance of each pair's prediction, the user and the item being independent."""
    rows, used_rows = pd.factorize(rows)
    columns, used_columns = pd.factorize(columns)
    users = users[used_rows]
    items = items[used_columns]
    first, second = np.triu_indices(users.means.shape[1])
    # A packed entry off the diagonal stands for two.
    repeats = np.where(first == second, 1, 2).astype(users.means.dtype)

    def squares(side: Posterior) -> np.ndarray:
        design = np.insert(side.factors, 0, 1, axis=1)
        return design.take(first, axis=1) * design.take(second, axis=1)

    item_squares = squares(items) + items.covariances * (first > 0)
    from_users = dots(users.covariances * repeats, item_squares, rows, columns)
    return from_users + dots(squares(users) * repeats, items.covariances, rows, columns)


def best_columns(scores: np.ndarray, n: int) -> np.ndarray:
    """Return the columns of each row's `n` highest scores above -inf, best first, then -1 if they run out."""
    height, width = scores.shape
    top = np.full((height, n), -1)
    if not n:
        return top
    # The n-th highest of the groups' maxima is at most the n-th highest score, and leaves few to sort.
    n_groups = math.isqrt(width * n)
    maxima = scores[:, : width - width % n_groups].reshape(height, -1, n_groups).max(axis=1)
    floors = np.partition(maxima, -n, axis=1)[:, -n].clip(min=np.finfo(scores.dtype).min)
    rows, columns = np.divmod(np.flatnonzero(scores >= floors[:, None]), width)
    columns = columns[np.lexsort((-scores[rows, columns], rows))]
    places = np.arange(len(rows)) - np.searchsorted(rows, np.arange(height))[rows]
    kept = places < n
    top[rows[kept], places[kept]] = columns[kept]
    return top
