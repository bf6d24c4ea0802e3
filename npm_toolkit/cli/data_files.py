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


@dataclass(frozen=True)
class Records:
    """Ratings or events from a file, which calls its user column `user`. A wide file has a `grid`.

    `rows` has the columns user, item and perhaps a value and a time. `used` leaves out those that are no
    events, by `min_rating`.
    """

    rows: pd.DataFrame
    used: pd.DataFrame
    user: str
    grid: reading.Grid | None
    min_rating: float | None = None

    def under_own_name(self) -> pd.DataFrame:
        """Return the rows with the file's name for the user column, which a receipt takes from a frame."""
        # A file may give two columns one name, and a Dask data frame may not.
        return self.rows.set_axis(
            [self.user, *(f"{name} of {self.user}" for name in self.rows.columns[1:])], axis=1
        )


def read_records(
    path: Path,
    layout: reading.Layout,
    of_events: bool,
    min_rating: float | None = None,
    time: str | None = None,
) -> Records:
    """Read ratings or events. In a file with no values every row is an event, whatever `min_rating` is."""
    grid = None
    if layout.wide:
        refuse("is for a long table, with a row for each event", time=time)
        grid = reading.read_wide(path, layout)
        rows, user = grid.to_long(), grid.row_key
    elif layout.id_column or layout.skip_columns:
        raise ValueError("--id-column and --skip-columns need --wide. For a long table, pass --columns.")
    else:
        rows, roles = (
            reading.read_events(path, layout, time) if of_events else reading.read_long(path, layout)
        )
        user = roles.names[0]
    values = rows.get("value", rows.get("rating"))
    if not of_events:
        _report_repeats(rows)
    elif values is not None:
        return Records(rows, rows[_are_events(path, layout, values, min_rating)], user, grid, min_rating)
    elif min_rating is not None:
        tell_curator(f"{path} has no ratings, so --min-rating does not apply to it.")
    return Records(rows, rows, user, grid)


def _report_repeats(ratings: pd.DataFrame) -> None:
    import numpy as np

    users = ratings["user"].cat
    items = ratings["item"].cat
    cells = np.sort(users.codes.to_numpy(np.int64) * len(items.categories) + items.codes.to_numpy())
    if n_repeats := np.count_nonzero(np.diff(cells) == 0):
        tell_curator(f"{n_repeats:,} ratings repeat a (user, item) pair. Each pair counts once, at its mean.")


def _are_events(path: Path, layout: reading.Layout, values: pd.Series, min_rating: float | None) -> pd.Series:
    if min_rating is None and (values < 0).any():
        raise ValueError(f"{path} has negative values. Pass --min-rating, the least that counts as an event.")
    kept = values > 0 if min_rating is None else values >= min_rating
    rule = "above 0" if min_rating is None else f"at least {min_rating:g}"
    if not kept.any() and not layout.private:
        raise ValueError(f"{path} has no events: no value is {rule}. Pass a lower --min-rating.")
    if not kept.all():
        tell_curator(f"{kept.sum():,} of {len(kept):,} rows of {path} are events, with a value {rule}.")
    return kept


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
    from npm_toolkit.data.limits import ITERATE_BYTES, require_host_memory

    if nodes is None:
        return reading.read_matrix(path, layout, key=key, person=person, by_row=by_row)
    sides = reading.read_nodes(nodes, layout.encoding)
    n_nodes = sum(map(len, sides))
    advice = "If the ids are large but few, list them in a file for --nodes. Or lower -k."
    require_host_memory(n_nodes * n_vectors * ITERATE_BYTES, f"A graph of {n_nodes:,} nodes", advice)
    return reading.read_edges(path, layout, sides, key)
