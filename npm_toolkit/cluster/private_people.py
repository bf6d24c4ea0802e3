"""Cluster people: compress the rows, place landmarks, join those into clusters, and release the centres.

Landmarks are placed by distance first. A table of people keeps them. So does a matrix whose clusters they
explain, or that has too few people for more. Otherwise the rows are clustered by direction, which finds
curved sheets and subspaces that cross. Sparse rows such as texts skip all that, and keep their columns.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from npm_toolkit.cluster import private_landmarks as by_direction
from npm_toolkit.cluster import private_lloyd as by_distance
from npm_toolkit.cluster import private_topics as topics
from npm_toolkit.cluster.private_centres import Space, private_centres
from npm_toolkit.cluster.private_landmarks import Landmarks, Subspace
from npm_toolkit.cluster.private_lloyd import Cells
from npm_toolkit.linalg.loop import Trace, Tracer
from npm_toolkit.linalg.subspaces import orthonormalize
from npm_toolkit.privacy.codes import Classifier, Embedding
from npm_toolkit.privacy.rows import ProtectedRows
from npm_toolkit.svd.lengths import lengths_at_bound
from npm_toolkit.svd.solution import Request
from npm_toolkit.svd.solver import solve
from npm_toolkit.tables.bounds import Ranges
from npm_toolkit.tables.preparation import prepare
from npm_toolkit.tensors import to_numpy


@dataclass(frozen=True)
class PeopleSettings:
    # The sub-budget within which a table is prepared. About half of it is spent.
    preparation_share: float = 0.55
    # Up to this many columns, landmarks are placed by distance without a compression.
    most_plain_columns: int = 64
    # The share of what remains for growing the landmarks, which is lost if they do not suit.
    growing_share: float = 0.2
    # They suit if less than this fraction of the variance lies within their clusters.
    most_unexplained: float = 0.22
    # A graph of directions needs at least this many landmarks for each cluster.
    least_for_graph: float = 4.0
    # The share of what remains for the centres of clusters that were found by distance, or as topics.
    centres_share: float = 0.22
    # The grid of the rows reaches this many times as far as the longest that were seen.
    room: float = 4.0


SETTINGS = PeopleSettings()


class Clusters(NamedTuple):
    """All that is released. `landmarks` and the fields after it are in the table's own units."""

    embedding: Embedding
    classifier: Classifier
    found: Landmarks
    landmarks: np.ndarray
    centres: np.ndarray
    centre_noise: np.ndarray
    sizes: np.ndarray
    size_noise: float
    mostly_noise: bool


def table_space(rows: ProtectedRows, ranges: Ranges, standardize: bool) -> Space:
    """Prepare a table as a PCA would."""
    part = rows.sub_budget(SETTINGS.preparation_share)
    prepared = prepare(part, ranges, standardize=standardize, method="power")
    lengths = prepared.lengths
    spread, longest = math.sqrt(lengths.mean_square()), SETTINGS.room * lengths.quantile(1 - 1e-9)
    return Space(ranges, prepared.centre, prepared.scale, prepared.present, prepared.count, spread, longest)


def matrix_space(rows: ProtectedRows) -> Space:
    """Take a matrix as it is. `max_norm` only says where to look for the rows' lengths."""
    d = rows.n_columns
    count = float(rows.count(by_direction.SETTINGS.count_share).value)
    lengths = lengths_at_bound(rows)
    spread = longest = rows.unit.max_norm
    if lengths.weights[1:].any():
        spread, longest = math.sqrt(lengths.mean_square()), lengths.quantile(1 - 1e-9)
    ones = np.ones(d)
    return Space(Ranges.of_ball(d, np.inf), 0 * ones, ones, ones, count, spread, SETTINGS.room * longest)


def pca_space(rows: ProtectedRows, pca: Any, ranges: Ranges) -> Space:
    """Take the centre and the scales of an earlier PCA."""
    count = float(rows.count(by_direction.SETTINGS.count_share).value)
    centre, scale, variances, parts = (
        to_numpy(each).astype(float)
        for each in (pca.mean_, pca.scale_, pca.explained_variance_, pca.explained_variance_ratio_)
    )
    spread = math.sqrt(variances.sum() / parts.sum()) if parts.any() else pca.radius_
    return Space(
        ranges, centre, scale, np.ones(len(centre)), count, spread, SETTINGS.room * max(pca.radius_, spread)
    )


def cluster_people(
    rows: ProtectedRows,
    space: Space,
    n_clusters: int | None,
    request: Request,
    *,
    compress: bool,
    earlier: Subspace | None,
    is_table: bool,
) -> Clusters:
    """Spend the rest on `n_clusters` clusters, or as many as show. `request.k` is a compression's width."""
    d = rows.n_columns
    may_keep_columns = not (is_table or compress or earlier)
    if may_keep_columns and n_clusters is not None and topics.holds_topics(rows, space.count):
        return _by_topic(rows, space, n_clusters, request.progress)
    subspace, trace = earlier, Trace(())
    may_turn = (
        not is_table
        and n_clusters is not None
        and _has_people_for_a_graph(rows, space, request.k, n_clusters)
    )
    if subspace is None and (compress or d > SETTINGS.most_plain_columns):
        if may_turn:
            subspace, trace = by_direction.private_subspace(
                rows, request, request.k if compress else n_clusters or 1
            )
        else:
            view = rows.scaled(space.scaling(rows.device), space.spread).sub_budget(
                by_direction.SETTINGS.subspace_share
            )
            solution = solve(view, request)
            subspace, trace = (
                Subspace(solution.right, solution.values, 0 * solution.right[:, 0], spread=space.spread),
                solution.trace,
            )
    axes = torch.eye(d, dtype=torch.float64, device=rows.device) if subspace is None else _axes(subspace)
    embedding = space.embedding(axes)
    points = rows.embedded(embedding)
    tracer = Tracer()
    wanted = by_distance.affordable(points, space.count, n_clusters)
    growing = points.sub_budget(points.remaining * SETTINGS.growing_share)
    cells = by_distance.grown(growing, space.count, space.spread / space.longest, wanted, tracer)
    if may_turn and n_clusters is not None and cells.unexplained(n_clusters) > SETTINGS.most_unexplained:
        if subspace is None:
            subspace, trace = by_direction.private_subspace(rows, request, n_clusters)
        return _by_direction(rows, space, subspace, n_clusters, trace, request.progress)

    settling = points.sub_budget(points.remaining * (1 - SETTINGS.centres_share))
    cells, labels = by_distance.clustered(settling, cells, wanted, n_clusters, tracer)
    centres, marks, sizes = (
        torch.from_numpy(each).to(rows.device) for each in (cells.centres, labels, cells.sizes)
    )
    found = Landmarks(centres, marks.long(), sizes.diag(), False, trace + tracer.trace)
    classifier = Classifier(centres, found.labels, int(labels.max()) + 1, by_distance=True)
    cells = replace(
        cells,
        centres=space.longest * cells.centres @ axes.cpu().numpy().T,
        spreads=space.longest * cells.spreads,
    )
    rough = cells.joined(labels)
    # What a compression hid adds to the distances, so a first round measures them.
    is_whole = axes.shape[1] == d
    rough = rough if is_whole else replace(rough, spreads=np.maximum(rough.spreads, space.spread / 2))
    return _finished(rows, space, embedding, classifier, found, cells.centres, rough, 1 if is_whole else 2)


def _has_people_for_a_graph(rows: ProtectedRows, space: Space, width: int, n_clusters: int) -> bool:
    noise = math.sqrt(width) * rows.noise_scale(math.sqrt(width) if rows.pure else 1, SETTINGS.growing_share)
    return (
        space.count / (by_direction.SETTINGS.people_per_noise * noise)
        >= SETTINGS.least_for_graph * n_clusters
    )


def _axes(subspace: Subspace) -> Tensor:
    """The axes of directions lack the one along which rows differ in length, which is their mean's."""
    components = subspace.components
    if subspace.spread is not None or not subspace.mean.any() or components.shape[1] == len(components):
        return components
    return orthonormalize(torch.cat([components, subspace.mean[:, None]], dim=1))


def _by_direction(
    rows: ProtectedRows, space: Space, subspace: Subspace, n_clusters: int, trace: Trace, progress: bool
) -> Clusters:
    coded = rows.sub_budget(rows.remaining - by_direction.SETTINGS.centres_share)
    found = by_direction.private_clusters(coded, subspace, space.count, n_clusters, progress)
    found = replace(found, trace=trace + found.trace)
    restored = subspace.restored(found.points, space.spread)
    return _directions_finished(rows, space, subspace, found, restored, n_clusters)


def _by_topic(rows: ProtectedRows, space: Space, n_clusters: int, progress: bool) -> Clusters:
    part = rows.sub_budget(rows.remaining * (1 - SETTINGS.centres_share))
    subspace, found, means = topics.private_topics(part, space.count, n_clusters, progress)
    return _directions_finished(rows, space, subspace, found, space.spread * means, n_clusters)


def _directions_finished(
    rows: ProtectedRows, space: Space, subspace: Subspace, found: Landmarks, restored: Tensor, n_clusters: int
) -> Clusters:
    """Spend the rest on the centres. `restored` has the landmarks in the input's columns."""
    landmarks = (restored.cpu().numpy() - space.centre) / space.scale
    members = np.eye(n_clusters)[found.labels.cpu().numpy()].T
    centres = members @ landmarks / members.sum(axis=1, keepdims=True).clip(min=1)
    spreads = np.sqrt((space.spread**2 - np.square(centres).sum(axis=1)).clip(min=space.spread**2 / 4))
    rough = Cells(centres, np.full(n_clusters, max(space.count / n_clusters, 1)), spreads)
    return _finished(
        rows, space, subspace.embedding, found.classifier(n_clusters), found, landmarks, rough, 1
    )


def _finished(
    rows: ProtectedRows,
    space: Space,
    embedding: Embedding,
    classifier: Classifier,
    found: Landmarks,
    landmarks: np.ndarray,
    rough: Cells,
    rounds: int,
) -> Clusters:
    noise = math.sqrt(found.points.shape[1]) * rows.noise_scale(
        math.sqrt(found.points.shape[1]) if rows.pure else 1, rows.remaining
    )
    centres, errors, sizes, size_noise = private_centres(rows, space, embedding, classifier, rough, rounds)
    # A landmark that is placed by distance is mostly noise if its people's sum is no longer than its noise.
    surely_there = np.median(sizes) - by_distance.SETTINGS.least_count * size_noise
    mostly_noise = found.too_few_people or (
        classifier.by_distance and surely_there < by_distance.SETTINGS.people_per_noise * noise
    )
    return Clusters(
        embedding,
        classifier,
        found,
        space.in_own_units(landmarks),
        centres,
        errors,
        sizes,
        size_noise,
        bool(mostly_noise),
    )
