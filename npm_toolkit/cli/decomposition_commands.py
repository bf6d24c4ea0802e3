"""``svd`` and ``pca``."""

from pathlib import Path
from typing import Annotated, Literal

import typer

import npm_toolkit as nt
from npm_toolkit import reading
from npm_toolkit.cli import options
from npm_toolkit.cli.console import print_result, say
from npm_toolkit.cli.data_files import input_files, missing_rule, read_matrix_or_graph, read_people
from npm_toolkit.cli.outputs import MODEL, check_outputs, prepare, stated
from npm_toolkit.cli.pca_folder import FILES, Components, Folder, Varimax, how_many, publish
from npm_toolkit.cli.scheduler import on_cluster
from npm_toolkit.cli.write import labelled
from npm_toolkit.data.checks import check_apart
from npm_toolkit.storage.atomic import atomic_path

Public = Annotated[
    Path | None,
    options.flag(
        "Privacy", "Rows that need no protection, in the same form. They steer the result.", metavar="FILE"
    ),
]


@options.with_flags(without=("wide", "missing"))
def svd(
    matrix_file: options.MatrixFile,
    rank: Annotated[int, typer.Option("--rank", "-k", help="The number of components.", min=1)],
    out: Annotated[
        Path, typer.Option(help="A folder for the components, values and receipt.", metavar="DIR")
    ],
    layout: reading.Layout,
    run: options.Run,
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
    public: Public = None,
    method: Annotated[
        Literal["auto", "power", "covariance", "exponential", "randomized-response"],
        typer.Option(help="The mechanism. randomized-response needs --nodes."),
    ] = "auto",
    plot: options.Plot = None,
    json: options.Json = False,
    key: options.Key = None,
) -> None:
    """Release a matrix's top singular vectors and values, at the required --epsilon. It is not centred."""
    if nodes is None and method == "randomized-response":
        raise ValueError("--method randomized-response is for an edge list, which needs --nodes.")
    check_apart(public, matrix_file)
    unit = nt.Edge() if nodes else options.choose_unit(max_norm, max_change, symmetric)
    settings = run.settings()
    names = ["components.csv", "singular_values.csv", MODEL, *(() if max_norm else ["left_vectors.csv"])]
    destination = prepare(run.context, out, names, [*input_files(matrix_file, nodes), public], plot)
    matrix = read_matrix_or_graph(matrix_file, layout, nodes, 2 * rank, key, person_column, bool(max_norm))
    settings["public"] = public and _public_rows(public, layout, key, matrix).values
    with on_cluster(matrix.values, run.scheduler, matrix.groups) as (data, groups):
        protected = nt.Spectral(max_change) if spectral and max_change else unit
        result = nt.private_svd(data, rank, unit=protected, groups=groups, method=method, **settings)

    with destination.keeping(result, result.receipt):
        values = result.singular_values
        noise = result.singular_value_noise
        table = labelled(values[:, None], "component", None, ["singular_value"])
        table = table.assign(noise=noise, alignment=result.alignment)
        tables = {
            "components.csv": labelled(result.components, "component", None, matrix.column_ids),
            "singular_values.csv": table,
        }
        if result.left_vectors is not None:
            tables["left_vectors.csv"] = labelled(result.left_vectors, "id", matrix.row_ids)
        facts = {"method": result.method, "noise_floor": result.noise_floor}
        figure = plot and nt.plots.spectrum(values, noise_floor=result.noise_floor, noise=noise)
    destination.write({**tables, MODEL: result}, stated(result.receipt, **facts), figure)
    spectrum = table.rename(columns={"singular_value": "singular_values"}).iloc[:, 1:].to_dict("list")
    print_result(
        json,
        {**facts, **spectrum, "receipt": result.receipt.to_dict()},
        [("component", "singular value", "noise", "alignment"), *table.itertuples(index=False)],
        f"Method: {result.method}. Noise floor: {result.noise_floor:.4g}.",
        result.receipt,
    )


@options.with_flags(without=("wide", "missing", "columns"))
def pca(
    table_file: Annotated[
        Path, typer.Argument(metavar="TABLE", help="A table with named columns, or a matrix.")
    ],
    layout: reading.Layout,
    run: options.Run,
    schema_file: Annotated[
        Path | None,
        typer.Option(
            "--schema",
            help="The columns, with any public bounds and levels. If new, it gets a template.",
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
    max_norm: options.MaxNorm = None,
    bounds: Annotated[
        tuple[float, float] | None,
        options.flag("Privacy", "With no schema: the public bounds of every column.", metavar="LO HI"),
    ] = None,
    person_column: options.PersonColumn = None,
    allow_unusable: options.AllowUnusable = False,
    public: Public = None,
    key: options.Key = None,
) -> None:
    """Release the principal components of the columns that a schema declares, or else of all columns."""
    if reading.is_array(table_file):
        options.refuse(f"is for named columns, and {table_file} is an array", schema=schema_file, log=log)
    elif run.epsilon is None and not (schema_file and schema_file.exists()):
        _write_template(table_file, layout, schema_file)
        return
    if components is None or run.epsilon is None or out is None:
        raise ValueError("A release needs -k, --epsilon, --delta and --out.")
    check_apart(public, table_file)
    n_components = how_many(components)
    rule, layout = missing_rule(missing, layout)
    settings = run.settings()
    destination = prepare(run.context, out, FILES, [table_file, schema_file, public])
    if schema_file:
        matrix, declared = read_people(table_file, layout, schema_file, rule, person_column, log or ())
        sample = read_people(public, layout, schema_file, rule, "none")[0] if public else None
    else:
        matrix = reading.read_matrix(
            table_file, layout, key=key, person=person_column, by_row=True, allow_missing=bool(rule)
        )
        sample = _public_rows(public, layout, key, matrix, bool(rule)) if public else None
        declared = {"bounds": bounds, "max_norm": max_norm, "log": log, "missing": rule}
    model = nt.PrivatePCA(
        n_components,
        standardize=bool(declared.pop("standardize", False)) or standardize,
        rotation="varimax" if varimax else None,
        random_state=settings.pop("seed"),
        allow_unusable=allow_unusable,
        **declared,
        **settings,
    )
    with on_cluster(matrix.named_values(), run.scheduler, matrix.groups, matrix.texts or ()) as (
        data,
        groups,
    ):
        model.fit(data, groups=groups, public=sample.named_values() if sample else None)
    publish(model, destination, json)


def _public_rows(
    path: Path,
    layout: reading.Layout,
    key: str | None,
    private: "reading.Matrix",
    allow_missing: bool = False,
) -> "reading.Matrix":
    """Read public rows as the private ones were, with or without the person's column. Names must agree."""
    person = getattr(private.people, "name", None)
    if person is None or reading.is_array(path) or person not in reading.column_names(path, layout):
        person = "none"
    found = reading.read_matrix(
        path, layout, key=key, person=person, by_row=True, allow_missing=allow_missing
    )
    names = [list(each.column_ids) for each in (found, private) if each.column_ids is not None]
    if names[1:] and names[0] != names[1]:
        raise ValueError(f"{path} must have the columns of the private rows, in the same order.")
    return found


def _write_template(table_file: Path, layout: reading.Layout, schema_file: Path | None) -> None:
    text = reading.template(reading.column_names(table_file, layout))
    if schema_file is None:
        print(text)
        say("Nothing was released. Pass --schema with a new file's name to have this template saved.")
        return
    check_outputs([table_file], files=[schema_file])
    with atomic_path(schema_file) as scratch:
        scratch.write_text(f"{text}\n", encoding="utf-8")
    say(f"Nothing was released. Fill in the template {schema_file}, and run again with --epsilon.")
