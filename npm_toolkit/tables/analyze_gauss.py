"""Release the mean and the second moments of prepared rows, and turn them into the table's `Moments`.

The release is "Analyze Gauss" (Dwork, Talwar, Thakurta and Zhang, 2014). The rest is post-processing: the
centre's error is taken off, and clipping is undone as far as released values allow.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import softmax

from npm_toolkit.linalg.subspaces import torch_product
from npm_toolkit.privacy.receipt import Noisy
from npm_toolkit.privacy.rows import ProtectedRows
from npm_toolkit.svd.by_row import automatic
from npm_toolkit.tables.moments import Marginals, Moments
from npm_toolkit.tables.preparation import Preparation


@dataclass(frozen=True)
class CovarianceSettings:
    # The mean takes the share that brings its error to this fraction of a usual row's length.
    mean_error: float = 0.001
    # It takes no more than this.
    mean_share: float = 0.11
    # The most that the columns' variances take, where no covariance is released.
    variances_share: float = 0.1
    # A floor on a variance that is a denominator, beside its expected size. Clear releases may go lower.
    least_variance: float = 0.4
    # A scale counts as not found if its logarithm has a standard error above this.
    unmeasured_error: float = 0.5
    # A histogram of a column's tails shows at least this fraction of the variance of the people in it.
    bin_accuracy: float = 0.85
    # A mean whose noise is under this fraction of the radius is not shrunk.
    exact_mean: float = 0.02
    # With δ = 0 and about a thousand people, it errs as the exponential mechanism does at this d³/k.
    laplace_cubes: float = 800


SETTINGS = CovarianceSettings()
# Where a posterior for a variance is evaluated, in standard deviations.
_GRID = np.linspace(-8, 8, 65)


def pca_method(n_columns: int, k: int, pure: bool) -> str:
    """Return the method that "auto" stands for in a PCA."""
    # Laplace noise grows fast with the columns, and the exponential mechanism's with the components.
    return "covariance" if n_columns**3 <= SETTINGS.laplace_cubes * k else automatic(n_columns, pure)


def release_moments(rows: ProtectedRows, prepared: Preparation) -> Moments:
    """Spend the rest of the budget on the mean and the covariance."""
    mean_share = _mean_share(rows, prepared)
    total, gram = prepared.view(rows).moments(mean_share, rows.remaining - mean_share)
    shift, centred, noise = _centred(prepared, total, gram)
    # Averaging the noise with its transpose halved its variance off the diagonal.
    off_diagonal = noise / math.sqrt(2)
    centred, gains = _unflattened(centred, off_diagonal, prepared)
    marginals, divisors = _marginals(prepared, shift, total.scale, centred.diagonal(), noise * gains)
    factors = np.sqrt(marginals.variance / divisors)
    matrix = centred * np.outer(factors, factors)
    if prepared.standardized:
        np.fill_diagonal(matrix, marginals.variance * marginals.present)
        _fill_categories(matrix, marginals)
    noises = np.sqrt(off_diagonal * gains) * factors
    return Moments(**vars(marginals), matrix=matrix, noise=noises, shift=shift * prepared.scale)


def release_marginals(rows: ProtectedRows, prepared: Preparation) -> tuple[Marginals, Preparation]:
    """Release the means and variances alone, and prepare the rows again with them."""
    share = SETTINGS.variances_share
    if not prepared.standardized:
        # Only their sum is used, which needs little.
        share /= 10
    total, squares = prepared.view(rows).moments(_mean_share(rows, prepared), share, diagonal=True)
    shift, centred, noise = _centred(prepared, total, squares)
    marginals, _ = _marginals(prepared, shift, total.scale, centred, noise)
    error = np.linalg.norm(marginals.mean_error / prepared.scale) / math.sqrt(prepared.lengths.mean_square())
    prepared = replace(prepared, centre=marginals.mean, centre_error=float(error))
    if prepared.standardized:
        scale = marginals.units(True)
        guess = math.sqrt((marginals.variance / scale**2).sum())
        prepared = replace(prepared, scale=scale).measured(rows, guess, 0.5).with_best_radius(rows)
    return marginals, prepared


def _unflattened(matrix: np.ndarray, noise: float, prepared: Preparation) -> tuple[np.ndarray, np.ndarray]:
    """Undo that clipping takes most from the strongest directions. Also return each column's gain."""
    d = len(matrix)
    total = max(float(matrix.trace()), float(abs(matrix).max()))
    squared = torch_product(matrix, matrix) - d * noise**2 * np.eye(d)
    parts = np.clip(squared.diagonal() / np.maximum(matrix.diagonal(), 3 * noise) / total, 0, 1)
    concentration = float(np.clip(squared.trace() / total**2, 0, 1))
    flattening = prepared.lengths.flattening(prepared.radius, concentration)
    overall = 1 + 2 * flattening * concentration
    return (matrix + 2 * flattening / total * squared) / overall, (1 + 2 * flattening * parts) / overall


def _mean_share(rows: ProtectedRows, prepared: Preparation) -> float:
    """A centre that is good already needs less."""
    root = math.sqrt(rows.n_columns)
    most = SETTINGS.mean_share * float(np.clip(3 * prepared.centre_error, 0.2, 1))
    goal = SETTINGS.mean_error * math.sqrt(prepared.lengths.mean_square()) / prepared.radius
    return rows.share_for(root if rows.pure else 1, prepared.count * goal / root, most)


def _centred(prepared: Preparation, total: Noisy, squares: Noisy) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the mean of the prepared rows, their second moments about it, and the noise in those."""
    weight = prepared.count * prepared.lengths.mean_weight(prepared.radius)
    second = squares.value.cpu().numpy()
    shift = total.value.cpu().numpy() / weight
    variance = (total.scale / weight) ** 2
    if len(shift) * variance > (SETTINGS.exact_mean * prepared.radius) ** 2:
        # A mean can be large only along directions in which the second moments are, so those are its prior.
        sizes, axes = np.linalg.eigh(second) if second.ndim == 2 else (second, None)
        # The centre's error may gather along a few axes, but hardly in a few columns.
        slack = 1.5 if axes is None else 4
        sizes = np.maximum(sizes, squares.scale) / weight * min(slack * prepared.centre_error, 1) ** 2
        gains = sizes / (sizes + variance)
        shift = gains * shift if axes is None else axes @ (gains * (shift @ axes))
    centred = second - weight * (np.outer(shift, shift) if second.ndim == 2 else shift**2)
    # Clipping shrank the rows on average, and that much is undone here.
    divisor = prepared.count * prepared.lengths.kept_fraction(prepared.radius)
    return shift, centred / divisor, squares.scale / divisor


def _marginals(
    prepared: Preparation,
    shift: np.ndarray,
    shift_noise: float,
    squares: np.ndarray,
    noise: np.ndarray | float,
) -> tuple[Marginals, np.ndarray]:
    """Return the columns' estimates, and the variance in prepared units to which their covariances belong."""
    ranges, lengths, present = prepared.ranges, prepared.lengths, prepared.present
    mean_error = shift_noise / (prepared.count * lengths.mean_weight(prepared.radius))
    steps = prepared.scale * shift / present
    # A level may have been counted better than this release shows it.
    levels = slice(ranges.n_numeric, None)
    steps[levels] /= 1 + (mean_error * prepared.scale[levels] / prepared.level_error) ** 2
    mean = np.clip(prepared.centre + steps, ranges.low, ranges.high)
    # The mean is no worse than the centre that it started from.
    mean_error = min(mean_error, prepared.centre_error * math.sqrt(lengths.mean_square() / len(mean)))
    moved = lengths.distortion(prepared.radius)
    # The lengths matter only as far as something was clipped.
    length_error = min(lengths.error, 1.5 * (1 / lengths.kept_fraction(prepared.radius) - 1))
    distortion = np.full(len(mean), min(math.hypot(moved, length_error / 2), 0.9))
    found = squares / present
    noises = noise / present
    if prepared.standardized:
        variance, divisors, scale_error, removed = _standardized_variances(prepared, mean, found, noises)
        distortion = np.maximum(distortion, removed)
    else:
        variance = divisors = np.maximum(found, noises)
        scale_error = noises / variance / 2
    marginals = Marginals(
        count=prepared.count,
        mean=mean,
        variance=variance * prepared.scale**2,
        present=present,
        mean_error=mean_error * prepared.scale,
        scale_error=scale_error,
        distortion=distortion,
        total_error=max(math.hypot(length_error, prepared.count_error, moved / 4), 0.75 * lengths.tail_doubt),
        n_levels=ranges.n_levels,
        standardized=prepared.standardized,
    )
    return marginals, divisors


def _standardized_variances(
    prepared: Preparation, mean: np.ndarray, found: np.ndarray, noise: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Join what the preparation expected of each variance with the noisy one `found`, in prepared units.

    Returns the variances, what their covariances are divided by, the errors of the log scales, and the
    part of each variance that lay beyond the clipping.
    """
    d = prepared.ranges.n_numeric
    expected = np.ones(len(mean))
    prior_error = np.full(len(mean), 0.3)
    beyond = np.zeros(len(mean))
    hidden = np.zeros(len(mean))
    rare = np.zeros(len(mean))
    frequencies = np.clip(mean[d:], 0.5 / prepared.count, 1 - 0.5 / prepared.count)
    expected[d:] = frequencies * (1 - frequencies) / prepared.scale[d:] ** 2
    if (columns := prepared.columns) is not None:
        # All scales may be off together, which the columns show better jointly than one by one.
        together = np.clip(found[:d], -2 * noise[:d], 4 + 2 * noise[:d]).mean()
        weight = 1 / (1 + 4 * np.mean(noise[:d] ** 2) / d)
        expected[:d] = np.clip(1 + weight * (together - 1), 0.25, 4)
        prior_error[:d] = np.hypot(prior_error[:d], 1.5 * np.minimum(columns.scale_error, 1))
        length = prepared.lengths.quantile(0.5)
        kept, beyond[:d] = columns.tail_variances(prepared.clip[:d], prepared.radius, length)
        shown = np.maximum(found[:d] * prepared.lengths.kept_fraction(prepared.radius), noise[:d])
        # Variance that no bin accounts for comes from a few people at the limit, who may be much further out.
        has_tails = bool(columns.tail_weights.size) | (columns.rare_size > 0)
        hidden[:d] = has_tails * np.clip(1 - kept / (shown * SETTINGS.bin_accuracy), 0, 1)
        limit = prepared.scale[:d] * np.minimum(prepared.clip[:d], prepared.radius)
        rare[:d] = hidden[:d] * shown * (np.maximum(columns.rare_size / limit, 1) ** 2 - 1)
    seen, error = _posterior(found, noise, expected, prior_error)
    variance = np.maximum(seen, seen * prepared.lengths.kept_fraction(prepared.radius) + beyond)
    least = np.minimum(SETTINGS.least_variance * expected, 6 * noise)
    # A column of rare values is known to show little variance, so it needs less of that floor.
    divisors = np.where(rare > 0, np.maximum(found, least / 3), np.maximum(seen, least))
    # A scale was far too wide if the column has vanished, and far too narrow if most cells were clipped.
    lost = (
        (variance < least)
        | (seen > expected * prepared.clip**2 / 2)
        | (error / 2 > SETTINGS.unmeasured_error)
    )
    removed = np.where(lost, 1.0, np.maximum(1 - seen / variance, hidden).clip(max=0.9))
    variance += rare
    # A level's variance follows from its frequency.
    variance[d:] = expected[d:]
    removed[d:] = np.minimum(removed[d:], 0.9)
    return variance, divisors, error / 2, removed


def _posterior(
    found: np.ndarray, noise: np.ndarray, expected: np.ndarray, prior_error: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return a variance and the error of its logarithm, from a noisy one and a prior with Student's tails."""
    # Half of the points cover the prior, and half the likelihood, which may be far narrower.
    by_prior = expected[:, None] * np.exp(prior_error[:, None] * _GRID)
    by_likelihood = np.maximum(found[:, None] + noise[:, None] * _GRID, noise[:, None] / 100)
    logs = np.log(np.sort(np.hstack([by_prior, by_likelihood])))
    log_prior = -3 * np.log1p(((logs - np.log(expected)[:, None]) / prior_error[:, None]) ** 2 / 5)
    log_likelihood = -(((np.exp(logs) - found[:, None]) / noise[:, None]) ** 2) / 2
    widths = np.minimum(np.gradient(logs, axis=1), prior_error[:, None])
    weights = softmax(log_prior + log_likelihood + np.log(widths + 1e-300), axis=1)
    centre = (weights * logs).sum(axis=1)
    return np.exp(centre), np.sqrt((weights * (logs - centre[:, None]) ** 2).sum(axis=1))


def _fill_categories(matrix: np.ndarray, marginals: Marginals) -> None:
    """The covariances of one category's levels follow from their frequencies."""
    stop = len(matrix)
    for size in reversed(marginals.n_levels):
        levels = slice(stop - size, stop)
        frequencies = marginals.mean[levels] / max(marginals.mean[levels].sum(), 1)
        matrix[levels, levels] = np.diag(frequencies) - np.outer(frequencies, frequencies)
        stop -= size
