"""Open a Parquet file or folder as one table, with its files in natural order and all of their columns."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.dataset as ds

_NUMBER_KINDS = (pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean, pa.types.is_decimal)
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"
# A folder named for the id 007 holds text.
_FOLDER_TYPES = {
    r"-?(0|[1-9]\d{0,17})": pa.int64(),
    r"-?(0|[1-9]\d{0,14})(\.\d+(e[+-]\d+)?)?": pa.float64(),
    r"(?i)true|false": pa.bool_(),
}


def open_parquet(path: Path) -> ds.FileSystemDataset:
    """Open a file, or a folder with part.2 before part.10. Subfolders named key=value give columns."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    root = path.resolve()
    try:
        # With a schema given, listing the files reads none of them.
        files = sorted(ds.dataset(root, pa.schema([]), format="parquet").files, key=_natural)
        if not files:
            raise ValueError(f"{path} holds no Parquet files.")
        schemas = [file.physical_schema for file in ds.dataset(files, format="parquet").get_fragments()]
        keys = _folder_columns(Path(file).relative_to(root).parent for file in files)
        schema = _united(path, schemas, keys)
        folders = ds.partitioning(pa.schema(map(schema.field, keys)), flavor="hive") if keys else None
        return ds.dataset(files, schema, "parquet", partitioning=folders, partition_base_dir=root.as_posix())
    except pa.ArrowException as error:
        raise ValueError(f"Cannot read {path}: {error}") from None


def with_columns(data: ds.FileSystemDataset, names: Iterable[str]) -> ds.FileSystemDataset:
    """Return the same rows, in the same order, with only these columns."""
    schema = pa.schema(map(data.schema.field, names))
    return ds.FileSystemDataset(list(data.get_fragments()), schema, data.format, data.filesystem)


def file_schema(file: Any, whole: pa.Schema, names: Iterable[Any]) -> pa.Schema:
    """Return these columns as one file stores them, or as its folders' names give them."""
    stored = {field.name: field for field in file.physical_schema}
    stored = {key: whole.field(key) for key in _keys(file) if key in whole.names} | stored
    if missing := [name for name in names if name not in stored]:
        raise ValueError(f"{file.path} has no column {missing[0]!r}. Every file must hold every column.")
    return pa.schema(stored[name] for name in names)


def holds_numbers(kind: pa.DataType) -> bool:
    return any(is_kind(kind) for is_kind in _NUMBER_KINDS)


def _keys(file: Any) -> dict[str, Any]:
    return ds.get_partition_keys(file.partition_expression)


def _natural(file: str) -> tuple[list[Any], str]:
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"(\d+)", file))], file


def _folder_columns(folders: Iterable[Path]) -> dict[str, pa.DataType]:
    values = defaultdict(set)
    for name in (unquote(name) for folder in folders for name in folder.parts if "=" in name):
        key, _, value = name.partition("=")
        values[key].add(value)
    return {key: _folder_type(texts - {_NO_VALUE}) for key, texts in values.items()}


def _folder_type(texts: set[str]) -> pa.DataType:
    fitting = (kind for form, kind in _FOLDER_TYPES.items() if all(re.fullmatch(form, t) for t in texts))
    return next(fitting, pa.string())


def _united(path: Path, schemas: list[pa.Schema], keys: dict[str, pa.DataType]) -> pa.Schema:
    kinds: dict[str, set[pa.DataType]] = defaultdict(set)
    for schema in [schemas[0], *(other for other in schemas if not other.equals(schemas[0]))]:
        if len(set(schema.names)) < len(schema):
            raise ValueError(f"{path} gives two columns one name. Rename one of them.")
        for field in schema:
            kinds[field.name].add(field.type)
    united = {name: _common_type(path, name, found) for name, found in kinds.items()}
    united |= {key: kind for key, kind in keys.items() if key not in united}
    return pa.schema(united, schemas[0].metadata)


def _common_type(path: Path, name: str, kinds: set[pa.DataType]) -> pa.DataType:
    if len(kinds) > 1:
        kinds = {kind.value_type if pa.types.is_dictionary(kind) else kind for kind in kinds} - {pa.null()}
    if len(kinds) > 1 and all(map(holds_numbers, kinds)):
        return pa.int64() if all(map(pa.types.is_integer, kinds)) else pa.float64()
    try:
        each = [pa.schema({name: kind}) for kind in kinds or [pa.null()]]
        return pa.unify_schemas(each, promote_options="permissive").field(0).type
    except pa.ArrowException:
        listed = " and ".join(sorted(map(str, kinds)))
        raise ValueError(f"The files of {path} hold column {name!r} as {listed}. Save it as one.") from None
