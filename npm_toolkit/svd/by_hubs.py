"""The noisy power method for `Edge`, with the hubs split off.

The noise of a power step follows the iterate's longest row, which is a hub's. So the hubs' pairs are released
once, by randomized response, and only the other pairs take part in the noisy steps.

References
----------
Chung and Lu, "Connected Components in Random Graphs with Given Expected Degree Sequences", Annals of
Combinatorics, 2002.
"""

from dataclasses import replace

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from npm_toolkit.data.randomness import gaussian
from npm_toolkit.linalg.pooling import Pool
from npm_toolkit.linalg.shrinkage import Estimate, shrink_rows, signal_lengths
from npm_toolkit.linalg.subspaces import orthonormalize, rayleigh_ritz
from npm_toolkit.privacy.edges import ProtectedEdges, released_rows
from npm_toolkit.privacy.receipt import Noisy
from npm_toolkit.svd import by_entry
from npm_toolkit.svd.bootstrap import Iterated
from npm_toolkit.svd.by_response import pair_variance
from npm_toolkit.svd.schedule import Reading, Schedule
from npm_toolkit.svd.solution import Request, Solution

# Rounds that match each hub's expected number of edges to its degree.
_FITTING_ROUNDS = 4


class HubEdges:
    """An estimate of the edges that touch a hub, from the `flipped` upper triangle. The hubs come first.

    A hub's row of a product adds up many pairs, so their flips average out, and it is the unbiased estimate.
    Another node's row rests on a few pairs. Each counts by its posterior chance of being an edge, where the
    prior odds are the product of a weight for each end, as in the model of Chung and Lu.

    Attributes
    ----------
    variance : float
        That of the unbiased estimate of one pair.
    doubt : tensor of shape (n_hubs, 1)
        The posterior variance of each hub's pairs with the other nodes, summed.
    """

    def __init__(
        self, flipped: sparse.csr_array, degrees: np.ndarray, n_hubs: int, chance: float, device: torch.device
    ) -> None:
        self.n_hubs = n_hubs
        self._chance = chance
        self.variance = pair_variance(chance)
        among = flipped[:n_hubs, :n_hubs]
        outward = flipped[:n_hubs, n_hubs:]
        self._links = released_rows(sparse.hstack([among + among.T, outward], format="csr"), device)
        hub = np.repeat(np.arange(n_hubs), np.diff(outward.indptr))
        flip_odds = chance / (1 - chance)
        weights = degrees[n_hubs:] / degrees[n_hubs:].sum()
        to_hubs = (among.sum(axis=0) + among.sum(axis=1) - chance * (n_hubs - 1)) / (1 - 2 * chance)
        wanted = (degrees[:n_hubs] - to_hubs).clip(1)
        sizes = wanted.copy()
        for _ in range(_FITTING_ROUNDS):
            odds = sizes[hub] * weights[outward.indices]
            sizes *= wanted / (np.bincount(hub, odds / (odds + flip_odds), n_hubs) + flip_odds * sizes)
        odds = sizes[hub] * weights[outward.indices]
        posterior = odds / (odds + flip_odds)
        # A pair that was released as 0 has a chance of about flip_odds × odds, which is of rank one.
        shown = sparse.csr_array(
            (posterior - flip_odds * odds, outward.indices, outward.indptr), outward.shape
        )
        self._shown = released_rows(shown.T.tocsr(), device)
        self._hidden = torch.from_numpy(flip_odds * sizes).to(device)
        self._weights = torch.from_numpy(weights).to(device)
        doubt = np.bincount(hub, posterior * (1 - posterior), n_hubs) + flip_odds * sizes
        self.doubt = torch.from_numpy(doubt).to(device)[:, None]

    def times(self, right: Tensor) -> Tensor:
        """Estimate the product of the hubs' edges, in both directions, with a block."""
        top = right[: self.n_hubs]
        to_hubs = self._unbiased(self._links.times(right), right.sum(dim=0) - top)
        return torch.cat([to_hubs, self._shown.times(top).addr_(self._weights, self._hidden @ top)])

    def unbiased_outward(self, right: Tensor) -> Tensor:
        """Return the other nodes' rows of the product with no prior: noisier, but right on average."""
        top = right[: self.n_hubs]
        return self._unbiased(self._links.transposed_times(top)[self.n_hubs :], top.sum(dim=0))

    def _unbiased(self, links: Tensor, total: Tensor) -> Tensor:
        return (links - self._chance * total) / (1 - 2 * self._chance)


class SplitStep:
    """A product with the whole graph: the `known` edges of the hubs, and a release about the `others`."""

    estimate: Estimate

    def __init__(self, known: HubEdges, others: ProtectedEdges, schedule: Schedule) -> None:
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
        image = image @ rotation
        self.estimate = shrink_rows(image, variances)
        # The hubs' rows carry no noise of the steps, so they are not shrunk.
        self.estimate.block[: self._known.n_hubs] = image[: self._known.n_hubs]
        reading = self._schedule.read(product, self.estimate, share, slack)
        return Noisy(self.estimate.block, product.scale), reading

    def image(self, basis: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Estimate A·basis. The other two values are those of `Pool.times`."""
        pooled, covariance, guessed = self._pool.times(basis[self._known.n_hubs :])
        image = self._known.times(basis)
        image[self._known.n_hubs :] += pooled
        return image, covariance, guessed


def width(k: int, n: int) -> int:
    """Return the number of columns. A hub gives a negative eigenvalue too, so one more spare helps."""
    return by_entry.width(k + 1, n)


def split_power(
    edges: ProtectedEdges, request: Request, degrees: np.ndarray, n_hubs: int, chance: float
) -> Solution:
    """Flip the pairs of the nodes with the largest released `degrees`, and iterate on both parts together."""
    n_hubs = min(n_hubs, edges.n_rows - width(request.k, edges.n_rows))
    order = np.argsort(-degrees, kind="stable")
    flipped, others = edges.split(order, n_hubs)
    edges.note(
        f"The degrees showed {n_hubs:,} hubs. Their pairs and the other pairs do not overlap, so the flips "
        "and the power steps each had all that the degrees left."
    )
    if request.reference is not None:
        request = replace(request, reference=request.reference[order])
    if n_hubs:
        known = HubEdges(flipped, degrees[order], n_hubs, chance, edges.device)
        del flipped
        solution = _iterate(known, others, request)
    else:
        solution = by_entry.power(others, request)
    places = torch.from_numpy(np.argsort(order)).to(edges.device)
    assert solution.left is not None
    return replace(solution, right=solution.right[places], left=solution.left[places])


def _iterate(known: HubEdges, others: ProtectedEdges, request: Request) -> Solution:
    k = request.k
    h = known.n_hubs
    n = h + others.n_rows
    columns = width(k, n)
    schedule = Schedule.of(others, request, by_entry.products(others))
    step = SplitStep(known, others, schedule)
    # The hubs' part costs nothing more, and gives half of the start. The other half reaches what they miss.
    start = orthonormalize(gaussian(others.rng, (n, columns), others.device))
    start += orthonormalize(known.times(known.times(start)))
    basis, trace, _ = schedule.run(step, start)
    del start

    core = others.two_sided_product(basis[h:], basis[h:], others.remaining)
    from_hubs = known.times(basis)
    projected = basis.T @ from_hubs + core.value
    # The first k columns capture the most. Turning only those keeps a spare one from taking their place.
    identity = torch.eye(columns, dtype=basis.dtype, device=basis.device)
    turn = torch.block_diag(rayleigh_ritz(identity[:k, :k], projected[:k, :k])[1], identity[k:, k:])
    basis = basis @ turn
    from_hubs = from_hubs @ turn
    quotients = (turn * (projected @ turn)).sum(dim=0)

    image, covariance, guessed = step.image(basis)
    variances = covariance.diagonal() * others.n_rows / n
    squares = signal_lengths(image, variances)[0].clamp(min=core.scale) ** 2
    doubt = (known.doubt * basis[:h].square()).sum(dim=0)
    squared_cosines = turn.T.square() @ step.estimate.squared_cosines() / (1 + doubt / squares)
    # A vector follows the flips in a hub's row, which then count it back to the hub as if they were edges.
    image[:h] -= known.doubt * basis[:h] * quotients / squares
    image[h:] += known.unbiased_outward(basis) - from_hubs[h:]
    variances += known.variance * (h + others.n_rows * basis[:h].square().sum(dim=0)) / n
    inner = Noisy((projected @ turn).norm(dim=0), core.scale)
    values, errors = by_entry.singular_values(image, variances, guessed, inner, squared_cosines)
    errors = errors.hypot(doubt / squares.sqrt())
    errors = (errors**2 + 2 * known.variance).sqrt()
    left = basis * torch.where(quotients < 0, -1, 1)
    found = Iterated(basis, left, values, errors, squared_cosines, step.estimate, trace)
    # Eigenvectors of opposite signs capture alike, so a vector may be part of one that is not among the k.
    leading = rayleigh_ritz(identity, projected, by_magnitude=True)[1][:, :k]
    return found.judged(k, len(trace), most=(leading.T @ turn).square().sum(dim=0))
