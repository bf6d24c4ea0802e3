"""Privacy units. Each says which two inputs are neighbours, and so what a guarantee protects.

A unit's `key` tells a ledger that relation. Its `neighbours` says it in words.
"""

from dataclasses import dataclass
from typing import Any, Literal

from npm_toolkit.data.checks import check_positive

# The square of a bound, and its noise, must fit a float64.
BOUND_LIMIT = 1e100


@dataclass(frozen=True)
class Neighbours:
    """What a ledger protects, as plain data. Only costs with equal keys add up.

    A row, a group of rows and a user are all a "person" who is added or removed, whatever the clipping.
    """

    kind: Literal["person", "entry", "edge", "spectral"]
    max_change: float | None = None

    def __str__(self) -> str:
        return {
            "person": "one person, added or removed",
            "entry": f"one entry, changed by up to {self.max_change}",
            "edge": f"one edge (a mirrored pair of entries), changed by up to {self.max_change}",
            "spectral": f"any change of spectral norm up to {self.max_change}",
        }[self.kind]


def _check_bound(unit: Any, name: str) -> None:
    bound = check_positive(name, getattr(unit, name))
    if not 1 / BOUND_LIMIT <= bound <= BOUND_LIMIT:
        raise ValueError(f"{name} must be from {1 / BOUND_LIMIT:g} to {BOUND_LIMIT:g}. Rescale the data.")
    object.__setattr__(unit, name, bound)


@dataclass(frozen=True)
class Row:
    """Protect a whole row: neighbours differ by one row added or removed.

    Parameters
    ----------
    max_norm : float
        Longer rows are shrunk to this Euclidean length. Choose it without looking at the data.
    """

    max_norm: float

    key = Neighbours("person")
    neighbours = "one row, added or removed"

    def __post_init__(self) -> None:
        _check_bound(self, "max_norm")


@dataclass(frozen=True)
class Entry:
    """Protect one cell: neighbours differ in one entry.

    Parameters
    ----------
    max_change : float
        The largest change of an entry that is hidden.
    symmetric : bool
        The matrix is symmetric and a mirrored pair of entries changes together, as with a graph's edge.
    """

    max_change: float
    symmetric: bool = False

    def __post_init__(self) -> None:
        _check_bound(self, "max_change")
        object.__setattr__(self, "symmetric", bool(self.symmetric))

    @property
    def key(self) -> Neighbours:
        return Neighbours("edge" if self.symmetric else "entry", self.max_change)

    @property
    def neighbours(self) -> str:
        return str(self.key)


@dataclass(frozen=True)
class Edge:
    """Protect one edge of an undirected graph, given as its symmetric adjacency matrix.

    Any entry that is not 0 is an edge, and the diagonal is ignored. The nodes are public.
    """

    max_change = 1.0
    key = Neighbours("edge", max_change)
    neighbours = "one edge, added or removed"


@dataclass(frozen=True)
class Spectral:
    """Protect any change of bounded spectral norm.

    Parameters
    ----------
    max_change : float
        Neighbours A and A′ have ‖A − A′‖₂ ≤ `max_change`.
    """

    max_change: float

    def __post_init__(self) -> None:
        _check_bound(self, "max_change")

    @property
    def key(self) -> Neighbours:
        return Neighbours("spectral", self.max_change)

    @property
    def neighbours(self) -> str:
        return str(self.key)


@dataclass(frozen=True)
class User:
    """Protect a user: neighbours differ by all of one user's ratings."""

    key = Neighbours("person")
    neighbours = "all of one user's ratings or events, added or removed"


Unit = Row | Entry | Edge | Spectral | User


def refuse_groups(groups: object) -> None:
    """Refuse `groups` under a unit that does not protect a person."""
    if groups is not None and groups is not False:
        raise ValueError("groups protects people with several rows, so it needs unit=Row(max_norm).")
