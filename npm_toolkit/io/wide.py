"""Tables that are a grid of numbers: a matrix, or ratings with a row for each user."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from npm_toolkit.io.cells import is_word
from npm_toolkit.io.labels import find_id_columns, is_grid_header
from npm_toolkit.io.layout import Layout
from npm_toolkit.io.long import describe_ratings
from npm_toolkit.io.table import Table, read_table
from npm_toolkit.io.values import HOLES, read_ids, read_numbers, to_id

_SENTINELS = (99, -99, 999, -999, 9999, -9999)


@dataclass(frozen=True)
class Grid:
    """Numbers with NaN for holes, and the ids of the rows and columns where the file has them."""

    values: np.ndarray
    row_ids: list[str] | None
    column_ids: list[str] | None
    id_name: str
    # What tells the rows apart, as a receipt names it.
    row_key: str
    people: pd.Series | None = None

    def labelled(self) -> pd.DataFrame:
        """Return the grid as a frame. Rows and columns with no ids are numbered from 1."""
        rows, columns = ([str(i + 1) for i in range(n)] for n in self.values.shape)
        return pd.DataFrame(self.values, self.row_ids or rows, self.column_ids or columns, copy=False)

    def to_long(self) -> pd.DataFrame:
        frame = self.labelled()
        rows, columns = np.nonzero(~np.isnan(self.values))
        codes, users = pd.factorize(frame.index)
        return pd.DataFrame(
            {
                "user": pd.Categorical.from_codes(codes[rows], users),
                "item": pd.Categorical.from_codes(columns, frame.columns),
                "rating": self.values[rows, columns],
            }
        )


def read_wide(path: Path, layout: Layout) -> Grid:
    """Read ratings with a row for each user, a column for each item, and holes."""
    table, id_column, columns = _read_frame(path, layout)
    if id_column is None:
        # Users are known by position, so one who rated nothing must keep their place.
        table = replace(table, rows=table.spaced_rows)
    advice = "Fix it, pass --missing {} if it marks a hole, or leave the column out with --skip-columns."
    values = read_numbers(table, columns, HOLES, advice)
    if not layout.missing:
        _refuse_sentinels(table, values)
    if table.names is None and layout.id_column is None and _starts_with_counts(values):
        table.notes.append(f"column {table.label(columns[0])} left out, as it counts each row's ratings")
        values, columns = values[:, 1:], columns[1:]
    known = values[~np.isnan(values)]
    if not len(known):
        raise ValueError(f"{path} has no ratings: every cell is a hole.")
    grid = _grid(table, id_column, columns, values)
    table.report([describe_ratings(known, *values.shape)])
    return grid


def read_grid(path: Path, layout: Layout, person: str | None = None) -> Grid:
    """Read a matrix, which has no holes. The column `person` says whose each row is, and is not data."""
    table, id_column, columns = _read_frame(path, replace(layout, missing=()), person)
    values = read_numbers(table, columns, (), "Fix it, or leave the column out with --skip-columns.")
    grid = _grid(table, id_column, columns, values)
    if person:
        column = table.column(person, "--person-column")
        people = pd.Series(np.asarray(read_ids(table, column, "person")), name=table.name(column))
        grid = replace(grid, people=people)
        table.notes.append(f"{people.nunique():,} people in column {table.label(column)}")
    table.report([f"{len(values):,} rows of {len(columns):,} numbers"])
    return grid


def _read_frame(path: Path, layout: Layout, person: str | None = None) -> tuple[Table, int | None, list[int]]:
    """Return the table, its column of ids if it has one, and its columns of numbers."""
    table = read_table(path, layout, is_grid_header)
    skipped = [table.column(name, "--skip-columns") for name in layout.skip_columns]
    owners = [table.column(person, "--person-column")] if person else []
    columns = [column for column in table.columns_in_use() if column not in skipped + owners]
    ids = find_id_columns(table, columns) if columns else []
    id_column = ids[0] if ids else None
    skipped += ids[1:]
    columns = [column for column in columns if column not in skipped]
    if id_column is None and owners and not layout.id_column:
        id_column = owners[0]
    if table.names is None and layout.wide and columns:
        # Items are known by position, so one that nobody rated must keep its place.
        start = 0 if id_column is None else columns[0]
        columns = [column for column in range(start, table.width) if column not in skipped]
    skipped += [column for column in columns if column != id_column and _is_all_text(table, column)]
    if skipped:
        table.notes.append(f"left out column {', '.join(map(table.label, skipped))}")
    columns = [column for column in columns if column != id_column and column not in skipped]
    if not columns:
        raise ValueError(f"{path} has no column of numbers ({table.rows.form}). Check --separator.")
    table.notes.append(
        "rows numbered from 1" if id_column is None else f"ids in column {table.label(id_column)}"
    )
    return table, id_column, columns


def _is_all_text(table: Table, column: int) -> bool:
    """Say whether a column holds remarks: words, and not one cell that could be a number."""

    def are_remarks(cells: list[str]) -> bool:
        cells = [cell for cell in cells if cell and cell not in table.layout.missing]
        return bool(cells) and all(is_word(cell) and any(map(str.isalpha, cell)) for cell in cells)

    return are_remarks(table.sample(column)) and are_remarks(table.rows.block([column]).unique().to_pylist())


def _refuse_sentinels(table: Table, values: np.ndarray) -> None:
    """Stop at a value such as 99 that lies further from all the others than they do from each other."""
    # The first column may be a count.
    inner = values[:, 1:]
    for sentinel in _SENTINELS:
        marked = inner == sentinel
        rest = inner[~marked & ~np.isnan(inner)] if marked.any() else np.empty(0)
        if len(rest) and np.abs(rest - sentinel).min() > np.ptp(rest):
            raise ValueError(
                f"{table.where(int(marked.any(axis=1).argmax()))}: {sentinel} is far from all other ratings. "
                f'Pass --missing {sentinel} if it marks a hole, or --missing "" if it is a rating.'
            )


def _starts_with_counts(values: np.ndarray) -> bool:
    counts = (~np.isnan(values[:, 1:])).sum(axis=1)
    # A count that equals the missing mark was read as a hole.
    known = ~np.isnan(values[:, 0])
    # A few rows could match by chance.
    return len(np.unique(counts[known])) > 2 and np.array_equal(values[known, 0], counts[known])


def _grid(table: Table, id_column: int | None, columns: list[int], values: np.ndarray) -> Grid:
    row_ids = None if id_column is None else list(read_ids(table, id_column, "id"))
    if id_column is not None:
        table.refuse_summary(id_column)
    row_key = "row number" if id_column is None else table.name(id_column)
    if table.names is None:
        return Grid(values, row_ids, None, "id", row_key)
    column_ids = [to_id(table.names[column]) for column in columns]
    faulty = pd.Index(column_ids).duplicated() | (pd.Index(column_ids) == "")
    if faulty.any():
        raise ValueError(
            f"{table.path}: column {columns[faulty.argmax()] + 1} has no name of its own in the header. "
            "Name it, leave it out with --skip-columns, or pass --skip-lines if the header is lower down."
        )
    id_name = "id" if id_column is None else table.names[id_column] or "id"
    return Grid(values, row_ids, column_ids, id_name, row_key)
