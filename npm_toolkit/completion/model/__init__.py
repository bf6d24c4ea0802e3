"""What a fit gives: predictions, lists, and folding in users."""

from functools import partial

from npm_toolkit.moved import forward

__getattr__ = partial(forward, __name__)
