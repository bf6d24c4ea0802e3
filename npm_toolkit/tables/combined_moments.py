"""Join the moments of several releases. This is post-processing."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from npm_toolkit.tables.moments import Moments

# Where a release could not measure a column, its mean is kept within this many deviations of the others'.
_PLAUSIBLE = 3.0


def pooled(releases: Sequence[Moments], same_people: bool) -> Moments:
    """Return the moments of all the people together, or the best average of several views of the same."""
    counts = np.array([each.count for each in releases])
    releases = _plausible(releases, counts)
    # A release's noise is judged in the same units as the others'.
    scale = np.sqrt(counts @ [each.variance for each in releases] / counts.sum())
    precisions = np.array([np.median(each.noise / scale) ** -4 for each in releases])
    weights = precisions / precisions.sum() if same_people else counts / counts.sum()

    def stacked(name: str) -> np.ndarray:
        return np.array([getattr(each, name) for each in releases])

    def in_quadrature(errors: np.ndarray, by: np.ndarray) -> np.ndarray:
        return np.linalg.norm(errors * by, axis=0)

    present = weights @ stacked("present")
    by_column = weights[:, None] * stacked("present") / present
    mean = (by_column * stacked("mean")).sum(axis=0)
    matrix = np.tensordot(weights, stacked("matrix"), 1)
    within = by_column * stacked("variance")
    variance = within.sum(axis=0)
    if not same_people:
        # The law of total covariance. A missing value is at the mean, and so does not move with its site.
        offsets = stacked("mean") - mean
        variance = variance + (by_column * offsets**2).sum(axis=0)
        moved = offsets * stacked("present")
        between = (moved.T * weights) @ moved
        np.fill_diagonal(between, present * (by_column * offsets**2).sum(axis=0))
        matrix += between
    # Clipping errs the same way in every release, so its errors do not average out.
    distortion = (within * stacked("distortion").clip(max=0.9)).sum(axis=0) / variance
    unmeasured = (within * stacked("unmeasured")).sum(axis=0) > variance / 2
    return Moments(
        count=float(weights @ counts if same_people else counts.sum()),
        mean=mean,
        variance=variance,
        present=present,
        mean_error=in_quadrature(stacked("mean_error"), by_column),
        scale_error=in_quadrature(stacked("scale_error"), within / variance),
        distortion=np.where(unmeasured, 1.0, distortion),
        total_error=float(weights @ stacked("total_error")),
        n_levels=releases[0].n_levels,
        standardized=all(each.standardized for each in releases),
        matrix=matrix,
        noise=np.sqrt(in_quadrature(stacked("noise") ** 2, weights[:, None])),
        shift=in_quadrature(stacked("shift"), weights[:, None]),
    )


def _plausible(releases: Sequence[Moments], counts: np.ndarray) -> list[Moments]:
    """Keep a scale that one release did not find, and that may be huge, from swamping the others."""
    means = np.array([each.mean for each in releases])
    variances = np.array([each.variance for each in releases])
    weights = counts[:, None] * np.array([~each.unmeasured for each in releases])
    measured = weights.any(axis=0)
    weights /= weights.sum(axis=0).clip(min=1)
    mean = (weights * means).sum(axis=0)
    spread = np.sqrt((weights * (variances + (means - mean) ** 2)).sum(axis=0))
    # Where no release found a scale, their guesses differ by chance. One for all lets correlations add up.
    common = np.exp(counts @ np.log(variances) / counts.sum() / 2)
    kept = []
    for each in releases:
        doubted = each.unmeasured & measured
        scale = np.sqrt(each.variance)
        factors = np.select([doubted, ~measured], [np.minimum(spread / scale, 1), common / scale], 1)
        near = np.clip(each.mean, mean - _PLAUSIBLE * spread, mean + _PLAUSIBLE * spread)
        kept.append(
            replace(
                each,
                mean=np.where(doubted, near, each.mean),
                variance=each.variance * factors**2,
                mean_error=each.mean_error * factors,
                matrix=each.matrix * np.outer(factors, factors),
                noise=each.noise * factors,
                shift=each.shift * factors,
            )
        )
    return kept
