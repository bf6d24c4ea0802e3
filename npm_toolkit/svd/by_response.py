"""The singular vectors of a graph that randomized response has released. All of it is post-processing.

References
----------
Warner, "Randomized Response: A Survey Technique for Eliminating Evasive Answer Bias", Journal of the American
Statistical Association, 1965.
"""

import torch
from torch import Tensor

from npm_toolkit.data.limits import SMALL_BYTES
from npm_toolkit.data.randomness import gaussian
from npm_toolkit.linalg.eigen import ROUGH_STEPS, leading_pairs
from npm_toolkit.linalg.loop import Tracer
from npm_toolkit.linalg.shrinkage import denoised_squares, repulsion, shrink_rows, signal_lengths
from npm_toolkit.linalg.subspaces import orthonormalize, rayleigh_ritz
from npm_toolkit.privacy.edges import ProtectedEdges, released_rows
from npm_toolkit.privacy.receipt import Noisy
from npm_toolkit.svd.bootstrap import Iterated
from npm_toolkit.svd.solution import Request, Solution
from npm_toolkit.tensors import without_autocast

# With this fraction of the pairs linked, a dense product in float32 is faster than a sparse one.
_DENSE = 0.06


def pair_variance(chance: float) -> float:
    """Return the variance of the unbiased estimate of a pair that was flipped with this chance."""
    return chance * (1 - chance) / (1 - 2 * chance) ** 2


class Response:
    """Spends all of ε but the part that is `spent` on flipping every pair, and multiplies by the result."""

    def __init__(self, edges: ProtectedEdges, spent: float = 0.0) -> None:
        upper = edges.respond()
        n = edges.n_rows
        self._upper = released_rows(upper, edges.device)
        self._dense = None
        if upper.nnz > _DENSE * n * n / 2 and 4 * n * n <= SMALL_BYTES:
            self._dense = torch.from_numpy((upper + upper.T).toarray()).to(edges.device, torch.float32)
        self._chance = edges.flip_chance(spent)
        self.deviation: float = pair_variance(self._chance) ** 0.5

    @without_autocast()
    def times(self, right: Tensor) -> Tensor:
        """Multiply by the unbiased estimate of the adjacency matrix, which is sparse plus rank one."""
        if self._dense is None:
            links = self._upper.times(right) + self._upper.transposed_times(right)
        else:
            links = (self._dense @ right.float()).double()
        return (links - self._chance * (right.sum(dim=0) - right)) / (1 - 2 * self._chance)

    def degrees(self) -> Noisy:
        n = self._upper.n_rows
        ones = torch.ones(n, 1, dtype=torch.float64, device=self._upper.device)
        return Noisy(self.times(ones), self.deviation * n**0.5)


def width(k: int, n: int) -> int:
    """Return the number of columns to iterate on. Spare ones add no noise here, and speed the rest up."""
    return min(k + max(8, k // 2), n)


def decompose(edges: ProtectedEdges, request: Request, spent: float = 0.0) -> Solution:
    """Release the flipped graph, find its eigenvectors, and shrink the noise in their rows."""
    n = edges.n_rows
    released = Response(edges, spent)
    times = released.times
    deviation = released.deviation
    noise = n * deviation**2
    start = gaussian(edges.rng, (n, width(request.k, n)), edges.device)
    # Singular values are the eigenvalues' magnitudes, so the square is iterated.
    _, vectors, trace = leading_pairs(lambda block: times(times(block)), start, ROUGH_STEPS, "response")
    del start
    eigenvalues, rotation = rayleigh_ritz(vectors, times(vectors), by_magnitude=True)
    vectors = vectors @ rotation
    # An entry's square is the entry plus the variance of its noise, whether it was released as 0 or 1.
    total = float(released.degrees().value.sum()) + (n - 1) * noise
    squares, push = denoised_squares(eigenvalues, deviation, n, total)
    values = squares.clamp(min=0).sqrt()

    # A vector has followed the noise, so its product holds an echo of the vector before: the Onsager term of
    # approximate message passing. Without the echo, a product is A·v plus fresh noise, as shrinkage assumes.
    variances = torch.full_like(values, deviation**2)
    image = times(vectors) - vectors * push
    estimate = shrink_rows(image, variances)
    tracer = Tracer(vectors, request.reference)
    tracer.note("response", vectors, deviation)
    for _ in range(ROUGH_STEPS if request.refine else 0):
        # A vector from inside the bulk has a product shorter than the noise, and a full echo would erase it.
        echo = vectors * estimate.noise_left * image.square().sum(dim=0).clamp(max=noise)
        vectors = orthonormalize(estimate.block)
        tracer.note("response", vectors, deviation)
        image = times(vectors) - echo @ torch.linalg.pinv(vectors.T @ estimate.block)
        estimate = shrink_rows(image, variances)

    # The spectrum gives ‖Av‖ for an eigenvector. As far as shrinkage has changed v, its product counts.
    lengths = image.norm(dim=0)
    unshrunk = (estimate.noise_left * lengths / estimate.block.norm(dim=0)).nan_to_num(1).clamp(max=1) ** 2
    unshrunk = unshrunk if request.refine else torch.ones_like(values)
    measured, errors = signal_lengths(image, variances)
    # Unseen eigenvalues that are nearly tied may push as hard as the seen ones.
    errors = errors.hypot((measured - values) / 2).hypot(2 * repulsion(eigenvalues, deviation))
    values = torch.lerp(measured, values, unshrunk)
    squared_cosines = values**2 / (values**2 + noise * unshrunk)
    left = vectors * torch.where((vectors * image).sum(dim=0) < 0, -1, 1)
    found = Iterated(vectors, left, values, errors, squared_cosines, estimate, trace + tracer.trace)
    # With four products and a Chebyshev filter, a step gains as much as about a dozen plain ones.
    return found.judged(request.k, 12 * ROUGH_STEPS, solved=True)
