"""Where the classes that earlier releases pickled are now.

Those pickles name each class by its module. New ones do not (see `pickling`), so no entry is ever added.
"""

import sys
from functools import partial
from importlib import import_module
from pkgutil import resolve_name
from types import ModuleType

# From each module that lost its classes to the one that now holds them.
_HOMES = {
    "clustering.estimator": "cluster.subspace_clustering",
    "clustering.private": "cluster.private_results",
    "clustering.private.results": "cluster.private_results",
    "completion.half_step": "recommend.half_step",
    "completion.ids": "data.ratings.ids",
    "completion.model": "recommend.rating_model",
    "completion.model.prior": "recommend.prior",
    "completion.model.rating_model": "recommend.rating_model",
    "completion.model.state": "recommend.rating_state",
    "completion.prior": "recommend.prior",
    "completion.ranking.model": "recommend.ranking_model",
    "completion.state": "recommend.rating_state",
    "engine.half_step": "recommend.half_step",
    "engine.loop": "linalg.trace",
    "engine.power_method": "linalg.power_method",
    "engine.subspaces": "linalg.trace",
    "engine.trace": "linalg.trace",
    "privacy.ledger": "storage.ledger",
    "privacy.ledger_account": "privacy.accounting",
    "privacy.receipt": "storage.public_receipt",
    "svd.forecast": "tables.forecast",
    "svd.pca": "tables.pca",
}
_RENAMED = {"Model": "RatingModel", "Side": "Posterior", "Beliefs": "Posterior", "StoredPrior": "Prior"}


def keep_earlier_modules() -> None:
    """Register a placeholder for each module that is gone. It imports nothing until asked for a class."""
    # These still exist, and placeholders must not hide them.
    import_module("npm_toolkit.privacy.receipt")
    import_module("npm_toolkit.svd")
    for earlier, home in _HOMES.items():
        parts = ["npm_toolkit", *earlier.split(".")]
        for depth in range(2, len(parts) + 1):
            name = ".".join(parts[:depth])
            placeholder = sys.modules.setdefault(name, ModuleType(name))
            vars(placeholder).setdefault("__path__", [])
        vars(placeholder)["__getattr__"] = partial(_moved_class, home)


def _moved_class(home: str, name: str) -> type:
    if not name[0].isupper():
        raise AttributeError(name)
    return resolve_name(f"npm_toolkit.{home}:{_RENAMED.get(name, name)}")
