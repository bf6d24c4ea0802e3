"""Release each cluster's centre and size under `Row` privacy, in the table's own units."""

import math
from dataclasses import replace
from itertools import pairwise

import numpy as np

from npm_toolkit.cluster.private_landmarks import Landmarks
from npm_toolkit.cluster.private_space import SETTINGS, Space, noise_length
from npm_toolkit.privacy.rows import OFFSET_WEIGHTS, ProtectedRows

# The radius about a centre grows while the centre's noise is under this fraction of its cluster's spread.
_NEGLIGIBLE = 0.005
# It also holds people of another level, while the noise is under this fraction of the table's spread.
_TOLERABLE = 0.05


def private_centres(
    rows: ProtectedRows, space: Space, found: Landmarks
) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
    """Spend the rest on each cluster's mean. Return means and sizes, each with the deviation of its noise.

    Each row is clipped about a rough centre of its own cluster, so the noise follows that cluster's spread.
    """
    d = rows.n_columns
    classifier = found.classifier
    rough = found.cells.joined(classifier.labels.cpu().numpy(), classifier.n_clusters)
    is_compressed = classifier.landmarks.shape[1] < d
    if is_compressed or not classifier.by_distance:
        # The landmarks then leave out part of each distance. That part is at least what they do not explain.
        hidden = max(space.spread**2 - rough.joined(np.zeros(len(rough), int)).spreads[0] ** 2, 0)
        rough = replace(rough, spreads=np.sqrt(rough.spreads**2 + hidden).clip(min=space.spread / 2))
    # The distance between two rows that differ in every category, by its two most distant levels.
    ends = space.ranges.n_numeric + np.cumsum([0, *space.ranges.n_levels])
    level_distance = math.sqrt(sum(np.sort(space.scale[a:b] ** -2.0)[-2:].sum() for a, b in pairwise(ends)))
    # Distances vary less about their mean as the dimensions grow, though real columns are correlated.
    reach = 1 + 2 / min(math.sqrt(d), SETTINGS.room)
    for left in (2, 1) if is_compressed and classifier.by_distance else (1,):
        share = rows.remaining / left**2
        noise = noise_length(rows, d, share) / rough.sizes
        radii = rough.spreads * reach * np.clip(np.sqrt(_NEGLIGIBLE / noise), 1, SETTINGS.room)
        # Clipping the few people who have another level than their cluster would shrink that level's share.
        radii = np.clip(_TOLERABLE * space.spread / noise, radii, np.hypot(radii, level_distance))
        farthest = space.longest + np.linalg.norm(rough.centres, axis=1)
        radii = radii.clip(space.longest * np.finfo(np.float32).eps, farthest)
        about = space.tensor(rough.centres), space.tensor(radii)
        sums, scale = rows.cluster_sums(found.embedding, classifier, space.scaling, *about, share)
        moved, deviations = rough.moved(radii, sums.cpu().numpy(), scale)
        # A missing value counted as the rough centre, so it shortened the step.
        steps = (moved.centres - rough.centres) / space.present
        rough = replace(moved, centres=rough.centres + steps)
    # A step is divided by a noisy size.
    size_noise = float(scale / OFFSET_WEIGHTS[1])
    errors = np.hypot(deviations[:, None] / space.present, steps * (size_noise / rough.sizes)[:, None])
    centres = space.in_own_units(rough.centres)
    if (shifts := space.ranges.log_shifts) is not None:
        errors *= np.where(np.isnan(shifts), 1, centres + shifts)
    return centres, errors * space.scale, rough.sizes, size_noise
