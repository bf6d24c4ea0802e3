"""``npm-toolkit predict``."""

from pathlib import Path
from typing import Annotated

import typer

from npm_toolkit.cli import options
from npm_toolkit.cli.messages import announce_personal
from npm_toolkit.cli.models import predictions, report_unknown, with_history
from npm_toolkit.io.layout import Layout


@options.with_layout()
def predict(
    model_file: options.ModelFile,
    pairs_file: Annotated[Path, typer.Argument(metavar="PAIRS", help="A table of user and item.")],
    layout: Layout,
    history: options.History = None,
    min_rating: options.MinRating = None,
    json: options.Json = False,
    device: options.Device = None,
) -> None:
    """Print a rating and its 90% interval, or a ranking score, for each (user, item) pair, as CSV."""
    import npm_toolkit as nt
    from npm_toolkit.io.long import read_pairs
    from npm_toolkit.io.write import print_table

    # The pairs are always long, so flags for a wide history do not describe them.
    pairs = read_pairs(pairs_file, Layout(encoding=layout.encoding) if layout.wide else layout)
    model, _ = with_history(nt.load_model(model_file), history, layout, min_rating, device)
    table = predictions(model, pairs)
    report_unknown(table["unknown_user"].sum(), table["unknown_item"].sum(), len(table))
    announce_personal("predictions")
    print_table(table, json=json)
