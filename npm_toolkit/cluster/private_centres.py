"""The space that rows are clustered in, and the release of each cluster's centre in the table's own units."""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from npm_toolkit.cluster.private_lloyd import Cells, moved
from npm_toolkit.data.scaling import Scaling
from npm_toolkit.privacy.codes import Classifier, Embedding
from npm_toolkit.privacy.rows import OFFSET_WEIGHTS, ProtectedRows
from npm_toolkit.svd.lengths import NO_LIMIT
from npm_toolkit.tables.bounds import Ranges

# The radius about a centre grows while the centre's noise is under this fraction of its cluster's spread.
_NEGLIGIBLE = 0.005
# It grows by at most this factor.
_MOST_WIDENING = 4.0
# It also holds people of another level, while the noise is under this fraction of the table's spread.
_TOLERABLE = 0.05


@dataclass(frozen=True, eq=False)
class Space:
    """A row x is clamped to its `ranges`, and becomes (x − `centre`) / `scale`.

    About `count` such rows have the root mean square length `spread`, and hardly any is over `longest`.
    `present` is the fraction of each column that is not missing.
    """

    ranges: Ranges
    centre: np.ndarray
    scale: np.ndarray
    present: np.ndarray
    count: float
    spread: float
    longest: float

    def scaling(self, device: torch.device) -> Scaling:
        return self.ranges.scaling(self.centre, self.scale, device)

    def embedding(self, axes: Tensor) -> Embedding:
        """Return the map onto orthonormal `axes`, in units that bring nearly every row within length 1."""
        scaling = self.scaling(axes.device)
        return Embedding(
            axes / self.longest,
            scaling.centre * scaling.factors,
            1 / scaling.factors,
            self.longest,
            False,
            scaling,
        )

    @property
    def level_distance(self) -> float:
        """The distance between two rows that differ in every category, by its two most distant levels."""
        ends = self.ranges.n_numeric + np.cumsum([0, *self.ranges.n_levels])
        return math.sqrt(sum(np.sort(self.scale[a:b] ** -2.0)[-2:].sum() for a, b in pairwise(ends)))

    def in_own_units(self, points: np.ndarray) -> np.ndarray:
        """Return points of this space as possible rows of the table. A logarithm is undone."""
        ranges = self.ranges
        rows = np.clip(self.centre + points * self.scale, ranges.low, ranges.high)
        if ranges.log_shifts is not None:
            logged = ~np.isnan(ranges.log_shifts)
            rows[:, logged] = np.exp(rows[:, logged].clip(max=math.log(NO_LIMIT))) - ranges.log_shifts[logged]
        return rows


def private_centres(
    rows: ProtectedRows, space: Space, embedding: Embedding, classifier: Classifier, rough: Cells, rounds: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
    """Spend the rest on each cluster's mean, from `rough` ones. Return means and sizes, each with its noise.

    Each row is clipped about its own cluster's centre, so the noise follows that cluster's spread.
    """
    d = rows.n_columns
    for left in range(rounds, 0, -1):
        share = rows.remaining / left**2
        noise = math.sqrt(d) * rows.noise_scale(math.sqrt(d) if rows.pure else 1, share) / rough.sizes
        # Distances vary less about their mean as the dimensions grow, though real columns are correlated.
        reach = 1 + 2 / min(math.sqrt(d), _MOST_WIDENING)
        radii = rough.spreads * reach * np.clip(np.sqrt(_NEGLIGIBLE / noise), 1, _MOST_WIDENING)
        # Clipping the few people who have another level than their cluster would shrink that level's share.
        with_levels = np.hypot(radii, space.level_distance)
        radii = np.maximum(radii, np.minimum(with_levels, _TOLERABLE * space.spread / noise))
        radii = radii.clip(
            space.longest * np.finfo(np.float32).eps, space.longest + np.linalg.norm(rough.centres, axis=1)
        )
        about, limits = (torch.from_numpy(each).to(rows.device) for each in (rough.centres, radii))
        sums, scale = rows.cluster_sums(
            embedding, classifier, space.scaling(rows.device), about, limits, share
        )
        found, deviations = moved(rough, radii, sums.cpu().numpy(), scale)
        # A missing value counted as the rough centre, so it shortened the step.
        steps = (found.centres - rough.centres) / space.present
        rough = Cells(rough.centres + steps, found.sizes, found.spreads)
    # A step is divided by a noisy size.
    size_noise = float(scale / OFFSET_WEIGHTS[1])
    errors = np.hypot(deviations[:, None] / space.present, steps * (size_noise / rough.sizes)[:, None])
    centres = space.in_own_units(rough.centres)
    slopes = np.ones_like(centres)
    if (shifts := space.ranges.log_shifts) is not None:
        slopes = np.where(np.isnan(shifts), 1, centres + shifts)
    return centres, errors * space.scale * slopes, rough.sizes, size_noise
