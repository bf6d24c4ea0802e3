"""The plain Gaussian mechanisms that a user could write, given the same bounds as the library."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import brentq
from scipy.special import log_ndtr, ndtr

import npm_toolkit as nt

DELTA = 1e-6
# The share of the budget for the count and the sums. The products of columns get the rest.
MEAN_SHARE = 0.2


def _delta(mu: float, epsilon: float) -> float:
    """Return the exact δ of a Gaussian mechanism whose sensitivity is μ deviations (Balle and Wang 2018)."""
    return ndtr(mu / 2 - epsilon / mu) - np.exp(epsilon + log_ndtr(-mu / 2 - epsilon / mu))


def noise_scale(epsilon: float, share: float = 1.0) -> float:
    """Return the deviation of the noise for sensitivity 1, on a share of the budget."""
    return 1 / (np.sqrt(share) * brentq(lambda mu: _delta(mu, epsilon) - DELTA, 1e-4, 1e3))


@dataclass(frozen=True)
class Plain:
    """A table whose columns are mapped from their bounds to [−1, 1], so that no row is longer than √d."""

    rows: np.ndarray
    middle: np.ndarray
    half_range: np.ndarray
    epsilon: float
    rng: np.random.Generator

    @classmethod
    def of(cls, table: np.ndarray, bounds: np.ndarray, epsilon: float, rng: np.random.Generator) -> "Plain":
        """`bounds` is one pair (low, high), or a pair for each column."""
        low, high = np.broadcast_to(bounds, (table.shape[1], 2)).T
        middle = (low + high) / 2
        half_range = (high - low) / 2
        return cls(((table - middle) / half_range).clip(-1, 1), middle, half_range, epsilon, rng)

    def means(self, share: float = MEAN_SHARE) -> tuple[np.ndarray, np.ndarray]:
        """Return the columns' means, and the half-widths of their 95% intervals."""
        _, means, errors = self._means(share)
        return self.middle + self.half_range * means, 1.96 * self.half_range * errors

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the means and one noisy covariance (Dwork et al. 2014), with no negative eigenvalue."""
        count, means, rows = self._centred()
        d = len(means)
        noise = self.rng.normal(scale=d * noise_scale(self.epsilon, 1 - MEAN_SHARE), size=(d, d))
        values, vectors = np.linalg.eigh((rows.T @ rows + (noise + noise.T) / 2) / count)
        # Variance under the noise's deviation is raised to it, which keeps correlations and inverses stable.
        covariance = vectors * values.clip(min=noise.std() / count) @ vectors.T
        return self.middle + self.half_range * means, covariance * np.outer(self.half_range, self.half_range)

    def power_components(self, k: int) -> np.ndarray:
        """Return k components by the textbook noisy power method. The columns must share their bounds."""
        _, means, rows = self._centred()
        mu = 1 / noise_scale(self.epsilon, 1 - MEAN_SHARE)
        rest = brentq(lambda epsilon: _delta(mu, epsilon) - DELTA, 0, self.epsilon)
        privacy = {"unit": nt.Row(np.sqrt(len(means))), "epsilon": rest, "delta": DELTA}
        seed = int(self.rng.integers(2**31))
        return nt.private_svd(rows, k, **privacy, method="power", refine=False, seed=seed).components

    def _means(self, share: float) -> tuple[float, np.ndarray, np.ndarray]:
        n, d = self.rows.shape
        scale = np.sqrt(d + 1) * noise_scale(self.epsilon, share)
        count = max(self.rng.normal(n, scale), 1)
        means = (self.rng.normal(self.rows.sum(axis=0), scale) / count).clip(-1, 1)
        return count, means, scale * np.hypot(1, means) / count

    def _centred(self) -> tuple[float, np.ndarray, np.ndarray]:
        """Return the noisy count and means, and the rows about those means, clipped to length √d again."""
        count, means, _ = self._means(MEAN_SHARE)
        rows = self.rows - means
        lengths = np.linalg.norm(rows, axis=1, keepdims=True) / np.sqrt(len(means))
        return count, means, rows / lengths.clip(min=1)


def correlations(covariance: np.ndarray) -> np.ndarray:
    deviations = np.sqrt(covariance.diagonal())
    return covariance / np.outer(deviations, deviations)


def top_components(matrix: np.ndarray, k: int) -> np.ndarray:
    return np.linalg.eigh(matrix).eigenvectors[:, ::-1][:, :k].T


def conditional_means(table: np.ndarray, means: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Fill each row's NaNs by linear regression on its other cells."""
    filled = table.copy()
    patterns, pattern_of = np.unique(np.isnan(table), axis=0, return_inverse=True)
    for number, hidden in enumerate(patterns):
        rows = np.flatnonzero(pattern_of.ravel() == number)
        seen = ~hidden
        slopes = np.linalg.solve(covariance[seen][:, seen], covariance[seen][:, hidden])
        filled[np.ix_(rows, hidden)] = means[hidden] + (table[rows][:, seen] - means[seen]) @ slopes
    return filled
