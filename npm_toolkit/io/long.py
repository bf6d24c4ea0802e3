"""Tables with one record a line: ratings, pairs and lists of ids."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from npm_toolkit.data.roles import RATING_ROLES, WHOLE_NAMES, Roles, find_roles, meaning, says_time, simplify
from npm_toolkit.io.cells import is_number, is_word
from npm_toolkit.io.layout import Layout
from npm_toolkit.io.sources import Tidy
from npm_toolkit.io.table import Table, heads_numbers, read_table
from npm_toolkit.io.times import holds_dates, holds_times
from npm_toolkit.io.values import read_ids, read_numbers

# With no names to go by, only a timestamp or a weight may follow the columns that are wanted.
MAX_UNNAMED_COLUMNS = 4
_FOR_EVENTS = "For events with no rating, such as clicks, use complete --implicit."


def read_long(path: Path, layout: Layout) -> tuple[pd.DataFrame, Roles]:
    """Return the columns user, item and rating (ids as categories of strings), and which the file's were."""
    table, found = read_roles(path, layout, RATING_ROLES)
    columns = list(found.positions)
    # Large numbers are taken at their word where a name or a flag calls them ratings.
    vouched = (layout.columns and not says_time(found.names[2])) or meaning(found.names[2]).role == "rating"
    if holds_dates(table, columns[2]) or (not vouched and holds_times(table, columns[2])):
        raise ValueError(
            f"{path}: column {table.label(columns[2])} holds times, not ratings. "
            f"Pass --columns to say where the ratings are. {_FOR_EVENTS}"
        )
    values = read_numbers(table, columns[2:], (), "Fix it, or pass --missing {} to skip such rows.")[:, 0]
    known = ~np.isnan(values)
    if not known.any():
        raise ValueError(f"{path} has no ratings: --missing matches them all.")
    if not known.all():
        table.notes.append(f"{(~known).sum():,} rows skipped as missing")
        table, values = replace(table, rows=table.rows.rows(known)), values[known]
    users, items = read_ids(table, columns[0], "user"), read_ids(table, columns[1], "item")
    table.report([describe_ratings(values, len(users.categories), len(items.categories))])
    return pd.DataFrame({"user": users, "item": items, "rating": values}), found


def describe_ratings(values: np.ndarray, n_users: int, n_items: int) -> str:
    return (
        f"{len(values):,} ratings from {values.min():g} to {values.max():g}, "
        f"by {n_users:,} users of {n_items:,} items"
    )


def read_pairs(path: Path, layout: Layout) -> pd.DataFrame:
    """Return the columns user and item."""
    table, found = read_roles(path, layout, ("user", "item"))
    users, items = found.positions
    table.report([f"{len(table.rows):,} pairs"])
    return pd.DataFrame({"user": read_ids(table, users, "user"), "item": read_ids(table, items, "item")})


def read_id_list(path: Path, role: str, encoding: str | None) -> pd.Categorical:
    """Return the ids in the column named for `role`, or else in the first."""
    aliases = WHOLE_NAMES[role] | {"id"}

    def is_header(row: list[str], below: list[list[str]]) -> bool:
        all_numbers = all(is_number(other[0]) for other in below) and len(below) > 1
        return any(simplify(cell) in aliases for cell in row) or (all_numbers and is_word(row[0]))

    table = read_table(path, Layout(encoding=encoding), is_header, one_column_is_fine=True)
    column = (table.named(WHOLE_NAMES[role]) or table.named(aliases) or table.columns_in_use())[0]
    ids = read_ids(table, column, role)
    table.report([f"{len(ids.categories):,} distinct {role}s in column {table.label(column)}"])
    return ids


def read_roles(
    path: Path, layout: Layout, roles: tuple[str, ...], tidy: Tidy | None = None
) -> tuple[Table, Roles]:
    """Return a table, and which of its columns play these roles."""
    given = layout.columns[: len(roles)]
    if given and len(given) < len(roles):
        events = f" {_FOR_EVENTS}" if "rating" in roles else ""
        raise ValueError(f"--columns needs {len(roles)} columns for {path}: {','.join(roles)}.{events}")
    given_names = {simplify(name) for name in given if not name.isdecimal()}
    known = given_names.union(*(WHOLE_NAMES[role] for role in roles))

    def is_header(row: list[str], below: list[list[str]]) -> bool:
        if sum(simplify(cell) in known for cell in row) >= 2:
            return True
        # Many nouns suggest a role, so a record such as "Critic,Beer,4" must not pass for names.
        if len({meaning(cell, roles).role for cell in row} & {*roles}) >= 2 and all(
            map(is_word, filter(None, row))
        ):
            return True
        # A first record such as "ann,Heat,good" is all words too, but its ids come again.
        recurs = any(cell and cell == other[column] for other in below for column, cell in enumerate(row))
        # Nor is a record whose rating is missing a header: its user's id would be named in a receipt.
        return heads_numbers(row, below) and not recurs and sum(map(bool, row)) >= len(roles)

    table = read_table(path, layout, is_header, tidy=tidy)
    pinned = [table.column(name, "--columns") for name in given]
    columns, guessed = (pinned, False) if pinned else _find_columns(table, roles)
    if len(set(columns)) < len(columns):
        raise ValueError(f"--columns {','.join(given)} names one column twice.")
    table.notes.append(
        ", ".join(f"{role} = column {table.label(c)}" for role, c in zip(roles, columns, strict=True))
    )
    return table, Roles(tuple(columns), tuple(map(table.name, columns)), guessed)


def _find_columns(table: Table, roles: tuple[str, ...]) -> tuple[list[int], bool]:
    """Return the columns, and whether the user's is a guess. The cells may speak against going by order."""
    in_use = table.columns_in_use()
    if table.names is None:
        columns, spare = in_use[: len(roles)], in_use[len(roles) :]
        if len(roles) <= len(in_use) <= MAX_UNNAMED_COLUMNS and is_plausible(table, columns, spare):
            return columns, "user" in roles
    elif found := find_roles([table.names[column] for column in in_use], roles):
        columns = [in_use[at] for at in found.positions]
        all_named = tuple(meaning(name, roles).role for name in found.names) == roles
        if all_named or is_plausible(table, columns, []):
            return columns, found.guessed
    no_rating = len(in_use) == 2 or any(holds_times(table, column) for column in in_use[:8])
    events = f" {_FOR_EVENTS}" if "rating" in roles and no_rating else ""
    wide = ", or --wide if each item has a column" if "rating" in roles else ""
    raise ValueError(
        f"{table.path}: cannot tell which of the {table.listed(in_use)} are "
        f"{', '.join(roles)}. Pass --columns with their names or positions, in that order{wide}.{events}"
    )


def is_plausible(table: Table, columns: list[int], spare: list[int]) -> bool:
    """Ids are not fractions, and ratings are smaller than a timestamp that follows them."""

    def numbers(column: int) -> np.ndarray:
        cells = pd.Series(table.sample(column)).str.replace(",", ".")
        return pd.to_numeric(cells, errors="coerce").dropna().to_numpy(float)

    if any((numbers(column) % 1 > 0).any() for column in columns[:2]):
        return False
    if len(columns) == 3 and table.names and not table.named(WHOLE_NAMES["item"] | WHOLE_NAMES["rating"]):
        # With a line for each user and numbers in both other columns, this is a wide table of two items.
        one_line_each = len(table.rows.block(columns[:1]).unique()) == len(table.rows)
        if one_line_each and len(numbers(columns[1])):
            return False
    if len(columns) < 3 or not spare or not len(numbers(spare[0])):
        return True
    return np.abs(numbers(columns[2])).max(initial=0) < np.abs(numbers(spare[0])).max()
