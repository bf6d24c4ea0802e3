"""Apply a saved PCA or clustering to the rows of a file."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import scipy.sparse

from npm_toolkit import reading
from npm_toolkit.cli.console import announce_personal
from npm_toolkit.cli.write import labelled, print_table
from npm_toolkit.data.schema import Schema


def print_rows_through(
    result: Any, path: Path, layout: reading.Layout, key: str | None, device: str | None, json: bool
) -> None:
    """Print each row's coordinates under a PCA, or its cluster."""
    is_estimator = hasattr(result, "set_params")
    is_pca = hasattr(result, "loadings")
    if is_estimator:
        result.set_params(device=device)
    rows = _read(result, path, layout, key)
    if is_pca:
        table = labelled(result.transform(rows.values), "id", rows.row_ids, result.loadings().columns)
    else:
        labels = result.predict(rows.values, **({} if is_estimator else {"device": device}))
        table = labelled(labels[:, None], "id", rows.row_ids, ["cluster"])
    announce_personal("the coordinates on standard output" if is_pca else "the labels on standard output")
    print_table(table, json=json)


def _read(result: Any, path: Path, layout: reading.Layout, key: str | None) -> reading.Matrix:
    schema = getattr(result, "schema_", None) or getattr(result, "schema", None) or Schema()
    names = schema.columns or list(getattr(result, "feature_names_in_", ()))
    is_table = schema.levels or schema.allows_missing or schema.unlisted_is_missing
    if schema.columns and (is_table or hasattr(result, "loadings")) and not reading.is_array(path):
        return _read_declared(schema, path, layout)
    matrix = reading.read_matrix(path, layout, key=key)
    if not names or scipy.sparse.issparse(matrix.values):
        return matrix
    if matrix.column_ids is None:
        if (width := matrix.values.shape[1]) != len(names):
            raise ValueError(f"{path} has {width:,} unnamed columns, and the model takes {len(names):,}.")
        return replace(matrix, values=pd.DataFrame(matrix.values, columns=names, copy=False))
    wanted = list(map(str, names))
    Schema(tuple(wanted)).check(list(matrix.column_ids))
    frame = reading.loaded(matrix.values).set_axis(matrix.column_ids, axis=1)
    return replace(matrix, values=frame[wanted].set_axis(names, axis=1))


def _read_declared(schema: Schema, path: Path, layout: reading.Layout) -> reading.Matrix:
    numeric = [str(name) for name in schema.numeric or ()]
    id_column = None if layout.id_column == "none" else layout.id_column
    declared = reading.Schema(
        dict.fromkeys(numeric, (-math.inf, math.inf)),
        {str(name): list(levels) for name, levels in schema.levels.items()},
        missing="mean",
        person=id_column,
    )
    table = reading.read_declared(path, replace(layout, id_column=None), declared)
    frame = reading.loaded(table, declared.texts)
    missing = frame[numeric].isna().any()
    if missing.any() and not schema.allows_missing:
        raise ValueError(
            f'{path} has missing values in "{missing.idxmax()}", and the model was fitted without '
            "--missing pairwise. Fill them in, or remove their rows."
        )
    values = frame[list(map(str, schema.columns))].set_axis(schema.columns, axis=1)
    return reading.Matrix(values, list(frame[id_column]) if id_column else None)
