"""Any table file as a `Table`. The file's name says which library reads it."""

import json
import lzma
import re
import struct
import zipfile
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import fastexcel
import numpy as np
import pandas as pd
import pyarrow as pa

from npm_toolkit.data.matrix.parquet_files import is_parquet, open_parquet
from npm_toolkit.reading.delimited import parse_text
from npm_toolkit.reading.layout import Layout
from npm_toolkit.reading.outline import Header
from npm_toolkit.reading.spelling import as_declared, from_cell, shown
from npm_toolkit.reading.table import Table, is_empty, log
from npm_toolkit.reading.text import (
    MEMORY_PER_CELL,
    content_suffix,
    read_text,
    require_memory,
)
from npm_toolkit.storage.packed import check_unpacked_size

ARRAY_SUFFIXES = (".npy", ".npz", ".mtx", ".mtx.gz")
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_STATISTICS_SUFFIXES = (".dta", ".sav", ".zsav")
_PACKED_SUFFIXES = (".tar", ".tgz", ".7z", ".rar", ".zst", ".gz", ".bz2", ".xz", ".zip", ".parquet")
_UNREAD_SUFFIXES = re.compile(
    r"\.(mat|h5|hdf5?|h5ad|nc|pth?|pkl|pickle|rds|rda|rdata|sas7bdat|xpt|feather|arrow|orc|avro|db|sqlite3?"
    r"|duckdb|arff|libsvm|xlsb|numbers|gml|graphml|gexf|xml|html?|pdf|docx?|png|jpe?g|tiff?)"
)
_DAMAGE = (
    pa.ArrowException,
    fastexcel.FastExcelError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    struct.error,
    EOFError,
    OSError,
)
# A full sheet of 1,048,576 rows may have 47 columns.
_MAX_SHEET_CELLS = 50_000_000
_SHEET_RANGE = re.compile(rb'dimension ref="\w+:(([A-Z]+)(\d+))"')


def is_array(path: Path) -> bool:
    return path.name.lower().endswith(ARRAY_SUFFIXES)


def read_table(
    path: Path,
    layout: Layout,
    header: Header,
    *,
    tidy: Callable[[bytes], bytes] = bytes,
    keep_blank_rows: bool = False,
) -> Table:
    """Read a file as a table. `tidy` rewrites each line of a text file on its own, before it is parsed."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    if is_array(path):
        raise ValueError(f"{path} holds arrays, and a table is needed here. Save it as CSV or Parquet.")
    try:
        table = _read(path, layout, header, tidy)
    except (PermissionError, MemoryError):
        raise
    except _DAMAGE as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"{path} is damaged, or is not what its name says: {cause}") from None
    if layout.header_rows and table.separator:
        table = table.only(np.arange(len(table)) >= layout.header_rows - 1)
    table = table if keep_blank_rows else table.without_blank_rows()
    # A private run accepts an empty table, because a refusal would reveal that nobody is in it.
    if not layout.private and not len(table):
        raise ValueError(f"{path} has a header and no data.")
    return replace(table, names=table.names and [from_cell(name) for name in table.names])


def _read(path: Path, layout: Layout, header: Header, tidy: Callable[[bytes], bytes]) -> Table:
    if is_parquet(path):
        data = open_parquet(path)
        orders = {tuple(file.physical_schema.names) for file in data.get_fragments()}
        loose = "its files differ in their columns or their order" if len(orders) > 1 else None
        return replace(_typed(path, layout, data, "Parquet"), loose=loose)
    if path.suffix.lower() in _WORKBOOK_SUFFIXES:
        return _read_workbook(path, layout, header)
    if path.suffix.lower() in _STATISTICS_SUFFIXES:
        frame = _read_stata(path) if path.suffix.lower() == ".dta" else _read_spss(path, layout.encoding)
        return _typed(path, layout, pa.Table.from_pandas(frame, preserve_index=False), "codes, not labels")
    suffix = content_suffix(path)
    if suffix in (*_PACKED_SUFFIXES, *ARRAY_SUFFIXES, *_WORKBOOK_SUFFIXES, *_STATISTICS_SUFFIXES):
        raise ValueError(f"{path} is a packed {suffix} file. Unpack it, and pass the file with the table.")
    if _UNREAD_SUFFIXES.fullmatch(suffix):
        raise ValueError(f"Cannot read {path}, a {suffix} file. Save it as CSV or Parquet, or as .npy.")
    if suffix in _JSON_SUFFIXES:
        return _read_json(path, layout, header.names)
    return parse_text(path, tidy(read_text(path, layout.encoding)), layout, header)


def _typed(path: Path, layout: Layout, source: Any, note: str) -> Table:
    return Table(path, layout, source.schema.names, source, lambda row: f"row {row + 1}", [note])


def _read_stata(path: Path) -> pd.DataFrame:
    """Read dates as dates, but a year as the number that Stata stores and shows."""
    try:
        with pd.read_stata(path, convert_categoricals=False, iterator=True) as reader:
            frame = reader.read()
            formats = reader._fmtlist  # noqa: SLF001
    except ValueError as error:
        raise OSError(error) from None
    if years := [name for name, form in zip(frame, formats, strict=True) if form.startswith("%ty")]:
        frame[years] = pd.read_stata(path, columns=years, convert_dates=False, convert_categoricals=False)
    return frame


def _read_spss(path: Path, encoding: str | None) -> pd.DataFrame:
    try:
        import pyreadstat
    except ImportError:
        raise ValueError(f"{path} is an SPSS file. Install pyreadstat, or save it as CSV.") from None
    try:
        return pyreadstat.read_sav(str(path), encoding=encoding)[0]
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError) as error:
        raise ValueError(
            f"{path} is damaged, or its text is not {encoding or 'in the encoding that it declares'} "
            f"({error}). Save it again, or name its encoding, such as --encoding cp1252."
        ) from None


def _read_json(path: Path, layout: Layout, declared: Sequence[str]) -> Table:
    """Read one object a line. A key that a line lacks is an empty cell, and so is a list or an object.

    Each declared name is a column, whether or not any line has it.
    """
    lines = read_text(path, layout.encoding).split(b"\n")
    numbers = [number for number, line in enumerate(lines, 1) if line.strip()]
    # Numbers keep the digits that the file has, so no long id is rounded.
    decoder = json.JSONDecoder(
        parse_int=str,
        parse_float=lambda digits: digits.removesuffix(".0").replace(".", layout.decimal or "."),
        parse_constant=str,
    )
    declared = list(map(from_cell, declared))
    columns: dict[str, list[bytes | None]] = {}
    names: dict[tuple[str, ...], list[str]] = {}
    for row, number in enumerate(numbers):
        try:
            record = decoder.decode(lines[number - 1].decode())
            keys = tuple(record.keys())
        except (ValueError, RecursionError, AttributeError):
            raise ValueError(
                f"{path} line {number} is not one whole JSON object. Save the table as JSON lines, "
                'as pandas does with to_json(orient="records", lines=True), or as CSV.'
            ) from None
        if keys not in names:
            names[keys] = as_declared(keys, declared)
        for key, value in zip(names[keys], record.values(), strict=True):
            if key not in columns:
                require_memory(path, MEMORY_PER_CELL * len(numbers) * (len(columns) + 1))
                columns[key] = [None for _ in numbers]
            if isinstance(value, str | bool):
                # A review cut short may end in half an emoji, which is valid JSON and not valid UTF-8.
                columns[key][row] = str(value).encode(errors="backslashreplace")
    for name in declared:
        if name not in columns:
            log.warning("%s", f'No line of {path} has the key "{shown(name)}". Check the spelling.')
            columns[name] = [None for _ in numbers]
    source = pa.table({key: pa.chunked_array([cells], pa.string()) for key, cells in columns.items()})
    loose = "its lines have different keys" if len(names) > 1 else None
    return Table(
        path, layout, list(columns), source, lambda row: f"line {numbers[row]}", ["JSON lines"], loose=loose
    )


def _read_workbook(path: Path, layout: Layout, header: Header) -> Table:
    """Read a sheet as the CSV that it would be saved as, but with numbers at full precision."""
    if zipfile.is_zipfile(path):
        _check_workbook_size(path)
    book = fastexcel.read_excel(path)
    load = partial(book.load_sheet, header_row=None, skip_rows=0, dtypes="string")
    # A sheet with one column holds notes, so it does not count among the candidates.
    names = [layout.sheet] if layout.sheet else book.sheet_names
    names = [name for name in names if len(names) == 1 or load(name).width > 1]
    if len(names) != 1 or names[0] not in book.sheet_names:
        listed = ", ".join(map(shown, book.sheet_names))
        raise ValueError(f"{path} has the sheets {listed}. Choose one with --sheet.")
    texts, errors = load(names[0]).to_arrow_with_errors()
    cells = texts.to_pandas().fillna("").to_numpy(dtype=object, copy=True)
    # As text, fastexcel rounds a number to nine decimals. As booleans, it gives no value for a text cell.
    numbers = load(names[0], dtypes="float").to_arrow().to_pandas().to_numpy(dtype=float)
    is_typed = load(names[0], dtypes="boolean").to_arrow().to_pandas().notna().to_numpy(dtype=bool)
    fractions = is_typed & (np.abs(numbers) % 1 > 0)
    cells[fractions] = [str(x).replace(".", layout.decimal or ".") for x in numbers[fractions].tolist()]
    for error in errors.errors if errors else ():
        cells[error.offset_position] = "#ERROR"
    text = pd.DataFrame(cells).to_csv(header=False, index=False, lineterminator="\r\n").encode()
    text = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    table = parse_text(path, text, replace(layout, separator="comma", quotes="double"), header)
    table.notes[0] = f"sheet {shown(names[0])}"
    # fastexcel drops empty leading columns, so a single record must not be all that fills the first one.
    empty = is_empty(table.without_blank_rows().cells([0])[0])
    is_settled = table.names and (table.names[0] or empty.all() or (len(empty) > 1 and not empty.any()))
    if layout.private and not is_settled:
        raise ValueError(f"{path}: its cells decide which columns there are. Name each in a header.")
    return table


def _check_workbook_size(path: Path) -> None:
    """Refuse a sheet that declares a vast range, all of which the library would allot."""
    with zipfile.ZipFile(path) as archive:
        check_unpacked_size(path, archive)
        for name in archive.namelist():
            with archive.open(name) as part:
                declared = _SHEET_RANGE.search(part.read(4096))
            if declared:
                width = sum((letter - ord("@")) * 26**at for at, letter in enumerate(declared[2][::-1]))
                if width * int(declared[3]) > _MAX_SHEET_CELLS:
                    raise ValueError(
                        f"{path}: cell {declared[1].decode()} stretches a sheet past the most, "
                        f"{_MAX_SHEET_CELLS:,} cells. Delete any stray cell, or save the table as CSV."
                    )
