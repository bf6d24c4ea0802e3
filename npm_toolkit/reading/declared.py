"""The TOML file in which a curator declares a table's columns, and those columns read as it says."""

import json
import math
import re
import tomllib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from npm_toolkit.data.cells import MISSING, to_levels
from npm_toolkit.reading.layout import Layout
from npm_toolkit.reading.matrices import refuse_several_rows, with_columns
from npm_toolkit.reading.outline import Header
from npm_toolkit.reading.sources import read_table
from npm_toolkit.reading.spelling import as_declared, from_cell, is_number, is_word, shown
from npm_toolkit.reading.table import Table, read_ids, read_numbers

Level = str | int | float | bool
MissingRule = Literal["pairwise", "mean", "drop"]
MISSING_RULES: tuple[MissingRule, ...] = get_args(MissingRule)

_TEMPLATE = """\
# Remove the # before each column that you want, under [bounds] or under [categories].
# Take bounds and levels from a codebook or from common knowledge, never from the data: they are published.

# standardize = true    # if the columns have different units
# missing = "pairwise"  # if columns of numbers have missing values
# person = ""           # the column that says whose row it is, if a person can have several
# log = []              # skewed columns, such as costs, to take the logarithm of

[bounds]  # name = [low, high], with inf or -inf for an open side. [] is no bounds, which costs some accuracy
{columns}

[categories]  # name = ["one level", "another"]
{columns}"""


@dataclass(frozen=True)
class Schema:
    """What is public about a table. Each field is a key of the file. An open bound is infinite."""

    bounds: dict[str, tuple[float, float]]
    categories: dict[str, list[Level]]
    missing: MissingRule | None = None
    standardize: bool | None = None
    person: str | None = None
    log: Sequence[str] = ()

    def __post_init__(self) -> None:
        if twice := [name for name, count in Counter(self.names).items() if count > 1]:
            raise ValueError(
                f'"{twice[0]}" is declared twice. A column has bounds, has categories or is the person.'
            )
        for name in self.log:
            if name not in self.bounds:
                raise ValueError(f'log names "{name}", which is not declared as a column of numbers.')
            low, high = self.bounds[name]
            if low == -math.inf and high <= 0:
                raise ValueError(
                    f'the logarithm of "{name}" needs a lower bound, as its values are negative.'
                )

    @property
    def names(self) -> list[str]:
        return [*self.bounds, *self.categories, *([self.person] if self.person else [])]

    @property
    def texts(self) -> set[str]:
        """The columns that do not hold numbers."""
        return set(self.names) - set(self.bounds)


def template(names: Iterable[str]) -> str:
    """Return a schema to fill in. It says nothing of the columns but their names."""
    keys = (
        name if re.fullmatch(r"[\w-]+", name, re.ASCII) else json.dumps(name, ensure_ascii=False)
        for name in names
    )
    return _TEMPLATE.format(columns="\n".join(f"# {key} = []" for key in keys))


def read_schema(path: Path) -> Schema:
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist. Without --epsilon, pca writes a template there.")
    data = path.read_bytes()
    try:
        return _checked(tomllib.loads(data.decode(json.detect_encoding(data))))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"{path} is not TOML in UTF-8 ({error}). Correct it.") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _checked(given: dict[str, Any]) -> Schema:
    keys = ["columns", *(field.name for field in fields(Schema))]
    if unknown := set(given) - set(keys):
        raise ValueError(f'the key "{min(unknown)}" is unknown. The keys are {", ".join(keys)}.')
    if given.get("missing") not in (None, *MISSING_RULES):
        raise ValueError(
            'missing is "pairwise", "mean" or "drop". Pass a mark for missing values as --missing MARK.'
        )
    if not isinstance(given.get("standardize", False), bool):
        raise ValueError("standardize is true or false, without quotes.")
    if "person" in given and not (isinstance(given["person"], str) and given["person"]):
        raise ValueError("person is a column's name in quotes. Fill it in, or remove the line.")
    log = _names(given.pop("log", []), "log")
    sections = {key: _section(given, key) for key in ("bounds", "categories")}
    columns = given.pop("columns", {})
    if not isinstance(columns, dict):
        columns = {name: {} for name in _names(columns, "columns")}
    for name, column in columns.items():
        if not isinstance(column, dict) or not set(column) <= set(sections):
            raise ValueError(
                f"[columns.{name}] takes bounds, categories or nothing. Settings, such as log = "
                f'["{name}"], stand above the first section.'
            )
        for key, value in column.items():
            if sections[key].setdefault(name, value) is not value:
                raise ValueError(f'"{name}" is declared twice. Keep one.')
    described = {*sections["categories"], given.get("person")}
    bounds: dict[str, Any] = {name: [] for name in columns if name not in described}
    bounds |= sections["bounds"]
    if not bounds and not sections["categories"]:
        raise ValueError(
            'no column is declared. Write columns = ["age", "income"], or remove the # before each column '
            "that you want under [bounds] or [categories]."
        )
    return Schema(
        {name: _bounds(name, pair) for name, pair in bounds.items()},
        {name: _levels(name, levels) for name, levels in sections["categories"].items()},
        log=log,
        **given,
    )


def _names(names: Any, key: str) -> list[str]:
    if not (isinstance(names, list) and all(isinstance(name, str) and name for name in names)):
        raise ValueError(f'{key} is a list of names in quotes, such as {key} = ["age", "income"].')
    return names


def _section(given: dict[str, Any], key: str) -> dict[str, Any]:
    section = given.pop(key, {})
    if not isinstance(section, dict):
        raise ValueError(f"{key} is a section. Write [{key}], and a line for each column below it.")
    return section


def _bounds(name: str, pair: Any) -> tuple[float, float]:
    match pair:
        case []:
            return -math.inf, math.inf
        case [int() | float() as low, int() | float() as high] if low < high:
            return float(low), float(high)
    raise ValueError(
        f'the bounds of "{name}" must be two rising numbers, such as [0, 100] or [0, inf], or [] for none.'
        + _hint(name)
    )


def _levels(name: str, levels: Any) -> list[Level]:
    if not (isinstance(levels, list) and levels and all(isinstance(level, Level) for level in levels)):
        raise ValueError(f'the categories of "{name}" must be a list such as ["a", "b"].{_hint(name)}')
    if len(set(map(str, levels))) < len(levels):
        raise ValueError(f'the categories of "{name}" repeat a level. List each once.')
    return levels


def _hint(name: str) -> str:
    if name in ("columns", "log", "missing", "standardize", "person"):
        return " If it is the setting, move it above the first section."
    return ' Fill them in, and put a name with a dot in "quotes".'


def column_names(path: Path, layout: Layout) -> list[str]:
    # A first row with a number in it may be a person's, and must not be printed without asking.
    header = Header(
        lambda _: False, lambda row, _: None if any(map(is_number, row)) else any(map(is_word, row))
    )
    table = read_table(path, layout, header)
    return [table.name(column) for column in range(table.width) if not table.names or table.names[column]]


def read_declared(path: Path, layout: Layout, schema: Schema, *, by_row: bool = False) -> Any:
    """Return a data frame with NaN for missing values, or a Parquet data set to stream.

    `by_row` says that single rows are protected, and that the caller has not said that this is meant.
    """
    declared = _folded(schema.names)
    # If no line holds all the names, the first counts as the header, so that the error can say what it lacks.
    header = Header(lambda row: declared <= _folded(row), lambda *_: True, names=schema.names)
    table = read_table(path, layout, header)
    at = _positions(table, schema.names)
    if by_row:
        refuse_several_rows(table, set(range(table.width)) - {at[name] for name in schema.categories})
    if table.may_stream and set(schema.names) <= set(table.source.schema.names):
        table.report(f"{len(at):,} declared columns")
        return with_columns(table.source, schema.names)
    if not any(at[name] == 0 for name in schema.categories):
        table.refuse_summary(0)
    numbers = _read_bounded(table, [at[name] for name in schema.bounds], schema) if schema.bounds else None
    others: dict[str, Any] = {
        name: _read_levels(table, at[name], levels) for name, levels in schema.categories.items()
    }
    if schema.person:
        others[schema.person] = np.asarray(read_ids(table, at[schema.person], "person"))
    table.report(f"{len(table):,} rows of {len(at):,} declared columns")
    return pd.concat(
        [pd.DataFrame(numbers, columns=list(schema.bounds), copy=False), pd.DataFrame(others)], axis=1
    )


def _folded(names: list[str]) -> set[str]:
    return {from_cell(name).casefold() for name in names}


def _positions(table: Table, wanted: list[str]) -> dict[str, int]:
    names = as_declared(map(table.name, range(table.width)), wanted)
    counts = Counter(names)
    for name in map(from_cell, wanted):
        if counts[name] > 1:
            raise ValueError(f'{table.path} has several columns named "{name}". Rename all but one.')
        if not counts.pop(name, 0):
            raise ValueError(
                f'{table.path} has no column "{name}" among {", ".join(map(shown, names))} '
                f"({table.notes[0]}). Check the spelling, or pass --skip-lines, --separator or --no-header."
            )
    places = {name: column for column, name in enumerate(names)}
    return {name: places[from_cell(name)] for name in wanted}


def _read_bounded(table: Table, columns: list[int], schema: Schema) -> np.ndarray:
    advice = "Fix it, pass --missing {cell} if it marks a missing value, or declare it under [categories]."
    numbers = read_numbers(table, columns, advice)
    if not schema.missing and (missing := np.isnan(numbers)).any():
        row, column = divmod(int(missing.argmax()), len(columns))
        raise ValueError(
            f"{table.where(row)}, column {table.label(columns[column])} is missing. "
            "Pass --missing pairwise to use the values that each person has."
        )
    lows, highs = np.transpose(list(schema.bounds.values()))
    # Under a logarithm, an open lower side stands for 0.
    lows[np.isinf(lows) & [name in schema.log for name in schema.bounds]] = 0
    for column, count in zip(columns, ((numbers < lows) | (numbers > highs)).sum(axis=0), strict=True):
        if count:
            table.notes.append(f"{count:,} values of {table.label(column)} are clamped to its bounds")
    return numbers


def _read_levels(table: Table, column: int, levels: list[Level]) -> pd.Categorical:
    """Return each cell as its level, or as missing if it is none of them."""
    (cells,) = table.cells([column])
    marks = table.layout.missing
    codes = to_levels(cells, levels, marks)
    if cells.type == pa.string() and (codes < 0).any():
        # A level may be written with a decimal comma, or with the apostrophe of `to_cell`.
        decimals = r"\d+" if table.layout.decimal == "," else r"\d\d?|\d{4,}"
        plain = pc.replace_substring_regex(cells, rf"^(-?\d+),({decimals})$", r"\1.\2")
        plain = pc.replace_substring_regex(plain, r"^'('*[=+\-@])", r"\1")
        codes = np.where(codes < 0, to_levels(plain, levels, marks), codes)
        strays = plain.filter(codes < 0).drop_null()
        strays = strays.filter(to_levels(strays, list(dict.fromkeys([*MISSING, *marks]))) < 0)
        if len(strays := strays.filter(pc.not_equal(strays, ""))):
            table.notes.append(
                f"{len(strays):,} values of {table.label(column)} are none of its levels, "
                f'such as "{shown(strays[0].as_py())}"'
            )
    return pd.Categorical.from_codes(codes, levels)
