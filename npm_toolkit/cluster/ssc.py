"""Sparse subspace clustering of points in memory: code, link, cut, correct."""

from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse as sp
from torch import Tensor

from npm_toolkit.cluster.graph_cuts import candidate_edges, dictionary_graph, estimate_count, spectral_labels
from npm_toolkit.cluster.lasso import Penalty, code_points, warn_if_trivial
from npm_toolkit.cluster.local_means import MAX_MEANS, POINTS_PER_MEAN, cluster_on_means
from npm_toolkit.cluster.points import distinct_directions, half_whitened
from npm_toolkit.cluster.subspace_fits import are_flat, held_out_fit, refined, uncrossed
from npm_toolkit.data.devices import require_memory
from npm_toolkit.linalg.loop import Trace
from npm_toolkit.linalg.subspaces import unit_rows

# Coding N points on each other takes time N², so the dictionary is a sample of at most this many.
DICTIONARY_SIZE = 10_000
# A penalty relative to λ_max suits any scale and density of points. The ridge spreads a code over similar
# points, which keeps each cluster connected. In a crowded subspace it would spread over hundreds,
# of which the graph uses only the strongest.
_DEFAULT_PENALTY = Penalty(relative=0.2, ridge=10.0, enough=40)
# A point outside the dictionary only votes. One round on its strongest atoms, with no ridge, votes as well.
_VOTING_PENALTY = Penalty(relative=_DEFAULT_PENALTY.relative, enough=1)
# A trial on this many points decides between subspaces and local means.
_TRIAL_POINTS = 2_000
# It needs this many for each cluster's subspace.
_TRIAL_POINTS_PER_CLUSTER = 50
# With under half of their full number, the means are too few to follow the clusters.
_MIN_POINTS_FOR_MEANS = MAX_MEANS * POINTS_PER_MEAN // 2
# The means' labels are kept if they reach this fraction of the trial's margin, which correction has inflated.
_COMPARABLE = 0.85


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
    n_atoms: int = DICTIONARY_SIZE,
    progress: bool = False,
) -> Clustering:
    """Cluster the rows of a dense float64 tensor by the linear subspace that each lies near.

    With `lasso`, this is the plain algorithm: that Lasso on unit rows, and a spectral cut of |C| + |C|ᵀ.
    Without it, many points whose clusters are not flat are coded on local means.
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
        n_atoms = min(max(n_atoms, 2 * (n_clusters or 1)), len(distinct))
        repeats = counts[:n_atoms]
        curved = _cluster_curved(points, repeats, n_clusters, rng) if n_clusters and lasso is None else None
        found = curved or _cluster_distinct(points, repeats, n_clusters, rng, lasso, progress)

    labels = np.append(found.labels, np.bincount(found.labels, counts, minlength=1).argmax())[places]
    # A repeated row is linked only to the copy that stood for it.
    copies = np.setdiff1d(np.flatnonzero(places >= 0), distinct, assume_unique=True)
    links = sp.csr_array((np.ones(len(copies)), (copies, distinct[places[copies]])), (n_points, n_points))
    edges = found.affinity.tocoo()
    affinity = sp.csr_array((edges.data, (distinct[edges.row], distinct[edges.col])), (n_points, n_points))
    return Clustering(labels, affinity + links + links.T, found.trace)


def _cluster_curved(
    points: Tensor, counts: np.ndarray, n_clusters: int, rng: np.random.Generator
) -> Clustering | None:
    """Cluster many points on their means, unless a trial on the first ones shows that subspaces suit them."""
    if len(points) < _MIN_POINTS_FOR_MEANS or not 1 < n_clusters <= _TRIAL_POINTS / _TRIAL_POINTS_PER_CLUSTER:
        return None
    sample = points[:_TRIAL_POINTS]
    trial = _cluster_distinct(sample, counts[:_TRIAL_POINTS], n_clusters, rng, None, False).labels
    trial_fit = held_out_fit(sample, trial)
    if are_flat(sample, trial, trial_fit.dimension):
        return None
    found = Clustering(*cluster_on_means(points, n_clusters, rng))
    labels = found.labels[:_TRIAL_POINTS]
    fit = held_out_fit(sample, labels)
    if fit.margin < _COMPARABLE * trial_fit.margin or len(np.unique(labels)) < n_clusters:
        return None
    # Heavy noise can hide subspaces from a trial, and they still show in the means' clusters.
    return None if are_flat(points, found.labels, fit.dimension) else found


def _cluster_distinct(
    points: Tensor,
    counts: np.ndarray,
    n_clusters: int | None,
    rng: np.random.Generator,
    lasso: Penalty | None,
    progress: bool,
) -> Clustering:
    """Cluster distinct unit points. The first ones are the dictionary, and `counts` holds their repeats."""
    device = points.device
    n_atoms = len(counts)
    if lasso is None:
        codes = _codes(half_whitened(points), _DEFAULT_PENALTY, _VOTING_PENALTY, n_atoms, progress)
        choices = candidate_edges(codes, n_atoms)
    else:
        codes = _codes(points, lasso, lasso, n_atoms, progress)
        warn_if_trivial(codes, np.ones(len(points), bool))
        choices = [abs(codes)]

    def gives_subspaces(count: int) -> bool:
        labels = spectral_labels(graphs[-1], count, rng, device)[0]
        return are_flat(points, labels, held_out_fit(points, labels).dimension)

    graphs = [dictionary_graph(edges, counts) for edges in choices]
    n_clusters = n_clusters or estimate_count(graphs[-1], rng, device, gives_subspaces)
    cuts = [spectral_labels(graph, n_clusters, rng, device) for graph in graphs]
    fits = [held_out_fit(points, labels) for labels, _ in cuts]
    results = []
    for edges, (labels, trace), fit in zip(choices, cuts, fits, strict=True):
        # A point outside the dictionary takes the label that has most of the weight of its edges.
        members = sp.csr_array((np.ones(n_atoms), (np.arange(n_atoms), labels)))
        labels = np.r_[labels, (edges[n_atoms:, :n_atoms] @ members).toarray().argmax(axis=1)]
        affinity = edges + edges.T
        # The plain algorithm corrects nothing, but a point with no edges still needs a label.
        movable = (affinity.sum(axis=1) == 0) | (lasso is None)
        labels = refined(points, labels, max(fits).dimension, movable)
        final_fit = held_out_fit(points, labels)
        # Correction inflates the margin of any labels, so the margin before it counts as well.
        results.append((fit.margin + final_fit.margin, Clustering(labels, affinity, trace), final_fit))
    _, best, fit = max(results, key=lambda result: result[0])
    return best if lasso else replace(best, labels=uncrossed(points, best.labels, fit))


def _codes(points: Tensor, penalty: Penalty, voting: Penalty, n_atoms: int, progress: bool) -> sp.csr_array:
    """Code the dictionary's points on each other at `penalty`, and the other points on them at `voting`."""
    array = points.cpu().numpy()
    device = points.device
    parts = [code_points(array[:n_atoms], penalty, device, progress=progress)]
    parts[0].resize(n_atoms, len(array))
    if n_atoms < len(array):
        parts.append(code_points(array, voting, device, n_atoms=n_atoms, progress=progress))
    return sp.vstack(parts, format="csr")
