"""The rows that ``cluster`` reads, and the tables and the picture that it writes."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import npm_toolkit as nt
from npm_toolkit import reading
from npm_toolkit.cli.data_files import missing_rule, read_people
from npm_toolkit.cli.flag_rules import refuse
from npm_toolkit.cli.write import labelled
from npm_toolkit.data.names import is_id_name
from npm_toolkit.data.schema import Schema
from npm_toolkit.tables.bounds import checked_levels


def read_rows(
    path: Path,
    layout: reading.Layout,
    schema_file: Path | None,
    missing: list[str] | None,
    person: str | None,
    key: str | None,
    profile: Path | None = None,
) -> tuple[reading.Matrix, dict[str, Any]]:
    """Return rows to protect, with the columns of `profile` last, and the arguments that describe them."""
    if reading.is_array(path):
        reason = f"is for named columns, and {path} is an array. Save it as Parquet"
        refuse(reason, schema=schema_file, profile=profile)
    further = reading.read_schema(profile) if profile else reading.Schema({}, {})
    if further.log or further.standardize or further.person:
        raise ValueError(
            f"For --profile, {profile} needs columns under [bounds] or [categories], and no more."
        )
    rule, layout = missing_rule(missing, layout)
    arguments: dict[str, Any] = {}
    if schema_file:
        matrix, arguments = read_people(path, layout, schema_file, rule, person)
        arguments["standardize"] = arguments["standardize"] is not False
        encoding = Schema(tuple(arguments["bounds"] or ()), checked_levels(arguments["categories"]))
        matrix = replace(matrix, column_ids=list(map(str, encoding.encoded_names)))
    else:
        others = replace(layout, skip_columns=(*layout.skip_columns, *further.names))
        matrix = reading.read_matrix(path, others, key=key, person=person, by_row=True)
    if not profile:
        return matrix, arguments
    own = reading.loaded(matrix.values, matrix.texts or ())
    if not schema_file:
        own.columns = matrix.column_ids
        if any(map(is_id_name, own)):
            raise ValueError("With --profile, a column that is named as an id cannot be data. Rename it.")
    if both := [name for name in further.names if name in own]:
        raise ValueError(f'"{both[0]}" is in both {schema_file} and {profile}. Keep it in one.')
    more = reading.loaded(
        reading.read_declared(path, layout, replace(further, missing="mean")), further.texts
    )
    arguments |= {"means_of": further.bounds, "shares_of": further.categories}
    return replace(matrix, values=pd.concat([own, more], axis=1)), arguments


def table_names(by_row: bool, as_subspaces: bool, of_graph: bool, profiled: bool) -> list[str]:
    """Return the files that `released_tables` will give, so that they are checked before the charge."""
    if not by_row:
        return ["labels.csv"] if of_graph else ["labels.csv", "release.csv"]
    if as_subspaces:
        return ["subspaces.csv"]
    return ["landmarks.csv", "centres.csv", "centre_noise.csv", *(["profiles.csv"] if profiled else [])]


def label_table(labels: Any, matrix: reading.Matrix) -> pd.DataFrame:
    return labelled(labels[:, None], "id", matrix.row_ids, ["cluster"])


def picture(result: Any, matrix: reading.Matrix) -> Any:
    if getattr(result, "by_distance", False):
        return nt.plots.centres(result.centres, result.centre_noise, matrix.column_ids)
    if hasattr(result, "landmarks"):
        return nt.plots.landmark_graph(result.affinity, result.landmark_labels)
    if hasattr(result, "release"):
        return nt.plots.affinity(result.affinity, result.labels)
    return nt.plots.trace(result.trace)


def released_tables(result: Any, matrix: reading.Matrix) -> dict[str, pd.DataFrame]:
    if hasattr(result, "landmarks"):
        centres = labelled(result.centres, "cluster", range(len(result.centres)), matrix.column_ids)
        centres.insert(1, "size", result.sizes.round(), allow_duplicates=True)
        noise = labelled(result.centre_noise, "cluster", range(len(centres)), matrix.column_ids)
        noise.insert(1, "size", result.size_noise, allow_duplicates=True)
        landmarks = labelled(result.landmarks, "cluster", result.landmark_labels, matrix.column_ids)
        tables = {"landmarks.csv": landmarks, "centres.csv": centres, "centre_noise.csv": noise}
        if result.profiles is not None:
            cells = pd.MultiIndex.from_product([range(len(centres)), result.profile_columns])
            profiles = cells.to_frame(index=False, name=["cluster", "column"])
            tables["profiles.csv"] = profiles.assign(
                mean=result.profiles.ravel(), noise=result.profile_noise.ravel()
            )
        return tables
    if hasattr(result, "subspaces"):
        owners = np.repeat(range(len(result.subspaces)), [len(basis) for basis in result.subspaces])
        return {"subspaces.csv": labelled(np.vstack(result.subspaces), "cluster", owners, matrix.column_ids)}
    tables = {"labels.csv": label_table(result.labels, matrix)}
    if hasattr(result, "release"):
        tables["release.csv"] = labelled(result.release, "id", matrix.row_ids)
    return tables


def with_column_names(result: Any, matrix: reading.Matrix) -> Any:
    """Return a clustering that knows its file's column names, so that a later table is read by name."""
    names = () if matrix.column_ids is None else tuple(map(str, matrix.column_ids))
    if not names or len(set(names)) < len(names):
        return result
    if hasattr(result, "set_params"):
        result.feature_names_in_ = np.array(names, dtype=object)
    elif hasattr(result, "schema") and not (result.schema and result.schema.unlisted_is_missing):
        return replace(result, schema=Schema(names))
    return result
