"""Work out what the caller left unsaid in a layout. Every guess about a table's outline is made here."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from npm_toolkit.data.roles import is_row_id
from npm_toolkit.io.cells import SAMPLE_ROWS, Cells, is_number, is_word, padded
from npm_toolkit.io.delimited import SEPARATORS, UNIT_SEPARATOR, cut
from npm_toolkit.io.layout import COMMENT_MARKS, Layout
from npm_toolkit.io.shown import shown

# A title block is no taller than this.
_MAX_PREAMBLE_ROWS = 30
# A mark that stands apart, as in "# note" and "%%". One that starts a word may be part of an id.
_SURE_COMMENT = r"^[#%]([#%\s]|$)"
_QUOTED_CELL = r'^\s*"([^"]|"")*"\s*$'

# Given a row and the rows below it, says whether it names the columns, or None if that is ambiguous.
HeaderTest = Callable[[list[str], list[list[str]]], bool | None]


def detect_dialect(lines: pa.Array, layout: Layout, one_column_is_fine: bool) -> Layout:
    """Return the layout with its separator and its quotes settled."""
    separator = layout.separator or _find_separator(lines, layout.skip_lines or 0, one_column_is_fine)
    mark = SEPARATORS.get(separator.replace(r"\t", "tab"), separator)
    quotes = layout.quotes or ("none" if mark == "\t" and _has_literal_quotes(lines) else "double")
    return replace(layout, separator=mark, quotes=quotes)


def detect_outline(path: Path, cells: Cells, layout: Layout, is_header: HeaderTest) -> Layout:
    """Return the layout with its top, header, row names and comments settled. No row of `cells` is blank."""
    if layout.header is not None and cells.openings is None:
        return layout
    marks = COMMENT_MARKS if layout.comments is None else layout.comment_marks
    remarks = cells.open_with(marks)
    if layout.comments is None:
        remarks[remarks] = _are_comments(cells.rows(remarks), cells.rows(~remarks))
    if remarks.all():
        raise ValueError(f"{path} has only comments. Pass --comments none if they are data.")
    kept = np.flatnonzero(~remarks)
    if layout.row_names or (layout.row_names is None and _has_row_names(cells.rows(kept), layout, is_header)):
        top, layout = kept[0], replace(layout, header=True, row_names=True)
    else:
        index, header = _find_top(path, cells.rows(kept[: 2 * _MAX_PREAMBLE_ROWS]), layout, is_header)
        top = kept[index]
        if (
            top
            and remarks[top - 1]
            and _is_marked_header(cells.rows(slice(top - 1, None)), layout, is_header)
        ):
            top, header = top - 1, True
        layout = replace(layout, header=header, row_names=False)
    if layout.comments is None:
        body = slice(top + bool(layout.header), None)
        layout = replace(layout, comments=_find_marks(path, cells.rows(body), remarks[body]))
    return replace(layout, skip_lines=int(cells.lines[top]) - 1)


def _find_separator(lines: pa.Array, skip: int, one_column_is_fine: bool) -> str:
    """Choose the separator that cuts the most lines into one same number of cells."""
    unquoted = re.sub(r'"[^"]*"', "x", "\n".join(lines.slice(skip, SAMPLE_ROWS).to_pylist()))
    sample = [line.strip(" ") for line in unquoted.split("\n")]
    sample = [line for line in sample if line and not line.startswith(("# ", "%"))]

    def agreeing_lines(mark: str) -> int:
        widths = Counter(len(line.split(None if mark == " " else mark)) for line in sample)
        return max((n for width, n in widths.items() if width > 1), default=0)

    best = max((mark for mark in SEPARATORS.values() if mark != " "), key=agreeing_lines)
    if one_column_is_fine:
        return best if 2 * agreeing_lines(best) > len(sample) else UNIT_SEPARATOR
    # Spaces also occur inside names and titles, so they count only when nothing else does.
    return " " if 2 * agreeing_lines(best) < min(len(sample), agreeing_lines(" ") * 2) else best


def _has_literal_quotes(lines: pa.Array) -> bool:
    """Say whether the quotes of a TSV hide no tab or line end, and yet break the rules of CSV."""
    rows = cut(lines.filter(pc.match_substring(lines, '"')), "\t")
    widths = np.asarray(cut(lines.slice(0, SAMPLE_ROWS), "\t").value_lengths())
    if (
        not len(rows)
        or (np.asarray(rows.value_lengths()) != np.bincount(widths[widths > 1], minlength=1).argmax()).any()
    ):
        return False
    cells = rows.flatten()
    opened = cells.filter(pc.starts_with(cells, '"'))
    broken = opened.filter(pc.invert(pc.match_substring_regex(opened, _QUOTED_CELL)))
    return len(broken) > 0 and not pc.any(pc.match_substring(broken, '\\"')).as_py()


def _are_comments(marked: Cells, others: Cells) -> np.ndarray:
    """Say which rows that start with a mark cannot be records."""
    firsts = marked.block([0])
    sure = np.asarray(pc.match_substring_regex(firsts, _SURE_COMMENT))
    if not len(others) or not len(marked):
        return sure
    width = np.bincount(others.counts).argmax()
    return sure | (marked.counts != width) | ((marked.reach() == 1) & (width > 1))


def _find_marks(path: Path, body: Cells, remarks: np.ndarray) -> str:
    """Return the marks that open comments. One that opens most rows, or a list's ids, belongs to the data."""
    marks = ""
    for mark in COMMENT_MARKS:
        doubtful = body.open_with(mark) & ~remarks
        if not doubtful.any():
            marks += mark
        elif 2 * doubtful.sum() <= len(body) and body.counts.max() > 1:
            row = int(doubtful.argmax())
            raise ValueError(
                f'{path} line {body.lines[row]}: "{shown(body.row(row)[0])}" could be a comment or an id. '
                f'Pass --comments "{mark}" or --comments none.'
            )
    return marks or "none"


def _is_marked_header(cells: Cells, layout: Layout, is_header: HeaderTest) -> bool:
    """Say whether the comment just above a table names its columns, as in "# user,item,rating"."""
    if layout.header is False or cells.counts[0] != cells.counts[1]:
        return False
    comment, first, *below = _head(cells)
    if layout.separator == " " and not comment[0].strip(COMMENT_MARKS):
        return False
    if any(map(is_word, first)) and is_header(first, below):
        return False
    names = [cell for cell in comment if cell]
    is_prose = len(names) < 2 or not (all(map(is_word, names)) or is_row_id(comment[0]) or comment[0] == "#")
    return bool(layout.header or (not is_prose and is_header(comment, [first, *below])))


def _has_row_names(cells: Cells, layout: Layout, is_header: HeaderTest) -> bool:
    """Say whether the header lacks a cell for a first column of distinct names, as R's write.table does."""
    body = cells.rows(slice(1, None))
    if layout.header is False or not len(body) or (body.counts != cells.counts[0] + 1).any():
        return False
    names, *below = _head(cells)
    # Unquoted, the extra cell may come from a decimal comma, or be a last column that has no name.
    if not cells.open_with('"').all() and (layout.separator == "," or is_row_id(names[0])):
        return False
    is_distinct = len(body.block([0]).unique()) == len(body)
    is_full = cells.counts[0] > 1 and any(row[-1] for row in below)
    return bool(is_distinct and is_full and (layout.header or is_header(["", *names[:-1]], below)))


def _head(cells: Cells) -> list[list[str]]:
    head = cells.rows(slice(2 * _MAX_PREAMBLE_ROWS))
    return [padded(head.row(index), int(head.counts.max())) for index in range(len(head))]


def _find_top(path: Path, head: Cells, layout: Layout, is_header: HeaderTest) -> tuple[int, bool]:
    """Return the index of the table's first row, and whether that row is a header."""
    gaps = [mark for mark in layout.missing if not is_number(mark)]
    rows = [["" if cell in gaps else cell for cell in row] for row in _head(head)]
    sizes = [sum(map(bool, row)) for row in rows]
    usual_size = float(np.median(sizes[len(sizes) // 2 :]))

    def is_title(index: int) -> bool:
        first = next(filter(None, rows[index]), "")
        return sizes[index] == 1 and is_word(first) and usual_size > 1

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
