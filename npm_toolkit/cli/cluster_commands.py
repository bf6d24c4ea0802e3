"""``cluster``."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import npm_toolkit as nt
from npm_toolkit import reading
from npm_toolkit.cli import options
from npm_toolkit.cli.console import announce_personal, say
from npm_toolkit.cli.data_files import input_files, read_matrix_or_graph
from npm_toolkit.cli.outputs import MODEL, check_outputs, prepare, stated
from npm_toolkit.cli.scheduler import on_cluster
from npm_toolkit.cli.write import print_table


@options.with_flags(without=("wide", "missing"))
def cluster(
    matrix_file: options.MatrixFile,
    layout: reading.Layout,
    run: options.Run,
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
    schema_file: options.SchemaFile = None,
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
    key: options.Key = None,
) -> None:
    """Group people, rows by subspace or a graph's nodes by community, and print their labels as CSV."""
    from npm_toolkit.cli import cluster_files

    count = None if clusters is None else cluster_count(clusters)
    by_row = max_norm is not None or schema_file is not None
    if not schema_file:
        options.refuse("needs --schema", missing=missing)
    settings: dict[str, Any] = run.settings() | {"n_components": components}
    inputs = [*input_files(matrix_file, nodes), profile, schema_file]
    if run.epsilon is None:
        if components is None:
            options.refuse("needs --components, the number of columns to keep", projection=projection)
        check_outputs(inputs, files=[model_file], plot=plot)
        matrix = reading.read_matrix(matrix_file, layout, key=key)
        settings["random_state"] = settings.pop("seed")
        settings |= {"projection": projection, "affine": affine, "penalty": penalty}
        model = nt.SubspaceClustering(None if count == "auto" else count, **settings).fit(matrix.values)
        labels = model.labels_
        if model_file:
            cluster_files.with_column_names(model, matrix).save(model_file)
        if plot:
            nt.plots.save(nt.plots.affinity(model.affinity_matrix_, labels), plot)
        say(f"Found {model.n_clusters_} clusters. This is not private.")
    else:
        options.refuse("has no private form", affine=affine, penalty=penalty)
        options.refuse(f"is for a non-private run. A private one saves {MODEL} in --out", model=model_file)
        if count is None or out is None:
            raise ValueError("--epsilon needs --clusters, and --out for the released values and the receipt.")
        settings["unit"] = nt.Edge() if nodes else clustered_unit(schema_file, max_norm, max_change)
        settings |= {
            "projection": projection or "auto",
            "subspace_dim": subspace_dim,
            "allow_unusable": allow_unusable,
        }
        names = cluster_files.table_names(by_row, subspace_dim is not None, bool(nodes), bool(profile))
        destination = prepare(run.context, out, [*names, MODEL], inputs, plot)
        if by_row:
            matrix, declared = cluster_files.read_rows(
                matrix_file, layout, schema_file, missing, person_column, key, profile
            )
            settings |= declared
        else:
            matrix = read_matrix_or_graph(matrix_file, layout, nodes, 1 if count == "auto" else count, key)
        with on_cluster(matrix.values, run.scheduler, matrix.groups, matrix.texts) as (data, groups):
            result: Any = nt.private_cluster(data, count, groups=groups, **settings)
            with destination.keeping(result, result.receipt):
                facts = {"method": result.method} if nodes else {}
                contents = {
                    **cluster_files.released_tables(result, matrix),
                    MODEL: cluster_files.with_column_names(result, matrix),
                }
                picture = cluster_files.picture(result, matrix) if plot else None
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
    print_table(cluster_files.label_table(labels, matrix), json=json)


def cluster_count(text: str) -> int | Literal["auto"]:
    if text == "auto":
        return "auto"
    if not text.isdecimal() or not int(text):
        raise ValueError(f'--clusters is "{text}". Pass a whole number from 1, or auto.')
    return int(text)


def clustered_unit(
    schema_file: Path | None, max_norm: float | None, max_change: float | None
) -> "nt.Row | nt.Entry | None":
    """Return the unit that the flags choose. A table of people has none."""
    if sum(flag is not None for flag in (schema_file, max_norm, max_change)) != 1:
        raise ValueError(
            "Pass either --schema, for a table of people, or --max-norm, to protect whole rows of a matrix, "
            "or --max-change, to protect single entries. Choose a bound without looking at the data."
        )
    return None if schema_file else options.choose_unit(max_norm, max_change)
