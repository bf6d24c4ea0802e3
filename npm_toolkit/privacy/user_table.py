"""Users' values as a table, with a row for each user and a column for each item of a public catalogue."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from npm_toolkit.data.limits import SMALL_BYTES
from npm_toolkit.data.matrix.blocks import Block, DenseBlock
from npm_toolkit.data.matrix.passes import Part, Rows
from npm_toolkit.data.ratings.observed import Observed
from npm_toolkit.data.schema import Schema
from npm_toolkit.privacy import user_sums
from npm_toolkit.privacy.handle import PrivacyParameters
from npm_toolkit.privacy.ratings import ProtectedRatings
from npm_toolkit.privacy.receipt import Noisy
from npm_toolkit.privacy.rows import ProtectedRows
from npm_toolkit.privacy.units import Row
from npm_toolkit.privacy.users import even_weights


class ProtectedTable(ProtectedRatings):
    """Ratings that may also be read as the rows of a table."""

    def circle_sums(self, share: float) -> Noisy:
        """For each item, Σ (cos θ, sin θ, 1)/√(2t) over its users. θ is the value; t, the user's items."""
        query = user_sums.item_sums(self._by_item, _circle_points)
        return self._budget.release(query, share, "items' spreads")

    def as_rows(self) -> ProtectedRows:
        """Return a handle on the rest of this budget. One user more is one row more, so `Row` applies."""
        heights = self._by_item.collect(lambda block: block.n_rows)
        parts = self._by_item.map(partial(_as_part, self.device))
        if not parts.distributed:
            for part, first_row in zip(parts.parts, np.cumsum([0, *heights]).tolist(), strict=False):
                part.first_row = first_row
        d = len(self.catalogue)
        stored = Rows(parts, sum(heights), d).at_most(max(SMALL_BYTES // (8 * d), 1))
        table = replace(stored.mapped(_with_gaps), allows_missing=True)
        guarantee = self._whole.guarantee
        # The budget that these parameters open is never spent: `sub_budget`'s takes its place.
        unused = PrivacyParameters(guarantee.epsilon, guarantee.delta)
        rows = ProtectedRows(table, Row(1), unused, schema=Schema(allows_missing=True), allow_unusable=True)
        return rows.spending(self.sub_budget(self.remaining))


def _circle_points(block: Observed) -> Tensor:
    points = torch.stack([block.values.cos(), block.values.sin(), torch.ones_like(block.values)])
    return points * even_weights(block) / 2**0.5


def _as_part(device: torch.device, block: Observed) -> Part:
    return Part(block.to_scipy(), range(block.n_rows), 0, device)


def _with_gaps(block: Block) -> Block:
    """Make a sparse block dense, with NaN in each cell that is not stored."""
    assert not isinstance(block, DenseBlock)
    cells = block.matrix.tocoo()
    dense = np.full(cells.shape, np.nan)
    dense[cells.row, cells.col] = cells.data
    return DenseBlock(block.rows, torch.from_numpy(dense).to(block.device))
