"""A table of any format, and its columns as numbers or ids. `data.cells` converts each cell."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from npm_toolkit.data.cells import CellError, fits_number, holds_numbers, to_ids
from npm_toolkit.data.frames import read_column
from npm_toolkit.data.limits import BLOCK_CELLS
from npm_toolkit.data.matrix.parquet_files import files_of, read_file
from npm_toolkit.data.names import simplify
from npm_toolkit.reading.layout import Layout
from npm_toolkit.reading.numbers import column_numbers
from npm_toolkit.reading.spelling import as_argument, from_cell, is_number, is_word, shown

log = logging.getLogger(__name__)

_SUMMARIES = ("total", "totals", "grandtotal", "sum", "average", "mean")
_SAMPLE_ROWS = 200


@dataclass(frozen=True)
class Table:
    """The records of a file, in an Arrow table or in a Parquet data set that is still on disk.

    `place` gives a row's line, for messages. `separator` is None if the format has none. `loose` says why
    the records decide which columns there are, in the formats where they can.
    """

    path: Path
    layout: Layout
    names: list[str] | None
    source: Any
    place: Callable[[int], str]
    notes: list[str]
    separator: str | None = None
    loose: str | None = None

    @property
    def width(self) -> int:
        return len(self.source.schema)

    @property
    def on_disk(self) -> bool:
        return not isinstance(self.source, pa.Table)

    @property
    def may_stream(self) -> bool:
        """The library takes no marks for missing values or decimals, so with those the cells are loaded."""
        return self.on_disk and not (self.layout.missing or self.layout.decimal)

    def __len__(self) -> int:
        return int(self.source.count_rows() if self.on_disk else self.source.num_rows)

    def cells(self, columns: Sequence[int]) -> list[pa.ChunkedArray]:
        """Return these columns. Parquet's come as text, since each file may store them in another type."""
        if not self.on_disk:
            return [self.source.column(column) for column in columns]
        return [
            read_column(self.source, self.source.schema.field(at).name).cast(pa.string()) for at in columns
        ]

    def files(self, columns: Sequence[int]) -> Iterator["Table"]:
        """Yield each Parquet file as a table of its own, with these columns loaded in their stored types."""
        for file, stored in files_of(self.source, [self.source.schema.field(at).name for at in columns]):
            loaded = self._holding(columns, read_file(file, stored).columns)
            yield replace(loaded, path=Path(file.path) if self.path.is_dir() else self.path, notes=[])

    def _holding(self, columns: Sequence[int], cells: list[pa.ChunkedArray]) -> "Table":
        held = dict.fromkeys(range(self.width), pa.nulls(len(cells[0]))) | dict(
            zip(columns, cells, strict=True)
        )
        return replace(self, source=pa.table(list(held.values()), self.source.schema.names))

    def sample(self, column: int) -> list[str]:
        """Return a column's first cells as text. They may stop a private run, and do nothing else in it."""
        if self.on_disk:
            files = files_of(self.source, [self.source.schema.field(column).name])
            pieces = (
                read_file(group, stored)[0] for file, stored in files for group in file.split_by_row_group()
            )
        else:
            pieces = self.source.column(column).chunks
        cells = islice((cell.as_py() for piece in pieces for cell in piece), _SAMPLE_ROWS)
        return ["" if cell is None else str(cell).strip() for cell in cells]

    def only(self, rows: np.ndarray, columns: Sequence[int] = ()) -> "Table":
        """Return the rows for which `rows` is true. Of Parquet data, only the `columns` are loaded."""
        if rows.all():
            return self
        source = (self._holding(columns, self.cells(columns)) if self.on_disk else self).source
        place = self.place
        return replace(self, source=source.filter(rows), place=lambda row: place(np.flatnonzero(rows)[row]))

    def without_blank_rows(self) -> "Table":
        if self.separator is None:
            return self
        blank = np.ones(len(self), dtype=bool)
        for cells in self.source.itercolumns():
            blank &= is_empty(cells)
            if not blank.any():
                return self
        return self.only(~blank)

    def where(self, row: int) -> str:
        return f"{self.path} {self.place(row)}"

    def name(self, column: int) -> str:
        return (self.names and self.names[column]) or f"column {column + 1}"

    def label(self, column: int) -> str:
        return f'"{shown(self.names[column])}"' if self.names and self.names[column] else f"{column + 1}"

    def argument(self, columns: Sequence[int]) -> str:
        """Return columns as a flag takes them."""
        names = {column: self.names[column] if self.names else "" for column in columns}
        words = (name if is_word(name) and "," not in name else str(at + 1) for at, name in names.items())
        return as_argument(",".join(words))

    def find(self, wanted: str, flag: str) -> tuple[int, str]:
        """Return the column that a flag gives by position or else by name, and its name in a receipt."""
        if wanted.isdecimal() and 1 <= int(wanted) <= self.width:
            self.require_fixed_columns()
            # The receipt gives the position, because the supposed header may be a person's record.
            return int(wanted) - 1, f"column {int(wanted)}"
        folded = [name.casefold() for name in self.names or ()]
        if folded.count(name := from_cell(wanted).casefold()) == 1:
            return folded.index(name), self.name(folded.index(name))
        raise ValueError(
            f'{self.path} has no single column "{wanted}". '
            f"Give {flag} a name from the header, or a position from 1 to {self.width}."
        )

    def require_fixed_columns(self) -> None:
        if self.loose and self.layout.private:
            raise ValueError(
                f"{self.path}: {self.loose}, so one record could decide which columns there are. "
                "Save it as CSV, or declare their names: --columns for ratings and events, --schema for pca."
            )

    def refuse_summary(self, column: int) -> None:
        """Stop if this column calls the last row a total."""
        if self.separator is None or not len(self):
            return
        cell = self.source.column(column)[-1].as_py()
        if simplify(cell) in _SUMMARIES:
            raise ValueError(
                f'{self.where(len(self) - 1)}: "{shown(cell)}" looks like a summary of the rows above. '
                "Delete the line, or move it up if it is data."
            )

    def report(self, *findings: str) -> None:
        log.info("Read %s: %s.", self.path, "; ".join([*self.notes, *findings]))


def is_empty(cells: pa.ChunkedArray) -> np.ndarray:
    if cells.type != pa.string():
        return np.asarray(cells.is_null())
    return np.asarray(pc.or_(pc.equal(cells, ""), pc.utf8_is_space(cells)).fill_null(True))


def read_ids(table: Table, column: int, role: str) -> pd.Categorical:
    """Return a column as ids, with the categories in order of first appearance."""
    (cells,) = table.cells([column])
    encoded = _as_strings(cells).fill_null("").dictionary_encode().combine_chunks()
    texts = to_ids(encoded.dictionary).to_pylist()
    codes = np.asarray(encoded.indices)
    if empty := [code for code, text in enumerate(texts) if not text]:
        row = int(np.isin(codes, empty).argmax())
        other = "pass --id-column none" if role == "id" else "delete the record"
        raise ValueError(f"{table.where(row)}: the {role} is empty. Fill it in, or {other}.")
    merged, ids = pd.factorize(pd.Index([from_cell(text) for text in texts], dtype=str))
    return pd.Categorical.from_codes(merged.astype(np.int32)[codes], ids)


def to_id(text: str) -> str:
    """Spell an id that was typed after a flag as it is spelled when it comes from a file."""
    return from_cell(to_ids(pa.array([text.strip().encode(errors="replace")], pa.string()))[0].as_py() or "")


def read_numbers(
    table: Table, columns: Sequence[int], advice: str, *, allow_missing: bool = True
) -> np.ndarray:
    """Return these columns as floats, with NaN for missing values.

    A cell that is not a number raises, with `advice`, in which {cell} and {column} are filled in.
    """
    if table.on_disk:
        each = (
            read_numbers(file, columns, advice, allow_missing=allow_missing) for file in table.files(columns)
        )
        return np.vstack([np.empty((0, len(columns))), *each])
    cells = table.cells(columns)
    decimal = table.layout.decimal or _decimal_mark(table, cells)
    if decimal == ",":
        table.notes.append("decimal commas")

    def refusal(row: int, at: int) -> ValueError:
        value = cells[at][row].as_py()
        cell = "" if value is None else str(value).strip()
        fix = advice.format(cell=as_argument(cell), column=table.argument([columns[at]]))
        if is_number(cell) and ("." in cell or "," in cell):
            fix = f'The decimal mark was taken to be "{decimal}". Fix the cell, or pass --decimal.'
        elif row == 0 and table.names and table.separator:
            fix += " If the line is part of the header, pass --header-rows with the number of its rows."
        return ValueError(
            f'{table.where(row)}, column {table.label(columns[at])}: "{shown(cell)}" is not a number. {fix}'
        )

    values = np.empty((len(cells[0]), len(cells)))
    for rows, some, batch in _batches(cells):
        height = rows.stop - rows.start
        try:
            numbers = column_numbers(batch, table.layout.missing, decimal)
        except CellError as error:
            raise refusal(rows.start + error.row % height, some.start + error.row // height) from None
        bad = np.isinf(numbers) if allow_missing else ~np.isfinite(numbers)
        if bad.any():
            at, row = divmod(int(bad.argmax()), height)
            raise refusal(rows.start + row, some.start + at)
        values[rows, some] = numbers.reshape(-1, height).T
    return values


def _batches(cells: list[pa.ChunkedArray]) -> Iterator[tuple[slice, slice, pa.ChunkedArray]]:
    """Yield ranges of rows and of columns, with their cells column after column."""
    n_rows = len(cells[0])
    is_one_type = len({column.type for column in cells}) == 1
    width = max(1, BLOCK_CELLS // max(n_rows, 1)) if is_one_type else 1
    for top in range(0, n_rows, BLOCK_CELLS):
        rows = slice(top, min(top + BLOCK_CELLS, n_rows))
        for left in range(0, len(cells), width):
            chunks = [chunk for column in cells[left : left + width] for chunk in column[rows].chunks]
            yield rows, slice(left, left + width), pa.chunked_array(chunks)


def _decimal_mark(table: Table, cells: list[pa.ChunkedArray]) -> str:
    """Return the decimal mark. In a private run each cell, read alone, has the value that this mark gives it.

    A cell such as 1,250 has two readings, and stops the run. Only without privacy can other cells settle it.
    """
    # Between semicolons a point may group thousands. Elsewhere a single point is a decimal point.
    doubtful = "[.,]" if table.separator == ";" else r",|\..*\."
    texts = [_as_strings(column) for column in cells if not holds_numbers(column.type)]
    batches = list(_batches(texts)) if texts else []
    if not any(pc.any(pc.match_substring_regex(batch, doubtful)).as_py() for *_, batch in batches):
        return "."
    examples: dict[str, str] = {}
    for rows, _, batch in batches:
        encoded = batch.fill_null("").combine_chunks().dictionary_encode()
        distinct = pc.utf8_trim_whitespace(encoded.dictionary)
        codes = np.asarray(encoded.indices)
        point, comma = (fits_number(distinct, mark) for mark in ".,")
        either = point & comma & np.asarray(pc.match_substring_regex(distinct, doubtful))
        is_proof = ~either & np.asarray(pc.match_substring_regex(distinct, "[.,]"))
        for reading, found in (".", is_proof & point), (",", is_proof & ~point & comma), ("either", either):
            if reading not in examples and found.any():
                at = int(found[codes].argmax())
                place = table.place(rows.start + at % (rows.stop - rows.start))
                examples[reading] = f'"{shown(distinct[codes[at]].as_py())}" on {place}'
    if "." in examples and "," in examples:
        fault = f"{examples['.']} and {examples[',']} disagree on the decimal mark"
    elif "either" in examples and (table.layout.private or len(examples) == 1):
        fault = f"{examples['either']} could be a fraction or thousands"
    else:
        return "," if "," in examples else "."
    raise ValueError(f"{table.path}: {fault}. Pass --decimal . or --decimal ,")


def _as_strings(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return a column of any type as Arrow's plain strings."""
    return cells if cells.type == pa.string() else pa.chunked_array([to_ids(cells)]).cast(pa.string())
