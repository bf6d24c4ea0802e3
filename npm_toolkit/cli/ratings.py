"""Files of ratings, long or wide."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from npm_toolkit.cli.messages import tell_curator
from npm_toolkit.io.layout import Layout

if TYPE_CHECKING:
    import pandas as pd

    from npm_toolkit.data.roles import Roles
    from npm_toolkit.io.wide import Grid


@dataclass(frozen=True)
class RatingsFile:
    """A file's ratings as user, item and rating; what the file calls these; and its grid if it is wide."""

    ratings: "pd.DataFrame"
    roles: "Roles"
    grid: "Grid | None" = None


def under_own_name(rows: "pd.DataFrame", roles: "Roles") -> "pd.DataFrame":
    """Return the rows with the file's name for the user column, which a receipt takes from a frame."""
    user = roles.names[0]
    # A file may give two columns one name, and a Dask data frame may not.
    return rows.set_axis([user, *(f"{name} of {user}" for name in rows.columns[1:])], axis=1)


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
