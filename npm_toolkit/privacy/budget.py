"""The only code that turns a sensitive value into a plain one: charge first, then add noise.

Only a handle builds a `Sensitive` or a `Score`, and only its own budget opens one. Whatever is computed from
the releases is post-processing, and costs nothing.
"""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from npm_toolkit.privacy.accounting import ROUNDING, Charge, Cost, Guarantee, selection_threshold
from npm_toolkit.privacy.ledger_store import BaseLedger
from npm_toolkit.privacy.noise import Sampler, grid_step
from npm_toolkit.privacy.receipt import Noisy, Release
from npm_toolkit.privacy.rounding import MARGIN
from npm_toolkit.privacy.units import Edge, Neighbours

# Past this ε a flip is rarer than one in 10¹⁰ pairs, and the gaps between flips would outgrow a float64.
_MOST_RESPONSE_EPSILON = 25.0


@dataclass(frozen=True)
class Sensitive:
    """A float64 value that neighbours move by at most `l2` in Euclidean norm, and `l1` in summed magnitude.

    A query with no `l1` cannot be released under pure ε. A `symmetric` matrix gets symmetric noise.
    """

    value: Tensor = field(repr=False)
    l2: float
    l1: float | None = None
    symmetric: bool = False


@dataclass(frozen=True)
class Score:
    """A symmetric matrix C such that adding a row raises uᵀCu, for every unit u, by 0 to `sensitivity`."""

    value: Tensor = field(repr=False)
    sensitivity: float


def response_scale(epsilon: float) -> float:
    """Return 1/ε for a randomized response. The margin covers the rounding of its chance."""
    return MARGIN / min(epsilon, _MOST_RESPONSE_EPSILON)


class Budget:
    """The privacy filter of one call: an (ε, δ), spent in shares that add up to at most 1.

    A share is a part of μ² for Gaussian noise (δ > 0), and of ε for Laplace noise (δ = 0). It may be chosen
    from earlier releases. Making the budget refuses a call that the ledger cannot afford. The ledger is
    charged at the first release, so bad input costs nothing. A single `charge` covers the whole call, so
    its cost must be final before the first release.
    """

    def __init__(
        self,
        neighbours: Neighbours,
        guarantee: Guarantee,
        sampler: Sampler,
        ledger: BaseLedger | None = None,
        command: str = "",
        unit: str = "",
    ) -> None:
        self.guarantee = guarantee
        self.releases: tuple[Release, ...] = ()
        self.charge = Charge(guarantee, guarantee.cost, neighbours, command, unit)
        self.ledger_entry: dict[str, Any] = {}
        self.branches: tuple[Budget, ...] = ()
        self._neighbours = neighbours
        self._sampler = sampler
        self._ledger = ledger
        self._selection_delta_left = guarantee.selection_delta
        self._process = os.getpid()
        if ledger is not None:
            # A graph may yet be released by randomized response, which the pure reserve pays for.
            pure = Cost(guarantee.epsilon)
            may_respond = unit == Edge.__name__ and self.holds(pure)
            ledger._account().check(replace(self.charge, cost=pure) if may_respond else self.charge)

    def __reduce__(self) -> NoReturn:
        raise TypeError("A budget cannot be copied or pickled: the copy could be spent again.")

    @property
    def remaining(self) -> float:
        """The share that is not yet spent."""
        return 0.0 if self.branches else 1 - math.fsum(release.share for release in self.releases)

    def noise_scale(self, sensitivity: float, share: float) -> float:
        """Return the standard deviation that a release would have. This reads no data and costs nothing."""
        return self._scale(sensitivity, share) * (math.sqrt(2) if self.guarantee.pure else 1)

    def release(self, query: Sensitive, share: float, name: str) -> Noisy:
        """Spend `share` on a noisy copy of the query's value."""
        mechanism = "laplace" if self.guarantee.pure else "gaussian"
        sensitivity = query.l1 if self.guarantee.pure else query.l2
        if sensitivity is None:
            raise ValueError(f"Releasing {name} needs Gaussian noise. Pass a delta above 0, such as 1e-6.")
        scale = self._charge(query.value, name, mechanism, sensitivity, share)
        value = self._sampler.add(query.value, mechanism, scale, symmetric=query.symmetric)
        return Noisy(value, self.noise_scale(sensitivity, share))

    def direction(self, score: Score, share: float, name: str) -> Tensor:
        """Spend `share` of a pure budget on a unit vector from the exponential mechanism.

        The score is monotone in the data, so the factor 2 of McSherry and Talwar (FOCS 2007) is not needed.
        """
        if not self.guarantee.pure:
            raise RuntimeError("The exponential mechanism is charged to a pure budget only.")
        scale = self._charge(score.value, name, "exponential", score.sensitivity, share)
        return self._sampler.direction(score.value, scale)

    def holds(self, cost: Cost) -> bool:
        """Say whether the ledger, if there is one, has room for this cost."""
        return self._ledger is None or self._ledger._account().holds(cost)

    def declare(self, **changes: Any) -> None:
        """Set fields of the charge, such as its cost or who is protected."""
        if self.releases:
            raise RuntimeError("This call has been charged, so its charge cannot change.")
        self.charge = replace(self.charge, **changes)

    def respond(self, ones: np.ndarray, length: int, name: str) -> np.ndarray:
        """Spend all of ε on randomized response (Warner, JASA 1965). Neighbours differ in one of the bits."""
        self.declare(cost=Cost(self.guarantee.epsilon))
        scale = response_scale(self.guarantee.epsilon)
        no_sum = torch.zeros(0, dtype=torch.float64, device="cpu")
        self._charge(no_sum, name, "randomized response", 1, 1, scale)
        return self._sampler.flip(ones, length, scale)

    def fork_cost(self, part: float) -> Cost:
        """Return what a ledger is charged for `fork`: all of ε as pure, and the second branch's μ."""
        return Cost(self.guarantee.epsilon, self._after(part).cost.mu)

    def fork(self, value: Tensor, l1: float, part: float, name: str) -> Noisy:
        """Spend `part` of ε on Laplace noise, and give each of two `branches` the whole remaining ε.

        The caller ensures that neighbours differ in the input of only one branch, and that the first is pure.
        """
        self.declare(cost=self.fork_cost(part))
        scale = self._charge(value, name, "laplace", l1, part, MARGIN * l1 / (part * self.guarantee.epsilon))
        self.branches = tuple(Budget(self._neighbours, self._after(part), self._sampler) for _ in range(2))
        return Noisy(self._sampler.add(value, "laplace", scale), math.sqrt(2) * scale)

    def _after(self, part: float) -> Guarantee:
        return replace(self.guarantee, epsilon=(1 - part) * self.guarantee.epsilon)

    def select(
        self, counts: Sensitive, keys: Sequence[str], max_keys: int, share: float, name: str
    ) -> tuple[list[str], Noisy]:
        """Spend `share` and the selection δ on partition selection: keep keys with a high noisy count.

        `keys` are those that occur in the data, so they are private. A user adds `counts.l2 / √t` to the
        count of each of their t ≤ `max_keys` keys. Returns the kept keys, sorted, with their noisy counts.
        """
        delta = self._selection_delta_left
        self._selection_delta_left = 0.0
        if not delta:
            raise RuntimeError("This budget has no δ left for a selection.")
        order = sorted(range(len(keys)), key=keys.__getitem__)
        values = counts.value[torch.tensor(order, dtype=torch.long, device=counts.value.device)]
        scale = self._charge(values, name, "gaussian", counts.l2, share)
        noisy = self._sampler.add_to_counts(values, scale, [keys[i] for i in order], max_keys)
        weight = MARGIN * counts.l2
        threshold = weight * selection_threshold(scale / weight, max_keys, delta) + grid_step(scale)
        # A key with no weight may exist because of one user alone, and the threshold does not allow for it.
        kept = (noisy > threshold) & (values > 0)
        return [str(keys[order[i]]) for i in kept.nonzero()[:, 0].tolist()], Noisy(noisy[kept], scale)

    def _scale(self, sensitivity: float, share: float) -> float:
        whole = self.guarantee.cost
        cost = share * whole.pure_epsilon if self.guarantee.pure else math.sqrt(share * whole.mu**2)
        return MARGIN * sensitivity / cost

    def _charge(
        self, value: Tensor, name: str, mechanism: str, sensitivity: float, share: float, scale: float = 0
    ) -> float:
        if os.getpid() != self._process:
            raise RuntimeError("A forked copy of a budget cannot be spent.")
        if value.dtype != torch.float64 or not 0 < sensitivity < math.inf:
            raise RuntimeError(f"{name} is not a float64 value with a finite, positive sensitivity.")
        if not value.sum().isfinite():
            raise ValueError(f"The sum for {name!r} is not finite. Rescale the data.")
        if not 0 < share <= self.remaining + ROUNDING:
            raise RuntimeError(
                f"{name} asks for {share:.6g} of the budget, and {self.remaining:.6g} is left."
            )
        if self._ledger is not None and not self.releases:
            self.ledger_entry = self._ledger._charge(self.charge)
        scale = scale or self._scale(sensitivity, share)
        self.releases += (Release(name, mechanism, float(sensitivity), float(scale), float(share)),)
        return scale


class SubBudget:
    """A `part` of a budget, for one stage of a mechanism. Its shares are parts of that part."""

    def __init__(self, budget: "Budget | SubBudget", part: float) -> None:
        self._budget = budget
        self._part = part
        self._others = budget.remaining - part

    @property
    def remaining(self) -> float:
        return (self._budget.remaining - self._others) / self._part

    def noise_scale(self, sensitivity: float, share: float) -> float:
        return self._budget.noise_scale(sensitivity, share * self._part)

    def release(self, query: Sensitive, share: float, name: str) -> Noisy:
        return self._budget.release(query, share * self._part, name)

    def direction(self, score: Score, share: float, name: str) -> Tensor:
        return self._budget.direction(score, share * self._part, name)
