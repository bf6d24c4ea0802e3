"""The one conversion of a cell to a number, a missing value, an id or a level.

Every source comes through here: text, workbooks, Parquet, and pandas, Polars, Arrow and Dask frames. What a
cell becomes depends on that cell and on the caller's arguments alone, never on the rest of its column.
"""

import re
import uuid
from collections.abc import Collection, Sequence
from contextlib import suppress
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

# What spreadsheets, NumPy and R write for a missing value.
MISSING = ("", "nan", "NaN", "NA")

_TEXT = pa.large_string()
_NUMBER_TYPES = (pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean)
_TRUTH_VALUES = {"false": 0, "true": 1}
# For each decimal mark, the marks that may stand between thousands. With none declared, "1,250" is no number.
_THOUSANDS = {".": ", \u00a0\u202f'", ",": ". \u00a0\u202f'", None: " "}
# A whole number that was stored as a float, and a date that was stored as a time.
_NEEDLESS_ENDING = r"^(?:(-?\d+)\.0+|(\d{4}-\d\d-\d\d)[ T]00:00:00(?:\.0+)?)$"


class CellError(ValueError):
    """The `cell` in this `row` of a column is not a number."""

    def __init__(self, row: int, cell: str) -> None:
        super().__init__(row, cell)
        self.row = row
        self.cell = cell

    def __str__(self) -> str:
        return f"{self.cell[:40]!r} is not a number"


def to_numbers(column: Any, *, missing: Collection[str] = MISSING, decimal: str | None = None) -> np.ndarray:
    """Return a column as float64, with NaN for a cell that is null or one of the texts in `missing`.

    True and false are 1 and 0. Any other text that is not a finite number raises `CellError`.
    """
    column = as_column(column)
    if any(is_type(column.type) for is_type in _NUMBER_TYPES):
        return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    cells, codes = _distinct(column)
    texts = _as_text(cells).fill_null("")
    values = parse_numbers(texts, decimal if is_text(cells.type) else None)
    absent = np.asarray(pc.is_in(texts, pa.array(list(missing), _TEXT)))
    if (bad := ~np.isfinite(values) & ~absent).any():
        row = int(bad[codes].argmax())
        raise CellError(row, texts[codes[row]].as_py())
    values[absent] = np.nan
    return values[codes]


def fits_number(texts: pa.Array, decimal: str | None) -> np.ndarray:
    """Say which strings are numbers when `decimal` is the decimal mark."""
    point = decimal or "."
    whole = rf"(\d+|[1-9]\d{{0,2}}([{_THOUSANDS[decimal]}]\d{{3}})+)"
    pattern = rf"^[+\-−]?({whole}([{point}]\d*)?|[{point}]\d+)([eE][+-]?\d+)?$"
    return np.asarray(pc.match_substring_regex(texts, pattern).fill_null(False))


def to_ids(column: Any) -> pa.Array:
    """Return a column as text, with null for an empty cell. 13, 13.0 and " 13.0" are "13"; "007" stays."""
    ids, codes = distinct_ids(column)
    return ids.take(codes)


def column_ids(name: Any, column: Any) -> pa.Array:
    """Return `to_ids` of a table's column, which a refusal names."""
    try:
        return to_ids(column)
    except ValueError as error:
        raise ValueError(
            f"In column {name!r}, {error}. Replace it by one of its fields, or drop it."
        ) from None


def distinct_ids(column: Any) -> tuple[pa.Array, np.ndarray]:
    """Return `to_ids` of each distinct cell, and each cell's position among those."""
    cells, codes = _distinct(as_column(column))
    texts = _as_text(cells)
    if not pa.types.is_integer(cells.type):
        texts = pc.replace_substring_regex(pc.utf8_normalize(texts, "NFC"), _NEEDLESS_ENDING, r"\1\2")
    return pc.if_else(pc.equal(texts, ""), None, texts), codes


def to_levels(column: Any, levels: Sequence[Any], marks: Collection[str] = ()) -> np.ndarray:
    """Return the position of each cell's level, or −1 for `marks` and for any other value.

    A cell matches the level with its text or else with its value, so 1, "01", "1.00" and "TRUE" all match 1.
    """
    names = [name or "" for name in to_ids(levels).to_pylist()]
    by_text = {name: at for at, name in enumerate(names)}
    by_value = {_value(name): at for name, at in reversed(by_text.items())}
    marked = set(map(_value, marks))
    ids, codes = distinct_ids(column)
    texts = ids.fill_null("").to_pylist()
    found = [
        -1 if value in marked else by_text.get(text, by_value.get(value, -1))
        for text, value in zip(texts, map(_value, texts), strict=True)
    ]
    return np.array(found, dtype=np.int64)[codes]


def as_column(values: Any) -> pa.Array:
    """Return any flat sequence as an Arrow array. Python objects of unlike types become text, one by one."""
    if isinstance(values, pa.Array):
        return values
    if isinstance(values, pa.ChunkedArray):
        return values.combine_chunks()
    if isinstance(getattr(values, "dtype", None), pd.CategoricalDtype):
        values = pd.Categorical(values)
        codes = pa.array(values.codes, mask=values.codes < 0)
        return pa.DictionaryArray.from_arrays(codes, as_column(values.categories))
    if not isinstance(values, pd.Series | pd.Index | pd.api.extensions.ExtensionArray):
        if hasattr(values, "__arrow_c_stream__"):
            return as_column(pa.chunked_array(values))
        values = _flat(values)
    if values.dtype.kind == "c":
        raise ValueError("it holds complex values")
    if values.dtype != object or pd.api.types.infer_dtype(values) in ("string", "integer"):
        # Arrow has no type for some columns, such as those of integers past 2⁶³.
        with suppress(pa.ArrowException, OverflowError, TypeError):
            kind = values.dtype.kind
            return as_column(pa.array(values.astype(object) if kind in "SU" else values, from_pandas=True))
    return pa.array(map(_spelled, values), _TEXT)


def _flat(values: Any) -> np.ndarray:
    if hasattr(values, "cpu"):
        values = values.cpu()
    elif isinstance(values, set | frozenset | dict) or hasattr(values, "__next__"):
        values = list(values)
    # A list stays a list of objects: NumPy would choose one type for all, and so change a cell's text.
    column = np.atleast_1d(np.asarray(values, dtype=None if hasattr(values, "dtype") else object))
    if column.ndim != 1:
        raise ValueError(f"it is not a flat sequence, but has shape {column.shape}")
    return column


def _distinct(column: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Return the distinct cells and each cell's position among them. Cells repeat, so this saves time."""
    if pa.types.is_dictionary(column.type):
        used, codes = _distinct(column.indices)
        return _plain(column.dictionary).take(used), codes
    encoded = _plain(column).dictionary_encode(null_encoding="encode")
    return encoded.dictionary, np.asarray(encoded.indices)


def _plain(cells: pa.Array) -> pa.Array:
    """Return the cells in a type that Arrow can hash."""
    if isinstance(cells.type, pa.UuidType):
        return cells.storage
    if isinstance(cells.type, pa.BaseExtensionType) or pa.types.is_nested(cells.type):
        return pa.array(map(_spelled, cells.to_pandas()), _TEXT)
    if pa.types.is_string_view(cells.type) or pa.types.is_null(cells.type):
        return cells.cast(_TEXT)
    return cells.cast(pa.large_binary()) if pa.types.is_binary_view(cells.type) else cells


def holds_numbers(kind: pa.DataType) -> bool:
    return pa.types.is_decimal(kind) or any(is_type(kind) for is_type in _NUMBER_TYPES)


def is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)


def _as_text(cells: pa.Array) -> pa.Array:
    if is_text(cells.type) or pa.types.is_integer(cells.type):
        return pc.utf8_trim_whitespace(pc.utf8_rtrim(cells.cast(_TEXT), "\0"))
    # NumPy's scalars keep their precision, so that 0.1 in float32 is still "0.1".
    each = cells.to_numpy(zero_copy_only=False) if pa.types.is_floating(cells.type) else cells.to_pylist()
    return _as_text(pa.array(map(_spelled, each), _TEXT))


def _spelled(value: Any) -> str | None:
    if isinstance(value, str):
        return str.__str__(value)  # An enum's value, as Arrow reads it, and not its name.
    if isinstance(value, dict | list | np.ndarray):
        # One inner null makes floats of the integers in every row's list or record.
        raise ValueError(f"the cell {value!s:.40} is a list or a record, where one value is needed")
    if isinstance(value, bytes):
        with suppress(UnicodeDecodeError):
            if (text := value.decode()).isprintable():
                return text
        return str(uuid.UUID(bytes=value)) if len(value) == 16 else value.hex()
    if pd.isna(value) is True:
        return None
    if isinstance(value, Real | Decimal | np.bool_):
        number: Any = value
        if abs(number) != np.inf and number == int(number):
            return str(int(number))
        return str(number if isinstance(number, np.floating) else float(number))
    return str(value)


def parse_numbers(texts: pa.Array, decimal: str | None) -> np.ndarray:
    """Return each string's number, or NaN."""
    fits = fits_number(texts, decimal)
    digits = pc.replace_substring_regex(texts.filter(fits), rf"[^\deE+\-−{decimal or '.'}]", "")
    truth = pc.index_in(pc.ascii_lower(texts), pa.array(_TRUTH_VALUES, _TEXT))
    values = truth.cast(pa.float64()).to_numpy(zero_copy_only=False, writable=True)
    values[fits] = pc.replace_substring(pc.replace_substring(digits, ",", "."), "−", "-").cast(pa.float64())
    return values


def _value(text: str) -> Any:
    """Return what a level's text stands for: an exact number where it is one, and otherwise itself."""
    if re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,3})?", text, re.ASCII):
        return Decimal(text)
    return _TRUTH_VALUES.get(text.lower(), text)
