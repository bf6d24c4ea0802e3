"""Any table file as text cells. The file's name says which reader it takes."""

import lzma
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from xml.etree.ElementTree import ParseError
from xml.parsers.expat import ExpatError

import fastexcel
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from npm_toolkit.io.cells import ARRAY_SUFFIXES, WORKBOOK_SUFFIXES, Cells, is_parquet
from npm_toolkit.io.delimited import split_lines
from npm_toolkit.io.detect import detect_dialect
from npm_toolkit.io.formats import refuse_unread
from npm_toolkit.io.layout import Layout
from npm_toolkit.io.records import JSON_SUFFIXES, json_cells, parquet_cells
from npm_toolkit.io.text import content_suffix, read_lines
from npm_toolkit.io.workbook import workbook_cells

# Rewrites the lines of a text file, one for one, before they are cut into cells.
Tidy = Callable[[pa.Array], pa.Array]
_DAMAGE = (
    pa.ArrowException,
    fastexcel.FastExcelError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    ExpatError,
    ParseError,
    EOFError,
    KeyError,
    OSError,
)


def read_cells(
    path: Path, layout: Layout, *, one_column_is_fine: bool = False, tidy: Tidy | None = None
) -> tuple[Cells, Layout]:
    """Return a file's cells, and the layout with all that cutting them settled."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    if path.name.lower().endswith(ARRAY_SUFFIXES):
        raise ValueError(f"{path} holds arrays, and a table is needed here. Save it as CSV or Parquet.")
    self_described = replace(layout, skip_lines=0, header=True, comments="none", row_names=False)
    try:
        if is_parquet(path):
            return parquet_cells(path), self_described
        if path.suffix.lower() in WORKBOOK_SUFFIXES:
            cells = workbook_cells(path, layout.sheet)
            return replace(cells, openings=_openings(cells.block([0]))), layout
        refuse_unread(path, suffix := content_suffix(path))
        if suffix in (*ARRAY_SUFFIXES, *WORKBOOK_SUFFIXES, ".parquet", ".gz", ".bz2", ".xz", ".zip"):
            raise ValueError(f"{path} is a packed {suffix} file. Unpack it first.")
        lines = read_lines(path, layout.encoding)
        if suffix in JSON_SUFFIXES:
            return json_cells(path, lines), self_described
    except (PermissionError, MemoryError):
        raise
    except _DAMAGE as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"{path} is damaged, or is not what its name says: {cause}") from None
    if tidy:
        lines, layout = tidy(lines), replace(layout, comments=layout.comments or "none")
    layout = detect_dialect(lines, layout, one_column_is_fine)
    cells = split_lines(path, lines, layout)
    return replace(cells, openings=_openings(lines)[cells.lines - 1]), layout


def _openings(lines: pa.Array) -> np.ndarray:
    firsts = pc.utf8_slice_codeunits(pc.utf8_ltrim(lines, " "), 0, 1).dictionary_encode()
    return np.array(firsts.dictionary.to_pylist(), dtype="U1")[np.asarray(firsts.indices)]
