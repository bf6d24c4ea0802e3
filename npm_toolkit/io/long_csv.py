"""The rows of a long table as the text that pandas writes for them, several times as fast."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

# Below this, Arrow's cost for each column outweighs its gain.
_MIN_ROWS = 2_000
_CELLS_PER_TASK = 2**18
# Between these, Arrow and Python both write a float without an exponent.
_SMALL, _LARGE = 1e-4, 1e6


def is_long(table: pd.DataFrame) -> bool:
    """Say whether `row_texts` suits a table. Its text must be in categories."""
    plain = (
        kind == "category" or (isinstance(kind, np.dtype) and kind.char in "?ilqfd") for kind in table.dtypes
    )
    return len(table) >= _MIN_ROWS and table.shape[1] > 1 and all(plain)


def row_texts(table: pd.DataFrame, separator: str) -> Iterator[str]:
    """Yield runs of whole lines, in order."""
    columns = [
        _quoted(column.array, separator) if column.dtype == "category" else column.to_numpy()
        for _, column in table.items()
    ]
    height = max(_MIN_ROWS, _CELLS_PER_TASK // len(columns))
    tasks = ([column[start : start + height] for column in columns] for start in range(0, len(table), height))
    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        yield from pool.map(partial(_lines, separator=separator), tasks)


def _quoted(column: pd.Categorical, separator: str) -> pa.Array:
    texts = pa.array(column.categories.tolist(), pa.string())
    wrapped = pc.binary_join_element_wise('"', pc.replace_substring(texts, '"', '""'), '"', "")
    cells = pc.if_else(pc.match_substring_regex(texts, f'["\r\n{separator}]'), wrapped, texts)
    return pa.DictionaryArray.from_arrays(pa.array(column.codes, mask=column.codes < 0), cells)


def _lines(columns: list[np.ndarray | pa.Array], separator: str) -> str:
    rows = pc.binary_join_element_wise(*map(_cells, columns), separator, null_handling="replace")
    return str(pc.binary_join(pa.ListArray.from_arrays([0, len(rows)], rows), "\n")[0].as_py()) + "\n"


def _cells(column: np.ndarray | pa.Array) -> pa.Array:
    if not isinstance(column, np.ndarray):
        return column.dictionary_decode()
    if column.dtype == bool:
        return pc.if_else(column, "True", "False")
    texts = pa.array(column, from_pandas=True).cast(pa.string())
    if column.dtype.kind != "f":
        return texts
    if (whole := column == np.trunc(column)).any():
        texts = pc.replace_with_mask(texts, whole, pc.binary_join_element_wise(texts.filter(whole), ".0", ""))
    size = np.abs(column)
    if (extreme := ((size > 0) & (size <= _SMALL)) | (size >= _LARGE)).any():
        texts = pc.replace_with_mask(texts, extreme, pa.array(column[extreme].astype(str).tolist()))
    return texts
