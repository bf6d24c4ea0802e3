"""What a private call releases: noisy values, and the record of their cost."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from itertools import combinations
from typing import TYPE_CHECKING, NamedTuple, Self

from npm_toolkit.privacy.accounting import Cost, Guarantee, compose, is_name
from npm_toolkit.privacy.units import Unit

if TYPE_CHECKING:
    from torch import Tensor


class Noisy(NamedTuple):
    """A value, and the standard deviation of the noise in each of its entries."""

    value: "Tensor"
    scale: float


@dataclass(frozen=True)
class Release:
    """One use of a mechanism: "gaussian", "laplace", "exponential" or "randomized response".

    Its cost is `sensitivity / scale`: a μ for Gaussian noise, and otherwise an ε.
    """

    name: str
    mechanism: str
    sensitivity: float
    scale: float
    share: float


@dataclass(frozen=True)
class Claim:
    """The guarantee of one call, or of several. The public `Receipt` documents the fields, and words them."""

    unit: Unit
    epsilon: float
    delta: float
    seeded: bool
    releases: tuple[Release, ...]
    selection_delta: float = 0.0
    notes: tuple[str, ...] = ()
    protected_column: str | None = None
    grouped: bool = False
    earlier: "Claim | None" = None
    cost: Cost | None = None
    ledger_id: str | None = None
    charge_number: int | None = None
    charge_id: str | None = None
    parts: tuple[Self, ...] = ()
    same_people: bool | None = None
    apart: tuple[tuple[int, ...], ...] = ()

    @property
    def neighbours(self) -> str:
        """What the guarantee hides."""
        return "all the rows of one person, added or removed" if self.grouped else self.unit.neighbours

    @property
    def mu(self) -> float | None:
        """The μ of Gaussian differential privacy, or None if a release was seeded, pure or selected items."""
        cost = self._cost()
        return None if self.seeded or cost.pure_epsilon or cost.selection_delta else cost.mu

    @property
    def rho(self) -> float | None:
        """The ρ of zero-concentrated privacy, or None if a release was seeded or selected items."""
        cost = self._cost()
        return None if self.seeded or cost.selection_delta else (cost.pure_epsilon**2 + cost.mu**2) / 2

    def _cost(self) -> Cost:
        if self.cost:
            return self.cost
        # A stored receipt that states no cost was all pure or all Gaussian.
        if any(release.mechanism != "gaussian" for release in self.releases):
            return Cost(self.epsilon)
        return Guarantee(self.epsilon, self.delta, self.selection_delta).cost

    @classmethod
    def _joined(cls, claims: Sequence[Self], same_people: bool) -> Self:
        """Return the claim of a result that is computed from several releases, and from nothing else.

        Releases about the same people compose, and their ε is stated at the largest of their Gaussian δs plus
        all their selection δs. Otherwise each person is in one release, and the weakest guarantee holds.
        """
        costs = [claim._cost() for claim in claims]
        if same_people:
            cost = compose(costs)
            gaussian_delta = max(claim.delta - claim.selection_delta for claim in claims)
            epsilon = cost.epsilon_at(gaussian_delta)
            delta = gaussian_delta + cost.selection_delta
        else:
            cost = Cost(*map(max, zip(*map(astuple, costs), strict=True)))
            epsilon = max(claim.epsilon for claim in claims)
            delta = max(claim.delta for claim in claims)
        columns = {claim.protected_column for claim in claims}
        return cls(
            unit=max((claim.unit for claim in claims), key=astuple),
            epsilon=epsilon,
            delta=delta,
            seeded=any(claim.seeded for claim in claims),
            releases=(),
            selection_delta=cost.selection_delta,
            protected_column=columns.pop() if len(columns) == 1 else None,
            grouped=claims[0].grouped,
            cost=cost,
            parts=tuple(part for claim in claims for part in claim.parts or [claim]),
            same_people=same_people,
            apart=_apart(claims, same_people),
        )


def _apart(claims: Sequence[Claim], same_people: bool) -> tuple[tuple[int, ...], ...]:
    """For each claim that sites share nobody, return the offsets that divide the joined parts into sites."""
    assertions = []
    cuts = [0]
    for claim in claims:
        own = [tuple(cuts[-1] + cut for cut in assertion) for assertion in claim.apart]
        if claim.same_people is False and not same_people:
            cuts += own.pop()[1:]  # Sites within a site are just more sites.
        else:
            cuts.append(cuts[-1] + (len(claim.parts) or 1))
        assertions += own
    return tuple(assertions if same_people else [*assertions, tuple(cuts)])


def check_combinable(claims: Sequence[Claim], same_people: bool) -> None:
    """Refuse releases whose guarantees are not about the same thing."""
    if any(claim.earlier for claim in claims):
        raise ValueError("A release that contains an earlier one cannot be combined.")
    protected = sorted({claim.neighbours for claim in claims})
    if len(protected) > 1:
        raise ValueError(
            f"These releases have different privacy units: one protects {protected[0]}, and another "
            f"{protected[1]}. Combine only releases that were made with the same unit and grouping."
        )
    columns = ({part.protected_column for part in claim.parts or [claim]} for claim in claims)
    named = {frozenset(filter(is_name, names)) for names in columns}
    for ours, theirs in combinations(filter(None, named), 2):
        if same_people and ours.isdisjoint(theirs):
            raise ValueError(
                f"These releases protect different columns ({', '.join(sorted(map(repr, ours | theirs)))}), "
                "so their guarantees are not about the same people."
            )
