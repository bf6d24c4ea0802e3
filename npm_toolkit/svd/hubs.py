"""A graph's hubs, from its released degrees, and what their flipped pairs say of their edges.

The noise of a power step follows the iterate's longest row, which is a hub's. So the hubs' pairs are released
once, by randomized response, and only the other pairs take part in the noisy steps.

References
----------
Chung and Lu, "Connected Components in Random Graphs with Given Expected Degree Sequences", Annals of
Combinatorics, 2002.
"""

from dataclasses import dataclass

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from npm_toolkit.linalg.shrinkage import shrink_rows
from npm_toolkit.privacy.edges import ProtectedEdges, released_rows


@dataclass(frozen=True)
class HubSettings:
    # The degrees' part of ε. Hubs stand far above the noise, so they need little.
    degrees_part: float = 0.03
    # Above this chance of a flip, at ε just under 2, few hubs stand out from their flips.
    most_chance: float = 0.13
    # A hub has at least this many edges for each flip in its row.
    edges_per_flip: float = 0.5
    # The power steps serve a node of up to this many median degrees better than its flips would.
    ordinary_degree: float = 1.25
    # With this many edges for each flip, it is split off all the same.
    clear_edges_per_flip: float = 4.0
    # Each product reads every flip of the hubs.
    most_flips: int = 5_000_000
    # Rounds that match each hub's expected number of edges to its degree.
    fitting_rounds: int = 4


SETTINGS = HubSettings()


def released_degrees(edges: ProtectedEdges) -> np.ndarray:
    """Release the degrees, and shrink them toward their mean as far as they are noise. All are positive."""
    counts, scale = edges.degrees(SETTINGS.degrees_part)
    mean = counts.mean().clamp(min=1)
    spread = shrink_rows((counts - mean)[:, None], counts.new_tensor([scale**2])).block[:, 0]
    return (mean + spread).clamp(min=mean / 4).numpy()


def stand_out(degrees: np.ndarray, chance: float) -> np.ndarray:
    """Mark the nodes whose edges would stand out from the flips in their rows."""
    flips = chance * len(degrees)
    ordinary = min(SETTINGS.ordinary_degree * np.median(degrees), SETTINGS.clear_edges_per_flip * flips)
    return degrees > max(SETTINGS.edges_per_flip * flips, ordinary)


def count_hubs(degrees: np.ndarray, chance: float) -> int:
    """Return how many nodes to split off: those that stand out, within limits, and at most half of all."""
    n = len(degrees)
    return int(min(stand_out(degrees, chance).sum(), SETTINGS.most_flips / (chance * n), n / 2))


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
        self.variance = chance * (1 - chance) / (1 - 2 * chance) ** 2
        among = flipped[:n_hubs, :n_hubs]
        outward = flipped[:n_hubs, n_hubs:]
        self._links = released_rows(sparse.hstack([among + among.T, outward], format="csr"), device)
        hub = np.repeat(np.arange(n_hubs), np.diff(outward.indptr))
        flip_odds = chance / (1 - chance)
        weights = degrees[n_hubs:] / degrees[n_hubs:].sum()
        to_hubs = (among.sum(axis=0) + among.sum(axis=1) - chance * (n_hubs - 1)) / (1 - 2 * chance)
        wanted = (degrees[:n_hubs] - to_hubs).clip(1)
        sizes = wanted.copy()
        for _ in range(SETTINGS.fitting_rounds):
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
