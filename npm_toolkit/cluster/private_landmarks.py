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
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree
from scipy.spatial.distance import cdist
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
# A gap parts two landmarks if the point midway between them gets under this fraction of their people.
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
    # A gap shows only in a count of c people that stands out of its noise, and of its sampling error √c.
    least = SETTINGS.people_per_noise * max(points.noise_scale(1, share), SETTINGS.people_per_noise)
    most = int(cells.sizes.sum() * _GAP_DEPTH / least)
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
    """Label the landmarks that no gap parts. A gap shows as few people midway along an edge of their tree."""
    distances = cdist(cells.centres, cells.centres)
    first, second = minimum_spanning_tree(1 + distances).nonzero()
    # Noise could show a gap anywhere, so landmarks within two standard deviations of each need no test.
    deviations = (cells.spreads[first] + cells.spreads[second]) / math.sqrt(points.n_columns)
    linked = distances[first, second] <= SETTINGS.significant * deviations
    places = np.r_[cells.centres, (cells.centres[first] + cells.centres[second])[~linked] / 2]
    counts, noise = points.nearest_counts(torch.from_numpy(places).to(points.device), share)
    people = np.sqrt(cells.sizes[first] * cells.sizes[second])[~linked]
    middles = counts[len(cells) :].cpu().numpy()
    linked[~linked] = middles > np.maximum(_GAP_DEPTH * people, SETTINGS.significant * noise)
    graph = coo_array((np.ones(linked.sum()), (first[linked], second[linked])), shape=distances.shape)
    return connected_components(graph, directed=False)[1]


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
