"""Earlier homes of what has moved. A pickle names each class by its home, so these stay importable."""

import sys
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

# For each earlier module: its names, and where each is now.
_MOVED = {
    "clustering.lasso": {"sparse_codes": "clustering.lasso.codes.sparse_codes"},
    "clustering.private": {
        "PrivateLabels": "clustering.private.results.PrivateLabels",
        "PrivateSubspaces": "clustering.private.results.PrivateSubspaces",
        "private_cluster": "clustering.private.cluster.private_cluster",
    },
    "completion.fit": {"complete": "completion.fits.complete.complete"},
    "completion.half_step": {"Side": "engine.half_step.Side"},
    "completion.ids": {"Ids": "data.ratings.ids.Ids"},
    "completion.model": {
        "Model": "completion.model.rating_model.RatingModel",
        "load_model": "loading.load_model",
    },
    "completion.prior": {"Prior": "completion.model.prior.Prior"},
    "completion.private": {"private_complete": "completion.private.complete.private_complete"},
    "completion.state": {name: f"completion.model.state.{name}" for name in ("Fit", "KnownUsers", "Scale")},
}
# These names are packages now, and each forwards from its own ``__init__``.
_PACKAGES = ("clustering.lasso", "clustering.private", "completion.model", "completion.private")


def forward(module: str, name: str) -> Any:
    """Return what `module` once held under `name`."""
    target = _MOVED[module.removeprefix("npm_toolkit.")].get(name)
    if target is None:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    home, _, leaf = target.rpartition(".")
    return getattr(import_module(f"npm_toolkit.{home}"), leaf)


def keep_earlier_modules() -> None:
    """Register a stand-in for each module that is gone. It imports nothing until it is asked for a name."""
    for earlier in _MOVED.keys() - _PACKAGES:
        stand_in = ModuleType(f"npm_toolkit.{earlier}")
        vars(stand_in)["__getattr__"] = partial(forward, stand_in.__name__)
        sys.modules[stand_in.__name__] = stand_in
