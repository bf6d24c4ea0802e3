"""What all stages of a clustering of people work with: the plan of the budget, and the space of the rows."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from npm_toolkit.conventions import NUMBER_SHARE
from npm_toolkit.data.scaling import Scaling
from npm_toolkit.linalg.loop import Tracer
from npm_toolkit.privacy.codes import Embedding
from npm_toolkit.privacy.rows import ProtectedRows
from npm_toolkit.svd.lengths import NO_LIMIT
from npm_toolkit.svd.private import SVDResult
from npm_toolkit.svd.solution import Request
from npm_toolkit.svd.solver import solve
from npm_toolkit.tables.bounds import Ranges
from npm_toolkit.tables.pca import PrivatePCA
from npm_toolkit.tables.preparation import SETTINGS as PREPARATION
from npm_toolkit.tables.preparation import prepare
from npm_toolkit.tensors import to_numpy


@dataclass(frozen=True)
class PeopleSettings:
    # The share of the further columns, if any are asked for. The clustering takes the rest as its whole.
    profiles_share: float = 0.1
    # The sub-budget within which the rows are centred and scaled. At most about half of it is spent.
    preparation_share: float = 0.55
    # The share of the private PCA that compresses the rows.
    subspace_share: float = 0.15
    # The share of the first, rough landmarks, out of what then remains.
    rough_share: float = 0.15
    # The share of the last release, which gives the clusters' centres or bases, out of what remains.
    centres_share: float = 0.2
    # The same share for clusters by direction, whose many landmarks need nearly all of the budget.
    direction_centres_share: float = 0.04

    # The rough landmarks suit a matrix if under this fraction of its variance lies within their clusters.
    most_unexplained: float = 0.22
    # The rounded rows have room for this many times the longest distance that was released.
    room: float = 4.0
    # A released value stands out of its noise from this many standard deviations.
    significant: float = 2.0
    # A landmark gets enough people for their sum to be this many times as long as its noise.
    people_per_noise: float = 3.0


SETTINGS = PeopleSettings()


def noise_length(rows: ProtectedRows, n_columns: int, share: float) -> float:
    """Return the length of the noise in a sum of unit vectors with `n_columns` entries, at this share."""
    return math.sqrt(n_columns) * rows.noise_scale(math.sqrt(n_columns) if rows.pure else 1, share)


@dataclass(frozen=True, eq=False)
class Space:
    """A row x is clamped to its `ranges`, and becomes (x − `centre`) / `scale`. `view` has those rows.

    About `count` of them have the root mean square length `spread`, and hardly any is over `longest`.
    `present` is the fraction of each column that is not missing. Once the rows are compressed, `axes` has
    their leading directions as columns, and `values` the singular values. `is_matrix` says that the columns
    have one unit and no bounds. With `by_direction`, x is first scaled to length 1.
    """

    ranges: Ranges
    centre: np.ndarray
    scale: np.ndarray
    present: np.ndarray
    count: float
    spread: float
    longest: float
    view: ProtectedRows
    is_matrix: bool = False
    by_direction: bool = False
    axes: Tensor | None = None
    values: Tensor | None = None

    @property
    def scaling(self) -> Scaling:
        return self.ranges.scaling(self.centre, self.scale, self.view.device)

    @property
    def mean_length(self) -> float:
        """The distance of the centre from the origin, in units of the spread."""
        return float(np.linalg.norm(self.centre / self.scale)) / self.spread

    def embedding(self, axes: Tensor) -> Embedding:
        return Embedding(axes, self.scaling, self.longest, self.by_direction)

    def tensor(self, array: object) -> Tensor:
        return torch.asarray(array, dtype=torch.float64, device=self.view.device, copy=True)

    def compressed(self, request: Request, least: int, tracer: Tracer) -> "Space":
        """Release axes, unless the space has some. After the first `least`, those of noise are dropped."""
        if self.axes is not None:
            return self
        found = solve(self.view.sub_budget(SETTINGS.subspace_share), request)
        tracer.trace += found.trace
        kept = max(int((~found.mostly_noise).sum()), least)
        values = found.values[:kept].clamp(min=found.noise_floor)
        return replace(self, axes=found.right[:, :kept], values=values)

    def in_own_units(self, points: np.ndarray) -> np.ndarray:
        """Return points of this space as possible rows of the table. A logarithm is undone."""
        ranges = self.ranges
        rows = np.clip(self.centre + points * self.scale, ranges.low, ranges.high)
        if ranges.log_shifts is not None:
            logged = ~np.isnan(ranges.log_shifts)
            rows[:, logged] = np.exp(rows[:, logged].clip(max=math.log(NO_LIMIT))) - ranges.log_shifts[logged]
        return rows


def prepared_space(
    rows: ProtectedRows, ranges: Ranges | None = None, standardize: bool = False, centred: bool = True
) -> Space:
    """Prepare the rows as a PCA would. A matrix has no `ranges`, and its rows are about `max_norm` long."""
    found = prepare(
        rows.sub_budget(rows.remaining * SETTINGS.preparation_share),
        ranges or Ranges.of_ball(rows.n_columns, np.inf),
        standardize=standardize,
        method="power",
        goal=PREPARATION.rough_centre if centred else math.inf,
        unit=rows.unit.max_norm,
    )
    spread = math.sqrt(found.lengths.mean_square())
    longest = SETTINGS.room * found.lengths.quantile(1 - 1e-9)
    columns = found.ranges, found.centre, found.scale, found.present
    return Space(*columns, found.count, spread, longest, found.view(rows), is_matrix=ranges is None)


def earlier_space(rows: ProtectedRows, earlier: PrivatePCA | SVDResult, width: int) -> Space:
    """Take the first `width` axes of an earlier release. A PCA also has the centre, scales and bounds."""
    if isinstance(earlier, SVDResult):
        space = prepared_space(rows)
        axes, values = earlier.components, earlier.singular_values.clip(min=earlier.noise_floor)
    else:
        centre, scale, variances, parts = (
            to_numpy(getattr(earlier, name)).astype(float)
            for name in ("mean_", "scale_", "explained_variance_", "explained_variance_ratio_")
        )
        limits = getattr(earlier, "_limits", None)
        ranges = Ranges(*np.transpose(limits)) if limits else Ranges.of_ball(len(centre), np.inf)
        count = max(float(rows.count(NUMBER_SHARE).value), 1)
        spread = math.sqrt(variances.sum() / parts.sum()) if parts.any() else earlier.radius_
        longest = SETTINGS.room * max(earlier.radius_, spread)
        space = Space(ranges, centre, scale, np.ones(len(centre)), count, spread, longest, rows)
        axes, values = earlier.components_, earlier.singular_values_
    return replace(space, axes=space.tensor(axes[:width]).T, values=space.tensor(values[:width]))
