"""Notice a column of times, which is neither a rating nor a count."""

import re

from npm_toolkit.data.roles import says_time
from npm_toolkit.io.table import Table

_DATE = re.compile(r"(\d{4}([-/.])\d\d?\2\d\d?|\d\d?([-/.])\d\d?\3(\d\d){1,2})([T ].*)?")
# Unix time from 1995 to 2065, in seconds or their thousandths, millionths or billionths.
_UNIX_TIME = re.compile(r"([89]|[12]\d)\d{8}(\d{3}){0,3}([.,]\d+)?")


def holds_dates(table: Table, column: int) -> bool:
    return _all_match(table, column, _DATE)


def holds_times(table: Table, column: int) -> bool:
    """Say whether a column's name or cells are those of dates or of Unix times."""
    return (
        says_time(table.name(column)) or holds_dates(table, column) or _all_match(table, column, _UNIX_TIME)
    )


def _all_match(table: Table, column: int, pattern: re.Pattern[str]) -> bool:
    cells = [cell for cell in table.sample(column) if cell]
    return bool(cells) and all(map(pattern.fullmatch, cells))
