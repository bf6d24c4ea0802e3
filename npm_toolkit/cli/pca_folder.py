"""The folder that ``pca`` and ``combine`` write, and the flags that they share."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import npm_toolkit as nt
from npm_toolkit.cli.console import print_result, records, say
from npm_toolkit.cli.outputs import MODEL, Destination, stated
from npm_toolkit.cli.write import labelled

FILES = (
    "loadings.csv",
    "loading_intervals.csv",
    "correlations.csv",
    "variances.csv",
    "columns.csv",
    "description.csv",
    "description_by_level.csv",
    "scree.png",
    "loadings.png",
    MODEL,
)
# The correlations grow with the square of the columns, and the intervals' bootstrap with the cube.
_MOST_COLUMNS = 500

Components = Annotated[
    str | None,
    typer.Option("--components", "-k", help="How many, a share such as 0.9, or auto.", metavar="K"),
]
Folder = Annotated[
    Path | None, typer.Option(help="A folder for the tables, pictures and receipt.", metavar="DIR")
]
Varimax = Annotated[bool, typer.Option("--varimax", help="Rotate the components to few large loadings.")]


def publish(model: "nt.PrivatePCA", destination: Destination, json: bool) -> None:
    """Write the folder, and print its summary."""
    with destination.keeping(model, model.receipt_):
        tables = _released_tables(model)
        facts = {
            "standardized": bool(model.standardize),
            "noise_floor": float(model.noise_floor_),
            "clipped_share": float(model.clipped_share_),
            "unmeasured": model.unmeasured_,
            "sampling": model.method_ == "covariance",
        }
        scree = nt.plots.scree(
            model.explained_variance_, noise_floor=model.noise_floor_, noise=model.explained_variance_noise_
        )
        pictures = {"scree.png": scree, "loadings.png": nt.plots.loadings(model.loadings())}
    destination.write({**tables, **pictures, MODEL: model}, stated(model.receipt_, **facts))
    variances = tables["variances.csv"]
    # JSON leaves out the correlations, since the user's column names could clash as keys.
    released = {
        Path(name).stem: records(tables[name]) for name in tables if json and name != "correlations.csv"
    }
    unmeasured = ", ".join(map(repr, model.unmeasured_))
    print_result(
        json,
        {**facts, **released, "receipt": model.receipt_.to_dict()},
        [tuple(variances), *variances.itertuples(index=False)],
        f"Noise floor: {model.noise_floor_:.4g}. Clipping removed {model.clipped_share_:.1%}.",
        *([f"Scale not found: {unmeasured}."] if unmeasured else []),
        model.receipt_,
    )


def how_many(text: str) -> int | float | Literal["auto"]:
    """Read ``-k``."""
    if text == "auto":
        return "auto"
    try:
        number = float(text)
    except ValueError:
        number = 0
    if 0 < number < 1:
        return number
    if not text.isdecimal() or number < 1:
        raise ValueError(f'-k is "{text}". Pass a count such as 4, a share below 1 such as 0.9, or auto.')
    return int(text)


def _released_tables(model: "nt.PrivatePCA") -> dict[str, Any]:
    import pandas as pd

    from npm_toolkit.reporting.sections import by_level

    loadings = model.loadings()
    variances = {
        "component": loadings.columns,
        "variance": model.explained_variance_,
        "noise": model.explained_variance_noise_,
        "share": model.explained_variance_ratio_,
        "alignment": model.alignment_,
        "component_alignment": model.component_alignment_,
    }
    columns = {
        "column": loadings.index,
        "mean": model.mean_,
        "scale": model.scale_,
        "log": loadings.index.isin(model.log or ()),
        "unmeasured": loadings.index.isin(model.unmeasured_),
    }
    tables = {
        "loadings.csv": labelled(loadings.to_numpy(), "column", loadings.index, loadings.columns),
        "variances.csv": pd.DataFrame(variances),
        "columns.csv": pd.DataFrame(columns),
    }
    release = model.release_
    if release is not None:
        tables["description.csv"] = release.describe().reset_index()
    if len(loadings) > _MOST_COLUMNS:
        say(f"With over {_MOST_COLUMNS} columns, intervals and correlations are left to the library.")
        return tables
    low, high = model.loading_intervals()
    intervals = pd.DataFrame({"loading": loadings.unstack(), "low": low.unstack(), "high": high.unstack()})
    tables["loading_intervals.csv"] = intervals.rename_axis(["component", "column"]).reset_index()
    if release is not None:
        correlations = release.correlation().to_numpy()
        tables["correlations.csv"] = labelled(correlations, "column", loadings.index, loadings.index)
        if compared := by_level(release):
            levels = pd.concat(compared.values(), keys=list(compared))
            tables["description_by_level.csv"] = levels.rename_axis(
                ["category", "level", "column"]
            ).reset_index()
    return tables
