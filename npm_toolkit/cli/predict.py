"""``npm-toolkit predict``."""

from pathlib import Path
from typing import Annotated

import typer

from npm_toolkit.cli import options
from npm_toolkit.cli.messages import announce_personal
from npm_toolkit.cli.ratings import open_model, report_unknown
from npm_toolkit.io.layout import Layout


@options.with_layout()
def predict(
    model_file: options.ModelFile,
    pairs_file: Annotated[Path, typer.Argument(metavar="PAIRS", help="A table of user and item.")],
    layout: Layout,
    history: options.History = None,
    json: options.Json = False,
    device: options.Device = None,
) -> None:
    """Print a prediction and its 90% interval for each (user, item) pair, as CSV."""
    from npm_toolkit.io.long import read_pairs
    from npm_toolkit.io.write import print_table

    # The pairs are always long, so flags for a wide history do not describe them.
    pairs = read_pairs(pairs_file, Layout(encoding=layout.encoding) if layout.wide else layout)
    model, _ = open_model(model_file, history, layout, device)
    predictions = pairs.join(model.predict_interval(pairs["user"], pairs["item"]))
    report_unknown(predictions)
    announce_personal("predictions")
    print_table(predictions, json=json)
