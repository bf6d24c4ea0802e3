"""Place landmarks by Lloyd's steps under `Row` privacy.

The landmarks grow in number by splitting. Each row is clipped about its own landmark, so the noise falls as
the landmarks tighten.

References
----------
Linde, Buzo and Gray, "An Algorithm for Vector Quantizer Design", IEEE Transactions on Communications, 1980.
Ward, "Hierarchical Grouping to Optimize an Objective Function", Journal of the American Statistical
Association, 1963.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.spatial.distance import cdist
from torch import Tensor

from npm_toolkit.cluster.private_space import SETTINGS, noise_length
from npm_toolkit.linalg.loop import Tracer
from npm_toolkit.privacy.rows import OFFSET_WEIGHTS, ProtectedRows
from npm_toolkit.progress import track

# A row is clipped at this many times the mean distance from its landmark.
_REACH = 1.2
# The rounds after the landmarks have reached their number.
SETTLING_ROUNDS = 3
# Time grows with the landmarks, and accuracy stops growing about here.
MOST_LANDMARKS = 300


@dataclass(frozen=True, eq=False)
class Cells:
    """Landmarks as the rows of `centres`, each with its number of people and their mean distance from it."""

    centres: np.ndarray
    sizes: np.ndarray
    spreads: np.ndarray

    @classmethod
    def at_origin(cls, n_columns: int, count: float, spread: float) -> "Cells":
        return cls(np.zeros((1, n_columns)), np.array([max(count, 1.0)]), np.array([spread]))

    def __len__(self) -> int:
        return len(self.sizes)

    def taken(self, places: np.ndarray) -> "Cells":
        return Cells(self.centres[places], self.sizes[places], self.spreads[places])

    def joined(self, labels: np.ndarray, count: int = 0) -> "Cells":
        """Return one landmark for each label, and `count` at least. An unused label has one at the origin."""
        members = np.eye(max(labels.max() + 1, count))[labels].T * self.sizes
        sizes = np.where(members.any(axis=1), members.sum(axis=1), 1)
        centres = members @ self.centres / sizes[:, None]
        squares = self.spreads**2 + np.square(self.centres - centres[labels]).sum(axis=1)
        return Cells(centres, sizes, np.sqrt(members @ squares / sizes))

    def ward(self, count: int) -> np.ndarray:
        """Give the landmarks `count` labels, by merging in turn the pair that adds the least variance."""

        def added_variance(members: Tensor) -> Tensor:
            groups = self.joined(members.argmax(dim=0).numpy())
            costs = cdist(groups.centres, groups.centres, "sqeuclidean")
            return torch.from_numpy(costs / np.add.outer(1 / groups.sizes, 1 / groups.sizes))

        return merged(torch.eye(len(self), device="cpu"), count, added_variance).argmax(dim=0).numpy()

    def unexplained(self, n_clusters: int) -> float:
        """Return the fraction of the variance that lies within the clusters of Ward's rule."""
        clusters, whole = (self.joined(self.ward(count)) for count in (n_clusters, 1))
        return float(clusters.sizes @ clusters.spreads**2 / (whole.sizes @ whole.spreads**2))

    def split(self, wanted: int, rng: np.random.Generator) -> "Cells":
        """Halve the landmarks that hold the most variance along random planes, until there are `wanted`."""
        if len(self) >= wanted:
            return self
        chosen = np.argsort(-self.sizes * self.spreads**2)[: min(wanted - len(self), max(len(self) // 2, 1))]
        nudges = rng.standard_normal(self.centres[chosen].shape) * self.spreads[chosen, None] / 100
        cells = self.taken(np.r_[np.arange(len(self)), chosen])
        for places, sign in (chosen, 1), (slice(len(self), None), -1):
            cells.centres[places] += sign * nudges
            cells.sizes[places] /= 2
        return cells.split(wanted, rng)

    def moved(self, radii: np.ndarray, sums: np.ndarray, noise: float) -> tuple["Cells", np.ndarray]:
        """Return the landmarks at the means that `offset_sums` released, and the noise in their entries."""
        of_offset, of_count, of_length = OFFSET_WEIGHTS
        sizes = np.maximum(sums[:, -2], noise) / of_count
        steps = sums[:, :-2] / of_offset * (radii / sizes)[:, None]
        # The mean distance over the radius. The noisier it is, the more it is shrunk to its earlier value.
        error = noise / of_length / sizes
        ratios = np.clip(1 + sums[:, -1] / of_length / sizes, np.minimum(error, 1), 2)
        ratios += (1 / _REACH - ratios) * error**2 / (error**2 + 1 / 4)
        # The distances were from the old centre, so the squared step, less its noise, comes off them.
        deviations = noise / of_offset * radii / sizes
        closer = np.square(steps).sum(axis=1) - steps.shape[1] * deviations**2
        spreads = np.sqrt(np.maximum((ratios * radii) ** 2 - closer.clip(min=0), (ratios * radii / 2) ** 2))
        return Cells(self.centres + steps, sizes, spreads), deviations


def merged(sums: Tensor, count: int, costs: Callable[[Tensor], Tensor]) -> Tensor:
    """Add up the pair of `sums` with the least entry in the matrix `costs(sums)`, until `count` are left."""
    while len(sums) > count:
        first, second = divmod(int(costs(sums).fill_diagonal_(math.inf).argmin()), len(sums))
        others = [at for at in range(len(sums)) if at not in (first, second)]
        sums = torch.cat([sums[others], sums[[first]] + sums[[second]]])
    return sums


def affordable(rows: ProtectedRows, count: float, n_columns: int) -> int:
    """Return the number of landmarks that `count` people can bear, with the budget that remains."""
    noise = noise_length(rows, n_columns, rows.remaining / (2 * SETTLING_ROUNDS))
    return min(int(count / (SETTINGS.people_per_noise * noise)), MOST_LANDMARKS)


def doubling(start: int, wanted: int) -> list[int]:
    """Return the numbers of landmarks on the way from `start` to `wanted`."""
    return [start, *doubling(2 * start, wanted)] if start < wanted else [wanted]


def placed(
    points: ProtectedRows, cells: Cells, numbers: Sequence[int], tracer: Tracer, progress: bool
) -> Cells:
    """Spend the rest on a round for each of `numbers`, before which the landmarks are split up to it.

    A last round follows with no split, since the halves of a landmark take a round to part.
    """
    # A round with more landmarks has fewer people for each, so it takes a larger share.
    weights = np.sqrt([*numbers, numbers[-1]])
    for done, number in enumerate(track([*numbers, 1], len(weights), "Private landmarks", progress)):
        share = points.remaining * weights[done] / weights[done:].sum()
        cells, is_clear = stepped(points, cells.split(number, points.rng), share, tracer)
        cells = cells.taken(is_clear)
    return cells


def stepped(points: ProtectedRows, cells: Cells, share: float, tracer: Tracer) -> tuple[Cells, np.ndarray]:
    """Take one of Lloyd's steps, shrunk as by James and Stein. Also mark the landmarks that have people."""
    radii = np.maximum(_REACH * cells.spreads, np.finfo(float).eps)
    centres, limits = (torch.from_numpy(each).to(points.device) for each in (cells.centres, radii))
    sums, noise = points.offset_sums(centres, limits, share)
    tracer.note("landmarks", sums[:, :-2].T if len(sums) < points.n_columns else sums[:, :-2], noise)
    found, deviations = cells.moved(radii, sums.cpu().numpy(), noise)
    steps = found.centres - cells.centres
    squares = np.square(steps).sum(axis=1).clip(min=np.finfo(float).eps ** 4)
    kept = (1 - max(steps.shape[1] - 2, 0) * deviations**2 / squares).clip(min=0)
    is_clear = (found.sizes > noise / OFFSET_WEIGHTS[1]) | (found.sizes == found.sizes.max())
    return replace(found, centres=cells.centres + kept[:, None] * steps), is_clear
