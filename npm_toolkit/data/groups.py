"""Which rows belong to one person."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from npm_toolkit.data.executor import is_dask
from npm_toolkit.data.frames import column_names, index_names, read_column, require_one_order, without_ids
from npm_toolkit.data.names import possible_ids, refuse_repeated_people
from npm_toolkit.data.ratings.ids import encode
from npm_toolkit.data.schema import Schema

_IDS = "__npm_toolkit_groups__"


@dataclass(frozen=True)
class Groups:
    """For each row, the number of its person. `column` is the name that the ids came under, if any."""

    places: np.ndarray
    n_people: int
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


def in_fixed_order(matrix: Any, groups: Any) -> tuple[Any, Any]:
    """Sort each partition of a Dask frame by person, as a shuffle orders its rows anew on every pass."""
    if groups is None or not (is_dask(matrix) and hasattr(matrix, "columns")):
        if is_dask(groups) and hasattr(groups, "divisions"):
            raise ValueError(
                "The rows of a Dask series have no fixed order, so they cannot be matched with those of X. "
                "Pass its frame as X, and the name of the column as groups."
            )
        return matrix, groups
    import dask.dataframe

    if not isinstance(groups, str):
        if not isinstance(groups, dask.dataframe.Series):
            raise ValueError(
                "The rows of a Dask frame have no fixed order, so groups must name one of its columns."
            )
        matrix = matrix.assign(**{_IDS: groups})
    elif groups not in matrix.columns:
        matrix = matrix.reset_index()
    column = groups if isinstance(groups, str) else _IDS
    pieces = [dask.delayed(_sorted)(piece, column) for piece in matrix.to_delayed()]
    fixed = dask.dataframe.from_delayed(pieces, meta=matrix, verify_meta=False)
    if isinstance(groups, str):
        return fixed, groups
    return fixed.drop(columns=_IDS), fixed[_IDS].rename(groups.name)


def _sorted(piece: pd.DataFrame, column: str) -> pd.DataFrame:
    return piece.iloc[encode(piece[column], "groups")[1].argsort(kind="stable")]


def read_groups(matrix: Any, groups: Any, n_rows: int) -> Groups:
    """Read one id for each row, or the column that `groups` names. Ids are matched as text."""
    if is_dask(groups):
        groups = groups.compute()  # Before its name is taken: a Dask array's name is a hash of its values.
    name = groups if isinstance(groups, str) else getattr(groups, "name", None)
    if isinstance(groups, str):
        groups = read_column(matrix, groups)
    if isinstance(groups, set | frozenset | dict):
        raise TypeError("groups must list one id for each row, in the order of the rows.")
    ids, places = encode(groups, "groups")
    if len(places) != n_rows:
        raise ValueError(f"groups has {len(places):,} ids for {n_rows:,} rows. Pass one id for each row.")
    if isinstance(groups, pd.Series) and isinstance(matrix, pd.DataFrame):
        _check_order(groups.index, matrix.index)
    return Groups(places, len(ids), None if name is None else str(name))


def _check_order(ours: pd.Index, theirs: pd.Index) -> None:
    if not ours.equals(theirs) and ours.isin(theirs).all():
        raise ValueError(
            "groups has the index of X in another order, so it is unclear whose row is whose. Pass "
            "groups.loc[X.index] to go by the index, or groups.to_numpy() to go by position."
        )
