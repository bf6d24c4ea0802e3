"""``npm-toolkit evaluate``."""

from pathlib import Path
from typing import Annotated

import typer

from npm_toolkit.cli import options
from npm_toolkit.cli.messages import announce_exact
from npm_toolkit.cli.outputs import as_json
from npm_toolkit.cli.ratings import open_model, print_scores, read_ratings, score
from npm_toolkit.io.layout import Layout


@options.with_layout()
def evaluate(
    model_file: options.ModelFile,
    test: Annotated[Path, typer.Argument(metavar="TEST", help="Held-out ratings.")],
    layout: Layout,
    history: options.History = None,
    json: options.Json = False,
    device: options.Device = None,
) -> None:
    """Print RMSE and MAE beside those of each user's mean rating. The figures are not private."""
    held_out = read_ratings(test, layout).ratings
    model, _ = open_model(model_file, history, layout, device)
    scores = score(model, held_out)
    if json:
        print(as_json(scores))
    else:
        print_scores(scores)
    announce_exact()
