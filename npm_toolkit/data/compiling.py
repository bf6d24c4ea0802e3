"""Compile kernels with numba, and say so when it happens, as it takes seconds."""

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
from numba.core import caching, event

_descriptions: dict[Any, str] = {}
_announced: set[str] = set()


def kernel(what: str, **options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator for the kernels of `what`. They are cached on disk if a folder can be written."""

    def decorate(function: Callable[..., Any]) -> Any:
        compiled = numba.njit(nogil=True, **options)(function)
        try:
            compiled._cache = _Cache(function)
            again = "Later runs reuse it."
        except RuntimeError:  # numba found no folder for its cache.
            again = "Set NUMBA_CACHE_DIR to a writable folder, and later runs will reuse it."
        _descriptions[compiled] = f"npm_toolkit: compiling {what}. {again}"
        return compiled

    return decorate


class _Cache(caching.FunctionCache):
    """numba's cache, except that a damaged file or a full disk costs a compilation, and never the run."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(sig, target_context)
        except Exception:  # Unpickling damaged bytes can raise anything.
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(Exception):
            super().save_overload(sig, data)


class _Announcer(event.Listener):
    """numba raises this event under its own lock, and only when its cache has nothing to offer."""

    def on_start(self, event: Any) -> None:
        message = _descriptions.get(event.data["dispatcher"])
        if message and message not in _announced:
            _announced.add(message)
            print(message, file=sys.stderr)

    def on_end(self, event: Any) -> None:
        pass


event.register("numba:compile", _Announcer())
