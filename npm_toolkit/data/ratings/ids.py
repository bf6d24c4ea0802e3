"""User and item ids: matched as text, so that 7 and "7" are one id and "007" is another."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from npm_toolkit.data.cells import as_column, distinct_ids, to_ids

TEXT = pd.StringDtype("pyarrow")


@dataclass(frozen=True, eq=False)
class Ids:
    """Distinct ids as text, and whether they were given as integers."""

    text: pd.Index
    integer: bool = False

    @classmethod
    def from_text(cls, text: list[str], integer: bool = False) -> "Ids":
        return cls(pd.Index(text, dtype=TEXT), integer)

    def __len__(self) -> int:
        return len(self.text)

    def take(self, positions: np.ndarray | slice) -> "Ids":
        return Ids(self.text[positions], self.integer)

    def followed_by(self, other: "Ids") -> "Ids":
        integer = all(ids.integer for ids in (self, other) if len(ids))
        return Ids(self.text.append(other.text), integer)

    def find(self, wanted: "Ids") -> np.ndarray:
        """Return the position of each wanted id, or -1."""
        return pc.index_in(wanted._keys, self._keys).fill_null(-1).to_numpy().astype(np.intp)

    @cached_property
    def _keys(self) -> pa.Array:
        """A stored model may spell an id in another way than `to_ids` does, such as "13.0"."""
        return as_column(self.text) if self.integer else to_ids(self.text)

    def to_numpy(self) -> np.ndarray:
        """Return integers if the ids were given as integers, and Python strings otherwise."""
        return self.text.to_numpy(dtype=object).astype(np.int64 if self.integer else object)


def encode(values: Any, name: str) -> tuple[Ids, np.ndarray]:
    """Return the distinct ids among `values`, and each value's position in them.

    The ids are sorted by their text, which hides the order in which they were seen.
    """
    try:
        column = as_column(values)
        ids, codes = distinct_ids(column)
    except ValueError as error:
        raise ValueError(f"{name} must be a sequence of ids, and {error}.") from None
    if ids.null_count:
        position = np.asarray(ids.is_null())[codes].argmax()
        raise ValueError(f"{name} has a missing id at position {position}. Fill it in or drop that row.")
    kind = getattr(column.type, "value_type", column.type)
    if pa.types.is_floating(kind) and pc.any(pc.is_in(ids, pa.array(["inf", "-inf"]))).as_py():
        raise ValueError(f"{name} holds infinity, which is not an id. Use integers or strings.")
    integer = pa.types.is_integer(kind) and (kind != pa.uint64() or _fit_int64(ids))
    positions, text = pd.Index(pd.array(ids, dtype=TEXT)).factorize(sort=True)
    return Ids(text, integer), positions.astype(np.int32)[codes]


def _fit_int64(ids: pa.Array) -> bool:
    return (pc.max(ids.cast(pa.uint64())).as_py() or 0) < 2**63
