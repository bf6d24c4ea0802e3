"""Rows of text cells, each row with its line number, and what one cell looks like."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# Enough rows to outvote any title, and few enough to examine in Python.
SAMPLE_ROWS = 200
ARRAY_SUFFIXES = (".npy", ".npz", ".mtx", ".mtx.gz")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
_NUMBER = re.compile(r"[+-]?[.,]?\d[\d.,]*(e[+-]?\d+)?", re.IGNORECASE)
_GAP = re.compile(r"n/?a|nan|null|none|[+-]?inf(inity)?|#[a-z/0]+[!?]?|[-?.]", re.IGNORECASE)


@dataclass(frozen=True)
class Cells:
    """Row i is ``text[starts[i] : starts[i] + counts[i]]``, and begins on line ``lines[i]``.

    ``openings[i]`` is its first character before quotes were taken off, where the format has comments.
    """

    text: pa.Array
    starts: np.ndarray
    counts: np.ndarray
    lines: np.ndarray
    form: str
    openings: np.ndarray | None = None

    @classmethod
    def from_counts(cls, text: pa.Array, counts: np.ndarray, lines: np.ndarray, form: str) -> "Cells":
        return cls(pc.utf8_trim_whitespace(text), np.cumsum(counts) - counts, counts, lines, form)

    @classmethod
    def from_columns(cls, columns: list[pa.Array], first_line: int, form: str) -> "Cells":
        columns = columns or [pa.array([], pa.large_string())]
        height, width = len(columns[0]), len(columns)
        by_row = np.arange(height * width).reshape(width, height).T.ravel()
        text = pa.concat_arrays(columns).take(by_row).fill_null("")
        return cls.from_counts(text, np.full(height, width), np.arange(height) + first_line, form)

    def __len__(self) -> int:
        return len(self.starts)

    def rows(self, which: np.ndarray | slice) -> "Cells":
        openings = None if self.openings is None else self.openings[which]
        return Cells(
            self.text, self.starts[which], self.counts[which], self.lines[which], self.form, openings
        )

    def open_with(self, marks: str) -> np.ndarray:
        """Say of each row whether it starts with one of these characters."""
        if self.openings is None or not marks:
            return np.zeros(len(self), dtype=bool)
        return np.isin(self.openings, list(marks))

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


def is_parquet(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() in (".parquet", ".pq")


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def is_word(cell: str) -> bool:
    """Say whether a cell is text that stands neither for a number nor for a missing one."""
    return bool(cell) and not is_number(cell) and not _GAP.fullmatch(cell)


def padded(row: list[str], width: int) -> list[str]:
    return (row + [""] * width)[:width]
