"""``cluster``."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from npm_toolkit.cli import options
from npm_toolkit.cli.console import announce_personal, on_terminal, say
from npm_toolkit.cli.data_files import input_files, read_matrix_or_graph, with_table_flags
from npm_toolkit.cli.outputs import MODEL, check_outputs, labelled, prepare, stated
from npm_toolkit.cli.scheduler import on_cluster
from npm_toolkit.reading.layout import Layout

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from npm_toolkit.privacy.units import Entry, Row
    from npm_toolkit.reading.declared import Schema
    from npm_toolkit.reading.matrices import Matrix

_PROFILES = "profiles.csv"
SchemaFile = Annotated[
    Path | None,
    options.flag("Privacy", "The columns of a table of people, as for pca.", "--schema", metavar="FILE"),
]


@options.with_layout(without=("wide", "missing"))
def cluster(
    context: typer.Context,
    matrix_file: options.MatrixFile,
    layout: Layout,
    clusters: Annotated[
        str | None, typer.Option("--clusters", "-k", help="A number or auto. Optional, unless private.")
    ] = None,
    components: Annotated[
        int | None, typer.Option(help="Compress to this many columns first.", min=1)
    ] = None,
    projection: Annotated[
        str | None, typer.Option(help="gaussian, sign, sample, fjlt or sketch. If private: subspace or sign.")
    ] = None,
    affine: Annotated[
        bool, typer.Option("--affine", help="Subspaces need not pass through the origin.")
    ] = False,
    penalty: Annotated[float | None, typer.Option(help="Run plain Lasso-SSC at this penalty.")] = None,
    model_file: Annotated[
        Path | None, typer.Option("--model", help="Save a non-private clustering here.", metavar="FILE")
    ] = None,
    plot: options.Plot = None,
    json: options.Json = False,
    epsilon: options.Epsilon = None,
    delta: options.Delta = None,
    schema_file: SchemaFile = None,
    missing: options.Missing = None,
    max_norm: options.MaxNorm = None,
    person_column: options.PersonColumn = None,
    max_change: options.MaxChange = None,
    nodes: options.Nodes = None,
    subspace_dim: Annotated[
        int | None, options.flag("Privacy", "With --max-norm: release subspaces of this dimension.", min=1)
    ] = None,
    profile: Annotated[
        Path | None,
        options.flag(
            "Privacy", "A schema of further columns: release their means by cluster.", metavar="FILE"
        ),
    ] = None,
    out: Annotated[
        Path | None, options.flag("Privacy", "A folder for what may be published.", metavar="DIR")
    ] = None,
    allow_unusable: options.AllowUnusable = False,
    ledger: options.LedgerFile = None,
    note: options.Note = None,
    seed: options.Seed = None,
    device: options.Device = None,
    scheduler: options.Scheduler = None,
    key: options.Key = None,
) -> None:
    """Group people, rows by subspace or a graph's nodes by community, and print their labels as CSV."""
    options.check_privacy_flags(
        epsilon,
        delta,
        scheduler=scheduler,
        person_column=person_column,
        nodes=nodes,
        schema=schema_file,
        max_norm=max_norm,
        max_change=max_change,
        subspace_dim=subspace_dim,
        profile=profile,
        allow_unusable=allow_unusable,
        out=out,
        ledger=ledger,
    )
    count = None if clusters is None else cluster_count(clusters)
    known_count = None if count == "auto" else count
    by_row = max_norm is not None or schema_file is not None
    if schema_file:
        others = {"max_norm": max_norm, "max_change": max_change, "nodes": nodes, "projection": projection}
        options.refuse("does not go with --schema", subspace_dim=subspace_dim, **others)
    else:
        options.refuse("needs --schema", missing=missing or None)
    if nodes:
        for_points = {"components": components, "projection": projection, "subspace_dim": subspace_dim}
        options.refuse("does not go with --nodes", max_norm=max_norm, max_change=max_change, **for_points)
    else:
        options.refuse("is for an edge list, which needs --nodes", columns=layout.columns or None)
    if epsilon is not None:
        options.refuse("has no private form", affine=affine, penalty=penalty)
        options.refuse(f"is for a non-private run. A private one saves {MODEL} in --out", model=model_file)
        if clusters is None or out is None:
            raise ValueError("--epsilon needs --clusters, and --out for the released values and the receipt.")
        if not by_row:
            options.refuse("needs --max-norm", subspace_dim=subspace_dim)
            options.refuse("needs --max-norm or --schema", person_column=person_column, profile=profile)
        if profile:
            options.refuse("does not go with --profile", subspace_dim=subspace_dim)
        unit = None if nodes else clustered_unit(schema_file, max_norm, max_change)
    elif components is None:
        options.refuse("needs --components, the number of columns to keep", projection=projection)
    account = options.open_ledger(context, ledger, note, [epsilon], delta, seed)
    inputs = [*input_files(matrix_file, nodes), ledger, profile, schema_file]
    if out is None:
        check_outputs(inputs, files=[model_file], plot=plot)
    else:
        names = _table_names(by_row, subspace_dim is not None, nodes is not None)
        if profile:
            names.append(_PROFILES)
        destination = prepare(context, out, [*names, MODEL], inputs, plot)

    import npm_toolkit as nt
    from npm_toolkit.cli.write import print_table

    declared: dict[str, Any] = {}
    texts: set[Any] | None = None
    if schema_file:
        matrix, declared = read_people(matrix_file, layout, schema_file, missing, person_column, key, profile)
        texts = {*declared["categories"], *declared.get("shares_of", ()), matrix.groups}
    elif profile:
        matrix, declared = _with_further_columns(matrix_file, layout, profile, person_column)
    else:
        matrix = read_matrix_or_graph(
            matrix_file, layout, nodes, known_count or 1, key, person_column, by_row
        )
    settings: dict[str, Any] = {"n_components": components, "device": device, "progress": on_terminal()}
    if out is None:
        settings |= {"projection": projection, "affine": affine, "penalty": penalty, "random_state": seed}
        model = nt.SubspaceClustering(known_count, **settings).fit(matrix.values)
        labels = model.labels_
        if model_file:
            with_column_names(model, matrix).save(model_file)
        if plot:
            nt.plots.save(nt.plots.affinity(model.affinity_matrix_, labels), plot)
        say(f"Found {model.n_clusters_} clusters. This is not private.")
    else:
        settings |= {"projection": projection or "auto", "subspace_dim": subspace_dim, "seed": seed}
        settings |= {
            "n_clusters": count,
            "unit": nt.Edge() if nodes else unit,
            "epsilon": epsilon,
            "delta": delta,
        }
        settings |= {"allow_unusable": allow_unusable}
        with on_cluster(matrix.values, scheduler, matrix.groups, texts=texts) as (data, groups):
            result = nt.private_cluster(data, groups=groups, ledger=account, **settings, **declared)
            with destination.keeping(result, result.receipt):
                facts = {"method": result.method} if nodes else {}
                contents = {**_released_tables(result, matrix), MODEL: with_column_names(result, matrix)}
                picture = _picture(result, matrix) if plot else None
            destination.write(contents, stated(result.receipt, **facts), picture)
            labels = result.predict(data) if by_row else result.labels
        if count == "auto":
            say(f"The number of clusters is {len(result.sizes)}.")
        if nodes:
            say(f"Method: {result.method}.")
        if getattr(result, "subspace_dims", None) is not None:
            say(f"The clusters are subspaces, of dimension {', '.join(map(str, result.subspace_dims))}.")
        say(result.receipt)
    if max_change is None and not nodes:
        announce_personal("the labels on standard output")
    print_table(_label_table(labels, matrix), json=json)


def cluster_count(text: str) -> int | Literal["auto"]:
    if text == "auto":
        return "auto"
    if not text.isdecimal() or not int(text):
        raise ValueError(f'--clusters is "{text}". Pass a whole number from 1, or auto.')
    return int(text)


def clustered_unit(
    schema_file: Path | None, max_norm: float | None, max_change: float | None
) -> "Row | Entry | None":
    """Return the unit that the flags choose. A table of people has none."""
    if sum(flag is not None for flag in (schema_file, max_norm, max_change)) != 1:
        raise ValueError(
            "Pass either --schema, for a table of people, or --max-norm, to protect whole rows of a matrix, "
            "or --max-change, to protect single entries. Choose a bound without looking at the data."
        )
    return None if schema_file else options.choose_unit(max_norm, max_change)


def read_people(
    path: Path,
    layout: Layout,
    schema_file: Path,
    missing: list[str] | None,
    person: str | None,
    key: str | None,
    profile: Path | None = None,
) -> "tuple[Matrix, dict[str, Any]]":
    """Return the columns that a schema and a profile declare, and the arguments that describe them."""
    import pandas as pd

    from npm_toolkit.data import schema as encoding
    from npm_toolkit.reading.declared import read_declared, read_schema
    from npm_toolkit.reading.matrices import Matrix, loaded
    from npm_toolkit.tables.bounds import checked_levels

    unused = {"key": key, "id_column": layout.id_column, "skip_columns": layout.skip_columns or None}
    options.refuse("does not go with --schema", **unused)
    _refuse_array(path, schema=schema_file)
    schema = read_schema(schema_file)
    person = person or schema.person
    schema, layout = with_table_flags(schema, layout, missing, person)
    table = read_declared(path, layout, schema, by_row=not person)
    arguments = {
        "bounds": schema.bounds or None,
        "categories": schema.categories,
        "log": schema.log or None,
        "standardize": schema.standardize is not False,
        "missing": schema.missing,
    }
    if profile:
        further, more = _further_columns(path, layout, profile)
        if both := [name for name in more if name in schema.names]:
            raise ValueError(f'"{both[0]}" is in both {schema_file} and {profile}. Keep it in one.')
        table = pd.concat([loaded(table, set(schema.names) - set(schema.bounds)), more], axis=1)
        arguments |= {"means_of": further.bounds, "shares_of": further.categories}
    names = encoding.Schema(tuple(schema.bounds), checked_levels(schema.categories)).encoded_names
    return Matrix(table, column_ids=list(map(str, names)), people=schema.person), arguments


def _refuse_array(path: Path, **flags: Path) -> None:
    from npm_toolkit.reading.sources import is_array

    if is_array(path):
        options.refuse(f"is for named columns, and {path} is an array. Save it as Parquet", **flags)


def _further_columns(path: Path, layout: Layout, schema_file: Path) -> "tuple[Schema, pd.DataFrame]":
    from npm_toolkit.reading.declared import read_declared, read_schema
    from npm_toolkit.reading.matrices import loaded

    _refuse_array(path, profile=schema_file)
    schema = read_schema(schema_file)
    if schema.log or schema.standardize or schema.person or not schema.names:
        raise ValueError(
            f"For --profile, {schema_file} needs columns under [bounds] or [categories], and no more."
        )
    return schema, loaded(read_declared(path, layout, replace(schema, missing="mean")), schema.categories)


def _with_further_columns(
    path: Path, layout: Layout, schema_file: Path, person: str | None
) -> "tuple[Matrix, dict[str, Any]]":
    """Return a table whose last columns are those that the schema declares, and the arguments that say so."""
    import pandas as pd

    from npm_toolkit.data.names import is_id_name
    from npm_toolkit.reading.matrices import loaded, read_matrix

    schema, further = _further_columns(path, layout, schema_file)
    others = replace(layout, skip_columns=(*layout.skip_columns, *schema.names))
    matrix = read_matrix(path, others, person=person, by_row=True)
    frames = [loaded(matrix.values), further]
    frames[0].columns = matrix.column_ids
    if any(is_id_name(str(name)) for name in frames[0].columns):
        raise ValueError("With --profile, a column that is named as an id cannot be data. Rename it.")
    arguments = {"means_of": schema.bounds, "shares_of": schema.categories}
    return replace(matrix, values=pd.concat(frames, axis=1)), arguments


def _table_names(by_row: bool, as_subspaces: bool, of_graph: bool) -> list[str]:
    if by_row:
        return ["subspaces.csv"] if as_subspaces else ["landmarks.csv", "centres.csv", "centre_noise.csv"]
    return ["labels.csv"] if of_graph else ["labels.csv", "release.csv"]


def _label_table(labels: Any, matrix: "Matrix") -> "pd.DataFrame":
    return labelled(labels[:, None], "id", matrix.row_ids, ["cluster"])


def _picture(result: Any, matrix: "Matrix") -> "Figure":
    from npm_toolkit import plots

    if getattr(result, "by_distance", False):
        return plots.centres(result.centres, result.centre_noise, matrix.column_ids)
    if hasattr(result, "landmarks"):
        return plots.landmark_graph(result.affinity, result.landmark_labels)
    if hasattr(result, "release"):
        return plots.affinity(result.affinity, result.labels)
    return plots.trace(result.trace)


def _released_tables(result: Any, matrix: "Matrix") -> "dict[str, pd.DataFrame]":
    import numpy as np
    import pandas as pd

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
            tables[_PROFILES] = profiles.assign(
                mean=result.profiles.ravel(), noise=result.profile_noise.ravel()
            )
        return tables
    if hasattr(result, "subspaces"):
        owners = np.repeat(range(len(result.subspaces)), [len(basis) for basis in result.subspaces])
        return {"subspaces.csv": labelled(np.vstack(result.subspaces), "cluster", owners, matrix.column_ids)}
    tables = {"labels.csv": _label_table(result.labels, matrix)}
    if hasattr(result, "release"):
        tables["release.csv"] = labelled(result.release, "id", matrix.row_ids)
    return tables


def with_column_names(result: Any, matrix: "Matrix") -> Any:
    """Return a clustering that knows its file's column names, so that a later table is read by name."""
    import numpy as np

    from npm_toolkit.data.schema import Schema

    names = () if matrix.column_ids is None else tuple(map(str, matrix.column_ids))
    if not names or len(set(names)) < len(names):
        return result
    if hasattr(result, "set_params"):
        result.feature_names_in_ = np.array(names, dtype=object)
    elif hasattr(result, "schema") and not (result.schema and result.schema.unlisted_is_missing):
        return replace(result, schema=Schema(names))
    return result
