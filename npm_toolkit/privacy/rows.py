"""The handle for `Row`: sums over rows, for neighbours that differ by one row, or by one person's rows.

Each row is clipped to length B, rounded to integers, and adds a term that depends on that row and on public
values alone. So a query's sensitivity is the largest norm that one term can have. A term runs on any worker,
so it refers to public values only, and not to the handle.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from npm_toolkit.data.checks import check_positive
from npm_toolkit.data.devices import Device, free_bytes
from npm_toolkit.data.executor import Executor, add_up
from npm_toolkit.data.frames import opened
from npm_toolkit.data.groups import declared_groups, read_groups
from npm_toolkit.data.limits import BLOCK_CELLS, SHORTEST, SMALL_BYTES
from npm_toolkit.data.matrix.blocks import CACHED_BYTES, Block, CellSum, DenseBlock
from npm_toolkit.data.matrix.inputs import open_rows, refuse_few_complete, refuse_unusable
from npm_toolkit.data.matrix.passes import Rows
from npm_toolkit.data.scaling import Scaling
from npm_toolkit.data.schema import Schema
from npm_toolkit.privacy import integers, row_sums
from npm_toolkit.privacy.budget import Score, Sensitive
from npm_toolkit.privacy.codes import (
    CODED_AT_ONCE,
    NEAREST,
    Classifier,
    Codes,
    Embedding,
    best_form,
    exact_codes,
    nearest_centre,
)
from npm_toolkit.privacy.handle import Handle, PrivacyParameters
from npm_toolkit.privacy.integers import FINE_STEPS, Grid, Total, Totals
from npm_toolkit.privacy.receipt import Noisy
from npm_toolkit.privacy.row_sums import (
    POINT_STEPS,
    WEIGHT_STEPS,
    DenseRows,
    IntegerRows,
    Operand,
    binned,
    integer_rows,
    weights,
)
from npm_toolkit.privacy.units import Row

# Rounding a total to float64 moves it by n·2⁻⁵² sensitivities, which up to this n is far within the margin.
_MOST_ROWS = 2**34
# The weights of a row's offset, count and distance in `offset_sums`. Their squares add up to less than 1.
OFFSET_WEIGHTS = 0.9, 0.3, 0.3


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
        if rows.n_rows > _MOST_ROWS:
            raise ValueError(
                f"There are {rows.n_rows:,} rows, and the limit is {_MOST_ROWS:,}. Use a sample."
            )
        extent = self._extent = rows.survey()
        self._rows = rows.at_most(row_sums.MOST_SPARSE_ROWS if extent.sparse else integers.MOST_ROWS)
        # A matrix of less than one block is not worth loading the compiled rounding for.
        self._grid = Grid(unit.max_norm, compiled=extent.cells >= BLOCK_CELLS and rows.device.type == "cpu")
        if self._grid.compiled:
            import_module("npm_toolkit.privacy.kernels")
        if extent.sparse and 8 * rows.n_columns**2 > CACHED_BYTES:
            import_module("npm_toolkit.data.matrix.kernels")
        # A cache of the rounded rows, which repeated queries fill if there is room.
        self._kept: list[Executor] = []
        # The sums of `moments` that `length_histogram` computed early, keyed by `diagonal`.
        self._ahead: dict[bool, Totals] = {}
        self._has_all_rows = True
        self._n_people = round(float(extent.people))
        self._allow_unusable = allow_unusable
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
        self._people = None if people is None else people.people
        if people is not None:
            self._whole.declare(grouped=True, column=people.column)

    @property
    def n_columns(self) -> int:
        return self._rows.n_columns

    @property
    def is_sparse(self) -> bool:
        """Whether the caller stored the rows as a sparse matrix. The answer does not depend on any value."""
        return self._extent.sparse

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
        return self._of(rows)._view(_people=people, _n_people=int(heads.sum()), _all_columns=None)

    def scaled(self, scaling: Scaling, radius: float) -> Self:
        """Return a view with each cell mapped by a public `scaling`, and each row clipped to `radius`."""
        return self._of(self._rows.scaled(self._scaling(scaling)), radius)

    def complete(self) -> Self:
        """Return a view of the rows in which no cell is missing. They keep their weights.

        It may stop the run, so it is taken before the first release.
        """
        rows = self._rows.unfilled().mapped(lambda block: block.complete())
        if not self._allow_unusable:
            refuse_few_complete(rows, self._n_people)
        return self._of(rows)._view(_has_all_rows=False)

    def marked(self, columns: np.ndarray) -> Self:
        """Return a view with one more column for each of these, which is 1 where that cell is missing."""
        places = torch.arange(self.n_columns, device=self.device)[columns]
        rows = self._rows.unfilled().mapped(lambda block: block.marked(places), self.n_columns + len(places))
        return self._of(replace(rows, allows_missing=self._rows.allows_missing))

    def coarse(self, steps: int) -> Self:
        """Return a faster view, on a grid with about `steps` steps in the radius.

        Sparse or grouped rows keep the fine grid. The bound is a little above the radius, to allow rounding.
        """
        if not 4 * math.sqrt(self.n_columns) <= steps <= integers.MOST_COARSE_STEPS:
            raise RuntimeError(f"{steps} steps are no coarse grid for {self.n_columns} columns.")
        if self._extent.sparse or self._whole.charge.grouped:
            return self
        room = steps / float(
            integers.aim(torch.tensor([steps**2], dtype=torch.float64, device="cpu"), self.n_columns)
        )
        return self._on(Grid(room * self.unit.max_norm, steps, self._grid.compiled))

    def directions(self) -> Self:
        """Return a view of the rows scaled to length 1."""
        return self._of(self._rows.mapped(partial(row_sums.directions, compiled=self._grid.compiled)), 1.0)

    def embedded(self, embedding: Embedding) -> Self:
        """Return a view of the rows as a public `embedding` compresses them."""
        compress = partial(self._embedding(embedding), compiled=self._grid.compiled)
        rows = self._to_embed(embedding).compressed(compress, embedding.axes.shape[1]).at_most(CODED_AT_ONCE)
        return self._of(rows, 1.0)._view(_extent=replace(self._extent, sparse=False))

    def count(self, share: float) -> Noisy:
        """The number of people."""
        count = torch.tensor(self._n_people, dtype=torch.float64, device=self.device)
        if not self._has_all_rows:
            count = self._rows.sum(
                lambda block: _counted(block.row_counts, block.row_counts[:0], block.row_counts)
            ).value()[0]
        return self._budget.release(Sensitive(count, l2=1, l1=1), share, "row count")

    def length_histogram(self, edges: Tensor, share: float, ahead: bool | None = None) -> Noisy:
        """The number of rows with a length in each bin (edges[i − 1], edges[i]]. The last bin has no end.

        Unless `ahead` is None, the same pass computes the sums for a later `moments(diagonal=ahead)`.
        """
        inner = self._public(edges, None)[:-1].contiguous()
        grid = self._grid
        if ahead is None:
            total = self._rows.sum(
                lambda block: _counted(row_sums.row_lengths(block, grid), inner, block.row_counts)
            )
        else:
            total, *sums = self._sum(
                lambda rows: Totals([_counted(rows.lengths, inner, rows.row_counts), *_moments(ahead, rows)]),
                min_rows=1 if ahead else self._gram_rows,
            )
            self._ahead[ahead] = Totals(sums)
        return self._budget.release(Sensitive(total.value(), l2=1, l1=1), share, "radius")

    def cell_histogram(
        self, scaling: Scaling, n_columns: int, n_bins: int, per_octave: int, share: float
    ) -> Noisy:
        """For each of the first columns, a histogram of its scaled cells: see `row_sums.histogram`."""
        value = self._cell_sum(partial(row_sums.histogram, self._scaling(scaling), n_bins, per_octave))[
            :n_columns
        ]
        query = Sensitive(value, l2=math.sqrt(len(value)), l1=len(value))
        return self._budget.release(query, share, "columns' histograms")

    def circle_sums(self, scaling: Scaling, n_columns: int, share: float) -> Noisy:
        """For each of the first columns, the sum of a point of the unit disc: see `row_sums.circle`."""
        value = self._cell_sum(partial(row_sums.circle, self._scaling(scaling)))[:n_columns] / POINT_STEPS
        query = Sensitive(value, l2=math.sqrt(len(value)), l1=math.sqrt(2) * len(value))
        return self._budget.release(query, share, "locations and scales")

    def cell_moments(self, scaling: Scaling, n_columns: int, share: float) -> Noisy:
        """For each of the first columns, Σ u, Σ (1 − u²) and the missing cells: see `row_sums.parabola`."""
        value = self._cell_sum(partial(row_sums.parabola, self._scaling(scaling)))[:n_columns] / POINT_STEPS
        query = Sensitive(value, l2=math.sqrt(len(value)), l1=1.25 * len(value))
        return self._budget.release(query, share, "columns' moments")

    def total(self, share: float, name: str = "mean") -> Noisy:
        """Σ x. A term has length at most B, and so summed magnitude at most B√d."""
        total = self._sum(lambda rows: rows.sums(torch.ones_like(rows.lengths)[:, None]))
        return self._release_total(total.value(), share, name)

    def gram(self, share: float) -> Noisy:
        """Σ xxᵀ. A term has Frobenius norm ‖x‖² ≤ B²."""
        return self._release_gram(self._gram(), share)

    def moments(self, mean_share: float, share: float, diagonal: bool = False) -> tuple[Noisy, Noisy]:
        """Σ fx and `gram` from one pass, where f ≤ 1 is the factor by which the row was clipped.

        Both weigh the unclipped row by f², so the first sum can centre the second. With `diagonal`, only the
        diagonal of `gram` is released, whose term has non-negative entries that add up to at most B².
        """
        min_rows = 1 if diagonal else self._gram_rows
        first, second = self._ahead.pop(diagonal, None) or self._sum(partial(_moments, diagonal), min_rows)
        total = self._release_total(first.value(), mean_share, "mean")
        if not diagonal:
            return total, self._release_gram(second.value(), share)
        query = Sensitive(second.value(), l2=self._square, l1=self._square)
        return total, self._budget.release(query, share, "variances")

    def direction_sampler(self) -> Callable[[Tensor, float], Tensor]:
        """Return draw(W, share), which picks a unit vector u so that Wu is a direction of high variance.

        W is a public orthonormal basis. In this exponential mechanism a row raises the score by (xᵀWu)² ≤ B².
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
        operand = self._operand(basis)
        value = self._sum(lambda rows: rows.beside(rows.times(operand), rows.grid.bound).gram()).value()
        query = Sensitive(value, l2=self._square, l1=self._square * basis.shape[1], symmetric=True)
        return self._budget.release(query, share, "singular values")

    def projected_squares(self, basis: Tensor, share: float) -> Noisy:
        """The diagonal of `projected_gram`. A term's entries are positive and add up to ‖z‖² ≤ B²."""
        operand = self._operand(basis)
        total = self._sum(lambda rows: rows.beside(rows.times(operand), rows.grid.bound).column_squares())
        query = Sensitive(total.value(), l2=self._square, l1=self._square)
        return self._budget.release(query, share, "singular values")

    def power_step(self, multiplier: Tensor, threshold: float, share: float) -> Noisy:
        """Σ x zᵀ / max(‖z‖, τ) for z = Qᵀx: the power step XᵀXQ / τ, with each contribution clipped.

        A term has Frobenius norm at most B, and so summed magnitude at most B√(dp).
        """
        operand = self._operand(multiplier)
        threshold = check_positive("threshold", threshold)
        value = self._sum(lambda rows: rows.products(rows.times(operand), threshold), keep=True).value()
        bound = self._grid.bound
        query = Sensitive(value, l2=bound, l1=bound * math.sqrt(value.numel()))
        return self._budget.release(query, share, "power step")

    def direction_sums(self, landmarks: Tensor, share: float) -> Noisy:
        """For each landmark, Σ x over the rows that are nearest to it in angle. A row is in one sum only."""
        operand = self._operand(self._public(landmarks, None, self.n_columns).T)

        def term(rows: IntegerRows) -> Total:
            nearest = rows.integer_times(operand.integers).argmax(dim=1)
            return rows.sums(torch.nn.functional.one_hot(nearest, len(landmarks)))

        bound = self._grid.bound
        query = Sensitive(
            self._sum(term, keep=True).value().T, l2=bound, l1=bound * math.sqrt(self.n_columns)
        )
        return self._budget.release(query, share, "landmarks")

    def nearest_counts(self, centres: Tensor, share: float) -> Noisy:
        """For each centre, the number of rows that are nearest to it."""
        self._public(centres, None, self.n_columns)
        total = self._points()._sum(
            lambda rows: binned(
                nearest_centre(rows, centres), len(centres), weights(rows.row_counts), 1 / WEIGHT_STEPS
            )
        )
        return self._budget.release(Sensitive(total.value(), l2=1, l1=1), share, "gaps")

    def offset_sums(self, centres: Tensor, radii: Tensor, share: float) -> Noisy:
        """For each centre c with the radius r, a sum over the rows that are nearest to it.

        A row adds its offset (x − c)/r clipped to length 1, a count of 1, and min(‖x − c‖/r − 1, 1). The
        three are multiplied by `OFFSET_WEIGHTS`, and the whole term is clipped to length 1 again.
        """
        self._public(centres, len(self._public(radii, None)), self.n_columns)

        def term(rows: DenseRows) -> Total:
            nearest = nearest_centre(rows, centres)
            offsets = (rows.cells * rows.units[:, None] - centres[nearest]) / radii[nearest, None]
            lengths = integers.lengths(DenseBlock(slice(None), offsets), rows.grid.compiled)[:, None]
            parts = offsets / lengths.clamp(min=1), torch.ones_like(lengths), lengths.clamp(max=2) - 1
            cells = torch.cat(
                [part * weight for part, weight in zip(parts, OFFSET_WEIGHTS, strict=True)], dim=1
            )
            return binned(nearest, len(centres), *rows.beside(cells, 1.0).weighted())

        query = Sensitive(
            self._points()._sum(term, keep=True).value(), l2=1, l1=math.sqrt(self.n_columns + 2)
        )
        return self._budget.release(query, share, "landmarks")

    def code_gram(self, landmarks: Tensor, share: float) -> Noisy:
        """Σ ccᵀ for each row's code c. A term has norm ‖c‖² ≤ 1, and summed magnitude ‖c‖₁² ≤ `NEAREST`."""
        self._public(landmarks, None, self.n_columns)

        def term(rows: DenseRows) -> Total:
            codes = exact_codes(rows, landmarks)
            unit_codes = Codes(rows.beside(codes.weights, SHORTEST).cells.long(), codes.columns)
            return rows.total(unit_codes.gram(len(landmarks)), 1 / FINE_STEPS**2)

        query = Sensitive(
            self._points()._sum(term).value(), l2=1, l1=min(NEAREST, len(landmarks)), symmetric=True
        )
        return self._budget.release(query, share, "landmarks' graph")

    def cluster_moments(self, forms: Tensor, share: float) -> Noisy:
        """For each quadratic form, Σ xxᵀ over the rows that it scores highest. A row is in one sum only."""
        self._public(forms, None, self.n_columns, self.n_columns)

        def term(rows: DenseRows) -> Totals:
            best = best_form(rows, forms)
            return Totals(
                replace(rows, cells=rows.cells[best == label]).gram() for label in range(len(forms))
            )

        value = torch.stack([total.value() for total in self._points()._sum(term, keep=True)])
        query = Sensitive(value, l2=self._square, l1=self._square * self.n_columns)
        return self._budget.release(query, share, "clusters' moments")

    def cluster_totals(
        self, embedding: Embedding, classifier: Classifier, low: Tensor, high: Tensor, share: float
    ) -> Noisy:
        """For each cluster: Σ u and Σ (1 − u) for the further numbers, the further levels' counts, and Σ 1.

        u is the place of a number between its bounds, from 0 to 1. A missing number adds to neither sum.
        So each of m columns, and the count, adds a vector of summed magnitude at most 1, in one cluster.
        """
        label = self._labeller(embedding, classifier)
        n_clusters = classifier.n_clusters
        first = len(self.schema.numeric or ())
        n_numbers = len(self._further.numeric or ())
        n_levels = len(self._further.encoded_names) - n_numbers
        widths = [first, n_numbers, self.n_columns - first, n_levels]
        spans = self._public(high, n_numbers) - self._public(low, n_numbers)

        def term(block: Block) -> Total:
            own_numbers, numbers, own_levels, levels = block.dense().split(widths, dim=1)
            own = torch.cat([own_numbers, own_levels], dim=1)
            places = ((numbers - low) / spans).clamp(0, 1).mul_(FINE_STEPS).round_()
            marks = FINE_STEPS * torch.cat([levels, own.new_ones(len(own), 1)], dim=1)
            cells = torch.cat([places, FINE_STEPS - places, marks], dim=1).nan_to_num_(0.0)
            cells *= weights(block.row_counts)[:, None]
            return binned(
                label(DenseBlock(block.rows, own)), n_clusters, cells, 1 / (FINE_STEPS * WEIGHT_STEPS)
            )

        height = min(CODED_AT_ONCE, max(BLOCK_CELLS // sum(widths), 1))
        l1 = len(self._further.columns) + 1
        value = self._all_columns.unfilled().at_most(height).sum(term).value()
        return self._budget.release(Sensitive(value, l2=math.sqrt(l1), l1=l1), share, "further columns")

    def cluster_sums(
        self,
        embedding: Embedding,
        classifier: Classifier,
        scaling: Scaling,
        centres: Tensor,
        radii: Tensor,
        share: float,
    ) -> Noisy:
        """The sums of `offset_sums` for each cluster's scaled rows, in all their columns.

        The squares of the weights add up to less than 1. A missing value has the offset 0.
        """
        label = self._labeller(embedding, classifier)
        scaling = self._scaling(scaling)
        self._public(centres, classifier.n_clusters, self.n_columns)
        middles = self._public(scaling.centre + centres / scaling.factors, None, self.n_columns)
        about = [replace(scaling, centre=middle) for middle in middles]
        # A subnormal grid step would be rounded up, and would lengthen the offsets.
        radii = self._public(radii, len(centres)).clamp(SHORTEST, 1 / SHORTEST)
        grids = [Grid(radius, compiled=self._grid.compiled) for radius in radii.tolist()]

        def term(block: Block) -> Totals:
            labels = label(block)
            totals = []
            for number, (moved, grid) in enumerate(zip(about, grids, strict=True)):
                own = block.taken(labels == number)
                rows = integer_rows(replace(own.scaled(moved), counts=own.counts), grid)
                distances = (rows.lengths / rows.lengths.new_full((), grid.bound)).clamp(max=2) - 1
                marks = torch.stack([torch.ones_like(distances), distances], dim=1).mul_(FINE_STEPS).round_()
                exact = (marks * weights(rows.row_counts)[:, None]).long().sum(dim=0)
                totals += [
                    rows.sums(torch.ones_like(marks[:, :1])),
                    rows.total(exact, 1 / (FINE_STEPS * WEIGHT_STEPS)),
                ]
            return Totals(totals)

        values = [
            total.value()
            for total in self._to_embed(embedding).at_most(CODED_AT_ONCE).sum(term, min_rows=CODED_AT_ONCE)
        ]
        offsets = torch.cat(values[::2], dim=1).T / radii[:, None] * OFFSET_WEIGHTS[0]
        value = torch.cat(
            [offsets, torch.stack(values[1::2]) * offsets.new_tensor(OFFSET_WEIGHTS[1:])], dim=1
        )
        query = Sensitive(value, l2=1, l1=math.sqrt(self.n_columns + 2))
        return self._budget.release(query, share, "centres and sizes")

    def _to_embed(self, embedding: Embedding) -> Rows:
        """An embedding that centres the rows puts a missing value at the centre."""
        return self._rows if embedding.by_direction else self._rows.unfilled()

    def _release_total(self, value: Tensor, share: float, name: str) -> Noisy:
        bound = self._grid.bound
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

    def _embedding(self, given: Embedding) -> Embedding:
        return Embedding(
            self._public(given.axes, self.n_columns, None),
            self._scaling(given.scaling),
            check_positive("radius", given.radius),
            bool(given.by_direction),
        )

    def _labeller(self, embedding: Embedding, given: Classifier) -> Callable[[Block], Tensor]:
        """Check a public classifier. Return the map from each row to its cluster."""
        embedding = self._embedding(embedding)
        p = embedding.axes.shape[1]
        landmarks = self._public(given.landmarks, len(self._public(given.labels.double(), None)), p)
        if not ((given.labels >= 0) & (given.labels < given.n_clusters)).all():
            raise RuntimeError(f"A query needs labels from 0 to {given.n_clusters - 1}.")
        forms = None if given.forms is None else self._public(given.forms, given.n_clusters, p, p)
        classifier = Classifier(landmarks, given.labels, given.n_clusters, forms, bool(given.by_distance))
        compiled = self._grid.compiled
        return lambda block: classifier(embedding(block, compiled), compiled)

    def _operand(self, multiplier: Tensor) -> Operand:
        return Operand.of(self._public(multiplier, self.n_columns, None), self._grid)

    def _gram(self) -> Tensor:
        return self._sum(lambda rows: rows.gram(), min_rows=self._gram_rows).value()

    def _points(self) -> Self:
        if self._extent.sparse or self._grid.is_coarse:
            raise RuntimeError("This query is for dense rows on a fine grid, such as embedded ones.")
        return self

    def _of(self, rows: Rows, radius: float | None = None) -> Self:
        """Return a view of other rows, on a fine grid."""
        unit = self.unit if radius is None else Row(radius)
        return self._on(Grid(unit.max_norm, compiled=self._grid.compiled), _rows=rows, _unit=unit)

    def _on(self, grid: Grid, **changes: Any) -> Self:
        """Return a view on another grid. Its caches are empty, as they were clipped to the old bound."""
        return self._view(_grid=grid, _kept=[], _ahead={}, **changes)

    def _cell_sum(self, function: CellSum) -> Tensor:
        def term(block: Block) -> Total:
            exact = block.cell_sum(function, weights(block.row_counts))
            return Total(exact.long(), block.height, partial(torch.mul, other=1 / WEIGHT_STEPS))

        return self._rows.unfilled().at_most(row_sums.MOST_CELL_ROWS).sum(term).value()

    def _sum(self, term: Callable[[Any], Any], min_rows: int = 1, keep: bool = False) -> Any:
        """Add up `term` of the rounded rows. With `keep`, they are rounded once if there is room for them."""
        rounded = partial(integer_rows, grid=self._grid)
        if keep and not self._kept and self._has_room():
            tall = integers.MOST_ROWS if self._grid.is_coarse else 1
            self._kept.append(self._rows.kept(rounded, min_rows=tall))
        if self._kept:
            return self._kept[0].sum(lambda blocks: add_up(map(term, blocks)))
        return self._rows.sum(lambda block: term(rounded(block)), min_rows=min_rows)

    def _has_room(self) -> bool:
        """Dense rows on a fine grid take as much as float64, so only a small matrix of those is kept."""
        cells = self._extent.cells if self._extent.sparse else self._rows.n_rows * self.n_columns
        if not (self._grid.is_coarse or self._extent.sparse):
            return 16 * cells <= SMALL_BYTES
        return self._rows.executor.distributed or (16 if self._extent.sparse else 4) * cells <= free_bytes(
            self.device
        )

    @property
    def _gram_rows(self) -> int:
        """The least rows in a block, so that its d × d result costs more to compute than to add."""
        return integers.MOST_ROWS if self._grid.is_coarse else 3 * self.n_columns

    @property
    def _square(self) -> float:
        return self._grid.bound**2


def _counted(lengths: Tensor, edges: Tensor, row_counts: Tensor) -> Total:
    return binned(torch.bucketize(lengths, edges), len(edges) + 1, weights(row_counts), 1 / WEIGHT_STEPS)


def _moments(diagonal: bool, rows: IntegerRows) -> Totals:
    return Totals([rows.sums(rows.shrink), rows.column_squares() if diagonal else rows.gram()])
