"""``npm-toolkit recommend``."""

from typing import Annotated

import typer

from npm_toolkit.cli import options
from npm_toolkit.cli.messages import announce_personal
from npm_toolkit.cli.ratings import open_model, report_unknown
from npm_toolkit.io.layout import Layout


@options.with_layout()
def recommend(
    model_file: options.ModelFile,
    layout: Layout,
    user: Annotated[
        list[str] | None,
        typer.Option(
            help="May be repeated. By default, everyone in --history or else in the model.", metavar="ID"
        ),
    ] = None,
    history: options.History = None,
    top: Annotated[int, typer.Option("--top", "-n", help="Items for each user.", min=1)] = 10,
    json: options.Json = False,
    device: options.Device = None,
) -> None:
    """Print each user's best items among those that they have not rated, as CSV."""
    import numpy as np
    import pandas as pd

    from npm_toolkit.io.values import to_id
    from npm_toolkit.io.write import print_table

    model, ratings = open_model(model_file, history, layout, device)
    everyone = model.user_ids if ratings is None else ratings["user"].cat.categories
    users = pd.Index([to_id(text.strip()) for text in user] if user else everyone).unique()
    if not len(users):
        raise ValueError("There is nobody to recommend for. Pass --history, or --user for a newcomer's list.")
    if not len(model.item_ids):
        raise ValueError(f"{model_file} has no items to recommend. Fit it again with --items.")
    lists = model.recommend(users, top)
    table = pd.DataFrame(
        {"user": users.repeat([len(items) for items in lists]), "item": np.concatenate(lists)}
    )
    table["rank"] = table.groupby("user").cumcount() + 1
    table = table.join(model.predict_interval(table["user"], table["item"]))
    report_unknown(table)
    announce_personal("recommendations")
    print_table(table.drop(columns="unknown_item"), json=json)
