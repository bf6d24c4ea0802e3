"""Release each cluster's means of further columns, which take no part in the clustering."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from npm_toolkit.data.schema import Schema
from npm_toolkit.privacy.codes import Classifier, Embedding
from npm_toolkit.privacy.rows import ProtectedRows
from npm_toolkit.tables.bounds import checked_levels


@dataclass(frozen=True)
class FurtherColumns:
    """The columns of `means_of` and `shares_of`, with the `bounds` of each number as a row."""

    schema: Schema
    bounds: np.ndarray

    @classmethod
    def declared(cls, means_of: Any, shares_of: Any) -> "FurtherColumns | None":
        if not isinstance(means_of, Mapping | None):
            raise TypeError('means_of must map each column to its bounds, such as {"age": (18, 100)}.')
        bounds = {name: _checked_bounds(name, ends) for name, ends in (means_of or {}).items()}
        levels = checked_levels(shares_of, "shares_of")
        if both := [name for name in bounds if name in levels]:
            raise ValueError(f"Column {both[0]!r} is in both means_of and shares_of. Keep it in one.")
        if not (bounds or levels):
            return None
        return cls(Schema(tuple(bounds), levels), np.reshape([*bounds.values()], (-1, 2)))


def private_profiles(
    rows: ProtectedRows, further: FurtherColumns, embedding: Embedding, classifier: Classifier
) -> tuple[Tensor, Tensor]:
    """Spend the rest. Return each cluster's means and shares, and the standard deviations of their noise."""
    low, high = torch.tensor(further.bounds, dtype=torch.float64, device=rows.device).T
    totals, scale = rows.cluster_totals(embedding, classifier, low, high, rows.remaining)
    n_numbers = len(low)
    n_levels = totals.shape[1] - 2 * n_numbers - 1
    places, complements, levels, sizes = totals.split([n_numbers, n_numbers, n_levels, 1], dim=1)
    present = (places + complements).clamp(min=scale)
    sizes = sizes.clamp(min=scale)
    means = (places / present).clamp(0, 1)
    shares = (levels / sizes).clamp(0, 1)
    # Each is a ratio of noisy sums, so its noise follows from the delta method.
    means_noise = scale * means.hypot(1 - means) / present
    shares_noise = scale * (1 + shares**2).sqrt() / sizes
    values = torch.cat([low + (high - low) * means, shares], dim=1)
    return values, torch.cat([(high - low) * means_noise, shares_noise], dim=1)


def _checked_bounds(name: Hashable, ends: Any) -> tuple[float, float]:
    try:
        low, high = map(float, ends)
    except (TypeError, ValueError):
        low = high = np.nan
    if isinstance(ends, str) or not 0 < high - low < np.inf:
        raise ValueError(f"The mean of {name!r} needs two finite bounds, low below high, not {ends!r}.")
    return low, high
