"""A private model of a table whose columns have units of their own. It reads released values only.

The table is released as `PrivateCovariance` does it, with pairwise covariances. A missing cell is predicted
by its conditional mean under a Gaussian with those moments. That Gaussian is stored as a factor model, so
that folding in, error bars and saving are those of any rating model.
"""

import math
import warnings
from dataclasses import replace

import numpy as np
import torch

from npm_toolkit.conventions import STATISTIC_SHARE
from npm_toolkit.notices import MostlyNoiseWarning
from npm_toolkit.privacy.user_table import ProtectedTable
from npm_toolkit.recommend.bayes import DEFAULT_RANK
from npm_toolkit.recommend.plain_completion import NARROW_QUANTILE
from npm_toolkit.recommend.rating_mechanism import as_fit, fit_without_items, model_of
from npm_toolkit.recommend.rating_state import Fit, ItemScales, Scale
from npm_toolkit.storage.public_receipt import receipt_of
from npm_toolkit.svd.by_row import require_square
from npm_toolkit.svd.lengths import NO_LIMIT
from npm_toolkit.tables.bounds import Ranges
from npm_toolkit.tables.estimation import estimate_moments
from npm_toolkit.tables.filling import precision_of
from npm_toolkit.tables.measurements import Measurements, measure
from npm_toolkit.tables.moments import Z_95, Moments, warn_of_unmeasured
from npm_toolkit.tables.preparation import prepare
from npm_toolkit.tables.spectrum import Spectrum
from npm_toolkit.tensors import to_numpy

# A column is narrow if the mean of its points on the circle is longer than this. Ratings give 0.5 to 0.7.
_NARROW = 0.8
# No scale of stars, marks or percentages is wider.
_WIDEST_SCALE = 100


def has_unlike_columns(users: ProtectedTable, scale: Scale) -> bool:
    """Release how far each column spreads, and say whether many are narrow beside all values together.

    `scale` has the released mean and spread of all values. Where noise hides the answer, its range decides.
    """
    # Two deviations to either side cover three quarters of the circle, so that the ends do not meet.
    scores = users.rescaled(scale.offset, scale.unit, (scale.low, scale.high))
    angles = scores.rescaled(0, 8 / (3 * math.pi), (-2, 2))
    sums, noise = angles.circle_sums(STATISTIC_SHARE)
    squares = to_numpy(sums / noise) ** 2
    weights = np.array([1, 1, -(_NARROW**2)])
    # In units of the noise, a squared sum has the mean μ² + 1 and the variance 4μ² + 2.
    excess = (squares - 1) @ weights
    variances = (4 * (squares - 1).clip(min=0) + 2) @ weights**2
    doubt = Z_95 if scale.high - scale.low <= _WIDEST_SCALE else -Z_95
    on_the_whole = excess.sum() > doubt * math.sqrt(variances.sum())
    # A few narrow columns among wide ones must each stand out, beyond the largest of d Gaussians.
    is_narrow = excess > (Z_95 + math.sqrt(2 * math.log(len(excess)))) * np.sqrt(variances)
    return bool(on_the_whole or is_narrow.mean() >= NARROW_QUANTILE)


def fit_table(users: ProtectedTable, limits: Scale | None, rank: int | None, note: str) -> Fit:
    """Spend the rest of the budget on the table's moments. Its cells are clipped to any `limits`."""
    d = len(users.catalogue)
    if not d:
        return replace(fit_without_items(users, limits or Scale(0.0, 1.0)), receipt=receipt_of(users, note))
    low, high = (limits.low, limits.high) if limits else (-math.inf, math.inf)
    notes = [note, f"Values were clipped to [{low:g}, {high:g}]."] if limits else [note]
    rows = users.rescaled(0, 1, (max(low, -NO_LIMIT), min(high, NO_LIMIT))).as_rows()
    require_square(rows, "List fewer items, or pass standardize=False if all have one scale.")
    ranges = Ranges(np.full(d, low), np.full(d, high))
    measured = measure(rows, prepare(rows, ranges, standardize=True, method="covariance"))
    moments = estimate_moments(measured)
    spreads = np.sqrt(moments.variance)
    means, errors = _means(measured)
    unmeasured = moments.unmeasured | (errors > spreads)
    warn_of_unmeasured(users.catalogue.to_numpy()[unmeasured].tolist())
    if unmeasured.mean() >= 1 / 2:
        message = "Most columns' values were not found, so the predictions are mostly noise."
        warnings.warn(f"{message} More rows or a larger epsilon would help.", MostlyNoiseWarning, 3)

    rank = min(DEFAULT_RANK if rank is None else rank, d - 1)
    factors, residuals = _factors(_precision(moments, unmeasured), rank)
    units = spreads * residuals
    # A released range is no surer than the mean, and may cut off a column's commonest value.
    lows = (measured.prepared.low - Z_95 * errors).clip(min=low)
    highs = (measured.prepared.high + Z_95 * errors).clip(max=high)
    unknown = means.mean(), math.hypot(means.std(), spreads.mean()), lows.min(), highs.max()
    scales = ItemScales(*np.c_[np.stack([means, units, lows, highs]), unknown])

    model = model_of(torch.from_numpy(factors), torch.from_numpy(factors[:, :0]))
    model.item_variances[:, 0] = torch.from_numpy(errors / units) ** 2
    # A row has no bias of its own, but a prior must be invertible.
    model.prior_variances[0] = np.finfo(float).eps
    fit = as_fit("covariance", users, replace(model, noise=1.0), Scale(0.0, 1.0))
    receipt = receipt_of(users, *notes, "Each column was fitted in a unit of its own.")
    return replace(fit, receipt=receipt, item_scales=scales, popularity=moments.count * moments.present)


def _means(measured: Measurements) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean of the clipped rows, and its noise.

    The table's own estimate avoids the bias of clipping at the cost of noise, which in a column that is
    rarely other than 0 can exceed the column's spread.
    """
    prepared = measured.prepared
    people = prepared.count * prepared.lengths.mean_weight(prepared.radius) * prepared.present
    means = prepared.centre + prepared.scale * measured.first[: len(people)] / people
    return means.clip(prepared.low, prepared.high), prepared.scale * measured.first_noise / people


def _precision(moments: Moments, unmeasured: np.ndarray) -> np.ndarray:
    """Return the inverse of the denoised correlations. A column that was not measured predicts no other."""
    products = np.sqrt(np.outer(moments.variance, moments.variance))
    correlation = Spectrum.of(moments, standardize=True).in_own_units() / products
    correlation[unmeasured] = correlation[:, unmeasured] = 0
    np.fill_diagonal(correlation, 1)
    return precision_of(correlation, Z_95 * float(np.median(moments.noise / products)))


def _factors(precision: np.ndarray, rank: int) -> tuple[np.ndarray, np.ndarray]:
    """Return W and s such that the covariance is diag(s)(WWᵀ + I)diag(s), exactly so at the rank d − 1.

    Each column is divided by its deviation given all the others. The leading eigenvectors are then the
    factors, and the mean of the other eigenvalues is the noise, as in probabilistic PCA.
    """
    residuals = precision.diagonal() ** -0.5
    inverses, axes = np.linalg.eigh(precision * np.outer(residuals, residuals))
    noise = np.mean(1 / inverses[rank:])
    factors = axes[:, :rank] * np.sqrt((1 / inverses[:rank] / noise - 1).clip(min=0))
    return factors, residuals * np.sqrt(noise)
