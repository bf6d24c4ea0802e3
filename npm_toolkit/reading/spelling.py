"""What a piece of text looks like, and how it stays text in a spreadsheet, a terminal or a message."""

import re
import unicodedata
from collections.abc import Iterable

DATE_OR_TIME = re.compile(r"(\d{4}([-/.])\d\d?\2\d\d?|\d\d?([-/.])\d\d?\3(\d\d){1,2})([T ].*)?|\d\d?(:\d\d)+")
_NUMBER = re.compile(r"[+\-−]?[.,]?\d[\d.,]*(e[+-]?\d+)?", re.IGNORECASE)
_VALUE = re.compile(r"n/?a|nan|null|none|true|false|[+-]?inf(inity)?|#[a-z/0]+[!?]?", re.IGNORECASE)
_FORMULA = re.compile(r"'*[=+\-@\t\r]")
# Enough to recognise a cell by.
_MAX_SHOWN = 60

# Control characters but the line feed, the marks that reorder or break a line, and the surrogates
# that stand for bytes of a file's name that are not UTF-8.
_ACTIVE = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def is_word(cell: str) -> bool:
    """Say whether a cell has a letter, and stands neither for a number nor for a missing one."""
    return any(map(str.isalpha, cell)) and not is_number(cell) and not _VALUE.fullmatch(cell)


def to_cell(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{text}" if _FORMULA.match(text) and not re.fullmatch(r"-\d+([.,]\d+)?", text) else text


def from_cell(cell: str) -> str:
    """Undo `to_cell`, and compose accents, which some systems store as separate characters."""
    cell = unicodedata.normalize("NFC", cell.strip())
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def as_declared(found: Iterable[str], declared: Iterable[str]) -> list[str]:
    """Return the names of a header or a record. One may stand for an absent declared name in another case."""
    names = list(map(from_cell, found))
    wanted = set(map(from_cell, declared))
    absent = {name.casefold(): name for name in sorted(wanted - set(names))}
    return [name if name in wanted else absent.get(name.casefold(), name) for name in names]


def shown(text: str) -> str:
    r"""Cut long text, and spell out any character that a terminal would act on.

    Examples
    --------
    >>> print(shown("\x1b[31mred"))
    \x1b[31mred
    """
    return one_line(text if len(text) <= _MAX_SHOWN else f"{text[:_MAX_SHOWN]}...")


def as_argument(text: str) -> str:
    """Return text as it is typed after a flag."""
    return text if re.fullmatch(r"[\w/.,-]+", text) else f'"{shown(text)}"'


def escaped(text: object) -> str:
    """Return the text with control characters spelled out. Its lines stay lines."""
    return _ACTIVE.sub(lambda found: ascii(found[0])[1:-1], str(text))


def one_line(text: object) -> str:
    """Return the text with control characters and line breaks spelled out."""
    return escaped(text).replace("\n", r"\n")


def escaped_json(text: str) -> str:
    """Return JSON that means the same and holds no control character."""
    return _ACTIVE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
