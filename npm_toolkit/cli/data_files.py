"""Files of ratings, events and edges, as the commands read them."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from npm_toolkit.cli.console import tell_curator
from npm_toolkit.cli.options import refuse
from npm_toolkit.reading.layout import Layout

if TYPE_CHECKING:
    import pandas as pd

    from npm_toolkit.reading.declared import Schema
    from npm_toolkit.reading.matrices import Matrix
    from npm_toolkit.reading.roles import Roles
    from npm_toolkit.reading.wide import Grid

# For each node: the power method keeps about 24 copies of an iterate, in float64.
_VECTOR_BYTES = 8 * 24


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
    from npm_toolkit.reading.long import read_long
    from npm_toolkit.reading.roles import Roles
    from npm_toolkit.reading.wide import read_wide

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

    users = ratings["user"].cat
    items = ratings["item"].cat
    cells = np.sort(users.codes.to_numpy(np.int64) * len(items.categories) + items.codes.to_numpy())
    if n_repeats := np.count_nonzero(np.diff(cells) == 0):
        tell_curator(f"{n_repeats:,} ratings repeat a (user, item) pair. Each pair counts once, at its mean.")


@dataclass(frozen=True)
class EventsFile:
    """A file's rows as user, item and perhaps value and time; the file's names; and which rows are events."""

    rows: "pd.DataFrame"
    roles: "Roles"
    min_rating: float | None

    def events(self) -> "pd.DataFrame":
        if "value" not in self.rows:
            return self.rows
        values = self.rows["value"]
        return self.rows[values > 0 if self.min_rating is None else values >= self.min_rating]


def read_events(path: Path, layout: Layout, min_rating: float | None, time: str | None = None) -> EventsFile:
    """Read a file. Every row of one that has no values is an event, whatever `min_rating` is."""
    from npm_toolkit.reading import long

    if layout.wide or layout.id_column or layout.skip_columns:
        refuse("is for a long table, with a row for each event", time=time)
        wide = read_ratings(path, layout)
        rows = wide.ratings.rename(columns={"rating": "value"})
        roles = wide.roles
    else:
        rows, roles = long.read_events(path, layout, time)
    if "value" not in rows:
        if min_rating is not None:
            tell_curator(f"{path} has no ratings, so --min-rating does not apply to it.")
        return EventsFile(rows, roles, None)
    if min_rating is None and (rows["value"] < 0).any():
        raise ValueError(f"{path} has negative values. Pass --min-rating, the least that counts as an event.")
    file = EventsFile(rows, roles, min_rating)
    rule = "above 0" if min_rating is None else f"at least {min_rating:g}"
    n_events = len(file.events())
    if not n_events and not layout.private:
        raise ValueError(f"{path} has no events: no value is {rule}. Pass a lower --min-rating.")
    if n_events < len(rows):
        tell_curator(f"{n_events:,} of {len(rows):,} rows of {path} are events, with a value {rule}.")
    return file


def input_files(path: Path, nodes: str | None) -> list[Path]:
    """Return the files that a command reads, so that no output replaces one."""
    from npm_toolkit.reading.edge_lists import node_files

    return [path, *node_files(nodes)] if nodes else [path]


def with_table_flags(
    schema: "Schema", layout: Layout, missing: list[str] | None, person: str | None
) -> "tuple[Schema, Layout]":
    """Return the schema with its person and the rule of --missing, and the layout with that flag's marks."""
    from npm_toolkit.reading.declared import MISSING_RULES

    rules = [rule for rule in MISSING_RULES if rule in (missing or ())]
    if len(rules) > 1:
        raise ValueError(f"--missing {rules[0]} does not go with --missing {rules[1]}. Pass one of them.")
    return (
        replace(
            schema, missing=rules[0] if rules else schema.missing, person=None if person == "none" else person
        ),
        replace(layout, missing=tuple(mark for mark in missing or () if mark not in rules)),
    )


def read_matrix_or_graph(
    path: Path,
    layout: Layout,
    nodes: str | None,
    n_vectors: int,
    key: str | None,
    person: str | None,
    by_row: bool,
) -> "Matrix":
    """Read a matrix or, with `nodes`, edges. Refuse a graph too large for an iterate of `n_vectors`."""
    from npm_toolkit.data.limits import require_host_memory
    from npm_toolkit.reading.edge_lists import read_edges, read_nodes
    from npm_toolkit.reading.matrices import read_matrix

    if nodes is None:
        return read_matrix(path, layout, key=key, person=person, by_row=by_row)
    sides = read_nodes(nodes, layout.encoding)
    n_nodes = sum(map(len, sides))
    advice = "If the ids are large but few, list them in a file for --nodes. Or lower -k."
    require_host_memory(n_nodes * n_vectors * _VECTOR_BYTES, f"A graph of {n_nodes:,} nodes", advice)
    return read_edges(path, layout, sides, key)
