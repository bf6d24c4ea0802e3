"""Check the form of a caller's ratings or events, and say how they are to be read."""

import math
import warnings
from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np
import scipy.sparse

from npm_toolkit.data.checks import is_tensor
from npm_toolkit.data.frames import as_frame
from npm_toolkit.data.limits import check_side, require_host_memory
from npm_toolkit.data.ratings.ids import Ids, encode
from npm_toolkit.data.ratings.triples import RatingFormat, Ratings
from npm_toolkit.reading.roles import Roles, event_roles, rating_roles
from npm_toolkit.types import Columns

# Every column of a matrix, rated or not, gets an id as text and a place in a model.
_COLUMN_BYTES = 512


def rating_format(data: Any, columns: Columns = None, *, private: bool = False) -> RatingFormat:
    """Return how to read a caller's ratings."""
    data = as_frame(data)
    _check_form(data, "ratings", "(users, items, values)", sizes=(3,))
    if isinstance(data, np.ndarray) and data.shape[1] == 3 and _look_like_triples(data):
        message = "ratings was read as users by 3 items. For rows of triples, pass tuple(array.T)."
        warnings.warn(message, stacklevel=4)
    return RatingFormat(*_frame_columns(data, columns, rating_roles, private))


def event_format(
    data: Any, columns: Columns = None, min_rating: float | None = None, *, private: bool = False
) -> RatingFormat:
    """Return how to read a caller's events."""
    if min_rating is not None and not (isinstance(min_rating, Real) and math.isfinite(min_rating)):
        raise ValueError(f"min_rating must be a finite number, not {min_rating!r}.")
    data = as_frame(data)
    _check_form(data, "events", "(users, items) or (users, items, counts)", sizes=(2, 3))
    if isinstance(data, np.ndarray) and data.shape[1] == 2 and data.max(initial=0) > 1:
        raise ValueError("events is an array of two columns. For rows of pairs, pass tuple(array.T).")
    positions, user_column = _frame_columns(data, columns, event_roles, private)
    return RatingFormat(positions, user_column, events=True, min_rating=min_rating)


def as_ratings(data: Any, columns: Columns = None) -> Ratings:
    """Read ratings in any accepted form, without privacy."""
    data = as_frame(data)
    return rating_format(data, columns).read(data)


def matrix_columns(data: Any) -> Ids | None:
    """Return the ids of all columns if `data` is a matrix. This reads only its shape."""
    if not _is_matrix(data):
        return None
    _check_shape(data)
    return encode(np.arange(data.shape[1]), "columns")[0]


def _check_form(data: Any, name: str, tuples: str, sizes: tuple[int, ...]) -> None:
    if _is_matrix(data):
        _check_shape(data)
    elif isinstance(data, tuple):
        if len(data) not in sizes:
            raise ValueError(f"{name} is a tuple of {len(data)}. Pass {tuples}.")
    elif not hasattr(data, "columns"):
        raise TypeError(
            f"{name} must be a tuple {tuples}, a data frame, a sparse matrix or an array with NaN for "
            f"missing values, not {type(data).__name__}."
        )


def _check_shape(ratings: Any) -> None:
    if ratings.ndim != 2 or ratings.shape[1] == 0:
        raise ValueError(
            f"ratings has shape {tuple(ratings.shape)}. Pass a matrix with a row for each user and at least "
            "one column."
        )
    check_side(n_columns := ratings.shape[1], "columns")
    advice = "Pass the ratings as (users, items, values), where only the items in use count."
    require_host_memory(n_columns * _COLUMN_BYTES, f"A matrix of {n_columns:,} items", advice)


def _is_matrix(ratings: Any) -> bool:
    return is_tensor(ratings) or isinstance(ratings, np.ndarray) or scipy.sparse.issparse(ratings)


def _look_like_triples(array: np.ndarray) -> bool:
    """Say whether no cell is missing, and the first two columns hold many whole numbers, as ids would."""
    if array.dtype.kind not in "iuf" or np.ma.is_masked(array) or np.isnan(array).any():
        return False
    ids = np.asarray(array[:, :2])
    return bool((ids == ids.round()).all() and len(np.unique(ids)) > 11)


def _frame_columns(
    data: Any, columns: Columns, find: Callable[..., Roles], private: bool
) -> tuple[tuple[int, ...], str | None]:
    """Return the positions of a frame's roles, and the name of its user column. Other data have neither."""
    if hasattr(data, "columns"):
        roles = find(data.columns, columns, private=private)
        return roles.positions, roles.names[0]
    if columns is not None:
        raise ValueError(f"columns= is for a data frame, not a {type(data).__name__}. Remove it.")
    return (), None
