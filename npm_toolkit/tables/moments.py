"""A table's estimated means and covariances, and the one model of their errors.

An estimated covariance is off by a sum of independent symmetric matrices:

1. Privacy noise, whose standard deviation in each entry is known.
2. The error of restoring what clipping removed. The removed variance is measured for each column, and
   restored with the clipped rows' correlations. The true removed part is modelled as Wishart about that.
3. On request, sampling error, which is a Wishart matrix too.
"""

import math
import warnings
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch

from npm_toolkit.notices import UnmeasuredColumnWarning
from npm_toolkit.svd.covariance import symmetric_noise

# A 95% interval reaches this many standard errors to either side.
Z_95 = 1.96
# A difference of this many standard deviations counts as significant.
CLEAR = 3
# The Wishart model of the removed part has _FREEDOM + d degrees of freedom.
_FREEDOM = 28


@dataclass(frozen=True, eq=False)
class Marginals:
    """Each column by itself, over the people who have it and in its own units. Arrays have shape (d,).

    Attributes
    ----------
    count : float
        The number of people.
    mean, variance, present
        `present` is the fraction of the people who have a value.
    mean_noise, mean_bias
        The standard deviation of the mean's noise, and the likely size of its bias from clipping. The bias
        is infinite for a column whose values were not located.
    plain : array of shape (3, d)
        [mean, noise, bias] of a noisier but less biased estimate, which wins once many releases are combined.
    removed, unseen
        The variance that clipping removed and the estimate restored, and the variance that may belong to
        people too few to show in any release.
    unmeasured : array of bool
        Where the scale was not found.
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
    mean_noise: np.ndarray
    mean_bias: np.ndarray
    plain: np.ndarray
    removed: np.ndarray
    unseen: np.ndarray
    unmeasured: np.ndarray
    total_error: float
    n_levels: tuple[int, ...]
    standardized: bool

    @property
    def is_level(self) -> np.ndarray:
        return np.arange(len(self.mean)) >= len(self.mean) - sum(self.n_levels)

    @property
    def same_variable(self) -> np.ndarray:
        """Whether two columns are the same, or levels of one category."""
        sizes = [1] * (len(self.mean) - sum(self.n_levels)) + list(self.n_levels)
        variables = np.repeat(np.arange(len(sizes)), sizes)
        return np.equal.outer(variables, variables)

    @property
    def freedom(self) -> int:
        return _FREEDOM + len(self.mean)

    def mean_error(self, sampling: bool) -> np.ndarray:
        """Return each mean's standard error: for the population with `sampling`, and else for the table."""
        error = np.hypot(self.mean_noise, self.mean_bias)
        return np.hypot(error, np.sqrt(self.variance / (self.count * self.present))) if sampling else error

    def units(self, standardize: bool) -> np.ndarray:
        """Return what each column is divided by: its standard deviation, or a level's root frequency.

        These are the weights of factor analysis of mixed data (Pagès, 2004): a category's eigenvalues ≤ 1.
        """
        if not standardize:
            return np.ones(len(self.mean))
        return np.sqrt(np.where(self.is_level, np.maximum(self.mean, self.variance), self.variance))


@dataclass(frozen=True, eq=False)
class Moments(Marginals):
    """Each covariance over the people who have both values. Matrices have shape (d, d).

    Attributes
    ----------
    matrix
        In the columns' own units. It is nearly unbiased, and so need not be positive semidefinite.
    noise
        The standard deviation of the privacy noise in each entry. The diagonal holds that deviation over √2.
    pairs, pair_shifts : matrices, or None if no value is missing
        Entry (i, j) is the fraction of the people who have both values, and column i's mean among those
        people minus `mean[i]`.
    public, n_public : array of shape (d, r) and int, or None
        The `Prior` of public rows, as its axes times the roots of its values, and the number of those rows.
    """

    matrix: np.ndarray
    noise: np.ndarray
    pairs: np.ndarray | None = None
    pair_shifts: np.ndarray | None = None
    public: np.ndarray | None = None
    n_public: int | None = None

    @classmethod
    def stored(cls, state: dict[str, Any]) -> "Moments":
        """Return stored moments. Format 3 held a covariance of filled values, and relative errors."""
        if "distortion" in state:
            variance = state["matrix"].diagonal().clip(min=state["variance"] * state["present"])
            state = state | {
                "mean_noise": state["mean_error"],
                "mean_bias": np.where(
                    state["distortion"] < 1, state["distortion"] * np.sqrt(variance), np.inf
                ),
                "removed": state["distortion"] * variance,
                "unseen": 2 * state["scale_error"].clip(max=1) * variance,
                "unmeasured": state["distortion"] >= 1,
                "noise": np.outer(state["noise"], state["noise"]),
            }
            state["plain"] = np.stack([state["mean"], state["mean_noise"], state["mean_bias"]])
        return cls(**{field.name: state.get(field.name) for field in fields(cls)})  # type: ignore[arg-type]

    def errors(self, truth: np.ndarray, units: np.ndarray, sampling: bool) -> "Errors":
        """Return the error model in these `units`, taking `truth` as the table's exact covariance."""
        variance = self.variance / units**2
        removed = np.sqrt(self.removed / self.variance)
        unseen = np.where(self.unmeasured, variance, self.unseen / units**2)
        spreads = [(truth * np.outer(removed, removed) + np.diag(unseen)) / math.sqrt(self.freedom)]
        noise = self.noise / np.outer(units, units)
        if sampling:
            spreads.append(truth / math.sqrt(self.count))
            if self.pairs is not None:
                noise = np.sqrt(noise**2 + np.outer(variance, variance) * (1 / self.pairs - 1) / self.count)
        return Errors(noise, spreads)


@dataclass(frozen=True, eq=False)
class Errors:
    """The error E of a covariance: independent `noise`, plus √M·G·√M for each M of the `spreads`.

    Each G is a symmetric Gaussian matrix, so √M·G·√M approximates the fluctuation of a Wishart matrix.
    """

    noise: np.ndarray
    spreads: list[np.ndarray]

    def variance(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """Return the variance of aᵀEb for each column a of `left`, and the same column b of `right`."""
        squares = self.noise**2
        total = _forms(squares, left**2, right**2) + _forms(squares, left * right, left * right)
        for spread in self.spreads:
            total += (
                _forms(spread, left, left) * _forms(spread, right, right) + _forms(spread, left, right) ** 2
            )
        return total

    def entry_variances(self) -> np.ndarray:
        """Return the variance of each entry off the diagonal."""
        return self.noise**2 + sum(
            np.outer(each.diagonal(), each.diagonal()) + each**2 for each in self.spreads
        )

    def drawn(self, count: int) -> np.ndarray:
        """Draw `count` error matrices. They protect nothing, and a fixed seed makes estimates repeatable."""
        rng = np.random.default_rng(0)
        d = len(self.noise)
        errors = symmetric_noise(rng, count, d) * torch.from_numpy(self.noise)
        for spread in self.spreads:
            sizes = np.sqrt(spread.diagonal().clip(min=np.finfo(float).tiny))
            # Skip a spread that is far below the noise, to save two d × d products.
            if (np.outer(sizes, sizes) > self.noise / d**0.25).any():
                root = torch.linalg.cholesky_ex(
                    torch.from_numpy(spread / sizes / sizes[:, None] + np.eye(d) / 1e4)
                )
                factor = root.L.nan_to_num().float()
                errors += (factor @ symmetric_noise(rng, count, d) @ factor.T) * torch.from_numpy(
                    np.outer(sizes, sizes)
                )
        return errors.numpy()

    def of_columns(self, places: list[int]) -> "Errors":
        cells = np.ix_(places, places)
        return Errors(self.noise[cells], [spread[cells] for spread in self.spreads])


def categories(n_columns: int, n_levels: tuple[int, ...]) -> list[slice]:
    """Return the columns of each category that has several levels. A single level is a flag."""
    stops = n_columns - sum(n_levels) + np.cumsum(n_levels, dtype=int)
    return [slice(stop - size, stop) for stop, size in zip(stops, n_levels, strict=True) if size > 1]


def warn_of_unmeasured(names: list[Any]) -> None:
    if names:
        shown = ", ".join(map(repr, names[:10])) + (", ..." if names[10:] else "")
        warnings.warn(
            f"The scale of these columns was not found, so what is said of them is unreliable: {shown}. "
            "A column may be constant or rarely other than 0. "
            "What would help: tighter bounds, or a larger epsilon.",
            UnmeasuredColumnWarning,
            stacklevel=4,
        )


def _forms(matrix: np.ndarray, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return (left * (torch.from_numpy(matrix) @ torch.from_numpy(np.ascontiguousarray(right))).numpy()).sum(
        axis=0
    )
