"""Means, shares and deviations with intervals, for all the people or for each level of a category."""

import numpy as np
import pandas as pd

from npm_toolkit.tables.moments import Z_95, Moments

# The degrees of freedom in the Wishart model of the variance that clipping removed from one level.
_LEVEL_FREEDOM = 8


def described(moments: Moments, limits: np.ndarray, sampling: bool) -> pd.DataFrame:
    """Return a row for each column. `limits` has each one's least and greatest possible value."""
    reach = Z_95 * moments.mean_error(sampling)
    return _frame(moments.present, moments.mean, reach, moments.variance, limits)


def described_by(
    moments: Moments, levels: list[int], limits: np.ndarray, sampling: bool
) -> list[pd.DataFrame]:
    """Return a frame like that of `described` for the people at each of one category's `levels`.

    A level of share p has the mean m + c/p, for the column's mean m and its covariance c with the level.
    Second moments give only one deviation for all the levels: the pooled one within them.
    """
    d = len(moments.mean)
    pairs = np.ones((d, d)) if moments.pairs is None else moments.pairs
    shifts = np.zeros((d, d)) if moments.pair_shifts is None else moments.pair_shifts
    share_errors = moments.mean_error(sampling=False)[levels, None]
    shares = np.maximum(moments.mean[levels, None] + shifts[levels], share_errors)
    offsets = moments.matrix[levels] / shares
    within = np.maximum(moments.variance - (shares * offsets**2).sum(axis=0), moments.noise.diagonal())
    within = np.minimum(within, moments.variance)
    errors = moments.errors(moments.matrix, np.ones(d), sampling=False).entry_variances()
    frames = []
    for level, share, offset, share_error in zip(levels, shares, offsets, share_errors, strict=True):
        variance = errors[level] + (offset * share_error) ** 2
        variance = variance / share**2 + moments.mean_error(sampling=False) ** 2
        # The variance that clipping removed from a column may be concentrated in a few levels.
        variance += (
            (moments.removed + moments.unseen)
            * moments.removed[level]
            / moments.variance[level]
            * (1 / share - 1)
            / _LEVEL_FREEDOM
        )
        variance += sampling * within / (moments.count * pairs[level] * share)
        reach = Z_95 * np.sqrt(variance) * widening(share_error / share)
        present = (
            pairs[level] * share / (moments.present[level] * np.maximum(moments.mean[level], share_error))
        )
        frames.append(_frame(present, moments.mean + shifts[:, level] + offset, reach, within, limits))
    return frames


def widening(relative_error: np.ndarray) -> np.ndarray:
    """Return 1/√(1 − (1.96r)²): how much wider Fieller's interval is if a divisor has relative error r.

    The result is infinite once the divisor's own interval contains 0.
    """
    with np.errstate(divide="ignore"):
        return 1 / np.sqrt((1 - (Z_95 * relative_error) ** 2).clip(min=0))


def _frame(
    present: np.ndarray, mean: np.ndarray, reach: np.ndarray, variance: np.ndarray, limits: np.ndarray
) -> pd.DataFrame:
    low, high = limits.T
    mean = np.clip(mean, low, high)
    columns = {
        "missing": np.clip(1 - present, 0, 1),
        "mean": mean,
        "low": np.maximum(mean - reach, low),
        "high": np.minimum(mean + reach, high),
        "std": np.minimum(np.sqrt(variance), (high - low) / 2),
    }
    return pd.DataFrame(columns)
