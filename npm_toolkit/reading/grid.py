"""Which columns of a matrix or a wide table are data. In a private run the header and the flags decide."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from npm_toolkit.data.matrix.parquet_files import saved_index
from npm_toolkit.data.names import is_id_name, simplify
from npm_toolkit.reading.layout import Layout
from npm_toolkit.reading.long import USER_NAMES
from npm_toolkit.reading.outline import Header
from npm_toolkit.reading.roles import says_time
from npm_toolkit.reading.sources import read_table
from npm_toolkit.reading.spelling import DATE_OR_TIME, is_number, is_word
from npm_toolkit.reading.table import Table, is_empty

# With fewer distinct values, a column falls into the patterns of ids by chance.
_MIN_IDS = 10
# Of several columns of ids, the one of lowest rank labels the rows. An id that is not listed has rank 0.
_AUTOMATIC_NAMES = ("", "index", "row", "unnamed0", "indexlevel0")
_ID_RANKS = dict.fromkeys(USER_NAMES, -1) | {"name": 1} | dict.fromkeys(_AUTOMATIC_NAMES, 2)


@dataclass(frozen=True)
class Columns:
    """The columns of numbers, and the one that labels the rows, which a receipt calls `id_key`."""

    data: list[int]
    names: list[str] | None
    ids: int | None
    id_key: str


def read_grid(path: Path, layout: Layout, person: str | None = None) -> Table:
    flagged = layout.id_column, person, *layout.skip_columns
    declared = {simplify(name) for name in flagged if name and name != "none" and not name.isdecimal()}

    def holds_names(row: list[str]) -> bool:
        folded = {simplify(cell) for cell in row if cell}
        is_declared = declared <= folded if declared else simplify(row[0]) in (*USER_NAMES, "id")
        return is_declared and len(folded) > 1

    def is_header(row: list[str], below: list[list[str]]) -> bool | None:
        # The first column may hold ids, so a word there proves nothing.
        cells = [cell for cell in row[1:] or row if cell]
        words = [is_word(cell) and cell not in layout.missing for cell in cells]
        if words and all(words) and not is_number(row[0]):
            return True
        if layout.private:
            return None
        if _counts_up([cell for cell in row if is_number(cell)]):
            return True if not row[0] and all(other[0] for other in below) else None
        pairs = zip(row, below[0] if below else (), strict=False)
        above_number = any(is_word(name) and is_number(cell) for name, cell in pairs)
        return None if above_number and not set(row) & set(layout.missing) else False

    table = read_table(path, layout, Header(holds_names, is_header), keep_blank_rows=layout.wide)
    table.require_fixed_columns()
    return table


def choose_columns(table: Table, person: int | None = None) -> Columns:
    layout = table.layout
    left_out = {table.find(name, "--skip-columns")[0] for name in layout.skip_columns}
    free = [column for column in range(table.width) if column not in left_out and column != person]
    index = saved_index(table.source) if table.on_disk else []
    labels = [column for column in free if table.name(column) in index]
    if layout.id_column != "none" and table.names:
        labels += [column for column in free if is_id_name(table.names[column])]
        labels += [column for column in free[:1] if not table.names[column] and not _is_blank(table, column)]
    labels = sorted(
        set(labels) & set(free), key=lambda at: (_ID_RANKS.get(simplify((table.names or [])[at]), 0), at)
    )
    ids = None
    id_key = "row number"
    if layout.id_column and layout.id_column != "none":
        ids, id_key = table.find(layout.id_column, "--id-column")
    elif not layout.id_column and (labels or _leads_with_ids(table, free)):
        ids = (labels or free)[0]
        id_key = table.name(ids)
    left_out |= set(labels)
    if table.names and not layout.wide and layout.id_column != "none":
        left_out |= {column for column in free if says_time(table.names[column])}
    if table.names:
        # A separator at the end of each line makes a column with no name. If it is used, `_names` stops.
        unnamed = [column for column in free if not table.names[column]]
        left_out |= {column for column in unnamed if is_empty(table.cells([column])[0]).all()}
    if not layout.private:
        left_out |= {column for column in free if column != ids and _holds_no_numbers(table, column)}
    data = [column for column in free if column not in left_out and column != ids]
    if not data:
        raise ValueError(f"{table.path} has no column of numbers ({table.notes[0]}). Check --separator.")
    if others := sorted(left_out - {ids}):
        table.notes.append(f"left out column {', '.join(map(table.label, others))}")
    table.notes.append("rows numbered from 1" if ids is None else f"ids in column {table.label(ids)}")
    if ids is not None:
        table.refuse_summary(ids)
    return Columns(data, _names(table, data), ids, id_key)


def _is_blank(table: Table, column: int) -> bool:
    """Say whether a column is empty. Not in a private wide run, whose receipt would name it."""
    is_declared = table.layout.private and table.layout.wide
    return bool(not is_declared and len(table) and is_empty(table.cells([column])[0]).all())


def _holds_no_numbers(table: Table, column: int) -> bool:
    """Say whether a column holds remarks or, in a matrix with no header, nothing."""
    if table.separator is None or any(map(is_number, table.source.column(column)[:5].to_pylist())):
        return False
    cells = {cell.strip() for cell in table.source.column(column).unique().to_pylist()}
    cells -= {"", *table.layout.missing}
    return all(map(is_word, cells)) if cells else not (table.names or table.layout.wide)


def _leads_with_ids(table: Table, free: list[int]) -> bool:
    """Stop if the first column looks like ids. A run without privacy takes a column of words for them."""
    cells = table.sample(free[0]) if free else []
    is_words = 2 * sum(is_word(cell) and cell not in table.layout.missing for cell in cells) > len(cells)
    if is_words and not table.layout.private:
        return True
    is_text = is_words or any(map(DATE_OR_TIME.fullmatch, cells))
    if is_text or _could_be_numbered(cells, [table.sample(column) for column in free[1:5]]):
        column = table.argument(free[:1])
        other = f"--skip-columns {column} to leave it out" if is_text else "--id-column none if it is data"
        raise ValueError(
            f"{table.path}: column {table.label(free[0])} could hold ids. "
            f"Pass --id-column {column} if it does and they may be published, or {other}."
        )
    return False


def _could_be_numbered(cells: list[str], others: list[list[str]]) -> bool:
    """Say whether cells are whole numbers that rise, fill a range, or are distinct and dwarf the others."""
    numbers = _floats(cells)
    n_distinct = len(set(cells))
    if n_distinct < 3 or not (numbers == np.abs(np.round(numbers))).all():
        return False
    if (np.diff(numbers) >= 0).all():
        return n_distinct >= min(_MIN_IDS, len(cells))
    largest = np.nanmax(np.abs(_floats([cell for column in others for cell in column])), initial=0)
    is_code = len(set(map(len, cells))) == 1 and numbers.min() > largest
    is_range = n_distinct == len(cells) and (np.ptp(numbers) < n_distinct or np.median(numbers) > largest)
    return n_distinct >= _MIN_IDS and bool(is_code or is_range)


def _counts_up(cells: list[str]) -> bool:
    """Say whether numbers rise as those of numbered columns do."""
    numbers = _floats(cells)
    steps = np.diff(numbers)
    is_regular = len(steps) > 1 and ((numbers == np.round(numbers)).all() or np.allclose(steps, steps[0]))
    return cells == ["0", "1"] or bool(is_regular and (steps > 0).all())


def _floats(cells: list[str]) -> np.ndarray:
    numbers = np.asarray(
        pd.to_numeric([cell.replace(",", ".") for cell in cells], errors="coerce"), dtype=float
    )
    return np.where(np.isfinite(numbers), numbers, np.nan)


def _names(table: Table, columns: list[int]) -> list[str] | None:
    if not table.names:
        return None
    names = pd.Index([table.names[column] for column in columns])
    if (faulty := names.duplicated() | (names == "")).any():
        position = columns[faulty.argmax()] + 1
        raise ValueError(
            f"{table.path}: column {position} has no name of its own in the header. "
            f"Name it, pass --skip-columns {position}, or pass --skip-lines if the header is lower down."
        )
    return list(names)
