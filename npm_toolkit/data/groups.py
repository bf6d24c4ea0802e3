"""Which rows belong to one person."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from npm_toolkit.data.matrix.inputs import column_names, open_path
from npm_toolkit.data.ratings.ids import encode
from npm_toolkit.data.schema import Schema
from npm_toolkit.runtime.executor import is_dask


@dataclass(frozen=True)
class Groups:
    """For each row, how many rows its person has. `column` is the name that the ids came under, if any."""

    sizes: np.ndarray
    n_people: int
    column: str | None


def without_group_column(matrix: Any, groups: Any, schema: Schema) -> Schema:
    """Leave the column that `groups` names out of the data."""
    if not isinstance(groups, str):
        return schema
    if (names := column_names(matrix)) is None:
        raise ValueError(f"groups={groups!r} names a column, and X has no names. Pass one id for each row.")
    Schema((groups,)).check(names)
    if groups in schema.columns:
        raise ValueError(f"Column {groups!r} stands for the person, so it cannot be data too.")
    if schema.numeric is not None:
        return schema
    return replace(
        schema, numeric=tuple(name for name in names if name != groups and name not in schema.levels)
    )


def read_groups(matrix: Any, groups: Any, n_rows: int) -> Groups:
    """Read one id for each row, or the column that `groups` names. Ids are matched as text."""
    if isinstance(groups, str):
        table = open_path(matrix)
        if hasattr(table, "get_fragments"):
            # With Arrow's types, whole numbers past 2⁵³ stay distinct.
            table = table.to_table([groups]).to_pandas(types_mapper=pd.ArrowDtype, ignore_metadata=True)
        groups = table[groups]
    if is_dask(groups):
        groups = groups.compute()
    if isinstance(groups, set | frozenset | dict):
        raise TypeError("groups must list one id for each row, in the order of the rows.")
    ids, places = encode(groups, "groups")
    if len(places) != n_rows:
        raise ValueError(f"groups has {len(places):,} ids for {n_rows:,} rows. Pass one id for each row.")
    if isinstance(groups, pd.Series) and isinstance(matrix, pd.DataFrame):
        _check_order(groups.index, matrix.index)
    name = getattr(groups, "name", None)
    return Groups(np.bincount(places)[places], len(ids), None if name is None else str(name))


def _check_order(ours: pd.Index, theirs: pd.Index) -> None:
    if not ours.equals(theirs) and ours.isin(theirs).all():
        raise ValueError(
            "groups has the index of X in another order, so it is unclear whose row is whose. Pass "
            "groups.loc[X.index] to go by the index, or groups.to_numpy() to go by position."
        )
