"""The columns of a table that a schema declares, each read as the schema says."""

import logging
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from npm_toolkit.data.matrix.parquet_files import open_parquet, with_columns
from npm_toolkit.io.cells import is_number, is_parquet, is_word
from npm_toolkit.io.layout import Layout
from npm_toolkit.io.people import names_people, report_repeats
from npm_toolkit.io.schema import Level, Schema
from npm_toolkit.io.shown import shown
from npm_toolkit.io.table import Table, read_table
from npm_toolkit.io.values import HOLES, read_ids, read_numbers, to_id

log = logging.getLogger(__name__)


def column_names(path: Path, layout: Layout) -> list[str]:
    if is_parquet(path):
        return list(open_parquet(path).schema.names)
    # A first row with a number in it may be a person's, and must not be printed without asking.
    table = read_table(
        path,
        layout,
        lambda row, _: None if any(map(is_number, row)) else any(map(is_word, row)),
    )
    return [table.name(column) for column in table.columns_in_use()]


def read_declared(path: Path, layout: Layout, schema: Schema) -> Any:
    """Return a data frame with NaN for holes, or a Parquet data set to stream."""
    if is_parquet(path):
        return _open_parquet(path, layout, schema)
    declared = set(map(to_id, schema.names))
    table = read_table(path, layout, lambda row, _: any(to_id(cell) in declared for cell in row))
    if table.names is None and layout.header is None:
        raise ValueError(
            f'{path} has no header with a declared name such as "{schema.names[0]}" ({table.rows.form}). '
            "Check the spelling, or pass --skip-lines or --separator."
        )
    names = [to_id(table.name(column)) for column in range(table.width)]
    at = {name: _find(path, names, to_id(name)) for name in schema.names}
    levels = [str(level) for name in schema.categories if at[name] == 0 for level in schema.categories[name]]
    if table.rows.row(-1)[0] not in levels:
        table.refuse_summary(0)
    columns: dict[str, Any] = {}
    if schema.bounds:
        numbers = _read_bounded(table, [at[name] for name in schema.bounds], schema)
        columns |= zip(schema.bounds, numbers.T, strict=True)
    columns |= {name: _read_levels(table, at[name], levels) for name, levels in schema.categories.items()}
    if schema.person:
        columns[schema.person] = np.asarray(read_ids(table, at[schema.person], "person"))
    table.report([f"{len(table.rows):,} rows of {len(columns):,} declared columns"])
    if not schema.person:
        for column, name in enumerate(names):
            if names_people(name) and column not in at.values():
                report_repeats(name, table.rows.block([column]))
    return pd.DataFrame(columns)


def _find(path: Path, names: list[str], name: str) -> int:
    if names.count(name) > 1:
        raise ValueError(f'{path} has several columns named "{name}". Rename all but one.')
    if name not in names:
        raise ValueError(f'{path} has no column "{name}". Its columns are {", ".join(map(shown, names))}.')
    return names.index(name)


def _read_bounded(table: Table, columns: list[int], schema: Schema) -> np.ndarray:
    advice = "Fix it, pass --missing {} if it marks a hole, or declare the column under [categories]."
    numbers = read_numbers(table, columns, HOLES, advice)
    if not schema.missing and len(holes := np.argwhere(np.isnan(numbers))):
        row, column = holes[0]
        raise ValueError(
            f"{table.where(row)}, column {table.label(columns[column])} is a hole. "
            "Pass --missing mean to count holes as their column's mean."
        )
    lows, highs = np.transpose(list(schema.bounds.values()))
    for column, count in zip(columns, ((numbers < lows) | (numbers > highs)).sum(axis=0), strict=True):
        if count:
            table.notes.append(f"{count:,} values of {table.label(column)} lie outside its bounds")
    return numbers


def _read_levels(table: Table, column: int, levels: list[Level]) -> pd.Categorical:
    """Return each cell as its level, or as a hole if it is none of them."""
    encoded = table.rows.block([column]).dictionary_encode()
    texts, cells = encoded.dictionary.to_pylist(), np.asarray(encoded.indices)
    exact = {to_id(str(level)): code for code, level in enumerate(levels)}
    loose = {_plain(text): code for text, code in exact.items()}
    codes = np.array([exact.get(to_id(text), loose.get(_plain(text), -1)) for text in texts])
    codes[np.isin(texts, table.layout.missing)] = -1
    strays = (codes < 0) & ~np.isin(texts, [*HOLES, *table.layout.missing])
    if strays.any():
        table.notes.append(
            f"{strays[cells].sum():,} values of {table.label(column)} are none of its levels, "
            f'such as "{shown(texts[strays.argmax()])}"'
        )
    return pd.Categorical.from_codes(codes[cells], levels)


def _plain(text: str) -> str:
    """Undo what programs do on saving: 3 becomes 3.0 in a column with holes, and true becomes TRUE."""
    if re.fullmatch(r"-?\d+[.,]\d+", text):
        return text.replace(",", ".").rstrip("0").rstrip(".")
    return text.lower() if text.lower() in ("true", "false") else text


def _open_parquet(path: Path, layout: Layout, schema: Schema) -> Any:
    whole = open_parquet(path)
    kept = pa.schema(whole.schema.field(_find(path, whole.schema.names, name)) for name in schema.names)
    log.info("Read %s: Parquet, %s declared columns.", path, len(kept))
    if not schema.person:
        for name in filter(names_people, whole.schema.names):
            if name not in schema.names:
                report_repeats(name, whole.to_table([name]).column(0))
    dataset = with_columns(whole, kept.names)
    if not layout.missing:
        return dataset
    marks: list[str | float] = list(layout.missing)
    for mark in layout.missing:
        with suppress(ValueError):
            marks.append(float(mark))
    frame = dataset.to_table().to_pandas()
    for name in [*schema.bounds, *schema.categories]:
        frame[name] = frame[name].mask(frame[name].isin(marks))
    return frame
