"""Which columns of a table are read, and how they become numbers. A schema is public."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import sparse

from npm_toolkit.data.cells import to_levels, to_numbers

if TYPE_CHECKING:
    from npm_toolkit.data.matrix.blocks import Block

_TEXT_ADVICE = "Drop it, encode it, or declare its levels in PrivatePCA's categories."


@dataclass(frozen=True)
class Schema:
    """The `numeric` columns, or None for all as they come, and then a 0/1 column for each of the `levels`.

    With `allows_missing`, a numeric cell may be missing. With `unlisted_is_missing`, a value that matches
    none of a category's two or more levels counts as missing.
    """

    numeric: tuple[Hashable, ...] | None = None
    levels: Mapping[Hashable, tuple[str, ...]] = field(default_factory=dict)
    allows_missing: bool = False
    unlisted_is_missing: bool = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Pickles of archive format 2's release have another name for `allows_missing`."""
        vars(self).update({"allows_missing" if name == "holes" else name: state[name] for name in state})

    @property
    def may_be_missing(self) -> bool:
        return self.allows_missing or (self.unlisted_is_missing and bool(self.levels))

    @property
    def columns(self) -> list[Hashable]:
        return [*(self.numeric or ()), *self.levels]

    @property
    def encoded_names(self) -> list[Hashable]:
        indicators = (f"{name}={level}" for name, levels in self.levels.items() for level in levels)
        return [*(self.numeric or ()), *indicators]

    def joined(self, further: "Schema") -> "Schema":
        """Return the columns of both, which name theirs and share none. Any number may then be missing."""
        return Schema(
            (*(self.numeric or ()), *(further.numeric or ())),
            {**self.levels, **further.levels},
            True,
            self.unlisted_is_missing,
        )

    def check(self, names: Sequence[Hashable]) -> None:
        """Refuse a table that lacks a column, or has it twice."""
        counts = Counter(names)
        for name in self.columns:
            if counts[name] != 1:
                shown = ", ".join(map(repr, names[:12])) + (", ..." if len(names) > 12 else "")
                raise ValueError(f"The table has no single column {name!r}. Its columns are {shown}.")

    def stored(self, frame: pd.DataFrame) -> np.ndarray | sparse.csr_array:
        """Return the numeric columns, and then each category as the number of its level, or −1."""
        if not self.levels:
            frame = frame if self.numeric is None else frame[list(self.numeric)]
            kinds = set(frame.dtypes)
            if all(isinstance(kind, np.dtype) and kind.kind in "iuf" for kind in kinds):
                return frame.to_numpy()
            if all(isinstance(kind, pd.SparseDtype) and kind.fill_value == 0 for kind in kinds):
                return sparse.csr_array(frame.astype(pd.SparseDtype(np.float64, 0)).sparse.to_coo())
        else:
            frame = frame[self.columns]
        stored = np.empty(frame.shape, order="F")
        for (name, column), target in zip(frame.items(), stored.T, strict=True):
            target[:] = self.converted(name, column)
        return stored

    def converted(self, name: Hashable, column: Any) -> np.ndarray:
        """Return a column's numbers or, for a category, the number of each cell's level."""
        try:
            return to_levels(column, self.levels[name]) if name in self.levels else to_numbers(column)
        except ValueError as error:
            raise ValueError(f"Column {name!r} does not hold numbers: {error}. {_TEXT_ADVICE}") from None

    def expanded(self, block: "Block") -> "Block":
        """Replace each level's number by 0/1 columns. Those take far more room, so each block does it."""
        import torch  # Opening a saved model imports this module, and must not wait for torch.

        from npm_toolkit.data.matrix.blocks import DenseBlock

        stored = block.dense()
        first = len(self.numeric or ())
        columns = [stored[:, :first]]
        for codes, levels in zip(stored[:, first:].T[..., None], self.levels.values(), strict=True):
            indicators = (codes == torch.arange(len(levels), device=stored.device)).double()
            is_missing = (codes < 0) & (self.unlisted_is_missing and len(levels) > 1)
            columns.append(indicators.masked_fill_(is_missing, torch.nan))
        return DenseBlock(block.rows, torch.cat(columns, dim=1))
