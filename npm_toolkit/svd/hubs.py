"""What the flipped pairs of a graph's hubs say of their edges.

The noise of a power step follows the iterate's longest row, which is a hub's. So the hubs' pairs are released
once, by randomized response, and only the other pairs take part in the noisy steps.

References
----------
Chung and Lu, "Connected Components in Random Graphs with Given Expected Degree Sequences", Annals of
Combinatorics, 2002.
"""

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from npm_toolkit.privacy.edges import released_rows
from npm_toolkit.svd.by_response import pair_variance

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
