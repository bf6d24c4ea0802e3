"""``npm-toolkit export``."""

from pathlib import Path
from typing import Annotated

import typer

from npm_toolkit.cli import options
from npm_toolkit.cli.messages import say
from npm_toolkit.cli.outputs import check_outputs


def export(
    model_file: options.ModelFile,
    out: Annotated[
        Path | None, typer.Option(help="Write a .csv, .tsv or .parquet file instead.", metavar="FILE")
    ] = None,
) -> None:
    """Print a model's item ids and vectors as CSV, for a serving system."""
    import npm_toolkit as nt
    from npm_toolkit.io.write import print_table, write_parquet, write_table

    if out and out.suffix.lower() not in (".csv", ".tsv", ".parquet"):
        raise ValueError(f"Cannot write {out}: name it .csv, .tsv or .parquet.")
    check_outputs([model_file], files=[out])
    model = nt.load_model(model_file)
    table = model.item_table().astype({"item": str})
    if out is None:
        print_table(table)
    elif out.suffix.lower() == ".parquet":
        write_parquet(table, out)
    else:
        write_table([table], out)
    say(model.receipt or "NOT PRIVATE: these vectors come from a model that was fitted without --epsilon.")
