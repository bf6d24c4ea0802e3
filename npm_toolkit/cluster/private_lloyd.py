"""Place landmarks by Lloyd's steps under `Row` privacy, and join them into clusters.

The landmarks grow from one by splitting. Each row is clipped about its own landmark, so the noise falls as
the landmarks tighten. They are joined across the gaps between them or, where those do not settle it, by
Ward's rule.

References
----------
Linde, Buzo and Gray, "An Algorithm for Vector Quantizer Design", IEEE Transactions on Communications, 1980.
Ward, "Hierarchical Grouping to Optimize an Objective Function", Journal of the American Statistical
Association, 1963.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree
from scipy.spatial.distance import cdist

from npm_toolkit.linalg.loop import Tracer
from npm_toolkit.privacy.rows import OFFSET_WEIGHTS, ProtectedRows


@dataclass(frozen=True)
class LloydSettings:
    # The landmarks for each cluster, and in all where the number of clusters is sought.
    per_cluster: int = 3
    most_sought: int = 96
    # A landmark gets enough people for their sum to be this many times as long as its noise.
    people_per_noise: float = 3.0
    # A row is clipped at this many times the mean distance from its landmark.
    reach: float = 1.2
    # A landmark is dropped if its count is under this many standard deviations of its noise.
    least_count: float = 2.0
    # The rounds after the landmarks have reached their number.
    settling_rounds: int = 3
    # The share of the counts between landmarks, and that of the rounds after they are joined.
    gaps_share: float = 0.16
    joined_share: float = 0.2
    # There is a gap between two landmarks if the point between them gets under this fraction of their people.
    gap_depth: float = 0.2
    # That many people are at least this many standard deviations of the noise, for a usual landmark.
    gap_signal: float = 5.0
    # Such a count also varies by about this much through sampling, however large the budget is.
    gap_sampling: float = 4.0


SETTINGS = LloydSettings()


@dataclass(frozen=True, eq=False)
class Cells:
    """Landmarks as the rows of `centres`, each with its number of people and their mean distance from it."""

    centres: np.ndarray
    sizes: np.ndarray
    spreads: np.ndarray

    def __len__(self) -> int:
        return len(self.sizes)

    def taken(self, places: np.ndarray) -> "Cells":
        return Cells(self.centres[places], self.sizes[places], self.spreads[places])

    def joined(self, labels: np.ndarray) -> "Cells":
        """Return one landmark for each label."""
        members = np.eye(labels.max() + 1)[labels].T * self.sizes
        sizes = members.sum(axis=1)
        centres = members @ self.centres / sizes[:, None]
        squares = self.spreads**2 + np.square(self.centres - centres[labels]).sum(axis=1)
        return Cells(centres, sizes, np.sqrt(members @ squares / sizes))

    def unexplained(self, n_clusters: int) -> float:
        """Return the fraction of the variance that lies within the clusters of Ward's rule."""
        clusters, whole = (self.joined(ward(self, count)) for count in (n_clusters, 1))
        return float(clusters.sizes @ clusters.spreads**2 / (whole.sizes @ whole.spreads**2))


def affordable(points: ProtectedRows, count: float, n_clusters: int | None) -> int:
    """Return the number of landmarks for about `count` people, from the budget that remains."""
    p = points.n_columns
    share = points.remaining / (2 * SETTINGS.settling_rounds)
    noise = math.sqrt(p) * points.noise_scale(math.sqrt(p) if points.pure else 1, share)
    most = int(count / (SETTINGS.people_per_noise * noise))
    if n_clusters is None:
        return int(np.clip(most // SETTINGS.per_cluster, 2 * SETTINGS.per_cluster, SETTINGS.most_sought))
    return int(np.clip(most, n_clusters + n_clusters // 2, SETTINGS.per_cluster * n_clusters))


def grown(points: ProtectedRows, count: float, spread: float, wanted: int, tracer: Tracer) -> Cells:
    """Spend the rest on doubling the landmarks up to `wanted`, from one at the origin with this `spread`."""
    cells = Cells(np.zeros((1, points.n_columns)), np.array([max(count, 1.0)]), np.array([spread]))
    # Two rounds find the one centre. Each later round has half as many people for a landmark.
    numbers = [1, *np.minimum(2 ** np.arange(math.ceil(math.log2(wanted)) + 1), wanted), wanted]
    weights = np.sqrt(numbers)
    for done, number in enumerate(numbers):
        share = points.remaining * weights[done] / weights[done:].sum()
        cells = _stepped(points, _split(cells, number, points.rng), share, tracer)
    return cells


def clustered(
    points: ProtectedRows, cells: Cells, wanted: int, n_clusters: int | None, tracer: Tracer
) -> tuple[Cells, np.ndarray]:
    """Spend the rest on settling the landmarks and joining them. Return the landmarks and their labels."""
    share = points.remaining * (1 - SETTINGS.gaps_share - SETTINGS.joined_share) / SETTINGS.settling_rounds
    for left in range(SETTINGS.settling_rounds, 0, -1):
        # No landmark is new in the last round, as its two halves would not have parted yet.
        cells = _stepped(
            points, _split(cells, wanted if left > 1 else n_clusters or 1, points.rng), share, tracer
        )
    gaps_share = points.remaining * SETTINGS.gaps_share / (SETTINGS.gaps_share + SETTINGS.joined_share)
    # A gap can show only between landmarks whose people far outnumber the noise.
    noise = max(points.noise_scale(1, gaps_share / 2), SETTINGS.gap_sampling)
    most = int(cells.sizes.sum() * SETTINGS.gap_depth / (SETTINGS.gap_signal * noise))
    cells = cells.joined(ward(cells, max(most, 2 * (n_clusters or SETTINGS.per_cluster))))
    pieces = _pieces(points, cells, gaps_share)
    n_clusters = n_clusters or int(pieces.max()) + 1
    cells = _split(cells, n_clusters, points.rng)
    labels = ward(cells, n_clusters)
    if pieces.max() + 1 == n_clusters and len(pieces) == len(cells):
        # Each piece is one cluster. If some landmark is nearer to another piece's centre, a piece is curved.
        labels = pieces
        if (cdist(cells.centres, cells.joined(pieces).centres).argmin(axis=1) != pieces).any():
            return _stepped(points, cells, points.remaining, tracer, keep_all=True), pieces
    cells = cells.joined(labels)
    for left in 2, 1:
        cells = _stepped(points, cells, points.remaining / left, tracer, keep_all=True)
    return cells, np.arange(n_clusters)


def ward(cells: Cells, n_clusters: int) -> np.ndarray:
    """Return a label for each landmark, by merging in turn the pair that adds the least variance."""
    labels = np.arange(len(cells))
    while len(cells) > n_clusters:
        costs = cdist(cells.centres, cells.centres, "sqeuclidean") / np.add.outer(
            1 / cells.sizes, 1 / cells.sizes
        )
        np.fill_diagonal(costs, np.inf)
        first, second = sorted(divmod(int(costs.argmin()), len(cells)))
        renamed = np.arange(len(cells)) - (np.arange(len(cells)) > second)
        renamed[second] = first
        cells, labels = cells.joined(renamed), renamed[labels]
    return labels


def moved(cells: Cells, radii: np.ndarray, sums: np.ndarray, noise: float) -> tuple[Cells, np.ndarray]:
    """Return the landmarks at the means that `offset_sums` released, and the noise in their entries."""
    offsets, counts, lengths = sums[:, :-2], sums[:, -2], sums[:, -1]
    of_offset, of_count, of_length = OFFSET_WEIGHTS
    sizes = np.maximum(counts / of_count, noise / of_count)
    steps = offsets / of_offset * (radii / sizes)[:, None]
    # The mean distance falls only as far as its noise allows.
    error = noise / of_length / sizes
    ratios = np.clip(1 + lengths / of_length / sizes, np.minimum(error, 1), 2)
    ratios += (1 / SETTINGS.reach - ratios) * error**2 / (error**2 + 1 / 4)
    # The distances were from the old centre, which the step has improved on.
    deviations = noise / of_offset * radii / sizes
    closer = np.square(steps).sum(axis=1) - steps.shape[1] * deviations**2
    spreads = np.sqrt(np.maximum((ratios * radii) ** 2 - closer.clip(min=0), (ratios * radii / 2) ** 2))
    return Cells(cells.centres + steps, sizes, spreads), deviations


def _stepped(
    points: ProtectedRows, cells: Cells, share: float, tracer: Tracer, keep_all: bool = False
) -> Cells:
    """Take one of Lloyd's steps, shrunk as by James and Stein, and drop the landmarks that are only noise."""
    radii = np.maximum(SETTINGS.reach * cells.spreads, np.finfo(float).eps)
    centres, limits = (torch.from_numpy(each).to(points.device) for each in (cells.centres, radii))
    sums, noise = points.offset_sums(centres, limits, share)
    found, deviations = moved(cells, radii, sums.cpu().numpy(), noise)
    steps = found.centres - cells.centres
    squares = np.square(steps).sum(axis=1).clip(min=np.finfo(float).eps ** 4)
    kept = 1 - max(steps.shape[1] - 2, 0) * deviations**2 / squares
    found = replace(found, centres=cells.centres + kept.clip(min=0)[:, None] * steps)
    tracer.note("landmarks", sums[:, :-2].T if len(sums) < points.n_columns else sums[:, :-2], noise)
    is_clear = found.sizes >= min(SETTINGS.least_count * noise / OFFSET_WEIGHTS[1], found.sizes.max())
    return found if keep_all else found.taken(np.flatnonzero(is_clear))


def _split(cells: Cells, wanted: int, rng: np.random.Generator) -> Cells:
    """Halve the landmarks that hold the most variance along random planes, until there are `wanted`."""
    while len(cells) < wanted:
        variances = cells.sizes * cells.spreads**2
        chosen = np.argsort(-variances)[: min(wanted - len(cells), max(len(cells) // 2, 1))]
        nudges = rng.standard_normal(cells.centres[chosen].shape) * cells.spreads[chosen, None] / 100
        cells = cells.taken(np.r_[np.arange(len(cells)), chosen])
        for places, sign in (chosen, 1), (slice(-len(chosen), None), -1):
            cells.centres[places] += sign * nudges
            cells.sizes[places] /= 2
    return cells


def _pieces(points: ProtectedRows, cells: Cells, share: float) -> np.ndarray:
    """Label the landmarks that no gap parts. A gap shows as few people midway between two landmarks.

    The edges of a spanning tree are tried. Their middles take people from each other, so the pieces that are
    left are tried once more.
    """
    m = len(cells)
    distances = cdist(cells.centres, cells.centres)
    pieces = np.arange(m)
    for _ in range(2):
        # Within a piece the tree's edges cost least, and need no test.
        first, second = minimum_spanning_tree(
            1 + np.where(pieces[:, None] == pieces, 0, 1 + distances)
        ).nonzero()
        linked = pieces[first] == pieces[second]
        places = np.r_[cells.centres, (cells.centres[first] + cells.centres[second])[~linked] / 2]
        counts, noise = points.nearest_counts(torch.from_numpy(places).to(points.device), share / 2)
        least = np.maximum(
            SETTINGS.gap_depth * np.sqrt(cells.sizes[first] * cells.sizes[second]),
            SETTINGS.least_count * noise,
        )
        linked[~linked] = counts[m:].cpu().numpy() > least[~linked]
        graph = coo_array((np.ones(linked.sum()), (first[linked], second[linked])), shape=(m, m))
        pieces = connected_components(graph, directed=False)[1]
    return pieces
