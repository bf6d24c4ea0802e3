"""``npm-toolkit complete``."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from npm_toolkit.cli import options
from npm_toolkit.cli.messages import announce_exact, announce_personal, on_terminal, tell_curator
from npm_toolkit.cli.outputs import as_json, check_outputs, labelled
from npm_toolkit.cli.ratings import describe, print_model, print_scores, read_ratings, score
from npm_toolkit.cli.scheduler import on_cluster
from npm_toolkit.io.layout import Layout

if TYPE_CHECKING:
    import pandas as pd

    from npm_toolkit.completion.model.rating_model import RatingModel
    from npm_toolkit.io.wide import Grid

# The filled table is written in pieces of about this size, so that it is never in memory whole.
_CHUNK_CELLS = 2**20


@options.with_layout()
def complete(
    ratings_file: Annotated[
        Path, typer.Argument(metavar="RATINGS", help="A table of user, item and rating.")
    ],
    model_file: Annotated[Path, typer.Option("--model", help="Where to save the model.")],
    layout: Layout,
    test: Annotated[Path | None, typer.Option(help="Held-out ratings to score the model on.")] = None,
    filled: Annotated[Path | None, typer.Option(help="Where to write the completed wide table.")] = None,
    rank: Annotated[
        int | None, typer.Option(help="The number of factors. Chosen for you by default.")
    ] = None,
    method: Annotated[
        Literal["auto", "altmin"], typer.Option(help="altmin recovers an exactly low-rank matrix at --rank.")
    ] = "auto",
    standardize: Annotated[
        bool, typer.Option("--standardize", help="The columns have different units: fit each in its own.")
    ] = False,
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
        int | None, options.flag("Privacy", "Use at most this many of a user's ratings.", min=1)
    ] = None,
    seed: options.Seed = None,
    device: options.Device = None,
    scheduler: options.Scheduler = None,
) -> None:
    """Fit a model to ratings. With --epsilon it is private for each user, and may be published."""
    options.check_privacy_flags(
        epsilon,
        delta,
        rating_range=rating_range,
        items=items,
        max_items_per_user=max_items_per_user,
        scheduler=scheduler,
    )
    if epsilon is not None and rating_range is None:
        raise ValueError(
            "--epsilon needs --rating-range LO HI. Take it from the rating scale, not from the data."
        )
    if epsilon is not None:
        options.refuse("has no private form", standardize=standardize)
    if method == "altmin" and (epsilon is not None or rank is None):
        raise ValueError("--method altmin needs --rank, and has no private form.")
    check_outputs([ratings_file, test, items], files=[model_file], table=filled, plot=plot)

    import npm_toolkit as nt
    from npm_toolkit.io.long import read_id_list
    from npm_toolkit.io.write import write_table

    catalogue = list(read_id_list(items, "item", layout.encoding).categories) if items else None
    file = read_ratings(ratings_file, layout)
    ratings, grid = file.ratings, file.grid
    held_out = read_ratings(test, layout).ratings if test else None

    settings: dict[str, Any] = {"rank": rank, "seed": seed, "device": device, "progress": on_terminal()}
    if epsilon is None or delta is None:
        model = nt.complete(ratings, method=method, standardize=standardize, **settings)
    else:
        file.roles.warn_if_guessed(stacklevel=1, option="--columns USER,ITEM,RATING")
        if catalogue is None and grid:
            # The columns of a wide table are public.
            catalogue = list(ratings["item"].cat.categories)
        if catalogue and (n_outside := (~ratings["item"].isin(catalogue)).sum()):
            tell_curator(f"{n_outside:,} ratings are of items outside the catalogue, and are not used.")
        if rating_range and (n_clipped := (~ratings["rating"].between(*rating_range)).sum()):
            tell_curator(f"{n_clipped:,} ratings lie outside --rating-range, and are clipped to it.")
        settings |= {"max_items_per_user": max_items_per_user} if max_items_per_user else {}
        named = file.under_own_name()
        settings["columns"] = tuple(named.columns)
        with on_cluster(named, scheduler) as data:
            model = nt.private_complete(
                data, rating_range=rating_range, epsilon=epsilon, delta=delta, items=catalogue, **settings
            )
    model.save(model_file)
    if plot:
        nt.plots.save(nt.plots.trace(model.trace), plot)

    personal = model.fold_in(ratings, device=device) if model.receipt and (test or filled) else model
    if filled:
        write_table(_filled(personal, ratings, grid), filled, header=not grid or grid.column_ids is not None)
        announce_personal(filled)
    scores = None if held_out is None else score(personal, held_out)
    if json:
        print(as_json({**describe(model), "test": scores}))
    else:
        print_model(model)
        if scores:
            print_scores(scores)
    if scores:
        announce_exact()


def _filled(model: "RatingModel", ratings: "pd.DataFrame", grid: "Grid | None") -> "Iterator[pd.DataFrame]":
    """Yield the table of users by items, with predictions in its holes. A wide file keeps its shape."""
    import numpy as np
    import pandas as pd

    users, items = ratings["user"].cat.categories, ratings["item"].cat.categories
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
