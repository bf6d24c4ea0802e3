"""Tables with one event a line: a user, an item, and perhaps a count, a rating or a time."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from npm_toolkit.data.roles import WHOLE_NAMES, Roles, event_roles, meaning, says_time, simplify
from npm_toolkit.io.cells import is_word
from npm_toolkit.io.layout import Layout
from npm_toolkit.io.long import MAX_UNNAMED_COLUMNS, is_plausible
from npm_toolkit.io.shown import shown
from npm_toolkit.io.table import Table, heads_numbers, read_table
from npm_toolkit.io.times import holds_dates, holds_times
from npm_toolkit.io.values import read_ids, read_numbers

_ROLES = ("user", "item", "value")


def read_events(path: Path, layout: Layout, *, private: bool = False) -> tuple[pd.DataFrame, Roles]:
    """Return the columns user, item and, if the file has counts or ratings, value; and which the file's were.

    A `private` run publishes the user column's name, so it stops at a first row that may or may not be data.
    """
    given = layout.columns
    if len(given) not in (0, 2, 3):
        raise ValueError(f"--columns needs two or three columns for {path}: user,item or user,item,value.")
    table = read_table(path, layout, partial(_is_header, given=given, private=private))
    pinned = [table.column(name, "--columns") for name in given]
    if len(set(pinned)) < len(pinned):
        raise ValueError(f"--columns {','.join(given)} names one column twice.")
    columns, guessed = (pinned, False) if pinned else _find_columns(table)
    if len(columns) == 3 and holds_times(table, columns[2]):
        table.notes.append(f"column {table.label(columns.pop())} ignored, as it holds times")
    table.notes.append(
        ", ".join(f"{role} = column {table.label(c)}" for role, c in zip(_ROLES, columns, strict=False))
    )
    values = {}
    if len(columns) == 3:
        advice = (
            "Fix it, pass --missing {} to skip such rows, or leave the column out with --columns USER,ITEM."
        )
        numbers = read_numbers(table, columns[2:], (), advice)[:, 0]
        known = ~np.isnan(numbers)
        if not known.any():
            raise ValueError(f"{path} has no events: --missing matches them all.")
        if not known.all():
            table.notes.append(f"{(~known).sum():,} rows skipped as missing")
        table, values = replace(table, rows=table.rows.rows(known)), {"value": numbers[known]}
    users, items = read_ids(table, columns[0], "user"), read_ids(table, columns[1], "item")
    table.report(
        [f"{len(users):,} rows, by {len(users.categories):,} users of {len(items.categories):,} items"]
    )
    roles = Roles(tuple(columns), tuple(map(table.name, columns)), guessed)
    return pd.DataFrame({"user": users, "item": items, **values}), roles


def _is_header(row: list[str], below: list[list[str]], given: tuple[str, ...], private: bool) -> bool | None:
    """Events may be all words, so the cells below a row say less than they do for ratings."""
    cells = [cell for cell in row if cell]
    asked = {simplify(name) for name in given if not name.isdecimal()}
    if len(asked & set(map(simplify, cells))) >= 2:
        return True
    if len(cells) < 2 or not all(map(is_word, cells)):
        return False
    plain = [any(simplify(cell) in WHOLE_NAMES[role] | asked for cell in cells) for role in ("user", "item")]
    if all(plain):
        return True
    columns = [(cell, [other[at] for other in below]) for at, cell in enumerate(row) if cell]
    if any(cell in column for cell, column in columns):
        return False
    named = [m for m in map(meaning, cells) if m.role in ("user", "item")]
    both = len({m.role for m in named}) == 2
    # "Critic,Beer" may be a record, and "visitor_id,track" is not.
    if both and (any(m.form != "bare" for m in named) or any(map(says_time, cells))):
        return True
    above_numbers = heads_numbers(row, below)
    if above_numbers and (both or any(m.role == "user" and m.form == "id" for m in named)):
        return True
    if not above_numbers and any(_has_digit(cell) and all(map(_has_digit, rest)) for cell, rest in columns):
        return False
    if private or both:
        return None
    return above_numbers


def _has_digit(cell: str) -> bool:
    return any(map(str.isdigit, cell))


def _find_columns(table: Table) -> tuple[list[int], bool]:
    """Return the columns, and whether the user's is a guess."""
    in_use = table.columns_in_use()
    if table.names is None:
        kept = [column for column in in_use if not holds_dates(table, column)]
        kept = kept[:2] + [column for column in kept[2:] if not holds_times(table, column)]
        if len(kept) in (2, 3) and len(in_use) <= MAX_UNNAMED_COLUMNS and is_plausible(table, kept[:2], []):
            table.notes.extend(
                f"column {table.label(c)} ignored, as it holds times" for c in in_use if c not in kept
            )
            return kept, True
    else:
        try:
            found = event_roles([table.names[column] for column in in_use])
        except ValueError:
            pass  # Its advice is for a data frame.
        else:
            kept = [in_use[at] for at in found.positions]
            if len(kept) == 2:
                kept += _count_column(table, found, [column for column in in_use if column not in kept])
            if others := [table.label(column) for column in in_use if column not in kept]:
                table.notes.append(f"left out column {', '.join(others)}")
            return kept, found.guessed
    raise ValueError(
        f"{table.path}: cannot tell which of the {table.listed(in_use)} are user and item. "
        "Pass --columns with their names or positions, in that order, then any count or rating."
    )


def _count_column(table: Table, found: Roles, spare: list[int]) -> list[int]:
    """Return the column named as a count or rating, if any. To drop it would make events of its zeros."""
    named = [column for column in spare if table.names and table.names[column]]
    counts = [
        column
        for column in named
        if meaning(table.name(column)).role not in ("user", "item")
        and len(event_roles(["user", "item", table.name(column)]).positions) == 3
    ]
    if len(counts) > 1:
        raise ValueError(
            f"{table.path}: any of the {table.listed(counts)} could hold the counts. "
            f"Pass --columns {','.join(map(shown, found.names))} followed by one of them, or by none."
        )
    return counts
