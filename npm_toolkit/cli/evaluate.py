"""``npm-toolkit evaluate``."""

from pathlib import Path
from typing import Annotated, cast

import typer

from npm_toolkit.cli import options
from npm_toolkit.cli.events import read_events
from npm_toolkit.cli.messages import announce_exact
from npm_toolkit.cli.models import with_history
from npm_toolkit.cli.outputs import as_json
from npm_toolkit.cli.ratings import read_ratings
from npm_toolkit.cli.scores import print_scores, score, score_events, score_lists
from npm_toolkit.io.layout import Layout


@options.with_layout()
def evaluate(
    model_file: options.ModelFile,
    test: Annotated[Path, typer.Argument(metavar="TEST", help="Held-out ratings or events.")],
    layout: Layout,
    history: options.History = None,
    top: options.Top = options.LIST_LENGTH,
    min_rating: Annotated[
        float | None, typer.Option(help="The least rating that counts as a hit, or as an event.", metavar="R")
    ] = None,
    json: options.Json = False,
    device: options.Device = None,
) -> None:
    """Print Recall, NDCG and coverage, and RMSE for ratings, beside baselines. They are not private."""
    import npm_toolkit as nt

    model = nt.load_model(model_file)
    if isinstance(model, nt.RankingModel):
        events = read_events(test, layout, min_rating).events()
        personal, _ = with_history(model, history, layout, min_rating if history else None, device)
        scores = score_events(personal, events, top)
    else:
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
