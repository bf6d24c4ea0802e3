"""Differentially private PCA and SVD, recommenders, clustering and graph embeddings.

Wide tables, large graphs, ratings and clusters take noisy steps. Other jobs iterate on one noisy release.
"""

from npm_toolkit.lazy import attach
from npm_toolkit.moved import keep_earlier_modules

__version__ = "0.4.0"

keep_earlier_modules()

__getattr__, _HOMES = attach(__name__, __file__)
__all__ = [name for name, home in _HOMES.items() if home != __name__]


def __dir__() -> list[str]:
    return [*_HOMES, "__version__"]
