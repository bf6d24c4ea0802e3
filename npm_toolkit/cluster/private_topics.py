"""Cluster sparse rows, such as texts or baskets, in their own columns under `Row` privacy.

A small topic lives in a few rare words, which a private PCA loses under the common words and the noise.

1. A rough total of the rows shows whether each uses few of the columns (`holds_topics`).
2. A better total gives the background, which is how often each word is used at all.
3. Spherical k-means runs on how each topic's sum departs from the background, in the words where that stands
   out of the noise. It starts with spare topics, and merges them before the last rounds.
"""

import math

import torch
from torch import Tensor

from npm_toolkit.cluster.private_landmarks import Landmarks
from npm_toolkit.cluster.private_lloyd import Cells, merged
from npm_toolkit.cluster.private_space import Space
from npm_toolkit.conventions import NUMBER_SHARE
from npm_toolkit.data.randomness import gaussian
from npm_toolkit.data.scaling import Scaling
from npm_toolkit.linalg.loop import Tracer
from npm_toolkit.linalg.subspaces import unit_rows
from npm_toolkit.privacy.clipping import clip_rows
from npm_toolkit.privacy.codes import Classifier, Embedding
from npm_toolkit.privacy.rows import ProtectedRows
from npm_toolkit.progress import track

# With fewer columns than this, a compression loses little.
_FEWEST_COLUMNS = 200
# A text or a basket uses under this fraction of the columns. An image of a digit uses about 0.15.
_MOST_USED = 0.07
# A word's total, or a topic's departure from it, counts from this many standard deviations of the noise.
_LEAST_SIGNAL = 1.5
# The topics for each cluster, in each round. With no spares, two small topics often share one for good.
_PER_CLUSTER = (2, 2, 2, 2, 1, 1)


def holds_topics(rows: ProtectedRows) -> bool:
    """Say if the rows each use few of many columns, as counts do. It spends only if they are stored sparse.

    A unit row with m equal entries adds up to √m. With no negative entry it adds up to 1 at least.
    """
    if not rows.is_sparse or rows.n_columns < _FEWEST_COLUMNS:
        return False
    count = float(rows.count(NUMBER_SHARE).value)
    total = float(rows.directions().total(NUMBER_SHARE).value.sum())
    return 0 < count < total < count * math.sqrt(_MOST_USED * rows.n_columns)


def by_topic(rows: ProtectedRows, space: Space, n_clusters: int, tracer: Tracer, progress: bool) -> Landmarks:
    """Spend all, on an axis for each topic. The axis weighs a row's words, and so scores it for the topic."""
    rows = rows.directions()
    wanted = [each * n_clusters for each in _PER_CLUSTER]
    totals, noise = rows.total(1 / (len(wanted) + 1))
    totals = totals * (totals > _LEAST_SIGNAL * noise)
    background = unit_rows(totals[None])[0]
    # Dividing by the root of a word's total, as for a Poisson count, keeps common words from hiding a topic.
    weights = (totals > 0) / (totals + noise).sqrt()

    def sizes(sums: Tensor) -> Tensor:
        """Return each sum's length along the background, which is about in proportion to its people."""
        return (sums @ background).clamp(min=1e-3 * noise)

    def departures(sums: Tensor) -> Tensor:
        """Return each sum less its part along the background, in the words where that stands out."""
        rest = sums - (sums @ background).outer(background)
        return rest * (rest.abs() > _LEAST_SIGNAL * noise) * (weights > 0)

    def merging_costs(sums: Tensor) -> Tensor:
        """Return how unlike two topics' favoured words are, over the sampling error of such a difference.

        The words that they avoid are left out, as by those all small topics look alike.
        """
        profiles = unit_rows(departures(sums).clamp(min=0) * weights.sqrt())
        return (1 - profiles @ profiles.T) / (1 / sizes(sums) + 1 / sizes(sums)[:, None]).sqrt()

    axes = unit_rows(gaussian(rows.rng, (wanted[0], rows.n_columns), rows.device) * weights)
    for done, n_next in enumerate(track([*wanted[1:], n_clusters], len(wanted), "Private topics", progress)):
        sums, noise = rows.direction_sums(axes, rows.remaining / (len(wanted) - done))
        axes = unit_rows(departures(merged(sums, n_next, merging_costs)).clamp(min=0) * weights)
        tracer.note("topics", sums.T, noise)

    people = space.count * sizes(sums) / sizes(sums).sum()
    # The largest of d standard normal values is seldom 1 above √(2 log d).
    clear = departures(sums).amax(dim=1) > noise * (math.sqrt(2 * math.log(rows.n_columns)) + 1)
    means = clip_rows((sizes(sums).outer(background) + departures(sums)) / people[:, None], 1.0)
    ones = torch.ones_like(people)
    return Landmarks(
        Embedding(axes.T, Scaling.about(0 * totals), 1.0, by_direction=True),
        Classifier(ones.diag(), torch.arange(n_clusters, device=rows.device), n_clusters),
        Cells(*(each.cpu().numpy() for each in (space.spread * means, people, space.spread * ones))),
        people.diag(),
        mostly_noise=bool(people[clear].sum() <= people[~clear].sum()),
    )
