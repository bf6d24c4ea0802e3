"""``npm-toolkit pca``."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from npm_toolkit.cli import options
from npm_toolkit.cli.budget import open_ledger
from npm_toolkit.cli.messages import say
from npm_toolkit.cli.outputs import as_json, labelled, print_rows, print_text
from npm_toolkit.cli.release import MODEL, prepare, stated
from npm_toolkit.cli.scheduler import on_cluster
from npm_toolkit.io.layout import Layout

if TYPE_CHECKING:
    import pandas as pd

    from npm_toolkit.svd.pca import PrivatePCA

_FILES = ("loadings.csv", "variances.csv", "columns.csv", "scree.png", "loadings.png", MODEL)


@options.with_layout(without=("wide", "missing", "columns", "id_column", "skip_columns"))
def pca(
    context: typer.Context,
    table_file: Annotated[
        Path, typer.Argument(metavar="TABLE", help="Text, a workbook or Parquet, with named columns.")
    ],
    layout: Layout,
    schema_file: Annotated[
        Path | None,
        typer.Option("--schema", help="The columns' public bounds and levels. Leave it out for a template."),
    ] = None,
    components: Annotated[
        str | None,
        typer.Option("--components", "-k", help="How many, or a share of the variance: 0.9.", metavar="K"),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="A folder for the tables, pictures and receipt.", metavar="DIR")
    ] = None,
    standardize: Annotated[
        bool, typer.Option("--standardize", help="Give every column the same variance first.")
    ] = False,
    missing: Annotated[
        list[str] | None,
        typer.Option(help='"mean" allows holes. Any other value is a mark for a hole. May be repeated.'),
    ] = None,
    json: options.Json = False,
    epsilon: options.Epsilon = None,
    delta: options.Delta = None,
    person_column: options.PersonColumn = None,
    ledger: options.LedgerFile = None,
    note: options.Note = None,
    seed: options.Seed = None,
    device: options.Device = None,
    scheduler: options.Scheduler = None,
) -> None:
    """Release the principal components of the columns that a schema declares."""
    from npm_toolkit.io.declared import column_names, read_declared
    from npm_toolkit.io.schema import read_schema, template

    if schema_file is None:
        options.refuse("needs --schema and --epsilon", ledger=ledger, note=note)
        print(template(column_names(table_file, layout)))
        say("Nothing was released. Save this template, fill it in, and pass it as --schema.")
        return
    schema = read_schema(schema_file)
    if components is None or epsilon is None or out is None:
        raise ValueError("--schema needs -k, --epsilon, --delta and --out.")
    n_components, delta = _count_or_share(components), options.required_delta(delta)
    schema = replace(
        schema,
        standardize=standardize or schema.standardize,
        missing="mean" if "mean" in (missing or ()) else schema.missing,
        person=person_column or schema.person,
    )
    layout = replace(layout, missing=tuple(mark for mark in missing or () if mark != "mean"))
    account = open_ledger(context, ledger, note, [epsilon], delta, seed)
    destination = prepare(context, out, _FILES, [table_file, schema_file, ledger])
    table = read_declared(table_file, layout, schema)

    import npm_toolkit as nt

    model = nt.PrivatePCA(
        n_components,
        epsilon=epsilon,
        delta=delta,
        bounds=schema.bounds or None,
        categories=schema.categories or None,
        standardize=schema.standardize,
        missing=schema.missing,
        ledger=account,
        random_state=seed,
        device=device,
    )
    with on_cluster(table, scheduler, as_frame=True) as data:
        model.fit(data, groups=schema.person)

    tables = _released_tables(model)
    facts = {
        "standardized": schema.standardize,
        "noise_floor": float(model.noise_floor_),
        "clipped_share": float(model.clipped_share_),
    }
    scree = nt.plots.scree(
        model.explained_variance_, noise_floor=model.noise_floor_, noise=model.explained_variance_noise_
    )
    pictures = {"scree.png": scree, "loadings.png": nt.plots.loadings(model.loadings())}
    destination.write({**tables, **pictures, MODEL: model}, stated(model.receipt_, **facts))
    variances = tables["variances.csv"]
    if json:
        released = {Path(name).stem: frame.to_dict("records") for name, frame in tables.items()}
        print(as_json({**facts, **released, "receipt": model.receipt_.to_dict()}))
    else:
        print_rows([tuple(variances), *variances.itertuples(index=False)])
        print_text(f"Noise floor: {model.noise_floor_:.4g}. Clipping removed {model.clipped_share_:.1%}.")
        print_text(model.receipt_)


def _count_or_share(text: str) -> int | float:
    try:
        number = float(text)
    except ValueError:
        number = 0
    if 0 < number < 1:
        return number
    if not text.isdecimal() or number < 1:
        raise ValueError(f'-k is "{text}". Pass a count such as 4, or a share below 1 such as 0.9.')
    return int(text)


def _released_tables(model: "PrivatePCA") -> "dict[str, pd.DataFrame]":
    import pandas as pd

    loadings = model.loadings()
    variances = {
        "component": loadings.columns,
        "variance": model.explained_variance_,
        "noise": model.explained_variance_noise_,
        "share": model.explained_variance_ratio_,
        "alignment": model.alignment_,
    }
    return {
        "loadings.csv": labelled(loadings.to_numpy(), "column", loadings.index, loadings.columns),
        "variances.csv": pd.DataFrame(variances),
        "columns.csv": pd.DataFrame({"column": loadings.index, "mean": model.mean_, "scale": model.scale_}),
    }
