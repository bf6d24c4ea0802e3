"""Cluster people: compress the rows, place landmarks, join those into clusters, and release the centres.

Rough landmarks are placed by distance first. A table of people stays with distance. So does a matrix whose
clusters they explain, or that has too few people for more. Otherwise the landmarks go on by direction, which
finds curved sheets and subspaces that cross. Sparse rows such as texts keep their columns instead.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy import sparse

from npm_toolkit.cluster import private_topics as topics
from npm_toolkit.cluster.local_means import DIRECTIONS
from npm_toolkit.cluster.private_centres import private_centres
from npm_toolkit.cluster.private_landmarks import PER_CLUSTER, Landmarks, by_direction, by_distance
from npm_toolkit.cluster.private_lloyd import Cells, affordable, doubling, placed
from npm_toolkit.cluster.private_profiles import FurtherColumns, private_profiles
from npm_toolkit.cluster.private_results import PrivateLandmarks
from npm_toolkit.cluster.private_space import SETTINGS, Space, earlier_space, noise_length, prepared_space
from npm_toolkit.linalg.loop import Tracer
from npm_toolkit.privacy.codes import Classifier
from npm_toolkit.privacy.integers import FINE_STEPS
from npm_toolkit.privacy.rows import ProtectedRows
from npm_toolkit.storage.public_receipt import receipt_of
from npm_toolkit.svd.solution import Request
from npm_toolkit.tables.bounds import Ranges
from npm_toolkit.tables.preparation import SETTINGS as PREPARATION
from npm_toolkit.tables.preparation import sample_of
from npm_toolkit.tensors import like_input
from npm_toolkit.types import Matrix


def cluster_people(
    X: Matrix,
    whole: ProtectedRows,
    n_clusters: int | None,
    request: Request,
    *,
    table: tuple[Ranges, bool] | None,
    earlier: Any,
    compress: bool,
    further: FurtherColumns | None,
) -> PrivateLandmarks[Any]:
    """Release `n_clusters` clusters, or as many as show. `X` only gives the kind of array to return.

    `request.k` is the width of a compression, and `compress` says that the caller asked for it. `table` has
    a table's ranges and whether to standardize it, or is None. `earlier` is a release to compress with.
    """
    rows = whole.sub_budget(1 - SETTINGS.profiles_share) if further else whole
    tracer = Tracer()
    if n_clusters and not (table or compress or earlier is not None) and topics.holds_topics(rows):
        space = prepared_space(rows, centred=False)
        part = rows.sub_budget(rows.remaining * (1 - SETTINGS.centres_share))
        found = topics.by_topic(part, space, n_clusters, tracer, request.progress)
    else:
        if earlier is not None:
            space = earlier_space(rows, earlier, request.k)
        else:
            space = prepared_space(rows, *table or ())
        # A compression is worth its share once it halves the columns.
        if compress or rows.n_columns > 2 * DIRECTIONS:
            space = space.compressed(request, request.k if compress else n_clusters or request.k, tracer)
        found = _landmarks(rows, space, n_clusters, request, tracer, may_turn=not table)

    embedding, classifier = found.embedding, found.classifier
    noise = noise_length(rows, classifier.landmarks.shape[1], rows.remaining)
    centres, centre_noise, sizes, size_noise = private_centres(rows, space, found)
    too_few = np.median(sizes) - SETTINGS.significant * size_noise < SETTINGS.people_per_noise * noise
    profiles = private_profiles(whole, further, embedding, classifier) if further else (None, None)
    ranges = space.ranges
    shifts = np.full(rows.n_columns, np.nan) if ranges.log_shifts is None else ranges.log_shifts
    limits = np.stack([ranges.low, ranges.high, shifts])
    axes = embedding.axes * embedding.scaling.factors[:, None]

    def returned(values: Any) -> Any:
        return values if values is None else like_input(torch.as_tensor(values, device=rows.device), X)

    return PrivateLandmarks(
        landmarks=returned(space.in_own_units(found.cells.centres)),
        landmark_labels=returned(classifier.labels),
        centres=returned(centres),
        centre_noise=returned(centre_noise),
        sizes=returned(sizes),
        size_noise=size_noise,
        mostly_noise=bool(found.mostly_noise or (classifier.by_distance and too_few)),
        affinity=sparse.csr_array(found.graph.cpu().numpy()),
        axes=returned(axes),
        offset=returned(embedding.scaling.centre @ axes),
        by_direction=embedding.by_direction,
        by_distance=classifier.by_distance,
        limits=limits.tolist() if np.isfinite(limits).any() else None,
        compressed_landmarks=returned(classifier.landmarks),
        trace=tracer.trace,
        receipt=receipt_of(rows, "The landmarks may be published. A row's label is for that row alone."),
        schema=rows.schema,
        fill=returned(space.centre) if rows.schema.may_be_missing else None,
        subspace_dims=returned(found.dimensions),
        quadratic_forms=returned(classifier.forms),
        profiles=returned(profiles[0]),
        profile_noise=returned(profiles[1]),
        profile_columns=tuple(further.schema.encoded_names) if further else (),
    )


def _landmarks(
    rows: ProtectedRows,
    space: Space,
    n_clusters: int | None,
    request: Request,
    tracer: Tracer,
    may_turn: bool,
) -> Landmarks:
    """Place and join the landmarks, and leave the centres' share of the budget."""
    axes = space.tensor(np.eye(rows.n_columns)) if space.axes is None else space.axes
    # In units of the longest row, nearly every point lies within the unit ball.
    embedding = space.embedding(axes / space.longest)
    # Each cluster's landmarks need only as many people as a preparation. The centres come from everybody.
    each = max(PREPARATION.least_sample, rows.noise_scale(PREPARATION.sample_signal))
    people, count = sample_of(rows, space.count, each * (n_clusters or 4 * PER_CLUSTER))
    points = people.embedded(embedding)

    def in_space(cells: Cells) -> Cells:
        centres = space.longest * cells.centres @ axes.cpu().numpy().T
        return Cells(centres, cells.sizes * space.count / count, space.longest * cells.spreads)

    most = affordable(rows, count, points.n_columns)
    wanted = max(most // PER_CLUSTER, 4 * PER_CLUSTER)
    if n_clusters:
        wanted = int(np.clip(most, 2 * n_clusters, PER_CLUSTER * n_clusters))
    cells = Cells.at_origin(points.n_columns, count, space.spread / space.longest)
    rough = points.sub_budget(rows.remaining * SETTINGS.rough_share)
    cells = placed(rough, cells, [1, *doubling(2, wanted)], tracer, request.progress)

    if may_turn and n_clusters and _needs_a_graph(rows, space, cells, n_clusters, request.k):
        return _turned(rows, space, in_space(cells), n_clusters, request, tracer)
    part = points.sub_budget(rows.remaining * (1 - SETTINGS.centres_share))
    cells, labels = by_distance(part, cells, wanted, n_clusters, tracer, request.progress)
    classifier = Classifier(
        space.tensor(cells.centres), space.tensor(labels).long(), int(labels.max()) + 1, by_distance=True
    )
    cells = in_space(cells)
    return Landmarks(embedding, classifier, cells, space.tensor(cells.sizes).diag())


def _turned(
    rows: ProtectedRows, space: Space, start: Cells, n_clusters: int, request: Request, tracer: Tracer
) -> Landmarks:
    """Go on by direction from the rough landmarks, along the axes of `space` if it has some."""
    # An earlier PCA may have columns in unlike units, and rows far from the origin differ too little in
    # direction to be told apart once rounded. Both take their directions from the mean alone.
    turned = space
    if space.is_matrix and space.mean_length**2 < FINE_STEPS:
        turned = replace(
            prepared_space(rows.directions()), by_direction=True, axes=space.axes, values=space.values
        )
    turned = turned.compressed(request, n_clusters, tracer)
    part = rows.sub_budget(rows.remaining - SETTINGS.direction_centres_share)
    found = by_direction(part, turned, start, n_clusters, tracer, request.progress)
    if not turned.by_direction:
        return found
    # The landmarks get the rows' root mean square length.
    length = space.spread * math.hypot(space.mean_length, 1)
    centres = length * turned.in_own_units(found.cells.centres) - space.centre / space.scale
    return replace(found, cells=Cells(centres, found.cells.sizes, length * found.cells.spreads))


def _needs_a_graph(rows: ProtectedRows, space: Space, cells: Cells, n_clusters: int, width: int) -> bool:
    """Say if the rough landmarks leave the clusters loose, and the people can bear many more of them."""
    most = affordable(rows, space.count, width if space.axes is None else space.axes.shape[1])
    return most > PER_CLUSTER * n_clusters and cells.unexplained(n_clusters) > SETTINGS.most_unexplained
