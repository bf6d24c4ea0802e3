"""What the commands about ratings share."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from npm_toolkit.cli.messages import say, tell_curator
from npm_toolkit.cli.outputs import print_rows
from npm_toolkit.io.layout import Layout

if TYPE_CHECKING:
    import pandas as pd

    from npm_toolkit.completion.model.rating_model import RatingModel
    from npm_toolkit.data.roles import Roles
    from npm_toolkit.io.wide import Grid


@dataclass(frozen=True)
class RatingsFile:
    """A file's ratings as user, item and rating; what the file calls these; and its grid if it is wide."""

    ratings: "pd.DataFrame"
    roles: "Roles"
    grid: "Grid | None" = None

    def under_own_name(self) -> "pd.DataFrame":
        """Return the ratings with the file's name for the user column, which a receipt takes from a frame."""
        user = self.roles.names[0]
        # A file may give two columns one name, and a Dask data frame may not.
        return self.ratings.set_axis([user, f"item of {user}", f"rating of {user}"], axis=1)


def read_ratings(path: Path, layout: Layout) -> RatingsFile:
    from npm_toolkit.data.roles import Roles
    from npm_toolkit.io.long import read_long
    from npm_toolkit.io.wide import read_wide

    if not layout.wide and (layout.id_column or layout.skip_columns):
        raise ValueError("--id-column and --skip-columns need --wide. For a long table, pass --columns.")
    if layout.wide:
        grid = read_wide(path, layout)
        file = RatingsFile(grid.to_long(), Roles((0, 1, 2), (grid.row_key, "item", "rating")), grid)
    else:
        file = RatingsFile(*read_long(path, layout))
    _report_repeats(file.ratings)
    return file


def _report_repeats(ratings: "pd.DataFrame") -> None:
    import numpy as np

    users, items = ratings["user"].cat, ratings["item"].cat
    cells = np.sort(users.codes.to_numpy(np.int64) * len(items.categories) + items.codes.to_numpy())
    if n_repeats := np.count_nonzero(np.diff(cells) == 0):
        tell_curator(f"{n_repeats:,} ratings repeat a (user, item) pair. Each pair counts once, at its mean.")


def open_model(
    path: Path, history: Path | None, layout: Layout, device: str | None
) -> "tuple[RatingModel, pd.DataFrame | None]":
    """Return the model with the users of `history` folded in, and their ratings."""
    from npm_toolkit.completion.model.rating_model import load_model

    model = load_model(path)
    if history is None:
        if model.receipt:
            say("Warning: A private model knows no users. Pass their own ratings with --history.")
        return model, None
    ratings = read_ratings(history, layout).ratings
    return model.fold_in(ratings, device=device), ratings


def report_unknown(predictions: "pd.DataFrame") -> None:
    _report_unknown(predictions["unknown_user"].sum(), predictions["unknown_item"].sum(), len(predictions))


def describe(model: "RatingModel") -> dict[str, Any]:
    return {**model.summary(), "receipt": model.receipt and model.receipt.to_dict()}


def print_model(model: "RatingModel") -> None:
    print_rows(
        (name.replace("_", " "), value) for name, value in model.summary().items() if value is not None
    )
    print(model.receipt or "Not private: this model reveals its users' ratings.")


def score(model: "RatingModel", test: "pd.DataFrame") -> dict[str, Any]:
    """Return the errors of the model and of each user's mean rating. They are not private."""
    from npm_toolkit.diagnostics.completion import prediction_errors

    errors = prediction_errors(model, test)
    _report_unknown(errors.unknown_users, errors.unknown_items, errors.ratings)
    return {**asdict(errors), "private": False}


def print_scores(scores: dict[str, Any]) -> None:
    print_rows(
        [
            (f"{scores['ratings']:,} test ratings", "RMSE", "MAE"),
            ("model", scores["rmse"], scores["mae"]),
            ("user mean", scores["baseline_rmse"], scores["baseline_mae"]),
        ]
    )
    print(f"{scores['coverage']:.1%} of the ratings lie inside their 90% interval.")
    print("These scores are not private.")


def _report_unknown(n_users: int, n_items: int, n_rows: int) -> None:
    for role, n in ("user", n_users), ("item", n_items):
        if n:
            tell_curator(f"{n:,} of {n_rows:,} rows have an unknown {role}, taken as a typical one.")
