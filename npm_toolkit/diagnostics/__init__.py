"""Exact errors and geometry. These read raw data, so nothing that they return is private."""

from npm_toolkit.lazy import attach

__getattr__, _HOMES = attach(__name__, __file__)
__all__ = list(_HOMES)
