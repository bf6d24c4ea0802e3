"""The choice of a mechanism for `Edge`, and the singular vectors of a randomized response.

References
----------
Warner, "Randomized Response: A Survey Technique for Eliminating Evasive Answer Bias", Journal of the American
Statistical Association, 1965.
"""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import islice
from typing import Self

import torch
from scipy import sparse
from torch import Tensor

from npm_toolkit.data.devices import require_memory, total_bytes
from npm_toolkit.data.randomness import gaussian
from npm_toolkit.linalg import shrinkage
from npm_toolkit.linalg.eigen import leading_pairs
from npm_toolkit.linalg.loop import Iterate, power_iterations
from npm_toolkit.linalg.subspaces import rayleigh_ritz
from npm_toolkit.privacy.edges import ProtectedEdges, released_rows
from npm_toolkit.privacy.receipt import Noisy
from npm_toolkit.svd import by_entry, by_hubs, hubs
from npm_toolkit.svd.bootstrap import bootstrap_iteration
from npm_toolkit.svd.solution import Request, Solution, reconcile

RESPONSE = "randomized-response"
_BYTES_PER_FLIP = 40
_NO_RESERVE = "the ledger's pure reserve (pure_epsilon) cannot hold it"


@dataclass(frozen=True)
class ResponseSettings:
    # Each product reads every flip, so more than this would take minutes.
    most_flips: int = 50_000_000
    # Its noise grows as √n and that of the power steps as σ√k. With no degrees, it is taken up to this ratio.
    noise_ratio: float = 10.0
    # With fewer flips than this for each node it suits any graph, and no degrees are bought.
    few_flips: float = 10.0
    # It is taken where more than this part of the nodes would be hubs.
    many_hubs: float = 0.1
    # Steps of the eigensolver, each of four products.
    steps: int = 5
    # Each further step shrinks the rows' noise.
    denoising_steps: int = 3


SETTINGS = ResponseSettings()


def choose(method: str, edges: ProtectedEdges, request: Request) -> str:
    """Check that a method can run. Replace "auto" by one, unless `by_degrees` is to decide."""
    k = request.k
    if method == "auto":
        splits = _split_suits(edges, request) and not edges.pure
        clear = edges.flip_chance() * edges.n_rows < SETTINGS.few_flips and _fits(edges)
        if splits and not edges.can_respond:
            method = "power"
        elif splits and clear:
            method = RESPONSE
        elif not (splits and edges.can_split(hubs.SETTINGS.degrees_part)):
            method = RESPONSE if prefers_response(edges, k, SETTINGS.noise_ratio) else "power"
    if method == RESPONSE:
        check_response(edges, k)
    return method


def by_degrees(edges: ProtectedEdges, request: Request) -> Solution:
    """Release the degrees. Flip all pairs if much of the graph is hubs, and otherwise only theirs."""
    part = hubs.SETTINGS.degrees_part
    if _fits(edges, part):
        _require_room(edges, request.k, part)
    degrees = by_hubs.first_release(edges, request.k)
    if _fits(edges, part) and hubs.stand_out(degrees, edges.flip_chance(part)).mean() > SETTINGS.many_hubs:
        edges.note("The degrees showed many hubs, so all pairs were flipped, with all that the degrees left.")
        released = Response(mirrored(edges.respond(), edges.device), edges.flip_chance(part))
        return replace(_decomposed(released, edges, request), method=RESPONSE)
    return replace(by_hubs.split_power(edges, request, degrees), method="power")


def power(edges: ProtectedEdges, request: Request) -> Solution:
    """Run noisy power steps, with the hubs split off where ε and the ledger allow it."""
    if _split_suits(edges, request):
        if edges.can_split(hubs.SETTINGS.degrees_part):
            return by_hubs.split_power(edges, request, by_hubs.first_release(edges, request.k))
        if not edges.can_respond:
            _note_no_reserve(edges, "Splitting off the hubs")
    return by_entry.power(edges, request)


def _split_suits(edges: ProtectedEdges, request: Request) -> bool:
    return request.refine and edges.flip_chance(hubs.SETTINGS.degrees_part) < hubs.SETTINGS.most_chance


def _fits(edges: ProtectedEdges, spent: float = 0.0) -> bool:
    """Say whether all pairs can be flipped. Free memory depends on the data, so this goes by the total."""
    return _n_flips(edges, spent) <= min(
        SETTINGS.most_flips, total_bytes(edges.device) / (3 * _BYTES_PER_FLIP)
    )


def prefers_response(edges: ProtectedEdges, k: int, ratio: float) -> bool:
    """Say whether randomized response can run, with noise under `ratio` times that of the power steps.

    Where only the ledger rules it out, a warning and the receipt say so.
    """
    if not _fits(edges):
        return False
    noise = shrinkage.noise_edge(response_deviation(edges.flip_chance()), edges.n_rows)
    better = edges.pure or noise < ratio * edges.noise_scale(math.sqrt(k))
    if better and not edges.can_respond:
        _note_no_reserve(edges, "Randomized response")
        return False
    return better


def _note_no_reserve(edges: ProtectedEdges, mechanism: str) -> None:
    sentence = f"{mechanism} suits this call better, but {_NO_RESERVE}. Gaussian noise is used."
    warnings.warn(sentence, stacklevel=3)
    edges.note(sentence)


def check_response(edges: ProtectedEdges, k: int) -> None:
    """Raise an error if the ledger or the memory cannot hold a randomized response."""
    if not edges.can_respond:
        raise ValueError(f'Randomized response is a pure release, and {_NO_RESERVE}. Use method="power".')
    _require_room(edges, k)


def _require_room(edges: ProtectedEdges, k: int, spent: float = 0.0) -> None:
    flips = _n_flips(edges, spent)
    need = _BYTES_PER_FLIP * flips + 8 * 24 * edges.n_rows * k
    require_memory(need, f"Flipping {flips:,.0f} pairs", 'Use method="power".', edges.device)


def response_deviation(chance: float) -> float:
    """Return the standard deviation of the noise in each entry of a response's unbiased matrix."""
    return (chance * (1 - chance)) ** 0.5 / (1 - 2 * chance)


@dataclass(frozen=True)
class Response:
    """A released graph, whose pairs were each flipped with this `chance`. `links` multiplies by it."""

    links: Callable[[Tensor], Tensor]
    chance: float

    @classmethod
    def of(cls, edges: ProtectedEdges) -> Self:
        """Spend the whole budget on all pairs."""
        return cls(mirrored(edges.respond(), edges.device), edges.flip_chance())

    @property
    def deviation(self) -> float:
        return response_deviation(self.chance)

    def times(self, right: Tensor) -> Tensor:
        """Multiply by the unbiased estimate of the adjacency matrix, which is sparse plus rank one."""
        return (self.links(right) - self.chance * (right.sum(dim=0) - right)) / (1 - 2 * self.chance)


def mirrored(upper: sparse.csr_array, device: torch.device) -> Callable[[Tensor], Tensor]:
    """Return the product with the symmetric matrix that has this released upper triangle."""
    rows = released_rows(upper, device)
    return lambda right: rows.times(right) + rows.transposed_times(right)


def _n_flips(edges: ProtectedEdges, spent: float = 0.0) -> float:
    return edges.flip_chance(spent) * edges.n_rows * (edges.n_rows - 1) / 2


def randomized_response(edges: ProtectedEdges, request: Request) -> Solution:
    """Release the flipped graph once, and find its singular vectors by post-processing."""
    return _decomposed(Response.of(edges), edges, request)


def _decomposed(released: Response, edges: ProtectedEdges, request: Request) -> Solution:
    k = request.k
    n = edges.n_rows
    times = released.times
    deviation = released.deviation
    start = gaussian(edges.rng, (n, min(k + max(6, k // 2), n)), edges.device)
    # Singular values are the eigenvalues' magnitudes, so the square is iterated.
    _, basis, trace = leading_pairs(lambda block: times(times(block)), start, SETTINGS.steps, "response")
    eigenvalues, rotation = rayleigh_ritz(basis, times(basis), by_magnitude=True)
    eigenvalues = eigenvalues[: k + 4]
    vectors = basis @ rotation[:, : k + 4]
    edge = shrinkage.noise_edge(deviation, n)
    sizes = shrinkage.true_eigenvalues(eigenvalues, edge).abs()
    squared_cosines = shrinkage.squared_cosines(eigenvalues, edge)
    variances = torch.full_like(eigenvalues, deviation**2)
    estimate = shrinkage.shrink_rows(vectors * eigenvalues, variances)

    def step(iterate: Iterate) -> Noisy:
        nonlocal estimate
        estimate = shrinkage.shrink_rows(times(iterate.basis) * eigenvalues.sign(), variances)
        return Noisy(estimate.block, deviation)

    if request.refine:
        for iterate in islice(power_iterations(step, estimate.block), SETTINGS.denoising_steps):
            trace += (iterate.record("response"),)
        vectors = iterate.basis
        squared_cosines = estimate.squared_cosines()
    quotients = (vectors * times(vectors)).sum(dim=0)
    if request.refine:
        # The spiked model allows for a vector that followed the noise. As far as shrinkage has undone that,
        # the Rayleigh quotient is the better estimate.
        sizes = torch.lerp(sizes, quotients.abs(), 1 - estimate.noise_left)
    values = sizes * squared_cosines.sqrt()
    errors = (sizes * (1 - squared_cosines) / 2).hypot(values.new_tensor(math.sqrt(2) * deviation))

    order = values[:k].argsort(descending=True)
    squared_cosines[:k] = squared_cosines[order]
    right = vectors[:, order]
    left = right * torch.where(quotients[order] < 0, -1, 1)
    chance = estimate.chance_alignment(right, k)
    distortion = deviation / float(sizes[k - 1].clamp(min=deviation))
    alignment = bootstrap_iteration(sizes, squared_cosines, chance, n, 4 * SETTINGS.steps, distortion)
    reliability = reconcile(values[order], edge / 2, squared_cosines[:k] < 0.5, alignment, n)
    return Solution(right, values[order], errors[order], *reliability, trace, left)
