"""Cut lines into cells, exactly as a layout says."""

import csv
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from npm_toolkit.io.cells import Cells
from npm_toolkit.io.layout import Layout

# In order of preference. The comma is late because it is also a decimal mark.
SEPARATORS = {"::": "::", "tab": "\t", "semicolon": ";", "comma": ",", "pipe": "|", "space": " "}
# ASCII's own field separator, which stands for "::" and for "none" where one character is needed.
UNIT_SEPARATOR = "\x1f"
_PLAIN_CELL = r'^(?:[^"]*|\s*"[^"]*"\s*)$'
# Python strings take ten times the memory of Arrow's, so they are handed over in chunks.
_CHUNK_CELLS = 500_000
# The most that the csv module takes on every platform.
_MAX_CELL_LENGTH = 2**31 - 1


def split_lines(path: Path, lines: pa.Array, layout: Layout) -> Cells:
    mark = layout.separator or UNIT_SEPARATOR
    form = {mark: name for name, mark in SEPARATORS.items()}.get(mark, mark)
    form = "one value a line" if mark == UNIT_SEPARATOR else f"separator {form}"
    if layout.quotes == "backslash":
        return _split_quoted(path, lines, layout, mark, form)
    if layout.quotes == "none":
        form += ", quotes are text"
    elif len(with_quotes := cut(lines.filter(pc.match_substring(lines, '"')), mark).flatten()):
        # Cutting at every separator is far faster, and is right if quotes only ever wrap a whole plain cell.
        is_plain = pc.all(pc.match_substring_regex(with_quotes, _PLAIN_CELL)).as_py()
        del with_quotes  # It may be as large as the file.
        if mark == " " or not is_plain:
            return _split_quoted(path, lines, layout, mark, form)
        lines = pc.replace_substring(lines, '"', "")
    rows = cut(lines, mark)
    del lines
    return Cells.from_counts(rows.flatten(), np.asarray(rows.value_lengths()), np.arange(len(rows)) + 1, form)


def cut(lines: pa.Array, mark: str) -> pa.Array:
    if mark == " ":
        return pc.ascii_split_whitespace(pc.ascii_trim_whitespace(lines))
    return pc.split_pattern(lines, mark)


def _split_quoted(path: Path, lines: pa.Array, layout: Layout, mark: str, form: str) -> Cells:
    """Split lines in which quotes may hide separators and line ends."""
    delimiter = mark if len(mark) == 1 else UNIT_SEPARATOR
    chunks, counts, ends = [], [], [0]
    cells: list[str] = []
    remarks = ("# ", "% ") if layout.comments is None else tuple(layout.comment_marks)

    def stream() -> Iterator[str]:
        for index, line in enumerate(lines.to_pylist()):
            # A quote in a title or a comment opens no cell.
            is_prose = index < (layout.skip_lines or 0) or (index == ends[-1] and line.startswith(remarks))
            yield (line.replace('"', "") if is_prose else line).replace(mark, delimiter) + "\n"

    escape = "\\" if layout.quotes == "backslash" else None
    reader = csv.reader(stream(), delimiter=delimiter, escapechar=escape, skipinitialspace=True, strict=True)
    usual_limit = csv.field_size_limit(_MAX_CELL_LENGTH)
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
            f"{path} line {ends[-1] + 1}: a quoted cell is not closed properly ({error}). Close it, or pass "
            '--quotes none if quotes are plain text, or --quotes backslash if one is written \\".'
        ) from None
    finally:
        csv.field_size_limit(usual_limit)
    if (spanning := np.flatnonzero(np.diff(ends) > 1)).size:
        form += f", a quoted cell runs over a line end from line {ends[spanning[0]] + 1}"
    chunks.append(pa.array(cells, pa.large_string()))
    joined = pc.replace_substring(pa.concat_arrays(chunks), delimiter, mark)
    return Cells.from_counts(joined, np.array(counts), np.array(ends[:-1]) + 1, form)
