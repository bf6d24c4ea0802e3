"""Tables out, through Arrow's CSV writer. Text stays text in a spreadsheet, and ids read back the same."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from npm_toolkit.reading.spelling import escaped_json, one_line, to_cell
from npm_toolkit.storage.atomic import atomic_path

if TYPE_CHECKING:
    import pandas as pd


def labelled(values: Any, id_name: str, row_ids: Any = None, column_ids: Any = None) -> pd.DataFrame:
    """Return a matrix as a table with a first column of ids. Ids that are not given count from 1."""
    import pandas as pd

    n_rows, n_columns = values.shape
    frame = pd.DataFrame(values, columns=range(1, n_columns + 1) if column_ids is None else column_ids)
    frame.insert(0, id_name, range(1, n_rows + 1) if row_ids is None else row_ids, allow_duplicates=True)
    return frame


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


def _is_labelled_matrix(table: pd.DataFrame) -> bool:
    """Say whether the first column holds text or counts from 1, and all the others hold floats."""
    labels = table.iloc[:, 0]
    is_plain = all(isinstance(label, str) or label == at for at, label in enumerate(labels, 1))
    return is_plain and all(kind == "float64" for kind in set(table.dtypes.iloc[1:]))


def _write_chunks(chunks: Iterable[pd.DataFrame], stream: TextIO, separator: str, header: bool) -> None:
    import pyarrow as pa
    import pyarrow.csv

    # A pipe or a file gets the ids exactly, so that they read back.
    shown = one_line if stream.isatty() else str

    def cells(column: pd.Series) -> pa.Array:
        if column.dtype.kind in "iuf":
            return pa.array(column, from_pandas=True)
        codes, distinct = column.factorize()
        texts = pa.array([to_cell(shown(value)) for value in distinct], pa.string())
        return texts.take(pa.array(codes, mask=codes < 0))

    def write(columns: list[pa.Array], quoting: str = "none") -> None:
        sink = pa.BufferOutputStream()
        options = pyarrow.csv.WriteOptions(include_header=False, delimiter=separator, quoting_style=quoting)
        try:
            pyarrow.csv.write_csv(pa.table(columns, ["" for _ in columns]), sink, options)
        except pa.ArrowInvalid:
            if quoting != "none":
                raise
            # Arrow quotes all text or none, so one cell that needs quotes gives them to all.
            write(columns, "needed")
        else:
            stream.write(str(sink.getvalue(), "utf-8"))

    def quoted(value: Any) -> str:
        text = to_cell(shown(value))
        return '"' + text.replace('"', '""') + '"' if set(text) & {separator, *'"\r\n'} or not text else text

    for number, chunk in enumerate(chunks):
        if header and not number:
            stream.write(separator.join(map(quoted, chunk.columns)) + "\n")
        if len(chunk) < chunk.shape[1] and _is_labelled_matrix(chunk):
            # A call for each column of a wide matrix would take longer than its fit.
            for label, row in zip(chunk.iloc[:, 0], chunk.iloc[:, 1:].to_numpy(), strict=True):
                texts = pa.array(row, from_pandas=True).cast(pa.string()).fill_null("")
                stream.write(separator.join([quoted(label), *texts.to_numpy(zero_copy_only=False)]) + "\n")
        else:
            write([cells(column) for _, column in chunk.items()])
