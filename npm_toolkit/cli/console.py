"""What a command prints. Results go to stdout, and messages for the curator to stderr."""

import json
import logging
import math
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from npm_toolkit import notices
from npm_toolkit.reading.spelling import escaped, escaped_json, one_line

_CURATOR_ONLY = "[curator only]"
# A long line keeps this many characters at each end, which is enough for a message's cause and advice.
_KEPT_LENGTH = 400
# Any other warning, such as one from Dask about a task's size, may describe the raw data.
_PUBLISHABLE = (
    notices.ClippingWarning,
    notices.MostlyNoiseWarning,
    notices.SeededRunWarning,
    notices.UnlikeUnitsWarning,
)
# The library gives its advice as "keyword=value (--flag)".
_KEYWORD_AND_FLAG = re.compile(r"\b\w+=\w* \((--?[a-z][^)]*)\)")


class _Findings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tell_curator(record.getMessage())


def say(message: object) -> None:
    """Print to stderr as plain text. A very long line, which quotes a user's text, loses its middle."""
    for line in escaped(message).split("\n"):
        cut = isinstance(message, str) and len(line) > 2 * _KEPT_LENGTH
        print(
            f"{line[:_KEPT_LENGTH]} ... {line[-_KEPT_LENGTH:]}" if cut else line, file=sys.stderr, flush=True
        )


def on_terminal() -> bool:
    """Say whether a progress bar has somewhere to be drawn."""
    return sys.stderr.isatty()


def tell_curator(finding: str) -> None:
    say(f"{_CURATOR_ONLY} {one_line(finding)}")


def announce_personal(what: object) -> None:
    say(f"NOT PUBLISHABLE: {what}. Each row is for that person alone.")


def announce_exact() -> None:
    say("NOT PRIVATE: scores against the raw data are for the curator only.")


@contextmanager
def messages_on_stderr() -> Iterator[None]:
    """Show how files were read, and each warning as one line."""
    log = logging.getLogger("npm_toolkit.reading")
    handler = _Findings()
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        with warnings.catch_warnings():
            for notice in (*_PUBLISHABLE, notices.NotRatingsWarning, notices.UnknownIdsWarning):
                warnings.simplefilter("default", notice)
            warnings.showwarning = _show_warning
            yield
    finally:
        log.removeHandler(handler)


def without_unknown_ids_warning() -> warnings.catch_warnings:
    """Silence the library's warning where a command counts the unknown ids itself."""
    return warnings.catch_warnings(action="ignore", category=notices.UnknownIdsWarning)


def _show_warning(message: Warning | str, category: type[Warning], *_: object, **__: object) -> None:
    show = say if issubclass(category, _PUBLISHABLE) else tell_curator
    show("Warning: " + _KEYWORD_AND_FLAG.sub(r"\1", str(message)))


def as_json(data: Mapping[str, Any]) -> str:
    return escaped_json(json.dumps(data, indent=2, ensure_ascii=False))


def records(table: Any) -> list[dict[str, Any]]:
    """Return a frame's rows for JSON, which has no infinity. An interval's open end is null."""
    return [
        {name: None if value in (-math.inf, math.inf) else value for name, value in row.items()}
        for row in table.to_dict("records")
    ]


def print_text(text: object) -> None:
    """Print text that may quote a user's names or a file's fields."""
    print(escaped(text))


def print_rows(rows: Iterable[Sequence[object]]) -> None:
    """Print aligned columns, with numbers to four significant digits."""
    cells = [[f"{cell:.4g}" if isinstance(cell, float) else one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def print_result(
    json: bool, data: Mapping[str, Any], rows: Iterable[Sequence[object]], *notes: object
) -> None:
    """Print `data` as JSON, or else aligned `rows` with a line for each note below them."""
    if json:
        print(as_json(data))
    else:
        print_rows(rows)
        for note in notes:
            print_text(note)
