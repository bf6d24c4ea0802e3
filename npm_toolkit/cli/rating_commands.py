"""``complete`` fits a model to ratings or events, and ``evaluate`` scores one."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import npm_toolkit as nt
from npm_toolkit import reading
from npm_toolkit.cli import options
from npm_toolkit.cli.console import (
    announce_exact,
    announce_personal,
    as_json,
    print_rows,
    tell_curator,
    without_unknown_ids_warning,
)
from npm_toolkit.cli.data_files import Records, read_records
from npm_toolkit.cli.model_commands import flag_unknown, fold_in, print_model, report_unknown, with_history
from npm_toolkit.cli.outputs import check_outputs
from npm_toolkit.cli.scheduler import on_cluster
from npm_toolkit.cli.write import labelled, write_table
from npm_toolkit.conventions import LIST_LENGTH


@options.with_flags()
def complete(
    ratings_file: Annotated[
        Path, typer.Argument(metavar="RATINGS", help="A table of user, item and rating, or of events.")
    ],
    model_file: Annotated[Path, typer.Option("--model", help="Where to save the model.")],
    layout: reading.Layout,
    run: options.Run,
    implicit: Annotated[
        bool, typer.Option("--implicit", help="The rows are events, such as clicks: learn to rank items.")
    ] = False,
    min_rating: options.MinRating = None,
    test: Annotated[Path | None, typer.Option(help="Held-out data to score the model on.")] = None,
    filled: Annotated[Path | None, typer.Option(help="Where to write the completed wide table.")] = None,
    rank: Annotated[
        int | None, typer.Option(help="The number of factors. Chosen for you by default.")
    ] = None,
    method: Annotated[
        Literal["auto", "altmin"], typer.Option(help="altmin recovers an exactly low-rank matrix at --rank.")
    ] = "auto",
    standardize: Annotated[
        bool | None, typer.Option(help="The columns have different units: fit each in its own.")
    ] = None,
    plot: options.Plot = None,
    json: options.Json = False,
    rating_range: Annotated[
        tuple[float, float] | None,
        options.flag("Privacy", "The lowest and highest possible rating.", metavar="LO HI"),
    ] = None,
    items: Annotated[
        Path | None, options.flag("Privacy", "The public catalogue: one item id a line.")
    ] = None,
    max_items_per_user: Annotated[
        int | None, options.flag("Privacy", "Use at most this many of a user's items.", min=1)
    ] = None,
    allow_unusable: options.AllowUnusable = False,
) -> None:
    """Fit a recommender to ratings or, with --implicit, to clicks, plays or purchases.

    With --epsilon it is private for each user, and may be published. Then `recommend` makes the lists.
    """
    if layout.private and rating_range is None and not implicit and not standardize:
        raise ValueError(
            "--epsilon needs --rating-range LO HI. Take it from the rating scale, not from the data. "
            "For events such as clicks pass --implicit instead, and for a table in mixed units --standardize."
        )
    if method == "altmin" and (layout.private or rank is None):
        raise ValueError("--method altmin needs --rank, and has no private form.")
    settings: dict[str, Any] = run.settings() | {"rank": rank}
    check_outputs([ratings_file, test, items, run.ledger], files=[model_file], table=filled, plot=plot)
    catalogue = list(reading.read_id_list(items, "item", layout.encoding).categories) if items else None
    file = read_records(ratings_file, layout, implicit, min_rating)
    if file.min_rating is None:
        options.refuse(f"needs a column of ratings or counts in {ratings_file}", min_rating=min_rating)
    # Scores are for the curator alone, so the test file is read as in a run without privacy.
    held_out = read_records(test, replace(layout, private=False), implicit, min_rating).used if test else None
    model: Any
    if layout.private:
        settings |= {"allow_unusable": allow_unusable}
        settings |= {"max_items_per_user": max_items_per_user} if max_items_per_user else {}
        settings |= (
            {"min_rating": min_rating}
            if implicit
            else {"rating_range": rating_range, "standardize": standardize}
        )
        model = _fit_privately(file, implicit, catalogue, run.scheduler, settings)
    elif implicit:
        model = nt.recommender(file.rows, columns=tuple(file.rows), min_rating=min_rating, **settings)
    else:
        model = nt.complete(file.rows, method=method, standardize=bool(standardize), **settings)
    model.save(model_file)
    if plot:
        nt.plots.save(nt.plots.trace(model.trace), plot)

    personal = fold_in(model, file, run.device) if model.receipt and (test or filled) else model
    if filled:
        has_header = not file.grid or file.grid.column_ids is not None
        write_table(_filled(personal, file.rows, file.grid), filled, header=has_header)
        announce_personal(filled)
    scores = None if held_out is None else _scores(personal, held_out, held_out if implicit else None)
    print_model(model, json, test=scores)
    if scores:
        if not json:
            _print_scores(scores)
        announce_exact()


def _fit_privately(
    file: Records,
    implicit: bool,
    catalogue: list[str] | None,
    scheduler: str | None,
    settings: dict[str, Any],
) -> Any:
    if catalogue is None and file.grid:
        # The columns of a wide table are public.
        catalogue = list(file.rows["item"].cat.categories)
    if catalogue and (n_outside := (~file.used["item"].isin(catalogue)).sum()):
        what = "events" if implicit else "ratings"
        tell_curator(f"{n_outside:,} {what} are of items outside the catalogue, and are not used.")
    if (limits := settings.get("rating_range")) and (
        n_clipped := (~file.rows["rating"].between(*limits)).sum()
    ):
        tell_curator(f"{n_clipped:,} ratings lie outside --rating-range, and are clipped to it.")
    fit: Any = nt.private_recommender if implicit else nt.private_complete
    named = file.under_own_name()
    with on_cluster(named, scheduler) as (data, _):
        return fit(data, items=catalogue, columns=tuple(named), **settings)


def _filled(model: "nt.RatingModel", ratings: Any, grid: "reading.Grid | None") -> Iterator[Any]:
    """Yield the table of users by items in pieces, with its gaps predicted. A wide file keeps its shape."""
    import numpy as np
    import pandas as pd

    from npm_toolkit.data.limits import BLOCK_CELLS

    users = ratings["user"].cat.categories
    items = ratings["item"].cat.categories
    if grid:
        users = grid.labelled().index
    else:
        codes = pd.DataFrame({"row": ratings["user"].cat.codes, "column": ratings["item"].cat.codes})
        known = codes.assign(value=ratings["rating"]).groupby(["row", "column"], as_index=False).mean()
    height = 1 + BLOCK_CELLS // len(items)
    for start in range(0, len(users), height):
        some = users[start : start + height]
        pairs = (
            pd.CategoricalIndex(some).repeat(len(items)),
            pd.Categorical.from_codes(np.tile(range(len(items)), len(some)), items),
        )
        values = model.predict(*pairs).reshape(len(some), -1)
        if grid:
            given = grid.values[start : start + height]
            values = np.where(np.isnan(given), values, given)
        else:
            part = known.iloc[slice(*known["row"].searchsorted([start, start + height]))]
            values[part["row"].to_numpy(np.int64) - start, part["column"]] = part["value"]
        table = labelled(values, grid.id_name if grid else "user", some, items)
        yield table.iloc[:, 1:] if grid and grid.row_ids is None else table


@options.with_flags()
def evaluate(
    model_file: options.ModelFile,
    test: Annotated[Path, typer.Argument(metavar="TEST", help="Held-out ratings or events.")],
    layout: reading.Layout,
    past: options.History,
    top: options.Top = LIST_LENGTH,
    json: options.Json = False,
) -> None:
    """Print Recall, NDCG and coverage, and RMSE for ratings, beside baselines. They are not private."""
    model = nt.load_model(model_file)
    ranks = isinstance(model, nt.RankingModel)
    if not ranks:
        options.refuse("is for a model from --implicit", repeats=past.repeats)
    least = past.min_rating
    held_out = read_records(test, layout, ranks, least).used
    hits = held_out if ranks or least is None else held_out[held_out["rating"] >= least]
    if hits.empty:
        raise ValueError(f"{test} has no rating of at least {least:g}. Pass a lower --min-rating.")
    # --min-rating chooses the hits, and applies to the history only if that holds events.
    personal, _ = with_history(
        model, past if ranks and past.history else replace(past, min_rating=None), layout
    )
    scores = _scores(personal, held_out, hits, top, past.repeats)
    if json:
        print(as_json(scores))
    else:
        _print_scores(scores)
    announce_exact()


def _scores(model: Any, test: Any, hits: Any, n: int = LIST_LENGTH, repeats: bool = False) -> dict[str, Any]:
    """Return a rating model's errors on `test`, and the quality of lists of `n` items if there are `hits`."""
    report_unknown(flag_unknown(model, test, model.user_ids))
    scores: dict[str, Any] = {"private": False}
    with without_unknown_ids_warning():
        if isinstance(model, nt.RatingModel):
            scores |= asdict(nt.diagnostics.completion.prediction_errors(model, test))
        if hits is not None:
            scores["top_n"] = nt.diagnostics.ranking.top_n(
                model, (hits["user"], hits["item"]), n, repeats=repeats
            )
    return scores


def _print_scores(scores: dict[str, Any]) -> None:
    if "rmse" in scores:
        print_rows(
            [
                (f"{scores['ratings']:,} test ratings", "RMSE", "MAE"),
                ("model", scores["rmse"], scores["mae"]),
                ("user mean", scores["baseline_rmse"], scores["baseline_mae"]),
            ]
        )
        print(f"{scores['coverage']:.1%} of the ratings lie inside their 90% interval.")
    if lists := scores.get("top_n"):
        n = lists["n"]
        measures = ("recall", "ndcg", "coverage")
        rivals = {"model": "", "most popular": "popular_", "own history": "history_"}
        print_rows(
            [
                (f"{lists['users']:,} test users", f"Recall@{n}", f"NDCG@{n}", "catalogue coverage"),
                *(
                    (label, *(lists[prefix + name] for name in measures))
                    for label, prefix in rivals.items()
                    if f"{prefix}ndcg" in lists
                ),
            ]
        )
    print("These scores are not private.")
