"""``svd`` and ``pca``."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from npm_toolkit.cli import options
from npm_toolkit.cli.console import as_json, on_terminal, print_rows, print_text, say
from npm_toolkit.cli.data_files import input_files, read_matrix_or_graph, with_table_flags
from npm_toolkit.cli.outputs import MODEL, check_outputs, labelled, prepare, stated
from npm_toolkit.cli.pca_folder import FILES, Components, Folder, Varimax, how_many, publish
from npm_toolkit.cli.scheduler import on_cluster
from npm_toolkit.reading.layout import Layout

if TYPE_CHECKING:
    from npm_toolkit.reading.matrices import Matrix


@options.with_layout(without=("wide", "missing"))
def svd(
    context: typer.Context,
    matrix_file: options.MatrixFile,
    rank: Annotated[int, typer.Option("--rank", "-k", help="The number of components.", min=1)],
    out: Annotated[
        Path, typer.Option(help="A folder for the components, values and receipt.", metavar="DIR")
    ],
    epsilon: options.RequiredEpsilon,
    layout: Layout,
    delta: options.Delta = None,
    max_norm: options.MaxNorm = None,
    person_column: options.PersonColumn = None,
    max_change: options.MaxChange = None,
    symmetric: Annotated[
        bool, options.flag("Privacy", "With --max-change: mirrored entries change together.", "--symmetric")
    ] = False,
    spectral: Annotated[
        bool,
        options.flag("Privacy", "With --max-change: protect any change of that spectral norm.", "--spectral"),
    ] = False,
    nodes: options.Nodes = None,
    method: Annotated[
        Literal["auto", "power", "covariance", "exponential", "randomized-response"],
        typer.Option(help="The mechanism. randomized-response needs --nodes."),
    ] = "auto",
    plot: options.Plot = None,
    json: options.Json = False,
    ledger: options.LedgerFile = None,
    note: options.Note = None,
    seed: options.Seed = None,
    device: options.Device = None,
    scheduler: options.Scheduler = None,
    key: options.Key = None,
) -> None:
    """Release a matrix's top singular vectors and values. The matrix is not centred."""
    delta = options.required_delta(delta)
    if nodes is not None:
        options.refuse(
            "does not go with --nodes", max_norm=max_norm, max_change=max_change, spectral=spectral
        )
    else:
        options.refuse("is for an edge list, which needs --nodes", columns=layout.columns or None)
        if method == "randomized-response":
            raise ValueError("--method randomized-response is for an edge list, which needs --nodes.")
    if max_norm is not None:
        options.refuse("goes with --max-change, not --max-norm", symmetric=symmetric, spectral=spectral)
    else:
        options.refuse("needs --max-norm", person_column=person_column)
    if spectral:
        options.refuse("does not go with --spectral", symmetric=symmetric)
    unit = None if nodes else options.choose_unit(max_norm, max_change, symmetric)
    account = options.open_ledger(context, ledger, note, [epsilon], delta, seed)
    names = ["components.csv", "singular_values.csv", MODEL, *(() if max_norm else ["left_vectors.csv"])]
    destination = prepare(context, out, names, [*input_files(matrix_file, nodes), ledger], plot)

    import pandas as pd

    import npm_toolkit as nt

    by_row = max_norm is not None
    matrix = read_matrix_or_graph(matrix_file, layout, nodes, 2 * rank, key, person_column, by_row)
    with on_cluster(matrix.values, scheduler, matrix.groups) as (data, groups):
        result = nt.private_svd(
            data,
            rank,
            unit=nt.Spectral(max_change) if spectral and max_change else unit or nt.Edge(),
            epsilon=epsilon,
            delta=delta,
            groups=groups,
            method=method,
            ledger=account,
            seed=seed,
            device=device,
            progress=on_terminal(),
        )

    with destination.keeping(result, result.receipt):
        values = pd.DataFrame(
            {
                "component": range(1, rank + 1),
                "singular_value": result.singular_values,
                "noise": result.singular_value_noise,
                "alignment": result.alignment,
            }
        )
        tables = {
            "components.csv": labelled(result.components, "component", None, matrix.column_ids),
            "singular_values.csv": values,
        }
        if result.left_vectors is not None:
            tables["left_vectors.csv"] = labelled(result.left_vectors, "id", matrix.row_ids)
        facts = {"method": result.method, "noise_floor": result.noise_floor}
        figure = None
        if plot:
            figure = nt.plots.spectrum(
                result.singular_values, noise_floor=result.noise_floor, noise=result.singular_value_noise
            )
    destination.write({**tables, MODEL: result}, stated(result.receipt, **facts), figure)
    if json:
        spectrum = {"singular_values": values["singular_value"].tolist(), "noise": values["noise"].tolist()}
        spectrum["alignment"] = values["alignment"].tolist()
        print(as_json({**facts, **spectrum, "receipt": result.receipt.to_dict()}))
    else:
        print_rows([("component", "singular value", "noise", "alignment"), *values.itertuples(index=False)])
        print_text(f"Method: {result.method}. Noise floor: {result.noise_floor:.4g}.\n{result.receipt}")


@options.with_layout(without=("wide", "missing", "columns"))
def pca(
    context: typer.Context,
    table_file: Annotated[
        Path, typer.Argument(metavar="TABLE", help="A table with named columns, or a matrix.")
    ],
    layout: Layout,
    schema_file: Annotated[
        Path | None,
        typer.Option(
            "--schema", help="The columns, with any public bounds and levels. If new, it gets a template."
        ),
    ] = None,
    components: Components = None,
    out: Folder = None,
    standardize: Annotated[
        bool, typer.Option("--standardize", help="Give every column the same variance first.")
    ] = False,
    varimax: Varimax = False,
    missing: options.Missing = None,
    log: Annotated[
        list[str] | None,
        typer.Option(help="Take the logarithm of this skewed column. May be repeated.", metavar="NAME"),
    ] = None,
    json: options.Json = False,
    epsilon: options.Epsilon = None,
    delta: options.Delta = None,
    max_norm: options.MaxNorm = None,
    bounds: Annotated[
        tuple[float, float] | None,
        options.flag("Privacy", "With no schema: the public bounds of every column.", metavar="LO HI"),
    ] = None,
    person_column: options.PersonColumn = None,
    allow_unusable: options.AllowUnusable = False,
    ledger: options.LedgerFile = None,
    note: options.Note = None,
    seed: options.Seed = None,
    device: options.Device = None,
    scheduler: options.Scheduler = None,
    key: options.Key = None,
) -> None:
    """Release the principal components of the columns that a schema declares, or else of all columns."""
    from npm_toolkit.reading.declared import Schema, read_declared, read_schema
    from npm_toolkit.reading.matrices import read_matrix
    from npm_toolkit.reading.sources import is_array

    is_declared = max_norm is not None or bounds is not None or (schema_file and schema_file.exists())
    if epsilon is None and not is_declared and not is_array(table_file):
        options.refuse("needs --epsilon", ledger=ledger, note=note)
        _write_template(table_file, layout, schema_file)
        return
    if schema_file:
        options.refuse("does not go with --schema", max_norm=max_norm, bounds=bounds, key=key)
        options.refuse(
            "does not go with --schema", id_column=layout.id_column, skip_columns=layout.skip_columns or None
        )
    if is_array(table_file):
        options.refuse(
            f"is for named columns, and {table_file} is an array", schema=schema_file, log=log or None
        )
    if max_norm is not None:
        options.refuse("does not go with --max-norm", bounds=bounds, log=log or None)
    schema = read_schema(schema_file) if schema_file else Schema({}, {})
    if components is None or epsilon is None or out is None:
        raise ValueError("A release needs -k, --epsilon, --delta and --out.")
    n_components = how_many(components)
    delta = options.required_delta(delta)
    person = person_column or schema.person
    logged = [*schema.log, *(log or ())]
    schema, layout = with_table_flags(
        replace(schema, log=logged if schema_file else ()), layout, missing, person
    )
    account = options.open_ledger(context, ledger, note, [epsilon], delta, seed)
    destination = prepare(context, out, FILES, [table_file, schema_file, ledger])
    groups: Any = schema.person or False
    if schema_file:
        table = read_declared(table_file, layout, schema, by_row=not person)
    else:
        matrix = read_matrix(
            table_file, layout, key=key, person=person, by_row=True, allow_missing=bool(schema.missing)
        )
        table = _with_names(matrix)
        groups = matrix.groups

    import npm_toolkit as nt

    model = nt.PrivatePCA(
        n_components,
        epsilon=epsilon,
        delta=delta,
        bounds=schema.bounds or bounds,
        max_norm=max_norm,
        categories=schema.categories or None,
        log=logged or None,
        standardize=standardize or bool(schema.standardize),
        missing=schema.missing,
        rotation="varimax" if varimax else None,
        ledger=account,
        random_state=seed,
        device=device,
        allow_unusable=allow_unusable,
    )
    with on_cluster(table, scheduler, groups, texts=set(schema.names) - set(schema.bounds)) as (data, groups):
        model.fit(data, groups=groups)

    publish(model, destination, json)


def _write_template(table_file: Path, layout: Layout, schema_file: Path | None) -> None:
    from npm_toolkit.reading.declared import column_names, template
    from npm_toolkit.storage.atomic import atomic_path

    text = template(column_names(table_file, layout))
    if schema_file is None:
        print(text)
        say("Nothing was released. Pass --schema with a new file's name to have this template saved.")
        return
    check_outputs([table_file], files=[schema_file])
    with atomic_path(schema_file) as scratch:
        scratch.write_text(f"{text}\n", encoding="utf-8")
    say(f"Nothing was released. Fill in the template {schema_file}, and run again with --epsilon.")


def _with_names(matrix: "Matrix") -> Any:
    import numpy as np
    import pandas as pd

    if matrix.column_ids is None or not isinstance(matrix.values, np.ndarray):
        return matrix.values
    return pd.DataFrame(matrix.values, columns=matrix.column_ids, copy=False)
