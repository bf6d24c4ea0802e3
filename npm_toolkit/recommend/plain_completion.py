"""Matrix completion without privacy."""

import warnings
from dataclasses import replace
from typing import Literal

import numpy as np
import pandas as pd
import torch

from npm_toolkit.data.checks import check_choice, check_count, check_positive
from npm_toolkit.data.devices import Device, require_memory, resolve_device
from npm_toolkit.data.randomness import Seed, public_rng
from npm_toolkit.data.ratings.triples import Ratings
from npm_toolkit.notices import UnlikeUnitsWarning
from npm_toolkit.reading.rating_input import as_ratings
from npm_toolkit.recommend import altmin, bayes
from npm_toolkit.recommend.not_ratings import MIN_VALUES, check_ratings
from npm_toolkit.recommend.prior import with_users
from npm_toolkit.recommend.rating_model import RatingModel
from npm_toolkit.recommend.rating_state import ItemScales
from npm_toolkit.types import Columns, RatingData


def complete(
    ratings: RatingData,
    rank: int | None = None,
    method: Literal["auto", "altmin"] = "auto",
    *,
    columns: Columns = None,
    standardize: bool = False,
    ridge: bool = True,
    max_coherence: float | None = None,
    max_sweeps: int | None = None,
    seed: Seed = None,
    device: Device = None,
    progress: bool = False,
) -> RatingModel:
    """Fit a low-rank model to the known cells of a matrix. The result is not private.

    Parameters
    ----------
    ratings : tuple, DataFrame, sparse matrix, ndarray or Tensor
        ``(users, items, values)``; a data frame with those columns; a sparse matrix, whose stored entries
        are the ratings; or a dense one with NaN for missing values. A repeated pair counts once, at its mean.
        Times are refused, and clicks or counts give a `NotRatingsWarning`: use `recommender` for those.
    rank : int, optional
        The number of factors. ``"auto"`` treats it as a cap, 24 by default, and fits only biases at 0.
        ``"altmin"`` needs it.
    method : {"auto", "altmin"}
        ``"auto"`` suits noisy ratings on any scale, and has nothing to tune. ``"altmin"`` recovers an exactly
        low-rank matrix, and gives a `ConvergenceWarning` when it has not.
    columns : (user, item, rating), optional
        A data frame's columns for these roles. By default they are found by name, or else by position.
    standardize : bool
        Fit each column (item) in its own unit, for a table that mixes, say, ages and incomes. The model
        still takes and gives values in the table's units. Without it, columns whose spreads differ more
        than tenfold give an `UnlikeUnitsWarning`.
    ridge : bool
        For ``"altmin"``: a ridge that decays with the residual. An ill-conditioned matrix needs it.
    max_coherence : float, optional
        For ``"altmin"``: use smooth orthonormalization to keep the item factors' coherence under this cap.
    max_sweeps : int, optional
        Stop after this many sweeps: by default 100 for ``"auto"`` and 500 for ``"altmin"``.
    seed : int, optional
        Fixes the random start.
    device : str or torch.device, optional
        ``"cpu"`` or ``"cuda"``.
    progress : bool
        Show a progress bar on stderr.

    Returns
    -------
    RatingModel
        It knows every user and item in `ratings`.

    References
    ----------
    "auto": Y. J. Lim and Y. W. Teh, "Variational Bayesian approach to movie rating prediction", KDD Cup and
    Workshop 2007.

    "altmin": M. Hardt, "Understanding alternating minimization for matrix completion", FOCS 2014.

    Examples
    --------
    >>> import numpy as np, npm_toolkit as nt
    >>> table = np.outer([1.0, 2, 3], [1, 2, 3, 4])
    >>> table[2, 3] = np.nan
    >>> nt.complete(table, rank=1, method="altmin", seed=0).predict([2], [3]).round(6)
    array([12.])
    """
    check_choice("method", method, ("auto", "altmin"))
    rng = public_rng(seed)
    device = resolve_device(device, ratings)
    if max_sweeps is not None:
        check_count("max_sweeps", max_sweeps)
    if method == "auto" and (not ridge or max_coherence is not None):
        raise ValueError('ridge and max_coherence belong to method="altmin". Pass that, or remove them.')
    check_ratings(ratings, columns, warn=method == "auto" and not standardize)
    read = as_ratings(ratings, columns)

    if method == "altmin":
        rank = check_altmin(read, rank, max_coherence, device)
    else:
        if rank is None:
            rank = min(bayes.DEFAULT_RANK, len(read.user_ids), len(read.item_ids))
        rank = _check_size(read, rank, 0, torch.float32, device)
        if not standardize:
            warn_of_unlike_units(read)

    scales = item_scales(read, centre=method == "auto") if standardize else None
    fitted = replace(read, values=scales.to_standard(read.values, read.items)) if scales else read
    if method == "altmin":
        sweeps = altmin.altmin_sweeps(fitted, rank, ridge, max_coherence, rng, device)
        fit = altmin.fit_altmin(fitted, sweeps, max_sweeps or altmin.MAX_SWEEPS, progress)
    else:
        fit = bayes.fit_bayes(fitted, rank, max_sweeps or bayes.MAX_SWEEPS, rng, device, progress)
    fit = replace(fit, item_scales=scales)
    return RatingModel(fit, with_users(fit, fit.no_users(), read, device))


def check_altmin(
    ratings: Ratings, rank: int | None, max_coherence: float | None, device: torch.device
) -> int:
    """Refuse settings that AltMin cannot run with, and return the rank."""
    if rank is None:
        raise ValueError('method="altmin" needs the rank of the matrix. Pass rank=, or use method="auto".')
    if max_coherence is not None and check_positive("max_coherence", max_coherence) < 1:
        raise ValueError(f"max_coherence is {max_coherence}, and no basis has a coherence below 1. Raise it.")
    return _check_size(ratings, rank, 1, torch.float64, device)


def _check_size(ratings: Ratings, rank: int, min_rank: int, dtype: torch.dtype, device: torch.device) -> int:
    if not len(ratings):
        raise ValueError("ratings holds no rating. Pass at least one.")
    n_users = len(ratings.user_ids)
    n_items = len(ratings.item_ids)
    rank = check_count("rank", rank, min_rank, min(n_users, n_items), f"{n_users} users, {n_items} items")
    # Up to three copies of the packed covariances are alive at once, and the ratings in both orders.
    n_numbers = 3 * (n_users + n_items) * (rank + 1) * (rank + 2) // 2 + 8 * len(ratings)
    what = f"Completing {n_users:,} × {n_items:,} at rank {rank}"
    require_memory(n_numbers * dtype.itemsize, what, "Lower the rank.", device)
    return rank


# Warn if two columns' spreads differ by this factor: all cells share one noise level, set by the widest.
# No two items' ranges differ so much on a scale of stars, half stars or marks out of ten.
UNLIKE_RATIO = 10
# Among many items, a few are narrow by chance, so the item at this quantile of spread is compared.
NARROW_QUANTILE = 0.1


def item_scales(ratings: Ratings, *, centre: bool) -> ItemScales:
    """Measure each item, and all ratings together for an unknown item.

    Without `centre` the items are only rescaled and never clipped, which keeps a matrix's rank.
    """
    each, pooled = (_measure(ratings.values, by, centre) for by in (ratings.items, 0 * ratings.items))
    return ItemScales(*np.hstack([each, pooled]))


def warn_of_unlike_units(ratings: Ratings) -> None:
    _, spreads, lows, highs = _measure(ratings.values, ratings.items, centre=True)
    items = np.flatnonzero((np.bincount(ratings.items) >= MIN_VALUES) & (lows < highs))
    if not len(items):
        return
    items = items[spreads[items].argsort()]
    narrow = items[int(NARROW_QUANTILE * len(items))]
    wide = items[-1]
    if all(size[wide] > UNLIKE_RATIO * size[narrow] for size in (spreads, highs - lows)):
        names = ratings.item_ids.text
        warnings.warn(
            f'Column "{names[wide]}" spreads {spreads[wide] / spreads[narrow]:,.0f} times as widely as '
            f'column "{names[narrow]}", so narrow columns may be filled worse than by their means. '
            "If their units differ, pass standardize=True (--standardize).",
            UnlikeUnitsWarning,
            stacklevel=3,
        )


def _measure(values: np.ndarray, items: np.ndarray, centre: bool) -> np.ndarray:
    """Return rows of offsets, units, lows and highs, with a column for each item."""
    counts = np.bincount(items)
    lows, highs = pd.Series(values).groupby(items).agg(["min", "max"]).to_numpy().T
    offsets = np.clip(np.bincount(items, values) / counts, lows, highs) if centre else np.zeros(len(counts))
    # Dividing by each item's size first keeps the squares of huge or tiny values finite.
    sizes = np.maximum(abs(lows), abs(highs))
    sizes[sizes == 0] = 1
    spreads = np.sqrt(np.bincount(items, ((values - offsets[items]) / sizes[items]) ** 2) / counts)
    limits = (lows, highs) if centre else (np.full_like(lows, -np.inf), np.full_like(highs, np.inf))
    return np.stack([offsets, sizes * np.where(spreads > 0, spreads, 1), *limits])
