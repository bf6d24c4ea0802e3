"""Tell a grid's labels from its numbers: the header, and the columns of ids."""

import numpy as np
import pandas as pd

from npm_toolkit.data.roles import ROW_ID_NAMES, is_row_id, simplify
from npm_toolkit.io.cells import is_number, is_word
from npm_toolkit.io.table import Table
from npm_toolkit.io.values import HOLES

# With fewer rows, values fall into the patterns of labels by chance.
_MIN_ROWS = 10
# What a program adds by itself gives way to a name, and a name to an id.
_ID_RANKS = {"": 2, "index": 2, "row": 2, "unnamed0": 2, "indexlevel0": 2, "name": 1}


def is_grid_header(row: list[str], below: list[list[str]]) -> bool | None:
    corner, names = row[0], [cell for cell in row[1:] if cell]
    if not names:
        return False
    if any(simplify(cell) in ROW_ID_NAMES for cell in row):
        return True
    if not any(map(is_number, names)):
        return any(map(is_word, names))
    # What is left has numbers in it, as a header does whose items are numbered.
    if not below or any(
        cell and not name for other in below for name, cell in zip(row[1:], other[1:], strict=True)
    ):
        return False
    if any(is_word(name) and is_number(cell) for name, cell in zip(row, below[0], strict=True)):
        return True if is_word(corner) else None
    numbers_below = [cell for other in below for cell in other[1:] if is_number(cell)]
    if _is_axis([corner, *names] if is_number(corner) else names, below):
        return True if not corner and all(other[0] for other in below) else None
    if corner and _look_like_ids(below[0][1:], numbers_below):
        return False
    if _look_like_ids([corner, *names] if is_number(corner) else names, numbers_below):
        return True if not corner and len({"", *(other[0] for other in below)}) > len(below) else None
    return False


def _look_like_ids(cells: list[str], other_numbers: list[str]) -> bool:
    """Say whether cells are distinct whole numbers that either count up or dwarf the other numbers."""
    if len(cells) < 3 or not all(cell.isdecimal() for cell in cells) or len(set(cells)) < len(cells):
        return False
    numbers = np.array([float(cell) for cell in cells])
    others = _numbers(other_numbers)
    return bool((np.diff(numbers) > 0).all() or np.median(numbers) > _largest(others))


def _is_axis(cells: list[str], below: list[list[str]]) -> bool:
    """Say whether numbers run one way, as wavelengths and years do, and are unlike the rows below."""
    axis = _numbers(cells)
    steps = np.diff(axis)
    if len(below) < _MIN_ROWS // 2 or not len(steps) or not ((steps > 0).all() or (steps < 0).all()):
        return False
    filled = [at for at in range(len(below[0])) if any(row[at] for row in below)][-len(axis) :]
    if len(filled) < len(axis):
        return False
    rest = pd.DataFrame(_numbers([row[at] for row in below for at in filled]).reshape(len(below), -1))
    lows, highs = rest.min().to_numpy(), rest.max().to_numpy()
    if (np.maximum(axis - highs, lows - axis) > highs - lows).mean() > 0.5:
        return True
    if cells == [str(n) for n in range(len(cells))] or cells == [str(n + 1) for n in range(len(cells))]:
        return bool((rest % 1 > 0).any(axis=None))
    next_steps = np.diff(rest.iloc[0])
    return len(axis) > 3 and np.allclose(steps, steps[0]) and not np.allclose(next_steps, next_steps[0])


def find_id_columns(table: Table, columns: list[int]) -> list[int]:
    """Return the columns that are ids and not data. The first of them labels the rows."""
    given = table.layout.id_column
    if given == "none":
        return []
    named = _named_ids(table, columns)
    if given:
        chosen = table.column(given, "--id-column")
        return [chosen, *(column for column in named if column != chosen)]
    first = columns[0]
    cells = table.sample(first)
    is_words = 2 * sum(is_word(cell) and cell not in table.layout.missing for cell in cells) > len(cells)
    if named or is_words:
        return named or [first]
    for column in columns[:1] if table.names else columns:
        if _could_be_ids(table, column, columns):
            raise ValueError(
                f"{table.path}: column {table.label(column)} could hold ids or values. "
                f"Pass --id-column {column + 1} or --id-column none."
            )
    return []


def _named_ids(table: Table, columns: list[int]) -> list[int]:
    if not (names := table.names):
        return []
    found = [column for column in columns if is_row_id(names[column])]
    # "id_1, id_2, id_3" are items or features.
    if len(numbered := [column for column in found if names[column][-1].isdigit()]) > 2:
        found = [column for column in found if column not in numbered]
    if not names[columns[0]]:
        found.insert(0, columns[0])

    def holds_values(column: int) -> bool:
        """A film called "Fake ID" has holes, and a refractive "index" has fractions."""
        cells = table.sample(column)
        has_holes = table.layout.wide and not {*HOLES, *table.layout.missing}.isdisjoint(cells)
        return has_holes or bool((_numbers(cells) % 1 > 0).any())

    found = [column for column in found if column == columns[0] or not holds_values(column)]
    return sorted(found, key=lambda column: _ID_RANKS.get(simplify(names[column]), 0))


def _could_be_ids(table: Table, column: int, columns: list[int]) -> bool:
    cells = table.sample(column)
    n_distinct, is_first = len(set(cells)), column == columns[0]
    if not all(map(str.isdecimal, cells)) or n_distinct < (3 if is_first else _MIN_ROWS):
        return False
    mostly_distinct = n_distinct >= max(_MIN_ROWS, 0.9 * len(cells))
    is_code = len(set(map(len, cells))) == 1 and len(cells[0]) > 3
    numbers = _numbers(cells)
    if mostly_distinct:
        distinct = _numbers(table.rows.block([column]).unique().to_pylist())
        if np.ptp(distinct) + 1 == len(distinct) >= 0.9 * len(table.rows):
            return True
    if not (is_first or is_code):
        return False
    rivals = [other for other in columns[:20] if other != column]
    others = [cell for other in rivals for cell in table.sample(other) if cell not in table.layout.missing]
    if is_first and _look_like_ids(cells, others):
        return True
    # Under a name such as "year", a column that repeats much is taken at its word.
    if n_distinct < _MIN_ROWS or (table.names and not mostly_distinct):
        return False
    return bool((np.diff(numbers) >= 0).all() or np.median(numbers) > _largest(_numbers(others)))


def _numbers(cells: list[str]) -> np.ndarray:
    texts = pd.Series(cells, dtype=str).str.replace(",", ".")
    numbers = pd.to_numeric(texts, errors="coerce").to_numpy(float)
    return np.where(np.isfinite(numbers), numbers, np.nan)


def _largest(numbers: np.ndarray) -> float:
    return float(pd.Series(numbers).abs().max())
