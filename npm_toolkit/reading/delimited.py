"""Parse the records of a text table with Arrow, as its outline says. Every cell stays text."""

import io
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from npm_toolkit.data.limits import CHUNK
from npm_toolkit.reading.layout import Layout
from npm_toolkit.reading.outline import UNIT_SEPARATOR, Header, Outline, Row, find_outline, split
from npm_toolkit.reading.spelling import shown
from npm_toolkit.reading.table import Table
from npm_toolkit.reading.text import MEMORY_PER_BYTE, MEMORY_PER_CELL, require_memory, rewrite

# A quoted cell, and all text in which no mark or separator counts, for each value of --quotes.
_QUOTED = {"double": r'"(?:[^"]|"")*"', "backslash": r'"(?:[^"\\]|\\[\s\S]|"")*"', "none": r"[^\s\S]"}
_LITERAL = _QUOTED | {"backslash": rf"\\[\s\S]|{_QUOTED['backslash']}"}
# Measured with 20,000 columns.
_MEMORY_PER_COLUMN = 10_000
# A record must fit in a block, and each block costs time for each column.
_BLOCK_BYTES_PER_COLUMN = 2**10


def parse_text(path: Path, text: bytes, layout: Layout, header: Header) -> Table:
    outline = find_outline(path, text, layout, header)
    delimiter = outline.separator if len(outline.separator.encode()) == 1 else UNIT_SEPARATOR
    text = text.replace(outline.separator.encode(), delimiter.encode())
    start = sum(map(len, islice(io.BytesIO(text), outline.n_lines_above)))
    if outline.joins_lines:
        _check_quotes(path, text[:start], layout, 0, delimiter)
    text = _without_comments(path, text[start:], layout, outline, delimiter)
    text = _without_padding(text, layout, delimiter)
    n_lines = text.count(b"\n") + (not text.endswith(b"\n"))
    n_cells = text.count(delimiter.encode()) + n_lines
    require_memory(
        path, MEMORY_PER_BYTE * len(text) + MEMORY_PER_CELL * n_cells + _MEMORY_PER_COLUMN * outline.width
    )
    if layout.quotes != "none" and b'"' in text:
        _check_quotes(path, text, layout, outline.n_lines_above, delimiter)
    cells = _parse(path, text, layout, outline, delimiter)
    if delimiter != outline.separator and b'"' in text:
        columns = [pc.replace_substring(column, delimiter, outline.separator) for column in cells.columns]
        cells = pa.table(columns, cells.column_names)
    # The text is kept only if it is needed to find a record's line.
    kept = None if len(cells) == n_lines else text

    def place(record: int) -> str:
        if kept is None:
            return f"line {outline.n_lines_above + record + 1}"
        records = (row for row in _rows(kept, layout, outline, delimiter) if len(row.cells) == outline.width)
        return f"line {next(islice(records, record, None)).start + 1}"

    return Table(path, layout, outline.names, cells, place, outline.notes, outline.separator)


def _parse(path: Path, text: bytes, layout: Layout, outline: Outline, delimiter: str) -> pa.Table:
    schema = pa.schema((str(column), pa.string()) for column in range(outline.width))
    if not text.strip():
        return schema.empty_table()
    block_size = CHUNK + _BLOCK_BYTES_PER_COLUMN * outline.width
    reading = pyarrow.csv.ReadOptions(column_names=schema.names, use_threads=False, block_size=block_size)
    parsing = pyarrow.csv.ParseOptions(
        delimiter=delimiter,
        quote_char=False if layout.quotes == "none" else '"',
        escape_char="\\" if layout.quotes == "backslash" else False,
        newlines_in_values=True,
        invalid_row_handler=lambda row: "error" if row.text.strip(f' \t"{delimiter}') else "skip",
    )
    try:
        converting = pyarrow.csv.ConvertOptions(column_types=schema)
        return pyarrow.csv.read_csv(pa.BufferReader(text), reading, parsing, converting)
    except pa.ArrowInvalid as error:
        if "columns, got" not in str(error):
            raise ValueError(f"{path} has a line of several megabytes. Check --separator.") from None
    for row in _rows(text, layout, outline, delimiter):
        if any(row.cells) and len(row.cells) != outline.width:
            raise ValueError(
                f"{path} line {row.start + 1} has {len(row.cells)} cells where the table has {outline.width} "
                f"({'; '.join(outline.notes)}). Fix the line, or quote a cell that holds the separator. "
                "If the file is right, pass --separator, --quotes, --skip-lines or --row-names."
            )
    raise ValueError(f"{path} has lines with unequal numbers of cells. Check --separator and --quotes.")


def _rows(text: bytes, layout: Layout, outline: Outline, delimiter: str) -> Iterator[Row]:
    return split(map(bytes.decode, io.BytesIO(text)), outline.n_lines_above, delimiter, layout)


def _without_comments(path: Path, text: bytes, layout: Layout, outline: Outline, delimiter: str) -> bytes:
    """Blank each comment. A line is one by its own text, and the flag."""
    marks = layout.comment_marks
    if not any(text.startswith(mark.encode()) or f"\n{mark}".encode() in text for mark in marks):
        return text
    comment = f"[{marks}].*"
    if layout.comments is None:
        comment = rf"[{marks}](?:[{marks} ].*)?"
        if outline.width > 1:
            comment += rf"|[{marks}][^\x{ord(delimiter):02x}\n]*"
    # A line inside a quoted cell is no comment.
    literal = _LITERAL[layout.quotes or "double"]
    text = rewrite(text, f"^(?:{comment})$|({literal})", r"\1")
    if layout.comments is None and outline.width > 1:
        for row in re.finditer(f"{literal}|^([{marks}]).*".encode(), text, re.MULTILINE):
            if row[1]:
                line = outline.n_lines_above + text.count(b"\n", 0, row.start()) + 1
                raise ValueError(
                    f'{path} line {line}: "{shown(row[0].decode())}" could be a comment or a record. '
                    f'Pass --comments "{row[1].decode()}" or --comments none.'
                )
    return text


def _without_padding(text: bytes, layout: Layout, delimiter: str) -> bytes:
    """Drop the spaces that Arrow would take for cells, or for text before a quote."""
    quotes = layout.quotes or "double"
    if delimiter == " ":
        text = rewrite(text.replace(b"\t", b" "), "^ +| +$", "")
        return rewrite(text, f"({_LITERAL[quotes]})|( ) +", r"\1\2") if b"  " in text else text
    if b' "' in text or b'" ' in text:
        return rewrite(text, rf"(^|\x{ord(delimiter):02x}) *({_QUOTED[quotes]}) *", r"\1\2")
    return text


def _check_quotes(path: Path, text: bytes, layout: Layout, n_above: int, delimiter: str) -> None:
    """Stop at a quote that is left open, with which Arrow would make one cell of the records below.

    In a private run every cell must have an even number of quotes. A line end then closes a record exactly
    if an even number of quotes stand before it, whichever other records are in the file.
    """
    if layout.quotes == "backslash":
        text = rewrite(text, r"\\.", "x")
    end = rf"\x{ord(delimiter):02x}\n"
    rest = rf'(?:[^"{end}]|"[^"{end}]*")*' if layout.private else f"[^{end}]*"
    cell = rf'(?:{_QUOTED["double"]}|[^"{end}]{rest})?'
    unread = rewrite(text + b"\n", rf"\A(?:{cell}[{end}])*", "")
    if unread:
        line = n_above + text.count(b"\n", 0, len(text) + 1 - len(unread)) + 1
        raise ValueError(
            f"{path} line {line}: a quoted cell is not closed properly. Close it, or pass "
            '--quotes none if quotes are plain text, or --quotes backslash if one is written \\".'
        )
