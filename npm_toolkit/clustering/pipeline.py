"""Sparse subspace clustering of points in memory: code, link, cut, correct."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp
from torch import Tensor

from npm_toolkit.clustering.graph.edges import candidate_edges, landmark_graph
from npm_toolkit.clustering.graph.spectral import estimate_count, spectral_labels
from npm_toolkit.clustering.lasso.coding import Penalty, code_points, warn_if_trivial
from npm_toolkit.clustering.points import distinct_directions, half_whitened
from npm_toolkit.clustering.refinement import held_out_fit, refined
from npm_toolkit.engine.loop import Trace
from npm_toolkit.engine.subspaces import unit_rows
from npm_toolkit.runtime.devices import require_memory

# Coding N points on each other takes time N². Beyond this many, the rest are coded on a sample of this size.
LANDMARKS = 10_000
# A penalty relative to λ_max suits any scale and density of points. The ridge spreads a code over similar
# points, which keeps each cluster connected. In a crowded subspace it would spread over hundreds,
# of which the graph uses only the strongest.
_DEFAULT_PENALTY = Penalty(share=0.2, ridge=10.0, enough=40)
# A point beyond the landmarks only votes. One round on its strongest atoms, with no ridge, votes as well.
_VOTING_PENALTY = Penalty(share=_DEFAULT_PENALTY.share, enough=1)


@dataclass(frozen=True)
class Clustering:
    """A label for each point, the symmetric graph that was cut, and the trace of the spectral step."""

    labels: np.ndarray
    affinity: sp.csr_array
    trace: Trace


def cluster_points(
    points: Tensor,
    n_clusters: int | None,
    rng: np.random.Generator,
    *,
    lasso: Penalty | None = None,
    n_landmarks: int = LANDMARKS,
    progress: bool = False,
) -> Clustering:
    """Cluster the rows of a dense float64 tensor by the linear subspace that each lies near.

    With `lasso`, this is the plain algorithm: that Lasso on unit rows, and a spectral cut of |C| + |C|ᵀ.
    Zero rows join the largest cluster. With too few distinct points, some labels stay unused.
    """
    n_points = len(points)
    points = unit_rows(points)
    distinct, places = distinct_directions(points, rng)
    counts = np.bincount(places[places >= 0])
    if len(distinct) <= (n_clusters or 1):
        found = Clustering(np.arange(len(distinct)), sp.csr_array((len(distinct), len(distinct))), ())
    else:
        what = f"Sorting {len(distinct):,} points into {n_clusters or 'several'} clusters"
        need = 32 * len(distinct) * (points.shape[1] + (n_clusters or 0))
        require_memory(need, what, "Cluster a sample of the rows, or compress them.", points.device)
        points = points[distinct]
        n_landmarks = min(max(n_landmarks, 2 * (n_clusters or 1)), len(distinct))
        found = _cluster_distinct(points, counts[:n_landmarks], n_clusters, rng, lasso, progress)

    labels = np.append(found.labels, np.bincount(found.labels, counts, minlength=1).argmax())[places]
    # A repeated row is linked only to the copy that stood for it.
    copies = np.setdiff1d(np.flatnonzero(places >= 0), distinct, assume_unique=True)
    links = sp.csr_array((np.ones(len(copies)), (copies, distinct[places[copies]])), (n_points, n_points))
    edges = found.affinity.tocoo()
    affinity = sp.csr_array((edges.data, (distinct[edges.row], distinct[edges.col])), (n_points, n_points))
    return Clustering(labels, affinity + links + links.T, found.trace)


def _cluster_distinct(
    points: Tensor,
    counts: np.ndarray,
    n_clusters: int | None,
    rng: np.random.Generator,
    lasso: Penalty | None,
    progress: bool,
) -> Clustering:
    """Cluster distinct unit points. The first ones are the landmarks, and `counts` holds their repeats."""
    device, n_landmarks = points.device, len(counts)
    if lasso is None:
        codes = _codes(half_whitened(points), _DEFAULT_PENALTY, _VOTING_PENALTY, n_landmarks, progress)
        choices = candidate_edges(codes, n_landmarks)
    else:
        codes = _codes(points, lasso, lasso, n_landmarks, progress)
        warn_if_trivial(codes, np.ones(len(points), bool))
        choices = [abs(codes)]

    graphs = [landmark_graph(edges, counts) for edges in choices]
    n_clusters = n_clusters or estimate_count(graphs[-1], rng, device)
    cuts = [spectral_labels(graph, n_clusters, rng, device) for graph in graphs]
    fits = [held_out_fit(points, labels) for labels, _ in cuts]
    results, scores = [], []
    for edges, (labels, trace), fit in zip(choices, cuts, fits, strict=True):
        labels = np.concatenate([labels, _majority(edges[n_landmarks:, :n_landmarks], labels)])
        affinity = edges + edges.T
        # The plain algorithm corrects nothing, but a point with no edges still needs a label.
        movable = (affinity.sum(axis=1) == 0) | (lasso is None)
        labels = refined(points, labels, max(fits).dimension, movable)
        results.append(Clustering(labels, affinity, trace))
        # Correction flatters any labels, so the margin before it counts as much as the one after.
        scores.append(fit.margin + held_out_fit(points, labels).margin)
    return results[int(np.argmax(scores))]


def _codes(
    points: Tensor, penalty: Penalty, voting: Penalty, n_landmarks: int, progress: bool
) -> sp.csr_array:
    """Code the landmarks on each other at `penalty`, and the other points on them at `voting`."""
    array, device = points.cpu().numpy(), points.device
    parts = [code_points(array[:n_landmarks], penalty, device, progress=progress)]
    parts[0].resize(n_landmarks, len(array))
    if n_landmarks < len(array):
        parts.append(code_points(array, voting, device, n_landmarks=n_landmarks, progress=progress))
    return sp.vstack(parts, format="csr")


def _majority(edges: sp.csr_array, labels: np.ndarray) -> np.ndarray:
    """Return the label that has most of the weight of each row's edges."""
    members = sp.csr_array((np.ones(len(labels)), (np.arange(len(labels)), labels)))
    return (edges @ members).toarray().argmax(axis=1)
