"""What public rows say of a table's columns. The preparation checks it against releases before using it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from npm_toolkit.data.limits import BLOCK_CELLS
from npm_toolkit.data.matrix.passes import Rows
from npm_toolkit.data.scaling import Scaling
from npm_toolkit.privacy.row_sums import POINT_STEPS, circle
from npm_toolkit.svd.lengths import NO_LIMIT
from npm_toolkit.svd.public import Prior
from npm_toolkit.tables.bounds import Ranges


@dataclass(frozen=True, eq=False)
class Sample:
    """Public `rows`, and for each column its mean, its standard deviation and its least and greatest value.

    `spike` is the fraction of a column at its anchor. All are of clamped values, after any logarithm.
    """

    rows: Rows
    mean: np.ndarray
    deviation: np.ndarray
    ends: np.ndarray
    spike: np.ndarray
    prior: Prior

    @classmethod
    def of(cls, rows: Rows, ranges: Ranges, k: int, standardize: bool) -> "Sample":
        """Describe the rows, with a prior for `k` components. A column with no value lies at its anchor."""
        anchor = ranges.anchor
        ones = np.ones_like(anchor)
        blocks = rows.unfilled().at_most(max(BLOCK_CELLS // len(anchor), 1))

        def by_block(centre: np.ndarray, function: Callable[[Tensor], Tensor]) -> np.ndarray:
            scaling = ranges.scaling(centre, ones, rows.device)
            return blocks.stack(lambda block: function(scaling(block.dense()))[None]).cpu().numpy()

        def average(centre: np.ndarray, function: Callable[[Tensor], Tensor]) -> np.ndarray:
            return by_block(centre, lambda cells: function(cells).nansum(dim=0)).sum(axis=0) / counts

        counts = by_block(anchor, lambda cells: (cells == cells).sum(dim=0)).sum(axis=0).clip(min=1)
        mean = anchor + average(anchor, torch.positive)
        deviation = np.sqrt(average(mean, torch.square))
        ends = by_block(mean, lambda cells: torch.stack(cells.nan_to_num().aminmax(dim=0)))
        if abs(mean + ends).max() > NO_LIMIT or 0 < deviation.max() < 1 / NO_LIMIT:
            raise ValueError(
                f"The public rows must lie within ±{NO_LIMIT:g}, and vary by at least {1 / NO_LIMIT:g}. "
                "Give them the units of the private rows."
            )
        units = np.where(np.arange(len(mean)) < ranges.n_numeric, deviation, np.sqrt(abs(mean)))
        units = np.where((units > 0) & standardize, units, 1)
        prior = Prior.of(rows.scaled(ranges.scaling(mean, units, rows.device)), k)
        ends = mean + np.stack([ends.min(axis=(0, 1)), ends.max(axis=(0, 1))])
        return cls(rows, mean, deviation, ends, average(anchor, torch.logical_not), prior)

    def circle_points(self, scaling: Scaling) -> Tensor:
        """Return the mean of the terms that these rows would add to `ProtectedRows.circle_sums`."""
        term = partial(circle, scaling)
        total = self.rows.unfilled().sum(lambda block: block.cell_sum(term, block.row_counts))
        return total / (POINT_STEPS * self.rows.n_rows)
