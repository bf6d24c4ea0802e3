"""Which rows belong to one person."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from npm_toolkit.data.executor import is_dask
from npm_toolkit.data.frames import column_names, index_names, read_column, require_one_order, without_ids
from npm_toolkit.data.names import possible_ids, refuse_repeated_people
from npm_toolkit.data.ratings.ids import TEXT, encode
from npm_toolkit.data.schema import Schema


@dataclass(frozen=True)
class Groups:
    """For each row, the number of its person. `column` is the name that the ids came under, if any.

    Dask may order its rows anew on every pass, so it has no `people`: each task reads the `column` itself.
    """

    people: np.ndarray | None
    column: str | None


def declared_groups(matrix: Any, groups: Any, schema: Schema) -> tuple[Any, Schema]:
    """Return the groups, or None for one person a row, and the schema without the column of groups.

    With no `groups`, any id that repeats stops the call. False says that single rows are meant.
    """
    names = column_names(matrix)
    if schema.numeric is None:
        require_one_order(matrix)
    if groups is None and names is not None:
        for name in possible_ids({*names, *index_names(matrix)} - {*schema.levels}):
            refuse_repeated_people(name, read_column(matrix, name))
    if not isinstance(groups, str):
        return None if groups is False else groups, schema
    if names is None:
        raise ValueError(f"groups={groups!r} names a column, and X has no names. Pass one id for each row.")
    Schema((groups,)).check(names if groups in names else [*names, *index_names(matrix)])
    if groups in schema.columns:
        raise ValueError(f"Column {groups!r} stands for the person, so it cannot be data too.")
    if schema.numeric is None:
        others = (name for name in names if name != groups and name not in schema.levels)
        schema = replace(schema, numeric=without_ids(others))
    return groups, schema


def read_groups(matrix: Any, groups: Any) -> Groups:
    """Read one id for each row, or the column that `groups` names. Ids are matched as text."""
    if is_dask(matrix) and isinstance(groups, str):
        return Groups(None, groups)
    if is_dask(matrix) or is_dask(groups):
        raise ValueError(
            "Dask's rows have no fixed order, so a separate list of ids cannot be matched with them. "
            "Pass a Dask frame that holds the ids as X, and the name of that column as groups."
        )
    name = groups if isinstance(groups, str) else getattr(groups, "name", None)
    if isinstance(groups, str):
        groups = read_column(matrix, groups)
    if isinstance(groups, set | frozenset | dict):
        raise TypeError("groups must list one id for each row, in the order of the rows.")
    if isinstance(groups, pd.Series) and isinstance(matrix, pd.DataFrame):
        _check_order(groups.index, matrix.index)
    return Groups(encode(groups, "groups")[1], None if name is None else str(name))


def row_counts(people: np.ndarray) -> np.ndarray:
    """Return for each row the number of rows that its person has."""
    return np.bincount(people).astype(np.float64)[people]


def shuffled_by_person(frame: Any, column: str, schema: Schema) -> Any:
    """Bring each person's rows of a Dask frame into one partition: the schema's columns, and then the id.

    Cells are converted first, as a shuffle would find a common type for the partitions that it joins.
    """
    width = len(schema.columns)
    meta = dict.fromkeys(range(width), np.float64) | {width: TEXT}
    converted = frame.map_partitions(partial(_with_text_ids, column, schema), meta=meta)
    # The task-based shuffle recomputes just what a lost worker held.
    return converted.shuffle([width], shuffle_method="tasks")


def _with_text_ids(column: str, schema: Schema, partition: pd.DataFrame) -> pd.DataFrame:
    ids, people = encode(read_column(partition, column), "groups")
    cells = schema.stored(partition)
    converted = pd.DataFrame(cells if isinstance(cells, np.ndarray) else cells.toarray(), dtype=np.float64)
    converted[converted.shape[1]] = ids.text[people]
    return converted


def _check_order(ours: pd.Index, theirs: pd.Index) -> None:
    if not ours.equals(theirs) and ours.isin(theirs).all():
        raise ValueError(
            "groups has the index of X in another order, so it is unclear whose row is whose. Pass "
            "groups.loc[X.index] to go by the index, or groups.to_numpy() to go by position."
        )
