"""A rating model's part of the archive."""

import math
from dataclasses import asdict, astuple
from typing import Any

import numpy as np

from npm_toolkit.recommend.rating_state import Fit, ItemScales, KnownUsers, Posterior, Prior, Scale
from npm_toolkit.storage.archive import Archive, read_ids


def contents(fit: Fit, users: KnownUsers) -> tuple[dict[str, Any], dict[str, Any]]:
    header = {
        "converged": fit.converged,
        "noise": fit.noise,
        "scale": {name: value for name, value in asdict(fit.scale).items() if math.isfinite(value)},
    }
    parts = {"item": fit.items, "user": users.side, "prior": fit.prior}
    arrays: dict[str, Any] = {
        f"{prefix}_{name}": array for prefix, part in parts.items() for name, array in vars(part).items()
    }
    arrays["mean_ratings"] = users.mean_ratings
    arrays["item_scales"] = np.stack(astuple(fit.item_scales)) if fit.item_scales else None
    arrays["popularity"] = fit.popularity
    return header, arrays


def read_sides(archive: Archive) -> tuple[Fit, KnownUsers]:
    header = archive.header
    arrays = archive.arrays
    item_ids = read_ids(header["items"])
    user_ids = read_ids(header["users"])
    noise = _number(header["noise"])
    scale = Scale(**{name: _number(value) for name, value in header["scale"].items()})
    if not (
        0 < noise < math.inf
        and 0 < scale.unit < math.inf
        and math.isfinite(scale.offset)
        and scale.low <= scale.high
    ):
        raise ValueError("its scale is out of range")
    n_items = len(item_ids) + 1
    n_users = len(user_ids) + 1
    size = arrays["item_means"].shape[1]
    width = arrays["prior_patterns"].shape[1]
    n_packed = size * (size + 1) // 2
    dtype = np.float32 if arrays["item_means"].dtype == np.float32 else np.float64

    def take(name: str, *shape: int, dtype: type = dtype) -> np.ndarray:
        return archive.array(name, *shape).astype(dtype, copy=False)

    items = Posterior(take("item_means", n_items, size), take("item_covariances", n_items, n_packed))
    users = Posterior(take("user_means", n_users, size), take("user_covariances", n_users, n_packed))
    prior = Prior(
        take("prior_weights", 2 + width, size),
        take("prior_covariance", size, size, dtype=np.float64),
        take("prior_patterns", n_items, width),
        take("prior_log_count_range", 2),
    )
    spectrum = np.linalg.eigvalsh(prior.covariance)
    # A rank above the data's own leaves variances that rounding can push just below 0.
    rounding = size * np.finfo(np.float32).eps * spectrum[-1]
    if not np.linalg.slogdet(prior.covariance).sign or spectrum[0] < -rounding:
        raise ValueError("prior_covariance is not positive definite")
    if not isinstance(header["method"], str) or not isinstance(header["converged"], bool | None):
        raise ValueError("its method is not described")
    rated = archive.pattern("rated", n_users, len(item_ids))
    fit = Fit(
        header["method"],
        item_ids,
        items,
        users[-1:],
        prior,
        noise,
        scale,
        archive.trace,
        archive.receipt,
        header["converged"],
        _item_scales(arrays["item_scales"], n_items) if "item_scales" in arrays else None,
        take("popularity", len(item_ids)) if "popularity" in arrays else None,
    )
    return fit, KnownUsers(user_ids, users, rated, take("mean_ratings", n_users, dtype=float))


def _number(value: Any) -> float:
    if type(value) not in (int, float):
        raise ValueError(f"its scale holds {value!r}, which is not a number")
    return float(value)


def _item_scales(rows: np.ndarray, n_items: int) -> ItemScales:
    if rows.shape != (4, n_items):
        raise ValueError(f"item_scales is not of shape {(4, n_items)}")
    scales = ItemScales(*rows.astype(np.float64))
    in_order = (scales.lows <= scales.offsets) & (scales.offsets <= scales.highs)
    if not (np.isfinite(rows[:2]) & (scales.units > 0) & in_order).all():
        raise ValueError("item_scales is out of range")
    return scales
