"""Cluster people under `Row` privacy, by coding each on private landmarks.

A person's point cannot be released, but an average of many can. Those averages are the landmarks.

1. A private PCA compresses the rows (`private_subspace`).
2. Private spherical k-means finds the landmarks. Each point solves an elastic net on them, and the codes'
   outer products add up to a small graph, which is released and cut (`private_landmarks`).
3. If the clusters turn out to be subspaces, those label the points instead (`private_clusters`).
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from npm_toolkit.cluster import private_mixture as mixtures
from npm_toolkit.cluster.graph_cuts import cut_landmarks
from npm_toolkit.data.devices import require_memory
from npm_toolkit.data.randomness import gaussian
from npm_toolkit.linalg.loop import Trace, Tracer
from npm_toolkit.linalg.subspaces import unit_rows
from npm_toolkit.privacy.clipping import clip_rows
from npm_toolkit.privacy.codes import Classifier, Embedding, best_form, unit_points
from npm_toolkit.privacy.receipt import Noisy
from npm_toolkit.privacy.rows import ProtectedRows
from npm_toolkit.progress import track
from npm_toolkit.svd.solution import Request
from npm_toolkit.svd.solver import resolve, solve
from npm_toolkit.tables.bounds import Ranges
from npm_toolkit.tables.preparation import prepare


@dataclass(frozen=True)
class LandmarkSettings:
    # The number of people only sets the number of landmarks, so it needs a tiny share of the budget.
    count_share: float = 0.003
    # The sub-budget within which the rows are centred. About a tenth of it is spent.
    centring_share: float = 0.28
    # The error of that centre, over the rows' length.
    centre_error: float = 0.06
    # The share of the PCA that compresses the rows.
    subspace_share: float = 0.15
    # The share of the mean, where an earlier SVD takes the place of that PCA.
    mean_share: float = 0.02
    # The landmarks' share of what compression and the centres leave. Their graph takes the rest.
    landmarks_share: float = 0.72
    # The share of the further columns, if any are asked for. The clustering takes the rest as its whole.
    profiles_share: float = 0.1
    # The share of the clusters' centres and sizes, which do not affect the labels.
    centres_share: float = 0.04

    # Landmarks get noisier with every dimension, and this many hold most of what tells real clusters apart.
    dimensions: int = 30
    # Each axis is scaled by its singular value to this power. More would raise the weak, noisy axes too far.
    whitening: float = -0.3

    # The fraction of the landmarks in each round of k-means, which is also the weight of its share.
    # Growing them by splitting avoids the empty landmarks of a random start.
    round_sizes: tuple[float, ...] = (1 / 8, 1 / 4, 1 / 2, 1 / 2, 1, 1, 1)
    # The last round sets the noise of the result, so its share has this weight instead.
    last_round_weight: float = 3
    # A landmark gets enough people for its sum to be this many times as long as its noise.
    people_per_noise: float = 5.0
    # Time grows with the landmarks, and accuracy stops growing about here.
    most_landmarks: int = 500
    # A landmark whose sum is under this many times the length of its noise is dropped.
    least_mass: float = 1.3
    # The halves of a split landmark start this far from it.
    split_distance: float = 0.05

    # A link of the graph is kept only if it is this many standard deviations of its noise high.
    significant_link: float = 3.0
    # One of its two landmarks must also be among this many nearest to the other.
    neighbours: int = 30


SETTINGS = LandmarkSettings()


@dataclass(frozen=True)
class Subspace:
    """Orthonormal `components`, as columns, about a `mean`, with their singular `values`.

    If `spread` is None, they describe the rows scaled to length 1. Otherwise they describe the rows in units
    of `scale`, which lie about that far from the mean. They were found in rows clipped to `radius`.
    """

    components: Tensor
    values: Tensor
    mean: Tensor
    radius: float = 1.0
    spread: float | None = None
    scale: Tensor | float = 1.0

    @property
    def embedding(self) -> Embedding:
        scale = self.scale * torch.ones_like(self.mean)
        axes = self.components * self._weights
        return Embedding(axes, self.mean / scale, scale, self.radius, self.spread is None)

    def restored(self, points: Tensor, length: float) -> Tensor:
        """Return rows that the embedding maps to `points`. If it goes by direction, they have this length."""
        steps = unit_rows(points / self._weights) @ self.components.T
        if self.spread is not None:
            return self.mean + self.spread * steps * self.scale
        # Go from the mean along each step, until the unit sphere is met.
        along = (steps @ self.mean)[:, None]
        to_sphere = (along**2 + 1 - self.mean @ self.mean).clamp(min=1e-12).sqrt() - along
        return length * (self.mean + to_sphere * steps)

    @property
    def _weights(self) -> Tensor:
        relative = self.values / self.values.max().clamp(min=torch.finfo(torch.float64).tiny)
        return relative.clamp(min=1e-3) ** SETTINGS.whitening


def private_subspace(rows: ProtectedRows, request: Request, least: int) -> tuple[Subspace, Trace]:
    """Release the mean and leading axes of the rows' directions. Past `least`, axes of noise are dropped."""
    directions = rows.directions()
    request = resolve(rows, request)
    ranges = Ranges.of_ball(rows.n_columns, 1.0)
    prepared = prepare(
        directions.sub_budget(SETTINGS.centring_share),
        ranges,
        standardize=False,
        method="power",
        goal=SETTINGS.centre_error,
    )
    centred = prepared.view(directions)
    found = solve(centred.sub_budget(SETTINGS.subspace_share), request)
    kept = max(int((~found.mostly_noise).sum()), least)
    values = found.values[:kept].clamp(min=found.noise_floor)
    mean = torch.from_numpy(prepared.centre).to(rows.device)
    return Subspace(found.right[:, :kept], values, mean, centred.unit.max_norm), found.trace


def about_private_mean(rows: ProtectedRows, components: Tensor, values: Tensor, count: float) -> Subspace:
    """Complete an earlier SVD, which has no mean."""
    total = rows.directions().total(SETTINGS.mean_share).value
    return Subspace(components, values, clip_rows(total[None] / max(count, 1), 1.0)[0])


@dataclass(frozen=True)
class Landmarks:
    """Unit `points` in the compressed coordinates, with their `labels` and the `graph` that was cut.

    If the clusters were found to be subspaces, their `mixture` gave the labels.
    """

    points: Tensor
    labels: Tensor
    graph: Tensor
    too_few_people: bool
    trace: Trace
    mixture: mixtures.Mixture | None = None

    def classifier(self, n_clusters: int) -> Classifier:
        return Classifier(self.points, self.labels, n_clusters, self.mixture.forms if self.mixture else None)


def default_width(n_clusters: int, most: int) -> int:
    """Return the number of columns to compress to."""
    return min(max(SETTINGS.dimensions, n_clusters), most)


def check_memory(rows: ProtectedRows, n_clusters: int, width: int) -> None:
    """Refuse a job that would not fit, before any budget is spent."""
    d = rows.n_columns
    m = max(2 * n_clusters, SETTINGS.most_landmarks)
    what = f"Finding {n_clusters:,} clusters in {d:,} columns"
    require_memory(8 * (8 * m * m + d * (24 * width + 3 * m)), what, "Ask for fewer.", rows.device)


def private_clusters(
    rows: ProtectedRows, subspace: Subspace, count: float, n_clusters: int, progress: bool
) -> Landmarks:
    """Spend the rest on landmarks and, where the clusters may be subspaces, on a search for those."""
    points = rows.embedded(subspace.embedding)
    mean_length = float(subspace.embedding.centre.norm()) / (subspace.spread or 1)
    if not mixtures.worth_a_search(points, mean_length, count, n_clusters):
        return private_landmarks(points, count, n_clusters, progress)
    part = points.sub_budget(points.remaining - mixtures.SETTINGS.share)
    found = private_landmarks(part, count, n_clusters, progress)
    clusters = [found.points[found.labels == label] for label in range(n_clusters)]
    tracer = Tracer()
    mixture = mixtures.private_mixture(points, clusters, count, tracer, progress)
    found = replace(found, trace=found.trace + tracer.trace)
    if mixture is None:
        return found
    return replace(
        found,
        labels=best_form(unit_points(found.points), mixture.forms),
        too_few_people=False,
        mixture=mixture,
    )


def private_landmarks(points: ProtectedRows, count: float, n_clusters: int, progress: bool) -> Landmarks:
    """Spend the rest on landmarks and their graph, and cut it. `count` is the released number of people."""
    points = points.sub_budget(points.remaining)
    tracer = Tracer()
    landmarks, too_few = _noisy_k_means(
        points.sub_budget(SETTINGS.landmarks_share), count, n_clusters, tracer, progress
    )
    released = points.code_gram(landmarks, points.remaining)
    graph = _denoised(released, landmarks)
    tracer.note("codes", graph @ landmarks, released.scale)
    labels, trace = cut_landmarks(graph, n_clusters, points.rng)
    return Landmarks(landmarks, labels, graph, too_few, tracer.trace + trace)


def _noisy_k_means(
    points: ProtectedRows, count: float, n_clusters: int, tracer: Tracer, progress: bool
) -> tuple[Tensor, bool]:
    """Run Lloyd's algorithm on the sphere, which needs sums only. Also say if there are too few people."""
    p = points.n_columns
    sizes = SETTINGS.round_sizes
    weights = [*sizes[:-1], SETTINGS.last_round_weight]
    sensitivity = math.sqrt(p) if points.pure else 1
    last_noise = math.sqrt(p) * points.noise_scale(sensitivity, weights[-1] / sum(weights))
    affordable = count / (SETTINGS.people_per_noise * last_noise)
    most = max(min(affordable, SETTINGS.most_landmarks), 2 * n_clusters)

    landmarks = unit_rows(gaussian(points.rng, (max(int(most * sizes[0]), n_clusters), p), points.device))
    masses = landmarks.new_ones(len(landmarks))
    for number, size in enumerate(track(sizes, len(sizes), "Private landmarks", progress)):
        while len(landmarks) < int(most * size):
            landmarks, masses = _split(points, landmarks, masses, int(most * size))
        share = points.remaining * weights[number] / sum(weights[number:])
        sums, scale = points.landmark_sums(landmarks, share)
        masses = sums.norm(dim=1)
        n_clear = int((masses > SETTINGS.least_mass * scale * (math.sqrt(p) + 1)).sum())
        masses, kept = masses.topk(max(n_clear, n_clusters))
        landmarks = unit_rows(sums[kept])
        tracer.note("landmarks", landmarks.T if len(kept) < p else landmarks, scale)
    return landmarks, min(affordable, n_clear) < n_clusters


def _split(points: ProtectedRows, landmarks: Tensor, masses: Tensor, wanted: int) -> tuple[Tensor, Tensor]:
    """Split the heaviest landmarks, at most half of them at a time."""
    heavy = masses.topk(min(wanted - len(masses), max(len(masses) // 2, 1))).indices
    nudge = SETTINGS.split_distance * unit_rows(
        gaussian(points.rng, (len(heavy), landmarks.shape[1]), landmarks.device)
    )
    masses = masses.index_add(0, heavy, masses[heavy], alpha=-0.5)
    halves = landmarks.index_add(0, heavy, nudge), landmarks[heavy] - nudge
    return unit_rows(torch.cat(halves)), torch.cat([masses, masses[heavy]])


def _denoised(released: Noisy, landmarks: Tensor) -> Tensor:
    """Keep the links that stand out. Ruling out distant pairs of landmarks is post-processing."""
    similar = landmarks @ landmarks.T
    near = similar >= similar.topk(min(SETTINGS.neighbours, len(similar)), dim=1).values[:, -1:]
    near = near | near.T
    # Averaging the noise with its transpose halved its variance off the diagonal.
    graph = released.value * (
        near & (released.value > SETTINGS.significant_link * released.scale / math.sqrt(2))
    )
    # With nothing left, each landmark stands alone.
    return graph.diagonal_scatter(graph.diagonal().clamp(min=released.scale))
