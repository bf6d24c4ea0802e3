"""Files of ratings, events, people and edges, as the commands read them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from npm_toolkit import reading
from npm_toolkit.cli.console import tell_curator
from npm_toolkit.cli.flag_rules import refuse

if TYPE_CHECKING:
    import pandas as pd

# For each node: the power method keeps about 24 copies of an iterate, in float64.
_VECTOR_BYTES = 8 * 24


@dataclass(frozen=True)
class RatingsFile:
    """A file's ratings as user, item and rating; what the file calls these; and its grid if it is wide."""

    ratings: pd.DataFrame
    roles: reading.Roles
    grid: reading.Grid | None = None


def under_own_name(rows: pd.DataFrame, roles: reading.Roles) -> pd.DataFrame:
    """Return the rows with the file's name for the user column, which a receipt takes from a frame."""
    user = roles.names[0]
    # A file may give two columns one name, and a Dask data frame may not.
    return rows.set_axis([user, *(f"{name} of {user}" for name in rows.columns[1:])], axis=1)


def read_ratings(path: Path, layout: reading.Layout) -> RatingsFile:
    if not layout.wide and (layout.id_column or layout.skip_columns):
        raise ValueError("--id-column and --skip-columns need --wide. For a long table, pass --columns.")
    if layout.wide:
        grid = reading.read_wide(path, layout)
        file = RatingsFile(grid.to_long(), reading.Roles((0, 1, 2), (grid.row_key, "item", "rating")), grid)
    else:
        file = RatingsFile(*reading.read_long(path, layout))
    _report_repeats(file.ratings)
    return file


def _report_repeats(ratings: pd.DataFrame) -> None:
    import numpy as np

    users = ratings["user"].cat
    items = ratings["item"].cat
    cells = np.sort(users.codes.to_numpy(np.int64) * len(items.categories) + items.codes.to_numpy())
    if n_repeats := np.count_nonzero(np.diff(cells) == 0):
        tell_curator(f"{n_repeats:,} ratings repeat a (user, item) pair. Each pair counts once, at its mean.")


@dataclass(frozen=True)
class EventsFile:
    """A file's rows as user, item and perhaps value and time; the file's names; and which rows are events."""

    rows: pd.DataFrame
    roles: reading.Roles
    min_rating: float | None

    def events(self) -> pd.DataFrame:
        if "value" not in self.rows:
            return self.rows
        values = self.rows["value"]
        return self.rows[values > 0 if self.min_rating is None else values >= self.min_rating]


def read_events(
    path: Path, layout: reading.Layout, min_rating: float | None, time: str | None = None
) -> EventsFile:
    """Read a file. Every row of one that has no values is an event, whatever `min_rating` is."""
    if layout.wide or layout.id_column or layout.skip_columns:
        refuse("is for a long table, with a row for each event", time=time)
        wide = read_ratings(path, layout)
        rows = wide.ratings.rename(columns={"rating": "value"})
        roles = wide.roles
    else:
        rows, roles = reading.read_events(path, layout, time)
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
    return [path, *reading.node_files(nodes)] if nodes else [path]


def missing_rule(missing: list[str] | None, layout: reading.Layout) -> tuple[Any, reading.Layout]:
    """Return the rule that --missing names, if any, and the layout with that flag's other words as marks."""
    rules = [rule for rule in reading.MISSING_RULES if rule in (missing or ())]
    if len(rules) > 1:
        raise ValueError(f"--missing {rules[0]} does not go with --missing {rules[1]}. Pass one of them.")
    marks = tuple(mark for mark in missing or () if mark not in rules)
    return rules[0] if rules else None, replace(layout, missing=marks)


def read_people(
    path: Path,
    layout: reading.Layout,
    schema_file: Path,
    rule: Any,
    person: str | None,
    log: Sequence[str] = (),
) -> tuple[reading.Matrix, dict[str, Any]]:
    """Return the columns that a schema declares, and the library's arguments for them. Flags override it."""
    schema = reading.read_schema(schema_file)
    person = person or schema.person
    schema = replace(
        schema,
        missing=rule or schema.missing,
        person=None if person == "none" else person,
        log=[*schema.log, *log],
    )
    table = reading.read_declared(path, layout, schema, by_row=not person)
    arguments = {
        "bounds": schema.bounds or None,
        "categories": schema.categories or None,
        "log": schema.log or None,
        "standardize": schema.standardize,
        "missing": schema.missing,
    }
    return reading.Matrix(table, people=schema.person, texts=schema.texts), arguments


def read_matrix_or_graph(
    path: Path,
    layout: reading.Layout,
    nodes: str | None,
    n_vectors: int,
    key: str | None,
    person: str | None = None,
    by_row: bool = False,
) -> reading.Matrix:
    """Read a matrix or, with `nodes`, edges. Refuse a graph too large for an iterate of `n_vectors`."""
    from npm_toolkit.data.limits import require_host_memory

    if nodes is None:
        return reading.read_matrix(path, layout, key=key, person=person, by_row=by_row)
    sides = reading.read_nodes(nodes, layout.encoding)
    n_nodes = sum(map(len, sides))
    advice = "If the ids are large but few, list them in a file for --nodes. Or lower -k."
    require_host_memory(n_nodes * n_vectors * _VECTOR_BYTES, f"A graph of {n_nodes:,} nodes", advice)
    return reading.read_edges(path, layout, sides, key)
