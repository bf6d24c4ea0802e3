"""Measure each column separately, so that clipping a long row does not bias the other columns.

A numeric cell is clamped to the range that `columns.py` found for it. A category's levels are counted.
"""

import math
from dataclasses import dataclass

import numpy as np

from npm_toolkit.privacy.row_sums import POINT_STEPS
from npm_toolkit.privacy.rows import ProtectedRows
from npm_toolkit.tables.bounds import Ranges
from npm_toolkit.tables.columns import Columns
from npm_toolkit.tables.moments import CLEAR, Z_95
from npm_toolkit.tables.plan import PLAN

# If noise / people exceeds _USEFUL, the share falls as (_USEFUL × people / noise)², to help the covariance.
_USEFUL = 0.03
# The relative error of the variance from `columns.py` that is due to its model, and not to noise.
_MISFIT = 0.5
# A range, scaled to [0, 1], has missed the values if their mean squared distance from one end exceeds this.
_AT_THE_END = 0.85


@dataclass(frozen=True, eq=False)
class Cells:
    """For each column, over the people who have it: fields of `Marginals` and `Columns`, and their errors."""

    present: np.ndarray
    mean: np.ndarray
    mean_noise: np.ndarray
    mean_bias: np.ndarray
    variance: np.ndarray
    variance_error: np.ndarray
    unseen: np.ndarray
    cut_off: np.ndarray


def measure_cells(
    rows: ProtectedRows, ranges: Ranges, columns: Columns | None, n: float, n_error: float
) -> Cells:
    """Release each column's moments. `n` is the released count, and `n_error` its relative error."""
    d = ranges.n_numeric
    n_variables = d + len(ranges.n_levels)
    sensitivity = n_variables if rows.pure else math.sqrt(n_variables)
    most = PLAN.cells * min(_USEFUL * n / rows.noise_scale(sensitivity, PLAN.cells), 1) ** 2
    share = rows.share_for(sensitivity, n * PLAN.enough, max(most, PLAN.cells / 5)) / n_variables
    parts = []
    if columns is not None:
        parts.append(_numbers(rows, ranges, columns, n, n_error, share * d))
    if ranges.n_levels:
        parts.append(levels(rows, ranges, n, n_error, share * len(ranges.n_levels)))
    return Cells(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))


def present_numbers(rows: ProtectedRows, ranges: Ranges, n: float, share: float) -> np.ndarray:
    """Release the fraction of the people who have each numeric column."""
    scaling = ranges.scaling(ranges.anchor, np.ones(rows.n_columns), rows.device)
    sums, noise = rows.cell_moments(scaling, ranges.n_numeric, share)
    return _present(sums[:, 2].cpu().numpy() / n, noise / n)


def levels(rows: ProtectedRows, ranges: Ranges, n: float, n_error: float, share: float) -> Cells:
    """Release each level's count. People at none of a category's several levels did not answer."""
    d = ranges.n_numeric
    # The numeric columns are clamped to one value, so that only the categories lengthen a row.
    clip = np.where(np.arange(rows.n_columns) < d, 0.0, np.inf)
    scaling = ranges.scaling(ranges.anchor, np.ones(rows.n_columns), rows.device, clip)
    counts, noise = rows.scaled(scaling, math.sqrt(len(ranges.n_levels))).total(share, "levels")
    counts, noise = counts[d:].cpu().numpy() / n, noise / n
    sizes = np.array(ranges.n_levels)
    unanswered = (1 - np.add.reduceat(counts, sizes.cumsum() - sizes)) * (sizes > 1)
    present = _present(unanswered, np.hypot(noise * np.sqrt(sizes), n_error)).repeat(sizes)
    shares = counts / present
    errors = np.hypot(noise / present, shares * n_error * (sizes == 1).repeat(sizes))
    possible = shares.clip(errors.clip(max=0.5), 1 - errors.clip(max=0.5))
    nothing = np.zeros(len(shares))
    return Cells(present, shares, errors, nothing, possible * (1 - possible), errors, nothing, nothing)


def _present(missing: np.ndarray, noise: np.ndarray | float) -> np.ndarray:
    return np.clip(1 - missing * (missing > CLEAR * noise), np.minimum(CLEAR * noise, 1), 1)


def _numbers(
    rows: ProtectedRows, ranges: Ranges, columns: Columns, n: float, n_error: float, share: float
) -> Cells:
    d = ranges.n_numeric
    middle = (columns.low + columns.high) / 2
    # If a column's bounds are equal, every cell lies at the middle, so any width gives the same sums.
    half = np.where(columns.high > columns.low, (columns.high - columns.low) / 2, 1)
    padded = np.r_[middle, ranges.anchor[d:]], np.r_[half, np.ones(rows.n_columns - d)]
    sums, scale = rows.cell_moments(ranges.scaling(*padded, rows.device), d, share)
    first, complement, missing = sums.cpu().numpy().T / n
    present = _present(missing, scale / n) if rows.schema.allows_missing else np.ones(d)
    # The divisor n × present has the error of the count and that of the missing share.
    divisor_error = np.hypot(n_error, scale / n * rows.schema.allows_missing) / present
    noise = scale / n / present
    place = first / present
    square = 1 - complement / present
    variance = square - place.clip(-1, 1) ** 2 + noise**2
    error = (
        np.sqrt(noise**2 * (1 + 4 * place**2) + (divisor_error * (1 - square + 2 * place**2)) ** 2)
        + 1 / POINT_STEPS
    )
    variance, error = half**2 * variance, half**2 * error
    # Values that fill the range, and spread far wider than they seemed to, go on beyond it.
    spills = variance - Z_95 * error > np.maximum(2 * columns.scale**2, (half / CLEAR) ** 2)
    # Use the variance from `columns.py` as a prior, which dominates where this release is mostly noise.
    expected = columns.scale**2
    prior = expected * np.hypot(_MISFIT, 2 * columns.scale_error.clip(max=1))
    prior = np.maximum(prior, np.sqrt(((variance - expected) ** 2 / 9 - error**2).clip(min=0)))
    trust = prior**2 / (prior**2 + error**2)
    variance = np.maximum(expected + trust * (variance - expected), np.minimum(error, expected) / 4)

    is_open = np.stack([columns.low > ranges.low[:d], columns.high < ranges.high[:d]])
    at_ends = (square + np.outer([-2, 2], place) + 1) / 4
    mean_bias = np.where(
        (((at_ends > _AT_THE_END) | spills) & is_open).any(axis=0), np.inf, columns.mean_bias
    )
    mean_noise = half * np.hypot(noise, place * divisor_error) + half / POINT_STEPS
    return Cells(
        present,
        middle + half * place,
        mean_noise,
        mean_bias,
        variance,
        error * np.sqrt(trust),
        columns.unseen,
        columns.cut_off,
    )
