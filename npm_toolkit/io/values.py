"""Text cells as numbers and as ids."""

import re
import unicodedata
from collections.abc import Collection

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from npm_toolkit.io.cells import is_number
from npm_toolkit.io.shown import shown
from npm_toolkit.io.table import Table

# What spreadsheets, NumPy and R write for a hole.
HOLES = ("", "nan", "NaN", "NA")
_GROUP_MARKS = " \u00a0\u202f'"
_FORMULA = re.compile(r"'*[=+\-@\t\r]")


def _number_pattern(decimal: str, group: str) -> str:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{group}{_GROUP_MARKS}]\d{{3}})+)"
    return rf"^[+\-−]?({whole}([{decimal}]\d*)?|[{decimal}]\d+)([eE][+-]?\d+)?$"


_PATTERNS = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}


def read_numbers(table: Table, columns: list[int], holes: Collection[str], advice: str) -> np.ndarray:
    """Return these columns as floats, with NaN for `holes` and for the layout's missing marks.

    Any other cell that is not a finite number raises, with `advice` formatted on that cell.
    """
    # Ratings repeat, so each distinct text is examined once.
    encoded = table.rows.block(columns).dictionary_encode()
    texts, codes = encoded.dictionary, np.asarray(encoded.indices)

    def first(flagged: np.ndarray) -> tuple[str, str]:
        position = int(np.argmax(flagged[codes]))
        row, column = divmod(position, len(columns))
        return f"{table.where(row)}, column {table.label(columns[column])}", texts[codes[position]].as_py()

    absent = np.asarray(pc.is_in(texts, pa.array([*holes, *table.layout.missing], pa.large_string())))
    fits = {mark: np.asarray(pc.match_substring_regex(texts, _PATTERNS[mark])) & ~absent for mark in ".,"}
    decimal = table.layout.decimal
    if decimal is None:
        has = {mark: np.asarray(pc.match_substring(texts, mark)) for mark in ".,"}
        # 1,250 and 1.250 fit both conventions. A point is doubtful only where semicolons suggest a comma.
        doubtful = fits["."] & fits[","] & (has[","] | (has["."] & ("semicolon" in table.rows.form)))
        votes = {mark: (fits[mark] & ~fits[other])[codes].sum() for mark, other in (".,", ",.")}
        if doubtful.any() and not any(votes.values()):
            place, cell = first(doubtful)
            raise ValueError(
                f'{place}: "{shown(cell)}" could be a fraction or thousands. Pass --decimal . or ,'
            )
        decimal = "," if votes[","] > votes["."] else "."
    if decimal == ",":
        table.notes.append("decimal commas")

    values = _to_floats(texts, fits[decimal], decimal)
    if (bad := ~np.isfinite(values) & ~absent).any():
        place, cell = first(bad)
        if is_number(cell) and ("." in cell or "," in cell):
            advice = f'The decimal mark was taken to be "{decimal}". Fix the cell, or pass --decimal.'
        cell = shown(cell)
        argument = cell if re.fullmatch(r"[\w/.-]+", cell) else f'"{cell}"'
        raise ValueError(f'{place}: "{cell}" is not a number. {advice.format(argument)}')
    marks = [float(mark.replace(",", ".")) for mark in table.layout.missing if _is_plain_number(mark)]
    values[np.isin(values, marks)] = np.nan
    return values[codes].reshape(-1, len(columns))


def read_ids(table: Table, column: int, role: str) -> pd.Categorical:
    """Return a column as ids, with the categories in order of first appearance."""
    encoded = table.rows.block([column]).dictionary_encode()
    texts, codes = encoded.dictionary.to_pylist(), np.asarray(encoded.indices)
    if "" in texts:
        row = int(np.argmax(codes == texts.index("")))
        raise ValueError(f"{table.where(row)}: the {role} is empty. Fill it in, or delete the line.")
    if float_like := next(filter(re.compile(r"\d+\.0").fullmatch, texts), None):
        table.notes.append(f'ids are text, so {role} "{float_like}" is not "{float_like[:-2]}"')
    if rounded := next(filter(re.compile(r"\d(\.\d+)?[eE]\+\d\d").fullmatch, texts), None):
        table.notes.append(f'ids are text, so {role} "{shown(rounded)}" is not "{float(rounded):.0f}"')
    merged, ids = pd.factorize(pd.Index([to_id(text) for text in texts]))
    return pd.Categorical.from_codes(merged.astype(np.int32)[codes], ids)


def to_id(cell: str) -> str:
    """Undo `to_cell`, and compose accents, which some systems store as separate characters."""
    cell = unicodedata.normalize("NFC", cell).rstrip("\0")
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def to_cell(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{text}" if _FORMULA.match(text) and not _is_plain_number(text) else text


def _is_plain_number(text: str) -> bool:
    return bool(re.fullmatch(r"-?\d+([.,]\d+)?", text))


def _to_floats(texts: pa.Array, fits: np.ndarray, decimal: str) -> np.ndarray:
    plain = pc.replace_substring_regex(texts.filter(fits), rf"[^\deE+\-−{decimal}]", "")
    plain = pc.replace_substring(pc.replace_substring(plain, ",", "."), "−", "-")
    values = np.full(len(texts), np.nan)
    values[fits] = plain.cast(pa.float64())
    return values
