"""Release the clusters' subspaces under `Row` privacy.

In a round of k-subspaces, points join their nearest subspace, and each takes a noisy power step. A point
contributes to one subspace only, so a whole round is one release. The rounds run from two starts: the
landmarks' clusters, which suit real data, and a random one, which untangles subspaces that cross.
"""

import math
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from npm_toolkit.cluster import private_landmarks as landmarks
from npm_toolkit.cluster.private_landmarks import private_subspace
from npm_toolkit.data.devices import require_memory
from npm_toolkit.data.randomness import gaussian
from npm_toolkit.linalg.loop import Iterate, Record, Trace, power_iterations
from npm_toolkit.linalg.shrinkage import shrink_rows
from npm_toolkit.privacy.receipt import Noisy
from npm_toolkit.privacy.rows import ProtectedRows
from npm_toolkit.progress import track
from npm_toolkit.svd.solution import Request


@dataclass(frozen=True)
class SubspaceSettings:
    # The share of the budget for the landmarks' clustering, which gives the first start.
    landmarks_share: float = 0.42
    # That start is near its end already, so it takes few rounds.
    guided_rounds: int = 3
    # The share of those rounds together.
    guided_share: float = 0.12
    # (subspaces per cluster, rounds) from the random start. With one per cluster it often sticks in a local
    # optimum, even without noise, so there are spares at first and the least useful are dropped in stages.
    stages: tuple[tuple[float, int], ...] = ((3.0, 8), (2.0, 3), (1.4, 3), (1.0, 3))
    # The share of those stages together.
    random_share: float = 0.28
    # The share of each start's residual. A last round, which sets the noise of the result, takes the rest.
    residual_share: float = 0.01
    # On real data a random start fits a little better and clusters far worse. It is kept only if its residual
    # is below this fraction of the other's, as it is when the other is stuck.
    clearly_better: float = 0.6


SETTINGS = SubspaceSettings()


def private_subspaces(rows: ProtectedRows, n_clusters: int, request: Request) -> tuple[Tensor, Tensor, Trace]:
    """Return orthonormal bases, shaped (n_clusters, d, k), which of them are mostly noise, and the trace."""
    d = rows.n_columns
    dimension = request.k
    most = math.ceil(SETTINGS.stages[0][0] * n_clusters)
    what = f"Iterating on {most:,} subspaces of {d:,} × {dimension}"
    need = 8 * most * dimension * (12 * d + 2 * most * dimension)
    require_memory(need, what, "Ask for fewer.", rows.device)
    landmarks.check_memory(rows, n_clusters, landmarks.default_width(n_clusters, d))

    start, trace = _landmarks_start(rows.sub_budget(SETTINGS.landmarks_share), n_clusters, request)
    guided = _rounds(rows, start, SETTINGS.guided_rounds, SETTINGS.guided_share, trace).basis
    random = _from_random_start(rows, n_clusters, request, trace)
    residuals = [rows.subspace_residual(bases, SETTINGS.residual_share) for bases in (guided, random)]
    stuck = residuals[1].value + residuals[1].scale < SETTINGS.clearly_better * residuals[0].value
    last = _rounds(rows, random if stuck else guided, 1, rows.remaining, trace)
    return last.basis, last.block.square().mean(dim=(1, 2)) < last.noise_scale**2, tuple(trace)


def _rounds(rows: ProtectedRows, start: Tensor, count: int, share: float, trace: list[Record]) -> Iterate:
    """Spend `share` on `count` rounds for a stack of subspaces, and add them to `trace`."""

    def step(iterate: Iterate) -> Noisy:
        product, scale = rows.subspace_step(iterate.basis, share / count)
        product = shrink_rows(product, product.new_full(product.shape[1:], scale**2)).block
        return Noisy(product.unflatten(1, (len(iterate.basis), -1)).transpose(0, 1), scale)

    for iterate in islice(power_iterations(step, start), count):
        trace.append(iterate.record("subspaces"))
    return iterate


def _landmarks_start(rows: ProtectedRows, n_clusters: int, request: Request) -> tuple[Tensor, list[Record]]:
    """Return the leading directions of each cluster's landmarks."""
    d = rows.n_columns
    count = float(rows.count(landmarks.SETTINGS.count_share).value)
    wanted = Request(landmarks.default_width(n_clusters, d), progress=request.progress)
    subspace, trace = private_subspace(rows, wanted, n_clusters)
    found = landmarks.private_landmarks(
        rows.embedded(subspace.embedding), count, n_clusters, request.progress
    )
    points = subspace.restored(found.points, 1.0) * found.graph.sum(dim=1, keepdim=True).sqrt()
    # Faint random rows fill out a cluster that has fewer landmarks than dimensions.
    filler = 1e-6 * points.norm() * gaussian(rows.rng, (n_clusters, request.k, d), rows.device)
    members = (torch.cat([points[found.labels == label], filler[label]]) for label in range(n_clusters))
    bases = [torch.linalg.svd(each, full_matrices=False).Vh[: request.k].T for each in members]
    return torch.stack(bases), [*trace, *found.trace]


def _from_random_start(rows: ProtectedRows, n_clusters: int, request: Request, trace: list[Record]) -> Tensor:
    stages = [(math.ceil(per_cluster * n_clusters), rounds) for per_cluster, rounds in SETTINGS.stages]
    share = SETTINGS.random_share / sum(rounds for _, rounds in stages)
    blocks = bases = gaussian(rows.rng, (stages[0][0], rows.n_columns, request.k), rows.device)
    for count, rounds in track(stages, len(stages), "Private subspaces", request.progress):
        iterate = _rounds(rows, _most_useful(blocks, bases, count), rounds, rounds * share, trace)
        blocks = iterate.block
        bases = iterate.basis
    return bases


def _most_useful(blocks: Tensor, bases: Tensor, count: int) -> Tensor:
    """Drop, one at a time, the subspace whose points another one would serve best."""
    masses = blocks.norm(dim=(1, 2))
    # missed[i, j] is the part of block i that lies outside subspace j.
    inside = torch.einsum("idr,jds->ijrs", blocks, bases).square().sum(dim=(2, 3))
    missed = (1 - inside / masses[:, None] ** 2).fill_diagonal_(math.inf)
    kept = list(range(len(blocks)))
    while len(kept) > count:
        loss, successor = missed[kept][:, kept].min(dim=1)
        dropped = int((loss * masses[kept]).argmin())
        masses[kept[int(successor[dropped])]] += masses[kept[dropped]] * (1 - loss[dropped])
        del kept[dropped]
    return blocks[kept]
