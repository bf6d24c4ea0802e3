"""A cap on the combined cost of several private calls on one data set."""

import math
import os
import threading
from dataclasses import dataclass
from typing import Any, NoReturn

from npm_toolkit.privacy.accounting import check_budget, gaussian_epsilon, gaussian_mu
from npm_toolkit.privacy.units import Neighbours

# Forgives rounding in a sum of costs. The margin on every noise scale is far larger.
ROUNDING = 1e-12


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


class Ledger:
    """Cap the combined privacy cost of the calls that are given this ledger.

    A call that would pass the cap is refused before it reads any data. Copies share their state,
    pickling fails and a forked process is refused, so no clone, grid search or pool can reset the count.

    Parameters
    ----------
    epsilon, delta : float
        The guarantee of all calls together. With ``delta=0`` their ε add up. Otherwise they compose
        exactly, which fits more calls than adding would.
    selection_delta : float
        The part of `delta` kept for `private_complete` calls that select their items.

    Examples
    --------
    >>> import numpy as np, npm_toolkit as nt
    >>> ledger = nt.Ledger(epsilon=2, delta=1e-6)
    >>> rows = np.ones((5000, 3))
    >>> for _ in range(3):
    ...     result = nt.private_svd(rows, 1, unit=nt.Row(2), epsilon=1, delta=1e-6, ledger=ledger)
    >>> round(ledger.spent, 2)
    1.81
    """

    def __init__(self, epsilon: float, delta: float, selection_delta: float = 0) -> None:
        self._cap = Guarantee(*check_budget(epsilon, delta, selection_delta))
        self._calls: list[Guarantee] = []
        self._neighbours: Neighbours | None = None
        self._lock = threading.RLock()
        self._process = os.getpid()

    @property
    def epsilon(self) -> float:
        return self._cap.epsilon

    @property
    def delta(self) -> float:
        return self._cap.delta

    @property
    def spent(self) -> float:
        """The ε of all calls so far, at the ledger's δ."""
        cost = math.fsum(call.cost for call in self._calls)
        return (
            cost
            if self._cap.pure
            else gaussian_epsilon(math.sqrt(cost), self.delta - self._cap.selection_delta)
        )

    def _check(self, neighbours: Neighbours, call: Guarantee) -> None:
        self._check_process()
        if self._neighbours not in (None, neighbours):
            raise ValueError(
                f"This ledger protects {self._neighbours}, and this call {neighbours}. "
                "Their costs do not add up: use one unit for a ledger."
            )
        if call.pure != self._cap.pure:
            raise ValueError(
                f"This ledger has delta={self.delta:g} and this call delta={call.delta:g}. "
                "A ledger holds calls with delta=0 or calls with delta>0, not both."
            )
        calls = [*self._calls, call]
        if math.fsum(each.selection_delta for each in calls) > self._cap.selection_delta * (1 + ROUNDING):
            raise ValueError(
                f"Selecting items takes selection_delta={call.selection_delta:g}, more than this ledger has "
                "left. Pass items=, or make the ledger with a larger selection_delta."
            )
        if math.fsum(each.cost for each in calls) > self._cap.cost * (1 + ROUNDING):
            raise ValueError(
                f"A call with epsilon={call.epsilon:g}, delta={call.delta:g} would pass this ledger's cap: "
                f"it has spent ε = {self.spent:.4g} of {self.epsilon:g} at δ = {self.delta:g}."
            )

    def _charge(self, neighbours: Neighbours, call: Guarantee) -> None:
        self._check_process()  # A fork copies the lock too, and may copy it held.
        with self._lock:
            self._check(neighbours, call)
            self._neighbours = neighbours
            self._calls.append(call)

    def _check_process(self) -> None:
        if os.getpid() != self._process:
            raise RuntimeError(
                "This Ledger was made in another process, and a forked copy would keep its own count. "
                "Make the private calls in that process, or on its threads."
            )

    def __copy__(self) -> "Ledger":
        return self

    def __deepcopy__(self, memo: Any) -> "Ledger":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A Ledger cannot be pickled, as the copy would keep its own count. Run in one process "
            "(n_jobs=1), or save an estimator after set_params(ledger=None)."
        )

    def __repr__(self) -> str:
        return f"<Ledger: spent ε = {self.spent:.4g} of {self.epsilon:g} at δ = {self.delta:g}>"
