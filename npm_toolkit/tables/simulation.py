"""Run `private_svd` or `PrivatePCA` on generated rows, and score it against their known spectrum.

The signal-to-noise ratio of a release over d columns grows as n·μ/√d, or as n·ε/d with δ = 0. Call that
the signal. A table of any size is simulated by a small one, with the budget that gives the same signal.
"""

import math
import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.stats import random_correlation

from npm_toolkit.conventions import USUAL_DELTA
from npm_toolkit.privacy.accounting import MAX_EPSILON, MIN_EPSILON, gaussian_epsilon, gaussian_mu
from npm_toolkit.privacy.units import Row
from npm_toolkit.svd.by_row import SETTINGS as ROW_SETTINGS
from npm_toolkit.svd.private import private_svd
from npm_toolkit.tables.pca import UNLIKE_RANGES, PrivatePCA

# The largest table and the most components that are simulated, which bound the time of a run.
_ROWS = 1000
_COLUMNS = 100
_COMPONENTS = 25
# The power method gets more columns, since its runs are cheaper and it is used on far wider tables.
_POWER_COLUMNS = 400
# Runs = _RUNS × √max(_COLUMNS / width, 1), since results vary more on a narrow table.
_RUNS = 3
# With heavy tails, the scores on the components range from normal to log-normal with this σ. It is about the
# least at which tables of medical costs and of card payments are not forecast too high.
_MOST_SKEW = 1.25
# In standard deviations: a column's usual distance from 0, and bounds that are loose.
_OFFSET = 3.0
_BOUND = 100.0
# Rounds of whitening and normalizing, which give rows of equal length with the wanted covariance.
_EVENING_ROUNDS = 4


@dataclass(frozen=True)
class Simulation:
    """A release of the k leading `shares` of the variance. The other directions divide the rest equally."""

    shares: tuple[float, ...]
    n_columns: int
    method: str
    pure: bool
    pca: bool
    standardize: bool
    bounded: bool
    heavy_tails: bool
    even: bool

    @property
    def chance(self) -> float:
        """The captured variance of random directions."""
        return min(len(self.shares) / self.n_columns / sum(self.shares), 1)

    def signal(self, n_rows: float, epsilon: float, delta: float) -> float:
        """Return the signal at which the small table stands for this many rows and this budget."""
        d = self.n_columns
        signal = n_rows * (epsilon / d if self.pure else gaussian_mu(epsilon, delta) / math.sqrt(d))
        # Merged directions are stronger. With δ = 0 there are also fewer of them to divide the budget.
        signal /= self._merged ** (2 if self.pure else 1)
        if self.method == "power":
            # A random start holds 1/d of a direction, and each step multiplies that by the squared signal.
            signal *= (self._width * self._merged / d) ** (0.5 / ROW_SETTINGS.fewest_steps(self.pure))
            # The power step's signal grows with the rows' length, of which the simulated columns hold √_kept.
            signal *= math.sqrt(self._kept)
        return signal

    def captured(self, signal: float) -> float:
        """Return the mean captured variance of some runs, less its standard error so as to err low."""
        epsilon = signal * self._width / _ROWS
        if not self.pure:
            epsilon = gaussian_epsilon(signal * math.sqrt(self._width) / _ROWS, USUAL_DELTA)
        epsilon = min(max(epsilon, MIN_EPSILON), MAX_EPSILON)
        runs = [self._run(seed, epsilon) for seed in range(len(self._tables))]
        return float(np.mean(runs) - np.std(runs, ddof=1) / math.sqrt(len(runs)))

    def _run(self, seed: int, epsilon: float) -> float:
        X, directions = self._tables[seed]
        k = len(self._gaps)
        options: dict[str, Any] = {
            "epsilon": epsilon,
            "delta": 0 if self.pure else USUAL_DELTA,
            "method": self.method,
        }
        with warnings.catch_warnings():
            # Any warning would be about the generated rows, or about a seed that protects nobody.
            warnings.simplefilter("ignore", UserWarning)
            if self.pca:
                reach = _BOUND * X.std(axis=0)
                options |= {"bounds": (-reach, reach) if self.bounded else None}
                pca = PrivatePCA(k, standardize=self.standardize, random_state=seed, device="cpu", **options)
                found = pca.fit(X).components_
            else:
                found = private_svd(X, k, unit=Row(1), seed=seed, device="cpu", **options).components
        missed = self._gaps @ (1 - np.square(found @ directions).sum(axis=0))
        # Express the missed variance relative to random directions, which miss less among fewer columns.
        by_chance = self._gaps.sum() * (1 - k / self._width)
        return 1 - (1 - self.chance) * missed / by_chance

    @property
    def _merged(self) -> int:
        """How many neighbouring directions are simulated as one."""
        return math.ceil(len(self.shares) / _COMPONENTS)

    @property
    def _width(self) -> int:
        most = _POWER_COLUMNS if self.method == "power" else _COLUMNS
        return min(max(self.n_columns // self._merged, len(self._gaps) + 1), most)

    @cached_property
    def _gaps(self) -> np.ndarray:
        """How far each simulated direction's share stands above that of the directions beyond the k-th."""
        gaps = np.maximum(np.array(self.shares) - self._rest, 0)
        return np.add.reduceat(gaps, np.arange(0, len(gaps), self._merged))

    @property
    def _rest(self) -> float:
        return max(1 - sum(self.shares), 0) / max(self.n_columns - len(self.shares), 1)

    @property
    def _kept(self) -> float:
        """The part of the variance that the simulated columns hold.

        The variance of the omitted columns is usually spread evenly over the simulated ones, which changes no
        gap. For the power method it is dropped, since convergence depends on the eigenvalues' ratios.
        """
        if self.method != "power":
            return 1.0
        return float(self._gaps.sum()) + self._rest * self._width * self._merged

    @cached_property
    def _tables(self) -> list[tuple[np.ndarray, np.ndarray]]:
        runs = int(_RUNS * math.sqrt(max(_COLUMNS / self._width, 1)))
        return [self._table(np.random.default_rng([run, 1])) for run in range(runs)]

    def _table(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return rows with the assumed spectrum, and their leading directions as columns."""
        d = self._width
        k = len(self._gaps)
        spectrum = np.pad(self._gaps, (0, d - k)) + max(self._kept - self._gaps.sum(), 0) / d
        spectrum /= spectrum.sum()
        axes = self._axes(spectrum, rng)
        scores = rng.standard_normal((_ROWS, d))
        if not self.pca:
            for _ in range(_EVENING_ROUNDS):
                scores = np.linalg.qr(scores).Q * np.sqrt(spectrum)
                scores /= np.linalg.norm(scores, axis=1, keepdims=True)
            return scores @ axes.T, axes[:, :k]
        if self.heavy_tails:
            scores = np.exp(scores * _MOST_SKEW * (rng.permutation(d) + 0.5) / d)
        whitened = np.linalg.qr(scores - scores.mean(axis=0)).Q
        X = whitened * np.sqrt(_ROWS * d * spectrum) @ axes.T
        units = UNLIKE_RANGES ** rng.uniform(size=d if self.standardize else 1)
        return (X + rng.exponential(_OFFSET, d)) * units, axes[:, :k]

    def _axes(self, spectrum: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Draw the eigenvectors, as columns."""
        d = len(spectrum)
        if self.standardize:
            correlations = random_correlation.rvs(d * spectrum, rng, tol=1e-8)
            return np.linalg.eigh(correlations).eigenvectors[:, ::-1]
        weights = 1 if self.even else rng.standard_normal((d, 1))
        return np.linalg.qr(weights * rng.standard_normal((d, d))).Q
