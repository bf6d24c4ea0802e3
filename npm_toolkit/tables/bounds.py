"""What a caller declares of a table: `bounds` and `categories` become a schema and public ranges."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike

from npm_toolkit.data.cells import to_ids
from npm_toolkit.data.frames import without_ids
from npm_toolkit.data.scaling import Scaling
from npm_toolkit.data.schema import Schema
from npm_toolkit.privacy.units import Row
from npm_toolkit.svd.lengths import NO_LIMIT, check_sizes

Bounds: TypeAlias = tuple[ArrayLike | None, ArrayLike | None] | Mapping[Any, Sequence[float | None] | None]

# A category with more levels takes minutes, and noise swamps most of them.
_MOST_LEVELS = 2000


@dataclass(frozen=True, eq=False)
class Ranges:
    """The limits that each column is clamped to, which are infinite where none was given.

    Attributes
    ----------
    low, high : arrays of shape (d,)
        After the logarithm, where one is taken.
    log_shifts : array of shape (d,), or None
        As in `Scaling`.
    n_levels : tuple of int
        The number of levels of each category. Their 0/1 columns come last.
    max_norm : float
        A bound on the length of a row.
    """

    low: np.ndarray
    high: np.ndarray
    log_shifts: np.ndarray | None = None
    n_levels: tuple[int, ...] = ()
    max_norm: float = np.inf

    @classmethod
    def of_ball(cls, n_columns: int, radius: float) -> "Ranges":
        return cls(np.full(n_columns, -np.inf), np.full(n_columns, np.inf), max_norm=radius)

    @property
    def n_numeric(self) -> int:
        return len(self.low) - sum(self.n_levels)

    @property
    def anchor(self) -> np.ndarray:
        """The point in the ranges that is nearest to the origin. Loose bounds are loose about it."""
        return np.clip(0.0, self.low, self.high)

    def with_flags(self, count: int) -> "Ranges":
        """Return the ranges with this many more columns from 0 to 1."""
        shifts = None if self.log_shifts is None else np.r_[self.log_shifts, np.full(count, np.nan)]
        return replace(
            self,
            low=np.r_[self.low, np.zeros(count)],
            high=np.r_[self.high, np.ones(count)],
            log_shifts=shifts,
        )

    def reach(self, centre: np.ndarray) -> np.ndarray:
        """Return how far each column's values can lie from `centre`."""
        return np.minimum(np.maximum(self.high - centre, centre - self.low), self.max_norm + abs(centre))

    def longest(self, centre: np.ndarray, scale: np.ndarray) -> float:
        """Return the most that a centred and scaled row can be long."""
        in_ball = (self.max_norm + np.linalg.norm(centre)) / scale.min()
        return float(min(np.linalg.norm(self.reach(centre) / scale), in_ball))

    def scaling(
        self, centre: np.ndarray, scale: np.ndarray, device: torch.device, clip: np.ndarray | float = np.inf
    ) -> Scaling:
        """Return the map to (x − `centre`) / `scale`, with cells kept within ±`clip` too."""
        low = np.clip(centre - clip * scale, self.low, self.high)
        high = np.clip(centre + clip * scale, self.low, self.high)
        parts = [low, high, centre, 1 / scale]
        if self.log_shifts is not None:
            parts.append(self.log_shifts)
        return Scaling(*(torch.tensor(part, dtype=torch.float64, device=device) for part in parts))


def declared_schema(
    names: list[Hashable] | None, bounds: Any, categories: Any, allows_missing: bool, groups: Any
) -> Schema:
    """A mapping of bounds selects its columns. Otherwise every column that is no category is a number."""
    levels = checked_levels(categories)
    if crowded := [name for name in levels if len(levels[name]) > _MOST_LEVELS]:
        raise ValueError(
            f"The category {crowded[0]!r} has {len(levels[crowded[0]]):,} levels, and the limit is "
            f"{_MOST_LEVELS:,}, as each becomes a column. Merge the rare levels, or leave the category out."
        )
    if (by_name := _by_name(bounds)) is not None:
        if both := [name for name in by_name if name in levels]:
            raise ValueError(f"Column {both[0]!r} is in both bounds and categories. Keep it in one.")
        if names is None and not all(isinstance(name, int | np.integer) for name in by_name):
            raise ValueError("bounds names the columns, so pass a data frame or Parquet data.")
        return Schema(tuple(by_name), levels, allows_missing, True)
    if names is None and levels:
        raise ValueError(
            "With categories and an array, pass bounds as a mapping from position to range, or to None."
        )
    if names is None or (not levels and not isinstance(groups, str) and len(set(names)) < len(names)):
        return Schema(allows_missing=allows_missing)
    person = groups if isinstance(groups, str) else None
    return Schema(
        without_ids(name for name in names if name not in levels and name != person),
        levels,
        allows_missing,
        True,
    )


def declared_ranges(bounds: Any, max_norm: float | None, log: Any, schema: Schema, n_columns: int) -> Ranges:
    """Return what is public about each encoded column. A side that is None or infinite is no limit."""
    n_levels = tuple(map(len, schema.levels.values()))
    d = n_columns - sum(n_levels)
    if bounds is not None and max_norm is not None:
        raise ValueError("Pass either bounds, the range of the values, or max_norm, the length of a row.")
    if (by_name := _by_name(bounds)) is not None:
        low, high = np.reshape([_pair(name, ends) for name, ends in by_name.items()], (d, 2)).T
    else:
        low, high = _sides((None, None) if bounds is None else _aligned(bounds, schema), d)
    low = np.r_[np.where(low < -NO_LIMIT, -np.inf, low), np.zeros(sum(n_levels))]
    high = np.r_[np.where(high > NO_LIMIT, np.inf, high), np.ones(sum(n_levels))]
    if not ((low <= high) & (low < np.inf) & (high > -np.inf)).all() or not (low < high).any():
        raise ValueError(f"bounds must be numbers with low below high, not {bounds}.")
    ranges = Ranges(low, high, None, n_levels, np.inf if max_norm is None else Row(max_norm).max_norm)
    check_sizes(high - low, abs(ranges.anchor), ranges.max_norm)
    if log is not None:
        ranges = _with_logs(ranges, log, list(schema.numeric or range(d)))
    return ranges


def _with_logs(ranges: Ranges, log: Any, names: list[Hashable]) -> Ranges:
    """Take log x where the lower bound is above 0, and otherwise log(1 + x − low), from 0 by default."""
    wanted = {log} if isinstance(log, str) else set(log)
    if unknown := wanted - set(names):
        raise ValueError(f"log names {unknown.pop()!r}, which is not among the numeric columns.")
    if ranges.max_norm < np.inf:
        raise ValueError("log goes with bounds, or with none, and not with max_norm.")
    logged = np.flatnonzero([name in wanted for name in names])
    low, high, shifts = ranges.low.copy(), ranges.high.copy(), np.full(len(ranges.low), np.nan)
    least = np.where(np.isfinite(low[logged]), low[logged], np.minimum(high[logged], 0))
    shifts[logged] = np.where(least > 0, 0, 1 - least)
    low[logged] = np.log(np.where(least > 0, least, 1))
    high[logged] = np.log(high[logged] + shifts[logged])
    return replace(ranges, low=low, high=high, log_shifts=shifts)


def _sides(sides: Any, d: int) -> tuple[np.ndarray, np.ndarray]:
    try:
        low, high = (np.asarray(side, dtype=object) for side in sides)
        low = np.where(np.equal(low, None), -np.inf, low)  # type: ignore[call-overload]
        high = np.where(np.equal(high, None), np.inf, high)  # type: ignore[call-overload]
        return np.broadcast_to(low.astype(float), d), np.broadcast_to(high.astype(float), d)
    except (TypeError, ValueError):
        raise ValueError(
            f"bounds must be (low, high): two numbers, or two lists of {d}. Or map each column to its range."
        ) from None


def _by_name(bounds: Any) -> Mapping[Hashable, Any] | None:
    if isinstance(bounds, pd.Series) and bounds.map(np.ndim).all():
        return bounds.to_dict()
    return bounds if isinstance(bounds, Mapping) else None


def _pair(name: Hashable, ends: Any) -> tuple[float, float]:
    try:
        low, high = (None, None) if ends is None else ends
        low = -np.inf if low is None else float(low)
        high = np.inf if high is None else float(high)
    except (TypeError, ValueError):
        low = high = np.nan
    if isinstance(ends, str) or not low <= high:
        raise ValueError(f"bounds[{name!r}] must be None, or two numbers with low below high, not {ends!r}.")
    return low, high


def _aligned(bounds: Any, schema: Schema) -> Any:
    """Put each side that has labels in the order of the columns or, if they have none, of the first side."""
    if not isinstance(bounds, tuple | list):
        return bounds
    order, sides = schema.numeric, []
    for side in bounds:
        side = pd.Series(side) if isinstance(side, Mapping) else side
        if isinstance(side, pd.Series):
            if order is None:
                order = tuple(sorted(side.index) if set(side.index) == {*range(len(side))} else side.index)
            if missing := [name for name in order if name not in side.index]:
                # A Series made without labels has only positions to go by.
                if not side.index.equals(pd.RangeIndex(len(order))):
                    raise ValueError(f"bounds has no entry for column {missing[0]!r}.")
            else:
                side = side.loc[list(order)]
        sides.append(side)
    return sides


def checked_levels(categories: Any, argument: str = "categories") -> dict[Hashable, tuple[str, ...]]:
    """Return a caller's `categories`, with the levels as text in their order."""
    if not isinstance(categories, Mapping | None):
        raise TypeError(
            f'{argument} must map each column to its levels, such as {{"region": ["north", "south"]}}.'
        )
    levels = {}
    for name, given in (categories or {}).items():
        listed = list(given) if isinstance(given, Iterable) and not isinstance(given, str | set) else []
        texts = tuple(text or "" for text in to_ids(listed).to_pylist())
        if not listed or len(set(texts)) < len(listed):
            raise ValueError(f"{argument}[{name!r}] must be a list of distinct levels, not {given!r}.")
        levels[name] = texts
    return levels
