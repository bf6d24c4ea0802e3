"""How much of each true direction the `Row` mechanisms find, by the spiked model's formulas.

Rows have length 1. An overlap is the squared cosine between a true direction and the released subspace.
Nothing is drawn and no matrix is built, so the cost depends on neither the rows nor the columns.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from npm_toolkit.mechanisms.plan import VALUES_SHARE
from npm_toolkit.privacy.accounting import gaussian_mu

# Columns of about the same weight are taken together, in this many groups at most.
_GROUPS = 64
# Enough for the recursion of a released covariance to settle.
_SETTLING_STEPS = 30
# The fewest steps that the power method takes, with δ above 0 and without.
_STEPS, _PURE_STEPS = 5, 3
# It is divided by, and the assumed shares may leave a direction with none.
_LEAST_ENERGY = 1e-12


@dataclass(frozen=True)
class Spectrum:
    """The k leading `shares` of the variance, and the share `rest` of each other direction.

    The j-th heaviest column's weight in the leading directions falls as j to the power −`concentration`.
    """

    shares: np.ndarray
    rest: float
    n_columns: int
    concentration: float

    @property
    def gaps(self) -> np.ndarray:
        return np.maximum(self.shares - self.rest, 0)

    def captured(self, overlaps: np.ndarray) -> float:
        """Return the captured variance. What is not found is met by chance, as by any k directions."""
        chance = len(self.shares) / self.n_columns
        missed = (1 - overlaps) * (1 - chance) @ self.gaps
        return float(1 - missed / self.shares.sum())

    def after_shrinkage(self, ratios: np.ndarray) -> np.ndarray:
        """Return the overlaps of vectors with these ratios of signal to noise energy, rows shrunk."""
        masses, sizes = self._columns
        signal = np.outer(ratios, sizes)
        return signal / (1 + signal) @ masses

    @cached_property
    def _columns(self) -> tuple[np.ndarray, np.ndarray]:
        """For each group of columns: its part of the weight, and a column's weight over the average."""
        edges = np.unique(np.geomspace(1, self.n_columns + 1, _GROUPS + 1).round())
        counts = np.diff(edges)
        weights = np.sqrt(edges[:-1] * (edges[1:] - 1)) ** -self.concentration
        weights /= counts @ weights
        return counts * weights, weights * self.n_columns


def covariance(spectrum: Spectrum, n: float, epsilon: float, delta: float, budget: float) -> np.ndarray:
    # Averaging the noise with its transpose halves its variance.
    variance = 1 / (2 * budget * gaussian_mu(epsilon, delta) ** 2)
    ratios = (n * spectrum.gaps) ** 2 / (variance * spectrum.n_columns)
    overlaps = ratios / (1 + ratios)
    for _ in range(_SETTLING_STEPS):
        overlaps = spectrum.after_shrinkage(ratios * overlaps)
    return overlaps


def power(spectrum: Spectrum, n: float, epsilon: float, delta: float, budget: float) -> np.ndarray:
    k, d, gaps = len(spectrum.shares), spectrum.n_columns, spectrum.gaps
    width, budget = min(k + max(2, k // 5), d), budget - VALUES_SHARE
    if delta:
        steps, variance = _STEPS, _STEPS / (budget * gaussian_mu(epsilon, delta) ** 2)
    else:
        steps, variance = _PURE_STEPS, 2 * d * width * (_PURE_STEPS / (budget * epsilon)) ** 2
    overlaps, pooled = np.full(k, width / d), np.zeros(k)
    for _ in range(steps):
        # Each row's pull is divided by its length within the iterate, whose strong directions are whitened.
        energies = np.maximum(overlaps * gaps + spectrum.rest, _LEAST_ENERGY)
        weights = np.sqrt(energies[-1] / energies)
        squared_length = weights @ energies + (width - k) * spectrum.rest
        pooled += (n * gaps) ** 2 * overlaps * weights / (squared_length * variance * d)
        overlaps = spectrum.after_shrinkage(pooled)
    return overlaps


def exponential(spectrum: Spectrum, n: float, epsilon: float, delta: float, budget: float) -> np.ndarray:
    temperature = len(spectrum.shares) / ((budget - VALUES_SHARE) * epsilon)
    # A draw keeps 1 − temperature·d / 2λ of a direction whose energy stands λ above the rest.
    ratios = 2 * n * spectrum.gaps / (temperature * spectrum.n_columns) - 1
    return spectrum.after_shrinkage(np.maximum(ratios, 0))


OVERLAPS = {"covariance": covariance, "power": power, "exponential": exponential}
