"""``npm-toolkit predict``."""

from pathlib import Path
from typing import Annotated

import typer

from npm_toolkit.cli import options
from npm_toolkit.cli.messages import announce_personal
from npm_toolkit.cli.models import predictions, report_unknown, with_history
from npm_toolkit.cli.saved import print_rows_through
from npm_toolkit.io.layout import Layout


@options.with_layout()
def predict(
    model_file: Annotated[Path, typer.Argument(metavar="MODEL", help="A saved model, clustering or PCA.")],
    pairs_file: Annotated[
        Path, typer.Argument(metavar="TABLE", help="Pairs of user and item, or else rows.")
    ],
    layout: Layout,
    history: options.History = None,
    min_rating: options.MinRating = None,
    json: options.Json = False,
    device: options.Device = None,
    key: options.Key = None,
) -> None:
    """Print each (user, item) pair's rating or score, or each row's cluster or coordinates, as CSV."""
    import npm_toolkit as nt
    from npm_toolkit.io.long import read_pairs
    from npm_toolkit.io.write import print_table

    saved = nt.load(model_file)
    if not isinstance(saved, nt.RatingModel | nt.RankingModel):
        if not hasattr(saved, "predict") and not hasattr(saved, "transform"):
            raise ValueError(
                f"{model_file} holds a {type(saved).__name__}, which does not apply to new rows. "
                "Use the model of pca, or of cluster with --max-norm or --model."
            )
        for_pairs = {"history": history, "min_rating": min_rating, "columns": layout.columns or None}
        options.refuse("is for a model from complete", **for_pairs)
        print_rows_through(saved, pairs_file, layout, key, device, json)
        return
    options.refuse("is for a matrix, not for pairs", key=key)
    # The pairs are always long, so flags for a wide history do not describe them.
    pairs = read_pairs(pairs_file, Layout(encoding=layout.encoding) if layout.wide else layout)
    model, _ = with_history(saved, history, layout, min_rating, device)
    table = predictions(model, pairs)
    report_unknown(table["unknown_user"].sum(), table["unknown_item"].sum(), len(table))
    announce_personal("predictions")
    print_table(table, json=json)
