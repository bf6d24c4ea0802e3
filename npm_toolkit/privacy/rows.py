"""The handle for `Row`: sums over rows, for neighbours that differ by one row, or by one person's rows.

Each row is clipped to length B = `max_norm` and adds a term that depends on that row and on public values
alone. So a query's sensitivity is the largest norm that one term can have. A term runs on any worker, so it
refers to public values only, and not to the handle. Where it chooses or rescales, it follows
`privacy/clipping.py`.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from npm_toolkit.data.checks import check_positive
from npm_toolkit.data.devices import Device
from npm_toolkit.data.frames import opened
from npm_toolkit.data.groups import declared_groups, read_groups
from npm_toolkit.data.matrix.blocks import Block, DenseBlock
from npm_toolkit.data.matrix.inputs import open_rows, refuse_unusable
from npm_toolkit.data.scaling import Scaling
from npm_toolkit.data.schema import Schema
from npm_toolkit.privacy import rounding, row_sums
from npm_toolkit.privacy.budget import Score, Sensitive
from npm_toolkit.privacy.clipping import LEAST_ANGLE, normalized, tie_breaks, unit_factors
from npm_toolkit.privacy.codes import (
    CODED_AT_ONCE,
    NEAREST,
    Classifier,
    Embedding,
    best_form,
    directions,
    landmark_codes,
)
from npm_toolkit.privacy.handle import Handle, PrivacyParameters
from npm_toolkit.privacy.receipt import Noisy
from npm_toolkit.privacy.row_sums import Clipped
from npm_toolkit.privacy.units import Row

# A cluster's size is released with its sum, as one more entry of this many times B.
_SIZE_WEIGHT = 0.5
# The size of a block that is made dense.
_DENSE_CELLS = 2**20


class ProtectedRows(Handle[Row]):
    """A matrix whose columns are public, and whose rows, their number included, are not.

    The `further` columns of the table are read by `cluster_totals` alone.
    """

    def __init__(
        self,
        X: Any,
        unit: Row,
        parameters: PrivacyParameters,
        device: Device = None,
        groups: Any = None,
        schema: Schema | None = None,
        allow_unusable: bool = False,
        further: Schema | None = None,
    ) -> None:
        super().__init__(unit, parameters)
        X = opened(X)
        groups, self.schema = declared_groups(X, groups, schema or Schema())
        people = None if groups is None else read_groups(X, groups)
        rows = open_rows(X, device, self.schema, groups=people)
        self._rows = rows.at_most(rounding.block_height(rows.n_rows, "rows"))
        extent = self._rows.survey()
        rounding.check_cells(extent)
        # Centring sparse rows adds larger terms. Too many are refused here, before the budget is charged.
        growth = rounding.IMPLICIT_GROWTH if extent.sparse else 1
        self._centred_height = rounding.block_height(rows.n_rows, "sparse rows", growth)
        self._n_people = round(float(extent.people))
        if not allow_unusable:
            refuse_unusable(rows, self.schema, self._n_people)
        self._further = further or Schema(())
        if further:
            # One pass reads both kinds of column, since a Dask frame may order its rows anew on every pass.
            self._all_columns = open_rows(X, device, self.schema.joined(further), groups=people)
            self._all_columns.survey()
            if not allow_unusable:
                refuse_unusable(self._all_columns, self.schema.joined(further), self._n_people)
        self.device = rows.device
        self._least_radius = 0.0
        self._people = None if people is None else people.people
        if people is not None:
            self._whole.declare(grouped=True, column=people.column)

    @property
    def n_columns(self) -> int:
        return self._rows.n_columns

    @property
    def can_sample(self) -> bool:
        """Whether the rows keep their places between passes. Dask's do not."""
        return not self._rows.executor.distributed

    def sample(self, chance: float) -> Self:
        """Return a view of a random sample of the people, each chosen by a secret coin of their own.

        A person adds their usual term or none, so every sensitivity stands. No amplification is claimed.
        """
        heads = self._coins(self._n_people, chance)
        places = np.flatnonzero(heads if self._people is None else heads[self._people])
        people = None if self._people is None else np.cumsum(heads)[self._people[places]] - 1
        rows = self._rows.taken(places)
        # The further columns are not sampled, so this view must not read them.
        return self._view(_rows=rows, _people=people, _n_people=int(heads.sum()), _all_columns=None)

    def scaled(self, scaling: Scaling, radius: float) -> Self:
        """Return a view with each cell mapped by a public `scaling`, and each row clipped to `radius`."""
        rows = self._rows.scaled(self._scaling(scaling)).at_most(self._centred_height)
        least = self._least_radius * float(scaling.factors.abs().max())
        return self._view(_rows=rows, _least_radius=least).clipped(radius)

    def filled(self, values: Tensor) -> Self:
        """Return a view in which each missing value is its column's entry of `values`."""
        return self._view(_rows=self._rows.filled(self._public(values, self.n_columns)))

    def clipped(self, radius: float) -> Self:
        """Return a view of the same rows, clipped to `radius` instead."""
        return self._view(_unit=Row(max(radius, self._least_radius)))

    def directions(self) -> Self:
        """Return a view of the rows scaled to length 1. Its views keep a radius of at least `LEAST_ANGLE`."""
        return self._view(_rows=self._rows.mapped(directions), _unit=Row(1), _least_radius=LEAST_ANGLE)

    def embedded(self, embedding: Embedding) -> Self:
        """Return a view of the rows as a public `embedding` compresses them."""
        embedding = self._embedding(embedding)
        rows = self._rows.compressed(embedding, embedding.axes.shape[1])
        return self._view(_rows=rows, _unit=Row(1))._in_short_blocks()

    def count(self, share: float) -> Noisy:
        """The number of people."""
        count = torch.tensor(self._n_people, dtype=torch.float64, device=self.device)
        return self._budget.release(Sensitive(count, l2=1, l1=1), share, "row count")

    def length_histogram(self, edges: Tensor, share: float) -> Noisy:
        """How many rows have a length up to each edge and above the one before; the last takes the rest.

        The edges must be random: the last bits of a length can depend on the block that its row is in.
        """
        self._public(edges, None)
        # No row falls into a bin under the least radius, where rounding could choose between bins.
        inner = torch.where(edges < self._least_radius, -1, edges)[:-1]
        value = self._sum(lambda rows: rows.counted(torch.bucketize(rows.block.norms, inner), len(edges)))
        return self._budget.release(Sensitive(value, l2=1, l1=1), share, "radius")

    def cell_histogram(
        self, scaling: Scaling, n_columns: int, n_bins: int, step: float, share: float
    ) -> Noisy:
        """For each of the first columns, a histogram of its scaled cells: see `row_sums.histogram`."""
        term = partial(row_sums.histogram, self._scaling(scaling), n_bins, check_positive("step", step))
        value = self._rows.cell_sum(term)[:n_columns]
        query = Sensitive(value, l2=math.sqrt(len(value)), l1=len(value))
        return self._budget.release(query, share, "columns' histograms")

    def circle_sums(self, scaling: Scaling, n_columns: int, share: float) -> Noisy:
        """For each of the first columns, the sum of a point of the unit disc: see `row_sums.circle`."""
        term = partial(row_sums.circle, self._scaling(scaling))
        value = self._rows.cell_sum(term)[:n_columns]
        query = Sensitive(value, l2=math.sqrt(len(value)), l1=math.sqrt(2) * len(value))
        return self._budget.release(query, share, "locations and scales")

    def total(self, share: float, name: str = "mean") -> Noisy:
        """Σ x. A term has length at most B, and so summed magnitude at most B√d."""
        return self._release_total(self._sum(Clipped.sum), share, name)

    def gram(self, share: float) -> Noisy:
        """Σ xxᵀ. A term has Frobenius norm ‖x‖² ≤ B²."""
        return self._release_gram(self._gram(), share)

    def moments(self, mean_share: float, share: float, diagonal: bool = False) -> tuple[Noisy, Noisy]:
        """Σ fx and `gram` from one pass, where f ≤ 1 is the factor by which the row was clipped.

        Both weigh the unclipped row by f², so that the first can centre the second. With `diagonal`, only the
        diagonal of `gram` is released. Its term has no negative entry, and adds up to at most B².
        """

        def term(rows: Clipped) -> Tensor:
            squares = rows.column_squares()[:, None] if diagonal else rows.gram()
            return torch.cat([rows.products(rows.shrink), squares], dim=1)

        value = self._sum(term, min_rows=1 if diagonal else 3 * self.n_columns)
        total = self._release_total(value[:, :1], mean_share, "mean")
        if not diagonal:
            return total, self._release_gram(value[:, 1:], share)
        query = Sensitive(value[:, 1], l2=self._square, l1=self._square)
        return total, self._budget.release(query, share, "variances")

    def direction_sampler(self) -> Callable[[Tensor, float], Tensor]:
        """Return a function from a public orthonormal basis W and a share to a unit vector u, for Wu.

        It is the exponential mechanism, after one pass. A row raises the score by (xᵀWu)², from 0 to B².
        """
        gram = self._gram()

        def draw(basis: Tensor, share: float) -> Tensor:
            self._public(basis, len(gram), None)
            stretch = max(float(torch.linalg.eigvalsh(basis.T @ basis)[-1]), 1)
            return self._budget.direction(
                Score(basis.T @ gram @ basis / stretch, self._square), share, "direction"
            )

        return draw

    def projected_gram(self, basis: Tensor, share: float) -> Noisy:
        """Σ zzᵀ for z = Qᵀx and a public orthonormal Q, so that ‖z‖ ≤ B."""
        basis = self._operand(basis)
        value = self._sum(lambda rows: rows.outer(rows.coordinates(basis)))
        query = Sensitive(value, l2=self._square, l1=self._square * basis.shape[1], symmetric=True)
        return self._budget.release(query, share, "singular values")

    def projected_squares(self, basis: Tensor, share: float) -> Noisy:
        """The diagonal of `projected_gram`. A term's entries are positive and add up to ‖z‖² ≤ B²."""
        basis = self._operand(basis)
        value = self._sum(lambda rows: rows.total(rows.coordinates(basis).square()))
        return self._budget.release(
            Sensitive(value, l2=self._square, l1=self._square), share, "singular values"
        )

    def power_step(self, multiplier: Tensor, threshold: float, share: float) -> Noisy:
        """Σ x zᵀ / max(‖z‖, τ) for z = Qᵀx: the power step XᵀXQ / τ, with each contribution clipped."""
        check_positive("threshold", threshold)

        def over_threshold(coordinates: Tensor, lengths: Tensor) -> Tensor:
            return coordinates * unit_factors(torch.full_like(lengths, threshold), lengths)[:, None]

        return self._products(multiplier, over_threshold, share, "power step")

    def subspace_step(self, bases: Tensor, share: float) -> Noisy:
        """A power step for each of a stack of subspaces, side by side. A row adds to its nearest only."""
        dimension = bases.shape[2]
        offsets = tie_breaks(self.rng, len(bases), self.device)

        def in_nearest(coordinates: Tensor, lengths: Tensor) -> Tensor:
            grouped = coordinates.unflatten(1, (-1, dimension))
            nearest = (grouped.norm(dim=2) + lengths.outer(offsets)).argmax(dim=1, keepdim=True)
            kept = torch.arange(grouped.shape[1], device=grouped.device) == nearest
            return normalized((grouped * kept[:, :, None]).flatten(1), lengths)

        return self._products(bases.transpose(0, 1).flatten(1), in_nearest, share, "subspace step")

    def subspace_residual(self, bases: Tensor, share: float) -> Noisy:
        """Σ of each row's squared distance from the nearest subspace. A term is kept from 0 to B²."""
        multiplier = self._operand(bases.transpose(0, 1).flatten(1))
        shape = (len(bases), bases.shape[2])

        def term(rows: Clipped) -> Tensor:
            inside = rows.times(multiplier).unflatten(1, shape).square().sum(dim=2).amax(dim=1)
            return rows.total((rows.clipped_lengths.square() - inside).clamp(min=0))

        return self._budget.release(Sensitive(self._sum(term), self._square, self._square), share, "residual")

    def landmark_sums(self, landmarks: Tensor, share: float) -> Noisy:
        """For each landmark, Σ x over the rows that are nearest to it. A row is in one sum only."""
        bound = self.unit.max_norm
        self._public(landmarks, None, self.n_columns)
        offsets = tie_breaks(self.rng, len(landmarks), self.device)

        def term(rows: Clipped) -> Tensor:
            points = rows.points()
            nearest = (points @ landmarks.T).add_(offsets).max(dim=1).indices
            return rows.binned(nearest, len(landmarks), points)

        query = Sensitive(self._sum(term), l2=bound, l1=bound * math.sqrt(self.n_columns))
        return self._budget.release(query, share, "landmarks")

    def code_gram(self, landmarks: Tensor, share: float) -> Noisy:
        """Σ ccᵀ for each row's code c. A term has norm ‖c‖² ≤ 1, and summed magnitude ‖c‖₁² ≤ `NEAREST`."""
        self._public(landmarks, None, self.n_columns)
        offsets = tie_breaks(self.rng, len(landmarks), self.device)
        value = self._sum(
            lambda rows: rows.code_outer(landmark_codes(rows.points(), landmarks, offsets), len(landmarks))
        )
        query = Sensitive(value, l2=1, l1=min(NEAREST, len(landmarks)), symmetric=True)
        return self._budget.release(query, share, "landmarks' graph")

    def cluster_moments(self, forms: Tensor, share: float) -> Noisy:
        """For each quadratic form, Σ xxᵀ over the rows that it scores highest. A row is in one sum only."""
        self._public(forms, None, self.n_columns, self.n_columns)
        offsets = tie_breaks(self.rng, len(forms), self.device)
        bound = self.unit.max_norm

        def term(rows: Clipped) -> Tensor:
            points = rows.points()
            best = best_form(points / bound, forms, offsets)[:, None]
            return torch.stack([rows.outer(points * (best == label)) for label in range(len(forms))])

        query = Sensitive(self._sum(term), l2=self._square, l1=self._square * self.n_columns)
        return self._budget.release(query, share, "clusters' moments")

    def cluster_totals(
        self, embedding: Embedding, classifier: Classifier, low: Tensor, high: Tensor, share: float
    ) -> Noisy:
        """For each cluster: Σ u and Σ (1 − u) for the further numbers, the further levels' counts, and Σ 1.

        u is the place of a number between its bounds, from 0 to 1. A missing number adds to neither sum.
        So each of m columns, and the count, adds a vector of summed magnitude at most 1, in one cluster.
        """
        membership = self._membership(embedding, classifier)
        first = len(self.schema.numeric or ())
        n_numbers = len(self._further.numeric or ())
        n_levels = len(self._further.encoded_names) - n_numbers
        widths = [first, n_numbers, self.n_columns - first, n_levels]
        spans = self._public(high, n_numbers) - self._public(low, n_numbers)
        # A missing value counts as the centre where it is clustered, and stays NaN where it is not.
        centre = (embedding.centre * embedding.scale)[:first]
        fill = torch.cat([centre, centre.new_full((sum(widths) - first,), math.nan)])

        def term(block: Block) -> Tensor:
            own_numbers, numbers, own_levels, levels = block.dense().split(widths, dim=1)
            own = torch.cat([own_numbers, own_levels], dim=1)
            member = membership(DenseBlock(block.rows, own))
            places = ((numbers - low) / spans).clamp(0, 1)
            cells = torch.cat([places, 1 - places, levels, own.new_ones(len(own), 1)], dim=1).nan_to_num_(0.0)
            return member.T @ (cells / block.row_counts[:, None])

        height = min(CODED_AT_ONCE, self._centred_height, max(_DENSE_CELLS // sum(widths), 1))
        l1 = len(self._further.columns) + 1
        query = Sensitive(self._all_columns.filled(fill).at_most(height).sum(term), l2=math.sqrt(l1), l1=l1)
        return self._budget.release(query, share, "further columns")

    def cluster_sums(self, embedding: Embedding, classifier: Classifier, share: float) -> tuple[Noisy, Noisy]:
        """For each cluster, Σ x and the number of rows. A row is in one cluster only."""
        membership = self._membership(embedding, classifier)
        bound = self.unit.max_norm

        def term(rows: Clipped) -> Tensor:
            member = membership(rows.block)
            return torch.cat([rows.products(member), _SIZE_WEIGHT * bound * rows.total(member)[None]]).T

        l2 = math.hypot(1, _SIZE_WEIGHT)
        l1 = math.sqrt(self.n_columns) + _SIZE_WEIGHT
        query = Sensitive(self._in_short_blocks()._sum(term), bound * l2, bound * l1)
        value, scale = self._budget.release(query, share, "centres and sizes")
        one = _SIZE_WEIGHT * bound
        return Noisy(value[:, :-1], scale), Noisy(value[:, -1] / one, scale / one)

    def _release_total(self, value: Tensor, share: float, name: str) -> Noisy:
        bound = self.unit.max_norm
        query = Sensitive(value[:, 0], l2=bound, l1=bound * math.sqrt(self.n_columns))
        return self._budget.release(query, share, name)

    def _release_gram(self, value: Tensor, share: float) -> Noisy:
        if not self.pure:
            return self._budget.release(
                Sensitive(value, l2=self._square, symmetric=True), share, "covariance"
            )
        # One triangle of a term has summed magnitude (‖x‖₁² + ‖x‖²) / 2, about half that of the whole.
        upper = torch.ones_like(value, dtype=torch.bool).triu()
        query = Sensitive(value[upper], l2=self._square, l1=self._square * (self.n_columns + 1) / 2)
        entries, scale = self._budget.release(query, share, "covariance")
        triangle = torch.zeros_like(value).masked_scatter(upper, entries)
        # A symmetric release states the noise before it is averaged with its transpose.
        return Noisy(triangle + triangle.triu(1).T, math.sqrt(2) * scale)

    def _scaling(self, given: Scaling) -> Scaling:
        """Check a public scaling. Its limits may be infinite."""
        for part in given.low.clamp(-1, 1), given.high.clamp(-1, 1), given.centre, given.factors:
            self._public(part, self.n_columns)
        if (shifts := given.log_shifts) is not None:
            self._public(torch.where(shifts.isnan(), 0.0, shifts + given.low), self.n_columns)
        # Built anew, so that no caller's subclass sees a row.
        return Scaling(given.low, given.high, given.centre, given.factors, shifts)

    def _in_short_blocks(self) -> Self:
        return self._view(_rows=self._rows.at_most(CODED_AT_ONCE))

    def _embedding(self, given: Embedding) -> Embedding:
        return Embedding(
            self._operand(given.axes),
            self._public(given.centre, self.n_columns),
            self._public(given.scale, self.n_columns),
            max(check_positive("radius", given.radius), LEAST_ANGLE if given.by_direction else 0),
            bool(given.by_direction),
        )

    def _membership(self, embedding: Embedding, given: Classifier) -> Callable[[Block], Tensor]:
        """Check a public classifier. Return the map from each row to a 0/1 vector that marks its cluster."""
        embedding = self._embedding(embedding)
        p = embedding.axes.shape[1]
        landmarks = self._public(given.landmarks, len(self._public(given.labels.double(), None)), p)
        forms = None if given.forms is None else self._public(given.forms, given.n_clusters, p, p)
        classifier = Classifier(landmarks, given.labels, given.n_clusters, forms)
        offsets = tie_breaks(self.rng, len(landmarks if forms is None else forms), self.device)
        clusters = torch.arange(given.n_clusters, device=self.device)
        return lambda block: (classifier(embedding(block), offsets)[:, None] == clusters).double()

    def _products(
        self, multiplier: Tensor, weigh: Callable[[Tensor, Tensor], Tensor], share: float, name: str
    ) -> Noisy:
        """Σ x wᵀ, where w is `weigh` of the row's own z = Qᵀx and ‖x‖, clipped to length 1.

        A term has Frobenius norm ‖x‖‖w‖ ≤ B, and summed magnitude ‖x‖₁‖w‖₁ ≤ B√(dp).
        """
        multiplier = self._operand(multiplier)
        bound = self.unit.max_norm
        value = self._sum(lambda rows: rows.products(weigh(rows.times(multiplier), rows.clipped_lengths)))
        return self._budget.release(Sensitive(value, bound, bound * math.sqrt(value.numel())), share, name)

    def _operand(self, multiplier: Tensor) -> Tensor:
        return self._public(multiplier, self.n_columns, None).contiguous()

    def _gram(self) -> Tensor:
        return self._sum(Clipped.gram, min_rows=3 * self.n_columns)

    def _sum(self, term: Callable[[Clipped], Tensor], min_rows: int = 1) -> Tensor:
        bound = self.unit.max_norm
        return self._rows.sum(lambda block: term(Clipped.of(block, bound)), min_rows=min_rows)

    @property
    def _square(self) -> float:
        return self.unit.max_norm**2
