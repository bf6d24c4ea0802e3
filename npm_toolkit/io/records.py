"""Files that name and type their columns: Parquet and JSON lines. Line 0 holds the names."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from npm_toolkit.data.matrix.parquet_files import open_parquet
from npm_toolkit.io.cells import Cells
from npm_toolkit.io.text import require_memory

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
# A cell's offset, its copy in row order, and the indices that reorder it.
_MEMORY_PER_CELL = 40
# Numbers keep the digits that the file has, so no long id is rounded.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)


def parquet_cells(path: Path) -> Cells:
    dataset = open_parquet(path)
    flat = [field.name for field in dataset.schema if not pa.types.is_nested(field.type)]
    require_memory(path, _MEMORY_PER_CELL * dataset.count_rows() * len(flat))
    table = dataset.to_table(flat)
    columns = [
        pa.concat_arrays([pa.array([field.name], pa.large_string()), *map(_spelled, column.chunks)])
        for field, column in zip(table.schema, table.columns, strict=True)
    ]
    return Cells.from_columns(columns, 0, "Parquet")


def _spelled(column: pa.Array) -> pa.Array:
    """Spell each value by its type: a whole float as an integer, and bytes that are not text in hex."""
    if isinstance(column, pa.ExtensionArray):
        return _spelled(column.storage)
    if pa.types.is_dictionary(column.type):
        return _spelled(column.dictionary).take(column.indices)
    if pa.types.is_floating(column.type):
        values = column.to_numpy(zero_copy_only=False).astype(np.float64, copy=False)
        whole = (values == np.round(values)) & (np.abs(values) < 2.0**63)
        integers = pa.array(np.where(whole, values, 0).astype(np.int64))
        return pc.if_else(whole, integers.cast(pa.large_string()), column.cast(pa.large_string()))
    try:
        return column.cast(pa.large_string())
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        texts = [
            v.hex() if isinstance(v, bytes) else None if v is None else str(v) for v in column.to_pylist()
        ]
        return pa.array(texts, pa.large_string())


def json_cells(path: Path, lines: pa.Array) -> Cells:
    """Read one object a line. A key that a line lacks is an empty cell, and so is a list or an object."""
    columns: dict[str, list[str | None]] = {}
    numbers = [0]
    for number, line in enumerate(lines, 1):
        if not (text := line.as_py().strip()):
            continue
        for key, value in _record(path, number, text).items():
            if isinstance(value, str | bool):
                column = columns.setdefault(key, [key])
                if len(column) == 1:
                    require_memory(path, _MEMORY_PER_CELL * len(lines) * len(columns))
                column += [None] * (len(numbers) - len(column))
                column.append(value if isinstance(value, str) else str(value).lower())
        numbers.append(number)
    arrays = [_json_column(column + [None] * (len(numbers) - len(column))) for column in columns.values()]
    cells = Cells.from_columns(arrays, 0, "JSON lines")
    return replace(cells, lines=np.array(numbers[: len(cells)]))


def _json_column(texts: list[str | None]) -> pa.Array:
    # A review cut short may end in half an emoji, which is valid JSON and not valid UTF-8.
    return pa.array([text and text.encode(errors="backslashreplace") for text in texts], pa.large_string())


def _record(path: Path, number: int, text: str) -> dict[str, object]:
    try:
        record = _DECODER.decode(text)
    except (json.JSONDecodeError, RecursionError):
        record = None
    if not isinstance(record, dict):
        raise ValueError(
            f"{path} line {number} is not one whole JSON object. Save the table as JSON lines, "
            'as pandas does with to_json(orient="records", lines=True), or as CSV.'
        )
    return record
