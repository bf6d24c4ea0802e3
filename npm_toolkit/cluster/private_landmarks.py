"""Join landmarks into clusters under `Row` privacy, by distance or by direction.

A person's point cannot be released, but an average of many can. Those averages are the landmarks.

- By distance, a few landmarks are joined unless a gap parts them or, where that fails, by Ward's rule.
- By direction, there are many. Each point solves an elastic net on them, and the codes' outer products add
  up to a small graph, which is released and cut. If the clusters are subspaces, those label the points.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.sparse.csgraph import minimum_spanning_tree
from scipy.spatial.distance import cdist, pdist
from torch import Tensor

from npm_toolkit.cluster import private_mixture as mixtures
from npm_toolkit.cluster.graph_cuts import cut_landmarks
from npm_toolkit.cluster.local_means import levelled
from npm_toolkit.cluster.private_lloyd import SETTLING_ROUNDS, Cells, affordable, doubling, placed, stepped
from npm_toolkit.cluster.private_space import SETTINGS, Space
from npm_toolkit.linalg.loop import Tracer
from npm_toolkit.linalg.subspaces import unit_rows
from npm_toolkit.privacy.codes import Classifier, Embedding
from npm_toolkit.privacy.rows import ProtectedRows

# The landmarks for each cluster, by distance.
PER_CLUSTER = 3
# The share of the counts or the graph that join the landmarks, in the budget of their route.
_JOINING_SHARE = 0.18
# A gap parts two peaks of density if every path between them falls below this fraction of the lower one.
_GAP_DEPTH = 0.2
# A link of the graph is kept only if one of its landmarks is among this many nearest to the other.
_NEIGHBOURS = 30


@dataclass(frozen=True, eq=False)
class Landmarks:
    """An `embedding` and a `classifier` label each row. `cells` has the landmarks in the space's columns.

    `dimensions` are those of the clusters, if they were found to be subspaces.
    """

    embedding: Embedding
    classifier: Classifier
    cells: Cells
    graph: Tensor
    dimensions: Tensor | None = None
    mostly_noise: bool = False


def by_distance(
    points: ProtectedRows, cells: Cells, wanted: int, n_clusters: int | None, tracer: Tracer, progress: bool
) -> tuple[Cells, np.ndarray]:
    """Spend the rest on settling `wanted` landmarks and joining them. Return them and their labels."""
    # The rounds after the joining take as much as it does.
    settling = points.sub_budget(1 - 2 * _JOINING_SHARE)
    cells = placed(settling, cells, [wanted] * (SETTLING_ROUNDS - 1), tracer, progress)
    share = points.remaining / 2
    # A gap must stand out of the noise, and n people fill only 2∛n bins of a histogram (the Rice rule).
    least = SETTINGS.people_per_noise * points.noise_scale(1, share)
    most = int(min(cells.sizes.sum() * _GAP_DEPTH / least, 2 * np.cbrt(cells.sizes.sum())))
    cells = cells.joined(cells.ward(max(most, 2 * (n_clusters or 2 * PER_CLUSTER))))
    # Where the number of clusters is given, gaps are sought only if there are people enough to show them.
    is_sought = n_clusters is None or most >= 2 * n_clusters
    pieces = _pieces(points, cells, share) if is_sought else np.zeros(len(cells), int)
    n_clusters = n_clusters or int(pieces.max()) + 1
    if pieces.max() + 1 != n_clusters:
        cells = cells.split(n_clusters, points.rng)
        pieces = cells.ward(n_clusters)
    elif (cdist(cells.centres, cells.joined(pieces).centres).argmin(axis=1) != pieces).any():
        # A landmark is nearer to another piece's centre than to its own, so a piece is curved.
        return stepped(points, cells, points.remaining, tracer)[0], pieces
    cells = cells.joined(pieces)
    for left in 2, 1:
        cells = stepped(points, cells, points.remaining / left, tracer)[0]
    return cells, np.arange(n_clusters)


def _pieces(points: ProtectedRows, cells: Cells, share: float) -> np.ndarray:
    """Label the landmarks by their peak of density, in people per unit of length, as in ToMATo clustering."""
    distances = cdist(cells.centres, cells.centres)
    tree = minimum_spanning_tree(1 + distances).toarray()
    # Clusters may be flat in some columns, as in a category's. Edges in q dimensions have a mean cos² of 1/q.
    cosines = 1 - pdist(np.subtract(*cells.centres[np.argwhere(tree).T]), "cosine")
    narrowing = max(np.nansum(cosines**2) / max(len(cosines), 1), 1 / points.n_columns)
    deviations = cells.spreads.clip(min=np.finfo(float).eps) * math.sqrt(narrowing)
    # Landmarks within two standard deviations of each need no count. The rest of their tree gets midpoints.
    is_near = distances <= SETTINGS.significant * np.add.outer(deviations, deviations)
    edges = np.argwhere(tree * ~is_near).T
    places = np.r_[cells.centres, cells.centres[edges].mean(axis=0)]
    counts, noise = points.nearest_counts(torch.from_numpy(places).to(points.device), share)
    # The density between two near landmarks is the lower of theirs. A midpoint's people span half its edge.
    saddles = is_near * np.minimum.outer(cells.sizes / deviations, cells.sizes / deviations)
    # Chance must not make a gap, so a count c is raised to (√c + 1)², and a peak is lowered by its error.
    saddles[*edges] = (counts[len(cells) :].cpu().numpy().clip(0) ** 0.5 + 1) ** 2 / (distances[*edges] / 2)
    heights = (cells.sizes - SETTINGS.significant * np.sqrt(cells.sizes + noise**2)) / deviations
    # A saddle is compared with the peaks, as small landmarks can cross a gap with no sharp drop between two.
    peaks = np.arange(len(cells))
    for pair in sorted(np.argwhere(saddles), key=lambda pair: -saddles[*pair]):
        if saddles[*pair] > _GAP_DEPTH * heights[peaks[pair]].min():
            peaks[np.isin(peaks, peaks[pair])] = max(peaks[pair], key=heights.__getitem__)
    return np.unique(peaks, return_inverse=True)[1]


def by_direction(
    rows: ProtectedRows, space: Space, start: Cells | None, n_clusters: int, tracer: Tracer, progress: bool
) -> Landmarks:
    """Spend the rest on landmarks for the rows' directions from their mean, and on joining them.

    They grow from the rough landmarks `start`, which are in the space's columns. Without those, they grow
    from one, and there is no search for subspaces.
    """
    assert space.axes is not None and space.values is not None
    axes = levelled(space.axes, space.values)
    embedding = space.embedding(axes)
    points = rows.embedded(embedding).directions()

    cells = Cells.at_origin(points.n_columns, space.count, 1.0)
    search = False
    if start is not None:
        rough = unit_rows(space.tensor(start.centres) @ axes)
        cells = Cells(rough.cpu().numpy(), start.sizes, np.ones(len(start)))
        search = mixtures.worth_a_search(points, rough, space, n_clusters)
    part = points.sub_budget(points.remaining * (1 - mixtures.SEARCH_SHARE if search else 1))
    wanted = max(affordable(part, space.count, points.n_columns), 2 * n_clusters)
    numbers = doubling(2 * len(cells), wanted) + [wanted] * (SETTLING_ROUNDS - 1)
    cells = placed(part.sub_budget(1 - _JOINING_SHARE), cells, numbers, tracer, progress)
    cells = cells.split(n_clusters, rows.rng)
    landmarks = unit_rows(space.tensor(cells.centres))
    graph = _graph(part, landmarks, tracer)
    labels, trace = cut_landmarks(graph, n_clusters, rows.rng)
    tracer.trace += trace
    classifier = Classifier(landmarks, labels, n_clusters)
    dimensions = None
    if search:
        found = mixtures.fitted(points, mixtures.Components.of(classifier), space.count, tracer, progress)
        if (dimensions := found.dimensions()) is not None:
            classifier = replace(classifier, forms=found.forms())
            classifier = replace(classifier, labels=classifier(landmarks))

    # A landmark is shown as a row of usual length that the embedding maps to it.
    steps = unit_rows(landmarks @ torch.linalg.pinv(axes)).cpu().numpy()
    distances: float | np.ndarray = space.spread
    if space.by_direction:
        # Go from the mean along each step, until the unit sphere is met.
        along = (steps @ space.centre)[:, None]
        distances = np.sqrt(along**2 + max(1 - space.centre @ space.centre, space.spread**2)) - along
    cells = Cells(distances * steps, cells.sizes, space.spread * cells.spreads)
    return Landmarks(embedding, classifier, cells, graph, dimensions)


def _graph(points: ProtectedRows, landmarks: Tensor, tracer: Tracer) -> Tensor:
    """Spend the rest on the landmarks' graph, and keep the links between near ones that stand out."""
    links, noise = points.code_gram(landmarks, points.remaining)
    similar = landmarks @ landmarks.T
    near = similar >= similar.topk(min(_NEIGHBOURS, len(similar)), dim=1).values[:, -1:]
    # Averaging the noise with its transpose halved its variance off the diagonal.
    graph = links * ((near | near.T) & (links > SETTINGS.significant * noise / math.sqrt(2)))
    tracer.note("codes", graph @ landmarks, noise)
    # A landmark with no link left stands alone.
    return graph.diagonal_scatter(graph.diagonal().clamp(min=noise))
