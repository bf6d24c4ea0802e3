"""Ratings with a row for each user and a column for each item."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from npm_toolkit.data.cells import to_ids
from npm_toolkit.data.names import possible_ids, simplify
from npm_toolkit.reading.grid import choose_columns, read_grid
from npm_toolkit.reading.layout import Layout
from npm_toolkit.reading.long import USER_NAMES, describe_values
from npm_toolkit.reading.table import Table, read_ids, read_numbers, to_id

_SENTINELS = (99, -99, 999, -999, 9999, -9999)


@dataclass(frozen=True)
class Grid:
    """Numbers with NaN for missing ratings, and the ids of the rows and columns where the file has them."""

    values: np.ndarray
    row_ids: list[str] | None
    column_ids: list[str] | None
    id_name: str
    # What tells the rows apart, as a receipt names it.
    row_key: str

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
    table = read_grid(path, layout)
    columns = choose_columns(table)
    row_ids = None
    id_name = "id"
    if layout.private and not layout.id_column and simplify(columns.id_key) not in USER_NAMES:
        for column in range(table.width):
            if column == columns.ids or possible_ids([table.name(column)]):
                _refuse_repeated_ids(table, column)
    # With no ids, users are known by position, so one who rated nothing keeps their place.
    if columns.ids is not None:
        table = table.without_blank_rows()
        row_ids = list(read_ids(table, columns.ids, "id"))
        id_name = (table.names and table.names[columns.ids]) or "id"
    advice = "Fix it, or pass --missing {cell} if it marks a missing rating, or --skip-columns {column}."
    values = read_numbers(table, columns.data, advice)
    if not layout.missing:
        _refuse_sentinels(table, values)
    if not table.names and not layout.id_column and not layout.skip_columns and _starts_with_counts(values):
        first = table.label(columns.data[0])
        if layout.private:
            raise ValueError(
                f"{path}: column {first} counts each row's ratings. Pass --skip-columns {first}."
            )
        table.notes.append(f"column {first} left out, as it counts each row's ratings")
        values = values[:, 1:]
    if not layout.private and np.isnan(values).all():
        raise ValueError(f"{path} has no ratings: every cell is missing.")
    table.report(
        f"{describe_values(values, 'rating')}, by {len(values):,} users of {values.shape[1]:,} items"
    )
    return Grid(values, row_ids, columns.names and list(map(to_id, columns.names)), id_name, columns.id_key)


def _refuse_repeated_ids(table: Table, column: int) -> None:
    ids = to_ids(table.cells([column])[0]).drop_null()
    if len(ids.unique()) < len(ids):
        raise ValueError(
            f"{table.path}: ids repeat in column {table.label(column)}, and this run protects single rows. "
            f"Pass --id-column {table.argument([column])} to protect all rows with one id together, "
            "or --id-column none if each row is its own person."
        )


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
                f'Pass --missing {sentinel} if it marks a missing rating, or --missing "" if it is a rating.'
            )


def _starts_with_counts(values: np.ndarray) -> bool:
    counts = (~np.isnan(values[:, 1:])).sum(axis=1)
    # A count that equals the missing mark was read as missing.
    known = ~np.isnan(values[:, 0])
    # A few rows could match by chance.
    return len(np.unique(counts[known])) > 2 and np.array_equal(values[known, 0], counts[known])
