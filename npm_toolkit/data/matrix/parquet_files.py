"""Open a Parquet file or folder as one table, and read each of its files by that file's own schema."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.dataset as ds

# These formats keep superseded files beside current ones, and record which is which in such a place.
_TABLE_FORMATS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi", "metadata/*.metadata.json": "Iceberg"}
# What file managers leave in a folder. Arrow skips names that start with "." or "_" by itself.
_NOT_DATA = ("desktop.ini", "thumbs.db")
_SCAN = ds.ParquetFragmentScanOptions(pre_buffer=False, page_checksum_verification=True)


def is_parquet(path: Path) -> bool:
    """Say whether a path is a folder, or is named like x.parquet or x.parquet.gzip."""
    return path.is_dir() or bool({".parquet", ".pq"} & {suffix.lower() for suffix in path.suffixes[-2:]})


def open_parquet(path: Path) -> ds.FileSystemDataset:
    """Open a file, or a folder with part.2 before part.10. Subfolders named key=value give columns.

    The result's schema has names and no types, so that no file can change how another is read.
    """
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    root = path.resolve()
    _refuse_table_formats(root)
    try:
        # With a schema given, listing the files reads none of them.
        listed = ds.dataset(root, pa.schema([]), format="parquet").files
        files = sorted((file for file in listed if Path(file).name.lower() not in _NOT_DATA), key=_natural)
        if not files:
            raise ValueError(f"{path} holds no Parquet files.")
        headers = [file.physical_schema.names for file in ds.dataset(files, format="parquet").get_fragments()]
        if any(len(set(names)) < len(names) for names in headers):
            raise ValueError(f"{path} gives two columns one name. Rename one of them.")
        keys = _folder_columns(Path(file).relative_to(root).parent for file in files)
        schema = pa.schema({name: pa.null() for names in headers for name in names} | keys)
        folders = ds.partitioning(pa.schema(keys), flavor="hive") if keys else None
        return ds.dataset(files, schema, "parquet", partitioning=folders, partition_base_dir=root.as_posix())
    except pa.ArrowException as error:
        raise ValueError(f"Cannot read {path}: {error}") from None


def files_of(data: ds.FileSystemDataset, names: Sequence[Any]) -> Iterator[tuple[Any, pa.Schema]]:
    """Yield each file that has rows, with these columns as it stores them or as its folders give them."""
    for file in data.get_fragments():
        if file.metadata.num_rows:
            keys = ds.get_partition_keys(file.partition_expression)
            stored = {key: data.schema.field(key) for key in keys if key in data.schema.names}
            stored |= {field.name: field for field in file.physical_schema}
            if missing := [name for name in names if name not in stored]:
                raise ValueError(
                    f"{file.path} has no column {missing[0]!r}. Every file must hold every column."
                )
            yield file, pa.schema(stored[name] for name in names)


def read_file(file: Any, stored: pa.Schema, columns: list[Any] | None = None) -> pa.Table:
    """Decode a file, or one of its row groups, and refuse it by name if a page is damaged."""
    n_rows = sum(group.num_rows for group in file.row_groups)
    try:
        table = file.to_table(stored, columns=columns, batch_size=max(n_rows, 1), fragment_scan_options=_SCAN)
        table.validate(full=True)
        if len(table) != n_rows:
            raise OSError(f"it holds {len(table):,} of {n_rows:,} rows")
    except (pa.ArrowInvalid, pa.ArrowIndexError, OSError) as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"{file.path} is damaged ({cause}). Write it again, or remove it.") from None
    return table


def saved_index(data: ds.FileSystemDataset) -> list[str]:
    """Return the columns in which pandas or Dask stored a frame's index."""
    roles: dict[str, bool] = {}
    for file in data.get_fragments():
        index = (file.physical_schema.pandas_metadata or {}).get("index_columns", [])
        for name in file.physical_schema.names:
            if roles.setdefault(name, name in index) != (name in index):
                raise ValueError(
                    f"Column {name!r} is the index of only some files (see {file.path}). Save all alike."
                )
    return [name for name in data.schema.names if roles.get(name)]


def _natural(file: str) -> tuple[list[Any], str]:
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"(\d+)", file))], file


def _refuse_table_formats(root: Path) -> None:
    """Refuse versioned tables and their subfolders, where a person's row may be stored several times."""
    if not root.is_dir():
        return
    for pattern, name in _TABLE_FORMATS.items():
        if any(root.rglob(pattern)) or any(any(parent.glob(pattern)) for parent in root.parents):
            raise ValueError(
                f"{root} holds files of a {name} table, and some of them may be superseded. "
                f"Read it with a {name} library, and pass the frame or write it as plain Parquet."
            )


def _folder_columns(folders: Iterable[Path]) -> dict[str, pa.DataType]:
    """A folder's name is text, which each row converts by itself."""
    names = (unquote(name) for folder in folders for name in folder.parts if "=" in name)
    return {name.partition("=")[0]: pa.string() for name in names}
