"""Private subspace computation on one engine, the noisy power method."""

from importlib import import_module
from typing import Any

from npm_toolkit.moved import keep_earlier_modules

__version__ = "0.4.0"

keep_earlier_modules()

# Each name is imported on first use, so that the command line starts without torch.
# Editors and type checkers read the same list in __init__.pyi.
_HOMES = {
    "Edge": "privacy.units",
    "Entry": "privacy.units",
    "Forecast": "tables.forecast",
    "Ledger": "storage.ledger",
    "Model": "recommend.model",
    "PowerResult": "linalg.power_method",
    "PrivateCommunities": "cluster.private_results",
    "PrivateCovariance": "tables.covariance",
    "PrivateLabels": "cluster.private_results",
    "PrivateLandmarks": "cluster.private_results",
    "PrivatePCA": "tables.pca",
    "PrivateSubspaces": "cluster.private_results",
    "RankingModel": "recommend.ranking_model",
    "RatingModel": "recommend.rating_model",
    "Receipt": "storage.public_receipt",
    "Regression": "tables.regression",
    "Row": "privacy.units",
    "SVDResult": "svd.private",
    "Spectral": "privacy.units",
    "SubspaceClustering": "cluster.subspace_clustering",
    "combine": "combining",
    "complete": "recommend.plain_completion",
    "forecast": "tables.forecast",
    "load": "storage.archive",
    "load_model": "storage.archive",
    "noisy_power_method": "linalg.power_method",
    "private_cluster": "cluster.private_clustering",
    "private_complete": "recommend.private_completion",
    "private_recommender": "recommend.private_ranking",
    "private_svd": "svd.private",
    "recommender": "recommend.plain_ranking",
    "report": "reporting.page",
    "sparse_codes": "cluster.lasso",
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
