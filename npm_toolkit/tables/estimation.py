"""From measurements to a table's moments. Every function here is pure post-processing.

The second moments are centred, and the variance that clipping removed is restored. Each column's mean and
variance are then averaged with the estimates from `cells.py`, which row clipping does not bias. Last, the
indicators of missing values turn the covariance of the filled rows into pairwise covariances.
"""

import math
from dataclasses import replace

import numpy as np

from npm_toolkit.linalg.subspaces import torch_product
from npm_toolkit.tables.measurements import Measurements
from npm_toolkit.tables.moments import Marginals, Moments, categories
from npm_toolkit.tables.preparation import Preparation

# A mean whose noise is under this fraction of the radius is not shrunk.
_EXACT_MEAN = 0.02
# The prior standard deviation of the correlation between an indicator of missing values and any column.
_MARK_CORRELATION = 0.5
# With less noise than this, the variance of a standardized column, about 1, should be clearly visible.
_CLEAR_NOISE = 0.08


def estimate_marginals(measured: Measurements) -> Marginals:
    """Estimate each column's mean and variance from the diagonal of the second moments."""
    shift, squares, noise = _centred(measured)
    return _marginals(measured, shift, squares, noise)[0]


def estimate_moments(measured: Measurements) -> Moments:
    """Estimate the means and covariances."""
    prepared = measured.prepared
    d = len(prepared.present)
    shift, centred, noise = _centred(measured)
    centred, gains = _unflattened(centred, noise, prepared)
    marginals, shown = _marginals(
        measured, shift[:d], centred.diagonal()[:d], math.sqrt(2) * noise * gains[:d]
    )
    factors = np.sqrt(marginals.variance / shown)
    noises = noise * np.sqrt(np.outer(gains, gains))[:d, :d]
    pairs = shifts = None
    matrix = centred[:d, :d]
    if prepared.marked.size:
        matrix, pairs, shifts = _pairwise(prepared, marginals, centred, noise)
        noises /= pairs
    moments = Moments(
        **vars(marginals),
        matrix=matrix * np.outer(factors, factors),
        noise=noises * np.outer(factors, factors),
        pairs=pairs,
        pair_shifts=shifts,
    )
    if prepared.standardized:
        np.fill_diagonal(moments.matrix, marginals.variance)
    _constrain_categories(moments)
    return moments


def recentred(prepared: Preparation, marginals: Marginals) -> Preparation:
    """Return the preparation about the estimated means, and with the estimated scales if it standardizes."""
    error = np.linalg.norm(marginals.mean_noise / prepared.scale) / math.sqrt(prepared.lengths.mean_square())
    scale = marginals.units(True) if prepared.standardized else prepared.scale
    return replace(
        prepared, centre=marginals.mean, scale=scale, centre_error=min(float(error), prepared.centre_error)
    )


def _centred(measured: Measurements) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the mean of the prepared rows, their second moments about it, and the noise in those."""
    prepared, second = measured.prepared, measured.second
    weight = prepared.count * prepared.lengths.mean_weight(prepared.radius)
    shift = measured.first / weight
    variance = (measured.first_noise / weight) ** 2
    if len(shift) * variance > (_EXACT_MEAN * prepared.radius) ** 2:
        # Shrink the mean under a Gaussian prior whose covariance is proportional to the second moments.
        sizes, axes = np.linalg.eigh(second) if second.ndim == 2 else (second, None)
        # The prior is wider along eigenvectors than along columns, since the centre's error gathers there.
        slack = 1.5 if axes is None else 4
        sizes = np.maximum(sizes, measured.second_noise) / weight * min(slack * prepared.centre_error, 1) ** 2
        gains = sizes / (sizes + variance)
        shift = gains * shift if axes is None else axes @ (gains * (shift @ axes))
    centred = second - weight * (np.outer(shift, shift) if second.ndim == 2 else shift**2)
    # Dividing by the kept fraction restores the total variance that clipping removed.
    divisor = prepared.count * prepared.lengths.kept_fraction(prepared.radius)
    return shift, centred / divisor, measured.second_noise / divisor


def _unflattened(matrix: np.ndarray, noise: float, prepared: Preparation) -> tuple[np.ndarray, np.ndarray]:
    """Undo clipping's bias against strong directions: C + 2ηC²/tr C, rescaled. Also return columns' gains."""
    d = len(matrix)
    if not prepared.lengths.flattening(prepared.radius, 0):
        return matrix, np.ones(d)
    total = max(float(matrix.trace()), float(abs(matrix).max()))
    squared = torch_product(matrix, matrix) - d * noise**2 * np.eye(d)
    parts = np.clip(squared.diagonal() / np.maximum(matrix.diagonal(), 3 * noise) / total, 0, 1)
    concentration = float(np.clip(squared.trace() / total**2, 0, 1))
    flattening = prepared.lengths.flattening(prepared.radius, concentration)
    overall = 1 + 2 * flattening * concentration
    return (matrix + 2 * flattening / total * squared) / overall, (1 + 2 * flattening * parts) / overall


def _marginals(
    measured: Measurements, shift: np.ndarray, squares: np.ndarray, noise: np.ndarray | float
) -> tuple[Marginals, np.ndarray]:
    """Return the columns' estimates, and the clipped rows' denoised variances in prepared units."""
    prepared = measured.prepared
    lengths, present, scale, cells = prepared.lengths, prepared.present, prepared.scale, prepared.cells
    kept = lengths.kept_fraction(prepared.radius)
    weight = lengths.mean_weight(prepared.radius)
    # Filling a missing value with the centre adds to the variance if the centre is not the mean.
    found = squares / present - (1 - present) * (shift / present) ** 2
    noises = noise / present * np.ones(len(found))
    variance = shown = np.maximum(found, noises)
    # People too few to show in the lengths' histogram are assumed to lose radius² each to clipping.
    hidden = lengths.unseen * (prepared.radius < prepared.longest)
    reach = prepared.radius / math.sqrt(lengths.mean_square())
    unseen = hidden * reach**2 * variance
    unmeasured = np.zeros(len(found), bool)
    if cells is not None:
        expected = cells.variance / scale**2
        variance, shown = _joined_variances(
            found, noises, expected, cells.variance_error / scale**2, 1 - kept
        )
        unseen = np.maximum(unseen, cells.unseen / scale**2)
        # A numeric column counts as unmeasured if its variance is under 2 × noise, though the noise is small.
        vanished = (
            (found < 2 * noises)
            & (noises < _CLEAR_NOISE)
            & (np.arange(len(found)) < prepared.ranges.n_numeric)
        )
        unmeasured = np.isinf(cells.mean_bias) | vanished
    removed = np.maximum(variance - kept * shown, abs(variance - shown)).clip(max=variance)

    mean = prepared.centre + scale * shift / present
    mean_noise = np.hypot(measured.first_noise / (prepared.count * weight), shift * prepared.count_error)
    mean_noise *= scale / present
    # By Cauchy-Schwarz, clipping moves a mean by at most √(lost weight × removed variance).
    mean_bias = scale * np.hypot(np.sqrt((1 - weight) * removed), hidden * reach * np.sqrt(variance))
    unshrunk = prepared.centre + scale * measured.first[: len(mean)] / (prepared.count * weight * present)
    plain = np.stack([unshrunk, mean_noise, mean_bias])
    if cells is not None:
        plain = np.stack([cells.mean, cells.mean_noise, cells.mean_bias]) if not prepared.sampled else plain
        # Both estimates miss the values beyond the range to which the cells were clamped.
        mean_bias = np.hypot(mean_bias, cells.cut_off)
        ours = mean_noise**2 + mean_bias**2
        trust = ours / (ours + cells.mean_noise**2)
        mean = trust * cells.mean + (1 - trust) * unshrunk
        mean_noise = np.hypot(trust * cells.mean_noise, (1 - trust) * mean_noise)
        mean_bias = (1 - trust) * mean_bias + cells.mean_bias
    else:
        # Shrinking toward the centre is a bias, which releases that share a public centre have in common.
        mean_bias = np.hypot(mean_bias, mean - unshrunk)
    ranges = prepared.ranges
    mean = np.clip(mean, ranges.low, ranges.high)
    own = variance * scale**2
    for levels in categories(len(mean), ranges.n_levels):
        mean_bias[levels] = mean_bias[levels].mean()
    _constrain_levels(mean, mean_noise, own, ranges.n_levels)
    with np.errstate(invalid="ignore"):
        # Bhatia-Davis: variance ≤ (mean − low)(high − mean), for the most favourable mean within its noise.
        middle = np.clip((ranges.low + ranges.high) / 2, mean - mean_noise, mean + mean_noise)
        own = np.fmin(own, (middle - ranges.low) * (ranges.high - middle)).clip(
            min=np.finfo(float).tiny ** 0.25
        )
    share = own / (variance * scale**2)
    # The error of the lengths' histogram cannot exceed the correction for clipping, 1/kept − 1.
    total_error = math.hypot(min(lengths.error, 1 / kept - 1), prepared.count_error)
    marginals = Marginals(
        count=prepared.count,
        mean=mean,
        variance=own,
        present=present,
        mean_noise=mean_noise,
        mean_bias=mean_bias,
        plain=plain,
        removed=removed * share * scale**2,
        unseen=unseen * scale**2,
        unmeasured=unmeasured,
        total_error=total_error,
        n_levels=ranges.n_levels,
        standardized=prepared.standardized,
    )
    return marginals, shown


def _joined_variances(
    found: np.ndarray, noise: np.ndarray, expected: np.ndarray, error: np.ndarray, loss: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's variance, and that of its clipped rows without their noise.

    `expected` comes from the column's own cells with this `error`, and `found` from the clipped rows with
    this `noise`. They also differ by the column's loss to clipping, with deviation `loss` × `expected`.
    If the gap exceeds two standard errors, the known noise is kept and the other errors are widened.
    """
    gap = expected - found
    # Clipping cannot add much variance.
    own_loss = (loss * np.where(gap > 0, expected, expected / 2)) ** 2
    others = np.maximum(error**2 + own_loss, gap**2 / 4 - noise**2)
    shown = np.maximum(found + gap * noise**2 / (noise**2 + others), np.minimum(noise, expected / 2))
    variance = shown + (expected - shown) * own_loss / (own_loss + error**2 + np.finfo(float).tiny)
    return np.maximum(variance, shown * (1 - loss)), shown


def _constrain_levels(
    mean: np.ndarray, noise: np.ndarray, variance: np.ndarray, n_levels: tuple[int, ...]
) -> None:
    """Make each category's shares add up to 1, and give each level the variance of its share."""
    for levels in categories(len(mean), n_levels):
        shares = mean[levels] + (1 - mean[levels].sum()) * noise[levels] ** 2 / np.sum(noise[levels] ** 2)
        mean[levels] = shares.clip(min=0) / shares.clip(min=0).sum()
        noise[levels] *= np.sqrt(1 - noise[levels] ** 2 / np.sum(noise[levels] ** 2))
    levels = slice(len(mean) - sum(n_levels), None)
    variance[levels] = np.maximum(mean[levels] * (1 - mean[levels]), np.minimum(noise[levels], 1 / 4) / 2)


def _constrain_categories(moments: Moments) -> None:
    """A category's levels add up to 1, so their covariances with any column add up to 0."""
    matrix, noise = moments.matrix, moments.noise
    for levels in categories(len(matrix), moments.n_levels):
        parts = noise.diagonal()[levels] / noise.diagonal()[levels].sum()
        for values, errors in (matrix, noise), (matrix.T, noise.T):
            values[levels] -= np.outer(parts, values[levels].sum(axis=0))
            errors[levels] *= np.sqrt(1 - parts)[:, None]
        shares = moments.mean[levels]
        matrix[levels, levels] = -np.outer(shares, shares)
        np.fill_diagonal(matrix[levels, levels], moments.variance[levels])
        # Within a category the covariance is −pᵢpⱼ, so its error comes from the shares p alone.
        moved = np.outer(shares, moments.mean_noise[levels])
        noise[levels, levels] = np.hypot(moved, moved.T) / math.sqrt(2)
        np.fill_diagonal(noise[levels, levels], moments.mean_noise[levels] / 2)


def _pairwise(
    prepared: Preparation, marginals: Marginals, centred: np.ndarray, noise: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the pairwise covariances in prepared units, the pairs' shares, and the shifts of their means."""
    present = prepared.present
    d = len(present)
    has_mark = prepared.mark_of >= 0
    marks = d + prepared.mark_of
    spreads = np.sqrt(present * (1 - present))
    means = present * (marginals.mean - prepared.centre) / prepared.scale

    def shrunk(covariances: np.ndarray, error: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        prior = (_MARK_CORRELATION * np.outer(sizes, spreads)) ** 2
        return has_mark * covariances * prior / (prior + error**2)

    unit = prepared.mark_scale[prepared.mark_of] * has_mark + ~has_mark
    of_marks = shrunk(
        centred[np.ix_(marks, marks)] * np.outer(unit, unit), noise * np.outer(unit, unit), spreads
    )
    with_marks = shrunk(
        centred[:d, marks] * unit, noise * unit, np.sqrt(marginals.variance * present) / prepared.scale
    )
    most = np.minimum.outer(present, present)
    least = np.maximum(np.add.outer(present, present) - 1, most * present.min() / 10)
    pairs = np.clip(np.outer(present, present) + of_marks, least, most)
    together = np.equal.outer(prepared.mark_of, prepared.mark_of)
    pairs[together] = most[together]
    pair_means = np.where(
        together, (means / present)[:, None], (np.outer(means, present) - with_marks) / pairs
    )
    matrix = (centred[:d, :d] + np.outer(means, means)) / pairs - pair_means * pair_means.T
    return matrix, pairs, (pair_means - (means / present)[:, None]) * prepared.scale[:, None]
