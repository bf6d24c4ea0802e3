"""Which columns of a table are read, and how they become numbers. A schema is public."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import torch

from npm_toolkit.data.matrix.blocks import Block
from npm_toolkit.data.matrix.dense_blocks import DenseBlock
from npm_toolkit.data.ratings.ids import Ids, encode

TEXT_ADVICE = "Drop it, encode it, or declare its levels in PrivatePCA's categories."


@dataclass(frozen=True)
class Schema:
    """The `numeric` columns, or None for all as they come, and then a 0/1 column for each of the `levels`.

    With `holes`, a numeric cell may be missing.
    """

    numeric: tuple[Hashable, ...] | None = None
    levels: Mapping[Hashable, tuple[str, ...]] = field(default_factory=dict)
    holes: bool = False

    @property
    def columns(self) -> list[Hashable]:
        return [*(self.numeric or ()), *self.levels]

    @property
    def encoded_names(self) -> list[Hashable]:
        indicators = (f"{name}={level}" for name, levels in self.levels.items() for level in levels)
        return [*(self.numeric or ()), *indicators]

    def check(self, names: Sequence[Hashable]) -> None:
        """Refuse a table that lacks a column, or has it twice."""
        index = pd.Index(names, tupleize_cols=False)
        repeated = set(index[index.duplicated()])
        for name in self.columns:
            if name not in index or name in repeated:
                shown = ", ".join(map(repr, names[:12])) + (", ..." if len(names) > 12 else "")
                raise ValueError(f"The table has no single column {name!r}. Its columns are {shown}.")

    def stored(self, frame: pd.DataFrame) -> np.ndarray:
        """Return the numeric columns, and then each category as the number of its level, or −1."""
        numeric = frame[list(self.numeric or ())]
        if not self.levels and all(kind in (np.float32, np.float64) for kind in set(numeric.dtypes)):
            return numeric.to_numpy()
        stored = np.empty((len(frame), len(self.columns)), order="F")
        for name, target in zip(self.columns, stored.T, strict=True):
            target[:] = self.codes(name, frame[name]) if name in self.levels else _numbers(name, frame[name])
        return stored

    def codes(self, name: Hashable, values: pd.Series) -> np.ndarray:
        """Return the number of each value's level. Values are matched as text, each by itself."""
        known = ~(values.isna() | values.isin([np.inf, -np.inf])).to_numpy(dtype=bool)
        found, places = encode(values[known], f"Column {name!r}")
        codes = np.full(len(values), -1)
        codes[known] = Ids.from_text(list(self.levels[name])).find(found)[places]
        return codes

    def expanded(self, block: Block) -> Block:
        """Replace each level's number by 0/1 columns. Those take far more room, so each block does it."""
        stored, first = block.dense(), len(self.numeric or ())
        indicators = (
            stored[:, first + at, None] == torch.arange(len(levels), device=stored.device)
            for at, levels in enumerate(self.levels.values())
        )
        return DenseBlock.of(
            block.rows, torch.cat([stored[:, :first], *(each.double() for each in indicators)], 1)
        )


def checked_levels(categories: Any) -> dict[Hashable, tuple[str, ...]]:
    """Return a caller's `categories`, with the levels as text in their order."""
    if not isinstance(categories, Mapping | None):
        raise TypeError(
            'categories must map each column to its levels, such as {"region": ["north", "south"]}.'
        )
    levels = {}
    for name, given in (categories or {}).items():
        listed = list(given) if isinstance(given, Iterable) and not isinstance(given, str | set) else []
        ids, places = encode(listed, f"categories[{name!r}]")
        if not listed or len(ids) < len(listed):
            raise ValueError(f"categories[{name!r}] must be a list of distinct levels, not {given!r}.")
        levels[name] = tuple(map(str, ids.text[places]))
    return levels


def _numbers(name: Hashable, column: pd.Series) -> np.ndarray:
    problem = f"Column {name!r} does not hold numbers. {TEXT_ADVICE}"
    if column.dtype.kind in "mMc":
        raise ValueError(problem)
    try:
        return column.to_numpy(dtype=np.float64, na_value=np.nan)
    except (TypeError, ValueError):
        raise ValueError(problem) from None
