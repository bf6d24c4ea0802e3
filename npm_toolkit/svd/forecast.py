"""Forecast the accuracy of a `Row` SVD or PCA from public facts: the shape and assumed variances."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Generic, Literal, TypeVar, get_args, overload

import numpy as np
from scipy.special import digamma

from npm_toolkit.mechanisms.by_row import automatic
from npm_toolkit.privacy.accounting import check_budget
from npm_toolkit.runtime.checks import check_choice, check_count, check_positive
from npm_toolkit.runtime.types import Array
from npm_toolkit.svd.overlaps import OVERLAPS, Spectrum

Spread = Literal["typical", "even"]
Figures = TypeVar("Figures", float, Array)

# How unevenly "typical" columns weigh. Fitted to pixels, and for the power method to wide tables of words.
_CONCENTRATIONS = {"covariance": 0.7, "exponential": 0.6, "power": 1.25}
# In a wide table a few columns cannot hold much of the variance, so a strong leading direction is a spread
# one. From the first of these leading shares to the second, the concentration falls to none.
_FADING_SHARES = (0.06, 0.12)
# A PCA clips beyond the typical row, about a noisy mean. On pixels it is as if the rows were divided by this.
_PCA_SLACK, _STANDARDIZED_SLACK = 1.7, 1.35
# The part of the budget that is left for the components.
_SVD_BUDGET, _PCA_BUDGET, _STANDARDIZED_BUDGET = 0.995, 0.88, 0.5
# Where an answer is sought. The first is the range that a private call accepts.
_EPSILONS, _ROWS = (1e-4, 1e9), (1, 1e18)
_BISECTIONS = 60
# Shares that were rounded may add up to a little more than the whole.
_ROUNDING = 0.01


@dataclass(frozen=True)
class Forecast(Generic[Figures]):
    """The expected accuracy of a release, and the assumptions behind it. None of it is private.

    Attributes
    ----------
    captured_variance : float, or an array with a value for each ε
        The variance along the private components, over the most that k components could capture.
    epsilon : float or array
    method : str
        The mechanism that ``method="auto"`` would run.
    variance_shares : tuple of float
        The assumed share of the total variance along each of the k leading directions.
    n_rows, n_columns, k, delta, pca, standardize, spread
        As passed to `forecast`.
    """

    captured_variance: Figures
    epsilon: Figures
    delta: float
    method: str
    n_rows: int
    n_columns: int
    k: int
    variance_shares: tuple[float, ...]
    pca: bool
    standardize: bool
    spread: Spread

    def epsilon_for(self, target: float) -> float:
        """Return the least ε at which these rows reach a captured variance of `target`."""
        return _least(lambda epsilon: _captured(self, self.n_rows, epsilon), target, *_EPSILONS, "epsilon")

    def rows_for(self, target: float, epsilon: float | None = None) -> int:
        """Return the fewest people who reach a captured variance of `target`, at this ε or another."""
        if epsilon is None and np.ndim(self.epsilon):
            raise ValueError("This forecast is for several values of epsilon. Say which: rows_for(0.95, 1).")
        chosen = check_budget(self.epsilon if epsilon is None else epsilon, self.delta)[0]
        return math.ceil(_least(lambda n: _captured(self, n, chosen), target, *_ROWS, "number of rows"))


def _captured(plan: Forecast[Any], n_rows: float, epsilon: float) -> float:
    shares = np.array(plan.variance_shares)
    rest = max(1 - shares.sum(), 0) / max(plan.n_columns - plan.k, 1)
    concentration = _CONCENTRATIONS[plan.method] if plan.spread == "typical" else 0.0
    if plan.method == "power":
        concentration *= float(np.interp(shares[0], _FADING_SHARES, (1, 0)))
    spectrum = Spectrum(shares, rest, plan.n_columns, concentration)
    budget = _STANDARDIZED_BUDGET if plan.standardize else _PCA_BUDGET if plan.pca else _SVD_BUDGET
    n = n_rows / (_STANDARDIZED_SLACK if plan.standardize else _PCA_SLACK if plan.pca else 1)
    return spectrum.captured(OVERLAPS[plan.method](spectrum, n, epsilon, plan.delta, budget))


@overload
def forecast(
    n_rows: int,
    n_columns: int,
    k: int,
    *,
    epsilon: float,
    delta: float,
    variance_shares: Iterable[float] | None = None,
    pca: bool = False,
    standardize: bool = False,
    spread: Spread = "typical",
) -> Forecast[float]: ...
@overload
def forecast(
    n_rows: int,
    n_columns: int,
    k: int,
    *,
    epsilon: Sequence[float] | Array,
    delta: float,
    variance_shares: Iterable[float] | None = None,
    pca: bool = False,
    standardize: bool = False,
    spread: Spread = "typical",
) -> Forecast[Array]: ...
def forecast(
    n_rows: int,
    n_columns: int,
    k: int,
    *,
    epsilon: float | Sequence[float] | Array,
    delta: float,
    variance_shares: Iterable[float] | None = None,
    pca: bool = False,
    standardize: bool = False,
    spread: Spread = "typical",
) -> Forecast[Any]:
    """Say what accuracy `private_svd` under `Row`, or `PrivatePCA`, would reach. No data is read.

    For an SVD, rows are taken to be about as long as `max_norm`.

    Parameters
    ----------
    n_rows, n_columns : int
        The number of people, roughly, and of columns.
    k : int
    epsilon : float or sequence of float
    delta : float
    variance_shares : sequence of float, optional
        The share of the total variance along each leading direction, such as ``[0.3, 0.2, 0.1]``. Take them
        from public data or a guess. By default the i-th is in proportion to 1/i, and so are any that are
        missing up to k.
    pca, standardize : bool
        Allow for the cost of centring, or of centring and standardizing.
    spread : {"typical", "even"}
        Whether some columns weigh more than others in the leading directions, as with words, or all weigh
        the same. "even" is harder. It suits embeddings, and data that was rotated or projected.

    Examples
    --------
    >>> plan = forecast(5000, 200, 3, epsilon=1, delta=1e-6, variance_shares=[0.2, 0.1, 0.05])
    >>> round(plan.captured_variance, 2), plan.method
    (0.99, 'covariance')
    >>> plan.epsilon_for(0.9) < 1 and plan.rows_for(0.9) < 5000
    True
    """
    n_rows, n_columns = check_count("n_rows", n_rows), check_count("n_columns", n_columns)
    k = check_count("k", k, 1, n_columns, "the number of columns")
    check_choice("spread", spread, get_args(Spread))
    several = isinstance(epsilon, Iterable) and not isinstance(epsilon, str)
    given: Any = epsilon if several else [epsilon]
    epsilons = np.array([check_budget(each, delta)[0] for each in given])
    if not len(epsilons):
        raise ValueError("epsilon is empty. Pass a number, or several.")
    plan: Forecast[Any] = Forecast(
        captured_variance=math.nan,
        epsilon=epsilons if several else float(epsilons[0]),
        delta=float(delta),
        method=automatic(n_columns, pure=delta == 0),
        n_rows=n_rows,
        n_columns=n_columns,
        k=k,
        variance_shares=tuple(_leading_shares(variance_shares, k, n_columns).tolist()),
        pca=bool(pca or standardize),
        standardize=bool(standardize),
        spread=spread,
    )
    captured = [_captured(plan, n_rows, float(each)) for each in epsilons]
    return replace(plan, captured_variance=np.array(captured) if several else captured[0])


def _leading_shares(given: Iterable[float] | None, k: int, n_columns: int) -> np.ndarray:
    """Return the k largest shares. Those not given go on as 1/i, within the variance that is left."""
    if isinstance(given, str | Real):
        raise TypeError(f"variance_shares must be a list of numbers, such as [0.3, 0.2], not {given!r}.")
    shares = np.sort(np.array([] if given is None else list(given), dtype=float))[::-1]
    m, total = len(shares), float(shares.sum())
    if given is not None and not (shares.min(initial=0) >= 0 and 0 < total <= 1 + _ROUNDING):
        raise ValueError(
            f"The variance shares must be at least 0, with a sum above 0 and at most 1. Theirs is {total:g}. "
            "Pass parts of the total variance, such as 0.3 for 30%."
        )
    if m > n_columns:
        raise ValueError(f"There are {m} variance shares for {n_columns} columns. Pass at most one for each.")
    left, last = max(1 - total, 0), shares[-1] if m else 1.0
    if left > last * (n_columns - m) + _ROUNDING:
        raise ValueError(
            f"The variance shares add up to {total:g}, so some of the other {n_columns - m} would be larger "
            f"than {last:g}. Pass the largest shares, as parts of the total variance."
        )
    if m >= k:
        return shares[:k] / max(total, 1)
    tail = left / np.arange(m + 1, k + 1) / (digamma(n_columns + 1) - digamma(m + 1))
    return np.concatenate([shares / max(total, 1), np.minimum(tail, last)])


def _least(captured: Callable[[float], float], target: float, low: float, high: float, name: str) -> float:
    """Return the least value from `low` to `high` at which a rising accuracy reaches `target`."""
    if check_positive("target", target) >= 1:
        raise ValueError(f"target must be below 1, such as 0.95 for 95%, not {target:g}.")
    if captured(high) < target:
        raise ValueError(f"No {name} up to {high:g} reaches {target:g}. Lower the target, or k.")
    if captured(low) >= target:
        return low
    for _ in range(_BISECTIONS):
        middle = math.sqrt(low * high)
        low, high = (low, middle) if captured(middle) >= target else (middle, high)
    return high
