"""A matrix from any file. One that may be larger than memory is opened, not loaded."""

import logging
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import scipy.io
import scipy.sparse

from npm_toolkit.data.roles import ROW_ID_NAMES, simplify
from npm_toolkit.io.cells import ARRAY_SUFFIXES, is_parquet
from npm_toolkit.io.layout import Layout
from npm_toolkit.io.people import names_people, report_repeats
from npm_toolkit.io.wide import read_grid

log = logging.getLogger(__name__)

_NUMBER_KINDS = (pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean, pa.types.is_decimal)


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
    try:
        values = _load_array(path, key)
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(f"Cannot read {path}: {error}") from None
    if values.ndim != 2 or values.dtype.kind not in "biuf":
        raise ValueError(
            f"{path} holds {values.dtype} of shape {values.shape}. Pass a matrix of real numbers."
        )
    kind = "sparse" if scipy.sparse.issparse(values) else "dense"
    log.info("Read %s: %s, %s.", path, kind, " × ".join(f"{n:,}" for n in values.shape))
    return Matrix(values)


def _load_array(path: Path, key: str | None) -> Any:
    if ".mtx" in path.name.lower():
        return scipy.io.mmread(path, spmatrix=False)
    loaded = np.load(path, mmap_mode="r", allow_pickle=False)
    if isinstance(loaded, np.ndarray):
        return loaded
    with loaded as archive:
        if {"format", "shape", "data"} <= set(archive):
            return scipy.sparse.load_npz(path)
        names = [key] if key else [name for name in archive if archive[name].ndim == 2]
        if len(names) != 1 or names[0] not in archive:
            raise ValueError(f"it holds the arrays {', '.join(archive)}. Choose a matrix with --key.")
        return archive[names[0]]


def open_dataset(path: Path) -> pyarrow.dataset.Dataset:
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    try:
        return pyarrow.dataset.dataset(path, format="parquet")
    except pa.ArrowException as error:
        raise ValueError(f"Cannot read {path}: {error}") from None


def _open_parquet(path: Path, layout: Layout, person: str | None, by_row: bool) -> Matrix:
    dataset = open_dataset(path)
    names, owners = dataset.schema.names, [person] if person else []
    id_names = [name for name in names if simplify(name) in ROW_ID_NAMES and name != person][:1] or owners
    if layout.id_column:
        id_names = [] if layout.id_column == "none" else [layout.id_column]
    if unknown := {*id_names, *owners, *layout.skip_columns} - set(names):
        raise ValueError(f'{path} has no column "{min(unknown)}". Give Parquet columns by their exact names.')
    # pandas and Dask store their index as a column.
    index = (dataset.schema.pandas_metadata or {}).get("index_columns", [])
    left_out = [name for name in names if name in [*id_names, *owners, *layout.skip_columns, *index]]
    schema = pa.schema(field for field in dataset.schema if field.name not in left_out)
    for field in schema:
        if not any(is_kind(field.type) for is_kind in _NUMBER_KINDS):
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
    if id_names and path.is_file():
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
    values = pyarrow.dataset.dataset(path, schema=schema, format="parquet")
    return Matrix(values, row_ids, schema.names, people)


def _texts(dataset: pyarrow.dataset.Dataset, name: str) -> pa.ChunkedArray:
    return dataset.to_table([name]).column(0).cast(pa.string()).fill_null("")
