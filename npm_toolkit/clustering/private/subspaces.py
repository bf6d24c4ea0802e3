"""Release the clusters' subspaces under `Row` privacy.

In each round a point joins its nearest subspace, and every subspace takes one noisy power step. A point
pulls on one subspace only, so a whole round is one release.
"""

import math
from itertools import islice

import torch
from torch import Tensor

from npm_toolkit.engine.loop import Iterate, Noisy, Record, Trace, power_iterations
from npm_toolkit.mechanisms.denoising import shrink_rows
from npm_toolkit.mechanisms.plan import Request
from npm_toolkit.privacy.rows import ProtectedRows
from npm_toolkit.runtime.devices import require_memory
from npm_toolkit.runtime.progress import track
from npm_toolkit.runtime.randomness import gaussian

# (subspaces per cluster, rounds). With only one per cluster a random start often sticks, even without noise,
# so there are spares at first and the least useful are dropped in stages.
_STAGES = ((3.0, 8), (2.0, 3), (1.4, 3), (1.0, 4))
# The last round sets the noise of the result, so it gets the budget of this many.
_LAST_ROUND_WEIGHT = 3


class SubspaceStep:
    """One round for a stack of subspaces. `weights` holds the part of the budget of each round to come."""

    def __init__(self, rows: ProtectedRows, n_rounds: int) -> None:
        self._rows = rows
        self.weights = [1] * (n_rounds - 1) + [_LAST_ROUND_WEIGHT]

    def __call__(self, iterate: Iterate) -> Noisy:
        share = self._rows.remaining * self.weights[0] / sum(self.weights)
        del self.weights[0]
        product, scale = self._rows.subspace_step(iterate.basis, share)
        product = shrink_rows(product, product.new_full(product.shape[1:], scale**2)).block
        return Noisy(product.unflatten(1, (len(iterate.basis), -1)).transpose(0, 1), scale)


def private_subspaces(rows: ProtectedRows, n_clusters: int, request: Request) -> tuple[Tensor, Tensor, Trace]:
    """Return orthonormal bases, shaped (n_clusters, d, k), which of them are mostly noise, and the trace."""
    d, dimension, most = rows.n_columns, request.k, math.ceil(_STAGES[0][0] * n_clusters)
    what = f"Iterating on {most:,} subspaces of {d:,} × {dimension}"
    require_memory(
        8 * most * dimension * (12 * d + 2 * most * dimension), what, "Ask for fewer.", rows.device
    )
    step = SubspaceStep(rows, sum(rounds for _, rounds in _STAGES))
    trace: list[Record] = []
    iterate = None
    for per_cluster, rounds in track(_STAGES, len(_STAGES), "Private subspaces", request.progress):
        count = math.ceil(per_cluster * n_clusters)
        start = (
            gaussian(rows.rng, (count, d, dimension), rows.device)
            if iterate is None
            else _most_useful(iterate, count)
        )
        for iterate in islice(power_iterations(step, start), rounds):
            trace.append(iterate.record("subspaces"))
    assert iterate is not None
    mostly_noise = iterate.block.square().mean(dim=(1, 2)) < iterate.noise_scale**2
    return iterate.basis, mostly_noise, tuple(trace)


def _most_useful(iterate: Iterate, count: int) -> Tensor:
    """Drop, one at a time, the subspace whose points another one would serve best."""
    blocks = iterate.block
    masses = blocks.norm(dim=(1, 2))
    # missed[i, j] is the part of block i that lies outside subspace j.
    inside = torch.einsum("idr,jds->ijrs", blocks, iterate.basis).square().sum(dim=(2, 3))
    missed = (1 - inside / masses[:, None] ** 2).fill_diagonal_(math.inf)
    kept = list(range(len(blocks)))
    while len(kept) > count:
        loss, heir = missed[kept][:, kept].min(dim=1)
        dropped = int((loss * masses[kept]).argmin())
        masses[kept[int(heir[dropped])]] += masses[kept[dropped]] * (1 - loss[dropped])
        del kept[dropped]
    return blocks[kept]
