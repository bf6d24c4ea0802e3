"""Read a table as its complete layout says, and account for every other line."""

import logging
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from npm_toolkit.data.roles import simplify
from npm_toolkit.io.cells import SAMPLE_ROWS, Cells, is_number, is_parquet, is_word, padded
from npm_toolkit.io.detect import HeaderTest, detect_outline
from npm_toolkit.io.layout import Layout
from npm_toolkit.io.shown import shown
from npm_toolkit.io.sources import Tidy, read_cells

log = logging.getLogger(__name__)

_SUMMARIES = ("total", "totals", "grandtotal", "sum", "average", "mean")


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
        return f'"{shown(self.names[column])}"' if self.names and self.names[column] else f"{column + 1}"

    def name(self, column: int) -> str:
        return (self.names and self.names[column]) or f"column {column + 1}"

    def listed(self, columns: list[int]) -> str:
        labels = ", ".join(map(self.label, columns[:8])) + (", ..." if len(columns) > 8 else "")
        return f"{len(columns)} columns ({labels}; {self.rows.form})"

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
                f'{self.where(-1)}: "{shown(cell)}" looks like a summary of the rows above. '
                "Delete the line, or move it up if it is data."
            )

    def report(self, findings: list[str]) -> None:
        log.info("Read %s: %s.", self.path, "; ".join([*self.notes, *findings]))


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
    cells, layout = read_cells(path, layout, one_column_is_fine=one_column_is_fine, tidy=tidy)
    reach = cells.reach()
    filled = (reach > 0) & (cells.lines > layout.skip_lines if layout.skip_lines else True)
    if not filled.any():
        raise ValueError(f"{path} is empty.")
    layout = detect_outline(path, cells if filled.all() else cells.rows(filled), layout, is_header)
    return _carry_out(path, cells, reach, layout)


def _carry_out(path: Path, cells: Cells, reach: np.ndarray, layout: Layout) -> Table:
    """Take the table from its cells with no guess."""
    notes, has_header = [cells.form], bool(layout.header)
    top = int(np.searchsorted(cells.lines, layout.skip_lines + 1)) if layout.skip_lines else 0
    if reach[:top].any():
        notes.append(f"lines up to {cells.lines[:top][reach[:top] > 0][-1]} skipped as a title")
    if cells.lines[top]:
        notes.append(f"header on line {cells.lines[top]}" if has_header else "no header")
    span = np.arange(top + has_header, len(cells))
    if (remarks := cells.open_with(layout.comment_marks)[span]).any():
        notes.append(f"{remarks.sum():,} comment lines skipped")
        span = span[~remarks]
    body = span[reach[span] > 0]
    if not len(body):
        raise ValueError(f"{path} has a header and no data.")
    span = span[span <= body[-1]]
    if len(span) > len(body):
        notes.append(f"{len(span) - len(body):,} blank lines")
    checked = np.r_[top, body] if has_header else body
    outline, ends = cells.rows(checked), reach[checked]
    names = cells.row(top)
    if layout.row_names:
        notes.append("row names in column 1")
        names = ["", *names]
        outline.counts[0] += 1
        ends[0] += 1
    width = _check_width(path, outline, ends, has_header)
    rows = outline.rows(slice(has_header, None))
    spaced_rows = cells.rows(span[cells.counts[span] >= width]) if len(span) > len(body) else rows
    return Table(path, layout, padded(names, width) if has_header else None, rows, spaced_rows, width, notes)


def _check_width(path: Path, rows: Cells, reach: np.ndarray, has_header: bool) -> int:
    """Return the table's width. A row of another width has shifted cells, and cannot be trusted."""
    width = int(reach.max())
    if rows.counts.min() >= width:
        return width
    usual = int(np.bincount(rows.counts[int(has_header) :]).argmax())
    row = int(np.argmax((rows.counts < min(usual, width)) | (reach > usual)))
    advice = (
        "Pass --skip-lines if it is a title, --row-names if it is a header with no cell for the first column"
        if row == 0
        else "Fix the line, quote any cell that holds the separator, check --quotes"
    )
    raise ValueError(
        f"{path} line {rows.lines[row]} has {rows.counts[row]} cells where most lines have {usual} "
        f"({rows.form}). {advice}, or pass --separator if that is wrong."
    )
