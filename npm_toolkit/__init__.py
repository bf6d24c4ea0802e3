"""Private subspace computation on one engine, the noisy power method."""

from importlib import import_module
from typing import Any

from npm_toolkit.moved import keep_earlier_modules

keep_earlier_modules()

# Each name is imported on first use, so that the command line starts without torch.
_HOMES = {
    "Entry": "privacy.units",
    "Ledger": "privacy.ledger",
    "PrivatePCA": "svd.pca",
    "Row": "privacy.units",
    "Spectral": "privacy.units",
    "SubspaceClustering": "clustering.estimator",
    "complete": "completion.fits.complete",
    "load_model": "completion.model.rating_model",
    "noisy_power_method": "engine.power_method",
    "private_cluster": "clustering.private.cluster",
    "private_complete": "completion.private.complete",
    "private_svd": "svd.private",
    "sparse_codes": "clustering.lasso.codes",
}
_MODULES = ("datasets", "diagnostics", "notices", "plots")
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in _MODULES:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*_HOMES, *_MODULES]
