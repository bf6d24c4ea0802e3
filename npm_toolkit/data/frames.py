"""Any table with named columns: a pandas, Polars, Arrow or Dask frame, or Parquet data."""

import os
import warnings
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from npm_toolkit.data.cells import column_ids, to_ids
from npm_toolkit.data.matrix.parquet_files import files_of, is_parquet, open_parquet, read_file, saved_index
from npm_toolkit.data.names import is_id_name
from npm_toolkit.notices import GuessedColumnWarning


def as_frame(data: Any) -> Any:
    """Return a Polars or Arrow frame as a pandas frame with Arrow's types. Anything else stays as it is."""
    if hasattr(data, "collect_schema") and hasattr(data, "collect"):
        data = data.collect()
    if (
        hasattr(data, "__arrow_c_stream__")
        and hasattr(data, "columns")
        and not isinstance(data, pd.DataFrame)
    ):
        return pa.table(data).to_pandas(types_mapper=pd.ArrowDtype)
    return data


def opened(data: Any) -> Any:
    """Open the path of a ``.npy`` file or of Parquet data, and apply `as_frame` to anything else."""
    if not isinstance(data, str | os.PathLike):
        return as_frame(data)
    path = Path(data)
    if path.suffix.lower() == ".npy":
        try:
            with np.errstate(over="ignore"):
                return np.lib.format.open_memmap(path, mode="r")
        except (ValueError, OverflowError, TypeError) as error:
            raise ValueError(f"{path} is damaged or is not an array of numbers ({error}).") from None
    if is_parquet(path):
        return open_parquet(path)
    raise ValueError(f"{path} is not a .npy file or Parquet data. Load it, and pass the matrix.")


def column_names(data: Any) -> list[Any] | None:
    """Return the columns of a frame or of Parquet data, less a saved index. Other matrices have none."""
    data = opened(data)
    if hasattr(data, "get_fragments"):
        index = saved_index(data)
        return [name for name in data.schema.names if name not in index]
    return list(data.columns) if hasattr(data, "columns") else None


def index_names(data: Any) -> list[Any]:
    """Return the names of an opened table's index."""
    if hasattr(data, "get_fragments"):
        return saved_index(data)
    names = getattr(data.index, "names", None) or [data.index.name]
    return [name for name in names if name is not None]


def read_column(data: Any, name: Hashable) -> Any:
    """Load one column of an opened table, or one level of its index. Parquet's cells come as `to_ids`."""
    if hasattr(data, "get_fragments"):
        each = [column_ids(name, read_file(*file)[0]) for file in files_of(data, [name])]
        return pa.chunked_array(each, pa.large_string())
    if name in data.columns:
        return data[name].compute() if hasattr(data, "compute") else data[name]
    index = data.index.compute() if hasattr(data, "compute") else data.index
    return index.get_level_values(name)


def require_one_order(data: Any) -> None:
    """Where no columns are declared, the first file of a folder must not decide their order for the rest."""
    if not hasattr(data := opened(data), "get_fragments"):
        return
    places = {name: at for at, name in enumerate(column_names(data) or ())}
    for file in data.get_fragments():
        order = [places[name] for name in file.physical_schema.names if name in places]
        if order != sorted(order):
            raise ValueError(f"{file.path} has its columns in another order than the first. Save all alike.")


def without_ids(names: Iterable[Hashable]) -> tuple[Hashable, ...]:
    """Return the columns that are data when none are declared."""
    names = list(names)
    ids = {name for name in names if isinstance(name, str) and is_id_name(name)}
    if ids:
        message = f"Columns that are named as ids are left out: {sorted(ids)}. Rename one that is data."
        warnings.warn(message, GuessedColumnWarning, stacklevel=2)
    return tuple(name for name in names if name not in ids)


def aligned_by_label(data: Any) -> Any:
    """Return a square frame's values, with its columns in the order of its rows if they have their labels."""
    if not isinstance(data := as_frame(data), pd.DataFrame) or data.shape[0] != data.shape[1]:
        return data
    rows = pd.Index(to_ids(data.index.to_flat_index()).to_pylist())
    columns = pd.Index(to_ids(data.columns.to_flat_index()).to_pylist())
    if rows.is_unique and rows.isin(columns).all():
        data = data.iloc[:, columns.get_indexer(rows)]
    return data.set_axis(range(len(rows)), axis="columns")
