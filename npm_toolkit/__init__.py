"""Private subspace computation on one engine, the noisy power method."""

from importlib import import_module
from typing import Any

from npm_toolkit.moved import keep_earlier_modules

__version__ = "0.2.0"

keep_earlier_modules()

# Each name is imported on first use, so that the command line starts without torch.
# Editors and type checkers read the same list in __init__.pyi.
_HOMES = {
    "Edge": "privacy.units",
    "Entry": "privacy.units",
    "Forecast": "svd.forecast",
    "Ledger": "privacy.ledger",
    "Model": "completion.model.base",
    "PowerResult": "engine.power_method",
    "PrivateCommunities": "clustering.private.results",
    "PrivateLabels": "clustering.private.results",
    "PrivateLandmarks": "clustering.private.results",
    "PrivatePCA": "svd.pca",
    "PrivateSubspaces": "clustering.private.results",
    "RankingModel": "completion.ranking.model",
    "RatingModel": "completion.model.rating_model",
    "Receipt": "privacy.receipt",
    "Row": "privacy.units",
    "SVDResult": "svd.private",
    "Spectral": "privacy.units",
    "SubspaceClustering": "clustering.estimator",
    "complete": "completion.fits.complete",
    "forecast": "svd.forecast",
    "load": "loading",
    "load_model": "loading",
    "noisy_power_method": "engine.power_method",
    "private_cluster": "clustering.private.cluster",
    "private_complete": "completion.private.complete",
    "private_recommender": "completion.ranking.private",
    "private_svd": "svd.private",
    "recommender": "completion.ranking.plain",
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
    return [*_HOMES, *_MODULES, "__version__"]
