"""Combine the moments of several releases. This is post-processing.

Noise is independent between releases, and averages out. Clipping errs the same way in each, and does not.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from npm_toolkit.tables.moments import CLEAR, Moments


def combined(releases: Sequence[Moments], same_people: bool) -> Moments:
    """Pool the moments of disjoint sites or, with `same_people`, average them by inverse variance."""
    counts = np.array([each.count for each in releases])
    releases = _plausible(releases, counts)
    d = len(releases[0].mean)
    # Each release's noise is divided by the same pooled variance, so that the precisions are comparable.
    variance = counts @ [each.variance for each in releases] / counts.sum()
    precisions = np.array([np.median(each.noise.diagonal() / variance) ** -2 for each in releases])
    weights = precisions / precisions.sum() if same_people else counts / counts.sum()

    def stacked(name: str) -> np.ndarray:
        return np.array([getattr(each, name) for each in releases])

    present = weights @ stacked("present")
    by_column = weights[:, None] * stacked("present") / present

    def average(values: np.ndarray) -> np.ndarray:
        return (by_column * values).sum(axis=0)

    mean = average(stacked("mean"))
    pairs, matrix, shifts, squared_noise = np.zeros((4, d, d))
    for weight, each in zip(weights, releases, strict=True):
        both = weight * (1 if each.pairs is None else each.pairs)
        # The law of total covariance, among the people who have both values.
        offsets = (each.mean - mean)[:, None] * (not same_people) + (
            0 if each.pairs is None else each.pair_shifts
        )
        pairs += both
        matrix += both * (each.matrix + offsets * offsets.T)
        shifts += both * offsets
        squared_noise += (both * each.noise) ** 2
    shifts /= pairs
    matrix = matrix / pairs - shifts * shifts.T
    within = average(stacked("variance"))
    if not same_people:
        # Noise inflates the variance between the sites' means, so subtract its expected part.
        spread = average((stacked("mean") - mean) ** 2)
        matrix[range(d), range(d)] -= np.minimum(
            average((1 - by_column) * stacked("mean_noise") ** 2), spread
        )
        within += (spread - average((1 - by_column) * stacked("mean_noise") ** 2)).clip(min=0)
    usual, plain = (
        np.stack([average(means), np.linalg.norm(by_column * noises, axis=0), average(biases)])
        for means, noises, biases in (
            map(stacked, ("mean", "mean_noise", "mean_bias")),
            stacked("plain").swapaxes(0, 1),
        )
    )
    # Take the estimate with the smaller error. Levels keep the usual one, whose shares add up to 1.
    best = np.where((np.hypot(*plain[1:]) < np.hypot(*usual[1:])) & ~releases[0].is_level, plain, usual)
    is_complete = all(each.pairs is None for each in releases)
    standardized = all(each.standardized for each in releases)
    # A prior is in the units of its own release.
    guide = max(releases, key=lambda each: (each.standardized == standardized, each.n_public or 0))
    return Moments(
        count=float(weights @ counts if same_people else counts.sum()),
        mean=best[0],
        variance=within,
        present=present,
        mean_noise=best[1],
        mean_bias=best[2],
        plain=plain,
        removed=average(stacked("removed")),
        unseen=average(stacked("unseen")),
        unmeasured=average(stacked("unmeasured")) > 1 / 2,
        total_error=float(weights @ stacked("total_error")),
        n_levels=releases[0].n_levels,
        standardized=standardized,
        matrix=matrix,
        noise=np.sqrt(squared_noise) / pairs,
        pairs=None if is_complete else pairs,
        pair_shifts=None if is_complete else shifts,
        public=guide.public,
        n_public=guide.n_public,
    )


def _plausible(releases: Sequence[Moments], counts: np.ndarray) -> list[Moments]:
    """Cap the guessed scale of a column that one release did not measure, or it could swamp the others."""
    means = np.array([each.mean for each in releases])
    variances = np.array([each.variance for each in releases])
    weights = counts[:, None] * np.array([~each.unmeasured for each in releases])
    measured = weights.any(axis=0)
    weights /= weights.sum(axis=0).clip(min=1)
    mean = (weights * means).sum(axis=0)
    spread = np.sqrt((weights * (variances + (means - mean) ** 2)).sum(axis=0))
    # If no release measured a column, all get the geometric mean of their guesses, so correlations average.
    common = np.exp(counts @ np.log(variances) / counts.sum() / 2)
    kept = []
    for each in releases:
        doubted = each.unmeasured & measured
        scale = np.sqrt(each.variance)
        factors = np.select([doubted, ~measured], [np.minimum(spread / scale, 1), common / scale], 1)
        near = np.clip(each.mean, mean - CLEAR * spread, mean + CLEAR * spread)
        kept.append(
            replace(
                each,
                mean=np.where(doubted, near, each.mean),
                mean_noise=np.where(doubted, 0, each.mean_noise),
                mean_bias=np.where(doubted, CLEAR * spread, each.mean_bias),
                plain=np.where(doubted, [near, 0 * near, CLEAR * spread], each.plain),
                variance=each.variance * factors**2,
                removed=each.removed * factors**2,
                unseen=np.where(doubted, spread**2, each.unseen * factors**2),
                matrix=each.matrix * np.outer(factors, factors),
                noise=each.noise * np.outer(factors, factors),
            )
        )
    return kept
