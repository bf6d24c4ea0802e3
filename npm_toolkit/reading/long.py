"""Tables with one record a line: ratings, events, pairs and lists of ids."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from npm_toolkit.data.names import is_id_name, simplify
from npm_toolkit.reading.layout import Layout
from npm_toolkit.reading.outline import Header
from npm_toolkit.reading.roles import (
    RATING_ROLES,
    Roles,
    event_roles,
    find_roles,
    names_count,
    role_of,
    says_time,
)
from npm_toolkit.reading.sources import read_table
from npm_toolkit.reading.spelling import DATE_OR_TIME, is_number, is_word
from npm_toolkit.reading.table import Table, read_ids, read_numbers

# The only names that say who is protected.
USER_NAMES = ("user", "userid")
_PAIRS = ("user", "item")
# With no names to go by, only one column, a timestamp or a weight, may follow the rating.
_MAX_UNNAMED_COLUMNS = len(RATING_ROLES) + 1
_FOR_EVENTS = "For events with no rating, such as clicks, use complete --implicit."
# Unix time from 1995 to 2065, in seconds or their thousandths, millionths or billionths.
_UNIX_TIME = re.compile(r"([89]|[12]\d)\d{8}(\d{3}){0,3}([.,]\d+)?")
_FRACTION = re.compile(r"-?\d*[.,]\d*[1-9]\d*")


def read_long(path: Path, layout: Layout) -> tuple[pd.DataFrame, Roles]:
    """Return the columns user, item and rating (ids as categories of strings), and which the file's were."""
    table = read_table(path, layout, role_header(layout, RATING_ROLES))
    roles = find_columns(table, RATING_ROLES)
    column = roles.positions[2]
    name = roles.names[2]
    # Numbers as large as Unix times pass as ratings if the column's name or --columns says so.
    vouched = (layout.columns and not says_time(name)) or role_of(name) == "rating"
    if _all_match(table, column, DATE_OR_TIME) or (not vouched and _holds_times(table, column)):
        raise ValueError(
            f"{path}: column {table.label(column)} holds times, not ratings. "
            f"Pass --columns to say where the ratings are. {_FOR_EVENTS}"
        )
    return _records(table, roles, RATING_ROLES), roles


def read_events(path: Path, layout: Layout, time: str | None = None) -> tuple[pd.DataFrame, Roles]:
    """Return the columns user, item and perhaps value (a count or rating), and which the file's were.

    With `time`, the name or position of a column, its cells come along as the column time.
    """
    if len(layout.columns) not in (0, 2, 3):
        raise ValueError(f"--columns needs two or three columns for {path}: user,item or user,item,value.")
    table = read_table(
        path, layout, role_header(layout, RATING_ROLES if len(layout.columns) == 3 else _PAIRS)
    )
    when = None if time is None else table.find(time, "--time")[0]
    roles = _given_columns(table, layout.columns) if layout.columns else _event_columns(table, when)
    if when in roles.positions:
        raise ValueError(
            f"--time and --columns both name column {table.label(when)}. Take it out of --columns."
        )
    for column in roles.positions[2:] if layout.columns else roles.positions[1:]:
        is_value = column not in roles.positions[:2]
        if _holds_times(table, column, unix=is_value):
            raise ValueError(
                f"{path}: column {table.label(column)} holds times, not {'counts' if is_value else 'items'}. "
                f"If the user and the item are right, pass --columns {table.argument(roles.positions[:2])}."
            )
    return _records(table, roles, ("user", "item", "value"), when), roles


def read_pairs(path: Path, layout: Layout) -> pd.DataFrame:
    """Return the columns user and item."""
    table = read_table(path, layout, role_header(layout, _PAIRS))
    return _records(table, find_columns(table, _PAIRS), _PAIRS)


def read_id_list(path: Path, role: str, encoding: str | None) -> pd.Categorical:
    """Return the ids in the column named for `role`, or else in the first. Such a list is public."""
    roles = RATING_ROLES if role in RATING_ROLES else (role,)

    def names_role(cell: str) -> bool:
        return role_of(cell, roles) == role or simplify(cell) == "id"

    def is_header(row: list[str], below: list[list[str]]) -> bool:
        above_numbers = len(below) > 1 and all(is_number(other[0]) for other in below)
        return any(map(names_role, row)) or (above_numbers and is_word(row[0]))

    header = Header(lambda _: False, is_header, splits_at_spaces=False)
    table = read_table(path, Layout(encoding=encoding), header)
    named = [column for column, name in enumerate(table.names or ()) if names_role(name)]
    # "movieId" comes before "movie title", and both before a bare "id".
    named.sort(key=lambda column: (simplify(table.name(column)) == "id", not is_id_name(table.name(column))))
    column = (named or _columns_in_use(table))[0]
    ids = read_ids(table, column, role)
    table.report(f"{len(ids.categories):,} distinct {role}s in column {table.label(column)}")
    return ids


def role_header(layout: Layout, roles: tuple[str, ...]) -> Header:
    """Know a header by the names in --columns, or by those of the roles."""
    given = set(map(simplify, layout.column_names))
    known = RATING_ROLES if "user" in roles else roles

    def holds_names(row: list[str]) -> bool:
        folded = {simplify(cell) for cell in row if cell}
        if given:
            return given <= folded and len(folded) > 1
        n_roles = len({role_of(cell, known) for cell in row} - {None})
        if folded.isdisjoint(USER_NAMES):
            return n_roles > 1 and not any(map(is_number, row))
        return n_roles > 1 or (len(folded) > 1 and not any(map(is_number, row)))

    def is_header(row: list[str], below: list[list[str]]) -> bool | None:
        """This decides only whether one line is skipped. A private run publishes no name from that line."""
        filled = [cell for cell in row if cell]
        all_words = all(is_word(cell) and cell not in layout.missing for cell in filled)
        if len(filled) < len(roles) or not all_words:
            return False
        if layout.private and "rating" not in roles:
            return None
        pairs = [pair for other in below for pair in zip(row, other, strict=False) if all(pair)]
        if any(name == cell for name, cell in pairs):
            return False
        return "rating" in roles or any(is_number(cell) for _, cell in pairs)

    return Header(holds_names, is_header, names=layout.column_names)


def find_columns(table: Table, roles: tuple[str, ...]) -> Roles:
    """Return the columns of these roles: by --columns, by name or, unless a person is protected, by order."""
    if given := table.layout.columns:
        if len(given) < len(roles):
            events = _FOR_EVENTS if "rating" in roles else ""
            raise ValueError(
                f"--columns needs {len(roles)} columns for {table.path}: {','.join(roles)}. {events}"
            )
        return _given_columns(table, given[: len(roles)])
    in_use = _columns_in_use(table)
    columns = in_use[: len(roles)] if len(roles) <= len(in_use) <= _MAX_UNNAMED_COLUMNS else []
    if table.names:
        found = find_roles([table.name(column) for column in in_use], roles)
        columns = [in_use[at] for at in found.positions] if found else []
    return _confirmed(table, columns, roles)


def _given_columns(table: Table, given: tuple[str, ...]) -> Roles:
    columns, names = zip(*(table.find(name, "--columns") for name in given), strict=True)
    if len(set(columns)) < len(columns):
        raise ValueError(f"--columns {','.join(given)} names one column twice.")
    return Roles(columns, names)


def _columns_in_use(table: Table) -> list[int]:
    if table.names:
        return [column for column, name in enumerate(table.names) if name]
    return [column for column in range(table.width) if table.layout.private or any(table.sample(column))]


def _event_columns(table: Table, when: int | None) -> Roles:
    in_use = [column for column in _columns_in_use(table) if column != when]
    if not table.names:
        # A private run only suggests these columns.
        columns = [column for column in in_use if not _all_match(table, column, DATE_OR_TIME)]
        columns[2:] = [column for column in columns[2:] if not _holds_times(table, column)]
        fits = len(columns) in (2, 3) and len(in_use) <= _MAX_UNNAMED_COLUMNS
        return _confirmed(table, columns if fits else [], _PAIRS)
    try:
        columns = [in_use[at] for at in event_roles([table.name(column) for column in in_use]).positions[:2]]
    except ValueError:
        return _confirmed(table, [], _PAIRS)
    # If a column of counts were ignored, its rows with a count of 0 would become events.
    counts = [column for column in in_use if column not in columns and names_count(table.name(column))]
    if len(counts) > 1:
        raise ValueError(
            f"{table.path}: any of the columns {', '.join(map(table.label, counts))} could hold the counts. "
            f"Pass --columns {table.argument(columns)} followed by one of them, or by none."
        )
    return _confirmed(table, columns + counts, _PAIRS)


def _confirmed(table: Table, columns: list[int], roles: tuple[str, ...]) -> Roles:
    """Return columns that no flag gave, unless the cells speak against them or a private run must ask."""
    names = [table.name(column) for column in columns]
    known = RATING_ROLES if "user" in roles else roles
    all_named = tuple(role_of(name, known) for name in names[: len(roles)]) == roles
    if not columns or not (all_named or _is_plausible(table, columns)):
        in_use = _columns_in_use(table)
        wide = f", or --wide if each item has a column. {_FOR_EVENTS}" if "rating" in roles else "."
        raise ValueError(
            f"{table.path}: cannot tell which of the {len(in_use)} columns "
            f"({', '.join(map(table.label, in_use[:8]))}; {table.notes[0]}) are {', '.join(roles)}. "
            f"Pass --columns with their names or positions, in that order{wide}"
        )
    if table.layout.private and "user" in roles and simplify(names[0]) not in USER_NAMES:
        raise ValueError(
            f"{table.path}: a private run must be told who is protected. If the people are in column "
            f"{table.label(columns[0])}, pass --columns {table.argument(columns)}. "
            "Ids in the second of these may be published."
        )
    table.require_fixed_columns()
    return Roles(tuple(columns), tuple(names))


def _is_plausible(table: Table, columns: list[int]) -> bool:
    """Say whether the cells allow columns that were taken by their order."""
    users, items, *ratings = map(table.sample, columns)
    if any(map(_FRACTION.fullmatch, users + items)):
        return False
    if not ratings or not users:
        return True
    if table.names:
        # With a line for each user and numbers in both other columns, this is a wide table of two items.
        is_named = any(role_of(table.name(column)) for column in columns[1:])
        return is_named or len(set(users)) < len(users) or not all(map(is_number, items))
    # Numbers that follow the ratings could be the ratings, unless they are times.
    spare = [column for column in _columns_in_use(table) if column not in columns]
    return all(
        _holds_times(table, column) or not any(map(is_number, table.sample(column))) for column in spare
    )


def _holds_times(table: Table, column: int, unix: bool = True) -> bool:
    return (
        says_time(table.name(column))
        or _all_match(table, column, DATE_OR_TIME)
        or (unix and _all_match(table, column, _UNIX_TIME))
    )


def _all_match(table: Table, column: int, pattern: re.Pattern[str]) -> bool:
    cells = [cell for cell in table.sample(column) if cell]
    return bool(cells) and all(map(pattern.fullmatch, cells))


def _records(table: Table, roles: Roles, names: tuple[str, ...], when: int | None = None) -> pd.DataFrame:
    """Return the user, the item and any third column under these names, and column `when` as time."""
    columns = dict(zip(names, roles.positions, strict=False))
    table.notes.append(", ".join(f"{name} = column {table.label(at)}" for name, at in columns.items()))
    values: dict[str, Any] = {}
    if len(columns) == 3:
        advice = "Fix it, or pass --missing {cell} to skip such rows."
        allow_missing = bool(table.layout.missing)
        numbers = read_numbers(table, roles.positions[2:], advice, allow_missing=allow_missing)[:, 0]
        known = ~np.isnan(numbers)
        if not known.all():
            if not known.any() and not table.layout.private:
                raise ValueError(f"{table.path} has no {names[2]}s: all are missing.")
            table.notes.append(f"{(~known).sum():,} rows skipped as missing")
            table = table.only(known, [*roles.positions[:2], *([] if when is None else [when])])
            numbers = numbers[known]
        values = {names[2]: numbers}
    users = read_ids(table, columns["user"], "user")
    items = read_ids(table, columns["item"], "item")
    count = describe_values(numbers, names[2]) if values else f"{len(users):,} rows"
    table.report(f"{count}, by {len(users.categories):,} users of {len(items.categories):,} items")
    if when is not None:
        values["time"] = pd.arrays.ArrowExtensionArray(_time_cells(table, when))
    return pd.DataFrame({"user": users, "item": items, **values}, copy=False)


def _time_cells(table: Table, column: int) -> pa.ChunkedArray:
    """Return times in their stored type if all Parquet files share it. As text they are 20 times slower."""
    each = [file.cells([column])[0] for file in table.files([column])] if table.on_disk else []
    if len({cells.type for cells in each}) != 1:
        return table.cells([column])[0]
    return pa.chunked_array([chunk for cells in each for chunk in cells.chunks])


def describe_values(values: np.ndarray, what: str) -> str:
    if not (count := np.count_nonzero(~np.isnan(values))):
        return f"no {what}s"
    return f"{count:,} {what}s from {np.nanmin(values):g} to {np.nanmax(values):g}"
