"""Release a basis for each cluster under `Row` privacy, for a caller who knows the subspaces' dimension.

Landmarks start the mixture of `private_mixture`, and its components' leading axes are the bases. The
dimension sets how many axes the compression keeps, and stands in for the tests of whether to search.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from npm_toolkit.cluster import private_landmarks as landmarks
from npm_toolkit.cluster import private_mixture as mixtures
from npm_toolkit.data.devices import require_memory
from npm_toolkit.linalg.loop import Trace, Tracer
from npm_toolkit.privacy.codes import Embedding
from npm_toolkit.privacy.rows import ProtectedRows
from npm_toolkit.svd.solution import Request


@dataclass(frozen=True)
class SubspaceSettings:
    # The landmarks' share of what the compression leaves, if the rows' mean is near 0. EM then decides.
    rough_share: float = 0.1
    # Their share otherwise, as on images, where many rounds of EM would fit better and cluster worse.
    deciding_share: float = 0.6
    # The share of the last round, which sets the noise of the bases.
    last_share: float = 0.15
    # The time of EM grows with the cube of the columns, so only the last round has more than these.
    widest: int = 64


SETTINGS = SubspaceSettings()


def private_subspaces(rows: ProtectedRows, n_clusters: int, request: Request) -> tuple[Tensor, Tensor, Trace]:
    """Return orthonormal bases, shaped (n_clusters, d, k), which of them are mostly noise, and the trace."""
    width = landmarks.default_width(n_clusters * request.k, rows.n_columns)
    what = f"Finding {n_clusters:,} subspaces in {width:,} dimensions"
    require_memory(8 * 12 * n_clusters * width**2, what, "Ask for fewer.", rows.device)
    landmarks.check_memory(rows, n_clusters, width)

    count = float(rows.count(landmarks.SETTINGS.count_share).value)
    subspace, trace = landmarks.private_subspace(rows, replace(request, k=width), max(n_clusters, request.k))
    may_cross = subspace.mean.norm() <= mixtures.SETTINGS.longest_mean
    part = rows.sub_budget(rows.remaining * (SETTINGS.rough_share if may_cross else SETTINGS.deciding_share))
    found = landmarks.private_landmarks(
        part.embedded(subspace.embedding), count, n_clusters, request.progress
    )

    # Subspaces pass through the origin, so the rows are no longer centred and their mean needs an axis.
    axes = torch.linalg.qr(torch.column_stack([subspace.mean, subspace.components])).Q
    leading = axes[:, : SETTINGS.widest]
    starts = subspace.restored(found.points, 1.0) @ leading * found.graph.sum(dim=1, keepdim=True).sqrt()
    components = mixtures.Components.of([starts[found.labels == label] for label in range(n_clusters)])
    tracer = Tracer()
    points = _along(rows, leading).sub_budget(rows.remaining - SETTINGS.last_share)
    if may_cross:
        components = mixtures.fitted(points, components, count, tracer, request.progress)
    else:
        components = mixtures.released_components(points, components.forms(), 1.0, tracer)
    forms = torch.nn.functional.pad(components.forms(), 2 * (0, axes.shape[1] - leading.shape[1]))
    components = mixtures.released_components(_along(rows, axes), forms, rows.remaining, tracer)
    values, vectors = (part.flip(-1)[..., : request.k] for part in torch.linalg.eigh(components.moments))
    mostly_noise = values[:, 0] < mixtures.SETTINGS.least_height * components.noise
    return axes @ vectors, mostly_noise, trace + found.trace + tracer.trace


def _along(rows: ProtectedRows, axes: Tensor) -> ProtectedRows:
    """Return the directions of the rows' projections on these axes."""
    origin = torch.zeros_like(axes[:, 0])
    return rows.embedded(Embedding(axes, origin, torch.ones_like(origin), 1.0, by_direction=True))
