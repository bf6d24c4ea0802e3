"""Spectral clustering: from codes to a graph, from a graph to labels, and the number of its clusters."""

import warnings
from collections.abc import Callable

import numpy as np
import scipy.sparse as sp
import torch
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from npm_toolkit.data.matrix.inputs import as_rows
from npm_toolkit.data.randomness import gaussian
from npm_toolkit.linalg.eigen import Convergence, leading_pairs
from npm_toolkit.linalg.loop import Trace, Tracer
from npm_toolkit.linalg.subspaces import unit_rows
from npm_toolkit.notices import ConvergenceWarning

# k-means keeps the best of this many starts.
_KMEANS_STARTS = 10
# This many rows settle the centres of k-means, so it is fitted on no more.
KMEANS_SAMPLE = 20_000
# Enough neighbours that two points of one cluster share some, and few enough that strangers do not.
_NEIGHBOURS = 10
# The eigensolver's residuals, relative to the gap between 1 and the unwanted eigenvalues, and its most steps.
_TOLERANCE = 1e-3
_MAX_STEPS = 30
# Eigenvalues of the Laplacian below this floor all mean "disconnected", so their ratios say nothing.
_FLOOR = 1e-2
# The search for the number of clusters starts with this many eigenvalues, and doubles them until it is clear.
_FIRST_SEARCH = 64
# Its time grows as their square, so it stops at this many.
_LAST_SEARCH = 512
# The number is clear where the eigenvalues jump by this factor, or where a gap is this many times any other.
_CLEAR = 3.0
# This fraction of the mean degree is added to each, or a few light landmarks would be cut off as a cluster.
_REGULARIZATION = 0.1


def k_means(embedding: Tensor, k: int, rng: np.random.Generator, weights: Tensor | None = None) -> Tensor:
    """Cluster the rows of a spectral embedding by direction. Each counts as much as its weight."""
    from sklearn.cluster import KMeans

    points = unit_rows(embedding).cpu().numpy()
    size = max(KMEANS_SAMPLE, k)
    sample = rng.permutation(len(points))[:size] if len(points) > size else slice(None)
    model = KMeans(k, n_init=_KMEANS_STARTS, random_state=int(rng.integers(2**31)))
    model.fit(points[sample], sample_weight=None if weights is None else weights.cpu().numpy()[sample])
    return torch.from_numpy(model.predict(points)).to(embedding.device, torch.long)


def candidate_edges(codes: sp.csr_array, n_atoms: int) -> list[sp.csr_array]:
    """Return two sets of directed edges: a few for each point, and many.

    Few edges keep look-alike clusters apart, and many average noise away.
    """
    few = strongest_edges(codes, _NEIGHBOURS // 2)
    near = strongest_edges(codes[:n_atoms, :n_atoms], _NEIGHBOURS)
    near = (near + near.T + sp.eye_array(n_atoms)).sign()
    # The ends of a stray edge between clusters have few neighbours in common, so that count is its weight.
    confirmed = few[:n_atoms, :n_atoms] * (near @ near / _NEIGHBOURS)
    confirmed.resize(n_atoms, codes.shape[1])
    return [sp.vstack([confirmed, few[n_atoms:]], format="csr"), strongest_edges(codes, 2 * _NEIGHBOURS)]


def strongest_edges(codes: sp.csr_array, count: int) -> sp.csr_array:
    """Keep the `count` largest |coefficients| of each row, scaled to unit length."""
    rows = np.repeat(np.arange(codes.shape[0]), np.diff(codes.indptr))
    # One key sorts by row, and within a row by falling magnitude.
    order = np.argsort(rows - abs(codes.data) / (2 * abs(codes.data).max(initial=0)))
    kept = order[np.arange(len(rows)) - codes.indptr[rows] < count]
    rows = rows[kept]
    weights = abs(codes.data[kept])
    weights /= np.sqrt(np.bincount(rows, weights**2))[rows]
    return sp.csr_array((weights, (rows, codes.indices[kept])), shape=codes.shape)


def dictionary_graph(edges: sp.csr_array, counts: np.ndarray) -> sp.csr_array:
    """Symmetrize the edges among the dictionary's points, which come first.

    All points of a line merge into one, so a point repeated more than most gets a loop of that weight.
    """
    among = edges[: len(counts), : len(counts)]
    graph = among + among.T
    surplus = np.maximum(counts / np.median(counts) - 1, 0)
    return graph + sp.diags_array(surplus * (graph.sum() / len(counts) or 1.0))


def spectral_labels(
    affinity: sp.csr_array, n_clusters: int, rng: np.random.Generator, device: torch.device
) -> tuple[np.ndarray, Trace]:
    """Run k-means on the unit rows of the graph's leading eigenvectors."""
    _, vectors, trace = leading_eigenvectors(affinity, n_clusters, rng, device)
    return k_means(vectors, n_clusters, rng).cpu().numpy(), trace


def leading_eigenvectors(
    affinity: sp.csr_array, count: int, rng: np.random.Generator, device: torch.device
) -> tuple[Tensor, Tensor, Trace]:
    """Return the largest eigenvalues of D^(−½)·W·D^(−½), their vectors, and the trace of the loop.

    A block method finds repeated eigenvalues, which a graph in several pieces always has.
    """
    degrees = affinity.sum(axis=1)
    scaling = sp.diags_array(np.where(degrees > 0, degrees, np.inf) ** -0.5)
    matrix = as_rows(scaling @ affinity @ scaling, device)
    # Spare columns widen the gap between the wanted eigenvalues and the damped ones.
    width = min(count + max(6, count // 3), len(degrees))
    start = gaussian(rng, (len(degrees), width), device)
    known = _piece_vectors(affinity, degrees, count)
    start[:, : known.shape[1]] = torch.from_numpy(known).to(device)
    until = Convergence(count, highest=1.0, tolerance=_TOLERANCE)
    values, vectors, trace = leading_pairs(matrix.times, start, _MAX_STEPS, "spectral", -1.0, until)
    return values[:count], vectors[:, :count], trace


def _piece_vectors(affinity: sp.csr_array, degrees: np.ndarray, count: int) -> np.ndarray:
    """Return the eigenvectors of the largest connected pieces, which a long thin piece would hide."""
    pieces = connected_components(affinity, directed=False)[1]
    volumes = np.bincount(pieces, degrees)
    largest = np.argsort(-volumes)[: min(count, np.count_nonzero(volumes))]
    return (pieces[:, None] == largest) * np.sqrt(degrees)[:, None]


def estimate_count(
    affinity: sp.csr_array, rng: np.random.Generator, device: torch.device, confirm: Callable[[int], bool]
) -> int:
    """Return the count, from 2 up, after which the eigenvalues jump. Warn if no jump stands out.

    The harmonics of one subspace leave gaps too, so a count that shows only as a gap must pass `confirm`.
    """
    limit = affinity.shape[0] // 2
    if limit < 2:
        return 1
    n_pieces = int((np.bincount(connected_components(affinity, directed=False)[1]) > 1).sum())
    most = max(_FIRST_SEARCH, 2 * n_pieces)
    while True:
        values = 1 - leading_eigenvectors(affinity, min(most, limit) + 1, rng, device)[0]
        # An eigenvalue is about the fraction of a group's edges that leave it. A cluster keeps most of them.
        complete = most >= limit or float(values[-1]) > 1 / 2
        last = complete or most >= _LAST_SEARCH
        count = _clear_count(values, confirm)
        # A jump near the end of the range may be followed by a larger one.
        if count and (last or 4 * count <= 3 * most):
            return count
        if last:
            break
        most *= 2
    # The points of a plane form a long ring with tiny eigenvalues, so the floor is lowered to the solver's
    # error. A ring's own eigenvalues then jump by up to 4, so the count needs two clear jumps in one.
    count, factor = _largest_jump(values + _FLOOR * _TOLERANCE)
    if factor < _CLEAR**2 or not complete:
        warnings.warn(
            f"The points show no clear number of clusters between 2 and {len(values) - 1}, "
            f"so {count} is only a guess. Give the number of clusters if you know it.",
            ConvergenceWarning,
            stacklevel=2,
        )
    return count


def _clear_count(values: Tensor, confirm: Callable[[int], bool]) -> int | None:
    count, factor = _largest_jump(values + _FLOOR)
    if factor >= _CLEAR:
        return count
    # Noise lifts all eigenvalues, which shrinks their ratios but leaves their gaps.
    gaps, places = values[1:].diff().sort(descending=True)
    count = 2 + int(places[0])
    return count if len(gaps) > 1 and gaps[0] > _CLEAR * gaps[1] and confirm(count) else None


def _largest_jump(values: Tensor) -> tuple[int, float]:
    factors = values[2:] / values[1:-1]
    return 2 + int(factors.argmax()), float(factors.max())


def cut_landmarks(graph: Tensor, n_clusters: int, rng: np.random.Generator) -> tuple[Tensor, Trace]:
    """Label each landmark. It counts as much as its degree, which is about the number of its points."""
    degrees = graph.sum(dim=1)
    scaling = (degrees + _REGULARIZATION * degrees.mean()).rsqrt()
    values, vectors = (part.flip(-1) for part in torch.linalg.eigh(graph * scaling.outer(scaling)))
    # Later eigenvectors get smaller weights, as a sharp cut could fall between two equal eigenvalues.
    decay = 1 - values[: 2 * n_clusters] / values[0]
    vectors = vectors[:, : len(decay)] * torch.exp(-decay / decay[n_clusters - 1].clamp(min=_FLOOR))
    tracer = Tracer()
    tracer.note("spectral", vectors[:, :n_clusters])
    return k_means(vectors, n_clusters, rng, degrees), tracer.trace
