"""A matrix from any file. One that may be larger than memory is opened, not loaded."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import scipy.sparse

from npm_toolkit.data.cells import holds_numbers, to_ids
from npm_toolkit.data.matrix.parquet_files import files_of, read_file
from npm_toolkit.data.names import is_id_name, possible_ids, refuse_repeated_people
from npm_toolkit.data.ratings.ids import TEXT
from npm_toolkit.data.schema import Schema
from npm_toolkit.reading.arrays import load_array
from npm_toolkit.reading.grid import choose_columns, read_grid
from npm_toolkit.reading.layout import Layout
from npm_toolkit.reading.sources import is_array
from npm_toolkit.reading.table import Table, log, read_ids, read_numbers


@dataclass(frozen=True)
class Matrix:
    """An array, memory map, sparse array or Parquet data set, with the ids that its file gives.

    A table that a schema declares also has `texts`, the columns that do not hold numbers.
    """

    values: Any
    row_ids: list[str] | pd.Index | None = None
    column_ids: list[str] | pd.Index | None = None
    people: pd.Series | str | None = None
    texts: set[str] | None = None

    @property
    def groups(self) -> pd.Series | str | Literal[False]:
        """The library's `groups`. It is False for single rows, as the reader has checked for repeated ids."""
        return False if self.people is None else self.people

    def named_values(self) -> Any:
        """Return the values as a frame if they are in memory and have names, and otherwise as they are."""
        is_table = self.column_ids is not None and isinstance(self.values, np.ndarray)
        return pd.DataFrame(self.values, columns=self.column_ids, copy=False) if is_table else self.values


def read_matrix(
    path: Path,
    layout: Layout,
    *,
    key: str | None = None,
    person: str | None = None,
    by_row: bool = False,
    allow_missing: bool = False,
) -> Matrix:
    """Read a table, ``.npy``, ``.npz`` (`key` picks its array), Matrix Market or Parquet.

    `person` names the column that says whose each row is, or is "none" if single rows are meant. `by_row`
    says that the run protects rows or people. Any other private run publishes the rows' ids.
    """
    if is_array(path):
        return _read_array(path, layout, key, person)
    table = read_grid(path, layout, person)
    owner = None
    people = None
    if person and person != "none":
        owner, name = table.find(person, "--person-column")
        people = pd.Series(np.asarray(read_ids(table, owner, "person")), name=name)
    columns = choose_columns(table, owner)
    if by_row and not person:
        refuse_several_rows(table, range(table.width))

    row_ids = None if people is None else list(people)
    is_published = layout.private and not by_row
    if columns.ids is not None and (layout.id_column or not is_published):
        ids = read_ids(table, columns.ids, "id")
        if by_row and layout.id_column and not person:
            refuse_repeated_people((table.names and table.names[columns.ids]) or str(columns.ids + 1), ids)
        row_ids = list(ids)
    elif columns.ids is not None:
        table.notes.append(f"they are published only with --id-column {table.argument([columns.ids])}")

    names = [table.source.schema.field(column).name for column in columns.data]
    kinds = (kind for _, stored in files_of(table.source, names) for kind in stored.types)
    # The library would leave out a column that is named as an id, which --id-column none has made data.
    if table.may_stream and all(map(holds_numbers, kinds)) and not any(map(is_id_name, names)):
        values = with_columns(table.source, names)
    else:
        advice = "Fix it, or pass --skip-columns {column}."
        values = read_numbers(table, columns.data, advice, allow_missing=allow_missing)
    table.report(f"{len(table):,} rows of {len(columns.data):,} numbers")
    return Matrix(values, row_ids, columns.names, people)


def with_columns(data: ds.FileSystemDataset, names: Iterable[str]) -> ds.FileSystemDataset:
    """Return the same rows, in the same order, with only these columns."""
    schema = pa.schema(map(data.schema.field, names))
    return ds.FileSystemDataset(list(data.get_fragments()), schema, data.format, data.filesystem)


def to_frame(table: pa.Table, texts: Collection[str] = ()) -> pd.DataFrame:
    """Return one Parquet file's `texts` as text and its other columns as floats, so that files can meet."""
    return pd.DataFrame(
        {
            name: pd.array(to_ids(cells), TEXT) if name in texts else Schema().converted(name, cells)
            for name, cells in zip(table.column_names, table.columns, strict=True)
        }
    )


def loaded(data: Any, texts: Collection[str] = ()) -> pd.DataFrame:
    """Return a table that `read_matrix` or `read_declared` gave as a frame in memory."""
    if not hasattr(data, "get_fragments"):
        return pd.DataFrame(data, copy=False)
    frames = [to_frame(read_file(*file), texts) for file in files_of(data, data.schema.names)]
    return pd.concat([to_frame(data.schema.empty_table(), texts), *frames], ignore_index=True)


def refuse_several_rows(table: Table, columns: Iterable[int]) -> None:
    """Stop a run that protects single rows, if one of these columns shows that a person has several."""
    named = [(table.name(column), column) for column in columns]
    for name in possible_ids(dict(named)):
        for cells in table.cells([column for other, column in named if other == name]):
            refuse_repeated_people(name, cells)


def _read_array(path: Path, layout: Layout, key: str | None, person: str | None) -> Matrix:
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    if person and person != "none":
        raise ValueError(f"--person-column is for tables, and {path} is an array. Save it as Parquet.")
    if layout.skip_columns or layout.id_column:
        raise ValueError(f"--skip-columns and --id-column are for tables, and {path} is an array.")
    values = load_array(path, key)
    kind = "sparse" if scipy.sparse.issparse(values) else "dense"
    log.info("Read %s: %s, %s.", path, kind, " × ".join(f"{n:,}" for n in values.shape))
    return Matrix(values)
