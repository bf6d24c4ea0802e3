"""``complete`` fits a model to ratings or events, and ``evaluate`` scores one."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, cast

import typer

from npm_toolkit.cli import options
from npm_toolkit.cli.console import (
    announce_exact,
    announce_personal,
    as_json,
    on_terminal,
    print_rows,
    tell_curator,
    without_unknown_ids_warning,
)
from npm_toolkit.cli.data_files import EventsFile, read_events, read_ratings, under_own_name
from npm_toolkit.cli.model_commands import (
    checked_timing,
    flag_unknown,
    print_model,
    report_unknown,
    with_history,
)
from npm_toolkit.cli.outputs import check_outputs
from npm_toolkit.cli.scheduler import on_cluster
from npm_toolkit.cli.write import labelled
from npm_toolkit.reading.layout import Layout

if TYPE_CHECKING:
    import pandas as pd

    from npm_toolkit import Model, RankingModel, RatingModel
    from npm_toolkit.reading.wide import Grid

# The filled table is written in pieces of about this size, so that it is never in memory whole.
_CHUNK_CELLS = 2**20


@options.with_flags()
def complete(
    context: typer.Context,
    ratings_file: Annotated[
        Path, typer.Argument(metavar="RATINGS", help="A table of user, item and rating, or of events.")
    ],
    model_file: Annotated[Path, typer.Option("--model", help="Where to save the model.")],
    layout: Layout,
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
    epsilon: options.Epsilon = None,
    delta: options.Delta = None,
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
    ledger: options.LedgerFile = None,
    note: options.Note = None,
    seed: options.Seed = None,
    device: options.Device = None,
    scheduler: options.Scheduler = None,
) -> None:
    """Fit a recommender to ratings or, with --implicit, to clicks, plays or purchases.

    With --epsilon it is private for each user, and may be published. Then `recommend` makes the lists.
    """
    if epsilon is not None and rating_range is None and not implicit and not standardize:
        raise ValueError(
            "--epsilon needs --rating-range LO HI. Take it from the rating scale, not from the data. "
            "For events such as clicks pass --implicit instead, and for a table in mixed units --standardize."
        )
    if method == "altmin" and (epsilon is not None or rank is None):
        raise ValueError("--method altmin needs --rank, and has no private form.")
    account = options.open_ledger(context, ledger, note, [epsilon], delta, seed)
    check_outputs([ratings_file, test, items, ledger], files=[model_file], table=filled, plot=plot)

    import npm_toolkit as nt
    from npm_toolkit.cli.write import write_table
    from npm_toolkit.reading.long import read_id_list

    catalogue = list(read_id_list(items, "item", layout.encoding).categories) if items else None
    settings: dict[str, Any] = {"rank": rank, "seed": seed, "device": device, "progress": on_terminal()}
    settings |= {"max_items_per_user": max_items_per_user} if max_items_per_user else {}
    if epsilon is not None:
        settings |= {"epsilon": epsilon, "delta": delta, "ledger": account, "allow_unusable": allow_unusable}
    # Scores are for the curator alone.
    test_layout = replace(layout, private=False)
    if implicit:
        log = read_events(ratings_file, layout, min_rating)
        if log.min_rating is None:
            options.refuse(f"needs a column of ratings or counts in {ratings_file}", min_rating=min_rating)
        hits = read_events(test, test_layout, min_rating).events() if test else None
        reading: dict[str, Any] = {"columns": tuple(log.rows), "min_rating": min_rating}
        if epsilon is None:
            ranker = nt.recommender(log.rows, **reading, **settings)
        else:
            if catalogue is None and layout.wide:
                catalogue = list(log.rows["item"].cat.categories)
            ranker = fit_privately(log, catalogue, scheduler, **settings)
        _save(ranker, model_file, plot)
        own = ranker.fold_in(log.rows, **reading, device=device) if ranker.receipt and test else ranker
        _report(ranker, None if hits is None else score_events(own, hits, options.LIST_LENGTH), json)
        return

    file = read_ratings(ratings_file, layout)
    ratings = file.ratings
    grid = file.grid
    held_out = read_ratings(test, test_layout).ratings if test else None
    if epsilon is None:
        model = nt.complete(ratings, method=method, standardize=bool(standardize), **settings)
    else:
        if catalogue is None and grid:
            # The columns of a wide table are public.
            catalogue = list(ratings["item"].cat.categories)
        if catalogue and (n_outside := (~ratings["item"].isin(catalogue)).sum()):
            tell_curator(f"{n_outside:,} ratings are of items outside the catalogue, and are not used.")
        if rating_range and (n_clipped := (~ratings["rating"].between(*rating_range)).sum()):
            tell_curator(f"{n_clipped:,} ratings lie outside --rating-range, and are clipped to it.")
        named = under_own_name(ratings, file.roles)
        settings |= {"columns": tuple(named.columns), "standardize": standardize}
        with on_cluster(named, scheduler) as (data, _):
            model = nt.private_complete(data, rating_range=rating_range, items=catalogue, **settings)
    _save(model, model_file, plot)

    personal = model.fold_in(ratings, device=device) if model.receipt and (test or filled) else model
    if filled:
        write_table(_filled(personal, ratings, grid), filled, header=not grid or grid.column_ids is not None)
        announce_personal(filled)
    _report(model, None if held_out is None else score(personal, held_out), json)


def _save(model: "Model", path: Path, plot: Path | None) -> None:
    from npm_toolkit import plots

    model.save(path)
    if plot:
        plots.save(plots.trace(model.trace), plot)


def _report(model: "Model", scores: dict[str, Any] | None, json: bool) -> None:
    print_model(model, json, test=scores)
    if scores and not json:
        print_scores(scores)
    if scores:
        announce_exact()


def _filled(model: "RatingModel", ratings: "pd.DataFrame", grid: "Grid | None") -> "Iterator[pd.DataFrame]":
    """Yield the table of users by items, with its gaps predicted. A wide file keeps its shape."""
    import numpy as np
    import pandas as pd

    users = ratings["user"].cat.categories
    items = ratings["item"].cat.categories
    if grid:
        users = grid.labelled().index
    else:
        codes = pd.DataFrame({"row": ratings["user"].cat.codes, "column": ratings["item"].cat.codes})
        known = codes.assign(value=ratings["rating"]).groupby(["row", "column"], as_index=False).mean()
    height = 1 + _CHUNK_CELLS // len(items)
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


def fit_privately(
    file: EventsFile, catalogue: list[str] | None, scheduler: str | None, **settings: Any
) -> "RankingModel":
    import npm_toolkit as nt

    if catalogue and (n_outside := (~file.events()["item"].isin(catalogue)).sum()):
        tell_curator(f"{n_outside:,} events are of items outside the catalogue, and are not used.")
    named = under_own_name(file.rows, file.roles)
    with on_cluster(named, scheduler) as (data, _):
        return nt.private_recommender(
            data, items=catalogue, columns=tuple(named), min_rating=file.min_rating, **settings
        )


@options.with_flags()
def evaluate(
    model_file: options.ModelFile,
    test: Annotated[Path, typer.Argument(metavar="TEST", help="Held-out ratings or events.")],
    layout: Layout,
    history: options.History = None,
    top: options.Top = options.LIST_LENGTH,
    min_rating: Annotated[
        float | None, typer.Option(help="The least rating that counts as a hit, or as an event.", metavar="R")
    ] = None,
    repeats: options.Repeats = False,
    time: options.Time = None,
    time_format: options.TimeFormat = None,
    now: options.Now = None,
    half_life: options.HalfLife = None,
    json: options.Json = False,
    device: options.Device = None,
) -> None:
    """Print Recall, NDCG and coverage, and RMSE for ratings, beside baselines. They are not private."""
    import npm_toolkit as nt

    timing = checked_timing(repeats, history, time, time_format=time_format, now=now, half_life=half_life)
    model = nt.load_model(model_file)
    if isinstance(model, nt.RankingModel):
        events = read_events(test, layout, min_rating).events()
        personal, _ = with_history(model, history, layout, min_rating if history else None, device, **timing)
        scores = score_events(personal, events, top, repeats)
    else:
        options.refuse("is for a model from --implicit", repeats=repeats)
        held_out = read_ratings(test, layout).ratings
        hits = held_out if min_rating is None else held_out[held_out["rating"] >= min_rating]
        if hits.empty:
            raise ValueError(f"{test} has no rating of at least {min_rating:g}. Pass a lower --min-rating.")
        personal, _ = with_history(model, history, layout, None, device)
        scores = score(cast("nt.RatingModel", personal), held_out) | score_lists(personal, hits, top)
    if json:
        print(as_json(scores))
    else:
        print_scores(scores)
    announce_exact()


def score(model: "RatingModel", test: "pd.DataFrame") -> dict[str, Any]:
    """Return the errors of the model and of each user's mean rating."""
    from npm_toolkit.diagnostics.completion import prediction_errors

    with without_unknown_ids_warning():
        errors = prediction_errors(model, test)
    report_unknown(errors.unknown_users, errors.unknown_items, errors.ratings)
    return {**asdict(errors), "private": False}


def score_events(model: "Model", events: "pd.DataFrame", n: int, repeats: bool = False) -> dict[str, Any]:
    flags = flag_unknown(model, events, model.user_ids)
    report_unknown(flags["unknown_user"].sum(), flags["unknown_item"].sum(), len(flags))
    return score_lists(model, events, n, repeats)


def score_lists(model: "Model", hits: "pd.DataFrame", n: int, repeats: bool = False) -> dict[str, Any]:
    """Return the quality of each user's `n` best items, and of the most popular ones."""
    from npm_toolkit.diagnostics.ranking import top_n

    with without_unknown_ids_warning():
        return {"top_n": top_n(model, (hits["user"], hits["item"]), n, repeats=repeats), "private": False}


def print_scores(scores: dict[str, Any]) -> None:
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
