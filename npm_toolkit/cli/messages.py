"""Messages for the curator. They go to stderr, and may describe the raw data."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from npm_toolkit.notices import (
    ClippingWarning,
    GuessedColumnWarning,
    MostlyNoiseWarning,
    NotRatingsWarning,
    SeededRunWarning,
    UnknownIdsWarning,
    UnlikeUnitsWarning,
)

_CURATOR_ONLY = "[curator only]"
# Any other warning, such as one from Dask about a task's size, may describe the raw data.
_PUBLISHABLE = (ClippingWarning, MostlyNoiseWarning, SeededRunWarning, UnlikeUnitsWarning)


def say(message: object) -> None:
    print(message, file=sys.stderr, flush=True)


def on_terminal() -> bool:
    """Say whether a progress bar has somewhere to be drawn."""
    return sys.stderr.isatty()


def tell_curator(finding: str) -> None:
    say(f"{_CURATOR_ONLY} {finding}")


def announce_personal(what: object) -> None:
    say(f"NOT PUBLISHABLE: {what}. Each row is for that person alone.")


def announce_exact() -> None:
    say("NOT PRIVATE: scores against the raw data are for the curator only.")


@contextmanager
def messages_on_stderr() -> Iterator[None]:
    """Show how files were read, and each warning as one line."""
    log, handler = logging.getLogger("npm_toolkit.io"), logging.StreamHandler()
    handler.setFormatter(logging.Formatter(f"{_CURATOR_ONLY} %(message)s"))
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        with warnings.catch_warnings():
            for notice in (*_PUBLISHABLE, GuessedColumnWarning, NotRatingsWarning, UnknownIdsWarning):
                warnings.simplefilter("default", notice)
            warnings.showwarning = _show_warning
            yield
    finally:
        log.removeHandler(handler)


def without_unknown_ids_warning() -> warnings.catch_warnings:
    """Silence the library's warning where a command counts the unknown ids itself."""
    return warnings.catch_warnings(action="ignore", category=UnknownIdsWarning)


def _show_warning(message: Warning | str, category: type[Warning], *_: object, **__: object) -> None:
    (say if category in _PUBLISHABLE else tell_curator)(f"Warning: {message}")
