"""Release a basis for each cluster under `Row` privacy, for a caller who knows the subspaces' dimension.

Landmarks start the mixture of `private_mixture`, and its components' leading axes are the bases. The
dimension sets how many axes the compression keeps, and stands in for the tests of whether to search.
"""

from dataclasses import replace

import torch
from torch import Tensor

from npm_toolkit.cluster import private_mixture as mixtures
from npm_toolkit.cluster.local_means import DIRECTIONS
from npm_toolkit.cluster.private_landmarks import by_direction
from npm_toolkit.cluster.private_space import SETTINGS, prepared_space
from npm_toolkit.data.scaling import Scaling
from npm_toolkit.linalg.loop import Trace, Tracer
from npm_toolkit.privacy.codes import Embedding
from npm_toolkit.privacy.rows import ProtectedRows
from npm_toolkit.svd.solution import Request


def private_subspaces(
    rows: ProtectedRows, n_clusters: int, dimension: int, request: Request
) -> tuple[Tensor, Tensor, Trace]:
    """Return orthonormal bases as columns, which of them stand out of the noise, and the trace."""
    tracer = Tracer()
    space = replace(prepared_space(rows.directions()), by_direction=True)
    space = space.compressed(request, max(n_clusters, dimension), tracer)
    # On rows with a long mean, such as images, many rounds of EM would fit better and cluster worse.
    may_cross = space.mean_length < mixtures.MOST_ASYMMETRY
    part = rows.sub_budget(rows.remaining * (SETTINGS.rough_share if may_cross else mixtures.SEARCH_SHARE))
    found = by_direction(part, space, None, n_clusters, tracer, request.progress)

    # Subspaces pass through the origin, so the rows are no longer centred and their mean needs an axis.
    assert space.axes is not None
    axes = torch.linalg.qr(torch.column_stack([space.tensor(space.centre), space.axes])).Q
    # The time of EM grows with the cube of the columns, so only the last round has all of them.
    leading = axes[:, : 2 * DIRECTIONS]
    starts = space.tensor(space.in_own_units(found.cells.centres)) @ leading
    starts *= space.tensor(found.cells.sizes).sqrt()[:, None]
    components = mixtures.Components.of(replace(found.classifier, landmarks=starts))
    points = _along(rows, leading).sub_budget(rows.remaining * (1 - SETTINGS.centres_share))
    if may_cross:
        components = mixtures.fitted(points, components, space.count, tracer, request.progress)
    else:
        components = mixtures.released_components(points, components.forms(), 1.0, tracer)
    forms = torch.nn.functional.pad(components.forms(), 2 * (0, axes.shape[1] - leading.shape[1]))
    components = mixtures.released_components(_along(rows, axes), forms, rows.remaining, tracer)
    bases = torch.linalg.eigh(components.moments).eigenvectors.flip(-1)[..., :dimension]
    return axes @ bases, components.above_noise(), tracer.trace


def _along(rows: ProtectedRows, axes: Tensor) -> ProtectedRows:
    """Return the directions of the rows' projections on these axes."""
    return rows.embedded(Embedding(axes, Scaling.about(0 * axes[:, 0]), 1.0, by_direction=True)).directions()
