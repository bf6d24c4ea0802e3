"""Find out from released values whether the clusters are subspaces, which landmarks confuse where they cross.

1. A subspace holds −x with x, so the search is paid for only if the points are symmetric (`worth_a_search`).
2. A mixture of zero-mean Gaussians is fitted by EM with hard assignments. A round releases each component's
   second moments, so it assumes no dimension (`private_mixture`).
3. The mixture is kept if its components are flat and distinct. Their spectra give the dimensions.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from npm_toolkit.data.randomness import gaussian
from npm_toolkit.linalg.loop import Tracer
from npm_toolkit.linalg.subspaces import unit_rows
from npm_toolkit.privacy.rows import ProtectedRows
from npm_toolkit.progress import track


@dataclass(frozen=True)
class MixtureSettings:
    # Rows whose mean is longer than this, beside their spread, are not symmetric. That test costs nothing.
    longest_mean: float = 0.15
    # The share of the test of symmetry.
    symmetry_share: float = 0.02
    # It compares the sums in this many pairs of opposite cells.
    cell_pairs: int = 8
    # Beyond chance, the squared norm of each pair's sum may be this fraction of that of its difference.
    most_asymmetry: float = 0.01

    # The mixture's share of what the landmarks and their graph would have had.
    share: float = 0.6
    # A round is affordable if a cluster's size is this many times the spectral norm of the round's noise.
    people_per_noise: float = 20.0
    # If fewer rounds than this are affordable, there is no search.
    fewest_rounds: int = 3
    # More rounds than this seldom change the result.
    most_rounds: int = 20
    # EM often sticks with one component for each cluster, so it has up to this many more at first.
    spares: float = 2.0
    # A spare for each cluster thins the components out, so it needs this many rounds to be affordable.
    rounds_per_spare: float = 10.0
    # The spares are merged away over this part of the rounds.
    merging: float = 0.4
    # The rounds after that, which settle the result.
    settling_rounds: int = 2

    # This part of the noise's spectral norm is taken off each eigenvalue, and comes back as an even ridge.
    shrinkage: float = 0.5
    # However little the noise, no variance is below this fraction of the mean variance.
    least_variance: float = 0.02
    # A component is dropped unless its largest eigenvalue is this many times the noise's spectral norm.
    least_height: float = 1.3
    # The halves of a split component differ from it by about this fraction of their moments.
    split_change: float = 0.5

    # A component is flat if its spectrum drops by this factor from one eigenvalue to the next.
    least_gap: float = 1.5
    # Two components are distinct if merging them loses this fraction of their labels' entropy.
    least_loss: float = 0.85


SETTINGS = MixtureSettings()


@dataclass(frozen=True)
class Mixture:
    """Subspaces of these `dimensions`. A point z is in the one whose form A has the largest zᵀAz."""

    forms: Tensor
    dimensions: Tensor


@dataclass(frozen=True)
class Components:
    """Each component's noisy Σ zzᵀ, and the spectral norm of the `noise` in one of those `moments`."""

    moments: Tensor
    noise: float

    @classmethod
    def of(cls, clusters: list[Tensor]) -> "Components":
        """Start from each cluster's landmarks, which are trusted no further than an average eigenvalue."""
        moments = torch.stack([landmarks.T @ landmarks for landmarks in clusters])
        return cls(moments, float(_sizes(moments).mean()) / moments.shape[1])

    def __len__(self) -> int:
        return len(self.moments)

    def denoised(self) -> Tensor:
        values, vectors = torch.linalg.eigh(self.moments)
        values = (values - SETTINGS.shrinkage * self.noise).clamp(min=1e-3 * self.noise)
        return (vectors * values[:, None]) @ vectors.mT

    def ridge(self) -> Tensor:
        """Return what is added to every covariance. One ridge for all keeps a small component competitive."""
        p = self.moments.shape[1]
        variance = SETTINGS.shrinkage * self.noise / float(_sizes(self.denoised()).mean())
        variance = min(max(variance, SETTINGS.least_variance / p), 1 / p)
        return variance * torch.eye(p, dtype=self.moments.dtype, device=self.moments.device)

    def forms(self) -> Tensor:
        """Return the matrices A for which zᵀAz is twice the log-density at a unit z, up to a constant."""
        variances, vectors = torch.linalg.eigh(_covariances(self.denoised(), self.ridge()))
        weights = 1 / variances + variances.log().sum(dim=1, keepdim=True)
        return -(vectors * weights[:, None]) @ vectors.mT

    def merged(self, count: int) -> "Components":
        """Merge, a pair at a time, the components that lose the least."""
        if len(self) <= count:
            return self
        first, second = divmod(int(_merging_losses(self.denoised(), self.ridge()).argmin()), len(self))
        others = [at for at in range(len(self)) if at not in (first, second)]
        union = self.moments[[first]] + self.moments[[second]]
        return Components(torch.cat([self.moments[others], union]), self.noise).merged(count)

    def above_noise(self) -> "Components":
        """Drop the components that have lost their points, but keep one at least."""
        heights = torch.linalg.eigvalsh(self.moments)[:, -1]
        least = heights.max().clamp(max=SETTINGS.least_height * self.noise)
        return Components(self.moments[heights >= least], self.noise)

    def split(self, count: int, rng: np.random.Generator) -> "Components":
        """Split the broadest component at random, until there are `count`."""
        if len(self) >= count:
            return self
        p = self.moments.shape[1]
        denoised = self.denoised()
        broadest = _entropies(denoised, self.ridge()).argmax()[None]
        values, vectors = torch.linalg.eigh(denoised[broadest])
        root = (vectors * values.clamp(min=0).sqrt()[:, None]) @ vectors.mT
        random = gaussian(rng, (p, p), root.device)
        change = SETTINGS.split_change * root @ (random + random.T) @ root / math.sqrt(8 * p)
        half = self.moments[broadest] / 2
        moments = torch.cat([self.moments.index_copy(0, broadest, half + change), half - change])
        return Components(moments, self.noise).split(count, rng)


def worth_a_search(points: ProtectedRows, mean_length: float, count: float, n_clusters: int) -> bool:
    """Say if there are people enough, and symmetric about the origin. It spends only if they may be."""
    if min(n_clusters, points.n_columns) < 2 or mean_length > SETTINGS.longest_mean:
        return False
    if _affordable_rounds(points, SETTINGS.share, count, n_clusters) < SETTINGS.fewest_rounds:
        return False
    cells = unit_rows(gaussian(points.rng, (SETTINGS.cell_pairs, points.n_columns), points.device))
    sums, scale = points.landmark_sums(torch.cat([cells, -cells]), SETTINGS.symmetry_share)
    one, opposite = sums.chunk(2)
    # What privacy noise and sampling add to either squared norm.
    chance = sums.numel() * scale**2 + count
    deviation = chance * math.sqrt(2 / one.numel())
    asymmetry = float((one + opposite).square().sum()) - chance
    mass = max(float((one - opposite).square().sum()) - chance, 1)
    return asymmetry < SETTINGS.most_asymmetry * mass + 3 * deviation


def private_mixture(
    points: ProtectedRows, clusters: list[Tensor], count: float, tracer: Tracer, progress: bool
) -> Mixture | None:
    """Spend the rest on EM, from each cluster's landmarks. Return None unless it finds subspaces."""
    return _as_subspaces(fitted(points, Components.of(clusters), count, tracer, progress))


def fitted(
    points: ProtectedRows, found: Components, count: float, tracer: Tracer, progress: bool
) -> Components:
    """Spend the rest on rounds of EM from these components, with spare ones at first."""
    k = len(found)
    affordable = _affordable_rounds(points, points.remaining, count, k)
    rounds = min(max(affordable, SETTINGS.fewest_rounds), SETTINGS.most_rounds)
    spares = round(k * min(max(affordable, rounds) / SETTINGS.rounds_per_spare, SETTINGS.spares))
    for left in track(range(rounds, 0, -1), rounds, "Private subspaces", progress):
        part = (left - SETTINGS.settling_rounds) / (SETTINGS.merging * rounds)
        wanted = k + math.ceil(spares * min(max(part, 0), 1))
        found = found.merged(wanted)
        if left > 1:
            found = found.above_noise().split(wanted, points.rng)
        found = released_components(points, found.forms(), points.remaining / left, tracer)
    return found


def released_components(points: ProtectedRows, forms: Tensor, share: float, tracer: Tracer) -> Components:
    """Run one round: each point joins the component whose form scores it highest."""
    released, scale = points.cluster_moments(forms, share)
    found = Components((released + released.mT) / 2, scale * math.sqrt(2 * points.n_columns))
    tracer.note("subspaces", found.moments.flatten(0, 1), scale)
    return found


def _as_subspaces(found: Components) -> Mixture | None:
    """Return the mixture if most of its components are flat, and most are distinct from every other.

    Cutting one cloud in two also gains likelihood, but less than it costs to say which half a point is in.
    """
    values, vectors = (part.flip(-1) for part in torch.linalg.eigh(found.moments))
    raised = values.maximum(SETTINGS.least_variance * values[:, :1]).clamp(
        min=SETTINGS.shrinkage * found.noise
    )
    gaps, before_gap = (raised[:, :-1] / raised[:, 1:]).max(dim=1)
    # Noise would make any two components look distinct, so the eigenvalues after the gap are averaged.
    outside = torch.arange(values.shape[1], device=values.device) > before_gap[:, None]
    rest = (values * outside).sum(dim=1, keepdim=True) / outside.sum(dim=1, keepdim=True)
    moments = (vectors * torch.where(outside, rest.clamp(min=0), raised)[:, None]) @ vectors.mT
    sizes = _sizes(moments)
    pairs = sizes + sizes[:, None]
    label_entropy = torch.special.entr(sizes / pairs) + torch.special.entr(sizes[:, None] / pairs)
    losses = (_merging_losses(moments, found.ridge()) / (pairs * label_entropy)).amin(dim=1)
    if gaps.median() < SETTINGS.least_gap or losses.median() < SETTINGS.least_loss:
        return None
    return Mixture(found.forms(), before_gap + 1)


def _affordable_rounds(points: ProtectedRows, share: float, count: float, n_clusters: int) -> int:
    p = points.n_columns
    noise = math.sqrt(2 * p) * points.noise_scale(p if points.pure else 1, share)
    ratio = max(count, 0) / n_clusters / (SETTINGS.people_per_noise * noise)
    return int(ratio if points.pure else ratio**2)


def _sizes(moments: Tensor) -> Tensor:
    """The points have length 1, so a trace counts them."""
    return moments.diagonal(dim1=1, dim2=2).sum(dim=1)


def _covariances(moments: Tensor, ridge: Tensor) -> Tensor:
    return moments / _sizes(moments)[:, None, None] + ridge


def _entropies(moments: Tensor, ridge: Tensor) -> Tensor:
    """Return the negative log-likelihood of each component's points, up to a constant for each point."""
    return _sizes(moments) * (_covariances(moments, ridge).logdet() - ridge.logdet()) / 2


def _merging_losses(moments: Tensor, ridge: Tensor) -> Tensor:
    """Return the log-likelihood that each pair would lose as one component, leaving their weights out."""
    own = _entropies(moments, ridge)
    joint = torch.stack([_entropies(moments + each, ridge) for each in moments])
    return (joint - own - own[:, None]).fill_diagonal_(math.inf)
