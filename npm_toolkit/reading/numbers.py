"""A file's column as numbers: the rule of `data.cells`, with the marks that the caller declares missing."""

from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from npm_toolkit.data.cells import MISSING, as_column, fits_number, is_text, parse_numbers, to_numbers


def column_numbers(column: Any, marks: Collection[str] = (), decimal: str | None = None) -> np.ndarray:
    """Return `to_numbers` of a column, with NaN for each cell that equals a mark, as text or as a number."""
    column = as_column(column)
    values = _plain_numbers(column, marks) if is_text(column.type) and decimal != "," else None
    if values is None:
        values = to_numbers(column, missing=[*MISSING, *marks], decimal=decimal)
    if not marks:
        return values
    marked = _marked_numbers(marks)
    if pa.types.is_floating(column.type):
        marked = marked.astype(column.type.to_pandas_dtype())
    return np.where(np.isin(values, marked), np.nan, values)


def _plain_numbers(texts: pa.Array, marks: Collection[str]) -> np.ndarray | None:
    """Return what the general rule would, only faster, if Arrow reads each cell that is not missing."""
    absent = pc.is_in(texts, pa.array([*MISSING, *marks], texts.type))
    try:
        numbers = pc.if_else(absent, None, texts).cast(pa.float64())
    except pa.ArrowInvalid:
        return None
    is_finite = pc.all(pc.is_finite(numbers), min_count=0).as_py()
    return numbers.to_numpy(zero_copy_only=False) if is_finite else None


def _marked_numbers(marks: Collection[str]) -> np.ndarray:
    """Read each mark by itself, as a column's decimal mark may have come from other cells."""
    texts = pa.array(list(marks), pa.large_string())
    return np.where(fits_number(texts, "."), parse_numbers(texts, "."), parse_numbers(texts, ","))
