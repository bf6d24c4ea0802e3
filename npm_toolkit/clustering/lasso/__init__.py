"""Sparse codes: each point as a combination of a few others."""

from functools import partial

from npm_toolkit.moved import forward

__getattr__ = partial(forward, __name__)
