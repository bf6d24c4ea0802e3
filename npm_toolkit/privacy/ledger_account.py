"""The arithmetic of a ledger: what its charges add up to, and whether one more fits."""

import math
from dataclasses import dataclass
from decimal import Context

from npm_toolkit.privacy.accounting import MAX_EPSILON, MIN_EPSILON, gaussian_epsilon, gaussian_mu
from npm_toolkit.privacy.units import Neighbours

# Forgives rounding in a sum of costs. The margin on every noise scale is far larger.
ROUNDING = 1e-12
# An ε is shown to this many digits, which is few enough to type.
DIGITS = 4


@dataclass(frozen=True)
class Guarantee:
    """An (ε, δ) in which `selection_delta` of the δ is set aside for selecting items."""

    epsilon: float
    delta: float
    selection_delta: float

    @property
    def pure(self) -> bool:
        return self.delta == 0

    @property
    def cost(self) -> float:
        """The quantity that adds up over releases: ε if pure, and otherwise μ²."""
        return (
            self.epsilon if self.pure else gaussian_mu(self.epsilon, self.delta - self.selection_delta) ** 2
        )


@dataclass(frozen=True)
class Charge:
    """One call. Nothing here comes from its data."""

    date: str
    command: str
    note: str
    unit: str
    grouped: bool
    neighbours: Neighbours
    guarantee: Guarantee


@dataclass(frozen=True)
class Account:
    """A cap, and the charges against it at one moment."""

    cap: Guarantee
    charges: tuple[Charge, ...] = ()

    @property
    def cost(self) -> float:
        return math.fsum(charge.guarantee.cost for charge in self.charges)

    @property
    def spent(self) -> float:
        cap = self.cap
        return (
            self.cost if cap.pure else gaussian_epsilon(math.sqrt(self.cost), cap.delta - cap.selection_delta)
        )

    @property
    def selection_delta_spent(self) -> float:
        return math.fsum(charge.guarantee.selection_delta for charge in self.charges)

    @property
    def selection_delta_left(self) -> float:
        left = self.cap.selection_delta - self.selection_delta_spent
        return left if left > ROUNDING * self.cap.selection_delta else 0.0

    @property
    def largest_epsilon(self) -> float:
        """The most that one more call may ask for at the cap's δ, rounded down. It is 0 if none fits."""
        left, digits = max(self.cap.cost - self.cost, 0.0), Context(prec=DIGITS)
        exact = left if self.cap.pure else gaussian_epsilon(math.sqrt(left), self.cap.delta)
        epsilon = digits.create_decimal_from_float(min(exact, MAX_EPSILON))
        while float(epsilon) >= MIN_EPSILON:
            if self._affords(Guarantee(float(epsilon), self.cap.delta, 0.0)):
                return float(epsilon)
            epsilon = digits.next_minus(epsilon)
        return 0.0

    def check(self, neighbours: Neighbours, call: Guarantee) -> None:
        """Refuse a call that does not fit."""
        cap = self.cap
        if self.charges and self.charges[0].neighbours != neighbours:
            raise ValueError(
                f"This ledger protects {self.charges[0].neighbours}, and this call {neighbours}. "
                "Their costs do not add up: use one unit for a ledger."
            )
        if call.pure != cap.pure:
            raise ValueError(
                f"This ledger has delta={cap.delta:g} and this call delta={call.delta:g}. "
                "A ledger holds calls with delta=0 or calls with delta>0, not both."
            )
        if self.selection_delta_spent + call.selection_delta > cap.selection_delta * (1 + ROUNDING):
            advice = (
                "ask for a smaller delta"
                if self.selection_delta_left
                else "set some aside when you make a ledger, with selection_delta= (--selection-delta)"
            )
            raise ValueError(
                f"Selecting items takes selection_delta={call.selection_delta:g}, and this ledger has "
                f"{self.selection_delta_left:g} left. Pass a public catalogue with items= "
                f"(--items), or {advice}."
            )
        if not self._affords(call):
            most = self.largest_epsilon
            raise ValueError(
                f"A call with epsilon={call.epsilon:g}, delta={call.delta:g} would pass this ledger's cap: "
                f"it has spent ε = {self.spent:.4g} of {cap.epsilon:g} at δ = {cap.delta:g}. "
                + (f"One more call may ask for epsilon={most:g} at that δ." if most else "Nothing is left.")
            )

    def _affords(self, call: Guarantee) -> bool:
        return self.cost + call.cost <= self.cap.cost * (1 + ROUNDING)
