"""``combine``, ``describe`` and ``regress`` ask more of earlier releases, with no data and no budget."""

import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

import npm_toolkit as nt
from npm_toolkit.cli import options
from npm_toolkit.cli.console import print_result, records
from npm_toolkit.cli.model_commands import print_model
from npm_toolkit.cli.outputs import MODEL, check_outputs, prepare
from npm_toolkit.cli.pca_folder import FILES, Components, Folder, Varimax, how_many, publish
from npm_toolkit.cli.write import write_table
from npm_toolkit.notices import UnmeasuredColumnWarning
from npm_toolkit.storage.folder import verify_folder

Release = Annotated[
    Path, typer.Argument(metavar="DIR", help="A folder from pca or combine, or a saved file.")
]
Sampling = Annotated[
    bool, typer.Option(help="Intervals are for the population sampled, or else for this table alone.")
]
TableFile = Annotated[Path | None, typer.Option(help="Write the table here too.", metavar="FILE")]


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

    saved = [_load(path) for path in releases]
    if standardize is None:
        standardize = bool(saved[0].standardize)
        if any(each.standardize != standardize for each in saved):
            raise ValueError("Only some releases are standardized. Pass --standardize or --no-standardize.")
    joined = nt.combine(saved, same_people=same_people)
    model = joined.pca(n_components, standardize=standardize, rotation="varimax" if varimax else None)
    publish(model, prepare(context, out, FILES, [file for path in releases for file in _files(path)]), json)


def _combine_models(paths: list[Path], model_file: Path, same_people: bool, json: bool) -> None:
    check_outputs(paths, files=[model_file])
    models = [None if path.is_dir() else nt.load(path) for path in paths]
    for path, model in zip(paths, models, strict=True):
        if not isinstance(model, nt.RankingModel):
            raise ValueError(f"{path} is no model from complete --implicit, and --model joins only those.")
    joined = nt.combine(models, same_people=same_people)
    joined.save(model_file)
    print_model(joined, json)


def describe(
    release: Release,
    by: Annotated[
        str | None, typer.Option(help="Describe the people at each level of this category.", metavar="NAME")
    ] = None,
    sampling: Sampling = True,
    out: TableFile = None,
    json: options.Json = False,
) -> None:
    """Print means and shares with 95% intervals, deviations, and what is missing. Spends no budget."""
    covariance, names = _opened(release, out)
    table = covariance.describe(names.get(by, by), sampling=sampling)
    notes = ["A level's mean is its share among those who answered."] if covariance.schema_.levels else []
    if by is not None:
        notes.append("Each deviation is the pooled one within the levels.")
    _answer(covariance, "columns", table, {"by": by, "sampling": sampling}, notes, out, json)


def regress(
    release: Release,
    target: Annotated[
        str,
        typer.Option(help="The column to predict. A category gives differences in shares.", metavar="NAME"),
    ],
    predictor: Annotated[
        list[str] | None, typer.Option(help="May be repeated. By default, all other columns.", metavar="NAME")
    ] = None,
    sampling: Sampling = True,
    out: TableFile = None,
    json: options.Json = False,
) -> None:
    """Print a regression's coefficients and 95% intervals from a release. Spends no budget."""
    from npm_toolkit.reporting.sections import intercepts_of

    covariance, names = _opened(release, out)
    columns = [names.get(name, name) for name in predictor] if predictor else None
    # The output names the predictors that are left out, so the warning would repeat it.
    with warnings.catch_warnings(action="ignore", category=UnmeasuredColumnWarning):
        fit = covariance.regression(names.get(target, target), columns)
    intercepts = intercepts_of(fit)
    notes = [f"Intercept: {', '.join(f'{value:.4g}' for value in intercepts)}."]
    if fit.classes_ is not None:
        notes.append(
            "A coefficient is the difference that one unit of its column makes to the class's share."
        )
    if fit.left_out_:
        notes.append(f"Left out, as constant or not measured: {', '.join(map(repr, fit.left_out_))}.")
    facts = {
        "target": fit.target,
        "intercept": intercepts[0] if fit.classes_ is None else intercepts,
        "left_out": fit.left_out_,
        "sampling": sampling,
    }
    _answer(covariance, "coefficients", fit.summary(sampling), facts, notes, out, json)


def _opened(release: Path, out: Path | None) -> "tuple[nt.PrivateCovariance, dict[str | None, Any]]":
    """Return a release's covariance, and its columns by their text. An array's columns are numbers."""
    from npm_toolkit.tables.combined_tables import as_covariance

    check_outputs(_files(release), table=out)
    covariance = as_covariance(_load(release))
    return covariance, {str(name): name for name in [*covariance.column_names_, *covariance.schema_.levels]}


def _answer(
    covariance: "nt.PrivateCovariance",
    key: str,
    table: Any,
    facts: dict[str, Any],
    notes: list[str],
    out: Path | None,
    json: bool,
) -> None:
    """Print a table of intervals with its `notes`, or as JSON under `key` with its `facts`."""
    from npm_toolkit.reporting.sections import about_intervals

    shown = {*table.index.get_level_values(-1), facts.get("target")}
    logged = [name for name in covariance.log or () if name in shown]
    unmeasured = [name for name in covariance.unmeasured_ if name in shown]
    # The index is renamed, because a category called "mean" would clash with that column of the table.
    table = (table.rename_axis(["level", "column"]) if facts.get("by") else table).reset_index()
    if out:
        write_table([table], out)
    for what, names in ("As logarithms", logged), ("Scale not found", unmeasured):
        if names:
            notes.append(f"{what}: {', '.join(map(repr, names))}.")
    receipt = covariance.receipt_
    facts |= {"log": logged, "unmeasured": unmeasured, key: records(table), "receipt": receipt.to_dict()}
    rows = [tuple(table), *table.itertuples(index=False)]
    print_result(json, facts, rows, *notes, about_intervals(table, facts["sampling"]), receipt)


def _files(path: Path) -> list[Path]:
    return list(path.iterdir()) if path.is_dir() else [path]


def _load(path: Path) -> "nt.PrivateCovariance | nt.PrivatePCA":
    file = path / MODEL if path.is_dir() else path
    if path.is_dir() and verify_folder(path)[1].get(MODEL) == "differs":
        raise ValueError(f"{file} differs from its receipt. Restore it.")
    saved = None if path.is_dir() and not file.exists() else nt.load(file)
    if isinstance(saved, nt.RankingModel):
        raise ValueError(
            f"{path} holds a ranking model, and no covariance. Join those with combine --model FILE."
        )
    if isinstance(saved, nt.PrivateCovariance) or (
        isinstance(saved, nt.PrivatePCA) and saved.release_ is not None
    ):
        return saved
    raise ValueError(
        f"{path} holds no covariance. Only pca keeps one, since version 0.3, and always with -k auto. "
        "To get one, release the table again, which spends budget."
    )
