"""A call's privacy parameters, and the base of the handles that bind them to data and to a unit."""

import copy
import warnings
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from npm_toolkit.data.randomness import Seed
from npm_toolkit.notices import SeededRunWarning
from npm_toolkit.privacy.accounting import Guarantee, check_budget
from npm_toolkit.privacy.budget import Budget, SubBudget
from npm_toolkit.privacy.ledger_store import BaseLedger
from npm_toolkit.privacy.noise import Sampler
from npm_toolkit.privacy.receipt import Claim
from npm_toolkit.privacy.units import Unit

BoundUnit = TypeVar("BoundUnit", bound=Unit)
# `share_for` returns at least `most` / _LEAST_PART. A smaller share would save too little to matter.
_LEAST_PART = 10


@dataclass(frozen=True)
class PrivacyParameters:
    """The privacy arguments of one call, checked. `command` names the call in a ledger."""

    epsilon: float
    delta: float
    ledger: BaseLedger | None = None
    seed: Seed | Sampler = None
    command: str = ""

    def __post_init__(self) -> None:
        check_budget(self.epsilon, self.delta)
        if not isinstance(self.ledger, BaseLedger | None):
            raise TypeError(f"ledger must be a Ledger, not {self.ledger!r}.")
        if self.seed is not None:
            if self.ledger is not None:
                raise ValueError("A seeded run is not private, so a ledger refuses it. Remove the seed.")
            message = "A seeded run is not private: its noise can be reproduced. Remove the seed to publish."
            warnings.warn(message, SeededRunWarning, stacklevel=4)

    @property
    def pure(self) -> bool:
        return self.delta == 0


class Handle(Generic[BoundUnit]):
    """Data, its unit and its budget, bound together. It shows public shape, and gives released values.

    A handle makes its own budget, before it touches the data, and takes each sensitivity from its own unit.
    Its methods take public tensors and numbers, and never a function, so no caller's code sees a row.
    A view, such as the rows about a new centre, has the same neighbours and spends the same budget.
    An error from a query may depend on the data, so a mechanism never catches one.
    """

    device: torch.device

    def __init__(self, unit: BoundUnit, parameters: PrivacyParameters, selection_delta: float = 0.0) -> None:
        self._unit = unit
        self._notes: list[str] = []
        sampler = parameters.seed if isinstance(parameters.seed, Sampler) else Sampler(parameters.seed)
        guarantee = Guarantee(*check_budget(parameters.epsilon, parameters.delta, selection_delta))
        self._whole = Budget(
            unit.key, guarantee, sampler, parameters.ledger, parameters.command, type(unit).__name__
        )
        self._budget: Budget | SubBudget = self._whole
        self._seeded = parameters.seed is not None
        self._has_ledger = parameters.ledger is not None
        self._earlier: Claim | None = None
        self._coins = sampler.coins
        self.rng: np.random.Generator = sampler.public

    @property
    def unit(self) -> BoundUnit:
        return self._unit

    @property
    def pure(self) -> bool:
        """Whether δ is 0, so that the noise is Laplace's."""
        return self._whole.guarantee.pure

    @property
    def remaining(self) -> float:
        """The share of the budget that is not yet spent."""
        return self._budget.remaining

    def noise_scale(self, sensitivity: float = 1.0, share: float = 1.0) -> float:
        """Return the standard deviation that a release would have. This reads no data and costs nothing."""
        return self._budget.noise_scale(sensitivity, share)

    def share_for(self, sensitivity: float, noise: float, most: float) -> float:
        """Return the share at which a release has this standard deviation, but at most `most`."""
        ratio = self.noise_scale(sensitivity) / noise
        return min(max(ratio if self.pure else ratio**2, most / _LEAST_PART), most)

    def sub_budget(self, share: float) -> Self:
        """Return a view for one stage, which sees `share` of the budget as all of it."""
        return self._view(_budget=SubBudget(self._budget, share))

    def spending(self, other: "Handle[Any]") -> Self:
        """Return a view that spends `other`'s budget in place of its own. Both have the same neighbours."""
        if self._whole.releases or other.unit.key != self._unit.key:
            raise RuntimeError("Only an unused handle with the same neighbours can take over a budget.")
        taken = "_whole", "_budget", "_coins", "rng", "_seeded", "_has_ledger", "_notes"
        return self._view(**{name: vars(other)[name] for name in taken})

    def include(self, earlier: Claim) -> None:
        """Make an earlier release part of this one, before any query. It must protect the same people."""
        grouped = self._whole.charge.grouped
        column = self._whole.charge.column
        if earlier.unit.key != self._unit.key or (grouped and not earlier.grouped):
            raise ValueError(
                f"The projection is published with this result, and protects less: {earlier.neighbours}. "
                "Release it again with the unit and the groups of this call."
            )
        if grouped and column and earlier.protected_column not in (None, column):
            raise ValueError(
                f"The projection protects each {earlier.protected_column!r}, and this call each "
                f"{column!r}. Release it again with groups={column!r}."
            )
        if earlier.seeded:
            problem = "The projection comes from a seeded run, so this result is not private"
            remedy = "Release the projection again without a seed."
            if self._has_ledger:
                raise ValueError(f"{problem} and a ledger refuses it. {remedy}")
            warnings.warn(f"{problem}. {remedy}", SeededRunWarning, stacklevel=3)
            self._seeded = True
        self._earlier = earlier

    def note(self, sentence: str) -> None:
        """Add a sentence about public choices to the receipt."""
        self._notes.append(sentence)

    def claim(self, *notes: str) -> Claim:
        """Return the guarantee, and every release that this handle or a view of it has made."""
        charge = self._whole.charge
        return Claim(
            unit=self._unit,
            epsilon=charge.guarantee.epsilon,
            delta=charge.guarantee.delta,
            seeded=self._seeded,
            releases=sum((branch.releases for branch in self._whole.branches), self._whole.releases),
            selection_delta=charge.guarantee.selection_delta,
            notes=(*self._notes, *notes),
            protected_column=charge.column,
            grouped=charge.grouped,
            earlier=self._earlier,
            cost=charge.cost,
            **self._whole.ledger_entry,
        )

    @staticmethod
    def _public(tensor: Tensor, *shape: int | None) -> Tensor:
        """Check a public argument. A wrong shape could broadcast past a sensitivity, and NaN reveal a row."""
        fits = tensor.ndim == len(shape) and all(
            a in (None, b) for a, b in zip(shape, tensor.shape, strict=True)
        )
        if not (fits and tensor.dtype == torch.float64 and tensor.sum().isfinite()):
            raise RuntimeError(
                f"A query needs finite float64 values of shape {shape}, not {tuple(tensor.shape)}."
            )
        return tensor

    def _view(self, **changes: Any) -> Self:
        view = copy.copy(self)
        vars(view).update(changes)
        return view
