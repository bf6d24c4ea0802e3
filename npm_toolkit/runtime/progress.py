"""Messages for the person who is waiting. They go to stderr and are no part of any result."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from rich import progress
from rich.console import Console

Item = TypeVar("Item")

# Several threads may reach a kernel before it is compiled.
_announced: set[str] = set()


def track(items: Iterable[Item], total: int | None, label: str, show: bool) -> Iterator[Item]:
    """Yield `items`, under a progress bar if `show` is set."""
    if show:
        items = progress.track(items, label, total=total, console=Console(stderr=True), transient=True)
    yield from items


def announce_compiling(kernel: Any, what: str) -> None:
    """Say so if calling the cached numba `kernel` is about to compile it."""
    if not kernel.signatures and not kernel._cache._cache_file._load_index() and what not in _announced:
        _announced.add(what)
        print(f"npm_toolkit: compiling {what}. Later runs reuse it.", file=sys.stderr)
