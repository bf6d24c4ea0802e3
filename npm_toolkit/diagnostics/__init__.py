"""Exact errors and geometry. These read raw data, so nothing that they return is private."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__all__ = ["clustering", "completion", "geometry", "ranking", "svd"]

if TYPE_CHECKING:
    from npm_toolkit.diagnostics import clustering, completion, geometry, ranking, svd
else:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return import_module(f"{__name__}.{name}")
