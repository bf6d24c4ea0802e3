"""The noisy power method for `Edge`, with the hubs split off.

Each product is the hubs' part, which is already released, plus a noisy product with the other edges.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from npm_toolkit.data.devices import require_memory
from npm_toolkit.data.randomness import gaussian
from npm_toolkit.linalg.pooling import Pool
from npm_toolkit.linalg.shrinkage import Estimate, shrink_rows
from npm_toolkit.linalg.subspaces import orthonormalize, rayleigh_ritz
from npm_toolkit.privacy.edges import ProtectedEdges
from npm_toolkit.privacy.receipt import Noisy
from npm_toolkit.svd import by_entry, hubs
from npm_toolkit.svd.bootstrap import bootstrap_iteration, chance_above
from npm_toolkit.svd.schedule import Reading, Schedule
from npm_toolkit.svd.solution import Request, Solution, half_noise_size, reconcile


@dataclass(frozen=True)
class SplitSettings:
    # A hub gives a negative eigenvalue as well as a positive one, so spare columns help more than elsewhere.
    spare_columns: int = 2
    # What is inferred of a singular value, and not measured, is taken to be right to this part.
    inferred_error: float = 0.25
    # The edges around it may raise a star's eigenvalue by up to this factor.
    hidden_star: float = 1.3


SETTINGS = SplitSettings()


class SplitStep:
    """A product with the whole graph: the `known` edges of the hubs, and a release about the `others`."""

    estimate: Estimate

    def __init__(self, known: hubs.HubEdges, others: ProtectedEdges, schedule: Schedule) -> None:
        self._known = known
        self._others = others
        self._schedule = schedule
        self._pool = Pool()

    def __call__(self, basis: Tensor, share: float, reading: Reading) -> tuple[Noisy, Reading]:
        rest = basis[self._known.n_hubs :]
        multiplier, slack = by_entry.flattened(rest, self._others, self._schedule.request, reading)
        product = self._others.product(multiplier, share, "power step")
        self._pool.add(multiplier, product, reading.memory)
        image, covariance, _ = self.image(basis)
        # The columns' noises differ, so they are ordered by their signal alone.
        rotation = torch.linalg.eigh(image.T @ image - len(rest) * covariance).eigenvectors.flip(1)
        variances = (rotation * (covariance @ rotation)).sum(dim=0).clamp(min=1e-12)
        self.estimate = shrink_rows(image @ rotation, variances)
        reading = self._schedule.read(product, self.estimate, share, slack)
        return Noisy(self.estimate.block, product.scale), reading

    def image(self, basis: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Estimate A·basis. The other two values are those of `Pool.times`."""
        pooled, covariance, guessed = self._pool.times(basis[self._known.n_hubs :])
        image = self._known.times(basis)
        image[self._known.n_hubs :] += pooled
        return image, covariance, guessed


def _width(k: int, n: int) -> int:
    """Return the number of columns to iterate on."""
    return min(k + max(SETTINGS.spare_columns, k // 10), n)


def first_release(edges: ProtectedEdges, k: int) -> np.ndarray:
    """Check that the steps fit in memory, and then release the degrees."""
    n = edges.n_rows
    require_memory(
        8 * 24 * n * _width(k, n), f"Iterating on {n:,} × {_width(k, n):,}", "Lower k.", edges.device
    )
    return hubs.released_degrees(edges)


def split_power(edges: ProtectedEdges, request: Request, degrees: np.ndarray) -> Solution:
    """Split off the hubs that these released `degrees` show, and iterate on the two parts together."""
    n = edges.n_rows
    chance = edges.flip_chance(hubs.SETTINGS.degrees_part)
    n_hubs = min(hubs.count_hubs(degrees, chance), n - _width(request.k, n))
    order = np.argsort(-degrees, kind="stable")
    flipped, others = edges.split(order, n_hubs)
    edges.note(
        f"The degrees showed {n_hubs:,} hubs. Their pairs and the other pairs do not overlap, so the flips "
        "and the power steps each had all that the degrees left."
    )
    if n_hubs:
        known = hubs.HubEdges(flipped, degrees[order], n_hubs, chance, edges.device)
        del flipped
        solution = _iterate(known, others, request, math.sqrt(degrees[order[n_hubs]]))
    else:
        solution = by_entry.power(others, request)
    places = torch.from_numpy(np.argsort(order)).to(edges.device)
    assert solution.left is not None
    return replace(solution, right=solution.right[places], left=solution.left[places])


def _iterate(known: hubs.HubEdges, others: ProtectedEdges, request: Request, star: float) -> Solution:
    """`star` is the eigenvalue of the star around the largest of the other nodes, which flattening hides."""
    k = request.k
    h = known.n_hubs
    n = h + others.n_rows
    width = _width(k, n)
    products = by_entry.SETTINGS.pure_products if others.pure else by_entry.SETTINGS.products
    schedule = Schedule.of(others, request, products)
    step = SplitStep(known, others, schedule)
    # The hubs' part costs nothing more, and gives half of the start. The other half reaches what they miss.
    start = orthonormalize(gaussian(others.rng, (n, width), others.device))
    start += orthonormalize(known.times(known.times(start)))
    basis, trace, _ = schedule.run(step, start)
    del start

    core = others.two_sided_product(basis[h:], basis[h:], others.remaining)
    from_hubs = known.times(basis)
    projected = basis.T @ from_hubs + core.value
    # The first k columns capture the most. Turning only those keeps a spare one from taking their place.
    identity = torch.eye(width, dtype=basis.dtype, device=basis.device)
    turn = torch.block_diag(rayleigh_ritz(identity[:k, :k], projected[:k, :k])[1], identity[k:, k:])
    basis = basis @ turn
    from_hubs = from_hubs @ turn
    quotients = (turn * (projected @ turn)).sum(dim=0)

    image, covariance, guessed = step.image(basis)
    noise = covariance.diagonal() * others.n_rows
    sizes = (image.square().sum(dim=0) - noise).clamp(min=core.scale**2).sqrt()
    doubt = (known.doubt * basis[:h].square()).sum(dim=0)
    # A vector follows the flips in a hub's row, which then count it back to the hub as if they were edges.
    image[:h] -= known.doubt * basis[:h] * quotients / sizes**2
    image[h:] += known.unbiased_outward(basis) - from_hubs[h:]
    noise += known.variance * (h + others.n_rows * basis[:h].square().sum(dim=0))
    values = (image.square().sum(dim=0) - noise).clamp(min=core.scale**2).sqrt()
    squared_cosines = turn.T.square() @ step.estimate.squared_cosines() / (1 + doubt / sizes**2)
    inner = Noisy((projected @ turn).norm(dim=0), core.scale)
    values, unexplained = by_entry.tempered(values, guessed.minimum(values), inner, squared_cosines)
    inferred = (doubt / values).hypot(guessed)
    measured = covariance.diagonal() + core.scale**2 + 2 * known.variance
    errors = (SETTINGS.inferred_error * inferred).hypot((measured + unexplained**2).sqrt())

    order = values[:k].argsort(descending=True)
    squared_cosines[:k] = squared_cosines[order]
    right = basis[:, order]
    chance = step.estimate.chance_alignment(right, k)
    distortion = float((inferred / values)[:k].mean()) / 2
    alignment = bootstrap_iteration(sizes, squared_cosines, chance, n, len(trace), distortion)
    alignment = alignment.minimum(chance_above(values[order], star, SETTINGS.hidden_star * star))
    # Eigenvectors of opposite signs capture alike, so a vector may be part of one that is not among the k.
    leading = rayleigh_ritz(identity, projected, by_magnitude=True)[1][:, :k]
    alignment = alignment.minimum((leading.T @ turn[:, order]).square().sum(dim=0))
    floor = max(half_noise_size(values[order[-1]], squared_cosines[k - 1]), float(errors[order[-1]]))
    reliability = reconcile(values[order], floor, squared_cosines[:k] < 0.5, alignment, n)
    left = right * torch.where(quotients[order] < 0, -1, 1)
    return Solution(right, values[order], errors[order], *reliability, trace, left)
