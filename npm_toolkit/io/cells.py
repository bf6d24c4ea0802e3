"""Any table file as rows of text cells, each row with its line number.

Nothing is typed or skipped here, so nothing can be rounded or lost before the table is understood.
"""

import csv
import gzip
import json
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import fastexcel
import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from npm_toolkit.io.layout import Layout

# In order of preference. The comma is late because it is also a decimal mark.
SEPARATORS = {"::": "::", "tab": "\t", "semicolon": ";", "comma": ",", "pipe": "|", "space": " "}
# Enough rows to outvote any title, and few enough to examine in Python.
SAMPLE_ROWS = 200
COMMENT_MARKS = ("# ", "%")
ARRAY_SUFFIXES = (".npy", ".npz", ".mtx", ".mtx.gz")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
# ASCII's own field separator, which stands for "::" and for "none" where one character is needed.
_UNIT_SEPARATOR = "\x1f"
_PLAIN_CELL = r'^(?:[^"]*|\s*"[^"]*"\s*)$'
# The measured peak for each byte of text: its lines, its cells, and the offsets of both.
_MEMORY_PER_BYTE = 7
# Python strings take ten times the memory of Arrow's, so they are handed over in chunks.
_CHUNK_CELLS = 500_000

# Rewrites the lines of a text file, one for one, before they are cut into cells.
Tidy = Callable[[pa.Array], pa.Array]


@dataclass(frozen=True)
class Cells:
    """Row i is ``text[starts[i] : starts[i] + counts[i]]``, and begins on line ``lines[i]``."""

    text: pa.Array
    starts: np.ndarray
    counts: np.ndarray
    lines: np.ndarray
    form: str

    @classmethod
    def from_counts(cls, text: pa.Array, counts: np.ndarray, lines: np.ndarray, form: str) -> "Cells":
        return cls(pc.utf8_trim_whitespace(text), np.cumsum(counts) - counts, counts, lines, form)

    def __len__(self) -> int:
        return len(self.starts)

    def rows(self, which: np.ndarray | slice) -> "Cells":
        return Cells(self.text, self.starts[which], self.counts[which], self.lines[which], self.form)

    def row(self, index: int) -> list[str]:
        return self.text.slice(self.starts[index], self.counts[index]).to_pylist()

    def block(self, columns: list[int]) -> pa.Array:
        """Return the cells of these columns row by row, with "" where a row is too short."""
        wanted = np.array(columns, dtype=np.int64)
        absent = wanted >= self.counts[:, None]
        positions = pa.array((self.starts[:, None] + wanted).ravel(), mask=absent.ravel())
        return self.text.take(positions).fill_null("")

    def reach(self) -> np.ndarray:
        """Return each row's length without its trailing empty cells."""
        filled = np.flatnonzero(np.asarray(pc.not_equal(self.text, "")))
        if not len(filled):
            return np.zeros_like(self.counts)
        n_before = np.searchsorted(filled, self.starts + self.counts)
        return np.where(n_before > 0, np.maximum(filled[n_before - 1] + 1 - self.starts, 0), 0)


def read_cells(
    path: Path, layout: Layout, *, one_column_is_fine: bool = False, tidy: Tidy | None = None
) -> Cells:
    """Read delimited text (plain, gzip or zip), a workbook or Parquet."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    if path.name.lower().endswith(ARRAY_SUFFIXES):
        raise ValueError(f"{path} holds arrays, and a table is needed here. Save it as CSV or Parquet.")
    try:
        if is_parquet(path):
            return _parquet_cells(path)
        if path.suffix.lower() in WORKBOOK_SUFFIXES:
            return _workbook_cells(path, layout.sheet)
        lines = pc.split_pattern(
            pa.array([_read_text(path, layout.encoding)], pa.large_string()), "\n"
        ).flatten()
    except (
        pa.ArrowException,
        fastexcel.FastExcelError,
        zipfile.BadZipFile,
        gzip.BadGzipFile,
        zlib.error,
        EOFError,
    ) as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"{path} is damaged, or is not what its name says: {cause}") from None
    if tidy:
        lines = tidy(lines)
    separator = layout.separator or _find_separator(lines, layout.skip_lines or 0, one_column_is_fine)
    mark = SEPARATORS.get(separator.replace(r"\t", "tab"), separator)
    form = {mark: name for name, mark in SEPARATORS.items()}.get(mark, mark)
    form = "one value a line" if mark == _UNIT_SEPARATOR else f"separator {form}"
    # Cutting at every separator is far faster, and is right if quotes only ever wrap a whole plain cell.
    with_quotes = _split(lines.filter(pc.match_substring(lines, '"')), mark).flatten()
    if len(with_quotes):
        if mark == " " or not pc.all(pc.match_substring_regex(with_quotes, _PLAIN_CELL)).as_py():
            return _split_quoted(path, lines, mark, form)
        lines = pc.replace_substring(lines, '"', "")
    rows = _split(lines, mark)
    del lines, with_quotes  # Each is as large as the file.
    return Cells.from_counts(rows.flatten(), np.asarray(rows.value_lengths()), np.arange(len(rows)) + 1, form)


def is_parquet(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() in (".parquet", ".pq")


def _read_text(path: Path, encoding: str | None) -> str:
    _require_memory(path, path.stat().st_size)
    data = _read_bytes(path)
    _require_memory(path, len(data))
    try:
        text = data.decode(encoding or json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{path} line {line}: the text is not {error.encoding}. "
            "Name its encoding, such as --encoding cp1252 for a Western Windows file."
        ) from None
    except LookupError:
        raise ValueError(f"--encoding {encoding} is unknown. Try utf-8, utf-16 or cp1252.") from None
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _require_memory(path: Path, n_bytes: int) -> None:
    needed, free = _MEMORY_PER_BYTE * n_bytes, psutil.virtual_memory().available
    if needed > free:
        raise MemoryError(
            f"Reading {path} needs about {needed / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB is free. "
            "Drop the columns that are not needed, or save a matrix as .npy or Parquet, which are streamed."
        )


def _read_bytes(path: Path) -> bytes:
    if path.suffix.lower() == ".gz":
        return gzip.decompress(path.read_bytes())
    if path.suffix.lower() != ".zip":
        return path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not name.endswith("/") and "__MACOSX/" not in name]
        if len(names) != 1:
            raise ValueError(f"{path} holds {len(names)} files. Unpack it, and pass the one with the table.")
        return archive.read(names[0])


def _find_separator(lines: pa.Array, skip: int, one_column_is_fine: bool) -> str:
    """Choose the separator that cuts the most lines into one same number of cells."""
    unquoted = re.sub(r'"[^"]*"', "x", "\n".join(lines.slice(skip, SAMPLE_ROWS).to_pylist()))
    sample = [line.strip(" ") for line in unquoted.split("\n")]
    sample = [line for line in sample if line and not line.startswith(COMMENT_MARKS)]

    def agreeing_lines(mark: str) -> int:
        widths = Counter(len(line.split(None if mark == " " else mark)) for line in sample)
        return max((n for width, n in widths.items() if width > 1), default=0)

    best = max((mark for mark in SEPARATORS.values() if mark != " "), key=agreeing_lines)
    if one_column_is_fine:
        return best if 2 * agreeing_lines(best) > len(sample) else _UNIT_SEPARATOR
    # Spaces also occur inside names and titles, so they count only when nothing else does.
    return " " if 2 * agreeing_lines(best) < min(len(sample), agreeing_lines(" ") * 2) else best


def _split(lines: pa.Array, mark: str) -> pa.Array:
    if mark == " ":
        return pc.ascii_split_whitespace(pc.ascii_trim_whitespace(lines))
    return pc.split_pattern(lines, mark)


def _split_quoted(path: Path, lines: pa.Array, mark: str, form: str) -> Cells:
    """Split lines in which quotes may hide separators and line ends."""
    delimiter = mark if len(mark) == 1 else _UNIT_SEPARATOR
    stream = (line.replace(mark, delimiter) + "\n" for line in lines.to_pylist())
    reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=True, strict=True)
    chunks, counts, ends = [], [], [0]
    cells: list[str] = []
    try:
        for row in reader:
            cells += row
            counts.append(len(row))
            ends.append(reader.line_num)
            if len(cells) > _CHUNK_CELLS:
                chunks.append(pa.array(cells, pa.large_string()))
                cells = []
    except csv.Error as error:
        raise ValueError(
            f"{path} line {ends[-1] + 1}: a quoted cell is not closed properly ({error}). "
            "Close it, and double any quote inside it."
        ) from None
    if (spanning := np.flatnonzero(np.diff(ends) > 1)).size:
        form += f", a quoted cell runs over a line end from line {ends[spanning[0]] + 1}"
    chunks.append(pa.array(cells, pa.large_string()))
    joined = pc.replace_substring(pa.concat_arrays(chunks), delimiter, mark)
    return Cells.from_counts(joined, np.array(counts), np.array(ends[:-1]) + 1, form)


def _parquet_cells(path: Path) -> Cells:
    """Line 0 holds the column names, so that line i is row i."""
    table = pq.read_table(path)
    columns = [
        pa.chunked_array([[field.name], *column.cast(pa.large_string()).chunks], pa.large_string())
        for field, column in zip(table.schema, table.columns, strict=True)
        if not pa.types.is_nested(field.type)
    ]
    return _from_columns([column.combine_chunks() for column in columns], 0, "Parquet")


def _workbook_cells(path: Path, sheet: str | None) -> Cells:
    book = fastexcel.read_excel(path)
    load = partial(book.load_sheet, header_row=None, skip_rows=0, dtypes="string")
    # A sheet of notes has one column, and is no rival to a table.
    names = [sheet] if sheet else [name for name in book.sheet_names if load(name).width > 1]
    if len(names) > 1 or not set(names) <= set(book.sheet_names):
        raise ValueError(f"{path} has the sheets {', '.join(book.sheet_names)}. Choose one with --sheet.")
    name = (names or book.sheet_names)[0]
    texts, errors = load(name).to_arrow_with_errors()
    numbers = load(name, dtypes="float").to_arrow()
    columns = [np.array(column.fill_null("").to_pylist(), dtype=object) for column in texts.columns]
    for column, exact in zip(columns, numbers.columns, strict=True):
        # As text, fastexcel rounds a number to nine decimals.
        values = exact.to_numpy(zero_copy_only=False)
        is_fraction = np.isfinite(values) & (values != np.round(values))
        rounded = is_fraction & (pd.to_numeric(column, errors="coerce") != values)
        column[rounded] = [repr(value) for value in values[rounded].tolist()]
    for error in errors.errors if errors else ():
        row, position = error.offset_position
        columns[position][row] = "#ERROR"
    return _from_columns([pa.array(column, pa.large_string()) for column in columns], 1, f"sheet {name}")


def _from_columns(columns: list[pa.Array], first_line: int, form: str) -> Cells:
    columns = columns or [pa.array([], pa.large_string())]
    height, width = len(columns[0]), len(columns)
    by_row = np.arange(height * width).reshape(width, height).T.ravel()
    text = pa.concat_arrays(columns).take(by_row).fill_null("")
    return Cells.from_counts(text, np.full(height, width), np.arange(height) + first_line, form)
