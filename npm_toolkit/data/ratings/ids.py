"""User and item ids: matched as text, so that 7 and "7" are one id and "007" is another."""

from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from numbers import Number, Real
from typing import Any

import numpy as np
import pandas as pd

TEXT = pd.StringDtype("pyarrow")


@dataclass(frozen=True, eq=False)
class Ids:
    """Distinct ids as text, and whether they were given as integers."""

    text: pd.Index
    integer: bool = False

    @classmethod
    def from_text(cls, text: list[str], integer: bool = False) -> "Ids":
        return cls(pd.Index(text, dtype=TEXT), integer)

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Ids":
        """Rebuild and check what `to_dict` gave."""
        ids = cls.from_text(**stored)
        if not ids.text.is_unique or ids.text.hasnans:
            raise ValueError("it repeats an id")
        ids.to_numpy()
        return ids

    def to_dict(self) -> dict[str, Any]:
        return {"text": self.text.tolist(), "integer": self.integer}

    def __len__(self) -> int:
        return len(self.text)

    def take(self, positions: np.ndarray | slice) -> "Ids":
        return Ids(self.text[positions], self.integer)

    def followed_by(self, other: "Ids") -> "Ids":
        integer = all(ids.integer for ids in (self, other) if len(ids))
        return Ids(self.text.append(other.text), integer)

    def find(self, wanted: "Ids") -> np.ndarray:
        """Return the position of each wanted id, or -1."""
        return self.text.get_indexer(wanted.text)

    def to_numpy(self) -> np.ndarray:
        """Return integers if the ids were given as integers, and Python strings otherwise."""
        return self.text.to_numpy(dtype=object).astype(np.int64 if self.integer else object)


def encode(values: Any, name: str) -> tuple[Ids, np.ndarray]:
    """Return the distinct ids among `values`, and each value's position in them.

    The ids are sorted by their text, which hides the order in which they were seen.
    """
    values = _as_column(values, name)
    if pd.api.types.infer_dtype(values) == "string":
        # pandas 2 compares Python's strings up to a NUL only, and the first one seen would name the rest.
        values = pd.array(values, dtype=TEXT)
    codes, distinct = pd.factorize(values)
    if (codes < 0).any():
        raise ValueError(
            f"{name} has a missing id at position {codes.argmin()}. Fill it in or drop that row."
        )
    distinct = np.asarray(distinct)
    if distinct.dtype == object and not all(isinstance(value, str | bytes | Number) for value in distinct):
        # Other objects can be equal and print differently, and the first one seen must not name the rest.
        return encode([_as_text(value, name) for value in values], name)
    integer = pd.api.types.infer_dtype(distinct) == "integer" and (np.abs(distinct) < 2**63).all()
    spell = str if distinct.dtype.kind in "iu" else partial(_as_text, name=name)
    text = pd.Index(list(map(spell, distinct.tolist())), dtype=TEXT)
    positions, text = text.factorize(sort=True)
    return Ids(text, bool(integer)), positions.astype(np.int32)[codes]


def _as_column(values: Any, name: str) -> Any:
    if isinstance(values, pd.Series | pd.Index | pd.api.extensions.ExtensionArray):
        return values
    if hasattr(values, "cpu"):
        values = values.cpu()
    elif isinstance(values, set | frozenset | dict) or hasattr(values, "__next__"):
        values = list(values)
    # A list stays a list of objects: NumPy would choose one type for all, and so change an id's text.
    column = np.atleast_1d(np.asarray(values, dtype=None if hasattr(values, "dtype") else object))
    if column.ndim != 1:
        raise ValueError(f"{name} must be a flat sequence of ids, but has shape {column.shape}.")
    return column


def _as_text(value: Any, name: str) -> str:
    if isinstance(value, str):
        return str(value)
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, complex) or value in (np.inf, -np.inf):
        raise ValueError(f"{name} holds {value}, which is not an id. Use integers or strings.")
    if isinstance(value, Real | Decimal | np.bool_):
        number: Any = value
        return str(int(number) if number == int(number) else float(number))
    return str(value)
