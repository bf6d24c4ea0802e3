"""Settle a text table's separator, header and first record, from the flags and its first lines.

In a private run the first line that is no title settles them, and the lines below can only stop the run.
Each must split into the same number of cells. Nothing is put to a vote, which one record could turn.
"""

import csv
import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from npm_toolkit.data.names import is_id_name
from npm_toolkit.reading.layout import Layout
from npm_toolkit.reading.spelling import is_number, is_word

# In order of preference. The comma is late because it is also a decimal mark, and spaces occur in names.
SEPARATORS = {"::": "::", "tab": "\t", "semicolon": ";", "comma": ",", "pipe": "|", "space": " "}
# ASCII's own field separator, which stands in where a parser needs exactly one character.
UNIT_SEPARATOR = "\x1f"
# Each column costs a few kilobytes, whatever it holds.
MAX_COLUMNS = 500_000
# The header is sought in the first half of this many lines, and checked against the rest.
_HEAD_LINES = 60


class Row(NamedTuple):
    """The cells on the lines from `start` up to `stop`, which count from 0."""

    start: int
    stop: int
    cells: list[str]


@dataclass(frozen=True)
class Header:
    """How a kind of table knows its header.

    `holds_names` says whether a line has the declared names. If none has, `is_header` is asked about the
    first line and shown those below. It answers None if the line could be a record or a header.
    """

    holds_names: Callable[[list[str]], bool]
    is_header: Callable[[list[str], list[list[str]]], bool | None]
    # In a list of ids, a space is part of an id.
    splits_at_spaces: bool = True
    # The names that the caller declared. A file that lacks one is refused, unless it is JSON.
    names: Sequence[str] = ()


@dataclass(frozen=True)
class Outline:
    """The records start after `n_lines_above` lines, and each has `width` cells.

    `joins_lines` says that a quoted cell above the records runs over a line end.
    """

    separator: str
    names: list[str] | None
    width: int
    n_lines_above: int
    joins_lines: bool
    notes: list[str]


def find_outline(path: Path, text: bytes, layout: Layout, header: Header) -> Outline:
    first, lines = _head(path, text, layout)
    marks = [mark for mark in SEPARATORS.values() if mark != " " or header.splits_at_spaces]
    if layout.separator:
        marks = [SEPARATORS.get(layout.separator.replace(r"\t", "tab"), layout.separator)]
    splits = {mark: _filled_rows(lines, first, mark, layout) for mark in [*marks, UNIT_SEPARATOR]}
    n_marked = int(lines[0].startswith(tuple(layout.comment_marks)))
    separator, named = _line_with_names(splits, layout, header)
    if separator is None:
        separator = marks[0] if layout.separator else _first_separator(splits, first + n_marked, layout)
    if not (rows := splits[separator]):
        raise ValueError(f"{path} is empty.")

    def verdict(at: int) -> bool | None:
        return header.is_header(rows[at].cells, [row.cells for row in rows[at + 1 :]])

    # NumPy writes a header as a comment.
    may_be_names = layout.header is not False and separator != " " and (layout.private or named is None)
    # Its width is compared with two lines, so that one odd record cannot turn the header into a comment.
    fits = len(rows[0].cells) > 1 and len(rows[0].cells) in [len(row.cells) for row in rows[1:3]]
    keeps_first = rows[0].start > first or len(rows) == 1 or (may_be_names and fits and verdict(0))
    start = 0 if keeps_first else n_marked
    top = named
    if top is None:
        is_declared = layout.skip_lines is not None or (layout.private and layout.header is False)
        skips = separator != UNIT_SEPARATOR and not is_declared
        top = next((at for at in range(start, len(rows)) if not (skips and _is_title(rows[at].cells))), start)
    line = rows[top].start + 1
    titles = rows[start:top]
    below = rows[top + 1 :]
    is_given = named is not None or layout.header_rows is not None
    has_header = is_given or (verdict(top) if layout.header is None else layout.header)
    if has_header is None:
        raise ValueError(
            f"{path} line {line} could be a record or the columns' names. Pass --header or --no-header, "
            "or --skip-lines if the table starts lower down."
        )
    is_sure = named is not None or not layout.private or verdict(top)
    is_strict = layout.private and not (header.names and named is not None)
    doubts_titles = titles and (not is_sure or _has_rival(splits, separator, titles, rows[top], is_strict))
    if doubts_titles or (has_header and top and not below):
        raise ValueError(
            f"{path}: the table could start on line {line} or above it. Pass --skip-lines {line - 1} if all "
            "above is a title, or else --skip-lines 0 with --header or --no-header. Check --separator too."
        )
    if layout.private and not has_header and not layout.separator and below:
        other = _first_separator(splits, below[0].start, layout)
        if other != separator:
            raise ValueError(f"{path} line {line} and the next differ in their separator. Pass --separator.")
    notes = [_describe(separator)]
    if titles:
        notes.append(f"lines up to {titles[-1].stop} skipped as a title")
    if has_header:
        is_quoted = lines[rows[top].start - first].startswith('"')
        names = _aligned(path, rows[top].cells, below, layout, is_quoted or separator != ",")
        width = len(names)
        above = rows[top].stop
        skipped = rows[: top + 1]
    else:
        names = None
        width = len(rows[top].cells)
        above = titles[-1].stop if titles else layout.skip_lines or 0
        skipped = titles
    notes.append(f"header on line {line}" if has_header else f"no header, records from line {line}")
    return Outline(separator, names, width, above, any(row.stop > row.start + 1 for row in skipped), notes)


def _describe(separator: str) -> str:
    name = {mark: name for name, mark in SEPARATORS.items()}.get(separator, separator)
    return "one value a line" if separator == UNIT_SEPARATOR else f"separator {name}"


def split(lines: Iterable[str], first: int, separator: str, layout: Layout) -> Iterator[Row]:
    """Yield rows with their lines, which Arrow does not give. This serves the first lines and messages."""
    delimiter = separator if len(separator) == 1 else UNIT_SEPARATOR
    if separator == " ":
        lines = (" ".join(line.split()) for line in lines)
    reader = csv.reader(
        (line.replace(separator, delimiter) for line in lines),
        delimiter=delimiter,
        escapechar="\\" if layout.quotes == "backslash" else None,
        quoting=csv.QUOTE_NONE if layout.quotes == "none" else csv.QUOTE_MINIMAL,
        skipinitialspace=separator != " ",
    )
    start = first
    usual_limit = csv.field_size_limit(2**31 - 1)
    try:
        for cells in reader:
            yield Row(start, first + reader.line_num, [cell.strip() for cell in cells])
            start = first + reader.line_num
    finally:
        csv.field_size_limit(usual_limit)


def _head(path: Path, text: bytes, layout: Layout) -> tuple[int, list[str]]:
    """Return the first lines and where they start. Of the comments above them, the last may be a header."""
    marks = tuple(mark.encode() for mark in layout.comment_marks)
    stream = io.BytesIO(text)
    first = 0
    head = []
    for number, line in islice(enumerate(stream), layout.skip_lines or 0, None):
        if line.startswith(marks):
            first = number
            head = [line]
        elif line.strip():
            first = first if head else number
            head += [line, *islice(stream, _HEAD_LINES)]
            break
        elif head:
            head.append(line)
    if not head:
        raise ValueError(f"{path} is empty.")
    if any(line.count(mark.encode()) > MAX_COLUMNS for line in head for mark in SEPARATORS.values()):
        raise ValueError(f"{path} has a line of over {MAX_COLUMNS:,} cells. Save such a matrix as .npy.")
    return first, [line.decode() for line in head]


def _filled_rows(lines: list[str], first: int, separator: str, layout: Layout) -> list[Row]:
    marks = layout.comment_marks
    comments = tuple(f"{mark} " for mark in marks)
    bare = [lines[0].lstrip(marks), *("\n" if line.startswith(comments) else line for line in lines[1:])]
    return [row for row in split(bare, first, separator, layout) if any(row.cells)]


def _line_with_names(
    splits: dict[str, list[Row]], layout: Layout, header: Header
) -> tuple[str | None, int | None]:
    """Return the separator and the row of the first line that holds the declared names."""
    found = []
    for preference, (mark, rows) in enumerate(splits.items()):
        for at, row in enumerate(rows[: 1 if layout.skip_lines is not None else _HEAD_LINES // 2]):
            # A title split at spaces may hold the names too, but then the next line has another width.
            surplus = {len(other.cells) - len(row.cells) for other in rows[at + 1 : at + 2]}
            is_split = len(row.cells) > 1 and (mark != " " or surplus <= {0, 1})
            if (is_split or mark == UNIT_SEPARATOR) and header.holds_names(row.cells):
                found.append((mark == " ", row.start, preference, mark, at))
    return min(found)[3:] if found and layout.header is not False else (None, None)


def _first_separator(splits: dict[str, list[Row]], start: int, layout: Layout) -> str:
    """Return the separator of the first line from `start` on that has one. Spaces come last."""
    found = []
    for preference, (mark, rows) in enumerate(splits.items()):
        rows = [row for row in rows if row.start >= start] or rows
        starts = [row.start for row in rows[: _HEAD_LINES // 2] if len(row.cells) > 1]
        # Without privacy, as in a public list of films, a mark that the last lines lack is mere text.
        if starts and (layout.private or all(len(row.cells) > 1 for row in rows[1:][-2:])):
            found.append((mark == " ", starts[0], preference, mark))
    return min(found)[3] if found else UNIT_SEPARATOR


def _is_title(cells: list[str]) -> bool:
    """Say whether a line is one piece of text, which a spreadsheet may have padded with empty cells."""
    filled = [cell for cell in cells if cell]
    return len(filled) == 1 and is_word(filled[0]) and (len(cells) != 2 or not cells[1])


def _has_rival(
    splits: dict[str, list[Row]], separator: str, titles: list[Row], top: Row, strict: bool
) -> bool:
    """Say whether a line above `top` could be a record or, if `strict`, the true header, of any width."""
    if not strict:
        alike = [row.cells for row in titles if len(row.cells) == len(top.cells)]
        return any(all(cells) or any(map(is_number, cells)) for cells in alike)
    for mark, rows in splits.items():
        splits_records = mark != " " and all(len(row.cells) > 1 for row in rows if row.start > top.start)
        above = [row.cells for row in rows if titles[0].start <= row.start < top.start]
        if (mark == separator or splits_records) and not all(map(_is_title, above)):
            return True
    return False


def _aligned(
    path: Path, names: list[str], below: list[Row], layout: Layout, may_be_from_r: bool
) -> list[str]:
    """Return a name for each cell of a record. A cell that the header does not name gets ""."""
    if layout.row_names:
        return ["", *names]
    width = len(below[0].cells) if below else len(names)
    if width <= len(names):
        return names if any(names[width:]) else names[:width]
    is_filled = [any(row.cells[len(names) :]) for row in below]
    if not (may_be_from_r and layout.row_names is None and width == len(names) + 1):
        return names if is_filled[0] else [*names, *("" for _ in range(width - len(names)))]
    # R's write.table leaves out the name of its first column. One record alone must not shift the others.
    is_agreed = all(is_filled) and (len(below) > 1 or not layout.private)
    if is_agreed and (below[0].cells[0].isdecimal() or not is_id_name(names[0])):
        return ["", *names]
    raise ValueError(
        f"{path} line {below[0].start + 1} has {width} cells under {len(names)} names. Pass --row-names if "
        "the first cell names the row, or --no-row-names if each line ends in a separator."
    )
