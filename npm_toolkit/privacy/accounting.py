"""Accounting in μ-Gaussian differential privacy (μ-GDP), within one call and over the calls of a ledger.

Gaussian noise of scale σ on a query of L2 sensitivity Δ is μ-GDP for μ = Δ/σ, and releases compose to
μ² = Σμᵢ² [1]. That also holds if each μᵢ is chosen from earlier releases, as long as a privacy filter refuses
any release that would take the sum past a cap fixed beforehand [2, 3]. `Budget` and `Account` are such
filters. The analytic Gaussian mechanism [4] gives the exact δ(ε) = Φ(μ/2 − ε/μ) − e^ε·Φ(−μ/2 − ε/μ).
Pure releases are not Gaussian. They have a filter of their own, whose cap adds to the ε of the other [6].

[1] Dong, Roth and Su. Gaussian differential privacy. JRSS B, 2022.
[2] Smith and Thakurta. Fully adaptive composition for Gaussian differential privacy. arXiv:2210.17520, 2022.
[3] Koskela, Tobaben and Honkela. Individual privacy accounting with Gaussian differential privacy. ICLR 2023.
[4] Balle and Wang. Improving the Gaussian mechanism for differential privacy. ICML 2018.
[5] Gopi, Gulhane, Kulkarni, Shen, Shokouhi and Yekhanin. Differentially private set union. ICML 2020.
[6] Vadhan and Zhang. Concurrent composition theorems for differential privacy. STOC 2023.
"""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from decimal import Context
from functools import lru_cache
from numbers import Real
from typing import Any

from npm_toolkit.data.checks import check_positive
from npm_toolkit.privacy.units import Neighbours

# Beyond this range the curve can no longer be evaluated to the accuracy that the noise margin covers.
MIN_EPSILON = 1e-4
MAX_EPSILON = 1e9
# Forgives rounding in a sum of costs. The margin on every noise scale is far larger.
ROUNDING = 1e-12
# An ε is shown to this many digits, which is few enough to type.
DIGITS = 4


def check_budget(epsilon: Any, delta: Any, selection_delta: Any = 0.0) -> tuple[float, float, float]:
    """Return the three as floats, or refuse them."""
    if not MIN_EPSILON <= check_positive("epsilon", epsilon) <= MAX_EPSILON:
        raise ValueError(f"epsilon must be from {MIN_EPSILON:g} to {MAX_EPSILON:g}, not {epsilon}.")
    if not isinstance(delta, Real) or not 0 <= float(delta) < 1:
        raise ValueError(f"delta must be at least 0 and below 1, such as 1e-6, not {delta!r}.")
    if not isinstance(selection_delta, Real) or (
        selection_delta and not 0 < float(selection_delta) < float(delta)
    ):
        raise ValueError(f"selection_delta is a part of delta={delta}: it cannot be {selection_delta!r}.")
    return float(epsilon), float(delta), float(selection_delta)


def log_delta(epsilon: float, mu: float) -> float:
    """Return log δ at `epsilon` for a μ-GDP release."""
    from scipy.special import log_ndtr  # The command's help loads this module, and must not wait for SciPy.

    first = float(log_ndtr(mu / 2 - epsilon / mu))
    ratio = epsilon + float(log_ndtr(-mu / 2 - epsilon / mu)) - first
    # Where rounding hides the difference, the first term alone is still an upper bound.
    return first + math.log(-math.expm1(ratio)) if ratio < 0 else first


@lru_cache(maxsize=256)
def gaussian_mu(epsilon: float, delta: float) -> float:
    """Return the largest μ that is (ε, δ)-private, rounded down."""
    return _bisect(lambda mu: log_delta(epsilon, mu) <= math.log(delta))[0]


def gaussian_epsilon(mu: float, delta: float) -> float:
    """Return the smallest ε at which μ is (ε, δ)-private, rounded up."""
    if mu == 0 or log_delta(0, mu) <= math.log(delta):
        return 0.0
    return _bisect(lambda epsilon: log_delta(epsilon, mu) > math.log(delta))[1]


def selection_threshold(scale: float, max_keys: int, delta: float) -> float:
    """Return a threshold that a user's unique keys all stay below, with probability at least 1 − `delta`.

    The user has t ≤ `max_keys` keys that nobody else has, each with weight at most 1/√t and Gaussian noise
    of this `scale` (the weighted Gaussian mechanism of [5]).
    """
    import numpy as np
    from scipy.special import ndtri

    counts = np.arange(1, max_keys + 1)
    tails = -np.expm1(math.log1p(-delta) / counts)
    return float((counts**-0.5 - scale * ndtri(tails)).max())


def _bisect(holds: Callable[[float], bool]) -> tuple[float, float]:
    """Return close bounds on the x > 0 at which `holds` changes from true to false."""
    low = high = 1.0
    while not holds(low):
        low /= 2
    while holds(high):
        high *= 2
    while high - low > max(1e-14 * high, math.ulp(high)):
        middle = (low + high) / 2
        if holds(middle):
            low = middle
        else:
            high = middle
    return low, high


@dataclass(frozen=True)
class Cost:
    """The three quantities that compose over calls: a pure ε, a Gaussian μ, and a δ for selecting items."""

    pure_epsilon: float = 0.0
    mu: float = 0.0
    selection_delta: float = 0.0

    def epsilon_at(self, gaussian_delta: float) -> float:
        """Return the ε of the whole, at a δ of `gaussian_delta` plus `selection_delta`."""
        return self.pure_epsilon + gaussian_epsilon(self.mu, gaussian_delta)


def compose(costs: Sequence[Cost]) -> Cost:
    """Return the cost of several calls on the same people."""
    return Cost(
        math.fsum(cost.pure_epsilon for cost in costs),
        math.hypot(*(cost.mu for cost in costs)),
        math.fsum(cost.selection_delta for cost in costs),
    )


@dataclass(frozen=True)
class Guarantee:
    """An (ε, δ), less what is set aside: `selection_delta` for selecting items, and a pure reserve."""

    epsilon: float
    delta: float
    selection_delta: float
    pure_epsilon: float = 0.0

    @property
    def pure(self) -> bool:
        return self.delta == 0

    @property
    def gaussian_delta(self) -> float:
        return self.delta - self.selection_delta

    @property
    def cost(self) -> Cost:
        """The most that can be spent under this guarantee."""
        if self.pure:
            return Cost(self.epsilon)
        mu = gaussian_mu(self.epsilon - self.pure_epsilon, self.gaussian_delta)
        return Cost(self.pure_epsilon, mu, self.selection_delta)


@dataclass(frozen=True)
class Charge:
    """One call, of whose data it holds only a column's name. Another tool's release has no `neighbours`.

    The `cost` is what counts. The `guarantee` is what the call asked for, and `id` is random.
    """

    guarantee: Guarantee
    cost: Cost
    neighbours: Neighbours | None = None
    command: str = ""
    unit: str = ""
    grouped: bool = False
    column: str | None = None
    note: str = ""
    date: str = ""
    id: str | None = None


def is_name(column: str | None) -> bool:
    """Say whether a column is known by a name. A position says nothing of who is in another file."""
    return column is not None and not re.fullmatch(r"column \d+", column)


@dataclass(frozen=True)
class Account:
    """A ledger's cap, and the charges against it at one moment."""

    cap: Guarantee
    charges: tuple[Charge, ...] = ()

    @property
    def cost(self) -> Cost:
        return compose([charge.cost for charge in self.charges])

    @property
    def spent(self) -> float:
        return self.cost.epsilon_at(self.cap.gaussian_delta)

    @property
    def neighbours(self) -> Neighbours | None:
        return next((charge.neighbours for charge in self.charges if charge.neighbours), None)

    @property
    def column(self) -> str | None:
        return next((charge.column for charge in self.charges if is_name(charge.column)), None)

    @property
    def selection_delta_left(self) -> float:
        left = self.cap.selection_delta - self.cost.selection_delta
        return left if left > ROUNDING * self.cap.selection_delta else 0.0

    def largest_epsilon(self, delta: float, calls: int = 1) -> float:
        """Return the most that each of these calls may ask for, rounded down. It is 0 if they do not fit."""
        cap = self.cap.cost
        spent = self.cost
        if delta:
            exact = gaussian_epsilon(math.sqrt(max(cap.mu**2 - spent.mu**2, 0) / calls), delta)
        else:
            exact = (cap.pure_epsilon - spent.pure_epsilon) / calls
        digits = Context(prec=DIGITS)
        epsilon = digits.create_decimal_from_float(min(exact, MAX_EPSILON))
        while float(epsilon) >= MIN_EPSILON:
            each = Guarantee(float(epsilon), delta, 0.0).cost
            if self.holds(Cost(calls * each.pure_epsilon, math.sqrt(calls) * each.mu)):
                return float(epsilon)
            epsilon = digits.next_minus(epsilon)
        return 0.0

    def holds(self, cost: Cost) -> bool:
        """Say whether each of the three quantities stays within its own cap."""
        totals = zip(astuple(compose([self.cost, cost])), astuple(self.cap.cost), strict=True)
        return all(total <= cap * (1 + ROUNDING) for total, cap in totals)

    def check(self, charge: Charge) -> None:
        """Refuse a charge that protects something else, or does not fit."""
        if charge.neighbours and self.neighbours not in (None, charge.neighbours):
            raise ValueError(
                f"This ledger protects {self.neighbours}, and this call {charge.neighbours}. "
                "Their costs do not add up: use one unit for a ledger."
            )
        if is_name(charge.column) and self.column not in (None, charge.column):
            raise ValueError(
                f"This ledger protects each {self.column!r}, and this call each {charge.column!r}. If both "
                f"stand for the same people, rename the column to {self.column!r}, and give that name in "
                "groups= or columns= (--person-column or --columns). If not, their costs do not add up. "
                f"Protect each {self.column!r} here too, or use another ledger if nobody is in both."
            )
        self.check_cost(charge.cost)

    def check_cost(self, cost: Cost, subject: str = "This release") -> None:
        """Refuse a cost that does not fit, and say what would."""
        if self.holds(cost):
            return
        cap = self.cap
        if cost.mu and cap.pure:
            raise ValueError("This ledger has delta=0, so it holds only pure releases, with delta=0.")
        if cost.pure_epsilon and not cap.cost.pure_epsilon:
            raise ValueError(
                "This ledger has no reserve for pure releases, such as those with delta=0. Use a delta "
                "above 0, or set one aside when you make a ledger, with pure_epsilon= (--pure-epsilon)."
            )
        if not self.holds(Cost(selection_delta=cost.selection_delta)):
            advice = (
                "ask for a smaller delta"
                if self.selection_delta_left
                else "set some aside when you make a ledger, with selection_delta= (--selection-delta)"
            )
            raise ValueError(
                f"Selecting items takes selection_delta={cost.selection_delta:g}, and this ledger has "
                f"{self.selection_delta_left:g} left. Pass a public catalogue with items= "
                f"(--items), or {advice}."
            )
        most = {delta: self.largest_epsilon(delta) for delta in (cap.delta, 0)}
        offers = " or ".join(f"ε = {most[delta]:g} at δ = {delta:g}" for delta in most if most[delta])
        raise ValueError(
            f"{subject} would pass this ledger's cap: it has spent ε = {self.spent:.4g} of {cap.epsilon:g} "
            f"at δ = {cap.delta:g}. " + (f"One more may ask for {offers}." if offers else "Nothing is left.")
        )
