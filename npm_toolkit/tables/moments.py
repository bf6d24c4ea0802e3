"""A released mean and covariance, and a model of how far each entry may be from the table's own."""

import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class ErrorSettings:
    """The model of what clipping does to a covariance, and the size of its parametric bootstrap."""

    # A column's covariances move together by this fraction of its distortion.
    joint_error: float = 0.3
    # Each also moves by itself, by this fraction of the distortion times a usual correlation.
    own_error: float = 0.5
    # An eigenvalue moves by this fraction of the distortion of its columns.
    eigenvalue_error: float = 0.35
    # A column that was not measured may have correlations of this size, whatever the others show.
    unseen_correlation: float = 0.4
    # A column whose noise is larger than a correlation of this size is shrunk beside the others.
    usual_correlation: float = 0.15
    # A large matrix varies less between replicates and costs more, so together they have this many entries.
    bootstrap_entries: int = 50_000
    most_replicates: int = 100
    # Intervals are asked for by name, and get this many entries, within these numbers of replicates.
    interval_entries: int = 4_000_000
    interval_replicates: tuple[int, int] = (12, 300)


SETTINGS = ErrorSettings()


@dataclass(frozen=True, eq=False)
class Marginals:
    """Each column by itself, in its own units. All arrays have shape (d,).

    Attributes
    ----------
    count : float
        The number of people.
    mean, variance, present
        Over the values that are present, and the fraction of the cells that those are.
    mean_error, scale_error
        The standard errors of the mean, and of the logarithm of the standard deviation.
    distortion
        The fraction of the variance that clipping moved or removed. It is 1 where the scale was not found.
    total_error : float
        The standard error of the logarithm of a factor that all variances share.
    n_levels : tuple of int
        The number of levels of each category. Their 0/1 columns come last.
    standardized : bool
        Whether the columns were brought to one scale for the release.
    """

    count: float
    mean: np.ndarray
    variance: np.ndarray
    present: np.ndarray
    mean_error: np.ndarray
    scale_error: np.ndarray
    distortion: np.ndarray
    total_error: float
    n_levels: tuple[int, ...]
    standardized: bool

    @property
    def is_level(self) -> np.ndarray:
        return np.arange(len(self.mean)) >= len(self.mean) - sum(self.n_levels)

    @property
    def unmeasured(self) -> np.ndarray:
        return self.distortion >= 1

    def units(self, standardize: bool) -> np.ndarray:
        """Return what each column is divided by: its standard deviation, or a level's root frequency.

        That is factor analysis of mixed data (Pagès, 2004): a category's eigenvalues are at most 1.
        """
        if not standardize:
            return np.ones(len(self.mean))
        return np.sqrt(np.where(self.is_level, np.maximum(self.mean, self.variance), self.variance))


@dataclass(frozen=True, eq=False)
class Moments(Marginals):
    """A released covariance, with missing values at their column's mean.

    Attributes
    ----------
    matrix : array of shape (d, d)
        In the columns' own units. It is nearly unbiased, and so need not be positive semidefinite.
    noise : array of shape (d,)
        The privacy noise in entry (i, j) has the standard deviation noise[i] × noise[j].
    shift : array of shape (d,)
        From the centre that the second moments were taken about to the mean.
    """

    matrix: np.ndarray
    noise: np.ndarray
    shift: np.ndarray

    @property
    def is_noisy(self) -> np.ndarray:
        """Which entries hold noise. If standardized, those within a category follow from its frequencies."""
        variables = np.repeat(np.arange(len(self.n_levels) + 1), [(~self.is_level).sum(), *self.n_levels])
        within = np.equal.outer(variables, variables) & self.is_level & self.standardized
        np.fill_diagonal(within, False)
        return ~within

    def errors(self, standardize: bool, truth: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
        """Return the error model in the units of an analysis, if `truth` were the table's own matrix.

        It has three independent parts: the standard deviation of each entry, the relative error of each
        column, which multiplies its row and column, and the relative error of the whole.
        """
        d = len(truth)
        noise = self.noise / self.units(standardize)
        spreads = np.sqrt(np.maximum(truth.diagonal(), noise**2))
        correlations = np.triu(truth / np.outer(spreads, spreads), 1)
        usual = math.sqrt(np.square(correlations).sum() / max(d * (d - 1) / 2, 1))
        own = (
            SETTINGS.own_error
            * self.distortion
            * np.where(self.unmeasured, max(usual, SETTINGS.unseen_correlation), usual)
        )
        deviations = np.sqrt(
            np.outer(noise**2, noise**2) + np.add.outer(own**2, own**2) * np.outer(spreads, spreads) ** 2
        )
        deviations *= self.is_noisy
        np.fill_diagonal(deviations, 0 if standardize else math.sqrt(2) * noise**2)
        joint = SETTINGS.joint_error * self.distortion
        if standardize:
            return deviations, np.hypot(joint, np.minimum(self.scale_error, 0.5)), 0.0
        return deviations, np.where(self.unmeasured, 1.0, joint), self.total_error

    def simulated(self, standardize: bool, truth: np.ndarray, count: int) -> np.ndarray:
        """Return `count` matrices that could have been released, if `truth` were the table's own."""
        d = len(truth)
        # This noise protects nothing, so a fixed seed keeps the estimates from changing between calls.
        rng = np.random.default_rng(0)
        deviations, by_column, overall = self.errors(standardize, truth)
        factors = np.exp(rng.normal(size=(count, d)) * by_column + rng.normal(size=(count, 1)) * overall / 2)
        halves = rng.standard_normal((count, d, d), dtype=np.float32) * (
            deviations / np.sqrt(2 + 2 * np.eye(d))
        )
        # The shift that centred the matrix is noisy, and so is the weight with which it was taken off.
        shift = self.shift / self.units(standardize)
        missed = rng.normal(size=(count, d)) * self.mean_error / self.units(standardize)
        misweighed = rng.normal(size=(count, 1)) * self.total_error / 2 * shift
        halves += (missed + misweighed)[:, :, None] * (shift + missed / 2)[:, None, :]
        matrices = truth * factors[:, :, None] * factors[:, None, :] + halves + halves.mT
        if standardize:
            matrices[:, range(d), range(d)] = truth.diagonal()
        return matrices
