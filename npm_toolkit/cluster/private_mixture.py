"""Find out from released values whether the clusters are subspaces, which landmarks confuse where they cross.

1. A subspace holds −x with x, so the search is paid for only if the points are symmetric (`worth_a_search`).
2. A mixture of zero-mean Gaussians is fitted by EM with hard assignments. A round releases each component's
   second moments, so it assumes no dimension (`fitted`).
3. The mixture is kept if its components are flat and distinct. Their spectra give the dimensions.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from npm_toolkit.cluster.private_lloyd import SETTLING_ROUNDS, merged
from npm_toolkit.cluster.private_space import SETTINGS, Space
from npm_toolkit.conventions import NUMBER_SHARE
from npm_toolkit.data.randomness import gaussian
from npm_toolkit.linalg.loop import Tracer
from npm_toolkit.privacy.codes import Classifier
from npm_toolkit.privacy.rows import ProtectedRows
from npm_toolkit.progress import track
from npm_toolkit.tables.filling import LEAST_VARIANCE

# Rows count as symmetric if their mean is under this fraction of their spread, and the landmarks win more
# people than their opposites do by under this fraction of all.
MOST_ASYMMETRY = 0.3
# The mixture's share of what the landmarks and their graph would have had.
SEARCH_SHARE = 0.6
# A round is affordable if a cluster's size is this many times the spectral norm of the round's noise.
_PEOPLE_PER_NOISE = 20.0
# EM often sticks with one component for each cluster. So each has a spare for every so many rounds that
# are left, and there are at most twice that many rounds.
_ROUNDS_PER_SPARE = 10
# A component is flat if its spectrum drops by this factor from one eigenvalue to the next.
_LEAST_GAP = 1.5
# Two components are distinct if merging them loses this fraction of their labels' entropy.
_LEAST_LOSS = 0.85


@dataclass(frozen=True)
class Components:
    """Each component's noisy Σ zzᵀ. `noise` is the root mean square eigenvalue of the noise in one of them.

    By the semicircle law, the noise's largest eigenvalue is twice that.
    """

    moments: Tensor
    noise: float

    @classmethod
    def of(cls, found: Classifier) -> "Components":
        """Start from each cluster's landmarks, which are trusted no further than an average eigenvalue."""
        clusters = (found.landmarks[found.labels == label] for label in range(found.n_clusters))
        moments = torch.stack([landmarks.T @ landmarks for landmarks in clusters])
        return cls(moments, float(_sizes(moments).mean()) / moments.shape[1] / 2)

    def denoised(self, power: float = 1) -> Tensor:
        """Return the moments to this power, once the noise is taken off each eigenvalue."""
        values, vectors = torch.linalg.eigh(self.moments)
        values = (values - self.noise).clamp(min=1e-3 * self.noise)
        return (vectors * values[:, None] ** power) @ vectors.mT

    def ridge(self) -> Tensor:
        """Return what is added to every covariance. One ridge for all keeps a small component competitive."""
        p = self.moments.shape[1]
        variance = self.noise / float(_sizes(self.denoised()).mean())
        variance = min(max(variance, LEAST_VARIANCE / p), 1 / p)
        return variance * torch.eye(p, dtype=self.moments.dtype, device=self.moments.device)

    def forms(self) -> Tensor:
        """Return the matrices A for which zᵀAz is twice the log-density at a unit z, up to a constant."""
        variances, vectors = torch.linalg.eigh(_covariances(self.denoised(), self.ridge()))
        weights = 1 / variances + variances.log().sum(dim=1, keepdim=True)
        return -(vectors * weights[:, None]) @ vectors.mT

    def above_noise(self) -> Tensor:
        """Mark the components whose largest eigenvalue stands out from the noise's."""
        return torch.linalg.eigvalsh(self.moments)[:, -1] > (2 + 1 / SETTINGS.significant) * self.noise

    def resized(self, count: int, rng: np.random.Generator) -> "Components":
        """Return `count` components: merge those that lose the least, or split the broadest at random."""
        ridge = self.ridge()
        moments = merged(
            self.moments, count, lambda sums: _losses(Components(sums, self.noise).denoised(), ridge)
        )
        found = replace(self, moments=moments)
        if len(moments) == count:
            return found
        broadest = _entropies(found.denoised(), ridge).argmax()[None]
        root = found.denoised(1 / 2)[broadest]
        # The halves are root·(I ± S)·root / 2, for a random symmetric S of spectral norm about 1.
        random = gaussian(rng, ridge.shape, root.device)
        change = root @ (random + random.T) @ root / math.sqrt(8 * len(ridge))
        halves = (moments[broadest] + change) / 2, (moments[broadest] - change) / 2
        moments = torch.cat([moments.index_copy(0, broadest, halves[0]), halves[1]])
        return replace(self, moments=moments).resized(count, rng)

    def dimensions(self) -> Tensor | None:
        """Return each component's dimension if most are flat, and most are distinct from every other.

        Cutting one cloud in two also gains likelihood, but less than the entropy of the halves' labels.
        """
        values, vectors = (part.flip(-1) for part in torch.linalg.eigh(self.moments))
        raised = values.maximum(LEAST_VARIANCE * values[:, :1]).clamp(min=self.noise)
        gaps, before_gap = (raised[:, :-1] / raised[:, 1:]).max(dim=1)
        # Noise would make any two components look distinct, so the eigenvalues after the gap are averaged.
        outside = torch.arange(values.shape[1], device=values.device) > before_gap[:, None]
        rest = (values * outside).sum(dim=1, keepdim=True) / outside.sum(dim=1, keepdim=True)
        moments = (vectors * torch.where(outside, rest.clamp(min=0), raised)[:, None]) @ vectors.mT
        sizes = _sizes(moments)
        pairs = sizes + sizes[:, None]
        label_entropy = torch.special.entr(sizes / pairs) + torch.special.entr(sizes[:, None] / pairs)
        losses = (_losses(moments, self.ridge()) / (pairs * label_entropy)).fill_diagonal_(math.inf)
        are_subspaces = gaps.median() >= _LEAST_GAP and losses.amin(dim=1).median() >= _LEAST_LOSS
        return before_gap + 1 if are_subspaces else None


def worth_a_search(points: ProtectedRows, landmarks: Tensor, space: Space, n_clusters: int) -> bool:
    """Say if there are people enough, and symmetric about the origin. It spends only if they may be."""
    is_centred = not space.by_direction or space.mean_length < MOST_ASYMMETRY
    rounds = _affordable_rounds(points, SEARCH_SHARE * points.remaining, space.count, n_clusters)
    if min(n_clusters, points.n_columns) < 2 or not is_centred or rounds < SETTLING_ROUNDS:
        return False
    counts, noise = points.nearest_counts(torch.cat([landmarks, -landmarks]), NUMBER_SHARE)
    excess = float(torch.sub(*counts.chunk(2)).sum()) - SETTINGS.significant * noise * math.sqrt(len(counts))
    return excess < MOST_ASYMMETRY * space.count


def fitted(
    points: ProtectedRows, found: Components, count: float, tracer: Tracer, progress: bool
) -> Components:
    """Spend the rest on rounds of EM from these components, with spare ones at first."""
    k = len(found.moments)
    affordable = _affordable_rounds(points, points.remaining, count, k)
    rounds = min(max(affordable, SETTLING_ROUNDS), 2 * _ROUNDS_PER_SPARE)
    for left in track(range(rounds, 0, -1), rounds, "Private subspaces", progress):
        if left > 1 and (kept := found.above_noise()).any():
            found = replace(found, moments=found.moments[kept])
        spares = math.ceil(k * max(left + 1 - SETTLING_ROUNDS, 0) / _ROUNDS_PER_SPARE)
        forms = found.resized(k + spares, points.rng).forms()
        found = released_components(points, forms, points.remaining / left, tracer)
    return found


def released_components(points: ProtectedRows, forms: Tensor, share: float, tracer: Tracer) -> Components:
    """Run one round: each point joins the component whose form scores it highest."""
    released, scale = points.cluster_moments(forms, share)
    found = Components((released + released.mT) / 2, scale * math.sqrt(points.n_columns / 2))
    tracer.note("subspaces", found.moments.flatten(0, 1), scale)
    return found


def _affordable_rounds(points: ProtectedRows, share: float, count: float, n_clusters: int) -> int:
    p = points.n_columns
    noise = math.sqrt(2 * p) * points.noise_scale(p if points.pure else 1, share)
    ratio = max(count, 0) / n_clusters / (_PEOPLE_PER_NOISE * noise)
    return int(ratio if points.pure else ratio**2)


def _sizes(moments: Tensor) -> Tensor:
    """The points have length 1, so a trace counts them."""
    return moments.diagonal(dim1=1, dim2=2).sum(dim=1)


def _covariances(moments: Tensor, ridge: Tensor) -> Tensor:
    return moments / _sizes(moments)[:, None, None] + ridge


def _entropies(moments: Tensor, ridge: Tensor) -> Tensor:
    """Return the negative log-likelihood of each component's points, up to a constant for each point."""
    return _sizes(moments) * (_covariances(moments, ridge).logdet() - ridge.logdet()) / 2


def _losses(moments: Tensor, ridge: Tensor) -> Tensor:
    """Return the log-likelihood that each pair would lose as one component, leaving their weights out."""
    own = _entropies(moments, ridge)
    return torch.stack([_entropies(moments + each, ridge) for each in moments]) - own - own[:, None]
