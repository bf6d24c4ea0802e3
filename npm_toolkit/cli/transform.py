"""``npm-toolkit transform``."""

from pathlib import Path
from typing import Annotated

import typer

from npm_toolkit.cli import options
from npm_toolkit.cli.saved import print_rows_through
from npm_toolkit.io.layout import Layout


@options.with_layout(without=("wide", "columns", "skip_columns"))
def transform(
    model_file: Annotated[Path, typer.Argument(metavar="MODEL", help="The model.npz that `pca` wrote.")],
    table_file: Annotated[Path, typer.Argument(metavar="TABLE", help="Rows with the declared columns.")],
    layout: Layout,
    json: options.Json = False,
    device: options.Device = None,
    key: options.Key = None,
) -> None:
    """Print each row's coordinates under a saved PCA, as CSV. They are not private."""
    import npm_toolkit as nt

    result = nt.load(model_file)
    if not isinstance(result, nt.PrivatePCA):
        raise ValueError(f"{model_file} holds a {type(result).__name__}. Pass the model.npz that pca wrote.")
    print_rows_through(result, table_file, layout, key, device, json)
