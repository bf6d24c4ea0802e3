"""What the commands that use a saved model share."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from npm_toolkit.cli import options
from npm_toolkit.cli.events import read_events
from npm_toolkit.cli.messages import say, tell_curator, without_unknown_ids_warning
from npm_toolkit.cli.outputs import print_rows, print_text
from npm_toolkit.cli.ratings import read_ratings
from npm_toolkit.io.layout import Layout

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd

    from npm_toolkit import Model


def with_history(
    model: "Model", history: Path | None, layout: Layout, min_rating: float | None, device: str | None
) -> "tuple[Model, pd.Index | None]":
    """Return the model with the users of `history` folded in, and their ids."""
    import npm_toolkit as nt

    ranks = isinstance(model, nt.RankingModel)
    if history is None or not ranks:
        options.refuse("is for the --history of a model from --implicit", min_rating=min_rating)
    if history is None:
        if model.receipt:
            what = "events" if ranks else "ratings"
            say(f"Warning: A private model knows no users. Pass their own {what} with --history.")
        return model, None
    if isinstance(model, nt.RankingModel):
        file = read_events(history, layout, min_rating)
        rows = file.rows
        model = model.fold_in(rows, columns=tuple(rows), min_rating=file.min_rating, device=device)
    else:
        rows = read_ratings(history, layout).ratings
        model = model.fold_in(rows, device=device)
    return model, rows["user"].cat.categories


def predictions(model: "Model", pairs: "pd.DataFrame") -> "pd.DataFrame":
    """Return `pairs` with a rating and its interval, or with a score, and flags for unknown ids."""
    import npm_toolkit as nt

    with without_unknown_ids_warning():
        if isinstance(model, nt.RatingModel):
            return pairs.join(model.predict_interval(pairs["user"], pairs["item"]))
        return flag_unknown(model, pairs.assign(score=model.predict(pairs["user"], pairs["item"])))


def flag_unknown(model: "Model", pairs: "pd.DataFrame") -> "pd.DataFrame":
    return pairs.assign(
        unknown_user=_unknown(pairs["user"], model.user_ids),
        unknown_item=_unknown(pairs["item"], model.item_ids),
    )


def _unknown(ids: "pd.Series", known: "np.ndarray") -> "np.ndarray":
    codes, distinct = ids.factorize()
    return ~distinct.astype(str).isin(known.astype(str))[codes]


def report_unknown(n_users: int, n_items: int, n_rows: int) -> None:
    for role, n in ("user", n_users), ("item", n_items):
        if n:
            tell_curator(f"{n:,} of {n_rows:,} rows have an unknown {role}.")


def describe(model: "Model") -> dict[str, Any]:
    return {**model.summary(), "receipt": model.receipt and model.receipt.to_dict()}


def print_model(model: "Model") -> None:
    import npm_toolkit as nt

    print_rows(
        (name.replace("_", " "), value) for name, value in model.summary().items() if value is not None
    )
    what = "events" if isinstance(model, nt.RankingModel) else "ratings"
    print_text(model.receipt or f"Not private: this model reveals its users' {what}.")
