"""Cluster sparse rows, such as texts or baskets, in their own columns under `Row` privacy.

A small topic lives in a few rare words, which a private PCA loses under the common words and the noise.

1. A rough total of the rows shows whether each uses few of the columns (`holds_topics`).
2. A better total gives the background, which is how often each word is used at all.
3. Spherical k-means runs on how each topic's sum departs from the background, in the words where that stands
   out of the noise. It starts with spare topics, and merges them before the last rounds.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from npm_toolkit.cluster.private_landmarks import Landmarks, Subspace
from npm_toolkit.data.randomness import gaussian
from npm_toolkit.linalg.loop import Tracer
from npm_toolkit.linalg.subspaces import unit_rows
from npm_toolkit.privacy.clipping import clip_rows
from npm_toolkit.privacy.rows import ProtectedRows
from npm_toolkit.progress import track


@dataclass(frozen=True)
class TopicSettings:
    # With fewer columns than this, a compression loses little.
    fewest_columns: int = 200
    # The share of the rough total.
    test_share: float = 0.01
    # A text or a basket uses under this fraction of the columns. An image of a digit uses about 0.15.
    most_used: float = 0.07

    # The background's share of what the topics may spend. The rounds divide the rest evenly.
    background_share: float = 0.12
    # A word is left out unless its total is this many standard deviations of the noise.
    least_total: float = 1.5
    # A topic's departure from the background counts from this many standard deviations of the noise.
    least_departure: float = 1.5
    # A word's weight is its total to this power. At 0 the common words hide small topics.
    weighting: float = -0.25

    # (topics per cluster, rounds). With no spares, two small topics often share one centre for good.
    stages: tuple[tuple[int, int], ...] = ((2, 4), (1, 2))
    # A merge's cost grows with the sizes to this power. Ward's 1 would join small topics before a large one's
    # halves.
    size_power: float = 0.25


SETTINGS = TopicSettings()


@dataclass(frozen=True)
class _Background:
    """The words' `totals` as a unit vector, and their `weights`. Both are 0 for a word that was not seen."""

    totals: Tensor
    weights: Tensor

    def departures(self, sums: Tensor, noise: float) -> Tensor:
        """Return each sum less its part along the background, in the words where that stands out."""
        departures = sums - (sums @ self.totals).outer(self.totals)
        return departures * (departures.abs() > SETTINGS.least_departure * noise) * (self.weights > 0)

    def profiles(self, sums: Tensor, noise: float) -> Tensor:
        """Return the words that a topic favours. By those that they avoid, all small topics look alike."""
        return unit_rows(self.departures(sums, noise).clamp(min=0) * self.weights)

    def sizes(self, sums: Tensor, noise: float) -> Tensor:
        """Return each sum's length along the background, which is about in proportion to its people."""
        return (sums @ self.totals).clamp(min=1e-3 * noise)

    def axes(self, sums: Tensor, noise: float) -> Tensor:
        """Return unit vectors that weigh a row's words too, and score it for each topic."""
        return unit_rows(self.profiles(sums, noise) * self.weights)

    def merged(self, sums: Tensor, noise: float, count: int) -> Tensor:
        """Add up, a pair at a time, the sums whose profiles are most alike, until there are `count`."""
        while len(sums) > count:
            profiles = self.profiles(sums, noise)
            sizes = self.sizes(sums, noise)
            costs = (1 - profiles @ profiles.T) * (1 / sizes + 1 / sizes[:, None]) ** -SETTINGS.size_power
            first, second = divmod(int(costs.fill_diagonal_(math.inf).argmin()), len(sums))
            others = [at for at in range(len(sums)) if at not in (first, second)]
            sums = torch.cat([sums[others], sums[[first]] + sums[[second]]])
        return sums


def holds_topics(rows: ProtectedRows, count: float) -> bool:
    """Say if the rows each use few of many columns, as counts do. It spends only if they are stored sparse.

    A unit row with m equal entries adds up to √m. With no negative entry it adds up to 1 at least.
    """
    if not rows.is_sparse or rows.n_columns < SETTINGS.fewest_columns:
        return False
    total = float(rows.directions().total(SETTINGS.test_share).value.sum())
    return 0 < count < total < count * math.sqrt(SETTINGS.most_used * rows.n_columns)


def private_topics(
    rows: ProtectedRows, count: float, n_clusters: int, progress: bool
) -> tuple[Subspace, Landmarks, Tensor]:
    """Spend all. Return an axis for each topic, a landmark on each, and the means of their unit rows."""
    rows = rows.directions()
    totals, noise = rows.total(SETTINGS.background_share)
    totals = totals * (totals > SETTINGS.least_total * noise)
    background = _Background(
        unit_rows(totals[None])[0], (totals > 0) * (totals + noise) ** SETTINGS.weighting
    )

    wanted = [per_cluster * n_clusters for per_cluster, rounds in SETTINGS.stages for _ in range(rounds)]
    axes = unit_rows(gaussian(rows.rng, (wanted[0], rows.n_columns), rows.device) * background.weights**2)
    following = [*wanted[1:], n_clusters]
    tracer = Tracer()
    for number, n_next in enumerate(track(following, len(wanted), "Private topics", progress)):
        sums, noise = rows.direction_sums(axes, rows.remaining / (len(wanted) - number))
        axes = background.axes(background.merged(sums, noise, n_next), noise)
        tracer.note("topics", sums.T, noise)

    departures = background.departures(sums, noise)
    sizes = background.sizes(sums, noise)
    # The largest of d standard normal values is seldom 1 above √(2 log d).
    clear = departures.amax(dim=1) > noise * (math.sqrt(2 * math.log(rows.n_columns)) + 1)
    mostly_noise = bool(sizes[clear].sum() <= sizes[~clear].sum())
    people = max(count, 1) * sizes / sizes.sum()
    means = clip_rows((sizes.outer(background.totals) + departures) / people[:, None], 1.0)
    ones = torch.ones_like(sizes)
    labels = torch.arange(n_clusters, device=rows.device)
    found = Landmarks(ones.diag(), labels, people.diag(), mostly_noise, tracer.trace)
    return Subspace(axes.T, ones, torch.zeros_like(totals)), found, means
