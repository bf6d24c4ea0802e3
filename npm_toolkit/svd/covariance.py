"""The eigenvectors of a released matrix, and how far they can be trusted. SVD and PCA share this.

The trust comes from a parametric bootstrap: the release, less its noise, is taken for the truth and released
again. All of it is post-processing, so its noise may come from a fixed seed.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from npm_toolkit.linalg.eigen import SPARE_VECTORS
from npm_toolkit.linalg.loop import Iterate, Trace, power_iterations
from npm_toolkit.linalg.shrinkage import denoised_spectrum, shrink_rows
from npm_toolkit.privacy.receipt import Noisy
from npm_toolkit.svd.public import MatrixPrior, Prior

# From a true matrix and a count to that many errors that its release could have.
Errors = Callable[[Tensor, int], Tensor]

# Each step on a released matrix shrinks the noise further. After this many, little changes.
_STEPS = 4
# A large matrix varies less between replicates and costs more, so together they have this many entries.
_BOOTSTRAP_ENTRIES = 100_000
_MOST_REPLICATES = 100
# A random unit vector has d·Σv⁴ near 3, and shrinkage raises that a little. Far above, it is truly localized.
_LOCALIZED = 30
# Shrinking rows helps only where there are more than this.
_FEW_ROWS = 2 * _LOCALIZED


class Eigenvectors(NamedTuple):
    """Unit `vectors` v as columns, and for each what the bootstrap says of it.

    Attributes
    ----------
    alignment, own_alignment
        The squared cosine with the span of the true leading vectors, and with the true one of the same rank.
    quotients, quotient_errors
        An estimate of vᵀCv for the true matrix C, and its standard error.
    """

    vectors: Tensor
    alignment: Tensor
    own_alignment: Tensor
    quotients: Tensor
    quotient_errors: Tensor
    trace: Trace


@dataclass(frozen=True, eq=False)
class ReleasedMatrix:
    """A symmetric `matrix` whose entries off the diagonal have about this `noise`, which may be 0.

    `values` estimates the true eigenvalues, largest first, and `axes` holds the release's eigenvectors.
    With a `prior` from public rows, they are those of its posterior mean.
    """

    matrix: Tensor
    noise: float
    values: Tensor
    axes: Tensor
    prior: MatrixPrior | None = None
    public: Prior | None = None

    @classmethod
    def of(cls, matrix: Tensor, noise: float, public: Prior | None = None) -> "ReleasedMatrix":
        released, axes = decreasing_eigenpairs(matrix)
        values = denoised_spectrum(released, noise) if noise else released.clamp(min=0)
        # Noise spreads eigenvalues, so denoising must not raise a large one, as it would beside many ties.
        values = values.minimum(released.maximum(released.mean().clamp(min=0)))
        if public is None or not noise:
            return cls(matrix, noise, values, axes)
        prior = MatrixPrior.fitted(matrix, noise, public)
        shrunk, axes = decreasing_eigenpairs(prior.shrunk(matrix))
        # The prior knows nothing of low rank, so it shrinks too far the eigenvalues that it did not expect.
        return cls(matrix, noise, values.lerp(shrunk.clamp(min=0), prior.belief), axes, prior, public)

    def eigenvectors(
        self, k: int, errors: Errors | None = None, refine: bool = True, reference: Tensor | None = None
    ) -> Eigenvectors:
        """Return the leading vectors. Without `errors`, the release has its noise and no other error."""
        d = len(self.matrix)
        refine = refine and self.noise > 0
        if self.prior:
            # Steps on the release would follow its noise, where it has next to nothing to add to the prior.
            refine = refine and d > _FEW_ROWS and self.prior.trust > self.prior.belief
        iterates = self._iterates(self.matrix if refine else self._shrunk(self.matrix), self.axes, k, refine)
        vectors = iterates[-1].basis[:, :k]
        quotients = (vectors * (self.matrix @ vectors)).sum(dim=0)
        # A vector that shrinkage localized on a few rows met little noise, so its Rayleigh quotient says
        # more.
        spread = (_LOCALIZED / (d * vectors.pow(4).sum(dim=0))).clamp(max=1)
        gain = (1 - spread) * (quotients - self.values[:k]).clamp(min=0)
        others = (self.axes[:, k:] - vectors @ (vectors.T @ self.axes[:, k:])).float()
        size = float(self.values[0]) or self.noise or 1.0
        # A few digits will do for the replicates, and they take most of the time.
        model = (others * (self.values[k:] / size).float() @ others.T).double() * size
        model += vectors * (self.values[:k] + gain) @ vectors.T

        truth = vectors
        if self.prior:
            # The estimate leans toward the public rows, and the truth need not.
            model += self.prior.deviation(symmetric_noise(np.random.default_rng(1), 1, d)[0].to(model))
            truth = decreasing_eigenpairs(model)[1][:, :k]

        count = min(1 + _BOOTSTRAP_ENTRIES // d**2, _MOST_REPLICATES)
        drawn = (errors or self._noise)(model, count)
        replicates = model + drawn
        found = decreasing_eigenpairs((self._shrunk(replicates) / size).float())[1][
            ..., : k + SPARE_VECTORS
        ].double()
        if refine and d > _FEW_ROWS:
            pairs = zip(replicates, found, strict=True)
            found = torch.stack([self._iterates(*pair, k, refine)[-1].basis for pair in pairs])
        found = found[..., :k]
        overlaps = (truth.T @ found).square()
        own = overlaps.diagonal(dim1=1, dim2=2)
        excess, control = ((basis * (drawn @ basis)).sum(dim=-2).mean(dim=0) for basis in (found, truth))
        # Vectors are chosen for being large in the noise too. The noise along a true one is a control
        # variate.
        bias = excess - own.mean(dim=0) * control
        deviations = math.sqrt(2) * self.noise * (1 + (1 - own.mean(dim=0) ** 2).clamp(min=0) / count).sqrt()
        trace = tuple(iterate.record("covariance", reference) for iterate in iterates)
        # The gain and the bias rest on the model, so two standard errors take back half of each.
        deviations = deviations.hypot(gain.hypot(bias) / 4)
        alignment = overlaps.sum(dim=1).mean(dim=0) * (self.prior.trust if self.prior else 1)
        return Eigenvectors(vectors, alignment, own.mean(dim=0), quotients - bias, deviations, trace)

    def _shrunk(self, released: Tensor) -> Tensor:
        return self.prior.shrunk(released) if self.prior else released

    def _noise(self, truth: Tensor, count: int) -> Tensor:
        return symmetric_noise(np.random.default_rng(0), count, len(truth)).to(truth) * self.noise

    def _iterates(self, matrix: Tensor, axes: Tensor, k: int, refine: bool) -> list[Iterate]:
        """Run the power method on a release from its leading eigenvectors, shrinking rows at each step."""
        # Where a prior is flat, spare axes are the noise's own, and it would take them for a deviation.
        start = axes[:, : k if self.public else k + SPARE_VECTORS]
        variances = start.new_full(start.shape[1:], self.noise**2)

        def step(iterate: Iterate) -> Noisy:
            image = matrix @ iterate.basis
            if refine and self.public:
                image = self.public.shrunk(iterate.basis, image, variances).block
            elif refine:
                image = shrink_rows(image, variances).block
            return Noisy(image, math.sqrt(2) * self.noise)

        return list(islice(power_iterations(step, start), _STEPS))


def symmetric_noise(rng: np.random.Generator, count: int, size: int) -> Tensor:
    """Draw symmetric float32 matrices whose entries have variance 1, and 2 on the diagonal."""
    halves = torch.from_numpy(rng.standard_normal((count, size, size), dtype=np.float32))
    return (halves + halves.mT).div_(math.sqrt(2))


def decreasing_eigenpairs(matrices: Tensor) -> tuple[Tensor, Tensor]:
    values, vectors = torch.linalg.eigh(matrices)
    return values.flip(-1), vectors.flip(-1)
