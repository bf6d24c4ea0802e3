"""Points in time as Unix seconds. Each cell is read alone, by one whole format, or is refused."""

import re
from datetime import UTC, datetime, timedelta
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from npm_toolkit.data.cells import as_column, distinct_ids, parse_numbers

DAY = timedelta(days=1).total_seconds()
# Spreadsheets count days from this date.
_DAY_ZERO = datetime(1899, 12, 30, tzinfo=UTC)
# Unix time from 1989 to 2039. Other numbers, such as 45385 or 202404031430, are as likely days or digits.
UNIX_SECONDS = (6e8, 2.2e9)
_DATE_AND_HOUR = r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])([01]\d|2[0-3])"
_DATES = ("%Y-%m-%d", "%Y/%m/%d", "%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%b %d, %Y", "%B %d, %Y")
_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p", " %H:%M:%S UTC")
_DAY_FIRST = ("%d/%m/%Y", "%d.%m.%Y", "%d-%m-%Y")
_MONTH_FIRST = ("%m/%d/%Y", "%m.%d.%Y", "%m-%d-%Y")
# The dates that each format adds. In 24-01-28 the year may come first, so a short year needs a stated order.
_FORMATS = {
    None: (*_DAY_FIRST, *_MONTH_FIRST),
    "day-first": (*_DAY_FIRST, "%d/%m/%y", "%d.%m.%y", "%d-%m-%y", "%d-%b-%y"),
    "month-first": (*_MONTH_FIRST, "%m/%d/%y", "%m.%d.%y", "%m-%d-%y"),
    "yyyymmdd": (),
    "days": (),
    "seconds": (),
}
_ADVICE = (
    "Pass one of these (time_format= in Python): --time-format day-first or month-first for 03/04/24, "
    "--time-format days for a spreadsheet's 45385, yyyymmdd, seconds, "
    'or a strptime pattern with a year, such as "%a %d/%m/%Y %H:%M". ISO 8601 needs none.'
)


def to_seconds(times: Any, form: str | None = None, name: str = "time") -> np.ndarray:
    """Read dates, as objects or text, and numbers. A time with no zone is taken as UTC."""
    if form not in _FORMATS and "%y" not in str(form).lower():
        raise ValueError(f"time_format is {form!r}. {_ADVICE}")
    if re.match(r"%Y\W%d", form or ""):
        raise ValueError(f"time_format {form!r} conflicts with ISO 8601. Save the times as 2024-12-31.")
    column = as_column(times)
    if pa.types.is_timestamp(column.type):
        seconds = _parsed(column.to_pandas(), None)
    else:
        cells, codes = distinct_ids(column)
        seconds = _from_cells(cells.fill_null(""), "%Y%m%d" if form == "yyyymmdd" else form)[codes]
    if (unread := np.isnan(seconds)).any():
        cell = column[int(unread.argmax())].as_py()
        found = "an empty cell" if cell in (None, "") else repr(cell)
        fault = f"no {form} time" if form else "no time, or can be read in two ways"
        raise ValueError(f"{name} holds {found}, which is {fault}. {_ADVICE}")
    return seconds


def _from_cells(cells: pa.Array, form: str | None) -> np.ndarray:
    """Return each text's time, or NaN."""
    texts = cells.to_pandas()
    numbers = parse_numbers(cells, None)
    is_text = np.isnan(numbers)
    if form == "days":
        seconds = _DAY_ZERO.timestamp() + numbers * DAY
    elif form == "seconds":
        seconds = numbers
    elif form in _FORMATS:
        least, most = UNIX_SECONDS
        seconds = numbers / 1000.0 ** np.digitize(numbers, most * 1000.0 ** np.arange(3))
        seconds[(seconds < least) | (seconds >= most) | texts.str.fullmatch(_DATE_AND_HOUR)] = np.nan
    else:
        # strptime would take 1122024, which has lost its leading zero, for 11 February.
        is_whole = texts.str.len() == len(datetime.max.strftime(str(form)))
        seconds = _parsed(texts.where(is_text | is_whole), form)
    unread = is_text & np.isnan(seconds)
    seconds[unread] = _from_list(texts[unread], form)
    return np.where(np.isfinite(seconds), seconds, np.nan)


def _from_list(texts: pd.Series, form: str | None) -> np.ndarray:
    """Read ISO 8601 and the listed formats. From the first text that fits none, all may stay NaN."""
    seconds = np.empty(len(texts))
    has_zone = texts.str.contains(r"\d[T ]\d.*[Z+-]").to_numpy(dtype=bool)
    for alike in has_zone, ~has_zone:  # pandas 2 gives a time with no zone that of the time before it.
        seconds[alike] = _parsed(texts[alike], "ISO8601")
    patterns = [date + clock for date, clock in product(_DATES + _FORMATS.get(form, ()), _CLOCKS)]
    is_ambiguous = np.zeros(len(texts), dtype=bool)
    while (unread := np.isnan(seconds)).any():
        first = texts[unread].head(1)
        pattern = next((each for each in patterns if np.isfinite(_parsed(first, each)[0])), None)
        if pattern is None:
            break
        seconds[unread] = _parsed(texts[unread], pattern)
        if form is None and pattern.startswith(_FORMATS[None]):
            swapped = pattern.translate(str.maketrans("dm", "md"))
            is_ambiguous[unread] = np.abs(seconds[unread] - _parsed(texts[unread], swapped)) > 0
    return np.where(is_ambiguous, np.nan, seconds)


def _parsed(cells: pd.Series, pattern: str | None) -> np.ndarray:
    if pattern:
        cells = cells.mask(cells.isin(["now", "today"]))  # pandas reads these under any pattern.
    moments = pd.to_datetime(cells, format=pattern, errors="coerce", utc=True)
    return np.array((moments - pd.Timestamp(0, unit="s", tz="UTC")).dt.total_seconds(), dtype=float)
