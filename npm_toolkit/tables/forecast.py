"""Forecast the accuracy of a `Row` SVD or PCA from public facts: the shape and assumed variances."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from numbers import Real
from typing import Any, Generic, Literal, TypeAlias, TypedDict, TypeVar, Unpack, get_args, overload

import numpy as np
from scipy.special import digamma

from npm_toolkit.data.checks import check_choice, check_count, check_positive
from npm_toolkit.pickling import Pickled
from npm_toolkit.privacy.accounting import MAX_EPSILON, MIN_EPSILON, check_budget
from npm_toolkit.svd.by_row import automatic
from npm_toolkit.tables.measurements import pca_method
from npm_toolkit.tables.simulation import Simulation
from npm_toolkit.types import Array

Spread = Literal["typical", "even"]
_Several: TypeAlias = Sequence[float] | Array
Figures = TypeVar("Figures", float, Array)

# Signals of 2, 4, 8 and so on are simulated. At 1 nothing is found, and at 2 to this power everything.
_OCTAVES = 32
# Between two signals whose captured variances are this close, none is simulated.
_NEGLIGIBLE = 5e-4
_MOST_ROWS = 1e18
# Shares that were rounded may add up to a little more than the whole.
_ROUNDING = 0.01


@dataclass(frozen=True)
class Forecast(Pickled, Generic[Figures]):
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
    n_rows, n_columns, k, delta, pca, standardize, spread, bounded, heavy_tails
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
    bounded: bool = False
    heavy_tails: bool = True

    def epsilon_for(self, target: float) -> float:
        """Find the least ε at which these rows reach an accuracy.

        Parameters
        ----------
        target : float
            The captured variance, between 0 and 1.

        Returns
        -------
        float
        """
        return _least(partial(_captured, self, self.n_rows), target, MIN_EPSILON, MAX_EPSILON, "epsilon")

    def rows_for(self, target: float, epsilon: float | None = None) -> int:
        """Find the fewest people who reach an accuracy.

        Parameters
        ----------
        target : float
            The captured variance, between 0 and 1.
        epsilon : float, optional
            By default the forecast's own.

        Returns
        -------
        int
        """
        if epsilon is None and np.ndim(self.epsilon):
            raise ValueError("This forecast is for several values of epsilon. Say which: rows_for(0.95, 1).")
        chosen = check_budget(self.epsilon if epsilon is None else epsilon, self.delta)[0]
        return math.ceil(
            _least(lambda n: _captured(self, n, chosen), target, 1, _MOST_ROWS, "number of rows")
        )


class _Curve:
    """The captured variance as a rising function of the signal, simulated only where it is asked for."""

    def __init__(self, simulation: Simulation) -> None:
        self.simulation = simulation
        self._known = {0: simulation.chance, _OCTAVES: 1.0}

    def at(self, signal: float) -> float:
        """Bisect the octaves, and keep each result between the two around it, so that the curve rises."""
        octave = math.log2(signal)
        low, high = 0, _OCTAVES
        known = self._known
        while high - low > 1 and known[high] - known[low] > _NEGLIGIBLE:
            middle = (low + high) // 2
            if middle not in known:
                known[middle] = min(max(self.simulation.captured(2**middle), known[low]), known[high])
            low, high = (low, middle) if octave < middle else (middle, high)
        return float(np.interp(octave, (low, high), (known[low], known[high])))


_curve = lru_cache(maxsize=4)(_Curve)


def _captured(plan: Forecast[Any], n_rows: float, epsilon: float) -> float:
    simulation = Simulation(
        shares=plan.variance_shares,
        n_columns=plan.n_columns,
        method=plan.method,
        pure=plan.delta == 0,
        pca=plan.pca,
        standardize=plan.standardize,
        bounded=plan.bounded,
        heavy_tails=plan.heavy_tails,
        even=plan.spread == "even",
    )
    return _curve(simulation).at(simulation.signal(n_rows, epsilon, plan.delta))


class _Assumptions(TypedDict, total=False):
    variance_shares: Iterable[float] | None
    pca: bool
    standardize: bool
    spread: Spread
    bounded: bool
    heavy_tails: bool


@overload
def forecast(
    n_rows: int, n_columns: int, k: int, *, epsilon: float, delta: float, **options: Unpack[_Assumptions]
) -> Forecast[float]: ...
@overload
def forecast(
    n_rows: int, n_columns: int, k: int, *, epsilon: _Several, delta: float, **options: Unpack[_Assumptions]
) -> Forecast[Array]: ...
def forecast(
    n_rows: int,
    n_columns: int,
    k: int,
    *,
    epsilon: float | _Several,
    delta: float,
    variance_shares: Iterable[float] | None = None,
    pca: bool = False,
    standardize: bool = False,
    spread: Spread = "even",
    bounded: bool = False,
    heavy_tails: bool = True,
) -> Forecast[Any]:
    """Say what accuracy `private_svd` under `Row`, or `PrivatePCA`, would reach. No data is read.

    The mechanism is run on generated rows, which takes a few seconds and gives the same answer each time.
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
        Forecast `PrivatePCA`, without or with `standardize`.
    spread : {"even", "typical"}
        Whether all columns weigh the same in the leading directions, as in embeddings, or some weigh far more
        than others, as with words. "even" is harder. Standardized columns are always taken to be even.
    bounded : bool
        Whether the PCA will be given bounds, which may be loose.
    heavy_tails : bool
        Whether some columns of the PCA may be skewed, as costs are. False suits ratings, scores and pixels.

    Returns
    -------
    Forecast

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
    pca = bool(pca or standardize)
    plan: Forecast[Any] = Forecast(
        captured_variance=math.nan,
        epsilon=epsilons if several else float(epsilons[0]),
        delta=float(delta),
        method=pca_method(n_columns, k, pure=delta == 0) if pca else automatic(n_columns, pure=delta == 0),
        n_rows=n_rows,
        n_columns=n_columns,
        k=k,
        variance_shares=tuple(_leading_shares(variance_shares, k, n_columns).tolist()),
        pca=pca,
        standardize=bool(standardize),
        spread=spread,
        bounded=bool(bounded),
        heavy_tails=bool(heavy_tails),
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
    while not math.isclose(low, high):
        middle = math.sqrt(low * high)
        low, high = (low, middle) if captured(middle) >= target else (middle, high)
    return high
