"""The model file: NumPy arrays and a JSON header in one .npz archive. See docs/model-files.md."""

import json
import math
import os
from dataclasses import asdict, astuple
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
import torch

from npm_toolkit.completion.model.prior import Prior
from npm_toolkit.completion.model.state import Fit, ItemScales, KnownUsers, Scale
from npm_toolkit.data.ratings.ids import Ids
from npm_toolkit.engine.half_step import Side
from npm_toolkit.engine.loop import Record
from npm_toolkit.privacy.receipt import Receipt
from npm_toolkit.runtime.atomic import atomic_path

FORMAT, VERSION = "npm-toolkit model", 2


def write_model(path: str | os.PathLike[str], fit: Fit, users: KnownUsers) -> None:
    header = {
        "format": FORMAT,
        "version": VERSION,
        "method": fit.method,
        "converged": fit.converged,
        "noise": fit.noise,
        "scale": {name: value for name, value in asdict(fit.scale).items() if math.isfinite(value)},
        "items": {"text": fit.item_ids.text.tolist(), "integer": fit.item_ids.integer},
        "users": {"text": users.ids.text.tolist(), "integer": users.ids.integer},
        "trace": [asdict(record) for record in fit.trace],
        "receipt": fit.receipt and fit.receipt.to_dict(),
    }
    parts = {"item": fit.items, "user": users.side, "prior": fit.prior}
    arrays: dict[str, Any] = {
        f"{prefix}_{name}": tensor.contiguous().numpy()
        for prefix, part in parts.items()
        for name, tensor in vars(part).items()
    }
    arrays |= {"rated_offsets": users.rated.indptr, "rated_items": users.rated.indices}
    arrays["mean_ratings"] = users.mean_ratings
    if fit.item_scales:
        arrays["item_scales"] = np.stack(astuple(fit.item_scales))
    if fit.popularity is not None:
        arrays["popularity"] = fit.popularity.numpy()
    with atomic_path(path) as scratch, scratch.open("wb") as file:
        np.savez(file, header=np.frombuffer(json.dumps(header).encode(), dtype=np.uint8), **arrays)


def read_model(path: str | os.PathLike[str]) -> tuple[Fit, KnownUsers]:
    with Path(path).open("rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                header = json.loads(archive["header"].tobytes())
                if header["format"] != FORMAT or header["version"] < 1:
                    raise ValueError("its header is of another kind")
                if header["version"] <= VERSION:
                    return _rebuild(header, dict(archive))
        except Exception as error:  # The zip, NumPy and JSON readers each have errors of their own.
            raise ValueError(
                f"{path} is damaged or is not an npm-toolkit model ({error}). Restore it, or fit it again."
            ) from error
    raise ValueError(
        f"{path} has format version {header['version']}, and this npm-toolkit reads up to version {VERSION}. "
        "Upgrade npm-toolkit."
    )


def _rebuild(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> tuple[Fit, KnownUsers]:
    item_ids, user_ids = Ids.from_text(**header["items"]), Ids.from_text(**header["users"])
    noise, scale = float(header["noise"]), Scale(**header["scale"])
    if not (item_ids.text.is_unique and user_ids.text.is_unique):
        raise ValueError("it repeats an id")
    if not (0 < noise < math.inf and 0 < scale.unit < math.inf and math.isfinite(scale.offset)):
        raise ValueError("its scale is out of range")
    n_items, n_users = len(item_ids) + 1, len(user_ids) + 1
    size, width = arrays["item_means"].shape[1], arrays["prior_patterns"].shape[1]
    n_packed = size * (size + 1) // 2
    dtype = np.float32 if arrays["item_means"].dtype == np.float32 else np.float64

    def tensor(name: str, *shape: int, dtype: type = dtype) -> torch.Tensor:
        if arrays[name].shape != shape or not np.isfinite(arrays[name]).all():
            raise ValueError(f"{name} is not a finite array of shape {shape}")
        return torch.from_numpy(arrays[name].astype(dtype, copy=False))

    items = Side(tensor("item_means", n_items, size), tensor("item_covariances", n_items, n_packed))
    users = Side(tensor("user_means", n_users, size), tensor("user_covariances", n_users, n_packed))
    prior = Prior(
        tensor("prior_weights", 2 + width, size),
        tensor("prior_covariance", size, size, dtype=np.float64),
        tensor("prior_patterns", n_items, width),
        tensor("prior_log_count_range", 2),
    )
    cells = np.ones(len(arrays["rated_items"]), dtype=bool), arrays["rated_items"], arrays["rated_offsets"]
    rated = scipy.sparse.csr_array(cells, shape=(n_users, len(item_ids)))
    rated.check_format(full_check=True)
    trace = tuple(Record(**record) for record in header["trace"])
    receipt = header["receipt"] and Receipt.from_dict(header["receipt"])
    fit = Fit(
        header["method"],
        item_ids,
        items,
        users[-1:],
        prior,
        noise,
        scale,
        trace,
        receipt,
        header["converged"],
        _item_scales(arrays["item_scales"], n_items) if "item_scales" in arrays else None,
        tensor("popularity", len(item_ids)) if "popularity" in arrays else None,
    )
    return fit, KnownUsers(user_ids, users, rated, tensor("mean_ratings", n_users, dtype=float).numpy())


def _item_scales(rows: np.ndarray, n_items: int) -> ItemScales:
    if rows.shape != (4, n_items):
        raise ValueError(f"item_scales is not of shape {(4, n_items)}")
    scales = ItemScales(*rows.astype(np.float64))
    in_order = (scales.lows <= scales.offsets) & (scales.offsets <= scales.highs)
    if not (np.isfinite(rows[:2]) & (scales.units > 0) & in_order).all():
        raise ValueError("item_scales is out of range")
    return scales
