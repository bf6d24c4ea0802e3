"""Find the header and the data among a file's rows, and account for every other line."""

import logging
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from npm_toolkit.data.roles import simplify
from npm_toolkit.io.cells import COMMENT_MARKS, SAMPLE_ROWS, Cells, Tidy, is_parquet, read_cells
from npm_toolkit.io.layout import Layout

log = logging.getLogger(__name__)

# A title block is no taller than this.
_MAX_PREAMBLE_ROWS = 30
_NUMBER = re.compile(r"[+-]?[.,]?\d[\d.,]*(e[+-]?\d+)?", re.IGNORECASE)
_GAP = re.compile(r"n/?a|nan|null|none|[+-]?inf(inity)?|#[a-z/0]+[!?]?|[-?.]", re.IGNORECASE)
_SUMMARIES = ("total", "totals", "grandtotal", "sum", "average", "mean")

# Given a row and the rows below it, says whether it names the columns, or None if that is ambiguous.
HeaderTest = Callable[[list[str], list[list[str]]], bool | None]


@dataclass(frozen=True)
class Table:
    """A rectangle of text cells. ``spaced_rows`` is ``rows`` with the rows of bare separators left in."""

    path: Path
    layout: Layout
    names: list[str] | None
    rows: Cells
    spaced_rows: Cells
    width: int
    notes: list[str]

    def where(self, row: int) -> str:
        return f"{self.path} {'row' if is_parquet(self.path) else 'line'} {self.rows.lines[row]}"

    def label(self, column: int) -> str:
        return f'"{self.names[column]}"' if self.names and self.names[column] else f"{column + 1}"

    def name(self, column: int) -> str:
        return (self.names and self.names[column]) or f"column {column + 1}"

    def listed(self, columns: list[int]) -> str:
        shown = ", ".join(map(self.label, columns[:8])) + (", ..." if len(columns) > 8 else "")
        return f"{len(columns)} columns ({shown}; {self.rows.form})"

    def sample(self, column: int) -> list[str]:
        return self.rows.rows(slice(SAMPLE_ROWS)).block([column]).to_pylist()

    def named(self, aliases: Collection[str]) -> list[int]:
        return [column for column, name in enumerate(self.names or ()) if simplify(name) in aliases]

    def column(self, wanted: str, flag: str) -> int:
        """Find the column that a flag gives by name, or else by its position from 1."""
        folded = [name.casefold() for name in self.names or ()]
        if folded.count(wanted.casefold()) == 1:
            return folded.index(wanted.casefold())
        if wanted.isdecimal() and 1 <= int(wanted) <= self.width:
            return int(wanted) - 1
        raise ValueError(
            f'{self.path} has no single column "{wanted}". '
            f"Give {flag} a name from the header, or a position from 1 to {self.width}."
        )

    def columns_in_use(self) -> list[int]:
        """Return the columns that have a name or any content."""
        return [
            column
            for column in range(self.width)
            if (self.names and self.names[column])
            or any(self.sample(column))
            or any(self.rows.block([column]).unique().to_pylist())
        ]

    def refuse_summary(self, column: int) -> None:
        """Stop if this column calls the last row a total."""
        if simplify(cell := self.rows.row(-1)[column]) in _SUMMARIES:
            raise ValueError(
                f'{self.where(-1)}: "{cell}" looks like a summary of the rows above. '
                "Delete the line, or move it up if it is data."
            )

    def report(self, findings: list[str]) -> None:
        log.info("Read %s: %s.", self.path, "; ".join([*self.notes, *findings]))


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def is_word(cell: str) -> bool:
    """Say whether a cell is text that stands neither for a number nor for a missing one."""
    return bool(cell) and not is_number(cell) and not _GAP.fullmatch(cell)


def heads_numbers(row: list[str], below: list[list[str]]) -> bool:
    """Say whether a row is all words, and one of them stands above mostly numbers."""
    columns = ([other[at] for other in below if other[at]] for at, cell in enumerate(row) if cell)
    return all(is_word(cell) for cell in row if cell) and any(
        2 * sum(map(is_number, column)) > len(column) for column in columns
    )


def read_table(
    path: Path,
    layout: Layout,
    is_header: HeaderTest,
    *,
    one_column_is_fine: bool = False,
    tidy: Tidy | None = None,
) -> Table:
    """Read a file as a rectangle, or say which line does not fit."""
    cells = read_cells(path, layout, one_column_is_fine=one_column_is_fine, tidy=tidy)
    notes = [cells.form]
    if layout.skip_lines and not is_parquet(path):
        cells = cells.rows(cells.lines > layout.skip_lines)
        notes.append(f"{layout.skip_lines} lines skipped")
    reach = cells.reach()
    filled = np.flatnonzero(reach)
    if not len(filled):
        raise ValueError(f"{path} is empty.")

    top, has_header = 0, True
    if not is_parquet(path):
        head = cells.rows(filled[: 2 * _MAX_PREAMBLE_ROWS])
        top, has_header = _find_top(path, head, layout, is_header)
    if top:
        notes.append(f"lines up to {cells.lines[filled[top - 1]]} skipped as a title")
    notes.append(f"header on line {cells.lines[filled[top]]}" if has_header else "no header")
    if is_parquet(path):
        notes.pop()

    width = _check_width(path, cells.rows(filled[top:]), reach[filled[top:]], has_header)
    body = filled[top + has_header :]
    if not len(body):
        raise ValueError(f"{path} has a header and no data.")
    span = np.arange(filled[top] + has_header, body[-1] + 1)
    if len(span) > len(body):
        notes.append(f"{len(span) - len(body):,} blank lines")
    names = _pad(cells.row(filled[top]), width) if has_header else None
    rows = cells.rows(body)
    spaced_rows = cells.rows(span[cells.counts[span] >= width]) if len(span) > len(body) else rows
    return Table(path, layout, names, rows, spaced_rows, width, notes)


def _find_top(path: Path, head: Cells, layout: Layout, is_header: HeaderTest) -> tuple[int, bool]:
    """Return the index of the table's first row, and whether that row is a header."""
    rows = [head.row(index) for index in range(len(head))]
    width = int(head.counts.max())
    gaps = [mark for mark in layout.missing if not is_number(mark)]
    rows = [["" if cell in gaps else cell for cell in _pad(row, width)] for row in rows]
    sizes = [sum(map(bool, row)) for row in rows]
    usual_size = float(np.median(sizes[len(sizes) // 2 :]))

    def is_title(index: int) -> bool:
        first = next(filter(None, rows[index]), "")
        # KONECT's comments may have as many words as its rows have cells.
        if first == "%" and head.form == "separator space":
            return True
        lone_word = sizes[index] == 1 and is_word(first) and usual_size > 1
        return lone_word or (f"{first} ".startswith(COMMENT_MARKS) and head.counts[index] != head.counts[-1])

    limit = 1 if layout.skip_lines is not None else min(len(rows), _MAX_PREAMBLE_ROWS)
    first = next((index for index in range(limit) if not is_title(index)), 0)
    if layout.header is not None:
        return first, layout.header
    # Export details may stand above the header, but nothing that could be data.
    header = None
    for index in range(first, limit):
        if sizes[index] >= usual_size - 1 and sizes[index] > max(sizes[first:index], default=0):
            verdict = is_header(rows[index], rows[index + 1 :])
            if verdict is None:
                raise ValueError(
                    f"{path} line {head.lines[index]} could be data or the columns' names. "
                    "Pass --header or --no-header."
                )
            header = index if verdict else header
        if sizes[index] >= usual_size or sum(map(is_number, rows[index])) > 1:
            break
    if header is None:
        return first, bool(is_header(rows[first], rows[first + 1 :]))
    return header, True


def _check_width(path: Path, rows: Cells, reach: np.ndarray, has_header: bool) -> int:
    """Return the table's width. A row of another width has shifted cells, and cannot be trusted."""
    width = int(reach.max())
    if rows.counts.min() >= width:
        return width
    usual = int(np.bincount(rows.counts[int(has_header) :]).argmax())
    row = int(np.argmax((rows.counts < min(usual, width)) | (reach > usual)))
    advice = (
        "Pass --skip-lines if it is a title"
        if row == 0
        else "Fix the line, and quote any cell that holds the separator"
    )
    raise ValueError(
        f"{path} line {rows.lines[row]} has {rows.counts[row]} cells where most lines have {usual} "
        f"({rows.form}). {advice}, or pass --separator if that is wrong."
    )


def _pad(row: list[str], width: int) -> list[str]:
    return (row + [""] * width)[:width]
