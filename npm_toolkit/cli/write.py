"""Tables out, through Arrow's CSV writer. Text stays text in a spreadsheet, and ids read back the same."""

import sys
from collections.abc import Iterable
from json import dumps
from pathlib import Path
from typing import TextIO

import pandas as pd
import pyarrow as pa
import pyarrow.csv

from npm_toolkit.reading.spelling import escaped_json, one_line, to_cell
from npm_toolkit.storage.atomic import atomic_path, check_writable

_OTHER_FORMATS = (".xlsx", ".xls", ".ods", ".parquet", ".npy", ".npz", ".gz", ".zip", ".json")


def check_table_path(path: Path) -> None:
    check_writable(path)
    if path.suffix.lower() in _OTHER_FORMATS:
        raise ValueError(f"Cannot write {path}: tables are written as text. Name it .csv or .tsv.")


def print_table(table: pd.DataFrame, *, json: bool = False) -> None:
    """Write a table to standard output, as CSV or as a JSON list of rows."""
    if json:
        print(escaped_json(dumps(table.to_dict("records"), ensure_ascii=False)))
    else:
        _write_chunks([table], sys.stdout, ",", header=True)


def write_table(chunks: Iterable[pd.DataFrame], path: Path, *, header: bool = True) -> None:
    """Write frames with the same columns as one table."""
    with atomic_path(path) as scratch, scratch.open("w", encoding="utf-8", newline="") as stream:
        _write_chunks(chunks, stream, "\t" if path.suffix.lower() == ".tsv" else ",", header)


def write_parquet(table: pd.DataFrame, path: Path) -> None:
    with atomic_path(path) as scratch:
        table.to_parquet(scratch, index=False)


def _write_chunks(chunks: Iterable[pd.DataFrame], stream: TextIO, separator: str, header: bool) -> None:
    # A pipe or a file gets the ids exactly, so that they read back.
    shown = one_line if stream.isatty() else str

    def cells(column: pd.Series) -> pa.Array:
        if column.dtype.kind in "iuf":
            return pa.array(column, from_pandas=True)
        codes, distinct = column.factorize()
        texts = pa.array([to_cell(shown(value)) for value in distinct], pa.string())
        return texts.take(pa.array(codes, mask=codes < 0))

    for chunk in chunks:
        if header:
            stream.write(_lines([pa.array([to_cell(shown(name))]) for name in chunk.columns], separator))
            header = False
        stream.write(_lines([cells(column) for _, column in chunk.items()], separator))


def _lines(columns: list[pa.Array], separator: str) -> str:
    """Return rows as text. Arrow quotes all text or none, so one cell that needs quotes gives them to all."""
    table = pa.table(columns, [str(position) for position in range(len(columns))])

    def written(quoting: str) -> str:
        sink = pa.BufferOutputStream()
        options = pyarrow.csv.WriteOptions(include_header=False, delimiter=separator, quoting_style=quoting)
        pyarrow.csv.write_csv(table, sink, options)
        return str(sink.getvalue(), "utf-8")

    try:
        return written("none")
    except pa.ArrowInvalid:
        return written("needed")
