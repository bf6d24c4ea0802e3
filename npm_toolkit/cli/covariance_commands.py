"""``combine`` and ``regress`` ask more of earlier releases. They read no data and spend no budget."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from npm_toolkit.cli import options
from npm_toolkit.cli.console import as_json, print_rows, print_text
from npm_toolkit.cli.model_commands import describe, print_model
from npm_toolkit.cli.outputs import MODEL, check_outputs, prepare
from npm_toolkit.cli.pca_folder import FILES, Components, Folder, Varimax, how_many, publish
from npm_toolkit.storage.folder import verify_folder

if TYPE_CHECKING:
    from npm_toolkit import PrivateCovariance, PrivatePCA


def combine(
    context: typer.Context,
    releases: Annotated[
        list[Path],
        typer.Argument(metavar="DIR...", help="Folders from pca or combine, or saved files such as models."),
    ],
    components: Components = None,
    out: Folder = None,
    model_file: Annotated[
        Path | None, typer.Option("--model", help="Join models from complete --implicit, and save that here.")
    ] = None,
    same_people: Annotated[
        bool,
        typer.Option("--same-people", help="The releases describe the same people. Their costs compose."),
    ] = False,
    different_people: Annotated[
        bool, typer.Option("--different-people", help="Nobody is in two releases. The largest cost holds.")
    ] = False,
    standardize: Annotated[
        bool | None,
        typer.Option("--standardize/--no-standardize", help="By default, as the releases were analysed."),
    ] = None,
    varimax: Varimax = False,
    json: options.Json = False,
) -> None:
    """Join releases into one PCA (-k, --out) or one recommender (--model). Spends no budget."""
    if same_people:
        options.refuse("does not go with --same-people", different_people=different_people)
    elif len(releases) > 1 and not different_people:
        raise ValueError("Pass --different-people if nobody is in two releases, and otherwise --same-people.")
    if model_file:
        options.refuse(
            "is for a PCA, not for --model",
            components=components,
            out=out,
            varimax=varimax,
            standardize=standardize is not None,
        )
        _combine_models(releases, model_file, same_people, json)
        return
    if components is None or out is None:
        raise ValueError("Pass -k and --out for a PCA, or --model FILE for models from complete --implicit.")
    n_components = how_many(components)

    import npm_toolkit as nt

    saved = [_load(path) for path in releases]
    if standardize is None:
        standardize = bool(saved[0].standardize)
        if any(each.standardize != standardize for each in saved):
            raise ValueError("Only some releases are standardized. Pass --standardize or --no-standardize.")
    joined = nt.combine(saved, same_people=same_people)
    model = joined.pca(n_components, standardize=standardize, rotation="varimax" if varimax else None)
    publish(model, prepare(context, out, FILES, [file for path in releases for file in _files(path)]), json)


def _combine_models(paths: list[Path], model_file: Path, same_people: bool, json: bool) -> None:
    import npm_toolkit as nt

    check_outputs(paths, files=[model_file])
    models = [None if path.is_dir() else nt.load(path) for path in paths]
    for path, model in zip(paths, models, strict=True):
        if not isinstance(model, nt.RankingModel):
            raise ValueError(f"{path} is no model from complete --implicit, and --model joins only those.")
    joined = nt.combine(models, same_people=same_people)
    joined.save(model_file)
    if json:
        print(as_json(describe(joined)))
    else:
        print_model(joined)


def regress(
    release: Annotated[
        Path, typer.Argument(metavar="DIR", help="A folder from pca or combine, or a saved file.")
    ],
    target: Annotated[
        str, typer.Option(help="The column to predict. A category gives discriminants.", metavar="NAME")
    ],
    predictor: Annotated[
        list[str] | None, typer.Option(help="May be repeated. By default, all other columns.", metavar="NAME")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="Write the table here too.", metavar="FILE")] = None,
    json: options.Json = False,
) -> None:
    """Print a regression's coefficients and 95% intervals from a release. Spends no budget."""
    import numpy as np

    import npm_toolkit as nt
    from npm_toolkit.cli.write import write_table

    check_outputs(_files(release), table=out)
    covariance = nt.combine([_load(release)], same_people=True)
    # An array's columns are numbers, which a command line gives as text.
    names = {str(name): name for name in [*covariance.column_names_, *covariance.schema_.levels]}
    columns = [names.get(name, name) for name in predictor] if predictor else None
    fit = covariance.regression(names.get(target, target), columns)
    table = fit.summary().reset_index()
    logged = [name for name in covariance.log or () if name in (fit.target, *fit.column_names_)]
    if out:
        write_table([table], out)
    if json:
        model = {"target": fit.target, "intercept": np.asarray(fit.intercept_).tolist(), "log": logged}
        print(as_json({**model, "coefficients": table.to_dict("records"), "receipt": fit.receipt_.to_dict()}))
        return
    print_rows([tuple(table), *table.itertuples(index=False)])
    print_text(f"Intercept: {', '.join(f'{value:.4g}' for value in np.ravel(fit.intercept_))}.")
    if logged:
        print_text(f"As logarithms: {', '.join(map(repr, logged))}.")
    if unmeasured := [name for name in covariance.unmeasured_ if name in (fit.target, *fit.column_names_)]:
        print_text(f"Scale not found: {', '.join(map(repr, unmeasured))}.")
    print_text(f"The 95% intervals are about this table, and leave out sampling error.\n{fit.receipt_}")


def _files(path: Path) -> list[Path]:
    return list(path.iterdir()) if path.is_dir() else [path]


def _load(path: Path) -> "PrivateCovariance | PrivatePCA":
    import npm_toolkit as nt

    file = path
    if path.is_dir():
        file = path / MODEL
        if verify_folder(path)[1].get(MODEL) == "differs":
            raise ValueError(f"{file} differs from its receipt. Restore it.")
    saved = None if path.is_dir() and not file.exists() else nt.load(file)
    if isinstance(saved, nt.RankingModel):
        raise ValueError(
            f"{path} holds a ranking model, and no covariance. Join those with combine --model FILE."
        )
    if isinstance(saved, nt.PrivateCovariance):
        return saved
    if isinstance(saved, nt.PrivatePCA) and saved.release_ is not None:
        return saved
    raise ValueError(
        f"{path} holds no covariance. Only pca keeps one, since version 0.3, and always with -k auto. "
        "To get one, release the table again, which spends budget."
    )
