"""A matrix from any file. One that may be larger than memory is opened, not loaded."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset
import scipy.sparse

from npm_toolkit.data.matrix.parquet_files import holds_numbers, open_parquet, with_columns
from npm_toolkit.data.roles import is_row_id
from npm_toolkit.io.arrays import load_array
from npm_toolkit.io.cells import ARRAY_SUFFIXES, is_parquet
from npm_toolkit.io.layout import Layout
from npm_toolkit.io.people import names_people, report_repeats
from npm_toolkit.io.wide import read_grid

log = logging.getLogger(__name__)

# What pandas and Dask call an index that has no name.
_UNNAMED_INDEX = re.compile(r"__(index_level_\d+|null_dask_index)__")


@dataclass(frozen=True)
class Matrix:
    """An array, memory map, sparse array or Parquet data set, with the ids that its file gives."""

    values: Any
    row_ids: list[str] | pd.Index | None = None
    column_ids: list[str] | pd.Index | None = None
    people: pd.Series | None = None


def read_matrix(
    path: Path, layout: Layout, *, key: str | None = None, person: str | None = None, by_row: bool = False
) -> Matrix:
    """Read a table, ``.npy``, ``.npz`` (`key` picks its array), Matrix Market or Parquet.

    `person` names the column that says whose each row is. `by_row` says that the run protects rows, so that
    ids which repeat are reported if there is no `person`.
    """
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    if is_parquet(path):
        return _open_parquet(path, layout, person, by_row)
    if not path.name.lower().endswith(ARRAY_SUFFIXES):
        grid = read_grid(path, layout, person)
        if by_row and not person and grid.row_ids:
            report_repeats(grid.row_key, pa.array(grid.row_ids))
        return Matrix(grid.values, grid.row_ids, grid.column_ids, grid.people)
    if person:
        raise ValueError(f"--person-column is for tables, and {path} is an array. Save it as Parquet.")
    if layout.skip_columns or layout.id_column:
        raise ValueError(f"--skip-columns and --id-column are for tables, and {path} is an array.")
    values = load_array(path, key)
    kind = "sparse" if scipy.sparse.issparse(values) else "dense"
    log.info("Read %s: %s, %s.", path, kind, " × ".join(f"{n:,}" for n in values.shape))
    return Matrix(values)


def _open_parquet(path: Path, layout: Layout, person: str | None, by_row: bool) -> Matrix:
    dataset = open_parquet(path)
    names, owners = dataset.schema.names, [person] if person else []
    # pandas and Dask store their index as a column.
    index = [
        name for name in (dataset.schema.pandas_metadata or {}).get("index_columns", []) if name in names
    ]
    if layout.id_column:
        id_names = [] if layout.id_column == "none" else [layout.id_column]
    else:
        free = [name for name in names if name not in (*owners, *layout.skip_columns)]
        id_names = _id_column(path, free, index) or owners
    if unknown := {*id_names, *owners, *layout.skip_columns} - set(names):
        raise ValueError(f'{path} has no column "{min(unknown)}". Give Parquet columns by their exact names.')
    left_out = [name for name in names if name in [*id_names, *owners, *layout.skip_columns, *index]]
    schema = pa.schema(field for field in dataset.schema if field.name not in left_out)
    for field in schema:
        if not holds_numbers(field.type):
            raise ValueError(
                f'{path}: column "{field.name}" holds {field.type}. Use --id-column or --skip-columns.'
            )
    log.info(
        "Read %s: Parquet, %s columns of numbers; left out %s.",
        path,
        len(schema),
        ", ".join(left_out) or "none",
    )
    row_ids = None
    if id_names:
        row_ids = _texts(dataset, id_names[0]).to_pylist()
    people = None
    if person:
        people = _texts(dataset, person).to_pandas().rename(person)
        if (empty := people.isin(["", "nan"])).any():
            raise ValueError(f"{path} row {empty.argmax() + 1}: the person is empty. Fill it in, or drop it.")
    elif by_row:
        for name in left_out:
            if name in id_names or names_people(name):
                report_repeats(name, _texts(dataset, name))
    values = with_columns(dataset, schema.names)
    return Matrix(values, row_ids, schema.names, people)


def _id_column(path: Path, names: list[str], index: list[str]) -> list[str]:
    """Return the column that labels the rows, if any. No other column that is named as an id may be data."""
    ids = [name for name in names if name not in index and is_row_id(name)]
    saved = [name for name in index if name in names]
    if len(ids) > 1:
        raise ValueError(
            f'{path}: columns "{ids[0]}" and "{ids[1]}" are both named as ids. '
            "Choose one with --id-column, and leave out the other with --skip-columns."
        )
    # The unnamed index of a folder's files often starts again in each.
    return ids or [name for name in saved if path.is_file() or not _UNNAMED_INDEX.fullmatch(name)][:1]


def _texts(dataset: pyarrow.dataset.Dataset, name: str) -> pa.ChunkedArray:
    column = dataset.to_table([name]).column(0)
    if not pa.types.is_floating(column.type):
        return column.cast(pa.string()).fill_null("")
    # Arrow writes a large whole float with an exponent.
    whole = pc.and_(pc.equal(column, pc.floor(column)), pc.less(pc.abs(column), 2.0**63))
    digits = pc.if_else(whole, column, None).cast(pa.int64()).cast(pa.string())
    return pc.coalesce(digits, column.cast(pa.string())).fill_null("")
